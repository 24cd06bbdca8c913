// The weight gradient with fewer multiplications, as covers.hpp describes, on the forward pass's transforms.
//
// A tile is a range of cells. Strip by strip, its x and y are loaded and transformed into
//   x: [point][cell][piece][input]        y: [point][panel][cell][output]
// and each point then adds one matrix product to the sums, which are [point][piece][input][output].
#include <cstring>

#include "cpu/gradient/covers.hpp"
#include "cpu/gradient/dense.hpp"
#include "cpu/tile/lowering.hpp"

namespace tilefold::cpu::gradient {
namespace {

void apply(Transform transform, const float* from, int64_t from_step, float* to, int64_t to_step, int points,
           TransformArgs::Loop outer, TransformArgs::Loop inner, int64_t floats) {
  TransformArgs args{{}, {}, outer, inner, floats};
  for (int p = 0; p < points; ++p) args.from[p] = from + p * from_step, args.to[p] = to + p * to_step;
  transform(args);
}

constexpr TransformArgs::Loop kOnce{1, 0, 0};

class WinogradKernel final : public DenseKernel {
 public:
  WinogradKernel(const Problem& problem, const Microkernels& isa, const Target& target, const Covering& covering)
      : DenseKernel(problem, isa, covering.inputs, covering.outputs),
        c_(covering),
        piece_pitch_(round_up(inputs_, isa_.lanes)),
        cell_pitch_(spread_pitch(c_.pieces() * piece_pitch_)),
        x_point_(odd_lines(c_.depth * cell_pitch_)),
        y_point_(odd_lines(c_.depth * pitch_)),
        sum_point_(odd_lines(c_.pieces() * inputs_ * pitch_)) {
    const auto& [z, y, x] = c_.axes;
    for (int i = 0; i < kAxes; ++i) transforms_[i] = isa_.winograd(c_.axes[i].taps, c_.axes[i].pixels);
    for (int64_t row = 0; row < c_.pieces() * inputs_; ++row)
      rows_.push_back(row / inputs_ * piece_pitch_ + row % inputs_);
    for (int64_t cell = 0; cell < c_.depth; ++cell) steps_.push_back(cell * cell_pitch_);
    strip_floats_ =
        odd_lines((c_.strip_cells() * x.pixels + x.taps - 1) * std::max(piece_pitch_, pitch_)) * z.points * y.points;
    strip_ = scratch_.add<float>(strip_floats_);
    x_tile_ = scratch_.add<float>(c_.points() * x_point_);
    y_tile_ = scratch_.add<float>(c_.points() * y_point_);
    result_ = scratch_.add<float>(c_.work.result_floats);
    lines_ = scratch_.add<const char*>(LineQueue::kCapacity);
    Work work = c_.work;
    work.sum_floats = c_.points() * sum_point_;
    settle(work, target,
           cat("cells of ", z.pixels, "x", y.pixels, "x", x.pixels, " for ", z.taps, "x", y.taps, "x", x.taps,
               " taps, ", inputs_, " inputs by ", outputs_, " outputs, ", c_.depth, " cells in a tile"));
  }

 private:
  // Cells that are neighbours along x.
  struct Strip {
    int64_t image;
    Index3 first_pixel;
    int64_t cells;
    int64_t place;  // in the tile
  };

  // The rows that a strip reads of x for one piece, or of y.
  struct Patch {
    Row first;
    std::array<int, 2> rows;  // along z and y
    std::array<int64_t, 2> steps;

    template <class Visit>
    void for_each_row(Visit visit) const {
      Row row = first;
      for (int z = 0; z < rows[0]; ++z) {
        for (int y = 0; y < rows[1]; ++y) {
          row.at = {first.at[0] + z * steps[0], first.at[1] + y * steps[1], first.at[2]};
          visit(row, z, y);
        }
      }
    }
  };

  // Returns the tile's cells.
  template <class Visit>
  int64_t for_each_strip(int64_t tile, Visit visit) const {
    const auto& [z, y, x] = c_.axes;
    const Range cells(tile, c_.depth, problem_.batch * c_.cells());
    for (int64_t place = 0; place < cells.count;) {
      const int64_t cell = cells.first + place, along = cell % x.cells, row = cell / x.cells;
      const int64_t count = std::min({c_.strip_cells(), x.comb_cells - along % x.comb_cells, cells.count - place});
      visit(Strip{row / y.cells / z.cells,
                  {z.first_pixel(row / y.cells % z.cells), y.first_pixel(row % y.cells), x.first_pixel(along)},
                  count,
                  place});
      place += count;
    }
    return cells.count;
  }

