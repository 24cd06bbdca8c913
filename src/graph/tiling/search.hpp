// Chooses the segments of a run, and their grids, by their estimates.
#pragma once

#include "graph/tiling/costs.hpp"

namespace tilefold::graph {

struct Route {
  std::vector<Segment> segments;
  double seconds;
};

/// The fastest run that holds no more than `bytes` at once, if there is one.
std::optional<Route> fastest_within(const Costs& costs, int64_t bytes);

/// One that stays well below `bytes` in every segment where it can, at the cost of time. So only the estimates of the
/// segments that cannot have to be right. Its `seconds` mean nothing.
std::optional<Route> thriftiest_within(const Costs& costs, int64_t bytes);

/// The least `bytes` for which there is a fastest run.
int64_t least_bytes(const Costs& costs);

}  // namespace tilefold::graph
