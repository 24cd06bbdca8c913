// Each operator, run from 8 threads at once, gives every thread the bits that it gives one. On a GPU each has a stream.
#include <latch>
#include <thread>

#include "core/views.hpp"
#include "cuda/runtime/device.hpp"
#include "measure/measuring.hpp"
#include "support/trial.hpp"
#include "tilefold/backward.hpp"
#include "tilefold/tilefold.hpp"

namespace tilefold::testing {
namespace {

using Invocation = std::function<void(const TensorView& output, const Context& context)>;

class Threads : public ::testing::TestWithParam<Device> {
 protected:
  void SetUp() override {
    if (GetParam() == kGpu) {
      TILEFOLD_SKIP_WITHOUT_GPU();
    }
  }

  [[nodiscard]] static TensorDesc dense(const Dims& shape, DType dtype = DType::float16) {
    return {dtype, shape, MemoryFormat::channels_last, GetParam()};
  }

  ConstTensorView input(const Dims& shape, DType dtype = DType::float16) {
    ConstTensorView view(nullptr, dense(shape, dtype));
    measuring::randomise(view, inputs_.emplace_back(), 1, inputs_.size(), 1);
    return view;
  }

  static measuring::Bytes result_of(const Invocation& call, const TensorDesc& desc) {
    const Memory memory(desc.device, byte_range(desc).end);
    std::optional<cuda::Stream> stream;
    if (desc.device == kGpu) stream.emplace(0);
    const Context context{.stream = stream ? stream->handle() : nullptr};
    for (int round = 0; round < 2; ++round) call({memory.data(), desc}, context);
    measuring::Bytes bytes(memory.buffer().bytes);
    copy_memory(desc.device, bytes.data(), memory.data(), bytes.size(), context);
    return bytes;
  }

  // The threads come first, so that they meet whatever is made at first use.
  static void expect_agreement(const TensorDesc& desc, const Invocation& call) {
    std::array<measuring::Bytes, 8> results;
    std::latch ready(results.size());
    std::vector<std::jthread> threads;
    for (measuring::Bytes& result : results) {
      threads.emplace_back([&] {
        ready.arrive_and_wait();
        EXPECT_NO_THROW(result = result_of(call, desc));
      });
    }
    threads.clear();
    const measuring::Bytes alone = result_of(call, desc);
    for (const measuring::Bytes& result : results) EXPECT_TRUE(result == alone);
  }

 private:
  std::vector<Memory> inputs_;
};

TEST_P(Threads, ShareALayer) {
  const ConstTensorView x = input({1, 16, 6, 6});
  const ConvTranspose layer(input({16, 8, 4, 4}), input({8}), {.stride = {2}});
  expect_agreement(layer.output_desc(x),
                   [&](const TensorView& y, const Context& context) { layer.run(x, y, {}, context); });
}

TEST_P(Threads, MakeSingleCallsIn8Bits) {
  const ConstTensorView x = input({1, 16, 8, 8}, DType::uint8), w = input({8, 16, 3, 3}, DType::int8);
  expect_agreement(dense({1, 8, 6, 6}, DType::int32), [&](const TensorView& y, const Context& context) {
    conv({x, w, y}, {}, context);
  });
}

TEST_P(Threads, ShareABackwardPlan) {
  const BackwardTensors t{input({2, 16, 8, 8}), input({8, 16, 3, 3}), input({2, 8, 6, 6})};
  for (const auto gradient : {&BackwardTensors::dx, &BackwardTensors::dw}) {
    const auto with = [&](const TensorView& output) {
      BackwardTensors tensors = t;
      tensors.*gradient = output;
      return tensors;
    };
    const TensorDesc desc = gradient == &BackwardTensors::dx ? t.x : t.w;
    const BackwardPlan plan(Operator::conv, with({nullptr, desc}), {});
    expect_agreement(desc, [&](const TensorView& output, const Context& context) {
      plan.run(with(output), Memory::scratch(desc.device, plan.workspace_bytes(), context).buffer(), context);
    });
  }
}

TEST_P(Threads, StreamThroughOneLayer) {
  const ConstTensorView x = input({1, 16, 20});
  const Conv layer(input({8, 16, 3}));
  expect_agreement(dense({1, 8, 20}), [&](const TensorView& y, const Context& context) {
    Streamer streamer(layer);
    streamer.push(x, {y.data, streamer.output_desc(x)}, {}, context);
    streamer.flush(x, y, {}, context);
  });
}

TEST_P(Threads, RunCarafe) {
  const ConstTensorView x = input({1, 16, 6, 6}), mask = input({1, 9, 12, 12});
  expect_agreement(dense({1, 16, 12, 12}), [&](const TensorView& y, const Context& context) {
    carafe(x, mask, y, {.kernel_size = 3}, context);
  });
}

TEST_P(Threads, MoveLayouts) {
  const ConstTensorView x = input({1, 20, 9, 9});
  expect_agreement(blocked_desc(x, BlockedLayout::nc1hwc0), [&](const TensorView& y, const Context& context) {
    to_layout(x, y, BlockedLayout::nc1hwc0, 1, context);
  });
}

INSTANTIATE_TEST_SUITE_P(On, Threads, ::testing::Values(kCpu, kGpu),
                         [](const auto& info) { return info.param == kGpu ? "Gpu" : "Cpu"; });

// Each job has a real thread, so that ThreadSanitizer sees what the jobs of one call share.
class ThreadForEachJob final : public Executor {
 public:
  [[nodiscard]] int concurrency() const override { return 4; }
  void run(int count, Job job, void* state) override {
    std::vector<std::jthread> threads;
    for (int i = 0; i < count; ++i) threads.emplace_back(job, state, i);
  }
};

TEST(ThreadsOfOneCall, ServeEveryAlgorithm) {
  ThreadForEachJob executor;
  const Context context{&executor};
  const Case up{.op = Operator::conv_transpose, .x = {2, 16, 8, 8}, .w = {16, 4, 4, 4}, .options = {.stride = {2}}};
  const Case depthwise{.x = {4, 16, 16, 16}, .w = {16, 1, 3, 3}, .options = {.groups = 16}};
  for (Case c : {up, depthwise, Case{.x = {4, 16, 16, 16}, .w = {16, 16, 1, 1}}}) {
    for (const DType dtype : {DType::float32, DType::int8}) {
      c.dtype = dtype;
      c.options.algorithm.clear();
      const Trial trial(c);
      for (const AlgorithmInfo& info : explain(c.op, trial.tensors(), c.options, context)) {
        if (!info.declined.empty() || (c.options.groups > 1 && !info.name.starts_with("depthwise"))) continue;
        c.options.algorithm = info.name;
        EXPECT_TRUE(trial.run(Plan(c.op, trial.tensors(), c.options, context), context)) << info.name;
        EXPECT_TRUE(trial.verify(100)) << info.name;
      }
    }
  }
}

}  // namespace
}  // namespace tilefold::testing
