// Seeded values for filling tensors.
#pragma once

#include <functional>
#include <random>

namespace tilefold::testing {

/// Uniform within `scale` of `centre`.
inline std::function<double()> noise(uint64_t seed, double scale = 1, double centre = 0) {
  return [random = std::mt19937_64(seed), scale, centre]() mutable {
    return centre + (static_cast<double>(random() >> 11) * 0x1p-52 - 1) * scale;
  };
}

}  // namespace tilefold::testing
