// What a layer computes:
//   y = activation(output_scale * (w_scale * conv(input_activation(x), w) + bias + residual))
// docs/operators.md has the formulas. Per-axis options hold one value per spatial axis, one for all, or none for the
// default.
#pragma once

#include <cstddef>
#include <cstdint>
#include <limits>
#include <optional>
#include <string>

#include "tilefold/layout.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

/// Weights are [Co, Ci/G, k...] for `conv` and [Ci, Co/G, k...] for `conv_transpose`, as in PyTorch and ONNX.
enum class Operator { conv, conv_transpose };

enum class ActivationKind { none, relu, relu6, clamp, leaky_relu, sigmoid, tanh, silu, gelu, hardswish };

struct Activation {
  ActivationKind kind = ActivationKind::none;
  float alpha = 0;  ///< leaky_relu's slope, or clamp's lower bound
  float beta = 0;   ///< clamp's upper bound
  bool operator==(const Activation&) const = default;
};

/// Padding that follows from the extents, as in ONNX. An odd total leaves more at the end with `same_upper`.
enum class AutoPad { none, same_upper, same_lower };

/// The least precision that products may have. Sums are fp32 at least. Tensors take the one of their own type, and
/// float32 ones `tf32` and `mixed` too, and 16-bit ones `fp8`.
enum class Precision {
  automatic,  ///< that of the tensors
  fp32,
  tf32,   ///< float32 tensors, tf32 products
  mixed,  ///< float32 tensors, fp16 products
  fp16,
  bf16,
  fp64,
  int8,  ///< int8 or uint8 tensors, exact sums in int32
  fp8,   ///< float16 or bfloat16 tensors on a GPU from sm_89 on, and e4m3 products where those are faster
};

/// Where an 8-bit output goes that lies halfway between two levels.
enum class Rounding { half_even, half_away };

/// For int8 and uint8 tensors, which stand for scale * (value - zero_point). The scales given decide the output: with
/// none it is the int32 sums, with `x_scale` and `ConvTensors::w_scale` it is float, and with `y_scale` too it is
/// 8-bit. docs/quantisation.md has the formulas.
struct Quantization {
  int32_t x_zero_point = 0;
  std::optional<float> x_scale{};
  std::optional<float> y_scale{};
  int32_t y_zero_point = 0;
  Rounding rounding = Rounding::half_even;
  bool operator==(const Quantization&) const = default;
};

/// The bytes that the CPU's "staged" algorithm may use on each thread.
struct StagedBuffers {
  int64_t input_bytes = 256 << 10;  ///< for a tile of activations and a tile of weights
  int64_t accumulator_bytes = 64 << 10;
  bool operator==(const StagedBuffers&) const = default;
};

struct ConvOptions {
  Dims stride{};
  Dims padding{};      ///< before each axis, and after it too unless `padding_end` is given
  Dims padding_end{};  ///< after each axis
  AutoPad auto_pad = AutoPad::none;
  Dims dilation{};
  int64_t groups = 1;
  Dims output_padding{};          ///< conv_transpose only
  Dims output_shape{};            ///< conv_transpose only: the spatial extents, from which the padding follows
  Activation input_activation{};  ///< none, relu or leaky_relu
  float output_scale = 1;
  Activation activation{};
  Precision precision = Precision::automatic;
  std::string algorithm{};  ///< pins an algorithm by name; empty: the tuned one, else the lowest estimate
  size_t workspace_limit = std::numeric_limits<size_t>::max();  ///< bytes
  Quantization quantization{};
  /// nc1hwc0 or ndc1hwc0: x, y and the residual are blocked, and have that layout's shapes. y's padding becomes 0.
  BlockedLayout layout = BlockedLayout::none;
  /// fractal_z or fractal_z_3d: w is blocked, with `groups`, from weights of `weight_shape`.
  BlockedLayout weight_layout = BlockedLayout::none;
  Dims weight_shape{};  ///< (Co, Ci/G, k...), for `conv_transpose` too, whose taps are not flipped
  StagedBuffers buffers{};
  /// Says that packed weights will serve one run only, so that the CPU's estimates count packing too. `conv` and
  /// `conv_transpose` always plan that way.
  bool packs_every_call = false;
  /// conv only, at stride 1: each element of x counts this many times along each axis, as after nearest upsampling.
  /// Padding and dilation are in upsampled pixels. Not for quantised tensors or blocked weights.
  Dims upsample{};
};

}  // namespace tilefold
