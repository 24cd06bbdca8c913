// The numbers that compiled programs and other languages' bindings hold. Lines may be added here, but never changed.
#include <gtest/gtest.h>

#include "tilefold/tilefold.h"
#include "tilefold/tilefold.hpp"

namespace tilefold::testing {
namespace {

// Each pair is a C constant and its C++ twin, which have the values `first`, `first + 1` and so on.
template <class Enum>
void expect_values(std::initializer_list<std::pair<int, Enum>> pairs, int first = 0) {
  for (const auto& [constant, twin] : pairs) {
    EXPECT_EQ(constant, first);
    EXPECT_EQ(static_cast<int>(twin), first++);
  }
}

TEST(CAbi, ConstantsKeepTheirValuesInBothLanguages) {
  EXPECT_EQ(TILEFOLD_OK, 0);
  EXPECT_EQ(TILEFOLD_SYSTEM_ERROR, 6);
  expect_values<ErrorCode>({{TILEFOLD_INVALID_ARGUMENT, ErrorCode::invalid_argument},
                            {TILEFOLD_INVALID_TYPE, ErrorCode::invalid_type},
                            {TILEFOLD_UNSUPPORTED, ErrorCode::unsupported},
                            {TILEFOLD_OUT_OF_MEMORY, ErrorCode::out_of_memory},
                            {TILEFOLD_DEVICE_ERROR, ErrorCode::device}},
                           1);
  expect_values<DType>({{TILEFOLD_FLOAT32, DType::float32},
                        {TILEFOLD_FLOAT16, DType::float16},
                        {TILEFOLD_BFLOAT16, DType::bfloat16},
                        {TILEFOLD_FLOAT64, DType::float64},
                        {TILEFOLD_INT8, DType::int8},
                        {TILEFOLD_UINT8, DType::uint8},
                        {TILEFOLD_INT32, DType::int32}});
  expect_values<DeviceKind>({{TILEFOLD_CPU, DeviceKind::cpu}, {TILEFOLD_CUDA, DeviceKind::cuda}});
  expect_values<MemoryFormat>(
      {{TILEFOLD_CHANNELS_FIRST, MemoryFormat::channels_first}, {TILEFOLD_CHANNELS_LAST, MemoryFormat::channels_last}});
  expect_values<BlockedLayout>({{TILEFOLD_PLAIN, BlockedLayout::none},
                                {TILEFOLD_NC1HWC0, BlockedLayout::nc1hwc0},
                                {TILEFOLD_NDC1HWC0, BlockedLayout::ndc1hwc0},
                                {TILEFOLD_FRACTAL_Z, BlockedLayout::fractal_z},
                                {TILEFOLD_FRACTAL_Z_3D, BlockedLayout::fractal_z_3d},
                                {TILEFOLD_FRACTAL_NZ, BlockedLayout::fractal_nz}});
  expect_values<Operator>({{TILEFOLD_CONV, Operator::conv}, {TILEFOLD_CONV_TRANSPOSE, Operator::conv_transpose}});
  expect_values<AutoPad>({{TILEFOLD_AUTO_PAD_NONE, AutoPad::none},
                          {TILEFOLD_AUTO_PAD_SAME_UPPER, AutoPad::same_upper},
                          {TILEFOLD_AUTO_PAD_SAME_LOWER, AutoPad::same_lower}});
  expect_values<Precision>({{TILEFOLD_PRECISION_AUTOMATIC, Precision::automatic},
                            {TILEFOLD_PRECISION_FP32, Precision::fp32},
                            {TILEFOLD_PRECISION_TF32, Precision::tf32},
                            {TILEFOLD_PRECISION_MIXED, Precision::mixed},
                            {TILEFOLD_PRECISION_FP16, Precision::fp16},
                            {TILEFOLD_PRECISION_BF16, Precision::bf16},
                            {TILEFOLD_PRECISION_FP64, Precision::fp64},
                            {TILEFOLD_PRECISION_INT8, Precision::int8},
                            {TILEFOLD_PRECISION_FP8, Precision::fp8}});
  expect_values<Rounding>(
      {{TILEFOLD_ROUND_HALF_EVEN, Rounding::half_even}, {TILEFOLD_ROUND_HALF_AWAY, Rounding::half_away}});
  expect_values<ActivationKind>({{TILEFOLD_NO_ACTIVATION, ActivationKind::none},
                                 {TILEFOLD_RELU, ActivationKind::relu},
                                 {TILEFOLD_RELU6, ActivationKind::relu6},
                                 {TILEFOLD_CLAMP, ActivationKind::clamp},
                                 {TILEFOLD_LEAKY_RELU, ActivationKind::leaky_relu},
                                 {TILEFOLD_SIGMOID, ActivationKind::sigmoid},
                                 {TILEFOLD_TANH, ActivationKind::tanh},
                                 {TILEFOLD_SILU, ActivationKind::silu},
                                 {TILEFOLD_GELU, ActivationKind::gelu},
                                 {TILEFOLD_HARDSWISH, ActivationKind::hardswish}});
}

void expect_place(const char* field, size_t offset, size_t released) { EXPECT_EQ(offset, released) << field; }

#define AT(field, offset) expect_place(#field, offsetof(Struct, field), offset)

// A struct ends with no padding, where an older program would leave any bytes and a later field would read them.
#define LAST(field, offset) \
  AT(field, offset);        \
  EXPECT_EQ(offsetof(Struct, field) + sizeof(Struct::field), sizeof(Struct))

TEST(CAbi, FieldsKeepTheirPlaces) {
  {
    using Struct = tilefold_dims;
    AT(count, 0);
    LAST(values, 8);
  }
  {
    using Struct = tilefold_buffer;
    AT(data, 0);
    LAST(bytes, 8);
  }
  {
    using Struct = tilefold_activation;
    AT(kind, 0), AT(alpha, 4);
    LAST(beta, 8);
  }
  {
    using Struct = tilefold_tensor;
    AT(size, 0), AT(data, 8), AT(dtype, 16), AT(device_kind, 20), AT(device_index, 24), AT(format, 28), AT(shape, 32);
    LAST(strides, 104);
  }
  {
    using Struct = tilefold_context;
    AT(size, 0), AT(stream, 8), AT(run, 16), AT(executor, 24);
    LAST(concurrency, 32);
  }
  {
    using Struct = tilefold_conv_options;
    AT(size, 0), AT(stride, 8), AT(padding, 80), AT(padding_end, 152), AT(dilation, 224), AT(output_padding, 296),
        AT(output_shape, 368), AT(upsample, 440), AT(groups, 512), AT(auto_pad, 520), AT(precision, 524),
        AT(input_activation, 528), AT(activation, 540), AT(output_scale, 552), AT(algorithm, 560),
        AT(workspace_limit, 568), AT(packs_every_call, 576), AT(rounding, 580), AT(x_zero_point, 584),
        AT(y_zero_point, 588), AT(x_scale, 592), AT(y_scale, 600), AT(layout, 608), AT(weight_layout, 612);
    LAST(weight_shape, 616);
  }
  {
    using Struct = tilefold_conv_tensors;
    AT(size, 0), AT(x, 8), AT(w, 16), AT(y, 24), AT(bias, 32), AT(residual, 40), AT(w_scale, 48);
    LAST(w_zero_point, 56);
  }
  {
    using Struct = tilefold_plan_info;
    AT(size, 0), AT(packed_bytes, 8), AT(workspace_bytes, 16), AT(algorithm, 24);
    LAST(packed_format, 32);
  }
  {
    using Struct = tilefold_backward_tensors;
    AT(size, 0), AT(x, 8), AT(w, 16), AT(dy, 24), AT(dx, 32), AT(dw, 40), AT(dbias, 48), AT(dresidual, 56), AT(y, 64);
    LAST(preactivation, 72);
  }
  {
    using Struct = tilefold_carafe_options;
    AT(size, 0), AT(kernel_size, 8), AT(groups, 16), AT(scale_factor, 24), AT(logits, 32);
    LAST(algorithm, 40);
  }
}

}  // namespace
}  // namespace tilefold::testing
