// Seeded random graphs, and the trial that holds a run of one against the reference.
#pragma once

#include <gtest/gtest.h>

#include "runner/runner.hpp"

namespace tilefold::testing {

struct GraphCase {
  graph::Graph graph;
  std::vector<graph::Output> outputs;
};

/// Every value stays near 1 and depends smoothly on the inputs, so that one bound serves all.
GraphCase random_graph(uint64_t seed, DType dtype, bool convolves = true);

/// Runs the graph in guarded memory, on inputs within 1 of `centre`. Each output must be within `bound` of the
/// reference, relative to its largest value or to 1.
::testing::AssertionResult runs_right(const GraphCase& c, Device device, double bound, double centre = 0);
/// The same with a runner that was made for the graph, which must also take no more than the peak that it states.
::testing::AssertionResult runs_right(const GraphCase& c, const Runner& runner, double bound, double centre = 0);

/// That of `random_graph`'s outputs: a dozen roundings.
inline double bound_of(DType dtype) { return dtype == DType::float32 ? 3e-5 : dtype == DType::float16 ? 6e-3 : 5e-2; }

}  // namespace tilefold::testing
