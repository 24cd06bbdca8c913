// The rounding error that Winograd's algorithm is expected to make, forward and in the weight gradient.
#pragma once

#include <cmath>

#include "reference/check.hpp"

namespace tilefold::cpu::winograd {

/// The relative error of sums in two levels, of `inner` and then `outer` terms, with an `error_variance_gain`.
inline double expected_error(double gain, double inner, double outer) {
  // One rounding's relative error, as a root mean square, and the roundings outside the sums that count as much.
  constexpr double kRounding = 2.6e-8, kOtherRoundings = 10;
  return kRounding * std::sqrt(gain * ((inner + outer) / 2 + kOtherRoundings));
}

/// The most that may be expected. The rest of the bound is for inputs less kind than noise.
inline double allowed_error(Precision precision) {
  constexpr double kShare = 0.4;
  return kShare * reference::error_bound(precision);
}

}  // namespace tilefold::cpu::winograd
