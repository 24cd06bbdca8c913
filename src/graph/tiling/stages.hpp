// Makes the schedule for a choice of segments and grids.
#pragma once

#include "graph/schedule.hpp"
#include "graph/tiling/outline.hpp"

namespace tilefold::graph {

/// A grid with no cuts stands for no tiles.
struct Tiling {
  Grid grid;
  Tiles how = Tiles::share_packed;
};

/// The values from one position of an outline to the next. Each tile computes all that it needs of them from what is
/// whole at the first position, so only those that outlive the segment are ever whole.
struct Segment {
  int end;
  Tiling tiling{};
  /// If the grid splits statistics, one for each in the segment, or each pair. They are found first, one after the
  /// other, each by computing its argument from the segment's start.
  std::vector<Tiling> statistics{};
};

/// The segments follow each other, from position 0 to the outline's end.
Schedule make_schedule(const Outline& outline, std::span<const Segment> segments);

}  // namespace tilefold::graph
