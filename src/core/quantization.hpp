// The rules of quantised layers: which types and scales go together, and the arithmetic that every back end repeats.
#pragma once

#include "core/problem.hpp"

namespace tilefold {

constexpr bool is_8_bit(DType dtype) { return dtype == DType::int8 || dtype == DType::uint8; }
constexpr bool is_integer(DType dtype) { return is_8_bit(dtype) || dtype == DType::int32; }

/// The range of an 8-bit type.
constexpr int32_t lowest_of(DType dtype) { return dtype == DType::int8 ? -128 : 0; }
constexpr int32_t highest_of(DType dtype) { return lowest_of(dtype) + 255; }

/// The stride of a tensor that has one value for each channel, or 0 if it has one for all.
int64_t channel_step(const std::optional<ConstTensorView>& tensor);

/// The output's type unless the caller picks another of its kind.
DType default_output_type(DType x, const Quantization& quantization);

/// Validates the quantisation of a layer, or that a float layer has only `w_scale`. Reads neither x, y nor the
/// residual.
void check_quantization(const ConvTensors& tensors, int64_t channels, const ConvOptions& options);

/// Validates the rest, for a layer with 8-bit weights whose geometry and epilogue `problem` has.
Quantized resolve_quantization(const Problem& problem, const ConvTensors& tensors, const ConvOptions& options);

/// Whether no x and w can take a sum out of int32, in a channel with this zero point and this bias.
bool sum_fits(const Quantized& quant, DType w, int32_t w_zero_point, int32_t bias);
/// Throws unless that is so.
void check_sum(const Quantized& quant, DType w, int32_t w_zero_point, int32_t bias);

/// Throws unless each scale of a quantised layer's `w_scale`, which is on the host, gives a positive and finite
/// multiplier. A float layer's may hold any value, as its weights may.
void check_weight_scales(const ConstTensorView& w_scale, float x_scale, float y_scale);

}  // namespace tilefold
