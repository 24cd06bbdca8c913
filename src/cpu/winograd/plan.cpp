// Which layers Winograd's algorithm takes, and with which tiles.
#include <numeric>
#include <optional>

#include "cpu/algorithms.hpp"
#include "cpu/winograd/tiling.hpp"

namespace tilefold::cpu {
namespace winograd {
namespace {

// With fewer channels the transforms cost more than the products save. More taps or phases make plans slow to build.
constexpr int64_t kLeastChannels = 8, kMostPhaseTaps = 512, kMostPhases = 1024, kMostInChannels = 16384;
constexpr int64_t kBlockChannels = 64, kUnitColumns = 512, kWidestVector = 16;

std::string reason_to_decline(const Problem& problem) {
  if (const char* reason = cannot_tile(problem)) return reason;
  if (!can_transform(problem, 0) && !can_transform(problem, 1) && !can_transform(problem, 2))
    return "needs an axis whose kernel is longer than its stride, and not both strided and dilated";
  if (problem.in_channels < kLeastChannels || problem.in_channels > kMostInChannels)
    return cat("needs from ", kLeastChannels, " to ", kMostInChannels, " input channels per group");
  int64_t phases = 1;
  for (const Axis& axis : problem.axes) {
    if (!problem.transposed) break;
    if (axis.kernel < axis.stride || std::gcd(axis.stride, axis.dilation) > 1) return "needs a tap in every phase";
    phases *= axis.stride;
  }
  const int64_t most_taps = WeightReader::kBufferFloats / std::min(problem.out_channels, kWidestVector);
  if (problem.taps() > most_taps || phases > kMostPhases || problem.taps() > kMostPhaseTaps * phases)
    return cat("needs at most ", most_taps, " taps and ", kMostPhases, " phases in all, and ", kMostPhaseTaps,
               " taps per phase");
  return {};
}

// The tile extents worth trying for a given one along the last axis that can be transformed.
std::vector<std::array<int, kAxes>> tile_shapes(const Problem& problem, int outputs) {
  std::vector<std::array<int, kAxes>> shapes{{1, 1, 1}};
  int taken = 0;
  for (int axis = kAxes - 1; axis >= 0; --axis) {
    if (!can_transform(problem, axis)) continue;
    if (taken == 0) shapes[0][axis] = outputs;
    for (size_t i = 0, count = shapes.size(); i < count && taken > 0; ++i) {
      if (taken == 2 && i == 0) continue;
      for (const int other : {2, 4}) {
        if (other >= outputs || (taken == 1 && other == 2 && outputs > 4)) continue;
        shapes.push_back(shapes[i]);
        shapes.back()[axis] = other;
      }
      if (taken == 2 && outputs > 4) continue;
      shapes.push_back(shapes[i]);
      shapes.back()[axis] = outputs;
    }
    ++taken;
  }
  std::ranges::reverse(shapes);  // the largest usually wins, which spares the others their searches
  return shapes;
}

}  // namespace
}  // namespace winograd

Offer plan_winograd(const Problem& given, const Microkernels& isa, const Target& target, int outputs) {
  using namespace winograd;  // NOLINT(google-build-using-namespace)
  if (std::string reason = reason_to_decline(given); !reason.empty()) return reason;
  auto problem = std::make_unique<const Problem>(given);
  const int64_t readable = std::max<int64_t>(WeightReader::kBufferFloats / given.taps() / isa.lanes, 1) * isa.lanes;
  const Pieces blocks = Pieces::even(given.out_channels, std::min(kBlockChannels, readable), isa.lanes);
  std::optional<Tiling> best;
  for (const PhaseForm form : phase_forms(given)) {
    const auto lowering = std::make_shared<const Lowering>(given, form, kUnitColumns / blocks.size, true);
    for (const auto& shape : tile_shapes(given, outputs)) {
      // Longer pieces take fewer products but round worse, so shorter ones are tried only where those fail.
      for (int most_taps = kMostTaps; most_taps >= 2; --most_taps) {
        Tiling tiling(*problem, isa, lowering, Scheme(given, *lowering, shape, most_taps), blocks,
                      best ? best->grid.cycles : kDoesNotFit);
        if (tiling.grid.cycles == kDoesNotFit) continue;
        if (!best || tiling.grid.cycles < best->grid.cycles) best = std::move(tiling);
        break;
      }
    }
  }
  if (!best) return "its tiles would not fit in a thread's scratch memory";
  return make_kernel(std::move(problem), isa, std::move(*best), target);
}

}  // namespace tilefold::cpu
