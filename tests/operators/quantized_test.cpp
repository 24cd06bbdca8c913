// Quantised calls through the public API: values worked out by hand, the prepared form, and each rule on arguments.
#include <algorithm>

#include "support/errors.hpp"
#include "support/trial.hpp"
#include "tilefold/conv.hpp"

namespace tilefold::testing {
namespace {

// Two output channels of one tap, over a row of uint8.
struct Call {
  std::vector<uint8_t> x{5, 7, 9, 11, 13, 15, 255, 0};
  std::vector<int8_t> w{1, -2}, zero_points{0, 1};
  std::vector<float> scales{1, 0.5F};
  std::vector<int32_t> bias{0, 4}, y = std::vector<int32_t>(16);
  ConvTensors tensors{.x = {x.data(), {DType::uint8, {1, 1, 8}}},
                      .w = {w.data(), {DType::int8, {2, 1, 1}}},
                      .y = {y.data(), {DType::int8, {1, 2, 8}}},
                      .bias = ConstTensorView{bias.data(), {DType::int32, {2}}},
                      .w_scale = ConstTensorView{scales.data(), {DType::float32, {2}}},
                      .w_zero_point = ConstTensorView{zero_points.data(), {DType::int8, {2}}}};
  ConvOptions options{.quantization = {.x_zero_point = 10, .x_scale = 0.25F, .y_scale = 0.5F, .y_zero_point = 10}};

  [[nodiscard]] std::vector<int> output() const {
    const auto* levels = reinterpret_cast<const int8_t*>(y.data());
    return {levels, levels + 16};
  }
};

TEST(Quantized, RoundsAndClampsByHand) {
  Call call;
  conv(call.tensors, call.options);
  EXPECT_EQ(call.output(), (std::vector{8, 8, 10, 10, 12, 12, 127, 5, 15, 13, 12, 10, 9, 7, -128, 18}));
  call.options.quantization.rounding = Rounding::half_away;
  conv(call.tensors, call.options);
  EXPECT_EQ(call.output(), (std::vector{7, 8, 9, 11, 12, 13, 127, 5, 15, 13, 12, 10, 9, 7, -128, 19}));
  call.options.activation = {ActivationKind::relu6};
  conv(call.tensors, call.options);
  EXPECT_EQ(call.output(), (std::vector{10, 10, 10, 11, 12, 13, 22, 10, 15, 13, 12, 10, 10, 10, 10, 19}));
}

TEST(Quantized, ASumPastInt32Wraps) {
  constexpr int64_t kTerms = 40000;
  const std::vector<uint8_t> ones(kTerms, 255);
  const ConstTensorView view{ones.data(), {DType::uint8, {1, kTerms, 1}}};
  int32_t sum = 0;
  conv({view, view, {&sum, {DType::int32, {1, 1, 1}}}});
  EXPECT_EQ(sum, kTerms * 255 * 255 - (int64_t{1} << 32));
}

TEST(Quantized, EveryKindOfCaseRunsOnceAndPrepared) {
  for (uint64_t seed = 0; seed < 60; ++seed) {
    Case c = random_case(seed, {.dtypes = {DType::int8, DType::uint8}, .most_flops = 2e5});
    if (seed % 2 == 0) c.options.algorithm = "reference";
    ASSERT_TRUE(passes(c));
    const Trial trial(c);
    const ConvTensors& tensors = trial.tensors();
    Layer(c.op, tensors, c.options).run(tensors.x, tensors.y, tensors.residual);
    ASSERT_TRUE(trial.verify());
  }
}

TEST(Quantized, RefusesBadArgumentsAndWritesNothing) {
  const auto check = [](void (*spoil)(Call&), const char* words, ErrorCode code = ErrorCode::invalid_argument) {
    Call call;
    spoil(call);
    EXPECT_TRUE(refuses([&] { conv(call.tensors, call.options); }, words, code));
    EXPECT_TRUE(refuses(
        [&] {
          Layer(Operator::conv, call.tensors, call.options).run(call.tensors.x, call.tensors.y, call.tensors.residual);
        },
        words, code));
    EXPECT_EQ(std::ranges::count(call.y, 0), 16);
  };
  check([](Call& c) { c.options.quantization.x_scale = 0; }, "x_scale is 0");
  check([](Call& c) { c.options.quantization.y_scale = NAN; }, "y_scale is nan");
  check([](Call& c) { c.scales[1] = -1; }, "w_scale has -1 at index 1");
  check([](Call& c) { c.scales[0] = 1e30F, c.options.quantization.y_scale = 1e-30F; }, "inf in float32");
  check([](Call& c) { c.options.quantization.x_zero_point = -1; }, "x_zero_point is -1, but for uint8");
  check([](Call& c) { c.options.quantization.y_zero_point = 128; }, "y_zero_point is 128, but for int8");
  check([](Call& c) { c.tensors.w_scale.reset(); }, "w_scale is missing");
  check([](Call& c) { c.tensors.w_zero_point->shape = {3}; }, "w_zero_point has shape (3)");
  check([](Call& c) { c.options.activation = {ActivationKind::tanh}; }, "activation is tanh");
  check([](Call& c) { c.options.input_activation = {ActivationKind::relu}; }, "input_activation is relu");
  check([](Call& c) { c.options.output_scale = 2; }, "output_scale is 2");
  check([](Call& c) { c.tensors.residual = c.tensors.y; }, "residual is given");
  check([](Call& c) { c.options.algorithm = "direct"; }, "needs floating-point tensors", ErrorCode::unsupported);
  check([](Call& c) { c.tensors.bias->dtype = DType::float32; }, "bias is float32", ErrorCode::invalid_type);
  check([](Call& c) { c.tensors.y.dtype = DType::int32; }, "the output is int32", ErrorCode::invalid_type);
  check([](Call& c) { c.tensors.x.dtype = DType::float16; }, "x is float16", ErrorCode::invalid_type);
  check([](Call& c) { c.tensors.w.dtype = DType::float16; }, "w is float16", ErrorCode::invalid_type);
}

}  // namespace
}  // namespace tilefold::testing
