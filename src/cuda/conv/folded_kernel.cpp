#include "cuda/conv/folded_kernel.hpp"

#include <algorithm>

#include "core/views.hpp"
#include "cuda/conv/gate.hpp"
#include "cuda/conv/operands.hpp"

namespace tilefold::cuda {

namespace {

int64_t all_columns(const Folding& folding) {
  return folding.tiles_across() * folding.choice.panel * folding.choice.panels;
}

WeightOrder order_of(const Weights& w, const void* data) {
  if (w.out_stride == 1) return kOutputs;
  if (w.in_stride != 1) return std::abs(w.in_stride) < std::abs(w.out_stride) ? kTapsThenInputs : kTapsThenOutputs;
  const bool aligned =
      alignment_of(data) == 16 && (w.group_stride | w.out_stride | w.stride[0] | w.stride[1] | w.stride[2]) % 8 == 0;
  return aligned ? kInputRuns : kInputs;
}

bool has_dense_filters(const Problem& p, const void* data) {
  const Weights& w = p.w;
  const Sampled filter = sampled(data, w.dtype,
                                 {{p.in_channels, w.in_stride},
                                  {p.axes[0].kernel, w.stride[0]},
                                  {p.axes[1].kernel, w.stride[1]},
                                  {p.axes[2].kernel, w.stride[2]}});
  return filter.unit_bytes == 16 && w.out_stride % 8 == 0 &&
         int64_t{filter.extent[0]} * 8 == p.in_channels * p.taps() && filter.axes == 1;
}

DType packed_integer_type(const Problem& problem) {
  return problem.quantized() && !problem.quant.has_w_zero_point ? problem.w.dtype : DType::int8;
}

}  // namespace

std::string integer_types(const Problem& problem) {
  const auto ptx = [](DType dtype) { return tensor_format(static_cast<Type>(dtype)).ptx; };
  return cat(ptx(problem.x.dtype), '.', ptx(packed_integer_type(problem)));
}

FoldedKernel::FoldedKernel(const Problem& problem, const Target& target, const Folding& folding,
                           const Reduction& reduction)
    : LoadedKernel(problem, target), folding_(folding), reduction_(reduction) {
  for (size_t i = 0; i < folding.classes.size(); ++i) {
    std::copy(folding.classes[i].begin(), folding.classes[i].end(), table_.slots + table_.first[i]);
    table_.first[i + 1] = static_cast<u16>(table_.first[i] + folding.classes[i].size());
  }
  size_t before = 0;
  for (size_t tile = 0; tile < folding.class_of_tile.size(); ++tile) {
    table_.classes.of_tile[tile] = folding.class_of_tile[tile];
    table_.classes.slots_before[tile] = static_cast<u16>(before);
    before += folding.classes[folding.class_of_tile[tile]].size();
  }
}

void FoldedKernel::pack(const PackArgs& args) const {
  const bool measures = reduction_.operand == kFloat8, dense = measures && has_dense_filters(problem(), args.w);
  PackArguments arguments{weight_source(problem(), args), {}, order_of(problem().w, args.w), dense, 0, table_};
  for (int i = 0; i < kAxes; ++i)
    arguments.lead[i] = static_cast<int>(problem().axes[i].pad - folding_.lowering->shift[i]);
  const int64_t per_column =
      std::max<int64_t>(static_cast<int64_t>(folding_.most_slots) * reduction_.chunks * reduction_.row_bytes / 16,
                        folding_.choice.panels);
  arguments.threads = static_cast<u32>(folding_.tiles_across() * folding_.choice.panel * per_column);
  const auto step = [&](Entry entry, GatedStep gated, int64_t threads) {
    arguments.source.gate.seen = records_of(args.fingerprint, gated);
    launch(entry, gated_grid(arguments.source.gate, threads), args.context, arguments);
  };
  if (measures) step(Entry::measure, GatedStep::columns, all_columns(folding_) * 256);
  step(Entry::pack, GatedStep::pack, arguments.threads);
  if (problem().quant.x_zero_point != 0) step(Entry::finish, GatedStep::columns, all_columns(folding_) * 32);
}

std::unique_ptr<const Kernel> FoldedKernel::with_tail(std::string_view source) const {
  const Problem& p = problem();
  if (p.quantized() || p.y.block != 0 || p.y.channel_stride != 1 || folding_.lowering->out_channels % 8 != 0)
    return nullptr;
  std::unique_ptr<FoldedKernel> longer = copy();
  longer->tail_ = source;
  return longer;
}

Program FoldedKernel::folded_program(const char* source) const {
  const Lowering& l = *folding_.lowering;
  Program program(source, problem(), target());
  program.set_window(problem());
  program.set("OPERAND", reduction_.operand);
  program.set("W_OPERAND", static_cast<int>(packed_integer_type(problem())));
  if (problem().quantized()) program.define("INTEGER_TYPES", cat('"', integer_types(problem()), '"'));
  program.define("X_ZERO_POINT", problem().quant.x_zero_point != 0 ? "1" : "0");
  if (problem().quant.x_zero_point != 0) program.entries.push_back(Entry::finish);
  if (reduction_.operand == kFloat8) program.define("SCALES_WEIGHTS", ""), program.entries.push_back(Entry::measure);
  program.set("GROUPS", l.groups);
  program.set("MERGED", l.choice.merged);
  program.set("CIN", l.in_channels);
  program.set("COUT", l.out_channels);
  program.set("DEPTH", l.depth);
  program.set_axes("IN_STEP", l.in_step);
  program.set_axes("OUT_STEP", l.out_step);
  program.set_axes("FOLD", l.fold);
  program.set_axes("FOLD_STEP", l.fold_step);
  program.set("INNER", folding_.choice.phase_inner ? l.out_step[2] : 1);
  program.set("PANEL", folding_.choice.panel);
  program.set("PANELS", folding_.choice.panels);
  program.set("ACROSS", folding_.across);
  program.set("HOLES", folding_.holes && !problem().quantized());
  program.set("PAIRED", folding_.choice.paired);
  program.set("RUN", folding_.run);
  program.set("RESIDUAL_RUN", folding_.residual_run);
  program.set("SLOTS", folding_.slots);
  program.set("MOST_SLOTS", static_cast<int64_t>(folding_.most_slots));
  program.set("ONE_CLASS", folding_.classes.size() == 1);
  program.set("ROW_BYTES", reduction_.row_bytes);
  program.set("X_RUN", reduction_.x_run);
  program.set("ALONG_ROWS", reduction_.along_rows);
  program.set("X_UNIT", problem().x.channel_stride == 1);
  program.set("Y_UNIT", problem().y.channel_stride == 1);
  program.constants += tail_;
  return program;
}

Kernel::Needs FoldedKernel::folded_needs() const {
  const Lowering& l = *folding_.lowering;
  const Folding::Choice& c = folding_.choice;
  const bool shifted = l.choice.form == PhaseForm::shifted;
  const int64_t weights = l.groups * folding_.slots * reduction_.chunks * c.panel * reduction_.row_bytes;
  // A transposed layer's padding decides which taps a phase has, and may follow from the input's extent.
  Dims pads;
  for (const Axis& axis : problem().axes) pads.push_back(problem().transposed ? axis.pad : 0);
  const std::string layout = cat(c.panels, "x", c.panel, " columns, ", reduction_.chunk, " deep, runs of ",
                                 folding_.run, shifted ? ", shifted" : "",
                                 folding_.across ? ", phases across"
                                 : c.phase_inner ? ", phases inner"
                                                 : "",
                                 l.choice.widened != Index3{1, 1, 1} ? cat(", widened ", Dims(l.choice.widened)) : "",
                                 l.choice.merged > 1 ? cat(", ", l.choice.merged, " groups merged") : "",
                                 l.choice.folded_axes > 0 ? cat(", ", l.depth / l.in_channels, " taps in a row") : "");
  const int64_t arrays = reduction_.operand == kFloat8 ? 4 : has_multipliers(problem()) ? 3 : 1;
  return {.packed_bytes = static_cast<size_t>(weights + all_columns(folding_) * arrays * 4),
          .packed_format = cat("columns of type ", static_cast<int>(reduction_.operand), ", ", layout, ", pads ", pads),
          .detail = cat(layout, c.paired ? ", paired" : "")};
}

Tensors FoldedKernel::folded_tensors() const {
  Tensors tensors = tensors_of(problem());
  for (int i = 0; i < kAxes; ++i) tensors.shift[i] = static_cast<int>(folding_.lowering->shift[i]);
  return tensors;
}

}  // namespace tilefold::cuda
