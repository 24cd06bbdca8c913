// One validated call, in the form that every algorithm reads.
//
// Every rank is 3D with leading extents of 1, padding is resolved, and weights are addressed as
// [group][output channel][input channel][z][y][x] whatever their stored order. So an input gradient needs nothing new:
// it is the Problem of the other operator, with the two channel strides of the weights exchanged.
#pragma once

#include <array>
#include <cmath>
#include <cstdint>

#include "tilefold/plan.hpp"

namespace tilefold {

constexpr int kAxes = 3;  ///< z, y, x
using Index3 = std::array<int64_t, kAxes>;

/// Convolution: y[o] += x[o*stride + j*dilation - pad] * w[j]. Transposed: y[i*stride + j*dilation - pad] += x[i] *
/// w[j]. The padding at the end and the output padding are implied by `out`.
struct Axis {
  int64_t in = 1;
  int64_t out = 1;
  int64_t kernel = 1;
  int64_t stride = 1;
  int64_t dilation = 1;
  int64_t pad = 0;
  bool operator==(const Axis&) const = default;
};

/// How x, y or the residual lies in memory. Strides are in elements, and may be zero or negative except in y.
/// An axis of extent 1 has stride 0, but a single channel has stride 1.
///
/// In a blocked tensor, channels (counted over all groups) come in blocks, and `channel_stride` steps within one. The
/// lanes past the last channel exist. In x and the residual they may hold anything, NaN included. In y a kernel may
/// write anything there or nothing, since the Plan zeroes them afterwards. A tensor of one block is not blocked.
struct Operand {
  DType dtype = DType::float32;
  int alignment = 0;  ///< bytes: the largest power of two, up to 16, that divides the address
  int64_t batch_stride = 0;
  int64_t channel_stride = 0;
  Index3 stride{};
  int64_t block = 0;  ///< C0, or 0 unless blocked
  int64_t block_stride = 0;

  [[nodiscard]] int64_t channel_offset(int64_t channel) const {
    return block == 0 ? channel * channel_stride : channel / block * block_stride + channel % block * channel_stride;
  }
  [[nodiscard]] int64_t offset(int64_t n, int64_t channel, const Index3& at) const {
    return n * batch_stride + channel_offset(channel) + at[0] * stride[0] + at[1] * stride[1] + at[2] * stride[2];
  }
  bool operator==(const Operand&) const = default;
};

/// How the weights and the bias lie in memory before packing. Channel indices count within a group.
struct Weights {
  DType dtype = DType::float32;  ///< may be float32 where x has 16 bits
  int alignment = 0;
  int64_t group_stride = 0;
  int64_t out_stride = 0;
  int64_t in_stride = 0;
  Index3 stride{};
  bool has_bias = false;
  DType bias_dtype = DType::float32;
  int64_t bias_stride = 0;
  /// A floating-point layer's float32 factor for each output channel, counted over all groups. It multiplies the sum
  /// before the bias is added, and no weight is rounded to 16 bits after it. It arrives as `PackArgs::w_scale`.
  bool has_scale = false;
  int64_t scale_stride = 0;

