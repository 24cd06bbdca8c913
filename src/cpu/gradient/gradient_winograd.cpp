// The weight gradient with fewer multiplications, as covers.hpp describes, on the forward pass's transforms.
//
// Each point of a tile of Cells adds one matrix product to the sums, which are [point][piece][input][output]. Their
// rounding errors follow their own size, so where the transform back leaves far smaller results, or overflows, the run
// of tiles is summed again by the definition.
#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "cpu/conv/winograd/error.hpp"
#include "cpu/conv/winograd/matrices.hpp"
#include "cpu/gradient/cells.hpp"
#include "cpu/tile/packing.hpp"

namespace tilefold::cpu::gradient {
namespace {

// One channel's few results may be small by chance, so they get this much more room than those of a whole block.
constexpr float kChannelRoom = 4;

// For each point, what brings its sums to the size of the results, where the inputs are noise.
std::array<double, kMostPoints> point_scales(const Cover& cover) {
  std::array<double, kMostPoints> scales{};
  scales.fill(1);
  if (cover.pixels == 1) return scales;
  const winograd::Matrix of_x = winograd::input_matrix(cover.points),
                         of_y = winograd::weight_matrix(cover.points, cover.pixels);
  for (int p = 0; p < cover.points; ++p) {
    double x = 0, y = 0;
    for (int j = 0; j < cover.points; ++j) x += of_x.at[p][j] * of_x.at[p][j], y += of_y.at[p][j] * of_y.at[p][j];
    scales[p] = std::sqrt(cover.pixels / x / y);
  }
  return scales;
}

class WinogradKernel final : public DenseKernel {
 public:
  WinogradKernel(const Problem& problem, const Microkernels& isa, const Target& target, const Covering& covering)
      : DenseKernel(problem, isa, covering.inputs, covering.outputs),
        c_(covering),
        cells_(problem_, isa_, c_, pitch_, panel_, scratch_),
        sum_point_(odd_lines(c_.pieces() * inputs_ * pitch_)),
        channels_(pitch_ + cells_.piece_pitch + kLineFloats),
        most_excess_(static_cast<float>(reference::error_bound(Precision::fp32) / c_.expected_error)) {
    const auto& [z, y, x] = c_.axes;
    for (int64_t row = 0; row < c_.pieces() * inputs_; ++row)
      rows_.push_back(row / inputs_ * cells_.piece_pitch + row % inputs_);
    for (int64_t cell = 0; cell < c_.depth; ++cell) steps_.push_back(cell * cells_.cell_pitch);
    const std::array scales{point_scales(z), point_scales(y), point_scales(x)};
    // A pixel reaches nearly all points of its cell, so those on the diagonal stand for the rest.
    for (int p = 0; p < std::max({z.points, y.points, x.points}); ++p) {
      const Index3 at{p % z.points, p % y.points, p % x.points};
      samples_.push_back({point_at(at), static_cast<float>(scales[0][at[0]] * scales[1][at[1]] * scales[2][at[2]])});
    }
    result_ = scratch_.add<float>(c_.work.result_floats);
    peaks_ = scratch_.add<Peak>(2 * channels_);
    lines_ = scratch_.add<const char*>(LineQueue::kCapacity);
    Work work = c_.work;
    work.sum_floats = c_.points() * sum_point_;
    settle(work, target,
           cat("cells of ", z.pixels, "x", y.pixels, "x", x.pixels, " for ", z.taps, "x", y.taps, "x", x.taps,
               " taps, ", inputs_, " inputs by ", outputs_, " outputs, ", c_.depth, " cells in a tile"));
  }

 private:
  // Calls `visit(piece, tap within the piece, tap of the kernel)`.
  template <class Visit>
  void for_each_tap(Visit visit) const {
    int64_t index = 0;
    for_each_index(c_.piece_counts(), [&](const Index3& piece) {
      for_each_index(c_.taps_of(problem_, piece), [&](const Index3& at) {
        int64_t tap = 0;
        for (int i = 0; i < kAxes; ++i)
          tap = tap * problem_.axes[i].kernel + c_.axes[i].first_tap(piece[i]) + at[i] * c_.axes[i].tap_step;
        visit(index, at, tap);
      });
      ++index;
    });
  }

