// The interface of the norms' algorithms.
#pragma once

#include "core/norm/problem.hpp"
#include "plan/algorithm.hpp"

namespace tilefold {

/// The addresses of one pass. The last four may be null.
struct NormData {
  const void* x;
  const void* dy;     ///< in the backward pass
  void* result;       ///< y, or dx
  float* statistics;  ///< [sample][group][m, r], which the forward pass writes and the backward pass reads
  const void* weight;
  const void* bias;
  void* dweight;
  void* dbias;
};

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