  [[nodiscard]] int64_t offset(int64_t group, int64_t out, int64_t in, const Index3& tap) const {
    return group * group_stride + out * out_stride + in * in_stride + tap[0] * stride[0] + tap[1] * stride[1] +
           tap[2] * stride[2];
  }
  bool operator==(const Weights&) const = default;
};

/// What happens to x on its way into the products. A loader maps the coordinate, loads, transforms, and only then
/// masks: padding counts as 0 whatever the transform makes of 0.
struct Prologue {
  Activation activation;
  [[nodiscard]] bool empty() const { return activation.kind == ActivationKind::none; }
  bool operator==(const Prologue&) const = default;
};

/// y = activation(output_scale * (conv(prologue(x), w) + bias + residual)). relu6 arrives as a clamp.
struct Epilogue {
  bool has_residual = false;
  float output_scale = 1;
  Activation activation;
  bool operator==(const Epilogue&) const = default;
};

inline int32_t round_to_integer(float value, Rounding rounding) {
  return static_cast<int32_t>(rounding == Rounding::half_even ? std::nearbyint(value) : std::round(value));
}

/// What a layer of 8-bit x and w has besides. Over the taps that land inside x:
///   sum = (x - x_zero_point) * (w - w_zero_point[channel]) + ... + the bias, if that is int32.
/// A layer whose sum could pass int32 is refused, so kernels may work modulo 2^32.
/// With v = float(sum) * multiplier(w_scale[channel]), the output is, by its type:
///   int32: sum.
///   8-bit: round_to_integer(clamp(v, low - y_zero_point, high - y_zero_point)) + y_zero_point. The Epilogue is empty.
///   float: the Epilogue of v, with the bias if that is float32. There is no prologue.
struct Quantized {
  int32_t x_zero_point = 0;
  int32_t y_zero_point = 0;
  float x_scale = 1;
  float y_scale = 1;  ///< 1 unless the output is 8-bit
  Rounding rounding = Rounding::half_even;
  int32_t low = 0, high = 0;      ///< the 8-bit output's range, narrowed by the activation
  int64_t w_scale_stride = 0;     ///< between channels, counted over all groups; 0 for one value
  bool has_w_zero_point = false;  ///< if not, it is 0
  int64_t w_zero_point_stride = 0;
  int64_t terms = 0;              ///< the most products in one sum
  int32_t x_low = 0, x_high = 0;  ///< the range of x - x_zero_point

  [[nodiscard]] float multiplier(float w_scale) const { return x_scale * w_scale / y_scale; }
  bool operator==(const Quantized&) const = default;
};

struct Problem {
  Device device;
  bool transposed = false;
  int64_t batch = 0;
  int64_t groups = 1;
  int64_t in_channels = 0;   ///< per group
  int64_t out_channels = 0;  ///< per group
  std::array<Axis, kAxes> axes;
  Operand x, y, residual;
  Weights w;
  Prologue prologue;
  Epilogue epilogue;
  Precision precision = Precision::fp32;  ///< never `automatic`; an algorithm may be more precise than this
  Quantized quant{};                      ///< if `quantized()`
  /// A graph's pass has rounded x already: each pixel's memory starts with an e4m3 for each channel, and then has its
  /// scale as a float32. See cuda/device/fp8.cuh. There is no prologue.
  bool x_in_fp8 = false;

  [[nodiscard]] bool quantized() const { return precision == Precision::int8; }
  /// A residual has y's `block`.
  [[nodiscard]] bool blocked() const { return x.block != 0 || y.block != 0; }
  [[nodiscard]] int64_t taps() const { return axes[0].kernel * axes[1].kernel * axes[2].kernel; }
  [[nodiscard]] int64_t in_pixels() const { return axes[0].in * axes[1].in * axes[2].in; }
  [[nodiscard]] int64_t out_pixels() const { return axes[0].out * axes[1].out * axes[2].out; }
  /// Two per multiply of the definition, with those in the padding counted.
  [[nodiscard]] double flops() const;
  /// Each input read once and the output written once.
  [[nodiscard]] double least_bytes() const;
  bool operator==(const Problem&) const = default;
};

/// The type of a floating-point layer's x and y: that of w, or for float32 weights the 16-bit one that `precision`
/// names.
DType working_type(const TensorDesc& w, const ConvOptions& options);
void check_working_type(const TensorDesc& tensor, const char* name, const TensorDesc& w, const ConvOptions& options,
                        bool float32_too = false);

/// Validates a call. Addresses count only for their alignment.
Problem make_problem(Operator op, const ConvTensors& tensors, const ConvOptions& options);

/// Blocked weights are unblocked to this dense (Co, Ci/G, k...) tensor for packing, and `Problem::w` describes it.
TensorDesc unblocked_weights(const TensorDesc& w, const ConvOptions& options);

/// w itself or, if it is blocked, a dense stand-in with the operator's own order of axes. Validates the layouts.
TensorDesc plain_weights(Operator op, const TensorDesc& w, const ConvOptions& options);

/// Validates what a layer knows before it sees an input: it reads neither x, y nor the residual.
void check_layer(Operator op, const ConvTensors& tensors, const ConvOptions& options);

}  // namespace tilefold
