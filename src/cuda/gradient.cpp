#include "cuda/gradient.hpp"

namespace tilefold::cuda {

std::span<const WeightGradientAlgorithm> weight_gradient_algorithms() { return {}; }

std::unique_ptr<const SlopeKernel> plan_slope(const Slope&, const Target&) {
  fail(ErrorCode::unsupported, "gradients do not run on CUDA");
}

}  // namespace tilefold::cuda
