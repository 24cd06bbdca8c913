// Groups a folding's taps into windows: sets of taps that one box of input serves.
#pragma once

#include <optional>
#include <vector>

#include "cuda/conv/folding.hpp"

namespace tilefold::cuda {

struct Windows {
  struct One {
    Index3 origin;
    std::vector<int> slots;  ///< of the class, by rising panel
  };

  int apart_axes = 0;  ///< on this many of z, y, x each offset has its own window, and no halo
  Index3 halo{};       ///< pixels that a box has beyond its tile
  std::vector<std::vector<One>> of_class;
  double mean_count = 0;  ///< over the column tiles
};

/// Nothing if there are too many, or if they are the same as with one axis fewer apart.
std::optional<Windows> make_windows(const Folding& folding, int apart_axes);

}  // namespace tilefold::cuda