  [[nodiscard]] int64_t point_at(const Index3& at) const {
    return (at[0] * c_.axes[1].points + at[1]) * c_.axes[2].points + at[2];
  }

  void add_points(const Sources& sources, const Block& block, int64_t first, int64_t end, float* sums,
                  char* scratch) const {
    LineQueue queue(lines_.in(scratch));
    for (int64_t tile = first; tile < end; ++tile) {
      const int64_t depth = cells_.load(sources, block, tile, true, scratch);
      queue.restart(c_.points() * ceil_div(block.out.count, panel_));
      if (tile + 1 < end && is_worth_prefetching(problem_)) cells_.expect(sources, block, tile + 1, queue);
      for (int64_t point = 0; point < c_.points(); ++point) {
        for (int64_t column = 0; column < block.out.count; column += panel_) {
          const int64_t width = round_up(std::min(panel_, block.out.count - column), isa_.lanes);
          float* to = sums + point * sum_point_ + column;
          // Meanwhile, as much of the next point's sums comes to the cache.
          const float* next = sums + (point + 1) % c_.points() * sum_point_ + column * std::ssize(rows_);
          isa_.dot.multiply_panel(
              {cells_.x_tile.in(scratch) + point * cells_.x_point, rows_.data(), std::ssize(rows_), steps_.data(),
               depth, cells_.y_tile.in(scratch) + point * cells_.y_point + column * c_.depth, width,
               tile > first ? to : nullptr, pitch_, to, pitch_, queue.take(1, next, width * std::ssize(rows_))});
        }
      }
    }
  }

  void transform_back(float* sums, float* result) const {
    const auto& [z, y, x] = c_.axes;
    const int64_t floats = std::ssize(rows_) * pitch_, row = x.points * sum_point_, plane = y.points * row;
    if (x.pixels > 1) {
      apply(cells_.transforms[2].output, sums, sum_point_, sums, sum_point_, x.points, {z.points, plane, plane},
            {y.points, row, row}, floats);
    }
    const TransformArgs::Loop x_taps{x.taps, sum_point_, sum_point_};
    if (y.pixels > 1)
      apply(cells_.transforms[1].output, sums, row, sums, row, y.points, {z.points, plane, plane}, x_taps, floats);
    if (z.pixels > 1)
      apply(cells_.transforms[0].output, sums, plane, sums, plane, z.points, {y.taps, row, row}, x_taps, floats);
    for_each_tap([&](int64_t piece, const Index3& at, int64_t tap) {
      copy_padded(isa_, sums + point_at(at) * sum_point_ + piece * inputs_ * pitch_, pitch_, result + tap * tap_step_,
                  input_step_, inputs_, pitch_, pitch_);
    });
  }

  // Raises the peaks of each output channel, and after `pitch_` of those, of each input channel.
  void measure(const Block& block, const float* from, int64_t step, int64_t matrices, int64_t matrix_step, float scale,
               Peak* peaks) const {
    isa_.row_peaks({from, step, block.in.count, block.out.count, peaks + pitch_, scale, matrices, matrix_step, peaks});
  }

  enum class Verdict { sound, inexact, not_finite };

  [[nodiscard]] Verdict compare(const Peak* of_sums, const Peak* of_results) const {
    Verdict verdict = Verdict::sound;
    float most_sum = 0, most_result = 0;
    for (int64_t i = 0; i < channels_; ++i) {
      const auto sum = std::bit_cast<float>(of_sums[i]), result = std::bit_cast<float>(of_results[i]);
      if (!std::isfinite(sum) || !std::isfinite(result)) {
        verdict = Verdict::not_finite;
        continue;
      }
      if (sum > kChannelRoom * most_excess_ * result) return Verdict::inexact;
      most_sum = std::max(most_sum, sum);
      most_result = std::max(most_result, result);
    }
    return most_sum > most_excess_ * most_result ? Verdict::inexact : verdict;
  }

