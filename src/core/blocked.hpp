// The shapes of blocked tensors, and the checks on them.
#pragma once

#include <ostream>
#include <string_view>

#include "core/problem.hpp"
#include "tilefold/layout.hpp"

namespace tilefold {

/// The rows of one fractal.
constexpr int64_t kFractalRows = 16;
constexpr int64_t kMostC0 = 65536;

std::ostream& operator<<(std::ostream& out, BlockedLayout layout);
/// Takes either letter case. Throws an error that names `argument` and lists the valid names.
BlockedLayout parse_layout(std::string_view name, std::string_view argument);

constexpr bool holds_activations(BlockedLayout layout) {
  return layout == BlockedLayout::nc1hwc0 || layout == BlockedLayout::ndc1hwc0;
}
constexpr bool holds_weights(BlockedLayout layout) {
  return layout == BlockedLayout::fractal_z || layout == BlockedLayout::fractal_z_3d;
}

/// The axis of blocked activations that counts C1.
constexpr int block_axis(BlockedLayout layout) { return layout == BlockedLayout::ndc1hwc0 ? 2 : 1; }

inline int64_t c0_of(const TensorDesc& blocked) { return blocked.shape[blocked.shape.size() - 1]; }

/// Gives 32 bytes of elements for a `c0` of 0, and throws if it is out of range.
int64_t resolve_c0(int64_t c0, DType dtype);

/// How many groups of these weights FRACTAL_Z merges into one block-diagonal filter.
int64_t merged_groups(const Dims& shape, int64_t c0, int64_t groups);

/// Throws unless the layout can hold a tensor of this shape.
Dims blocked_shape(const Dims& shape, BlockedLayout layout, int64_t c0, int64_t groups = 1);

/// Throws unless `blocked` holds a tensor of this shape in this layout.
void check_blocked(const TensorDesc& blocked, const char* name, const Dims& shape, BlockedLayout layout,
                   int64_t groups = 1);

/// Blocked activations as (N, C1, spatial...), without the lanes. Throws if the rank does not fit the layout.
TensorDesc blocks_of(const TensorDesc& blocked, const char* name, BlockedLayout layout);

/// Checked activations of so many channels, plain or blocked, as kernels address them.
Operand make_operand(const ConstTensorView& tensor, BlockedLayout layout, int64_t channels);

}  // namespace tilefold
