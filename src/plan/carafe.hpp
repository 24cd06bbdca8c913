// What CARAFE's back ends share: the interface of their algorithms, and the tile planner.
#pragma once

#include "core/carafe/problem.hpp"
#include "plan/algorithm.hpp"

namespace tilefold {

/// The addresses of CarafeTensors. A pass writes through one of them.
struct CarafeData {
  void *x, *mask, *y, *dmask;
};

inline CarafeData addresses_of(const CarafeTensors& t) {
  return {const_cast<void*>(t.x.data), const_cast<void*>(t.mask.data), const_cast<void*>(t.y.data),
          const_cast<void*>(t.dmask.data)};
}

struct CarafeArgs {
  CarafeData data;
  void* workspace;
  Context context;  ///< on the CPU the executor is never null
};

/// Of one of the three passes. It gives no estimate.
using CarafeKernel = BasicKernel<CarafeArgs>;

template <>
struct PassOf<CarafeKernel> {
  using Problem = CarafeProblem;
  static constexpr const char* kSubject = "CARAFE call";
  static constexpr bool kRunsEmptyBatch = false;
};

using CarafeOffer = OfferOf<CarafeKernel>;
using CarafeAlgorithm = AlgorithmOf<CarafeKernel>;

/// The block that covers one whole image.
CarafeAxes whole_block(const CarafeProblem& problem);

/// Splits `block`, whose `ho` and `wo` are multiples of the scale, until its buffers fit.
CarafeTiling fit_tiles(const CarafeProblem& problem, CarafeAxes block, size_t element_size,
                       const Scratchpad& scratchpad);

std::ostream& operator<<(std::ostream& out, const CarafeTiling& tiling);

}  // namespace tilefold
