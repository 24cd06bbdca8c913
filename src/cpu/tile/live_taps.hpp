// Leaves out the taps that meet nothing but padding, which on a small image or at a large dilation are most of them.
#pragma once

#include "plan/algorithm.hpp"

namespace tilefold::cpu {

/// The layer whose kernel is the box of live taps, and where those start in w.
struct LiveTaps {
  explicit LiveTaps(const Problem& given);

  /// Makes a kernel for `problem` one for the layer that was given.
  [[nodiscard]] Offer adapt(Offer offer) const;

  Problem problem;
  Index3 first{};
  bool crops = false;
};

}  // namespace tilefold::cpu
