// Winograd's algorithm, with its three stages fused per task so that they meet in the cache.
//
// A task transforms the input of its tiles once, into [point][tile][piece][channel]. Then, for each block of output
// channels, it runs a matrix product per point into [point][tile][column] and transforms that back, row by row, on its
// way to y. Transforms along z and y work in place on whole rows; only those along x see single tiles.
#include <numeric>
#include <optional>

#include "cpu/algorithms.hpp"
#include "cpu/tensor_io.hpp"
#include "cpu/winograd/tiling.hpp"
#include "cpu/winograd/weights.hpp"

namespace tilefold::cpu {
namespace winograd {
namespace {

// With fewer channels the transforms cost more than the products save. More taps or phases make plans slow to build.
constexpr int64_t kLeastChannels = 8, kMostKernelTaps = 512, kMostPhases = 256, kMostInChannels = 16384;
constexpr int64_t kBlockChannels = 64, kUnitColumns = 512;

class WinogradKernel final : public Kernel {
 public:
  WinogradKernel(std::unique_ptr<const Problem> problem, const Microkernels& isa, Tiling tiling, int workers)
      : problem_(std::move(problem)),
        isa_(isa),
        tiling_(std::move(tiling)),
        lowering_(*tiling_.lowering),
        layout_(*problem_, tiling_.scheme, isa, tiling_.blocks),
        grid_(workers == kRatedWorkers ? tiling_.grid : tiling_.search(workers)),
        seconds_(estimated_seconds(tiling_.grid.cycles, workers)),
        tiles_(grid_.largest()[kX] * tiling_.interleaved) {
    for (const PointProducts& product : layout_.products) add_tables(product);
    // Each point's plane is an odd number of cache lines, since a transform walks all of them in step.
    const int64_t slack = tiling_.most_points * 2 * kLineFloats;
    const int64_t positions = tiling_.strip_bundles * tiling_.interleaved * tiling_.scheme.axes[2].outputs;
    row_floats_ = odd_lines(tiling_.row_pixels(tiling_.strip_bundles) * tiling_.chunks.size);
    ScratchLayout scratch;
    lines_ = scratch.add<const char*>(LineQueue::kCapacity);
    staged_ =
        scratch.add<float>(std::max(tiling_.staged_rows * row_floats_,
                                    2 * positions * (lowering_.units[0].phases * tiling_.blocks.size + kLineFloats)));
    inputs_ = scratch.add<float>(tiles_ * tiling_.input_floats + slack);
    sums_ = scratch.add<float>(tiles_ * tiling_.sum_floats + slack);
    schedule_ = Schedule(grid_.tasks(), workers, scratch.bytes());
  }

  [[nodiscard]] Needs needs() const override {
    std::string name;
    for (const Cover& cover : layout_.products.back().covers) name += cat("F(", cover.outputs, ",", cover.taps, ")");
    const char* form = lowering_.form == PhaseForm::shifted ? ", shifted phases" : "";
    return {.estimated_seconds = seconds_,
            .workspace_bytes = schedule_.workspace_bytes(),
            .packed_bytes = static_cast<size_t>(layout_.floats()) * sizeof(float),
            .packed_format = cat(isa_.name, name, tiling_.scheme.most_taps, form),
            .detail = cat(isa_.name, ", ", name, form, ", ", grid_.tasks(), " tasks of ", tiles_, " tiles by ",
                          grid_.largest()[kColumns], " blocks of ", lowering_.units[0].phases * tiling_.blocks.size,
                          " columns")};
  }

  void pack(const PackArgs& args) const override { layout_.pack(*problem_, lowering_, isa_, args); }

  void run(const RunArgs& args) const override {
    schedule_.run(args, [&](int64_t task, char* scratch) { run_task(args, task, scratch); });
  }

 private:
  static constexpr int64_t kLineFloats = kLineBytes / sizeof(float);

  // What the products of one PointProducts look up.
  struct Tables {
    int64_t tile_pitch, plane;  // floats of transformed input, per tile and per point
    std::vector<int64_t> rows, steps;
    std::vector<int64_t> first_step;  // of each point
  };

  struct Column {
    int64_t group, unit, block;
  };

