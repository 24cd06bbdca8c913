// Which pixels of a patch hold anything but zeros, as a row of bits for each row of pixels.
//
// Winograd's transforms mix neighbouring pixels, so a huge one would leave its rounding errors in sums where, by the
// definition, it meets only zeros. The weight gradient clears such pixels first.
#pragma once

#include <array>
#include <bitset>
#include <cstdint>

#include "cpu/gradient/covers.hpp"

namespace tilefold::cpu::gradient {

/// A staged patch: `rows` along z and y, each of `pixels` with `channels` floats.
struct Staged {
  float* data;
  std::array<int, 2> rows;
  int64_t pixels, channels;
  int64_t plane_step, row_step, pixel_step;

  /// Calls `visit(z, y, row)`.
  template <class Visit>
  void for_each_row(Visit visit) const {
    for (int z = 0; z < rows[0]; ++z) {
      for (int y = 0; y < rows[1]; ++y) visit(z, y, data + z * plane_step + y * row_step);
    }
  }
};

/// Whether a sample of the patch shows that every window of these taps has a pixel that is not zero.
bool fills_every_window(const Staged& patch, const Index3& taps);

class Support {
 public:
  /// Nothing.
  Support() = default;
  explicit Support(const Staged& patch);

  [[nodiscard]] bool is_whole() const { return whole_; }
  /// Adds the pixels of an x patch that these taps join to the support of a y patch.
  void add_inputs_of(const Support& y, const Staged& y_patch, const Index3& taps);
  /// Removes the pixels of a y patch that they join to anything but zeros in `x`. Returns whether any are left.
  bool remove_outputs_of(const Staged& x, const Staged& y_patch, const Index3& taps);
  /// Multiplies by zero the pixels in this support, or else the others, which keeps only NaN and infinity alive.
  void clear(const Staged& patch, bool inside) const;

 private:
  using Bits = std::bitset<Covering::kMostStripPixels>;
  std::array<std::array<Bits, kMostPoints>, kMostPoints> rows_;
  bool whole_ = false;
};

}  // namespace tilefold::cpu::gradient
