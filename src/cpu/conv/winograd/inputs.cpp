// Winograd's first stage: windows of x, staged and transformed along z, y and x in turn.
#include <optional>
#include <utility>

#include "cpu/conv/winograd/guard.hpp"
#include "cpu/conv/winograd/task.hpp"

namespace tilefold::cpu::winograd {
namespace {

class Inputs {
 public:
  Inputs(const Arrangement& arrangement, Work& work)
      : arrangement_(arrangement),
        problem_(arrangement.problem),
        tiling_(arrangement.tiling),
        lowering_(arrangement.lowering),
        work_(work) {}

  void transform(const Column& column) {
    const bool guarded = !arrangement_.arithmetic.exact, hopeless = guarded && work_.limits.sparse_ratio < 1;
    std::fill_n(work_.plain, work_.bundles, hopeless);
    if (!hopeless) {
      work_.plain_turn = false;
      tiling_.for_each_strip(work_.first_bundle, work_.bundles,
                             [&](const Strip& strip) { transform_strip(column, strip, guarded); });
    }
    work_.plain_bundles = std::count(work_.plain, work_.plain + work_.bundles, true);
    if (work_.plain_bundles == 0) return;
    work_.plain_turn = true;
    for_each_run(tiling_, work_, [&](const Strip& run, int64_t) { transform_strip(column, run, false); });
  }

  void expect(const Column& column, const Box& task) const {
    const Unit& unit = lowering_.units[column.unit];
    tiling_.for_each_strip(task.first[kX], task.size[kX], [&](const Strip& strip) {
      for_each_input(window(unit, lowering_.products[unit.first_product], strip, {}, column.group),
                     [&](const Row& row, auto...) {
                       work_.io.expect_load(arrangement_.arithmetic.in_channels(row), work_.queue);
                     });
    });
  }

 private:
  // The inputs that a strip reads for one z piece and one y piece.
  struct Window {
    Index3 first, count, step;  // along x, `count` places of `interleaved` pixels each
    Row row;                    // has the image and the channels
  };

  void transform_strip(const Column& column, const Strip& strip, bool guarded) {
    const Unit& unit = lowering_.units[column.unit];
    const int64_t channels = problem_.in_channels, chunk = tiling_.chunks.size;
    float* inputs = work_.inputs;
    for (int64_t index = unit.first_product; index < unit.first_product + unit.products; ++index) {
      const Product& product = lowering_.products[index];
      const PointProducts& points = arrangement_.layout.products[index];
      const auto& covers = points.covers;
      if (guarded) guard_.emplace(arrangement_, work_, index, strip);
      float* to = inputs + (work_.first_tile + strip.first_tile) * arrangement_.tables[index].tile_pitch;
      for_each_index({covers[0].pieces, covers[1].pieces, 1}, [&](const Index3& piece) {
        Window part = window(unit, product, strip, piece, column.group);
        for (int64_t in = 0; in < channels; in += chunk, part.row.first_channel += chunk) {
          part.row.channels = std::min(chunk, channels - in);
          transform_input(unit, product, part, strip.bundles, to + in);
        }
        if (guard_)
          guard_->close_piece(static_cast<int>(part.count[0]) - covers[0].outputs + 1,
                              static_cast<int>(part.count[1]) - covers[1].outputs + 1);
        to += covers[2].pieces * tiling_.piece_pitch;
      });
      if (guard_) guard_->judge();
      guard_.reset();
      inputs += points.point_count() * arrangement_.tables[index].plane;
    }
  }

  [[nodiscard]] Window window(const Unit& unit, const Product& product, const Strip& strip, const Index3& piece,
                              int64_t group) const {
    const auto& covers = arrangement_.layout.products[&product - lowering_.products.data()].covers;
    Window window{{}, {}, {}, {strip.image, {}, 0, 1, group * problem_.in_channels, problem_.in_channels}};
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
  void transform_from_x(const Window& window, const std::array<Cover, kAxes>& covers, int axis) const {
    const Operand& x = problem_.x;
    const int64_t pixels = window.count[2] * tiling_.interleaved, pitch = window.row.channels;
    const int64_t before = std::clamp<int64_t>(-window.first[2], 0, pixels);
    const int64_t end = std::clamp<int64_t>(problem_.axes[2].in - window.first[2], before, pixels);
    const Cover& cover = covers[axis];
    TransformArgs args{{}, {}, {1, 0, 0}, {end - before, x.stride[2], pitch}, pitch};
    if (x.block != 0) {
      args.outer = {pitch / x.block, x.block_stride, x.block};
      args.floats = x.block;
    } else if (x.stride[2] == pitch) {
      args.floats *= std::exchange(args.inner.count, 1);
    }
    const ProductKernels& dot = x.block != 0 ? *tiling_.block_reader : arrangement_.dot;
    for (int64_t other = 0; other < window.count[1 - axis]; ++other) {
      args.absent = 0;
      for (int p = 0; p < cover.points; ++p) {
        const int64_t i = axis == 0 ? p : other, j = axis == 0 ? other : p;
        const Index3 at{window.first[0] + i * window.step[0], window.first[1] + j * window.step[1],
                        window.first[2] + before};
        if (p < window.count[axis] && end > before && at[0] >= 0 && at[0] < problem_.axes[0].in && at[1] >= 0 &&
            at[1] < problem_.axes[1].in) {
          args.from[p] =
              static_cast<const float*>(work_.args.x) + x.offset(window.row.image, window.row.first_channel, at);
        } else {
          args.absent |= 1U << p;
        }
        float* row = arrangement_.staged.in(work_.scratch) + (i * covers[1].points + j) * arrangement_.row_floats;
        std::fill(row, row + before * pitch, 0.F);
        std::fill(row + end * pitch, row + pixels * pitch, 0.F);
        args.to[p] = row + before * pitch;
      }
      dot.winograd(cover.outputs, cover.taps).input(args);
    }
  }

  void measure_in_x(const Window& window) const {
    const Operand& x = problem_.x;
    const int64_t run = x.block != 0 ? x.block : window.row.channels;
    for_each_input(window, [&](Row row, int64_t z, int64_t y, int64_t) {
      const TensorIo::Inside inside = work_.io.clip(row, &Axis::in);
      if (inside.count == 0) return;
      row.at[2] += inside.first;
      guard_->measure(z, y, inside.first,
                      {.from = static_cast<const float*>(work_.args.x) + x.offset(row.image, row.first_channel, row.at),
                       .step = x.stride[2],
                       .rows = inside.count,
                       .columns = run,
                       .blocks = row.channels / run,
                       .block_step = x.block_stride});
    });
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
      if (window.first[i] < 0 || window.first[i] + last >= problem_.axes[i].in) return false;
    }
    return true;
  }