  struct Work {
    TensorIo io;
    char* scratch;
    LineQueue queue;
    int64_t first_bundle, bundles;
  };

  static int64_t odd_lines(int64_t floats) { return (ceil_div(floats, kLineFloats) | 1) * kLineFloats; }

  void add_tables(const PointProducts& product) {
    Tables& tables = tables_.emplace_back();
    tables.tile_pitch = spread_pitch(product.piece_count() * tiling_.piece_pitch);
    tables.plane = odd_lines(tiles_ * tables.tile_pitch);
    for (int64_t tile = 0; tile < tiles_; ++tile) tables.rows.push_back(tile * tables.tile_pitch);
    const auto pieces_of = [&](int64_t point) {
      return std::span(product.pieces.data() + product.first_term[point],
                       product.pieces.data() + product.first_term[point + 1]);
    };
    std::vector<int64_t> distinct;
    for (int64_t point = 0; point < product.point_count(); ++point) {
      const auto same =
          std::ranges::find_if(distinct, [&](int64_t p) { return std::ranges::equal(pieces_of(p), pieces_of(point)); });
      tables.first_step.push_back(same != distinct.end() ? tables.first_step[*same] : std::ssize(tables.steps));
      if (same != distinct.end()) continue;
      distinct.push_back(point);
      for (const int64_t piece : pieces_of(point)) {
        for (int64_t in = 0; in < problem_->in_channels; ++in) tables.steps.push_back(piece * tiling_.piece_pitch + in);
      }
    }
  }

  [[nodiscard]] Column column(int64_t index) const {
    const int64_t blocks = tiling_.blocks.count(), units = std::ssize(lowering_.units);
    return {index / blocks / units, index / blocks % units, index % blocks};
  }

  // Calls `visit(row, z point, y point, first staged pixel)` for the rows of x that one z piece and one y piece read.
  template <class Visit>
  void for_each_input(const Unit& unit, const Product& product, const Strip& strip, const Index3& piece, Row row,
                      Visit visit) const {
    const auto& covers = layout_.products[&product - lowering_.products.data()].covers;
    const auto& axes = tiling_.scheme.axes;
    Index3 first{}, count{};
    for (int i = 0; i < kAxes; ++i) {
      const Cover::Piece own = covers[i].piece(piece[i]);
      first[i] =
          strip.position[i] * lowering_.axes[i].in_step + lowering_.taps_of(unit, product, i)[own.first_tap].offset;
      count[i] = covers[i].outputs + own.taps - 1;
    }
    const std::vector<Tap>& taps = lowering_.taps_of(unit, product, 2);
    const int64_t width = tiling_.interleaved, gap = axes[2].gap;
    const int64_t places = (taps.back().offset - taps[0].offset) / gap + 1 +
                           (strip.bundles * axes[2].outputs - 1) * lowering_.axes[2].in_step;
    const int64_t run = width == gap ? places : 1;
    row.image = strip.image;
    row.pixels = run * width;
    for (int64_t z = 0; z < count[0]; ++z) {
      for (int64_t y = 0; y < count[1]; ++y) {
        for (int64_t place = 0; place < places; place += run) {
          row.at = {first[0] + z * axes[0].gap * lowering_.axes[0].in_step,
                    first[1] + y * axes[1].gap * lowering_.axes[1].in_step, first[2] + place * gap};
          visit(row, z, y, place * width);
        }
      }
    }
  }

  // Applies a transform in place to `count` sets of runs, the runs of a set `point_step` apart.
  static void in_place(Transform transform, int points, float* data, int64_t point_step, TransformArgs::Loop outer,
                       TransformArgs::Loop inner, int64_t floats) {
    TransformArgs args{{}, {}, outer, inner, floats, nullptr};
    for (int p = 0; p < points; ++p) args.from[p] = args.to[p] = data + p * point_step;
    transform(args);
  }