  [[nodiscard]] Patch y_patch(const Block& block, const Strip& strip) const {
    const auto& [z, y, x] = c_.axes;
    return {{strip.image, strip.first_pixel, strip.cells * x.pixels, x.gap, block.y_channel, block.out.count},
            {z.pixels, y.pixels},
            {z.gap, y.gap}};
  }

  [[nodiscard]] Patch x_patch(const Block& block, const Strip& strip, const Index3& piece) const {
    const auto& [z, y, x] = c_.axes;
    Index3 at{}, step{};
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = problem_.axes[i];
      at[i] = strip.first_pixel[i] * axis.stride + c_.axes[i].first_tap(piece[i]) * axis.dilation - axis.pad;
      step[i] = axis.stride * c_.axes[i].gap;
    }
    return {{strip.image, at, strip.cells * x.pixels + x.taps - 1, step[2], block.x_channel, block.in.count},
            {z.points, y.points},
            {step[0], step[1]}};
  }

  [[nodiscard]] Index3 piece_counts() const { return {c_.axes[0].pieces, c_.axes[1].pieces, c_.axes[2].pieces}; }

  // Loads the patch as [z point][y point][pixel][channel], transformed along z and y. Returns the floats of a row.
  int64_t load_patch(const Source& source, const Patch& patch, Transform Transforms::*kind, int64_t pitch,
                     float* strip) const {
    const auto& [z, y, x] = c_.axes;
    const int64_t floats = patch.first.pixels * pitch, row = odd_lines(floats), plane = row * y.points;
    patch.for_each_row([&](const Row& each, int i, int j) {
      source.load(each, strip + i * plane + j * row, {pitch, 1});
    });
    if (z.pixels > 1)
      apply(transforms_[0].*kind, strip, plane, strip, plane, z.points, {patch.rows[1], row, row}, kOnce, floats);
    if (y.pixels > 1)
      apply(transforms_[1].*kind, strip, row, strip, row, y.points, {z.points, plane, plane}, kOnce, floats);
    return row;
  }

  void transform_strip(const Sources& sources, const Block& block, const Strip& strip, char* scratch) const {
    const Cover& x = c_.axes[2];
    const int64_t rows = c_.points() / x.points;
    float *patch = strip_.in(scratch), *to = x_tile_.in(scratch) + strip.place * cell_pitch_;
    for_each_index(piece_counts(), [&](const Index3& piece) {
      const int64_t row = load_patch(sources.x, x_patch(block, strip, piece), &Transforms::input, piece_pitch_, patch);
      apply(transforms_[2].input, patch, piece_pitch_, to, x_point_, x.points, {rows, row, x.points * x_point_},
            {strip.cells, x.pixels * piece_pitch_, cell_pitch_}, piece_pitch_);
      to += piece_pitch_;
    });
    const int64_t row = load_patch(sources.y, y_patch(block, strip), &Transforms::weights, pitch_, patch);
    for (int64_t first = 0; first < block.out.count; first += panel_) {
      const int64_t width = round_up(std::min(panel_, block.out.count - first), isa_.lanes);
      apply(transforms_[2].weights, patch + first, pitch_, y_tile_.in(scratch) + first * c_.depth + strip.place * width,
            y_point_, x.points, {rows, row, x.points * y_point_}, {strip.cells, x.pixels * pitch_, width}, width);
    }
  }

  void expect_tile(const Sources& sources, const Block& block, int64_t tile, LineQueue& queue) const {
    for_each_strip(tile, [&](const Strip& strip) {
      y_patch(block, strip).for_each_row([&](const Row& row, int, int) { sources.y.expect_load(row, queue); });
      for_each_index(piece_counts(), [&](const Index3& piece) {
        if (piece[2] >= c_.axes[2].remainders && c_.axes[2].pixels > 1) return;  // the same lines as an earlier piece
        x_patch(block, strip, piece).for_each_row([&](const Row& row, int, int) { sources.x.expect_load(row, queue); });
      });
    });
  }