  // Stages a window and transforms it along z and y, reading x directly at the first step that can.
  [[nodiscard]] Rows stage(const Window& window, const std::array<Cover, kAxes>& covers) const {
    const Cover &z = covers[0], &y = covers[1];
    const bool along_z = z.taps > 1 && !work_.plain_turn, along_y = y.taps > 1 && !work_.plain_turn;
    if (tiling_.reads_plainly && problem_.x.block == 0 && !along_z && !along_y && lies_within_x(window)) {
      if (guard_) measure_in_x(window);
      const Operand& tensor = problem_.x;
      return {static_cast<const float*>(work_.args.x) +
                  tensor.offset(window.row.image, window.row.first_channel, window.first),
              {tensor.stride[0] * window.step[0], tensor.stride[1] * window.step[1], tensor.stride[2]}};
    }
    float* staged = arrangement_.staged.in(work_.scratch);
    const int64_t pitch = round_up(window.row.channels, arrangement_.dot.lanes),
                  slice = y.points * arrangement_.row_floats;
    const int64_t floats = window.count[2] * tiling_.interleaved * pitch;
    const int from_x = !tiling_.reads_plainly ? -1 : along_z ? 0 : along_y ? 1 : -1;
    if (from_x >= 0) {
      transform_from_x(window, covers, from_x);
      if (guard_) measure_in_x(window);
    } else {
      for_each_input(window, [&](const Row& row, int64_t i, int64_t j, int64_t pixel) {
        arrangement_.arithmetic.load(work_.io, work_.args, row,
                                     staged + i * slice + j * arrangement_.row_floats + pixel * pitch, pitch);
      });
      for_each_index({guard_ ? window.count[0] : 0, window.count[1], 1}, [&](const Index3& at) {
        guard_->measure(
            at[0], at[1], 0,
            {staged + at[0] * slice + at[1] * arrangement_.row_floats, pitch, floats / pitch, window.row.channels});
      });
    }
    if (along_z && from_x != 0)
      in_place(arrangement_.dot.winograd(z.outputs, z.taps).input, z.points, staged, slice,
               {window.count[1], arrangement_.row_floats, arrangement_.row_floats}, floats);
    if (along_y && from_x != 1)
      in_place(arrangement_.dot.winograd(y.outputs, y.taps).input, y.points, staged, arrangement_.row_floats,
               {window.count[0], slice, slice}, floats);
    return {staged, {slice, arrangement_.row_floats, pitch}};
  }

  // Transforms a window for each x piece. `inputs` is the place of the first of them, for the strip's first tile.
  void transform_input(const Unit& unit, const Product& product, const Window& window, int64_t bundles,
                       float* inputs) const {
    const int64_t index = &product - lowering_.products.data(), width = tiling_.interleaved;
    const auto& covers = arrangement_.layout.products[index].covers;
    const Cover& x = covers[2];
    const Tables& tables = arrangement_.tables[index];
    const Rows rows = stage(window, covers);
    const std::vector<Tap>& taps = lowering_.taps_of(unit, product, 2);
    const Transform along_x =
        arrangement_.dot.winograd(work_.plain_turn ? 1 : x.outputs, work_.plain_turn ? 1 : x.taps).input;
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
      for (int k = 1; k < x.points && work_.plain_turn; ++k) {  // a copy takes one point at a time
        args.from[0] = args.from[k];
        args.to[0] = args.to[k];
        along_x(args);
      }
    });
  }

  const Arrangement& arrangement_;
  const Problem& problem_;
  const Tiling& tiling_;
  const Lowering& lowering_;
  Work& work_;
  std::optional<Guard> guard_;  // of the product in hand
};

}  // namespace

void transform_inputs(const Arrangement& arrangement, Work& work, const Column& column) {
  Inputs(arrangement, work).transform(column);
}

void expect_inputs(const Arrangement& arrangement, Work& work, const Column& column, const Box& task) {
  Inputs(arrangement, work).expect(column, task);
}

}  // namespace tilefold::cpu::winograd
