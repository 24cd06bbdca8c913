#include "cuda/backend.hpp"

#include <vector>

#include "cuda/conv/halo/kernel.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::cuda {

AlgorithmList algorithms() {
  static const auto& list = *[] {
    auto* all = new std::vector<Algorithm>{halo_algorithm(true), direct_algorithm(),  mma_algorithm(),
                                           fma_algorithm(),      general_algorithm(), halo_algorithm(false)};
    all->back().last_resort = true;  // only pinned or tuned, until it has passed all its tests on a GPU
    return all;
  }();
  return list;
}

}  // namespace tilefold::cuda
