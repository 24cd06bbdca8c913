#include "runner/lean_plan.hpp"

#include <algorithm>

#include "dispatch/backends.hpp"

namespace tilefold {
namespace {

// Algorithms that keep the weights as they are still pad them differently, by up to about a sixteenth.
constexpr size_t kPaddingDivisor = 16;

}  // namespace

Plan with_packed_within(size_t most_bytes, Plan plan, Operator op, const ConvTensors& tensors, ConvOptions options,
                        const Context& context) {
  if (plan.info().packed_bytes <= most_bytes) return plan;
  const Device device = tensors.x.device;
  std::vector<AlgorithmInfo> offers = explain(op, tensors, options, context);
  std::erase_if(offers, [&](const AlgorithmInfo& offer) {
    return !offer.declined.empty() || find_algorithm(algorithms_for(device.kind), offer.name, device).last_resort;
  });
  if (offers.empty()) return plan;
  const size_t least = std::ranges::min_element(offers, {}, &AlgorithmInfo::packed_bytes)->packed_bytes;
  const size_t bound = std::max(most_bytes, least + least / kPaddingDivisor);
  if (plan.info().packed_bytes <= bound) return plan;
  std::erase_if(offers, [&](const AlgorithmInfo& offer) { return offer.packed_bytes > bound; });
  options.algorithm = std::ranges::min_element(offers, {}, &AlgorithmInfo::estimated_seconds)->name;
  return {op, tensors, options, context};
}

}  // namespace tilefold
