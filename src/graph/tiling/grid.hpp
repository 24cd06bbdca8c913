// The ways to cut a graph's values into tiles.
//
// Axes of different nodes run in one direction, such as time, where each reads the other along it. Each has its own
// pitch there, so one grid cuts values of any resolution and layout at the same places. A grid decides only how much
// tiles overlap: the results are right with any.
#pragma once

#include "graph/tiling/windows.hpp"

namespace tilefold::graph {

struct Grid {
  struct Cut {
    int direction;
    double length;  ///< of a tile, in the direction's own unit
    int64_t count;
  };
  std::vector<Cut> cuts;

  [[nodiscard]] int64_t tiles() const;
  /// A tile's number along each cut.
  [[nodiscard]] Dims position(int64_t tile) const;
};

class Directions {
 public:
  explicit Directions(const Windows& windows);

  /// Ever finer grids over the node, from one tile on, each with about twice as many as the last. They do not cut the
  /// axes in the mask `barred`, nor `lane` unless convolutions slide along it.
  [[nodiscard]] std::vector<Grid> grids(Id id, int lane, unsigned barred) const;

  /// The node's first axis in the cut's direction, if it has one.
  [[nodiscard]] std::optional<int> axis_of(Id id, const Grid::Cut& cut) const;

  /// The tile's share of the node, if it has one. Along a direction that the node lacks, the first tile takes all. So
  /// does any tile that is `typical`, which stands for the others in an estimate.
  [[nodiscard]] std::optional<Box> share(Id id, const Grid& grid, const Dims& position, bool typical = false) const;

 private:
  struct Along {
    int direction = -1;
    double pitch = 1;
  };
  struct Direction {
    double coarsest = 0;  // pitch
    bool batch = false, channels = false, space = false;
  };

  [[nodiscard]] static size_t slot(Id id, int axis) { return static_cast<size_t>(id) * Dims::kCapacity + axis; }

  const Graph& graph_;
  std::vector<Along> along_;
  std::vector<Direction> directions_;
};

}  // namespace tilefold::graph
