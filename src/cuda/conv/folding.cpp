#include "cuda/conv/folding.hpp"

#include <algorithm>
#include <bit>
#include <numeric>

#include "core/geometry.hpp"
#include "cuda/conv/operands.hpp"

namespace tilefold::cuda {
namespace {

using TapSet = std::bitset<kMaxSlots>;

// With more phases than this, listing each one's taps costs more planning than it saves work.
constexpr int64_t kMostListedPhases = 512;
// Channels up to which taps are folded into the row, and groups are merged.
constexpr int64_t kThinChannels = 12, kMostMergedChannels = 64;

int64_t tap_count(const Lowering& l) {
  return std::ssize(l.offsets[0]) * std::ssize(l.offsets[1]) * std::ssize(l.offsets[2]);
}

Index3 split_index(int64_t index, int64_t height, int64_t width) {
  return {index / width / height, index / width % height, index % width};
}

Index3 tap_offsets(const Lowering& l, int64_t tap) {
  const Index3 at = split_index(tap, std::ssize(l.offsets[1]), std::ssize(l.offsets[2]));
  return {l.offsets[0][at[0]], l.offsets[1][at[1]], l.offsets[2][at[2]]};
}

std::vector<TapSet> list_phases(const Lowering& l, const std::array<LoweredAxis, kAxes>& axes) {
  const int64_t phases = l.columns / l.out_channels;
  if (phases == 1 || phases > kMostListedPhases) return {};
  std::vector<TapSet> sets(phases);
  bool all_full = true;
  for (int64_t tap = 0; tap < tap_count(l); ++tap) {
    const Index3 offset = tap_offsets(l, tap);
    for (int64_t phase = 0; phase < phases; ++phase) {
      const Index3 r = split_index(phase, l.out_step[1], l.out_step[2]);
      bool live = true;
      for (int i = 0; i < kAxes && live; ++i) {
        const std::vector<Tap>& taps = axes[i].phases[r[i]].taps;
        live =
            std::any_of(taps.begin(), taps.end(), [&](const Tap& t) { return l.fold[i] > 1 || t.offset == offset[i]; });
      }
      sets[phase][tap] = live;
      all_full &= live;
    }
  }
  if (all_full) sets.clear();
  return sets;
}

LoweredAxis widen(const LoweredAxis& axis, int64_t factor) {
  LoweredAxis wide{axis.in_step * factor,
                   axis.out_step * factor,
                   ceil_div(axis.positions, factor),
                   {},
                   axis.min_offset,
                   axis.max_offset + (factor - 1) * axis.in_step};
  for (int64_t copy = 0; copy < factor; ++copy) {
    for (Phase phase : axis.phases) {
      phase.first_output += copy * axis.out_step;
      for (Tap& tap : phase.taps) tap.offset += copy * axis.in_step;
      wide.phases.push_back(std::move(phase));
    }
  }
  return wide;
}

// Widening pays on axes whose neighbouring positions share taps, while the columns stay few.
std::vector<Index3> widenings_of(const Problem& p) {
  constexpr int64_t kMostWidenedColumns = 64;
  int64_t columns = p.out_channels;
  for (const Axis& axis : p.axes) columns *= p.transposed ? axis.stride : 1;
  std::vector<Index3> widenings;
  for (const Index3& factors : {Index3{1, 2, 1}, {2, 1, 1}, {1, 4, 1}, {1, 2, 2}, {2, 2, 1}, {1, 1, 2}, {1, 1, 4}}) {
    bool pays = p.groups == 1 && p.in_channels > kThinChannels &&
                columns * factors[0] * factors[1] * factors[2] <= kMostWidenedColumns;
    for (int i = 0; i < kAxes; ++i)
      pays &= factors[i] == 1 || (p.axes[i].dilation == 1 && p.axes[i].kernel > p.axes[i].stride &&
                                  (p.transposed || p.axes[i].stride == 1));
    if (factors[2] > 1) pays &= channels_are_inner(p.x) && (factors[1] > 1 || p.axes[1].kernel == 1);
    if (pays) widenings.push_back(factors);
  }
  return widenings;
}

std::shared_ptr<const Lowering> lower(const Problem& p, const Lowering::Choice& choice) {
  Lowering l;
  l.choice = choice;
  l.groups = p.groups / choice.merged;
  l.depth = l.in_channels = p.in_channels * choice.merged;
  l.columns = l.out_channels = p.out_channels * choice.merged;
  std::array<LoweredAxis, kAxes> axes;
  for (int i = 0; i < kAxes; ++i) {
    const LoweredAxis& axis = axes[i] = widen(lower_axis(p.axes[i], p.transposed, choice.form), choice.widened[i]);
    std::vector<int64_t>& offsets = l.offsets[i];
    int64_t spacing = 0;
    for (const Phase& phase : axis.phases) {
      for (const Tap& tap : phase.taps) {
        offsets.push_back(tap.offset);
        spacing = std::gcd(spacing, tap.offset - axis.min_offset);
      }
    }
    std::sort(offsets.begin(), offsets.end());
    offsets.erase(std::unique(offsets.begin(), offsets.end()), offsets.end());
    const bool folded = i >= kAxes - choice.folded_axes && offsets.size() > 1;
    if (i == kAxes - choice.folded_axes && !folded) return nullptr;  // the same as folding one axis fewer
    l.fold[i] = folded ? (axis.max_offset - axis.min_offset) / spacing + 1 : 1;
    l.fold_step[i] = folded ? spacing : 0;
    if (folded) offsets.resize(1);
    for (const Phase& phase : axis.phases) l.ragged |= std::ssize(phase.taps) < std::ssize(offsets) * l.fold[i];
    l.in_step[i] = axis.in_step;
    l.out_step[i] = axis.out_step;
    l.positions[i] = axis.positions;
    l.shift[i] = -axis.phases[0].first_output;
    l.depth *= l.fold[i];
    l.columns *= axis.out_step;
  }
  if (tap_count(l) > kMaxSlots || (choice.form == PhaseForm::shifted && l.shift == Index3{})) return nullptr;
  l.taps_of_phase = list_phases(l, axes);
  return std::make_shared<const Lowering>(std::move(l));
}

// Depthwise layers are never merged: they have their own kernel.
std::vector<int64_t> merges_of(const Problem& p) {
  std::vector<int64_t> merges{1};
  for (int64_t room = 16; room <= kMostMergedChannels && p.in_channels > 1; room *= 2) {
    int64_t merged = std::min(room / p.in_channels, p.groups);
    while (merged > 1 && p.groups % merged != 0) --merged;
    if (merged > merges.back()) merges.push_back(merged);
  }
  return merges;
}

// Whether every run of `run` columns is one aligned access that lies wholly inside or outside the tensor.
bool has_column_runs(const Problem& p, const Folding& f, const Operand& o, int64_t run) {
  const Lowering& l = *f.lowering;
  if (!f.choice.phase_inner && l.out_channels % run == 0 && has_channel_runs(o, run)) return true;
  // Otherwise a run may cross x phases, whose outputs must then be adjacent. Phases that come from widening do not
  // divide every extent, and would cost a program for each remainder.
  if (l.choice.widened[2] > 1 || o.block != 0) return false;
  const int64_t pixel = f.choice.phase_inner ? 1 : l.out_channels;
  if (o.stride[2] != pixel || (!f.choice.phase_inner && (o.channel_stride != 1 || l.groups > 1))) return false;
  const int64_t bounds = l.out_step[2] * pixel | l.shift[2] * pixel | p.axes[2].out * pixel;
  const int64_t strides = o.batch_stride | o.stride[0] | o.stride[1] | (f.choice.phase_inner ? o.channel_stride : 0);
  return (bounds | strides) % run == 0 && o.alignment % (run * static_cast<int64_t>(element_bytes(o.dtype))) == 0;
}

// Notes in `f.holes` if the panel's phases differ in their taps.
TapSet taps_of_panel(Folding& f, int64_t tile, int panel) {
  const Lowering& l = *f.lowering;
  const int64_t first = (tile * f.choice.panels + (f.across ? 0 : panel)) * f.choice.panel;
  const int64_t end = std::min(first + int64_t{f.choice.panel} * (f.across ? 2 : 1), l.columns);
  if (first >= end) return {};
  if (l.taps_of_phase.empty()) return ~TapSet();
  const int64_t inner = f.choice.phase_inner ? l.out_step[2] : 1, span = l.out_channels * inner;
  TapSet taps, shared = ~TapSet();
  for (int64_t phase = first / span * inner; phase < ceil_div(end, span) * inner; ++phase) {
    if (!f.across || phase % 2 == panel) taps |= l.taps_of_phase[phase], shared &= l.taps_of_phase[phase];
  }
  f.holes |= shared != taps;
  return taps;
}

bool classify_tiles(Folding& f, u8 parts) {
  const Lowering& l = *f.lowering;
  const bool listed = !l.taps_of_phase.empty() && f.tiles <= kMaxListedTiles;
  f.holes = l.choice.merged > 1 || (l.ragged && (!listed || l.choice.folded_axes > 0));
  std::vector<std::array<TapSet, kMaxPanels>> kinds;
  size_t table_slots = 0;
  for (int64_t tile = 0; tile < (listed ? f.tiles : 1); ++tile) {
    std::array<TapSet, kMaxPanels> kind;
    for (int panel = 0; panel < f.choice.panels; ++panel) {
      kind[panel] = listed ? taps_of_panel(f, tile, panel) : ~TapSet();
    }
    const auto index = static_cast<size_t>(std::find(kinds.begin(), kinds.end(), kind) - kinds.begin());
    if (index == kinds.size()) {
      kinds.push_back(kind);
      std::vector<Slot>& slots = f.classes.emplace_back();
      for (int panel = 0; panel < f.choice.panels; ++panel) {
        for (int64_t tap = 0; tap < tap_count(l); ++tap) {
          if (!kind[panel][tap]) continue;
          const Index3 o = tap_offsets(l, tap);
          for (u8 part = 0; part < parts; ++part) {
            slots.push_back({{static_cast<short>(o[0]), static_cast<short>(o[1]), static_cast<short>(o[2])},
                             static_cast<u8>(panel),
                             part});
          }
        }
      }
      table_slots += slots.size();
      f.most_slots = std::max(f.most_slots, slots.size());
    }
    f.class_of_tile.push_back(static_cast<u8>(index));
    f.slots += std::ssize(f.classes[index]) * (listed ? 1 : f.tiles);
  }
  if (kinds.size() == 1) f.class_of_tile.clear();
  return kinds.size() <= kMaxClasses && table_slots <= kMaxSlots;
}

}  // namespace

std::vector<std::shared_ptr<const Lowering>> lowerings_of(const Problem& problem) {
  std::vector<std::shared_ptr<const Lowering>> lowerings;
  const auto add = [&](const Lowering::Choice& choice) {
    if (auto lowering = lower(problem, choice)) lowerings.push_back(std::move(lowering));
  };
  for (const PhaseForm form : {PhaseForm::aligned, PhaseForm::shifted}) {
    if (form == PhaseForm::shifted && !problem.transposed) break;
    for (const int64_t merged : merges_of(problem)) add({form, merged, 0});
    for (const Index3& factors : widenings_of(problem)) add({form, 1, 0, factors});
    for (int folded = 1; folded <= kAxes && problem.in_channels <= kThinChannels; ++folded) add({form, 1, folded});
  }
  return lowerings;
}

std::optional<Folding> fold(const Problem& problem, const std::shared_ptr<const Lowering>& lowering,
                            const Folding::Choice& choice) {
  constexpr double kSmallFilter = 1 << 25, kMostGrowth = 8;
  Folding f;
  f.lowering = lowering;
  f.choice = choice;
  f.tiles = ceil_div(lowering->columns, int64_t{choice.panel} * choice.panels);
  f.run = static_cast<int>(16 / element_bytes(problem.y.dtype));
  while (f.run > 1 && (choice.fragment % (4 * f.run) != 0 || !has_column_runs(problem, f, problem.y, f.run)))
    f.run /= 2;
  if (problem.epilogue.has_residual) f.residual_run = has_column_runs(problem, f, problem.residual, f.run) ? f.run : 1;
  f.across = choice.phase_inner && choice.panels == 2 && f.run == 2 && lowering->out_step[2] == 2;
  if (choice.paired && (f.run > 1 || !can_pair(problem, *lowering))) return std::nullopt;
  if (!classify_tiles(f, problem.quant.has_w_zero_point ? kWeightParts : 1)) return std::nullopt;
  const double packed = static_cast<double>(f.tiles_across()) * static_cast<double>(f.most_slots) * choice.panel *
                        static_cast<double>(round_up(lowering->depth, 64));
  const auto given = static_cast<double>(weights_of(problem));
  if (packed > std::max(kSmallFilter, kMostGrowth * given) || packed / 4 > kMostIndices) return std::nullopt;

  return f;
}

bool can_pair(const Problem& problem, const Lowering& lowering) {
  const Operand& y = problem.y;
  const int64_t steps = y.batch_stride | y.stride[0] | y.stride[1] | y.channel_stride | problem.axes[2].out;
  return element_bytes(y.dtype) == 2 && y.block == 0 && y.stride[2] == 1 && lowering.out_step[2] == 1 &&
         steps % 2 == 0 && y.alignment >= 4;
}

std::vector<bool> phase_orders(const Problem& problem) {
  const bool helps = problem.transposed && problem.y.block == 0 && problem.axes[2].stride > 1 &&
                     problem.y.stride[2] == 1 && problem.out_channels * problem.groups > 1;
  return helps ? std::vector{false, true} : std::vector{false};
}

Sectors store_sectors(const Problem& problem, const Folding& f, int64_t adjacent) {
  const Lowering& l = *f.lowering;
  const Operand& y = problem.y;
  const auto size = static_cast<int64_t>(element_bytes(y.dtype));
  const int64_t columns = std::min<int64_t>(l.columns, int64_t{f.choice.panel} * f.choice.panels);
  // One store covers 4 runs of 8 rows. A row's runs make pieces that are adjacent in memory, and close rows join
  // theirs.
  const bool dense = y.channel_stride == 1 && y.stride[2] == l.out_channels;
  const int64_t contiguous = f.choice.phase_inner    ? l.out_step[2]
                             : dense                 ? l.out_step[2] * l.out_channels
                             : y.block != 0          ? y.block
                             : y.channel_stride == 1 ? l.out_channels
                                                     : 1;
  const int64_t piece = std::clamp<int64_t>(contiguous, f.run, 4 * f.run) * size,
                pitch = std::abs(y.stride[2]) * l.out_step[2] * size;
  const int64_t rows = pitch < 32 || pitch == piece ? std::min<int64_t>(adjacent, f.choice.paired ? 16 : 8) : 1;
  const int64_t span = (rows - 1) * pitch + piece;
  const int64_t starts = y.batch_stride | y.stride[0] | y.stride[1] | l.shift[2] * y.stride[2] |
                         (y.channel_stride == 1 ? 0 : y.channel_stride);
  const auto bits = static_cast<uint64_t>(32 | span | starts * size | (rows > 1 ? adjacent * pitch : pitch));
  const double ragged = 1 - static_cast<double>(uint64_t{1} << std::countr_zero(bits)) / 32;
  const double spans = 16.0 * static_cast<double>(columns * size) / static_cast<double>(rows * piece),
               each = static_cast<double>(span) / 32 + ragged;
  return {spans * each, spans * (rows > 1 && piece < pitch ? each : std::min(each, 2 * ragged))};
}

Reduction::Reduction(const Problem& p, const Lowering& l, Type operand, int row_bytes)
    : operand(operand), row_bytes(row_bytes), chunk(row_bytes / bytes_of(operand)), chunks(ceil_div(l.depth, chunk)) {
  const auto size = static_cast<int64_t>(element_bytes(p.x.dtype));
  x_bytes = static_cast<int>(size);
  x_run = static_cast<int>(16 / std::max<int64_t>(size, bytes_of(operand)));
  while (l.in_channels % x_run != 0 || !has_channel_runs(p.x, x_run)) x_run /= 2;
  along_rows = l.choice.folded_axes > 0 || !channels_are_inner(p.x);
  plain = !along_rows && x_run * size == 16 && size == bytes_of(operand);

  // A 1D layer would need a program for each remainder of its length.
  if (l.fold_step[2] != 1 || x_run > 1 || chunks > 1 || p.quantized() || p.x.block != 0 || is_1d(p)) return;
  const int64_t channels = p.x.stride[2], planes = channels == 1 ? p.x.channel_stride : 0;
  if (channels != 1 && (channels != l.in_channels || p.x.channel_stride != 1 || l.groups > 1)) return;
  const int64_t line = p.axes[2].in * channels, length = l.fold[2] * channels;
  const int64_t starts = line | p.x.batch_stride | p.x.stride[0] | p.x.stride[1] | planes | p.x.alignment / size;
  for (const int run : {2, 4}) {
    const int64_t loads = l.depth / length * ceil_div(length + run - 1, run);
    // They must save a third of the loads, and fit in a thread's registers.
    if (starts % run == 0 && 3 * loads <= 2 * l.depth && loads * run * size <= 36 * 4 &&
        static_cast<double>(line) < kMostIndices / 2)
      strips = {run, static_cast<int>(channels), loads};
  }
}

Type tensor_core_type(const Problem& problem) {
  return problem.precision == Precision::tf32    ? kTFloat32
         : problem.precision == Precision::mixed ? kFloat16
                                                 : static_cast<Type>(problem.x.dtype);
}

const char* beyond_tensor_cores(const Problem& problem, const Target& target) {
  // They truncate each time they add 32 bytes of depth, and more than 8192 such additions pass the bound.
  constexpr int64_t kMostBytes = int64_t{8192} * 32;
  if (problem.precision == Precision::fp32) return kStrictFloat;
  const Type operand = tensor_core_type(problem);
  if (!has_tensor_cores(target, operand)) return "this GPU has no tensor cores for this precision";
  return terms_per_sum(problem) * bytes_of(operand) > kMostBytes ? "sums at most 65536 products for an output in tf32"
                                                                 : nullptr;
}

std::vector<int> row_widths(const Lowering& lowering, Type operand) {
  constexpr double kMostWaste = 1.2;
  const int64_t bytes = lowering.depth * bytes_of(operand);
  // Products in fp8 leave out the end of the last chunk, and short rows would have their sums moved too often.
  if (operand == kFloat8) return bytes <= 64 ? std::vector{64} : std::vector{128, 64};
  std::vector<int> widths;
  for (const int width : {128, 64, 32}) {
    // A folded row is read by one thread, whose registers hold 32 elements.
    if (lowering.choice.folded_axes > 0 && width > 32 * bytes_of(operand)) continue;
    const bool tight =
        static_cast<double>(round_up(bytes, width)) <= kMostWaste * static_cast<double>(round_up(bytes, 32));
    if (tight && widths.size() < 2) widths.push_back(width);
  }
  return widths;
}

}  // namespace tilefold::cuda
