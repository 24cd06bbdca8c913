#include <algorithm>
#include <map>

#include "calibrate.hpp"
#include "cuda/conv/halo/kernel.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/gradient/algorithms.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::calibrate {
namespace {

using cuda::HaloPlan;
using Kernels = std::vector<std::unique_ptr<const cuda::DeviceKernel>>;

Kernels halo_candidates(const Problem& problem, const Target& target, size_t count) {
  Kernels kernels;
  const bool fp8 = problem.precision == Precision::fp8;
  if (fp8 && cuda::beyond_fp8(problem) != nullptr) return kernels;
  const std::optional<HaloPlan> chosen = cuda::plan_halo(problem, target, /*lengths_vary=*/false, fp8);
  if (!chosen) return kernels;
  for (const HaloPlan& plan : cuda::alternatives_to(*chosen, problem, target, count))
    kernels.push_back(make_halo_kernel(problem, target, plan));
  return kernels;
}

template <class Variants>
auto cheapest_few(Variants variants, size_t count) {
  std::stable_sort(variants.begin(), variants.end(), [](const auto& a, const auto& b) { return a.cycles < b.cycles; });
  std::vector<decltype(variants[0].make())> kernels;
  for (size_t i = 0; i < std::min(count, variants.size()); ++i) kernels.push_back(variants[i].make());
  return kernels;
}

}  // namespace

Kernels candidates(const Problem& problem, const Target& target, const std::string& algorithm, size_t count) {
  if (cuda::beyond_tuned_kernels(problem) != nullptr) return {};
  if (algorithm == "halo") return halo_candidates(problem, target, count);
  const std::map<std::string, cuda::VariantLister> listers{{"tiled:mma", cuda::mma_variants},
                                                           {"tiled:fma", cuda::fma_variants},
                                                           {"direct:cuda", cuda::direct_variants},
                                                           {"banded:mma", cuda::banded_variants}};
  require(listers.contains(algorithm), "ALGORITHM is \"", algorithm,
          "\", but must be halo, tiled:mma, tiled:fma, direct:cuda or banded:mma");
  return cheapest_few(listers.at(algorithm)(problem, cuda::size_class_of(problem, target).standing, target), count);
}

std::vector<std::unique_ptr<const cuda::WeightKernel>> gradient_candidates(const Problem& problem, const Target& target,
                                                                           const std::string& algorithm, size_t count) {
  if (cuda::beyond_tuned_gradients(problem) != nullptr) return {};
  if (algorithm == "wgrad:tiled") return cheapest_few(cuda::tiled_gradients(problem, target), count);
  if (algorithm == "wgrad:direct") return cheapest_few(cuda::direct_gradients(problem, target), count);
  require(algorithm == "wgrad:halo", "ALGORITHM is \"", algorithm,
          "\", but must be wgrad:halo, wgrad:tiled or wgrad:direct");
  std::vector<std::unique_ptr<const cuda::WeightKernel>> kernels;
  const std::optional<cuda::HaloGradientPlan> chosen = cuda::plan_gradient(problem, target);
  if (!chosen) return kernels;
  for (const cuda::HaloGradientPlan& plan : cuda::alternatives_to(*chosen, problem, target, count))
    kernels.push_back(make_halo_gradient(plan, target));
  return kernels;
}

}  // namespace tilefold::calibrate
