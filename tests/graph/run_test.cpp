// Graphs on either device, against the reference.
#include <random>

#include "cpu/harness.hpp"
#include "cuda/pointwise/pass_kernel.hpp"
#include "cuda/pointwise/tail.hpp"
#include "cuda/support.hpp"
#include "graph/compose.hpp"
#include "graph/merging/tail.hpp"
#include "support/graph_cases.hpp"

namespace tilefold::testing {
namespace {

using graph::Function;
using graph::Id;

constexpr std::array kGraphTypes{DType::float32, DType::float16, DType::float32, DType::bfloat16};

Id channels_last_input(graph::Graph& g, DType dtype, const Dims& shape) {
  return g.input(dtype, shape, graph::dense_strides(shape, 1));
}

// Rows, lanes and groups that take several tiles, tasks and blocks.
std::vector<GraphCase> large_norms() {
  std::vector<GraphCase> cases;
  const std::vector<std::tuple<Dims, unsigned, int64_t>> norms{
      {{2, 12, 150, 131}, 12, 3}, {{3, 2100, 9}, 4, 1}, {{2, 2048, 5}, 2, 1}, {{2, 2049, 5}, 2, 1},
      {{1, 5, 300, 301}, 14, 1},  {{70, 96, 33}, 2, 1}, {{2, 1, 70001}, 4, 1}};
  for (const auto& [shape, axes, group] : norms) {
    GraphCase& c = cases.emplace_back();
    const Id x = channels_last_input(c.graph, DType::float32, shape);
    const Id y = graph::standardize(c.graph, x, axes, group, 1e-5F, {}, DType::float32);
    c.outputs = {{y, DType::float32, graph::dense_strides(shape)}};
  }
  return cases;
}

// Arguments from far below 1 to past every range reduction.
GraphCase scaled_function(Function function, float scale) {
  GraphCase c;
  const Id x = c.graph.apply(Function::multiply,
                             {channels_last_input(c.graph, DType::float32, {4, 250}), c.graph.constant(scale)});
  const Id y = c.graph.apply(function, {function == Function::log1p ? c.graph.apply(Function::absolute, {x}) : x});
  c.outputs = {
      {c.graph.apply(
           Function::divide,
           {y, c.graph.constant(function == Function::cos || function == Function::exp ? 1 : std::min(scale, 1.F))}),
       DType::float32}};
  return c;
}

// A codec's decoder: a transposed convolution that is cropped, and residual units with Snake, ELU or PReLU.
GraphCase codec(uint64_t seed, DType dtype) {
  GraphCase c;
  graph::Graph& g = c.graph;
  std::mt19937_64 random(seed);
  const auto any = [&](std::initializer_list<int64_t> values) { return values.begin()[random() % values.size()]; };
  const auto with = [&](Function function, Id a, Id b) { return g.apply(function, {a, b}, dtype); };
  const int64_t channels = any({8, 24, 32, 96, 160}), groups = channels % 16 == 0 ? any({1, 1, 2}) : 1,
                kind = dtype == DType::float32 ? 1 : any({0, 1, 2});
  const auto activate = [&](Id x) {
    const DType type = any({0, 1}) == 0 ? dtype : DType::float32;
    const Id factor = graph::per_channel(g, g.input(type, {any({channels, channels, 1})}, {1}), 3);
    const Id scaled = with(Function::multiply, x, factor);
    if (kind == 0) return with(Function::add, x, g.apply(Function::sin, {scaled}));
    return g.apply(Function::if_positive, {x, x, kind == 1 ? scaled : g.apply(Function::expm1, {x})}, dtype);
  };
  const auto convolve = [&](Operator op, Id x, int64_t kernel, const ConvOptions& options) {
    const Id y = g.convolve(op, x, channels_last_input(g, dtype, {channels, channels / groups, kernel}),
                            g.input(dtype, {channels}, {1}), options, dtype);
    return with(Function::divide, y, g.constant(std::sqrt(static_cast<float>(channels * kernel))));
  };
  Id x = channels_last_input(g, dtype, {any({1, 3}), channels, any({5, 70, 333})});
  const int64_t stride = any({2, 3});
  ConvOptions upsampling{.stride = {stride}};
  upsampling.workspace_limit = 0;  // or it might run as col2im, which takes no tail
  x = g.convolve(Operator::conv_transpose, with(Function::divide, x, g.constant(static_cast<float>(channels))),
                 channels_last_input(g, dtype, {channels, channels, 2 * stride}), {}, upsampling, dtype);
  const Dims whole = g[x].shape, strides = graph::dense_strides(whole);
  x = g.view(x, strides, {whole[0], channels, whole[2] - stride}, strides, any({0, 1}));
  for (int unit = 0; unit < 2; ++unit) {
    const Id inner = convolve(Operator::conv, activate(x), 3, {.padding = {1}, .groups = groups});
    x = with(Function::add, x, convolve(Operator::conv, activate(inner), 1, {.groups = groups}));
  }
  c.outputs = {{activate(x), dtype}};
  return c;
}

void expect_right_functions(Device device) {
  for (const Function function :
       {Function::sin, Function::cos, Function::log1p, Function::exp, Function::expm1, Function::erf}) {
    for (const float scale : {0x1p-30F, 0x1p-4F, 4.F, 64.F, 4096.F, 0x1p16F, 0x1p30F}) {
      if (scale > 64 && (function == Function::exp || function == Function::expm1)) continue;
      EXPECT_TRUE(runs_right(scaled_function(function, scale), device, 4e-7))
          << graph::kFunctionNames[static_cast<size_t>(function)] << " at " << scale;
    }
  }
}

TEST(CpuGraphs, RandomOnesMatchTheReference) {
  for (uint64_t seed = 0; seed < seed_count(600); ++seed) {
    const DType dtype = kGraphTypes[seed % 4];
    EXPECT_TRUE(runs_right(random_graph(seed, dtype), kCpu, bound_of(dtype))) << "seed " << seed;
  }
}

// The mean itself is rounded to float32, which at 1000 is 5e-5 of the deviation. A sum of squares would be 20% off.
TEST(CpuGraphs, LongSumsKeepTheVarianceAtALargeMean) {
  for (const GraphCase& c : large_norms()) EXPECT_TRUE(runs_right(c, kCpu, 4e-4, 1000)) << c.graph[0].shape;
}

TEST(CpuGraphs, FunctionsAreRightAtAnyScale) { expect_right_functions(kCpu); }

TEST(CpuGraphs, CodecsMatchTheReference) {
  for (uint64_t seed = 0; seed < seed_count(12); ++seed) {
    const DType dtype = kGraphTypes[seed % 4];
    EXPECT_TRUE(runs_right(codec(seed, dtype), kCpu, bound_of(dtype))) << "seed " << seed;
  }
}

TEST(CudaGraphs, TailsMatchTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(seed_count(16), [](uint64_t seed) {
    const DType dtype = kGraphTypes[seed % 4];
    const GraphCase c = codec(seed, dtype);
    const Runner runner(graph::make_schedule(c.graph, c.outputs), kGpu, {});
    EXPECT_TRUE(
        std::ranges::any_of(runner.schedule().steps,
                            [](const graph::Step& step) { return graph::describe(step).ends_with("two outputs"); }))
        << "seed " << seed;
    EXPECT_TRUE(runs_right(c, runner, bound_of(dtype))) << "seed " << seed;
  });
}

// A 16-bit result takes the hardware's sine and exponential.
TEST(CudaGraphs, QuickFunctionsAreRightAtAnyScale) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  for (const Function function : {Function::sin, Function::cos, Function::expm1}) {
    for (const float scale : {0x1p-30F, 0x1p-6F, 0x1p-4F, 4.F, 4096.F, 0x1p16F, 0x1p30F}) {
      GraphCase c = scaled_function(function, scale);
      c.outputs[0].dtype = DType::float16;
      if (scale <= 4 || function != Function::expm1) {
        EXPECT_TRUE(runs_right(c, kGpu, 0x1p-11))
            << graph::kFunctionNames[static_cast<size_t>(function)] << " at " << scale;
      }
    }
  }
}

TEST(CudaGraphs, RandomOnesMatchTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(seed_count(200), [](uint64_t seed) {
    const DType dtype = kGraphTypes[seed % 4];
    EXPECT_TRUE(runs_right(random_graph(seed, dtype, seed % 5 == 0), kGpu, bound_of(dtype))) << "seed " << seed;
  });
}

TEST(CudaGraphs, LongSumsKeepTheVarianceAtALargeMean) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const std::vector<GraphCase> cases = large_norms();
  side_by_side(cases.size(),
               [&](uint64_t i) { EXPECT_TRUE(runs_right(cases[i], kGpu, 4e-4, 1000)) << cases[i].graph[0].shape; });
}

