#include "cpu/conv/winograd/guard.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

namespace tilefold::cpu::winograd {
namespace {

constexpr Peak kHighestPeak = std::numeric_limits<Peak>::max();

int64_t peak_pitch(const Tiling& tiling, int64_t bundles) { return round_up(tiling.row_pixels(bundles), kLineFloats); }

}  // namespace

int64_t Guard::scratch_peaks(const Tiling& tiling) {
  return (tiling.staged_rows + tiling.output_rows() + 2) * 2 * peak_pitch(tiling, tiling.strip_bundles);
}

Guard::Guard(const Arrangement& arrangement, Work& work, int64_t product, const Strip& strip)
    : tiling_(arrangement.tiling),
      isa_(arrangement.isa),
      tables_(arrangement.tables[product]),
      covers_(arrangement.layout.products[product].covers),
      strip_(strip),
      work_(work),
      norms_(work.limits.wants_norms() ? peak_pitch(tiling_, strip.bundles) : 0),
      pitch_(peak_pitch(tiling_, strip.bundles) + norms_),
      pixels_(arrangement.peaks.in(work.scratch)),
      columns_(pixels_ + tiling_.staged_rows * pitch_),
      extremes_(columns_ + tiling_.output_rows() * pitch_) {
  std::memset(pixels_, 0, (extremes_ + pitch_ - pixels_) * sizeof(Peak));
}

void Guard::measure(int64_t z, int64_t y, int64_t first_pixel, PeakArgs pixels) const {
  pixels.peaks = pixels_ + (z * covers_[1].points + y) * pitch_ + first_pixel;
  isa_.row_peaks(pixels);
  if (norms_ == 0) return;
  pixels.peaks += norms_;
  isa_.row_squares(pixels);
}

void Guard::close_piece(int z_taps, int y_taps) const {
  const Cover &z = covers_[0], &y = covers_[1];
  std::array<int64_t, size_t{kMostTaps} * kMostTaps> offsets;  // NOLINT(*-member-init): filled as far as it is read
  int64_t taps = 0;
  for_each_index({z_taps, y_taps, 1}, [&](const Index3& at) { offsets[taps++] = (at[0] * y.points + at[1]) * pitch_; });
  Peak* to = columns_;
  for_each_index({z.outputs, y.outputs, 1}, [&](const Index3& at) {
    isa_.window_peaks({pixels_ + (at[0] * y.points + at[1]) * pitch_, offsets.data(), taps, pitch_, to, nullptr});
    to += pitch_;
  });
  if (z.pieces * y.pieces > 1) std::memset(pixels_, 0, (columns_ - pixels_) * sizeof(Peak));
}

void Guard::judge() const {
  const auto& axes = tiling_.scheme.axes;
  const int64_t width = tiling_.interleaved, outputs = axes[2].outputs, step = tiling_.bundle_step / outputs;
  const int64_t length = (strip_.bundles * outputs - 1) * step + width;
  const std::vector<int64_t>& taps = tables_.x_taps;
  Peak *highest = extremes_, *lowest = extremes_ + pitch_;
  std::fill_n(lowest, pitch_, kHighestPeak);
  // A position outside y is transformed with the others, but its own window does not matter.
  const Peak* from = columns_;
  for_each_index({axes[0].outputs, axes[1].outputs, 1}, [&](const Index3& at) {
    const bool wanted = tables_.wanted[0].has(strip_.position[0] + at[0] * axes[0].gap) &&
                        tables_.wanted[1].has(strip_.position[1] + at[1] * axes[1].gap);
    isa_.window_peaks({from, taps.data(), std::ssize(taps), length, highest, wanted ? lowest : nullptr});
    if (norms_ != 0)
      isa_.window_peaks({from + norms_, taps.data(), std::ssize(taps), length, highest + norms_, nullptr});
    from += pitch_;
  });
  const Limits limits = work_.limits;
  const Positions wanted = tables_.wanted[2];
  const int64_t gap = axes[2].gap;
  bool* plain = work_.plain + strip_.first_tile / width;
  for (int64_t lane = 0; lane < strip_.interleaved; ++lane) {
    for (int64_t bundle = 0, pixel = lane, position = strip_.position[2] + lane; bundle < strip_.bundles; ++bundle) {
      Peak tile = 0, window = kHighestPeak;
      for (int64_t i = 0; i < outputs; ++i, pixel += step, position += gap) {
        tile = std::max(tile, highest[pixel]);
        if (wanted.has(position)) window = std::min(window, lowest[pixel]);
      }
      window = std::min(window, tile);
      if (limits.allow(tile, window)) continue;
      Peak norm = 0;
      for (int64_t i = 1; i <= outputs; ++i) norm = std::max(norm, highest[norms_ + pixel - i * step]);
      if (norms_ == 0 || !limits.allow_sparse(tile, norm, window)) plain[bundle] = true;
    }
  }
}

}  // namespace tilefold::cpu::winograd