  // A tap's products over one tile are summed in `sums`, and then added to the result.
  void sum_plainly(const Sources& sources, const Block& block, int64_t first, int64_t end, float* sums,
                   char* scratch) const {
    const Index3 pixels{c_.axes[0].pixels, c_.axes[1].pixels, c_.axes[2].pixels};
    float* result = result_.in(scratch);
    std::fill_n(result, c_.work.result_floats, 0.F);
    for (int64_t tile = first; tile < end; ++tile) {
      const int64_t depth = cells_.load(sources, block, tile, false, scratch);
      for_each_tap([&](int64_t piece, const Index3& at, int64_t tap) {
        for (int64_t column = 0; column < pitch_; column += panel_) {
          const int64_t width = round_up(std::min(panel_, block.out.count - column), isa_.lanes);
          if (width <= 0) break;
          for_each_index(pixels, [&](const Index3& pixel) {
            const int64_t point = point_at(pixel);
            isa_.dot.multiply_panel(
                {cells_.x_tile.in(scratch) + (point + point_at(at)) * cells_.x_point + piece * cells_.piece_pitch,
                 rows_.data(),
                 block.in.count,
                 steps_.data(),
                 depth,
                 cells_.y_tile.in(scratch) + point * cells_.y_point + column * c_.depth,
                 width,
                 point == 0 ? nullptr : sums,
                 width,
                 sums,
                 width,
                 {}});
          });
          isa_.accumulate({sums, width, result + tap * tap_step_ + column, input_step_, block.in.count, width});
        }
      });
    }
  }

  // The first tile sets every sum, but for the vectors that a narrower block lacks.
  void clear(int64_t block, float* sums) const override {
    if (round_up(block_at(block).out.count, isa_.lanes) < pitch_) DenseKernel::clear(block, sums);
  }

  const float* sum_tiles(const Sources& sources, int64_t index, int64_t first, int64_t end, float* sums,
                         char* scratch) const override {
    const Block block = block_at(index);
    float* result = result_.in(scratch);
    Peak* peaks = peaks_.in(scratch);
    cells_.prepare(block, scratch);
    add_points(sources, block, first, end, sums, scratch);
    std::fill_n(peaks, 2 * channels_, 0);
    for (const auto& [point, scale] : samples_)
      measure(block, sums + point * sum_point_, pitch_, c_.pieces(), inputs_ * pitch_, scale, peaks);
    transform_back(sums, result);
    measure(block, result, input_step_, problem_.taps(), tap_step_, 1, peaks + channels_);
    const Verdict verdict = compare(peaks, peaks + channels_);
    // An input that is not finite leaves its channel so by the definition too.
    for (int64_t tile = first; tile < end && verdict == Verdict::not_finite; ++tile) {
      if (!cells_.are_finite(sources, block, tile, scratch)) return result;
    }
    if (verdict != Verdict::sound) sum_plainly(sources, block, first, end, sums, scratch);
    return result;
  }

  Covering c_;
  Cells cells_;
  int64_t sum_point_, channels_;
  float most_excess_;  // of the sums over the results, at which the expected error reaches the bound
  std::vector<int64_t> rows_, steps_;
  std::vector<std::pair<int64_t, float>> samples_;  // points, with their scales
  ScratchLayout::Part<float> result_;
  ScratchLayout::Part<Peak> peaks_;
  ScratchLayout::Part<const char*> lines_;
};

}  // namespace

WeightGradientOffer plan_winograd(const Problem& problem, const Microkernels& isa, const Target& target) {
  const std::optional<Covering> covering = best_covering(problem, isa, target.workspace_limit);
  if (!covering) return "has no cover that saves products and fits in its scratch memory";
  return std::make_unique<const WinogradKernel>(problem, isa, target, *covering);
}

}  // namespace tilefold::cpu::gradient
