// Quantised calls through the public API: values worked out by hand, the prepared form, and each rule on arguments.
#include <algorithm>

#include "core/text.hpp"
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

// A layer with one output channel, whose x and w each hold one value.
struct LongSum {
  Operator op = Operator::conv;
  Dims x_shape{}, w_shape{};
  DType x_type = DType::uint8, w_type = DType::uint8;
  int x = 255, w = 255, x_zero_point = 0;
  std::optional<int> w_zero_point{};
  std::optional<int32_t> bias{};
  ConvOptions options{};

  // The largest output in size, by a layer or by one call.
  [[nodiscard]] int64_t run(Device device, bool prepared) const {
    const auto filled = [&](DType dtype, const Dims& shape, double value) {
      auto tensor =
          std::make_unique<GuardedTensor>(TensorDesc(dtype, shape, MemoryFormat::channels_first, device), Edge::start);
      tensor->fill([=] { return value; });
      return tensor;
    };
    const auto xs = filled(x_type, x_shape, x), ws = filled(w_type, w_shape, w),
               zeros = filled(w_type, {1}, w_zero_point.value_or(0)),
               biases = filled(DType::int32, {1}, bias.value_or(0));
    ConvOptions all = options;
    all.quantization.x_zero_point = x_zero_point;
    const auto ys = filled(DType::int32, output_desc(op, xs->view(), ws->view(), all).shape, 0);
    ConvTensors t{xs->view(), ws->view(), ys->view()};
    if (bias) t.bias = biases->view();
    if (w_zero_point) t.w_zero_point = zeros->view();
    prepared ? Layer(op, t, all).run(t.x, t.y) : (op == Operator::conv ? conv : conv_transpose)(t, all, {});
    EXPECT_TRUE(ys->fetch());
    return static_cast<int64_t>(std::ranges::max(ys->values(), {}, [](double value) { return std::abs(value); }));
  }
};

void check_long_sums(Device device) {
  const auto flat = [](int64_t terms, LongSum sum) {
    sum.x_shape = sum.w_shape = {1, terms, 1};
    return sum;
  };
  const auto gives = [&](const LongSum& sum, int64_t expected) {
    for (const bool prepared : {false, true}) EXPECT_EQ(sum.run(device, prepared), expected);
  };
  const auto refused = [&](const LongSum& sum) {
    for (const bool prepared : {false, true})
      EXPECT_TRUE(refuses([&] { (void)sum.run(device, prepared); }, "must fit in int32")) << sum.w_shape;
  };
  const auto is_limit = [&](int64_t terms, const LongSum& sum, int64_t product) {
    gives(flat(terms, sum), terms * product + sum.bias.value_or(0));
    refused(flat(terms + 1, sum));
  };
  const LongSum ends;
  const auto with = [&](auto change) {
    LongSum sum = ends;
    change(sum);
    return sum;
  };
  is_limit(33025, ends, 65025);
  is_limit(65793, with([](LongSum& s) { s.w_type = DType::int8, s.w = -128; }), -32640);
  is_limit(131071, with([](LongSum& s) { s.x_type = s.w_type = DType::int8, s.x = s.w = -128; }), 16384);
  is_limit(131071, with([](LongSum& s) { s.x = s.w = 0, s.x_zero_point = 128, s.w_zero_point = 128; }), 16384);
  is_limit(33025, with([](LongSum& s) { s.w = 0, s.w_zero_point = 255; }), -65025);
  if (device.kind == DeviceKind::cpu) {  // CUDA's kernels take any bias
    is_limit(2, with([](LongSum& s) { s.bias = INT32_MAX - 2 * 65025; }), 65025);
    is_limit(2, with([](LongSum& s) { s.x = 0, s.x_zero_point = 255, s.bias = INT32_MIN + 2 * 65025; }), -65025);
  }

  gives({.x_shape = {1, 2048, 3, 3}, .w_shape = {1, 2048, 3, 3}}, int64_t{18432} * 65025);
  refused({.x_shape = {1, 4096, 3, 3}, .w_shape = {1, 4096, 3, 3}});
  // Of a transposed layer's taps, only those of one phase count.
  LongSum up{Operator::conv_transpose, {1, 4096, 4, 4}, {4096, 1, 4, 4}};
  up.options.stride = {2};
  gives(up, int64_t{16384} * 65025);
  up.options.dilation = {2};
  refused(up);
}

TEST(Quantized, ALayerChecksItsBiasForEachTypeOfInput) {
  const int8_t one = 1;
  const int32_t bias = INT32_MAX - 128 * 128;
  int32_t sum = 0;
  const TensorDesc single(DType::int8, {1, 1, 1});
  const TensorView y(&sum, {DType::int32, single.shape});
  const Conv layer({&one, single}, ConstTensorView(&bias, {DType::int32, {1}}), {.algorithm = "reference"});
  layer.run({&one, single}, y);
  EXPECT_EQ(sum, bias + 1);
  EXPECT_TRUE(refuses([&] { layer.run({&one, {DType::uint8, single.shape}}, y); }, "must fit in int32"));
}

TEST(Quantized, SumsThatCouldPassInt32AreRefusedAndAllOthersAreExact) { check_long_sums(kCpu); }

TEST(Quantized, SumsThatCouldPassInt32AreRefusedOnCuda) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_long_sums(kGpu);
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
