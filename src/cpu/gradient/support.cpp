#include "cpu/gradient/support.hpp"

#include <algorithm>
#include <cstring>

#include "cpu/tile/lowering.hpp"

namespace tilefold::cpu::gradient {
namespace {

inline bool is_zero(const float* pixel, int64_t channels) {
  // Nearly every pixel is settled by its first run of channels, even after a relu.
  constexpr int64_t kRun = 8;
  constexpr uint64_t kTwoMagnitudes = 0x7fffffff7fffffff;
  const auto pair_at = [&](int64_t channel) {
    uint64_t bits = 0;
    std::memcpy(&bits, pixel + channel, sizeof bits);
    return bits;
  };
  int64_t i = 0;
  for (; i + kRun <= channels; i += kRun) {
    if (((pair_at(i) | pair_at(i + 2) | pair_at(i + 4) | pair_at(i + 6)) & kTwoMagnitudes) != 0) return false;
  }
  return std::all_of(pixel + i, pixel + channels, [](float value) { return value == 0; });
}

}  // namespace

bool fills_every_window(const Staged& patch, const Index3& taps) {
  if (taps[0] * taps[1] * taps[2] == 0) return false;
  // The middle of a window is the likeliest to lie inside x.
  for (int64_t z = (taps[0] - 1) / 2; z < patch.rows[0]; z += taps[0]) {
    for (int64_t y = (taps[1] - 1) / 2; y < patch.rows[1]; y += taps[1]) {
      const float* row = patch.data + z * patch.plane_step + y * patch.row_step;
      for (int64_t x = (taps[2] - 1) / 2; x < patch.pixels; x += taps[2]) {
        if (is_zero(row + x * patch.pixel_step, patch.channels)) return false;
      }
    }
  }
  return true;
}

Support::Support(const Staged& patch) : whole_(true) {
  const Bits all = ~Bits() >> (Bits().size() - patch.pixels);
  patch.for_each_row([&](int z, int y, const float* row) {
    Bits& bits = rows_[z][y] = all;
    for (int64_t i = 0; i < patch.pixels; ++i) {
      if (is_zero(row + i * patch.pixel_step, patch.channels)) bits.reset(i), whole_ = false;
    }
  });
}

void Support::add_inputs_of(const Support& y, const Staged& y_patch, const Index3& taps) {
  y_patch.for_each_row([&](int z, int row, const float*) {
    Bits spread;
    for (int64_t tap = 0; tap < taps[2]; ++tap) spread |= y.rows_[z][row] << tap;
    for_each_index({taps[0], taps[1], 1}, [&](const Index3& at) { rows_[z + at[0]][row + at[1]] |= spread; });
  });
}

bool Support::remove_outputs_of(const Staged& x, const Staged& y_patch, const Index3& taps) {
  const auto meets_any = [&](const float* window) {
    for (int64_t z = 0; z < taps[0]; ++z) {
      for (int64_t y = 0; y < taps[1]; ++y) {
        for (int64_t i = 0; i < taps[2]; ++i) {
          if (!is_zero(window + z * x.plane_step + y * x.row_step + i * x.pixel_step, x.channels)) return true;
        }
      }
    }
    return false;
  };
  bool left = false;
  y_patch.for_each_row([&](int z, int y, const float*) {
    Bits& bits = rows_[z][y];
    const float* row = x.data + z * x.plane_step + y * x.row_step;
    for (int64_t i = 0, end = bits.any() ? y_patch.pixels : 0; i < end; ++i) {
      if (bits[i] && meets_any(row + i * x.pixel_step)) bits[i] = false;
    }
    left = left || bits.any();
  });
  return left;
}

void Support::clear(const Staged& patch, bool inside) const {
  const Bits all = ~Bits() >> (Bits().size() - patch.pixels);
  patch.for_each_row([&](int z, int y, float* row) {
    const Bits chosen = inside ? rows_[z][y] : all & ~rows_[z][y];
    for (int64_t i = 0, end = chosen.any() ? patch.pixels : 0; i < end; ++i) {
      float* pixel = row + i * patch.pixel_step;
      if (!chosen[i] || is_zero(pixel, patch.channels)) continue;
      for (int64_t channel = 0; channel < patch.channels; ++channel) pixel[channel] *= 0;
    }
  });
}

}  // namespace tilefold::cpu::gradient
