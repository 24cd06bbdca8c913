// Each weight-gradient algorithm and the slopes, on every instruction set that this processor has.
#include <map>

#include "cpu/gradient/algorithms.hpp"
#include "cpu/harness.hpp"
#include "cpu/matrix/products.hpp"
#include "cpu/runtime/tasks.hpp"
#include "dispatch/backends.hpp"
#include "support/backward_trial.hpp"

namespace tilefold::testing {
namespace {

// Runs on `threads` pretended threads, in a guarded workspace of just the size asked for.
template <class Args>
::testing::AssertionResult execute(const BackwardTrial& trial, const GradientKernel<Args>& kernel, Args args,
                                   int threads) {
  PretendThreads executor(threads);
  args.context = {&executor};
  return trial.run(round_up(static_cast<int64_t>(kernel.needs().workspace_bytes), kBufferAlignment),
                   [&](Buffer workspace) {
                     args.workspace = workspace.data;
                     kernel.run(args);
                   });
}

std::vector<WeightGradientAlgorithm> gradient_algorithms(const cpu::Microkernels& isa, bool of_bfloat16) {
  if (!of_bfloat16) return cpu::gradient::algorithms_on(isa);
  std::vector<WeightGradientAlgorithm> algorithms;
  for (const cpu::ProductKernels* dot : bfloat16_products()) {
    if (&isa == cpu::supported_isas()[0]) algorithms.push_back(cpu::gradient::bfloat16_algorithm(isa, {dot}));
  }
  return algorithms;
}

// Counts the runs of each algorithm.
void check_weight_gradients(Case c, std::map<std::string, int>& runs, bool of_bfloat16 = false) {
  c = without_epilogue(c);
  const BackwardTrial trial(c, kCpu, {.dx = false});
  const BackwardTensors& t = trial.tensors();
  const BackwardSteps steps = make_backward_steps(c.op, t, c.options);
  WeightGradientArgs args{t.x.data, t.dy.data, t.dw->data, nullptr, {}};
  if (steps.transposed) std::swap(args.x, args.y);
  for (const cpu::Microkernels* isa : cpu::supported_isas()) {
    for (const WeightGradientAlgorithm& algorithm : gradient_algorithms(*isa, of_bfloat16)) {
      std::vector<double> first;
      for (const int threads : {1, 6}) {
        const WeightGradientCandidate candidate = ask(algorithm, {steps.weight_gradient.value(), {.workers = threads}});
        if (!candidate.kernel) break;
        SCOPED_TRACE(cat(algorithm.name, " on ", isa->name, ": ", candidate.info.detail));
        ASSERT_TRUE(execute(trial, *candidate.kernel, args, threads));
        if (threads > 1) {
          ASSERT_EQ(trial.values(), first) << c;
          continue;
        }
        ASSERT_TRUE(trial.verify());
        first = trial.values();
        ++runs[algorithm.name];
      }
    }
  }
}

TEST(CpuGradients, RandomLayersAreRightAndTheSameOnAnyThreads) {
  CaseSpace space;
  space.most_flops = 3e6;
  std::map<std::string, int> runs;
  for (uint64_t seed = 0; seed < seed_count(150); ++seed)
    ASSERT_NO_FATAL_FAILURE(check_weight_gradients(random_case(seed, space), runs));
  EXPECT_EQ(runs.size(), cpu::gradient::algorithms_on(cpu::kPortable).size());
}

TEST(CpuGradients, LayersOfSeveralBlocksSplitsAndRuns) {
  std::map<std::string, int> runs;
  for (const Case& c : {Case{.x = {1, 270, 5, 6}, .w = {140, 270, 3, 3}},
                        Case{.x = {3, 3, 70, 90}, .w = {2, 3, 3, 3}, .options = {.padding = {1}}},
                        Case{.x = {2, 150, 40, 30}, .w = {150, 1, 3, 3}, .options = {.groups = 150}},
                        Case{.x = {1, 2, 700000}, .w = {1, 2, 2}, .x_layout = Layout::channels_first},
                        Case{.x = {1, 2, 3000}, .w = {3, 2, 1500}, .options = {.stride = {100}}}}) {
    ASSERT_NO_FATAL_FAILURE(check_weight_gradients(c, runs));
  }
}

TEST(CpuGradients, ProductsOfBfloat16) {
  if (bfloat16_products().empty()) GTEST_SKIP() << "this processor has neither a product of bfloat16 nor AVX-512";
  std::map<std::string, int> runs;
  for (uint64_t seed = 0; seed < seed_count(60); ++seed)
    ASSERT_NO_FATAL_FAILURE(
        check_weight_gradients(random_case(seed, {.dtypes = {DType::bfloat16}, .most_flops = 5e5}), runs, true));
  for (const Case& c : {Case{.x = {1, 150, 3, 6}, .w = {140, 150, 3, 3}, .dtype = DType::bfloat16},
                        Case{.x = {1, 2, 300000}, .w = {1, 2, 2}, .dtype = DType::bfloat16}}) {
    ASSERT_NO_FATAL_FAILURE(check_weight_gradients(c, runs, true));
  }
  EXPECT_GE(runs["wgrad:bf16"], seed_count(60) * bfloat16_products().size() / 2);
}

TEST(CpuGradients, ASmallWorkspaceLimitShrinksTheBlocks) {
  const Case c =
      without_epilogue({.x = {1, 96, 12, 12}, .w = {96, 96, 3, 3}, .options = {.workspace_limit = 128 << 10}});
  const BackwardTrial trial(c, kCpu, {.dx = false});
  const BackwardPlan plan(c.op, trial.tensors(), c.options);
  EXPECT_EQ(plan.weight_gradient().value().name, "wgrad:direct");
  EXPECT_LE(plan.weight_gradient().value().workspace_bytes, c.options.workspace_limit);
  ASSERT_TRUE(trial.run(plan));
  EXPECT_TRUE(trial.verify());
}

TEST(CpuGradients, SlopesMatchTheReference) {
  CaseSpace space;
  space.in_channels = space.kernels = {1};
  space.out_channels.push_back(1100);
  space.longest = {3000, 60, 12};
  space.most_flops = 3e6;
  for (uint64_t seed = 0; seed < seed_count(120); ++seed) {
    Case c = random_case(seed, space);
    c.bias = true;
    if (seed % 7 < 2) c.y_layout = c.residual_layout = Layout::channels_first;
    c.options.activation = {static_cast<ActivationKind>(seed % 10), -0.75F, 1.25F};
    if (c.residual == Residual::in_place) c.residual = Residual::separate;
    const BackwardTrial trial(c, kCpu, {.dx = false, .dw = false});
    const BackwardTensors& t = trial.tensors();
    const ConstTensorView saved = t.y.value_or(t.preactivation.value_or(ConstTensorView()));
    const SlopeArgs args{t.dy.data, saved.data, t.dresidual.value_or(TensorView()).data, t.dbias->data, nullptr, {}};
    for (const cpu::Microkernels* isa : cpu::supported_isas()) {
      const auto kernel = cpu::gradient::plan_slope(make_backward_steps(c.op, t, c.options).output_slope.value(), *isa);
      ASSERT_TRUE(execute(trial, *kernel, args, 1));
      ASSERT_TRUE(trial.verify()) << isa->name;
      const std::vector<double> first = trial.values();
      ASSERT_TRUE(execute(trial, *kernel, args, 6));
      ASSERT_EQ(trial.values(), first) << c;
    }
  }
}

TEST(CpuGradients, LongSumsOfOneValueKeepToTheBound) {
  constexpr int64_t kPixels = 1 << 22;
  const float value = 0.1F;
  TensorDesc repeated(DType::float32, {1, 1, kPixels});
  repeated.strides = {0, 0, 0};
  for (const char* algorithm : {"wgrad:direct", "wgrad:planar"}) {
    float dw = 0, dbias = 0;
    const TensorDesc one(DType::float32, {1, 1, 1});
    conv_backward({.x = {&value, repeated},
                   .w = {nullptr, one},
                   .dy = {&value, repeated},
                   .dw = TensorView(&dw, one),
                   .dbias = TensorView(&dbias, {DType::float32, {1}})},
                  {.algorithm = algorithm});
    EXPECT_NEAR(dw / kPixels / value / value, 1, 1e-5) << algorithm;
    EXPECT_NEAR(dbias / kPixels / value, 1, 1e-5);
  }
}

TEST(CpuGradients, PlansAreBoundedAndAvoidTheReferenceAtAnySize) {
  CaseSpace space;
  space.in_channels = space.out_channels = {1, 3, 20, 64, 500, 4096};
  space.kernels.push_back(31);
  space.strides.push_back(16);
  space.dilations.push_back(100);
  space.longest = {1 << 24, 4000, 300};
  space.most_flops = 1e18;
  for (uint64_t seed = 0; seed < seed_count(150); ++seed) {
    const Case c = without_epilogue(random_case(seed, space));
    const ConvTensors t = describe(c);
    const BackwardTensors tensors{.x = t.x, .w = t.w, .dy = t.y, .dw = TensorView(nullptr, t.w)};
    Request request{make_backward_steps(c.op, tensors, c.options).weight_gradient.value(), {.workers = 1}};
    const WeightGradientList algorithms = algorithms_for<WeightGradientKernel>(DeviceKind::cpu);
    for (const WeightGradientAlgorithm& algorithm : algorithms)
      EXPECT_LE(ask(algorithm, request).info.workspace_bytes, size_t{24} << 20) << algorithm.name << "; " << c;
    const std::string chosen = choose(algorithms, request).info.name;
    EXPECT_NE(chosen, "wgrad:reference") << c;
    request.target.workers = 48;
    EXPECT_EQ(choose(algorithms, request).info.name, chosen) << c;
    request.workspace_limit = 16 << 20;
    EXPECT_NE(choose(algorithms, request).info.name, "wgrad:reference") << c;
  }
}

}  // namespace
}  // namespace tilefold::testing
