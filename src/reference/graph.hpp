// The definition of a graph: each node in turn, as plain loops in double. It shares no index arithmetic with the
// planner.
#pragma once

#include "graph/graph.hpp"

namespace tilefold::reference {

/// The elements of every node in the order of its axes, from the host addresses of the inputs. Nothing is rounded but
/// by `Function::round`.
std::vector<std::vector<double>> evaluate(const graph::Graph& graph, std::span<const void* const> inputs);

}  // namespace tilefold::reference