  void add_tiles(const Sources& sources, int64_t index, int64_t first, int64_t end, float* sums,
                 char* scratch) const override {
    const Block block = block_at(index);
    // Lanes that no load fills are transformed over and over, but must not start as denormals.
    if (block.in.count < piece_pitch_ || block.out.count < pitch_)
      std::memset(strip_.in(scratch), 0, strip_floats_ * sizeof(float));
    LineQueue queue(lines_.in(scratch));
    for (int64_t tile = first; tile < end; ++tile) {
      const int64_t depth =
          for_each_strip(tile, [&](const Strip& strip) { transform_strip(sources, block, strip, scratch); });
      queue.restart(c_.points() * ceil_div(block.out.count, panel_));
      if (tile + 1 < end && is_worth_prefetching(problem_)) expect_tile(sources, block, tile + 1, queue);
      for (int64_t point = 0; point < c_.points(); ++point) {
        for (int64_t column = 0; column < block.out.count; column += panel_) {
          const int64_t width = round_up(std::min(panel_, block.out.count - column), isa_.lanes);
          float* to = sums + point * sum_point_ + column;
          // Meanwhile, as much of the next point's sums comes to the cache.
          const float* next = sums + (point + 1) % c_.points() * sum_point_ + column * std::ssize(rows_);
          isa_.multiply_panel({x_tile_.in(scratch) + point * x_point_, rows_.data(), std::ssize(rows_), steps_.data(),
                               depth, y_tile_.in(scratch) + point * y_point_ + column * c_.depth, width, to, pitch_, to,
                               pitch_, queue.take(1, next, width * std::ssize(rows_))});
        }
      }
    }
  }

  const float* condense(float* sums, char* scratch) const override {
    const auto& [z, y, x] = c_.axes;
    const int64_t floats = std::ssize(rows_) * pitch_, row = x.points * sum_point_, plane = y.points * row;
    if (x.pixels > 1) {
      apply(transforms_[2].output, sums, sum_point_, sums, sum_point_, x.points, {z.points, plane, plane},
            {y.points, row, row}, floats);
    }
    const TransformArgs::Loop x_taps{x.taps, sum_point_, sum_point_};
    if (y.pixels > 1)
      apply(transforms_[1].output, sums, row, sums, row, y.points, {z.points, plane, plane}, x_taps, floats);
    if (z.pixels > 1)
      apply(transforms_[0].output, sums, plane, sums, plane, z.points, {y.taps, row, row}, x_taps, floats);

    float* result = result_.in(scratch);
    const float* piece_sums = sums;
    const Index3 taps{z.taps, y.taps, x.taps};
    for_each_index(piece_counts(), [&](const Index3& piece) {
      for_each_index(taps, [&](const Index3& at) {
        int64_t tap = 0;
        for (int i = 0; i < kAxes; ++i) {
          const int64_t j = c_.axes[i].first_tap(piece[i]) + at[i] * c_.axes[i].tap_step;
          if (j >= problem_.axes[i].kernel) return;
          tap = tap * problem_.axes[i].kernel + j;
        }
        isa_.load({DType::float32,
                   piece_sums + at[0] * plane + at[1] * row + at[2] * sum_point_,
                   {pitch_, 1},
                   result + tap * tap_step_,
                   {input_step_, 1},
                   inputs_,
                   pitch_,
                   {}});
      });
      piece_sums += inputs_ * pitch_;
    });
    return result;
  }

  Covering c_;
  int64_t piece_pitch_, cell_pitch_, x_point_, y_point_, sum_point_, strip_floats_ = 0;
  std::array<Transforms, kAxes> transforms_{};
  std::vector<int64_t> rows_, steps_;
  ScratchLayout::Part<float> strip_, x_tile_, y_tile_, result_;
  ScratchLayout::Part<const char*> lines_;
};

}  // namespace

WeightGradientOffer plan_winograd(const Problem& problem, const Microkernels& isa, const Target& target) {
  const std::optional<Covering> covering = best_covering(problem, *isa.forward, target.workspace_limit);
  if (!covering) return "has no cover that saves products and fits in its scratch memory";
  return std::make_unique<const WinogradKernel>(problem, isa, target, *covering);
}

}  // namespace tilefold::cpu::gradient