  // Transforms one chunk of channels of a strip, for one z piece and one y piece, into `inputs`.
  void transform_input(const Work& work, const Unit& unit, const Product& product, const Strip& strip, Index3 piece,
                       const Row& channels, float* inputs) const {
    const int64_t index = &product - lowering_.products.data(), width = tiling_.interleaved;
    const auto& [z, y, x] = layout_.products[index].covers;
    const Tables& tables = tables_[index];
    const int64_t pitch = round_up(channels.channels, isa_.lanes), floats = tiling_.row_pixels(strip.bundles) * pitch;
    float* staged = staged_.in(work.scratch);
    for_each_input(unit, product, strip, piece, channels, [&](const Row& row, int64_t i, int64_t j, int64_t pixel) {
      work.io.load(row, staged + (i * y.points + j) * row_floats_ + pixel * pitch, {pitch, 1});
    });
    const int64_t slice = y.points * row_floats_;
    const int64_t z_rows = z.outputs + z.piece(piece[0]).taps - 1, y_rows = y.outputs + y.piece(piece[1]).taps - 1;
    if (z.taps > 1) {
      in_place(isa_.winograd(z.outputs, z.taps).input, z.points, staged, slice, {1, 0, 0},
               {y_rows, row_floats_, row_floats_}, floats);
    }
    const std::vector<Tap>& taps = lowering_.taps_of(unit, product, 2);
    const Transform along_x = isa_.winograd(x.outputs, x.taps).input;
    const int64_t point_step = lowering_.axes[2].in_step * width * pitch;
    TransformArgs args{{},
                       {},
                       {strip.bundles, tiling_.bundle_step * pitch, width * tables.tile_pitch},
                       {width, pitch, tables.tile_pitch},
                       pitch,
                       nullptr};
    for (int64_t i = 0; i < z_rows; ++i) {
      if (y.taps > 1)
        in_place(isa_.winograd(y.outputs, y.taps).input, y.points, staged + i * slice, row_floats_, {1, 0, 0},
                 {1, 0, 0}, floats);
      for (piece[2] = 0; piece[2] < x.pieces; ++piece[2]) {
        const int64_t place = (taps[x.piece(piece[2]).first_tap].offset - taps[0].offset) / tiling_.scheme.axes[2].gap;
        float* to = inputs + strip.first_tile * tables.tile_pitch +
                    ((piece[0] * y.pieces + piece[1]) * x.pieces + piece[2]) * tiling_.piece_pitch;
        for (int64_t j = 0; j < y_rows; ++j) {
          for (int k = 0; k < x.points; ++k) {
            args.from[k] = staged + i * slice + j * row_floats_ + place * width * pitch + k * point_step;
            args.to[k] = to + ((i * y.points + j) * x.points + k) * tables.plane;
          }
          along_x(args);
        }
      }
    }
  }

  void transform_inputs(const Work& work, const Column& column) const {
    const Unit& unit = lowering_.units[column.unit];
    const int64_t channels = problem_->in_channels, chunk = tiling_.chunks.size;
    tiling_.for_each_strip(work.first_bundle, work.bundles, [&](const Strip& strip) {
      float* inputs = inputs_.in(work.scratch);
      for (int64_t index = unit.first_product; index < unit.first_product + unit.products; ++index) {
        const PointProducts& points = layout_.products[index];
        for_each_index({points.covers[0].pieces, points.covers[1].pieces, 1}, [&](const Index3& piece) {
          for (int64_t in = 0; in < channels; in += chunk) {
            const Row row{0, {}, 0, 1, column.group * channels + in, std::min(chunk, channels - in)};
            transform_input(work, unit, lowering_.products[index], strip, piece, row, inputs + in);
          }
        });
        inputs += points.point_count() * tables_[index].plane;
      }
    });
  }