TEST(CudaGraphs, FunctionsAreRightAtAnyScale) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  expect_right_functions(kGpu);
}

TEST(CudaCompilePasses, OfRandomGraphsOnEachGeneration) {
  if (const std::string reason = cuda::nvrtc_unavailable_reason(); !reason.empty()) GTEST_SKIP() << reason;
  const std::array targets{kT4, kA100, kH100, kRtx5090};
  side_by_side(seed_count(8), [&](uint64_t seed) {
    const GraphCase c = random_graph(seed, kGraphTypes[seed % 4], false);
    for (const graph::Step& step : graph::make_schedule(c.graph, c.outputs).steps)
      expect_compiles(cuda::make_pass_kernel(std::get<graph::Pass>(step), 0, targets[seed / 2 % 4])->program());
  });
}

TEST(CudaCompilePasses, AsTailsOnEachGeneration) {
  if (const std::string reason = cuda::nvrtc_unavailable_reason(); !reason.empty()) GTEST_SKIP() << reason;
  const std::array targets{kT4, kH100, kA100, kH100};
  side_by_side(targets.size(), [&](uint64_t seed) {
    const GraphCase c = codec(seed, kGraphTypes[seed]);
    const graph::ConvStep step = graph::find_tails(graph::make_schedule(c.graph, c.outputs)).at(0).merged;
    const ConvTensors tensors{stand_in(step.x, kGpu), stand_in(step.w, kGpu), stand_in(step.y, kGpu)};
    const Problem problem = make_problem(step.op, tensors, step.options);
    const auto plain = kernel_of(problem.precision == Precision::fp32 ? "tiled:fma" : halo_name(targets[seed]), problem,
                                 targets[seed]);
    ASSERT_NE(plain, nullptr);
    const auto kernel = plain->with_tail(cuda::write_tail(step.tail.value(), step.y.dtype).value().macros);
    ASSERT_NE(kernel, nullptr);
    expect_compiles(static_cast<const cuda::DeviceKernel&>(*kernel).program());
  });
}

}  // namespace
}  // namespace tilefold::testing
