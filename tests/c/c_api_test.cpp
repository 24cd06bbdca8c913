// The C API gives the C++ API's results, reports through status codes, and takes structs of other versions.
#include <cstring>
#include <deque>
#include <thread>

#include "core/views.hpp"
#include "cuda/runtime/device.hpp"
#include "support/errors.hpp"
#include "support/trial.hpp"
#include "tilefold/backward.hpp"
#include "tilefold/tilefold.h"
#include "tilefold/tilefold.hpp"

#define EXPECT_OK(call) EXPECT_EQ(call, TILEFOLD_OK) << tilefold_last_error()

namespace tilefold::testing {
namespace {

template <class Struct>
Struct blank() {
  Struct value{};
  value.size = sizeof value;
  return value;
}

tilefold_dims c_dims(const Dims& dims) {
  tilefold_dims result{dims.size(), {}};
  std::copy(dims.begin(), dims.end(), result.values);
  return result;
}

Dims dims_of(const tilefold_dims& dims) { return Dims(std::span(dims.values, dims.count)); }

// Points into `o`.
tilefold_conv_options c_options(const ConvOptions& o) {
  const auto activation = [](const Activation& a) {
    return tilefold_activation{static_cast<int>(a.kind), a.alpha, a.beta};
  };
  const Quantization& q = o.quantization;
  return {sizeof(tilefold_conv_options),
          c_dims(o.stride),
          c_dims(o.padding),
          c_dims(o.padding_end),
          c_dims(o.dilation),
          c_dims(o.output_padding),
          c_dims(o.output_shape),
          c_dims(o.upsample),
          o.groups,
          static_cast<int>(o.auto_pad),
          static_cast<int>(o.precision),
          activation(o.input_activation),
          activation(o.activation),
          &o.output_scale,
          o.algorithm.c_str(),
          &o.workspace_limit,
          o.packs_every_call,
          static_cast<int>(q.rounding),
          q.x_zero_point,
          q.y_zero_point,
          q.x_scale ? &*q.x_scale : nullptr,
          q.y_scale ? &*q.y_scale : nullptr,
          static_cast<int>(o.layout),
          static_cast<int>(o.weight_layout),
          c_dims(o.weight_shape)};
}

::testing::AssertionResult fails(tilefold_status status, const std::string& part,
                                 tilefold_status expected = TILEFOLD_INVALID_ARGUMENT) {
  if (status != expected) return ::testing::AssertionFailure() << "status " << status << ": " << tilefold_last_error();
  return contains(tilefold_last_error(), part);
}

class CApi : public ::testing::Test {
 protected:
  tilefold_tensor* c(const ConstTensorView& t) {
    return &kept_.emplace_back(tilefold_tensor{sizeof(tilefold_tensor), const_cast<void*>(t.data),
                                               static_cast<int>(t.dtype), static_cast<int>(t.device.kind),
                                               t.device.index, 0, c_dims(t.shape), c_dims(t.strides)});
  }
  tilefold_conv_tensors c(const ConvTensors& t) {
    const auto maybe = [&](const std::optional<ConstTensorView>& tensor) { return tensor ? c(*tensor) : nullptr; };
    return {sizeof(tilefold_conv_tensors), c(t.x), c(t.w), c(t.y), maybe(t.bias), maybe(t.residual), maybe(t.w_scale),
            maybe(t.w_zero_point)};
  }

  // Dense float32 on the CPU.
  TensorView make(const Dims& shape) {
    const TensorDesc desc(DType::float32, shape);
    std::vector<float>& values = floats_.emplace_back(desc.elements());
    for (float& value : values) value = std::uniform_real_distribution<float>(-1, 1)(random_);
    return {values.data(), desc};
  }
  static bool equal(const TensorView& a, const TensorView& b) {
    return std::memcmp(a.data, b.data, byte_range(a).end) == 0;
  }

