#include "cuda/gradient/backend.hpp"

#include "cuda/gradient/algorithms.hpp"
#include "cuda/runtime/alternatives.hpp"

namespace tilefold::cuda {

std::span<const WeightGradientAlgorithm> weight_gradient_algorithms() {
  static const auto& list = *new std::vector<WeightGradientAlgorithm>{
      {"wgrad:wgmma", [](const Problem& p, const Target& t) { return plan_halo_gradient(p, t, true); }},
      {.name = "wgrad:mma",
       .plan = [](const Problem& p, const Target& t) { return plan_halo_gradient(p, t, false); },
       .tilings = kTunedTilings},
      {"wgrad:direct", [](const Problem& p, const Target& t) { return cheapest(direct_gradients, p, t, kNotDirect); }},
      {"wgrad:tiled", [](const Problem& p, const Target& t) { return cheapest(tiled_gradients, p, t, kNotTiled); }},
      {"wgrad:general", plan_general_gradient, true}};
  return list;
}

}  // namespace tilefold::cuda
