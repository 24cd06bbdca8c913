// Algorithms whose choices are all compiled in: they list their kernels, and the lowest estimate runs.
#pragma once

#include <functional>
#include <memory>
#include <vector>

#include "cuda/runtime/program.hpp"

namespace tilefold::cuda {

struct Variant {
  double cycles;
  std::function<std::unique_ptr<const DeviceKernel>()> make;
};

/// Lists the variants for `problem`, with their estimates for `standing`, which differs from it only in size.
using VariantLister = std::vector<Variant> (*)(const Problem& problem, const Problem& standing, const Target& target);

/// The variant that is cheapest for the problem's size class, or `otherwise` as the reason if there is none.
Offer cheapest_variant(VariantLister list, const Problem& problem, const Target& target, const char* otherwise);

std::vector<Variant> mma_variants(const Problem& problem, const Problem& standing, const Target& target);
std::vector<Variant> fma_variants(const Problem& problem, const Problem& standing, const Target& target);
std::vector<Variant> direct_variants(const Problem& problem, const Problem& standing, const Target& target);
std::vector<Variant> banded_variants(const Problem& problem, const Problem& standing, const Target& target);

Algorithm mma_algorithm();
Algorithm fma_algorithm();
Algorithm direct_algorithm();
Algorithm banded_algorithm();
Algorithm general_algorithm();

}  // namespace tilefold::cuda