  void run_three_ways(const Case& given, Device device) {
    const Trial trial(given, device);
    const tilefold_conv_tensors t = c(trial.tensors());
    const tilefold_conv_options options = c_options(given.options);
    const auto op = static_cast<int>(given.op);
    EXPECT_OK(tilefold_conv(op, &t, &options, nullptr));
    EXPECT_TRUE(trial.verify());

    tilefold_layer* layer = nullptr;
    auto y = blank<tilefold_tensor>();
    size_t bytes = 0;
    trial.reset();
    EXPECT_OK(tilefold_layer_create(op, &t, &options, nullptr, &layer));
    EXPECT_OK(tilefold_layer_output_desc(layer, t.x, &y));
    EXPECT_EQ(dims_of(y.shape), trial.tensors().y.shape);
    EXPECT_OK(tilefold_layer_workspace_bytes(layer, &t, nullptr, &bytes));
    const Memory given_workspace(device, bytes);
    EXPECT_OK(tilefold_layer_run(layer, &t, {given_workspace.data(), bytes}, nullptr));
    EXPECT_TRUE(trial.verify());
    tilefold_layer_destroy(layer);

    tilefold_plan* plan = nullptr;
    auto info = blank<tilefold_plan_info>();
    trial.reset();
    EXPECT_OK(tilefold_plan_create(op, &t, &options, nullptr, &plan));
    EXPECT_OK(tilefold_plan_get_info(plan, &info));
    EXPECT_STREQ(info.algorithm, Plan(given.op, trial.tensors(), given.options).info().name.c_str());
    const Memory packed(device, info.packed_bytes), workspace(device, info.workspace_bytes);
    EXPECT_OK(tilefold_plan_compile(plan));
    EXPECT_OK(tilefold_plan_pack(plan, &t, {packed.data(), info.packed_bytes}, nullptr));
    EXPECT_OK(tilefold_plan_run(plan, &t, {packed.data(), info.packed_bytes}, {workspace.data(), info.workspace_bytes},
                                nullptr));
    EXPECT_TRUE(trial.verify());
    tilefold_plan_destroy(plan);
  }

