// Gives a convolution the pass that follows it, where that only maps each of its results, as Snake and ELU do.
#pragma once

#include "graph/schedule.hpp"

namespace tilefold::graph {

/// A convolution that also does the work of the step after it.
struct TailOffer {
  size_t step;
  ConvStep merged;
};

/// Those that the steps allow, in their order. Whether a kernel can run one is for its back end to say.
std::vector<TailOffer> find_tails(const Schedule& schedule);

/// Takes each offer unless the schedule would then need more memory at its peak.
void take_tails(Schedule& schedule, std::span<const TailOffer> offers);

}  // namespace tilefold::graph
