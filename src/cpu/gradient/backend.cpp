#include "cpu/gradient/backend.hpp"

#include "cpu/backend.hpp"
#include "cpu/gradient/algorithms.hpp"
#include "cpu/tile/lowering.hpp"
#include "reference/gradient.hpp"

namespace tilefold::cpu {
namespace gradient {

std::vector<WeightGradientAlgorithm> algorithms_on(const Microkernels& isa) {
  const auto named = [&isa](const char* name, auto* plan) {
    const auto offer = [&isa, plan](const Problem& problem, const Target& target) -> WeightGradientOffer {
      if (const char* reason = cannot_tile(problem)) return reason;
      return plan(problem, isa, target);
    };
    return WeightGradientAlgorithm{name, offer};
  };
  return {named("wgrad:depthwise", plan_depthwise), named("wgrad:planar", plan_planar),
          named("wgrad:winograd", plan_winograd), named("wgrad:mirrored", plan_mirrored),
          named("wgrad:direct", plan_direct)};
}

WeightGradientAlgorithm bfloat16_algorithm(const Microkernels& isa, std::vector<const ProductKernels*> products) {
  return {"wgrad:bf16",
          [&isa, products = std::move(products)](const Problem& problem, const Target& target) -> WeightGradientOffer {
            if (const char* reason = cannot_tile(problem)) return reason;
            return plan_bfloat16(problem, isa, target, products);
          }};
}

}  // namespace gradient

std::span<const WeightGradientAlgorithm> weight_gradient_algorithms() {
  static const auto* const list = [] {
    auto algorithms = gradient::algorithms_on(active_isa());
    std::vector<const ProductKernels*> products = active_products();
    std::erase_if(products, [](const ProductKernels* dot) { return dot->operands != Operands::bfloat16; });
    if (!products.empty()) algorithms.push_back(gradient::bfloat16_algorithm(active_isa(), std::move(products)));
    algorithms.push_back(reference::weight_gradient_algorithm());
    return new std::vector(std::move(algorithms));  // never destroyed: other threads may still run at exit
  }();
  return *list;
}

std::unique_ptr<const SlopeKernel> plan_slope(const Slope& slope, const Target&) {
  if (slope.gradient.dtype == DType::float64) return reference::plan_slope(slope);
  return gradient::plan_slope(slope, active_isa());
}

}  // namespace tilefold::cpu