 private:
  std::deque<tilefold_tensor> kept_;
  std::deque<std::vector<float>> floats_;
  std::mt19937 random_{1};
};

TEST_F(CApi, EveryOptionReachesASingleCallALayerAndAPlan) {
  const CaseSpace space{.dtypes = {DType::float32, DType::bfloat16, DType::int8, DType::uint8},
                        .most_flops = 1e5,
                        .blocks = {0, 0, 8},
                        .weight_blocks = {0, 0, 16}};
  for (uint64_t seed = 0; seed < 40; ++seed) run_three_ways(random_case(seed, space), kCpu);
}

TEST_F(CApi, RunsOnTheGpuOnTheCallersStream) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const Case given{.x = {1, 32, 9, 9}, .w = {32, 32, 3, 3}, .dtype = DType::float16};
  run_three_ways(given, kGpu);
  const Trial trial(given, kGpu);
  const tilefold_conv_tensors t = c(trial.tensors());
  // Work on any other stream would be left out of the graph, or break its capture.
  const auto enqueue = [&](cuda::Handle stream) {
    auto context = blank<tilefold_context>();
    context.stream = stream;
    EXPECT_OK(tilefold_conv(TILEFOLD_CONV, &t, nullptr, &context));
  };
  cuda::time_graph(0, enqueue, 1);
  EXPECT_TRUE(trial.verify());
}

TEST_F(CApi, UpsamplesOnTheCallersThreads) {
  const ConvOptions upsampling{.padding = {1}, .upsample = {2}};
  const TensorView x = make({1, 16, 20, 20}), w = make({16, 16, 3, 3}), y = make({1, 16, 40, 40}),
                   expected = make(y.shape);
  conv({x, w, expected}, upsampling);
  int jobs = 0;
  const auto run = [](void* counter, int count, tilefold_job job, void* state) {
    for (int i = 0; i < count; ++i, ++*static_cast<int*>(counter)) job(state, i);
  };
  tilefold_context context{sizeof context, nullptr, run, &jobs, 3};
  const tilefold_conv_tensors t = c(ConvTensors{x, w, y});
  const tilefold_conv_options options = c_options(upsampling);
  EXPECT_OK(tilefold_conv(TILEFOLD_CONV, &t, &options, &context));
  EXPECT_TRUE(equal(y, expected));
  EXPECT_GE(jobs, 3);
  context.concurrency = 0;
  EXPECT_TRUE(fails(tilefold_conv(TILEFOLD_CONV, &t, &options, &context), "context.concurrency is 0"));
}

TEST_F(CApi, TakesFloat32WeightsWhereThePrecisionNamesTheTensorsType) {
  std::array<float, 2> taps{1, 0.5F};
  std::array<uint16_t, 3> signal{0x3c00, 0x4000, 0x4400};  // 1, 2 and 4
  std::array<uint16_t, 2> result{};
  const auto row = [](void* data, DType dtype, int64_t length) { return TensorView(data, {dtype, {1, 1, length}}); };
  const tilefold_conv_tensors t =
      c(ConvTensors{row(signal.data(), DType::float16, 3), row(taps.data(), DType::float32, 2),
                    row(result.data(), DType::float16, 2)});
  auto options = blank<tilefold_conv_options>();
  EXPECT_TRUE(fails(tilefold_conv(TILEFOLD_CONV, &t, &options, nullptr), "x is float16", TILEFOLD_INVALID_TYPE));
  options.precision = TILEFOLD_PRECISION_FP16;
  EXPECT_OK(tilefold_conv(TILEFOLD_CONV, &t, &options, nullptr));
  EXPECT_EQ(result, (std::array<uint16_t, 2>{0x4000, 0x4400}));
}

TEST_F(CApi, StreamsASignal) {
  std::array<float, 2> taps{1, 10};
  std::array<float, 4> signal{1, 2, 3, 4};
  const TensorDesc chunk(DType::float32, {1, 1, 2});
  const tilefold_conv_tensors weights = c(ConvTensors{.w = {taps.data(), chunk}});
  tilefold_layer* layer = nullptr;
  tilefold_streamer* streamer = nullptr;
  EXPECT_OK(tilefold_layer_create(TILEFOLD_CONV_TRANSPOSE, &weights, nullptr, nullptr, &layer));
  EXPECT_OK(tilefold_streamer_create(layer, &streamer));
  tilefold_layer_destroy(layer);
  const auto step = [&](int first, bool last) {
    auto y = blank<tilefold_tensor>();
    auto t = blank<tilefold_conv_tensors>();
    t.x = c({&signal[first], chunk}), t.y = &y;
    EXPECT_OK(tilefold_streamer_output_desc(streamer, t.x, nullptr, last, &y));
    std::vector<float> output(y.shape.values[2]);
    y.data = output.data();
    EXPECT_OK((last ? tilefold_streamer_flush : tilefold_streamer_push)(streamer, &t, nullptr));
    return output;
  };
  EXPECT_EQ(step(2, false), (std::vector<float>{3, 34}));
  EXPECT_OK(tilefold_streamer_reset(streamer));
  EXPECT_EQ(step(0, false), (std::vector<float>{1, 12}));
  EXPECT_EQ(step(2, true), (std::vector<float>{23, 34, 40}));
  tilefold_streamer_destroy(streamer);
}

TEST_F(CApi, GivesTheSameGradients) {
  const ConvOptions silu{.stride = {2}, .activation = {ActivationKind::silu}};
  const TensorView x = make({2, 4, 5}), w = make({4, 3, 3}), dy = make({2, 3, 11}), z = make(dy.shape);
  const BackwardTensors expected{x, w, dy, make(x.shape), make(w.shape), make({3}), make(dy.shape), {}, z};
  conv_transpose_backward(expected, silu);
  const tilefold_conv_options options = c_options(silu);
  for (const bool planned : {false, true}) {
    const TensorView dx = make(x.shape), dw = make(w.shape), dbias = make({3}), dz = make(dy.shape);
    const tilefold_backward_tensors t{sizeof t, c(x), c(w), c(dy), c(dx), c(dw), c(dbias), c(dz), nullptr, c(z)};
    if (planned) {
      tilefold_backward_plan* plan = nullptr;
      size_t bytes = 0;
      EXPECT_OK(tilefold_backward_plan_create(TILEFOLD_CONV_TRANSPOSE, &t, &options, nullptr, &plan));
      EXPECT_OK(tilefold_backward_plan_workspace_bytes(plan, &bytes));
      EXPECT_OK(tilefold_backward_plan_compile(plan));
      EXPECT_TRUE(fails(tilefold_backward_plan_run(plan, &t, {}, nullptr), "workspace has 0 bytes"));
      EXPECT_OK(tilefold_backward_plan_run(plan, &t, {Memory(kCpu, bytes).data(), bytes}, nullptr));
      tilefold_backward_plan_destroy(plan);
    } else {
      EXPECT_OK(tilefold_conv_backward(TILEFOLD_CONV_TRANSPOSE, &t, &options, nullptr));
    }
    EXPECT_TRUE(equal(dx, *expected.dx) && equal(dw, *expected.dw) && equal(dbias, *expected.dbias) &&
                equal(dz, *expected.dresidual));
  }
}

TEST_F(CApi, GivesTheSameCarafe) {
  const tilefold_carafe_options options{sizeof options, 3, 2, 0, 1, nullptr};
  const CarafeOptions same{.kernel_size = 3, .groups = 2, .logits = true};
  const TensorView x = make({1, 6, 4, 5}), mask = make({1, 72, 4, 5});
  auto desc = blank<tilefold_tensor>();
  EXPECT_OK(tilefold_carafe_output_desc(c(x), c(mask), &options, &desc));
  const std::array y{make(dims_of(desc.shape)), make({1, 6, 8, 10})}, dx{make(x.shape), make(x.shape)},
      dmask{make(mask.shape), make(mask.shape)};
  EXPECT_OK(tilefold_carafe(c(x), c(mask), c(y[0]), &options, nullptr));
  EXPECT_OK(tilefold_carafe_backward(c(x), c(mask), c(y[0]), c(dx[0]), c(dmask[0]), &options, nullptr));
  carafe(x, mask, y[1], same);
  carafe_backward(x, mask, y[1], dx[1], dmask[1], same);
  EXPECT_TRUE(equal(y[0], y[1]) && equal(dx[0], dx[1]) && equal(dmask[0], dmask[1]));
}

TEST_F(CApi, MovesBetweenLayouts) {
  std::array<float, 6> plain{1, 2, 3, 4, 5, 6}, back{};
  std::array<float, 8> lanes{};
  tilefold_tensor x{sizeof x, plain.data(),           TILEFOLD_FLOAT32,  TILEFOLD_CPU,
                    0,        TILEFOLD_CHANNELS_LAST, {4, {1, 3, 1, 2}}, {}};
  auto blocked = blank<tilefold_tensor>();
  blocked.data = lanes.data();
  EXPECT_OK(tilefold_blocked_desc(&x, TILEFOLD_NC1HWC0, 2, 1, &blocked));
  EXPECT_OK(tilefold_to_layout(&x, &blocked, TILEFOLD_NC1HWC0, 1, nullptr));
  EXPECT_EQ(lanes, (std::array<float, 8>{1, 2, 4, 5, 3, 0, 6, 0}));
  x.data = back.data();
  EXPECT_OK(tilefold_from_layout(&blocked, &x, TILEFOLD_NC1HWC0, 1, nullptr));
  EXPECT_EQ(back, plain);
  EXPECT_TRUE(fails(tilefold_to_layout(&x, &blocked, 9, 1, nullptr), "layout is 9"));
}

TEST_F(CApi, FailuresGiveAStatusAndAMessageOfTheirOwnThread) {
  const ConvTensors good{make({1, 2, 4}), make({2, 2, 1}), make({1, 2, 4})};
  const auto call = [&](void (*spoil)(tilefold_tensor&)) {
    tilefold_conv_tensors t = c(good);
    spoil(*const_cast<tilefold_tensor*>(t.x));
    return tilefold_conv(TILEFOLD_CONV, &t, nullptr, nullptr);
  };
  EXPECT_TRUE(fails(call([](tilefold_tensor& x) { x.size = 0; }), "x.size is 0"));
  EXPECT_TRUE(fails(call([](tilefold_tensor& x) { x.shape.count = 9; }), "x.shape.count is 9"));
  EXPECT_TRUE(fails(call([](tilefold_tensor& x) { x.strides.count = 0; }), "but its count is 0"));
  EXPECT_TRUE(fails(call([](tilefold_tensor& x) { x.shape.values[2] = -4; }), "x has shape (1, 2, -4)"));
  EXPECT_TRUE(fails(call([](tilefold_tensor& x) { x.format = 2; }), "x.format is 2"));
  EXPECT_TRUE(fails(call([](tilefold_tensor& x) { x.dtype = 77; }), "dtype is 77", TILEFOLD_INVALID_TYPE));
  tilefold_conv_tensors t = c(good);
  EXPECT_TRUE(fails(tilefold_conv(2, &t, nullptr, nullptr), "op is 2"));
  EXPECT_TRUE(fails(tilefold_plan_create(TILEFOLD_CONV, &t, nullptr, nullptr, nullptr), "handle is null"));
  EXPECT_TRUE(fails(tilefold_plan_compile(nullptr), "plan is null"));
  EXPECT_TRUE(fails(tilefold_set_num_threads(0), "thread count is 0"));
  EXPECT_TRUE(fails(tilefold_set_tuning_file(nullptr), "path is null"));
  auto* plan = reinterpret_cast<tilefold_plan*>(&t);
  t.w = nullptr;
  EXPECT_TRUE(fails(tilefold_plan_create(TILEFOLD_CONV, &t, nullptr, nullptr, &plan), "w is null"));
  EXPECT_EQ(plan, nullptr);
  tilefold_plan_destroy(plan);
  std::jthread([] { EXPECT_STREQ(tilefold_last_error(), ""); }).join();
}

TEST_F(CApi, TakesALaterReleasesStructsAndRefusesShortOnes) {
  const tilefold_tensor *x = c(make({1, 2, 8})), *w = c(make({2, 2, 2}));
  auto y = blank<tilefold_tensor>();
  struct {
    tilefold_conv_options known;
    int64_t later;
  } options{};
  options.known.stride = {1, {2}};
  options.known.padding = {1, {100}};
  options.known.size = sizeof y;
  EXPECT_TRUE(fails(tilefold_output_desc(TILEFOLD_CONV, x, w, &options.known, &y), "options.size is 176"));
  options.known.size = sizeof options;
  EXPECT_OK(tilefold_output_desc(TILEFOLD_CONV, x, w, &options.known, &y));
  EXPECT_EQ(y.shape.values[2], 104);
  options.later = 1;
  EXPECT_TRUE(
      fails(tilefold_output_desc(TILEFOLD_CONV, x, w, &options.known, &y), "sets a field past", TILEFOLD_UNSUPPORTED));

  struct {
    tilefold_tensor known;
    int64_t later;
  } output{y, -7};
  output.known.size = sizeof output;
  EXPECT_OK(tilefold_output_desc(TILEFOLD_CONV, x, w, nullptr, &output.known));
  EXPECT_EQ(output.known.shape.values[2], 7);
  EXPECT_EQ(output.later, 0);
}

}  // namespace
}  // namespace tilefold::testing
