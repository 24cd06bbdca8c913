#include <algorithm>
#include <map>

#include "calibrate.hpp"
#include "cuda/conv/halo/cost.hpp"
#include "cuda/conv/halo/kernel.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/gradient/algorithms.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::calibrate {
namespace {

using cuda::HaloPlan;
using Kernels = std::vector<std::unique_ptr<const cuda::DeviceKernel>>;

// Plans estimated at more than this many times the best teach the model nothing that it needs.
constexpr double kWorstRatio = 2.2;

std::vector<int64_t> traits_of(const HaloPlan& p) {
  const cuda::Lowering::Choice& lowering = p.folding.lowering->choice;
  return {static_cast<int>(p.input),
          p.folding.choice.panel * 8 + p.folding.choice.panels,
          p.stream * 100 + p.consumers * 10 + p.blocks,
          p.reduction.row_bytes,
          p.splits,
          p.windows.apart_axes,
          static_cast<int>(lowering.form) + 2 * p.folding.choice.phase_inner + 4 * lowering.folded_axes +
              16 * lowering.merged,
          lowering.widened[0] * 64 + lowering.widened[1] * 8 + lowering.widened[2],
          p.shape.images_inner ? -1 : p.shape.tile[3]};
}

std::vector<int64_t> traits_of(const cuda::HaloGradientPlan& p) {
  return {p.columns * 256 + p.consumers * 16 + p.blocks,
          p.columns,
          p.rows->row_bytes * 16 + p.rows->chunks,
          p.splits,
          p.rows->apart,
          p.oriented.swapped,
          p.bundle,
          pixels_of(p.shape),
          p.shape.images_inner};
}

// The chosen plan, and then each time the cheapest, after a penalty for every trait that it shares with those already
// taken. The first trait counts most.
template <class Plan, class ForEach, class Cycles>
std::vector<Plan> diverse_plans(const Plan& chosen, size_t count, const ForEach& for_each, const Cycles& cycles_of) {
  constexpr double kPenalty = 0.012;
  if (count == 1) return {chosen};
  const double limit = kWorstRatio * cycles_of(chosen);
  struct Entry {
    double score;
    std::vector<int64_t> traits;
    Plan plan;
  };
  std::vector<Entry> entries{{-1e9, traits_of(chosen), chosen}};
  for_each([&](const Plan& plan) {
    if (const double estimate = cycles_of(plan); estimate < limit)
      entries.push_back({std::log(estimate), traits_of(plan), plan});
    return limit;
  });
  std::vector<Plan> plans;
  while (plans.size() < count && !entries.empty()) {
    const Entry best = *std::min_element(entries.begin(), entries.end(),
                                         [](const Entry& a, const Entry& b) { return a.score < b.score; });
    plans.push_back(best.plan);
    std::erase_if(entries, [&](const Entry& entry) { return entry.traits == best.traits; });
    for (Entry& entry : entries) {
      for (size_t i = 0; i < best.traits.size(); ++i)
        entry.score += entry.traits[i] == best.traits[i] ? kPenalty * (i == 0 ? 8 : 1) : 0;
    }
  }
  return plans;
}

Kernels halo_candidates(const Problem& problem, const Target& target, size_t count) {
  Kernels kernels;
  const std::optional<HaloPlan> chosen = cuda::plan_halo(problem, target);
  if (!chosen) return kernels;
  for (const HaloPlan& plan : diverse_plans(
           *chosen, count, [&](const auto& visit) { cuda::for_each_halo_plan(problem, target, nullptr, visit); },
           [&](const HaloPlan& p) { return cycles(demands_of(problem, target, p), cuda::chip_of(target).halo); }))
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
  if (algorithm == "halo:wgmma") return halo_candidates(problem, target, count);
  const std::map<std::string, cuda::VariantLister> listers{
      {"tiled:mma", cuda::mma_variants}, {"tiled:fma", cuda::fma_variants}, {"direct:cuda", cuda::direct_variants}};
  require(listers.contains(algorithm), "ALGORITHM is \"", algorithm,
          "\", but must be halo:wgmma, tiled:mma, tiled:fma or direct:cuda");
  return cheapest_few(listers.at(algorithm)(problem, cuda::size_class_of(problem, target).standing, target), count);
}

std::vector<std::unique_ptr<const cuda::WeightKernel>> gradient_candidates(const Problem& problem, const Target& target,
                                                                           const std::string& algorithm, size_t count) {
  if (cuda::beyond_tuned_gradients(problem) != nullptr) return {};
  if (algorithm == "wgrad:tiled") return cheapest_few(cuda::tiled_gradients(problem, target), count);
  if (algorithm == "wgrad:direct") return cheapest_few(cuda::direct_gradients(problem, target), count);
  require(algorithm == "wgrad:wgmma", "ALGORITHM is \"", algorithm,
          "\", but must be wgrad:wgmma, wgrad:tiled or wgrad:direct");
  std::vector<std::unique_ptr<const cuda::WeightKernel>> kernels;
  const std::optional<cuda::HaloGradientPlan> chosen = cuda::plan_gradient(problem, target);
  if (!chosen) return kernels;
  for (const cuda::HaloGradientPlan& plan : diverse_plans(
           *chosen, count, [&](const auto& visit) { cuda::for_each_gradient_plan(problem, target, nullptr, visit); },
           [&](const cuda::HaloGradientPlan& p) { return cycles(p, target, cuda::chip_of(target).gradient); }))
    kernels.push_back(make_halo_gradient(plan, target));
  return kernels;
}

}  // namespace tilefold::calibrate
