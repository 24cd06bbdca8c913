// The interface of the norms' algorithms.
#pragma once

#include "core/norm/data.hpp"
#include "core/norm/problem.hpp"
#include "plan/algorithm.hpp"

namespace tilefold {

struct NormArgs {
  NormData data;
  void* workspace;  ///< aligned to 16 bytes
  Context context;
};

/// Of either pass. It gives no estimate.
using NormKernel = BasicKernel<NormArgs>;

template <>
struct PassOf<NormKernel> {
  using Problem = NormProblem;
  static constexpr const char* kSubject = "norm";
  static constexpr bool kRunsEmptyBatch = false;
};

using NormOffer = OfferOf<NormKernel>;
using NormAlgorithm = AlgorithmOf<NormKernel>;

}  // namespace tilefold
