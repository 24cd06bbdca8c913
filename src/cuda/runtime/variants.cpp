#include "cuda/runtime/variants.hpp"

#include "cuda/conv/operands.hpp"

namespace tilefold::cuda {

Offer cheapest_variant(VariantLister list, const Problem& problem, const Target& target, const char* otherwise) {
  if (const char* reason = beyond_tuned_kernels(problem)) return decline(reason);
  const std::vector<Variant> variants = list(problem, size_class_of(problem, target).standing, target);
  if (variants.empty()) return decline(otherwise);
  return std::min_element(variants.begin(), variants.end(),
                          [](const Variant& a, const Variant& b) { return a.cycles < b.cycles; })
      ->make();
}

}  // namespace tilefold::cuda
