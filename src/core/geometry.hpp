// From a layer's options to its padding and its output extents.
#pragma once

#include "core/problem.hpp"

namespace tilefold {

/// A per-axis option has one value for each spatial axis, one for all of them, or none for `fallback`.
int64_t on_axis(const Dims& option, int axis, int64_t fallback);

/// The part of an automatic padding that comes before the axis. A negative total counts as 0.
int64_t begin_share(int64_t total_padding, AutoPad mode);

/// The most products in one output's sum. In a transposed layer, only the taps of one phase meet at an output.
int64_t terms_per_sum(const Problem& problem);

/// Throws unless the per-axis options and the groups are valid for these weights.
void check_geometry(Operator op, const Dims& w_shape, const ConvOptions& options);

/// Output channels over all groups. The geometry must have been checked.
int64_t output_channels(Operator op, const Dims& w_shape, const ConvOptions& options);

/// The three axes. The geometry must have been checked; throws if the input does not fit it.
std::array<Axis, kAxes> resolve_axes(Operator op, const Dims& x_shape, const Dims& w_shape, const ConvOptions& options);

}  // namespace tilefold
