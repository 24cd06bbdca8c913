// The weight gradient's algorithms.
#pragma once

#include "cuda/gradient/kernel.hpp"

namespace tilefold::cuda {

/// `key` stands for what is compiled in.
struct GradientVariant {
  double cycles;
  int64_t key;
  std::function<std::unique_ptr<const WeightKernel>()> make;
};
using GradientLister = std::vector<GradientVariant> (*)(const Problem& problem, const Target& target);

/// The cheapest variant among those compiled like the best for the problem's size class.
WeightGradientOffer cheapest(GradientLister list, const Problem& problem, const Target& target, const char* otherwise);

constexpr const char* kNotDirect = "needs at most 16 pairs of channels in a group";
constexpr const char* kNotTiled = "needs a kernel whose three extents fit in 29 bits together";
std::vector<GradientVariant> direct_gradients(const Problem& problem, const Target& target);
std::vector<GradientVariant> tiled_gradients(const Problem& problem, const Target& target);

WeightGradientOffer plan_halo_gradient(const Problem& problem, const Target& target, bool wgmma);
WeightGradientOffer plan_general_gradient(const Problem& problem, const Target& target);

}  // namespace tilefold::cuda
