// The plans worth timing beside the one with the lowest estimate: for `tilefold tune`, and for fitting the estimates.
#pragma once

#include <algorithm>
#include <cmath>
#include <cstdint>
#include <vector>

namespace tilefold::cuda {

/// How many of a layer's plans `tune` tries, on chips whose estimates no real card has checked.
constexpr int kTunedTilings = 6;

/// The chosen plan, and then each time the cheapest, after a penalty for every trait that it shares with those already
/// taken. The first trait counts most.
template <class Plan, class ForEach, class Cycles, class Traits>
std::vector<Plan> diverse_plans(const Plan& chosen, size_t count, const ForEach& for_each, const Cycles& cycles_of,
                                const Traits& traits_of) {
  constexpr double kPenalty = 0.012;
  // An estimate is seldom wrong by more than this.
  constexpr double kWorstRatio = 2.2;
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

}  // namespace tilefold::cuda