  // The products of every point, then the output transforms along z and y.
  void multiply(Work& work, int64_t index, const float* inputs, const float* weights, int64_t columns,
                float* sums) const {
    const PointProducts& points = layout_.products[index];
    const Tables& tables = tables_[index];
    const auto& [z, y, x] = points.covers;
    PanelArgs call{};
    call.rows = tables.rows.data();
    call.row_count = work.bundles * tiling_.interleaved;
    call.c_step = call.addend_step = layout_.panels.padded(columns);
    const int64_t plane = odd_lines(call.row_count * call.c_step);
    for (int64_t point = 0; point < points.point_count(); ++point) {
      const int64_t terms = (points.first_term[point + 1] - points.first_term[point]) * problem_->in_channels;
      const int64_t depth = terms <= tiling_.depth ? terms : Pieces::even(terms, tiling_.depth, 1).size;
      call.a = inputs + point * tables.plane;
      layout_.panels.for_each(columns, [&](int64_t first, int64_t, int64_t width) {
        call.columns = width;
        call.c = sums + point * plane + first;
        for (int64_t k = 0; k < terms; k += depth) {
          call.steps = tables.steps.data() + tables.first_step[point] + k;
          call.depth = std::min(depth, terms - k);
          call.b = weights;
          call.addend = k == 0 ? nullptr : call.c;
          weights += call.depth * width;
          call.lookahead = work.queue.take(call.depth * width, weights, call.depth * width);
          isa_.multiply_panel(call);
        }
      });
    }
    const int64_t line = x.points * plane, slice = y.points * line;
    if (z.taps > 1)
      in_place(isa_.winograd(z.outputs, z.taps).output, z.points, sums, slice, {1, 0, 0}, {1, 0, 0}, slice);
    if (y.taps > 1)
      in_place(isa_.winograd(y.outputs, y.taps).output, y.points, sums, line, {1, 0, 0}, {z.outputs, slice, slice},
               line);
  }

  // Calls `visit(z, y, row)` for each line of positions that the strip has within y. `row` starts at its first output.
  template <class Visit>
  void for_each_line(const Column& column, const Strip& strip, Visit visit) const {
    const Unit& unit = lowering_.units[column.unit];
    const auto& axes = tiling_.scheme.axes;
    const int64_t channel = column.group * problem_->out_channels + column.block * tiling_.blocks.size;
    for_each_index({axes[0].outputs, axes[1].outputs, 1}, [&](const Index3& at) {
      Row row{strip.image, {}, 0, 1, channel, tiling_.blocks.size_of(column.block)};
      for (int i = 0; i < kAxes; ++i) {
        const LoweredAxis& axis = lowering_.axes[i];
        row.at[i] = (strip.position[i] + at[i] * axes[i].gap) * axis.out_step + axis.phases[unit.phase[i]].first_output;
        if (row.at[i] >= problem_->axes[i].out) return;
      }
      visit(at[0], at[1], row);
    });
  }

  // Calls `visit(row, position)` for each contiguous run of a line's outputs, with its place in the line.
  template <class Visit>
  void for_each_run(const Column& column, const Strip& strip, Row row, Visit visit) const {
    const int64_t phases = lowering_.units[column.unit].phases, out_step = lowering_.axes[2].out_step;
    const int64_t width = tiling_.interleaved, gap = tiling_.scheme.axes[2].gap, first = row.at[2];
    const int64_t places = strip.bundles * tiling_.scheme.axes[2].outputs;
    if (phases == out_step && width == gap) {
      row.pixels = places * width * phases;
      return visit(row, 0);
    }
    const int64_t run = phases == out_step ? strip.interleaved : 1;
    row.pixels = run * phases;
    for (int64_t place = 0; place < places; ++place) {
      for (int64_t i = 0; i < strip.interleaved; i += run) {
        row.at[2] = first + (place * gap + i) * out_step;
        visit(row, place * width + i);
      }
    }
  }

