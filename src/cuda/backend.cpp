#include "cuda/backend.hpp"

#include <vector>

#include "cuda/conv/col2im/col2im.hpp"
#include "cuda/conv/halo/kernel.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::cuda {

AlgorithmList algorithms() {
  static const auto& list = *[] {
    auto* all = new std::vector<Algorithm>{halo_algorithm(true), fp8_algorithm(), direct_algorithm(),
                                           mma_algorithm(),      fma_algorithm(), general_algorithm()};
    // These are only pinned or tuned, until they have passed all their tests on a GPU.
    for (const Algorithm& unproven :
         {halo_algorithm(false), col2im_algorithm(true), col2im_algorithm(false), banded_algorithm()})
      all->emplace_back(unproven).last_resort = true;
    return all;
  }();
  return list;
}

}  // namespace tilefold::cuda
