// Finds the bundles of a strip that are outside the layer's Limits, from the largest magnitude of each input pixel.
//
// The verdict on a bundle depends on its own inputs alone, so it is the same however tiles are dealt into tasks.
#pragma once

#include "cpu/conv/winograd/task.hpp"

namespace tilefold::cpu::winograd {

/// For one product of one strip: `measure` each row of a z and y piece, `close_piece`, and after the last, `judge`.
class Guard {
 public:
  Guard(const Arrangement& arrangement, Work& work, int64_t product, const Strip& strip);

  /// The peaks that a Guard keeps in scratch memory.
  static int64_t scratch_peaks(const Tiling& tiling);

  /// Takes in some channels of the staged row (z, y), from `first_pixel` on.
  void measure(int64_t z, int64_t y, int64_t first_pixel, PeakArgs pixels) const;
  /// The piece had this many taps along z and y.
  void close_piece(int z_taps, int y_taps) const;
  /// Marks the unsafe bundles as plain.
  void judge() const;

 private:
  const Tiling& tiling_;
  const Microkernels& isa_;
  const Tables& tables_;
  const std::array<Cover, kAxes>& covers_;
  const Strip& strip_;
  Work& work_;
  int64_t norms_;   // where in each row its peaks are followed by as many squared norms; 0 if they are not
  int64_t pitch_;   // of every row below
  Peak* pixels_;    // [z point][y point]: over the channels
  Peak* columns_;   // [z output][y output]: over the z and y taps too
  Peak* extremes_;  // two rows: the highest and the lowest window at each place along x
};

}  // namespace tilefold::cpu::winograd