  // The output transform along x of one line, from each of the unit's products, into [position][phase][channel].
  void transform_line(const Work& work, const Unit& unit, const Strip& strip, int64_t z, int64_t y, const float* bias,
                      int64_t channels, float* line) const {
    const int64_t width = tiling_.interleaved, tiles = work.bundles * width, pitch = unit.phases * channels;
    const float* sums = sums_.in(work.scratch);
    float* spare = line + round_up(strip.bundles * tiling_.scheme.axes[2].outputs * width * pitch, kLineFloats);
    for (int64_t index = unit.first_product; index < unit.first_product + unit.products; ++index) {
      const Product& product = lowering_.products[index];
      const PointProducts& points = layout_.products[index];
      const Cover& x = points.covers[2];
      const int64_t columns = product.phases * channels, padded = layout_.panels.padded(columns);
      const int64_t plane = odd_lines(tiles * padded), step = padded == columns ? pitch : padded;
      // Transforms write whole vectors, so ragged columns take a detour.
      float *own = line + (product.first_phase - unit.phase[2]) * channels, *to = padded == columns ? own : spare;
      TransformArgs args{{},     {},  {strip.bundles, width * padded, x.outputs * width * step}, {width, padded, step},
                         padded, bias};
      for (int k = 0; k < x.points; ++k) {
        args.from[k] = sums + ((z * points.covers[1].points + y) * x.points + k) * plane + strip.first_tile * padded;
        args.to[k] = to + std::min(k, x.outputs - 1) * width * step;
      }
      isa_.winograd(x.outputs, x.taps).output(args);
      if (to != own)
        isa_.load({DType::float32, to, {step, 1}, own, {pitch, 1}, strip.bundles * x.outputs * width, columns, {}});
      sums += points.point_count() * plane;
      bias += layout_.product_floats(index, columns);
    }
  }

  void compute(Work& work, const Column& column, const float* packed) const {
    const Unit& unit = lowering_.units[column.unit];
    const int64_t channels = tiling_.blocks.size_of(column.block);
    const float *inputs = inputs_.in(work.scratch), *weights = packed;
    float* sums = sums_.in(work.scratch);
    for (int64_t index = unit.first_product; index < unit.first_product + unit.products; ++index) {
      const int64_t columns = lowering_.products[index].phases * channels, padded = layout_.panels.padded(columns);
      const int64_t points = layout_.products[index].point_count();
      multiply(work, index, inputs, weights + padded, columns, sums);
      inputs += points * tables_[index].plane;
      weights += layout_.product_floats(index, columns);
      sums += points * odd_lines(work.bundles * tiling_.interleaved * padded);
    }
    float* line = staged_.in(work.scratch);
    tiling_.for_each_strip(work.first_bundle, work.bundles, [&](const Strip& strip) {
      for_each_line(column, strip, [&](int64_t z, int64_t y, const Row& first) {
        transform_line(work, unit, strip, z, y, packed, channels, line);
        for_each_run(column, strip, first, [&](const Row& row, int64_t position) {
          work.io.store(row, line + position * unit.phases * channels, {channels, 1});
        });
      });
    });
  }

  // Lists the outputs of this column and, before a new task, that task's inputs.
  void look_ahead(Work& work, const Column& current, std::optional<Box> next) const {
    work.queue.restart(layout_.block_floats(current.unit));
    tiling_.for_each_strip(work.first_bundle, work.bundles, [&](const Strip& strip) {
      for_each_line(current, strip, [&](int64_t, int64_t, const Row& first) {
        for_each_run(current, strip, first, [&](const Row& row, int64_t) { work.io.expect_store(row, work.queue); });
      });
    });
    if (!next) return;
    const Column coming = column(next->first[kColumns]);
    const Unit& unit = lowering_.units[coming.unit];
    const Row channels{0, {}, 0, 1, coming.group * problem_->in_channels, problem_->in_channels};
    tiling_.for_each_strip(next->first[kX], next->size[kX], [&](const Strip& strip) {
      for_each_input(unit, lowering_.products[unit.first_product], strip, {}, channels,
                     [&](const Row& row, auto...) { work.io.expect_load(row, work.queue); });
    });
  }

  void run_task(const RunArgs& args, int64_t task, char* scratch) const {
    const Box box = grid_.box(task);
    Work work{{*problem_, isa_, args}, scratch, LineQueue(lines_.in(scratch)), box.first[kX], box.size[kX]};
    const int64_t end = box.first[kColumns] + box.size[kColumns];
    for (int64_t index = box.first[kColumns]; index < end; ++index) {
      const Column current = column(index);
      const Unit* unit = &lowering_.units[current.unit];
      if (index == box.first[kColumns] ||
          (current.block == 0 && (current.unit == 0 || !tiling_.same_input(*unit, unit[-1]))))
        transform_inputs(work, current);
      look_ahead(work, current,
                 index == end - 1 && task + 1 < grid_.tasks() ? std::optional(grid_.box(task + 1)) : std::nullopt);
      compute(work, current,
              static_cast<const float*>(args.packed) + layout_.offset(current.group, current.unit, current.block));
    }
  }

