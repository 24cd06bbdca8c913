#include "cpu/tile/halo.hpp"

#include <algorithm>
#include <numeric>

namespace tilefold::cpu {

HaloAxis::HaloAxis(const LoweredAxis& axis, bool strided_window)
    : in_step_(axis.in_step), strided_window_(strided_window) {
  for (const Phase& phase : axis.phases) {
    for (const Tap& tap : phase.taps) offsets_.push_back(tap.offset);
  }
  std::ranges::sort(offsets_);
  offsets_.erase(std::unique(offsets_.begin(), offsets_.end()), offsets_.end());
  // Only a convolution has an input step, and its taps are evenly spaced, so their remainders repeat.
  if (offsets_.size() > 1)
    remainders_ = std::min(std::ssize(offsets_), in_step_ / std::gcd(in_step_, offsets_[1] - offsets_[0]));
  for (const Mode mode : {kWindow, kByRemainder, kByTap}) {
    for (const Segment& segment : segments(mode)) {
      ++modes_[mode].segments;
      modes_[mode].extra += segment.extra;
    }
  }
}

HaloAxis::Mode HaloAxis::best_mode(int64_t positions) const {
  if (offsets_.size() == 1 && in_step_ == 1) return kWindow;
  const Mode apart = extent(kByTap, positions) < extent(kByRemainder, positions) ? kByTap : kByRemainder;
  // A window is one contiguous move, which is worth some pixels that nothing reads.
  const bool window = (strided_window_ || in_step_ == 1) && extent(kWindow, positions) / 2 < extent(apart, positions);
  return window ? kWindow : apart;
}

int64_t HaloAxis::segment_of(Mode mode, int64_t tap) const {
  return mode == kWindow ? 0 : mode == kByRemainder ? tap % remainders_ : tap;
}

std::vector<HaloAxis::Segment> HaloAxis::segments(Mode mode) const {
  std::vector<Segment> list;
  for (int64_t tap = 0; tap < std::ssize(offsets_); ++tap) {
    const int64_t index = segment_of(mode, tap);
    if (index == std::ssize(list)) list.push_back({offsets_[tap], 0, 0});
    list[index].extra = (offsets_[tap] - list[index].start) / (mode == kWindow ? 1 : in_step_);
  }
  return list;
}

void HaloAxis::settle(int64_t positions) {
  mode_ = best_mode(positions);
  segments_ = segments(mode_);
  int64_t place = 0;
  for (Segment& segment : segments_) {
    segment.place = place;
    place += (positions - 1) * position_step() + 1 + segment.extra;
  }
}

int64_t HaloAxis::place(int64_t offset) const {
  const Segment& segment = segments_[segment_of(mode_, std::ranges::lower_bound(offsets_, offset) - offsets_.begin())];
  return segment.place + (offset - segment.start) / (mode_ == kWindow ? 1 : in_step_);
}

Halo::Halo(const Lowering& lowering, bool strided_window) {
  for (int i = 0; i < kAxes; ++i) axes_[i] = HaloAxis(lowering.axes[i], strided_window && i == 2);
}

double Halo::pixels(const Index5& size) const {
  double count = real(size[kImages]);
  for (int i = 0; i < kAxes; ++i) count *= real(axes_[i].extent(size[kZ + i]));
  return count;
}

void Halo::settle(const Index5& size) {
  pitch_[kX] = 1;
  for (int i = kAxes - 1; i >= 0; --i) {
    axes_[i].settle(size[kZ + i]);
    pitch_[kZ + i - 1] = pitch_[kZ + i] * axes_[i].extent(size[kZ + i]);
  }
}

}  // namespace tilefold::cpu
