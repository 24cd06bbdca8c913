// Which layers Winograd's algorithm takes, and with which tiles.
#include <numeric>
#include <optional>

#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/winograd/task.hpp"

namespace tilefold::cpu {
namespace winograd {
namespace {

// With fewer channels the transforms cost more than the products save. More taps or phases make plans slow to build.
constexpr int64_t kLeastChannels = 8, kMostPhaseTaps = 512, kMostPhases = 1024, kMostInChannels = 16384;
constexpr int64_t kBlockChannels = 64, kUnitColumns = 512, kWidestVector = 16;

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

Pieces output_blocks(const Problem& problem, int64_t lanes) {
  const int64_t readable = std::max<int64_t>(WeightReader::kBufferFloats / problem.taps() / lanes, 1) * lanes;
  return Pieces::even(problem.out_channels, std::min(kBlockChannels, readable), lanes);
}

Offer plan(std::unique_ptr<const Arithmetic> arithmetic, const Target& target, int outputs) {
  const Problem& problem = arithmetic->problem;
  const Pieces blocks = output_blocks(problem, arithmetic->dot.lanes);
  const int longest = arithmetic->most_points < kMostPoints ? arithmetic->most_points + 1 - outputs : kMostTaps;
  const bool may_be_late = target.packs_every_call && !arithmetic->exact;
  const auto cycles = [&](const Tiling& tiling) {
    return tiling.grid.cycles + (may_be_late ? pack_cycles(problem, target, tiling.packed_floats) : 0);
  };
  std::optional<Tiling> best;
  for (const PhaseForm form : phase_forms(problem)) {
    const auto lowering = std::make_shared<const Lowering>(problem, form, kUnitColumns / blocks.size, true);
    const auto try_tiles = [&](const std::array<int, kAxes>& shape, bool late) {
      // Longer pieces take fewer products but round worse, so shorter ones are tried only where those fail.
      for (int most_taps = longest; most_taps >= 2; --most_taps) {
        Tiling tiling(problem, arithmetic->dot, lowering, Scheme(problem, *lowering, shape, most_taps), blocks, late,
                      std::min(best ? cycles(*best) : kDoesNotFit, cycles_to_beat(target)));
        if (tiling.grid.cycles == kDoesNotFit) continue;
        if (!best || cycles(tiling) < cycles(*best)) best = std::move(tiling);
        return;
      }
    };
    for (const auto& shape : tile_shapes(problem, outputs)) {
      try_tiles(shape, false);
      if (may_be_late) try_tiles(shape, true);
    }
  }
  if (!best) return "its tiles would not fit in a thread's scratch memory";
  if (best->grid.cycles >= cycles_to_beat(target)) return kBeaten;
  return make_kernel(std::move(arithmetic), std::move(*best), target);
}

}  // namespace winograd

Offer plan_winograd(const Problem& problem, const Microkernels& isa, const Target& target, int outputs) {
  if (std::string reason = winograd::reason_to_decline(problem); !reason.empty()) return reason;
  return winograd::plan(std::make_unique<const winograd::Arithmetic>(problem, isa, isa.dot), target, outputs);
}

}  // namespace tilefold::cpu
