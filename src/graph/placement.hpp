// Which values of a fused graph are written to memory, and along which axis each lies. All others are computed again
// by each pass that reads them.
#pragma once

#include "graph/fusion.hpp"

namespace tilefold::graph {

struct Placement {
  enum class Need {
    none,
    soon,  ///< worth storing, which the next pass may do on its way
    now,
  };
  Need need = Need::none;
  int lane_axis = 0;  ///< innermost where it is stored; the channels, wherever they can be followed
  int readers = 0;    ///< the nodes that read it
};

/// One for each node. The outputs count as readers of their nodes, but are not among `Placement::readers`.
std::vector<Placement> place(const Fused& fused, std::span<const Output> outputs);

/// The axis of a statistic that is taken over the lanes of a pass, if it is one.
std::optional<int> row_axis(const Graph& graph, std::span<const Placement> placements, Id id);

/// Whether the node only picks its argument's elements, by a rule that strides may express.
bool is_strided(const Graph& graph, Id id);

}  // namespace tilefold::graph