  std::unique_ptr<const Problem> problem_;
  const Microkernels& isa_;
  Tiling tiling_;
  const Lowering& lowering_;
  WeightLayout layout_;
  Grid grid_;
  double seconds_;
  int64_t tiles_, row_floats_ = 0;
  std::vector<Tables> tables_;
  Schedule schedule_;
  ScratchLayout::Part<const char*> lines_;
  ScratchLayout::Part<float> staged_, inputs_, sums_;
};

std::string reason_to_decline(const Problem& problem) {
  if (const char* reason = cannot_tile(problem)) return reason;
  if (!can_transform(problem, 0) && !can_transform(problem, 1) && !can_transform(problem, 2))
    return "needs an axis whose kernel is longer than its stride, and not both strided and dilated";
  if (problem.in_channels < kLeastChannels || problem.in_channels > kMostInChannels || problem.out_channels < 2)
    return cat("needs from ", kLeastChannels, " to ", kMostInChannels,
               " input channels and at least 2 output channels per group");
  int64_t phases = 1;
  for (const Axis& axis : problem.axes) {
    if (!problem.transposed) break;
    if (axis.kernel < axis.stride || std::gcd(axis.stride, axis.dilation) > 1) return "needs a tap in every phase";
    phases *= axis.stride;
  }
  if (problem.taps() > kMostKernelTaps || phases > kMostPhases)
    return cat("needs at most ", kMostKernelTaps, " taps and ", kMostPhases, " phases in all");
  return {};
}

// The tile extents worth trying for a given one along the last axis that can be transformed.
std::vector<std::array<int, kAxes>> tile_shapes(const Problem& problem, int outputs) {
  std::vector<std::array<int, kAxes>> shapes{{1, 1, 1}};
  int taken = 0;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (!can_transform(problem, axis)) continue;
    if (taken == 0) shapes[0][axis] = outputs;
    for (size_t i = 0, count = shapes.size(); i < count && taken > 0; ++i) {
      if (taken == 2 && i == 0) continue;
      for (const int other : {2, 4}) {
        if (other >= outputs || (taken == 1 && other == 2 && outputs > 4)) continue;
        shapes.push_back(shapes[i]);
        shapes.back()[axis] = other;
      }
      if (taken == 2 && outputs > 4) continue;
      shapes.push_back(shapes[i]);
      shapes.back()[axis] = outputs;
    }
    ++taken;
  }
  return shapes;
}

}  // namespace
}  // namespace winograd

Offer plan_winograd(const Problem& given, const Microkernels& isa, const Target& target, int outputs) {
  using namespace winograd;  // NOLINT(google-build-using-namespace)
  if (std::string reason = reason_to_decline(given); !reason.empty()) return reason;
  auto problem = std::make_unique<const Problem>(given);
  const int64_t readable = WeightReader::kBufferFloats / given.taps() / isa.lanes * isa.lanes;
  const Pieces blocks = Pieces::even(given.out_channels, std::min(kBlockChannels, readable), isa.lanes);
  std::optional<Tiling> best;
  for (const PhaseForm form : phase_forms(given)) {
    const auto lowering = std::make_shared<const Lowering>(given, form, kUnitColumns / blocks.size, true);
    for (const auto& shape : tile_shapes(given, outputs)) {
      // Longer pieces take fewer products but round worse, so shorter ones are tried only where those fail.
      for (int most_taps = kMostTaps; most_taps >= 2; --most_taps) {
        Tiling tiling(*problem, isa, lowering, Scheme(given, *lowering, shape, most_taps), blocks);
        if (tiling.grid.cycles == kDoesNotFit) continue;
        if (!best || tiling.grid.cycles < best->grid.cycles) best = std::move(tiling);
        break;
      }
    }
  }
  if (!best) return "its tiles would not fit in a thread's scratch memory";
  return std::make_unique<const WinogradKernel>(std::move(problem), isa, std::move(*best), target.workers);
}

}  // namespace tilefold::cpu
