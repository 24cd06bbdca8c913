#include "cuda/gradient/backend.hpp"

#include "cuda/gradient/algorithms.hpp"

namespace tilefold::cuda {

std::span<const WeightGradientAlgorithm> weight_gradient_algorithms() {
  static const auto& list = *new std::vector<WeightGradientAlgorithm>{
      {"wgrad:wgmma", plan_halo_gradient},
      {"wgrad:direct", [](const Problem& p, const Target& t) { return cheapest(direct_gradients, p, t, kNotDirect); }},
      {"wgrad:tiled", [](const Problem& p, const Target& t) { return cheapest(tiled_gradients, p, t, kNotTiled); }},
      {"wgrad:general", plan_general_gradient, true}};
  return list;
}

}  // namespace tilefold::cuda
