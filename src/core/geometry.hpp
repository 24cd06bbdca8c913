// From a layer's options to its padding and its output extents.
#pragma once

#include "core/problem.hpp"

namespace tilefold {

/// Throws unless the per-axis options and the groups are valid for these weights.
void check_geometry(Operator op, const Dims& w_shape, const ConvOptions& options);

/// Output channels over all groups. The geometry must have been checked.
int64_t output_channels(Operator op, const Dims& w_shape, const ConvOptions& options);

/// The three axes. The geometry must have been checked; throws if the input does not fit it.
std::array<Axis, kAxes> resolve_axes(Operator op, const Dims& x_shape, const Dims& w_shape, const ConvOptions& options);

}  // namespace tilefold
