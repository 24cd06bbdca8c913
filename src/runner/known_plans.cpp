#include "runner/known_plans.hpp"

#include <algorithm>
#include <list>
#include <mutex>
#include <unordered_map>

#include "core/process.hpp"

namespace tilefold {
namespace {

constexpr size_t kMostLayers = 1024, kMostSizes = 8;
// The next stage of a decoder is four times as large or more, and deserves its own winner.
constexpr int64_t kLikeSizes = 3;

using Sizes = std::list<std::pair<int64_t, Plan>>;

// Guarded by brief_lock(). Never destroyed: other threads may still run at exit.
std::unordered_map<std::string, Sizes>& layers() {
  static auto& all = *new std::unordered_map<std::string, Sizes>;
  return all;
}

}  // namespace

std::vector<Plan> known_plans(const SizedLayer& wanted) {
  std::vector<Plan> plans;
  const std::lock_guard lock(brief_lock());
  const auto found = layers().find(wanted.layer);
  if (found == layers().end()) return plans;
  for (const auto& [elements, plan] : found->second) {
    if (std::max(elements, wanted.elements) / kLikeSizes < std::min(elements, wanted.elements)) plans.push_back(plan);
  }
  return plans;
}

void remember_plan(const SizedLayer& sized, const Plan& plan) {
  const std::lock_guard lock(brief_lock());
  if (layers().size() >= kMostLayers && !layers().contains(sized.layer)) layers().erase(layers().begin());
  Sizes& sizes = layers()[sized.layer];
  sizes.remove_if([&](const auto& known) { return known.first == sized.elements; });
  sizes.emplace_front(sized.elements, plan);
  if (sizes.size() > kMostSizes) sizes.pop_back();
}

}  // namespace tilefold
