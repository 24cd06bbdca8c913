// Winograd's algorithm, with its three stages fused per task so that they meet in the cache.
//
// A task transforms the input of its tiles once, into [point][tile][piece][channel]. Then, for each block of output
// channels, it runs a matrix product per point into [point][tile][column] and transforms that back, row by row, on its
// way to y. Transforms along z and y work in place on whole rows; only those along x see single tiles.
#include <optional>
#include <utility>

#include "cpu/tensor_io.hpp"
#include "cpu/winograd/tiling.hpp"
#include "cpu/winograd/weights.hpp"

namespace tilefold::cpu::winograd {
namespace {

class WinogradKernel final : public Kernel {
 public:
  WinogradKernel(std::unique_ptr<const Problem> problem, const Microkernels& isa, Tiling tiling, const Target& target)
      : problem_(std::move(problem)),
        isa_(isa),
        tiling_(std::move(tiling)),
        lowering_(*tiling_.lowering),
        layout_(*problem_, tiling_.scheme, isa, tiling_.blocks),
        grid_(target.workers == kRatedWorkers ? tiling_.grid : tiling_.search(target.workers)),
        tiles_(grid_.largest()[kX] * tiling_.interleaved) {
    for (const PointProducts& product : layout_.products) add_tables(product);
    // Each point's plane is an odd number of cache lines, since a transform walks all of them in step.
    const int64_t slack = tiling_.most_points * 2 * kLineFloats;
    const int64_t positions = tiling_.strip_bundles * tiling_.interleaved * tiling_.scheme.axes[2].outputs;
    row_floats_ = odd_lines(tiling_.row_pixels(tiling_.strip_bundles) * tiling_.chunks.size);
    ScratchLayout scratch;
    lines_ = scratch.add<const char*>(LineQueue::kCapacity);
    staged_ = scratch.add<float>(
        std::max(tiling_.staged_rows * row_floats_, positions * lowering_.units[0].phases * tiling_.blocks.size));
    inputs_ = scratch.add<float>(tiles_ * tiling_.input_floats + slack);
    sums_ = scratch.add<float>(tiles_ * tiling_.sum_floats + slack);
    schedule_ = Schedule(grid_.tasks(), target, scratch.bytes());
    seconds_ = estimated_seconds(tiling_.grid.cycles + pack_cycles(*problem_, target, real(layout_.floats())), target,
                                 schedule_);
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
    const RunArgs& args;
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

  // The inputs that a strip reads for one z piece and one y piece.
  struct Window {
    Index3 first, count, step;  // along x, `count` places of `interleaved` pixels each
    Row row;                    // has the image and the channels
  };

  [[nodiscard]] Window window(const Unit& unit, const Product& product, const Strip& strip, const Index3& piece,
                              int64_t group) const {
    const auto& covers = layout_.products[&product - lowering_.products.data()].covers;
    Window window{{}, {}, {}, {strip.image, {}, 0, 1, group * problem_->in_channels, problem_->in_channels}};
    for (int i = 0; i < kAxes; ++i) {
      const std::vector<Tap>& taps = lowering_.taps_of(unit, product, i);
      const Cover::Piece own = covers[i].piece(piece[i]);
      const int64_t in_step = lowering_.axes[i].in_step, gap = tiling_.scheme.axes[i].gap;
      window.first[i] = strip.position[i] * in_step + taps[own.first_tap].offset;
      window.step[i] = i < 2 ? gap * in_step : gap;
      window.count[i] =
          i < 2 ? covers[i].outputs + own.taps - 1
                : (taps.back().offset - taps[0].offset) / gap + 1 + (strip.bundles * covers[i].outputs - 1) * in_step;
    }
    return window;
  }

  // Calls `visit(row, z, y, first staged pixel)` for each contiguous run of the window.
  template <class Visit>
  void for_each_input(const Window& window, Visit visit) const {
    const int64_t width = tiling_.interleaved, run = width == window.step[2] ? window.count[2] : 1;
    Row row = window.row;
    row.pixels = run * width;
    for_each_index({window.count[0], window.count[1], run == 1 ? window.count[2] : 1}, [&](const Index3& at) {
      for (int i = 0; i < kAxes; ++i) row.at[i] = window.first[i] + at[i] * window.step[i];
      visit(row, at[0], at[1], at[2] * width);
    });
  }

  // The transform along z or y, from x itself into the staged rows, which saves copying them first.
  void transform_from_x(const Work& work, const Window& window, const std::array<Cover, kAxes>& covers,
                        int axis) const {
    const Operand& x = problem_->x;
    const int64_t pixels = window.count[2] * tiling_.interleaved, pitch = window.row.channels;
    const int64_t before = std::clamp<int64_t>(-window.first[2], 0, pixels);
    const int64_t end = std::clamp<int64_t>(problem_->axes[2].in - window.first[2], before, pixels);
    const Cover& cover = covers[axis];
    TransformArgs args{{}, {}, {1, 0, 0}, {end - before, x.stride[2], pitch}, pitch};
    if (x.stride[2] == pitch) args.floats *= std::exchange(args.inner.count, 1);
    for (int64_t other = 0; other < window.count[1 - axis]; ++other) {
      args.absent = 0;
      for (int p = 0; p < cover.points; ++p) {
        const int64_t i = axis == 0 ? p : other, j = axis == 0 ? other : p;
        const Index3 at{window.first[0] + i * window.step[0], window.first[1] + j * window.step[1],
                        window.first[2] + before};
        if (p < window.count[axis] && end > before && at[0] >= 0 && at[0] < problem_->axes[0].in && at[1] >= 0 &&
            at[1] < problem_->axes[1].in) {
          args.from[p] =
              static_cast<const float*>(work.args.x) + x.offset(window.row.image, window.row.first_channel, at);
        } else {
          args.absent |= 1U << p;
        }
        float* row = staged_.in(work.scratch) + (i * covers[1].points + j) * row_floats_;
        std::fill(row, row + before * pitch, 0.F);
        std::fill(row + end * pitch, row + pixels * pitch, 0.F);
        args.to[p] = row + before * pitch;
      }
      isa_.winograd(cover.outputs, cover.taps).input(args);
    }
  }

  // Where the rows of a window lie, ready for the transform along x.
  struct Rows {
    const float* first;
    Index3 step;
  };

  [[nodiscard]] bool lies_within_x(const Window& window) const {
    for (int i = 0; i < kAxes; ++i) {
      // Further along x, since the transform of a short piece reads the input of the tap that it lacks.
      const int64_t last = (window.count[i] + (i < 2 ? -1 : lowering_.axes[i].in_step)) * window.step[i];
      if (window.first[i] < 0 || window.first[i] + last >= problem_->axes[i].in) return false;
    }
    return true;
  }

  // Stages a window and transforms it along z and y, reading x directly at the first step that can.
  [[nodiscard]] Rows stage(const Work& work, const Window& window, const std::array<Cover, kAxes>& covers) const {
    const Cover &z = covers[0], &y = covers[1];
    if (tiling_.reads_plainly && z.taps == 1 && y.taps == 1 && lies_within_x(window)) {
      const Operand& tensor = problem_->x;
      return {static_cast<const float*>(work.args.x) +
                  tensor.offset(window.row.image, window.row.first_channel, window.first),
              {tensor.stride[0] * window.step[0], tensor.stride[1] * window.step[1], tensor.stride[2]}};
    }
    float* staged = staged_.in(work.scratch);
    const int64_t pitch = round_up(window.row.channels, isa_.lanes), slice = y.points * row_floats_;
    const int64_t floats = window.count[2] * tiling_.interleaved * pitch;
    const int from_x = !tiling_.reads_plainly ? -1 : z.taps > 1 ? 0 : y.taps > 1 ? 1 : -1;
    if (from_x >= 0) {
      transform_from_x(work, window, covers, from_x);
    } else {
      for_each_input(window, [&](const Row& row, int64_t i, int64_t j, int64_t pixel) {
        work.io.load(row, staged + i * slice + j * row_floats_ + pixel * pitch, {pitch, 1});
      });
    }
    if (z.taps > 1 && from_x != 0)
      in_place(isa_.winograd(z.outputs, z.taps).input, z.points, staged, slice,
               {window.count[1], row_floats_, row_floats_}, floats);
    if (y.taps > 1 && from_x != 1)
      in_place(isa_.winograd(y.outputs, y.taps).input, y.points, staged, row_floats_, {window.count[0], slice, slice},
               floats);
    return {staged, {slice, row_floats_, pitch}};
  }

  // Applies a transform in place to `count` sets of runs, the runs of a set `point_step` apart.
  static void in_place(Transform transform, int points, float* data, int64_t point_step, TransformArgs::Loop sets,
                       int64_t floats) {
    TransformArgs args{{}, {}, {1, 0, 0}, sets, floats};
    for (int p = 0; p < points; ++p) args.from[p] = args.to[p] = data + p * point_step;
    transform(args);
  }

  // Transforms a window for each x piece. `inputs` is the place of the first of them, for the strip's first tile.
  void transform_input(const Work& work, const Unit& unit, const Product& product, const Window& window,
                       int64_t bundles, float* inputs) const {
    const int64_t index = &product - lowering_.products.data(), width = tiling_.interleaved;
    const auto& covers = layout_.products[index].covers;
    const Cover& x = covers[2];
    const Tables& tables = tables_[index];
    const Rows rows = stage(work, window, covers);
    const std::vector<Tap>& taps = lowering_.taps_of(unit, product, 2);
    const Transform along_x = isa_.winograd(x.outputs, x.taps).input;
    const int64_t pitch = rows.step[2], point_step = lowering_.axes[2].in_step * width * pitch;
    TransformArgs args{{},
                       {},
                       {width, pitch, tables.tile_pitch},
                       {bundles, tiling_.bundle_step * pitch, width * tables.tile_pitch},
                       window.row.channels};
    if (width > 1) std::swap(args.outer, args.inner);
    for_each_index({window.count[0], window.count[1], x.pieces}, [&](const Index3& at) {
      const int64_t place = at[2] == 0 ? 0 : (taps[x.piece(at[2]).first_tap].offset - taps[0].offset) / window.step[2];
      const float* from = rows.first + at[0] * rows.step[0] + at[1] * rows.step[1] + place * width * pitch;
      float* to = inputs + at[2] * tiling_.piece_pitch + (at[0] * covers[1].points + at[1]) * x.points * tables.plane;
      for (int k = 0; k < x.points; ++k) {
        args.from[k] = from + k * point_step;
        args.to[k] = to + k * tables.plane;
      }
      along_x(args);
    });
  }

  void transform_inputs(const Work& work, const Column& column) const {
    const Unit& unit = lowering_.units[column.unit];
    const int64_t channels = problem_->in_channels, chunk = tiling_.chunks.size;
    tiling_.for_each_strip(work.first_bundle, work.bundles, [&](const Strip& strip) {
      float* inputs = inputs_.in(work.scratch);
      for (int64_t index = unit.first_product; index < unit.first_product + unit.products; ++index) {
        const Product& product = lowering_.products[index];
        const PointProducts& points = layout_.products[index];
        float* to = inputs + strip.first_tile * tables_[index].tile_pitch;
        for_each_index({points.covers[0].pieces, points.covers[1].pieces, 1}, [&](const Index3& piece) {
          Window part = window(unit, product, strip, piece, column.group);
          for (int64_t in = 0; in < channels; in += chunk, part.row.first_channel += chunk) {
            part.row.channels = std::min(chunk, channels - in);
            transform_input(work, unit, product, part, strip.bundles, to + in);
          }
          to += points.covers[2].pieces * tiling_.piece_pitch;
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
    if (z.taps > 1) in_place(isa_.winograd(z.outputs, z.taps).output, z.points, sums, slice, {1, 0, 0}, slice);
    if (y.taps > 1)
      in_place(isa_.winograd(y.outputs, y.taps).output, y.points, sums, line, {z.outputs, slice, slice}, line);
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
        if (row.at[i] >= problem_->axes[i].out || (i < 2 && row.at[i] < 0)) return;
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

  // The output transform along x of one line, from each of the unit's products, to pixels `step` apart.
  void transform_line(const Work& work, const Unit& unit, const Strip& strip, int64_t z, int64_t y, const float* bias,
                      int64_t channels, float* line, int64_t step, Bounds bounds) const {
    const int64_t width = tiling_.interleaved, tiles = work.bundles * width, pitch = unit.phases * step;
    const float* sums = sums_.in(work.scratch);
    for (int64_t index = unit.first_product; index < unit.first_product + unit.products; ++index) {
      const Product& product = lowering_.products[index];
      const PointProducts& points = layout_.products[index];
      const Cover& x = points.covers[2];
      const int64_t columns = product.phases * channels, padded = layout_.panels.padded(columns);
      const int64_t plane = odd_lines(tiles * padded), run = step == channels ? product.phases : 1;
      const float* from = sums + (z * points.covers[1].points + y) * x.points * plane + strip.first_tile * padded;
      TransformArgs args{
          {}, {}, {width, padded, pitch}, {strip.bundles, width * padded, x.outputs * width * pitch}, run * channels};
      if (width > 1) std::swap(args.outer, args.inner);
      args.bias = bias;
      args.bounds = bounds;
      for (int64_t phase = 0; phase < product.phases; phase += run) {
        float* to = line + (product.first_phase + phase - unit.phase[2]) * step;
        for (int k = 0; k < x.points; ++k) args.from[k] = from + k * plane + phase * channels;
        for (int k = 0; k < x.outputs; ++k) args.to[k] = to + k * width * pitch;
        isa_.winograd(x.outputs, x.taps).output(args);
      }
      sums += points.point_count() * plane;
      bias += layout_.product_floats(index, columns);
    }
  }

  // Bundles that lie within y go there directly if they may. The others pass through a line of scratch memory.
  void store_line(const Work& work, const Column& column, const Strip& strip, int64_t z, int64_t y, const Row& row,
                  const float* bias) const {
    const Unit& unit = lowering_.units[column.unit];
    const int64_t pixels = tiling_.scheme.axes[2].outputs * tiling_.interleaved * lowering_.axes[2].out_step;
    const auto part = [&](int64_t first, int64_t end, bool plainly) {
      if (first == end) return;
      Strip own = strip;
      own.bundles = end - first;
      own.first_tile += first * tiling_.interleaved;
      Row start = row;
      start.at[2] += first * pixels;
      if (plainly) {
        float* to = static_cast<float*>(work.args.y) + problem_->y.offset(row.image, row.first_channel, start.at);
        return transform_line(work, unit, own, z, y, bias, row.channels, to, problem_->y.stride[2],
                              output_bounds(*problem_));
      }
      float* line = staged_.in(work.scratch);
      transform_line(work, unit, own, z, y, bias, row.channels, line, row.channels, kUnbounded);
      for_each_run(column, own, start, [&](const Row& run, int64_t position) {
        work.io.store(run, line + position * unit.phases * row.channels, {row.channels, 1});
      });
    };
    if (!tiling_.writes_plainly) return part(0, strip.bundles, false);
    const int64_t first = row.at[2] < 0 ? 1 : 0, room = problem_->axes[2].out - row.at[2];
    const int64_t end = room >= strip.bundles * pixels ? strip.bundles : std::max(room / pixels, first);
    part(0, first, false);
    part(first, end, true);
    part(end, strip.bundles, false);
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
    tiling_.for_each_strip(work.first_bundle, work.bundles, [&](const Strip& strip) {
      for_each_line(column, strip,
                    [&](int64_t z, int64_t y, const Row& row) { store_line(work, column, strip, z, y, row, packed); });
    });
  }

  // Lists the outputs of this column and, before a new task, that task's inputs.
  void look_ahead(Work& work, const Column& current, std::optional<Box> next) const {
    work.queue.restart(layout_.block_floats(current.unit));
    if (!is_worth_prefetching(*problem_)) return;
    tiling_.for_each_strip(work.first_bundle, work.bundles, [&](const Strip& strip) {
      for_each_line(current, strip, [&](int64_t, int64_t, const Row& first) {
        for_each_run(current, strip, first, [&](const Row& row, int64_t) { work.io.expect_store(row, work.queue); });
      });
    });
    if (!next) return;
    const Column coming = column(next->first[kColumns]);
    const Unit& unit = lowering_.units[coming.unit];
    tiling_.for_each_strip(next->first[kX], next->size[kX], [&](const Strip& strip) {
      for_each_input(window(unit, lowering_.products[unit.first_product], strip, {}, coming.group),
                     [&](const Row& row, auto...) { work.io.expect_load(row, work.queue); });
    });
  }

  void run_task(const RunArgs& args, int64_t task, char* scratch) const {
    const Box box = grid_.box(task);
    Work work{args, {*problem_, isa_, args}, scratch, LineQueue(lines_.in(scratch)), box.first[kX], box.size[kX]};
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
  double seconds_ = 0;
  int64_t tiles_, row_floats_ = 0;
  std::vector<Tables> tables_;
  Schedule schedule_;
  ScratchLayout::Part<const char*> lines_;
  ScratchLayout::Part<float> staged_, inputs_, sums_;
};

}  // namespace

Offer make_kernel(std::unique_ptr<const Problem> problem, const Microkernels& isa, Tiling tiling,
                  const Target& target) {
  return std::make_unique<const WinogradKernel>(std::move(problem), isa, std::move(tiling), target);
}

}  // namespace tilefold::cpu::winograd
