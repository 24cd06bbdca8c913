#include "cuda/backend.hpp"

#include <vector>

#include "cuda/conv/halo/kernel.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::cuda {

AlgorithmList algorithms() {
  static const auto& list = *new std::vector<Algorithm>{halo_algorithm(), direct_algorithm(), mma_algorithm(),
                                                        fma_algorithm(), general_algorithm()};
  return list;
}

}  // namespace tilefold::cuda
