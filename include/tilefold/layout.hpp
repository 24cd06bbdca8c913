// Conversion to and from the blocked layouts of matrix-unit accelerators and oneDNN. docs/layouts.md draws them.
//
// A blocked tensor is an ordinary view that has the layout's own shape, so its last extent is C0.
#pragma once

#include "tilefold/context.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

/// C1 is ceil(C / C0), and Co1 and M1 count blocks of 16. NC1HWC0 and FRACTAL_Z also take 1D tensors, without H.
enum class BlockedLayout {
  none,
  nc1hwc0,       ///< (N, C, H, W) as (N, C1, H, W, C0)
  ndc1hwc0,      ///< (N, C, D, H, W) as (N, D, C1, H, W, C0)
  fractal_z,     ///< (Co, C, KH, KW) as (C1 * KH * KW, Co1, 16, C0)
  fractal_z_3d,  ///< (Co, C, KD, KH, KW) as (KD * C1 * KH * KW, Co1, 16, C0)
  fractal_nz,    ///< (batch..., M, C) as (batch..., C1, M1, 16, C0)
};

/// The dense tensor that holds `plain` in this layout. A `c0` of 0 stands for 32 bytes of elements. `groups` are those
/// of FRACTAL_Z and FRACTAL_Z_3D weights.
TensorDesc blocked_desc(const TensorDesc& plain, BlockedLayout layout, int64_t c0 = 0, int64_t groups = 1);

/// Copies the bits of `plain`, which may have any strides, and writes 0 to the padding. On CUDA it does not wait.
void to_layout(const ConstTensorView& plain, const TensorView& blocked, BlockedLayout layout, int64_t groups = 1,
               const Context& context = {});

/// The inverse. The padding may hold anything.
void from_layout(const ConstTensorView& blocked, const TensorView& plain, BlockedLayout layout, int64_t groups = 1,
                 const Context& context = {});

}  // namespace tilefold
