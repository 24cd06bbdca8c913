// What must be known before a pass and a convolution can share work: who uses a buffer, and how a pass walks it.
#pragma once

#include "graph/schedule.hpp"

namespace tilefold::graph {

/// The steps that use each buffer, in order and once each.
std::vector<std::vector<size_t>> uses_of(const Schedule& schedule);

/// Whether it is neither an input nor an output.
bool is_private(const Schedule& schedule, int buffer);

/// The axes of y that a pass over it has, with the channels as lanes.
std::vector<int> box_axes(const Place& y);
bool runs_over(const Pass& pass, const Place& y);

/// The access as a tensor of y's shape, if it is only strides. Those of an axis of one element are y's.
std::optional<Place> place_of(const Pass& pass, const Access& access, const Place& y);

bool lie_alike(const Place& a, const Place& b);

}  // namespace tilefold::graph
