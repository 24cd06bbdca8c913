#include "cpu/gradient/dense.hpp"

#include <cmath>

#include "cpu/gradient/tiles.hpp"

namespace tilefold::cpu::gradient {
namespace {

// A block's sums, a tile of x and a tile of y each take at most this share of the cache. Sums may exceed it by a factor
// of kMostExcess before a panel is narrowed.
constexpr double kCacheShare = 0.4;
constexpr int64_t kMostExcess = 4;

}  // namespace

// Half of a workspace limit is for the splits, and the rest has five such parts.
double part_bytes(const Target& target) {
  return std::clamp(static_cast<double>(target.workspace_limit) / 10, 4096.0, kCacheShare * cache_budget());
}

// Loading costs least where a tile of x and a tile of y are of one size.
BlockSize block_size(const Problem& p, const Microkernels& isa, const Target& target) {
  const auto floats = static_cast<int64_t>(part_bytes(target) / sizeof(float));
  const int64_t panel = int64_t{isa.lanes} * isa.dot.panel_vectors, pairs = std::max<int64_t>(floats / p.taps(), 1);
  double x_pixels = 1;
  for (const Axis& axis : p.axes) x_pixels *= real(std::min(axis.stride, axis.kernel));
  const auto balanced = static_cast<int64_t>(std::sqrt(real(pairs) * x_pixels));
  const int64_t most = std::min({std::max(balanced, pairs / p.in_channels), pairs, floats / Tiles::kMostDepth});
  const int64_t least = std::clamp<int64_t>(kMostExcess * pairs / isa.lanes * isa.lanes, isa.lanes, panel);
  const int64_t outputs = even_part(p.out_channels, std::max(most, least), most >= panel ? panel : isa.lanes);
  const int64_t inputs = std::min(pairs / round_up(outputs, isa.lanes), 2 * floats / Tiles::kMostDepth);
  const bool nearly = 3 * inputs >= 2 * kLeastInputsForOneTap;
  return {even_part(p.in_channels, std::max(inputs, nearly ? kLeastInputsForOneTap : 1), kLeastInputsForOneTap),
          outputs};
}

}  // namespace tilefold::cpu::gradient
