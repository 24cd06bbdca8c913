// Bad calls: each gets an error that names the argument, and writes nothing.
#include <algorithm>
#include <cmath>

#include "support/errors.hpp"
#include "support/trial.hpp"
#include "tilefold/conv.hpp"

namespace tilefold::testing {
namespace {

bool all_poison(const GuardedTensor& tensor) {
  const std::vector<double> values = tensor.values();
  return std::all_of(values.begin(), values.end(), [](double value) { return std::isnan(value); });
}

const Case kCase{.x = {2, 4, 6, 6}, .w = {4, 4, 3, 3}, .options = {.padding = {1}}, .residual = Residual::separate};

void* moved(const void* data, int64_t bytes) { return const_cast<char*>(static_cast<const char*>(data)) + bytes; }

TEST(Arguments, BadOptionsWriteNothing) {
  const Trial trial(kCase);
  const auto check = [&](Operator op, const ConvOptions& options, const char* message) {
    const auto call = op == Operator::conv ? conv : conv_transpose;
    EXPECT_TRUE(refuses([&] { call(trial.tensors(), options, {}); }, message));
    EXPECT_TRUE(all_poison(trial.y())) << message;
  };
  for (const Operator op : {Operator::conv, Operator::conv_transpose}) {
    check(op, {.stride = {0}}, "stride is (0), but must be from 1");
    check(op, {.stride = {1, 1, 1}}, "stride is (1, 1, 1), but needs one value");
    check(op, {.padding = {-1}}, "padding is (-1)");
    check(op, {.padding_end = {int64_t{1} << 40}}, "padding at the end is (1099511627776)");
    check(op, {.padding = {1}, .auto_pad = AutoPad::same_upper}, "must be 0 with a \"same\"");
    check(op, {.auto_pad = static_cast<AutoPad>(7)}, "auto_pad is 7");
    check(op, {.dilation = {1 << 30}}, "a dilated kernel may span at most");
    check(op, {.groups = 0}, "groups is 0");
    check(op, {.groups = 3}, "groups is 3");
    check(op, {.input_activation = {ActivationKind::tanh}}, "input_activation is tanh");
    check(op, {.output_scale = NAN}, "output_scale is nan");
    check(op, {.activation = {ActivationKind::clamp, 2, 1}}, "activation clamps to [2, 1]");
    check(op, {.activation = {ActivationKind::leaky_relu, INFINITY}}, "activation has slope inf");
    check(op, {.precision = Precision::bf16}, "precision is bf16, but float32 tensors take");
    check(op, {.padding = {1}, .algorithm = "fastest"}, "algorithm is \"fastest\"");
    check(op, {}, "the output has shape (2, 4, 6, 6), but this layer gives");
  }
  check(Operator::conv, {.dilation = {3}}, "an output extent of 0");
  check(Operator::conv, {.stride = {2}, .output_padding = {1}}, "only conv_transpose takes it");
  check(Operator::conv_transpose, {.stride = {2}, .output_padding = {2}}, "must be less than the stride");
  check(Operator::conv_transpose, {.padding = {1}, .output_shape = {6}}, "must be 0 when output_shape is given");
  EXPECT_TRUE(refuses([&] { Plan(static_cast<Operator>(2), trial.tensors(), kCase.options); }, "op is 2"));
}

TEST(Arguments, BadTensorsWriteNothing) {
  const Trial trial(kCase);
  const auto check = [&](void (*spoil)(ConvTensors&), const char* message,
                         ErrorCode code = ErrorCode::invalid_argument) {
    ConvTensors tensors = trial.tensors();
    spoil(tensors);
    EXPECT_TRUE(refuses([&] { conv(tensors, kCase.options); }, message, code));
    EXPECT_TRUE(all_poison(trial.y())) << message;
  };
  check([](ConvTensors& t) { t.x.shape[1] = 3; }, "needs 4 input channels");
  check([](ConvTensors& t) { t.x.shape[2] = 0; }, "spatial extents must be at least 1");
  check([](ConvTensors& t) { t.x.strides = {1}; }, "needs one stride per axis");
  check([](ConvTensors& t) { t.x.strides[0] = INT64_MIN; }, "may span at most 2^44");
  check([](ConvTensors& t) { t.x.data = nullptr; }, "x has a null address");
  check([](ConvTensors& t) { t.x.data = moved(t.x.data, 2); }, "must be aligned to 4 bytes");
  check([](ConvTensors& t) { t.x.device = kGpu; }, "x is on cuda:0, but must be on w's device, cpu");
  check([](ConvTensors& t) { t.w.device.kind = static_cast<DeviceKind>(5); }, "w is on a device of kind 5");
  check([](ConvTensors& t) { t.x.device.index = -1; }, "x is on the CPU with device index -1");
  check([](ConvTensors& t) { t.x.dtype = DType::float16; }, "x is float16", ErrorCode::invalid_type);
  check([](ConvTensors& t) { t.bias->dtype = DType::float64; }, "bias is float64", ErrorCode::invalid_type);
  check([](ConvTensors& t) { t.w_scale = {t.w.data, {DType::float32, {3}}}; }, "w_scale has shape (3)");
  check(
      [](ConvTensors& t) {
        t.w_scale = {t.w.data, {DType::float16, {4}}};
      },
      "w_scale is float16", ErrorCode::invalid_type);
  check([](ConvTensors& t) { t.w_scale = {nullptr, *t.bias}; }, "w_scale has a null address");
  check([](ConvTensors& t) { t.w_scale = {t.y.data, *t.bias}; }, "must not overlap w_scale");
  check([](ConvTensors& t) { t.w_zero_point = t.bias; }, "must be int8 or uint8", ErrorCode::invalid_type);
  check([](ConvTensors& t) { t.w = {}; }, "w has shape ()");
  check([](ConvTensors& t) { t.bias->shape[0] = 3; }, "bias has shape (3)");
  check([](ConvTensors& t) { t.residual->shape[0] = 1; }, "residual has shape (1, 4, 6, 6)");
  check([](ConvTensors& t) { t.y.strides[0] = 0; }, "its elements must not overlap");
  check([](ConvTensors& t) { t.x = t.y; }, "must not overlap x");
  check([](ConvTensors& t) { t.w.data = t.y.data; }, "must not overlap w");
  check([](ConvTensors& t) { t.bias->data = moved(t.y.data, 64); }, "must not overlap bias");
  check([](ConvTensors& t) { t.residual->data = moved(t.y.data, 4); }, "either the same view or apart");
}

TEST(Arguments, ChannelSlicesOfOneBufferMayBeInputAndOutput) {
  // Two pixels of four channels: the first two are x, the others y.
  std::vector<float> buffer{1, 2, 0, 0, 3, 4, 0, 0};
  const std::vector<float> w{1, 10, 100, 1000};
  TensorDesc slice(DType::float32, {1, 2, 2});
  slice.strides = {8, 1, 4};
  conv({.x = {buffer.data(), slice}, .w = {w.data(), {DType::float32, {2, 2, 1}}}, .y = {&buffer[2], slice}});
  EXPECT_EQ(buffer, (std::vector<float>{1, 2, 21, 2100, 3, 4, 43, 4300}));
}

TEST(Arguments, APlanRefusesTensorsAndBuffersThatItWasNotMadeFor) {
  const Trial trial(kCase);
  const ConvTensors& good = trial.tensors();
  const Plan plan(kCase.op, describe(kCase), kCase.options);
  const Memory packed(kCpu, plan.info().packed_bytes), workspace(kCpu, plan.info().workspace_bytes);
  plan.pack(good, packed.buffer());
  const auto check = [&](void (*spoil)(ConvTensors&), const char* message) {
    ConvTensors tensors = good;
    spoil(tensors);
    const auto call = [&] {
      plan.pack(tensors, packed.buffer());
      plan.run(tensors, packed.buffer(), workspace.buffer());
    };
    EXPECT_TRUE(refuses(call, message));
  };
  check([](ConvTensors& t) { t.x.shape[0] = 1; }, "but the plan was made for float32 on cpu with shape (2, 4, 6, 6)");
  check([](ConvTensors& t) { t.w.strides[0] = 0; }, "w is float32");
  check([](ConvTensors& t) { t.x.data = moved(t.x.data, 4); }, "made for one aligned to 16 bytes");
  check([](ConvTensors& t) { t.bias.reset(); }, "bias is missing");
  check([](ConvTensors& t) { t.residual.reset(); }, "residual is missing");
  EXPECT_TRUE(refuses([&] { plan.pack(good, {packed.data(), packed.buffer().bytes - 1}); }, "but the plan needs"));
  EXPECT_TRUE(refuses([&] { plan.pack(good, {moved(good.w.data, 0), SIZE_MAX}); }, "must not overlap w"));
  EXPECT_TRUE(refuses([&] { plan.run(good, {}, workspace.buffer()); }, "packed has 0 bytes"));
  EXPECT_TRUE(refuses(
      [&] {
        plan.run(good, {good.y.data, SIZE_MAX}, workspace.buffer());
      },
      "must not overlap the output"));
  PretendThreads none(0);
  EXPECT_TRUE(refuses([&] { plan.run(good, packed.buffer(), workspace.buffer(), {&none}); }, "concurrency is 0"));
  PretendThreads endless(INT32_MAX);
  EXPECT_TRUE(refuses([&] { conv(good, kCase.options, {&endless}); }, "but must be from 1 to 65536"));
  EXPECT_TRUE(all_poison(trial.y()));
  plan.run(good, packed.buffer(), workspace.buffer());
  EXPECT_TRUE(trial.verify());
}

TEST(Arguments, AWorkspaceMustBeLargeEnoughAndApart) {
  const Trial trial(kCase);
  const ConvTensors& tensors = trial.tensors();
  int checked = 0;
  for (const AlgorithmInfo& info : explain(kCase.op, tensors, kCase.options)) {
    if (!info.declined.empty() || info.workspace_bytes == 0) continue;
    ConvOptions options = kCase.options;
    options.algorithm = info.name;
    const Plan plan(kCase.op, tensors, options);
    const Memory memory(kCpu, info.packed_bytes + info.workspace_bytes);
    const auto run = [&](Buffer workspace) { plan.run(tensors, {memory.data(), info.packed_bytes}, workspace); };
    EXPECT_TRUE(refuses([&] { run({moved(memory.data(), info.packed_bytes), 1}); }, "workspace has 1 bytes"));
    EXPECT_TRUE(refuses([&] { run(memory.buffer()); }, "must not overlap packed"));
    EXPECT_TRUE(refuses([&] { run({tensors.y.data, SIZE_MAX}); }, "must not overlap"));
    EXPECT_TRUE(all_poison(trial.y()));
    ++checked;
  }
  EXPECT_GT(checked, 0) << "no algorithm needs a workspace for this layer";
}

TEST(Arguments, AskingForAMissingGpuSaysSo) {
  const bool absent = !cuda::unavailable_reason().empty();
  const ConvTensors tensors = describe(kCase, {DeviceKind::cuda, absent ? 0 : 9999});
  const char* message = absent ? "CUDA is not available: " : "the device is cuda:9999";
  const float weight = 0;
  EXPECT_TRUE(refuses([&] { Plan(kCase.op, tensors, kCase.options); }, message, ErrorCode::device));
  EXPECT_TRUE(refuses([&] { explain(kCase.op, tensors, kCase.options); }, message, ErrorCode::device));
  EXPECT_TRUE(refuses([&] { Conv({&weight, tensors.w}); }, message, ErrorCode::device));
}

}  // namespace
}  // namespace tilefold::testing
