// Chooses the segments of a run, and their grids, by their estimates.
#pragma once

#include "graph/tiling/costs.hpp"

namespace tilefold::graph {

/// The fastest run that holds no more than `bytes` at once, if there is one.
std::optional<std::vector<Segment>> fastest_within(const Costs& costs, int64_t bytes);

/// The least `bytes` for which there is one.
int64_t least_bytes(const Costs& costs);

}  // namespace tilefold::graph
