#include "cuda/backend.hpp"

#include <vector>

#include "cuda/conv/col2im/col2im.hpp"
#include "cuda/conv/halo/kernel.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::cuda {

AlgorithmList algorithms() {
  static const auto& list = *new std::vector<Algorithm>{
      halo_algorithm(true),    halo_algorithm(false), fp8_algorithm(), direct_algorithm(),
      banded_algorithm(),      mma_algorithm(),       fma_algorithm(), col2im_algorithm(true),
      col2im_algorithm(false), general_algorithm()};
  return list;
}

}  // namespace tilefold::cuda
