#include <algorithm>
#include <map>

#include "calibrate.hpp"
#include "cuda/halo/cost.hpp"
#include "cuda/halo/kernel.hpp"
#include "cuda/operands.hpp"
#include "cuda/variants.hpp"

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

// Each next plan is the cheapest, after a penalty for every trait that it shares with those already taken. The input
// path counts most.
Kernels halo_candidates(const Problem& problem, const Target& target, size_t count) {
  constexpr double kPenalty = 0.012;
  Kernels kernels;
  const std::optional<HaloPlan> chosen = cuda::plan_halo(problem, target);
  if (!chosen) return kernels;
  kernels.push_back(make_halo_kernel(problem, target, *chosen));
  if (count == 1) return kernels;
  kernels.clear();
  const double limit = kWorstRatio * cycles(demands_of(problem, target, *chosen));
  struct Entry {
    double score;
    std::vector<int64_t> traits;
    HaloPlan plan;
  };
  std::vector<Entry> entries{{-1e9, traits_of(*chosen), *chosen}};
  cuda::for_each_halo_plan(problem, target, nullptr, [&](const HaloPlan& plan) {
    const double estimate = cycles(demands_of(problem, target, plan));
    if (estimate < limit) entries.push_back({std::log(estimate), traits_of(plan), plan});
    return limit;
  });
  while (kernels.size() < count && !entries.empty()) {
    const Entry best = *std::min_element(entries.begin(), entries.end(),
                                         [](const Entry& a, const Entry& b) { return a.score < b.score; });
    kernels.push_back(make_halo_kernel(problem, target, best.plan));
    std::erase_if(entries, [&](const Entry& entry) { return entry.traits == best.traits; });
    for (Entry& entry : entries) {
      for (size_t i = 0; i < best.traits.size(); ++i)
        entry.score += entry.traits[i] == best.traits[i] ? kPenalty * (i == 0 ? 8 : 1) : 0;
    }
  }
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
  std::vector<cuda::Variant> variants =
      listers.at(algorithm)(problem, cuda::size_class_of(problem, target).standing, target);
  std::stable_sort(variants.begin(), variants.end(), [](const auto& a, const auto& b) { return a.cycles < b.cycles; });
  Kernels kernels;
  for (size_t i = 0; i < std::min(count, variants.size()); ++i) kernels.push_back(variants[i].make());
  return kernels;
}

}  // namespace tilefold::calibrate
