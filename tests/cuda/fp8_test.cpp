// Products in fp8: which layers get them, and how they round.
#include "core/element.hpp"
#include "cuda/support.hpp"
#include "graph/compose.hpp"
#include "graph/merging/fp8_inputs.hpp"
#include "reference/check.hpp"
#include "support/errors.hpp"
#include "support/graph_cases.hpp"

#define TILEFOLD_SKIP_WITHOUT_FP8() \
  TILEFOLD_SKIP_WITHOUT_GPU();      \
  if (!cuda::has_tensor_cores(this_gpu(), cuda::kFloat8)) GTEST_SKIP() << "this GPU has no fp8"

namespace tilefold::testing {
namespace {

Case in_fp8(Case c) {
  c.options.precision = Precision::fp8;
  return c;
}

Case square_layer(int64_t in, int64_t out, int64_t side, int64_t kernel = 3) {
  return {.x = {1, in, side, side},
          .w = {out, in, kernel, kernel},
          .options = {.padding = {kernel / 2}},
          .dtype = DType::float16};
}

std::string choice_on(const Target& target, const Case& c) {
  return choose(cuda::algorithms(), {problem_of(c), target}).info.name;
}

// Whether or not the layer would gain by it.
std::unique_ptr<const cuda::DeviceKernel> any_fp8_kernel(const Case& c, const Target& target, uint64_t seed) {
  const Problem problem = problem_of(in_fp8(c));
  if (cuda::beyond_fp8(problem) != nullptr) return nullptr;
  const auto plan = any_halo_plan(
      problem, target, seed, [](const cuda::HaloPlan&) { return true; }, /*fp8=*/true);
  return plan ? make_halo_kernel(problem, target, *plan) : nullptr;
}

// Multiples up to 3 of a power of two that changes every `run` values, in a cycle of `runs`. e4m3 holds them, and 14
// bits hold 128 of their products.
std::function<double()> exact_values(uint64_t seed, int64_t run, int64_t runs, int exponent) {
  return [=, random = std::mt19937_64(seed), at = int64_t{0}]() mutable {
    return std::ldexp(static_cast<double>(random() % 7) - 3, exponent + static_cast<int>(at++ / run % runs * 3 % 5));
  };
}

TEST(CudaFp8, OnlyWideLayersThatAskForItGetIt) {
  for (const Target& target : {kH100, kL4, kRtx5090}) {
    EXPECT_EQ(choice_on(target, in_fp8(square_layer(512, 512, 128))), "halo:fp8");
    Case channels_first = square_layer(512, 512, 128);
    channels_first.x_layout = Layout::channels_first;
    for (const Case& c : {square_layer(512, 512, 128), in_fp8(square_layer(128, 3, 512)), in_fp8(channels_first),
                          in_fp8(square_layer(4, 512, 512)), in_fp8(square_layer(64, 64, 512, 1))})
      EXPECT_NE(choice_on(target, c), "halo:fp8") << c;
  }
}

TEST(CudaFp8, IsRefusedWhereItCannotBe) {
  Case c = in_fp8(square_layer(64, 64, 8));
  EXPECT_TRUE(refuses([&] { Plan(c.op, describe(c), c.options); }, "has no fp8 products", ErrorCode::unsupported));
  if (cuda::unavailable_reason().empty() && !cuda::has_tensor_cores(this_gpu(), cuda::kFloat8)) {
    EXPECT_TRUE(refuses([&] { Plan(c.op, describe(c, kGpu), c.options); }, "has no fp8", ErrorCode::unsupported));
  }
  c.dtype = DType::float32;
  EXPECT_TRUE(refuses([&] { problem_of(c); }, "precision is fp8, but float32 tensors take"));
}

TEST(CudaFp8, CompilesOnEachGeneration) {
  if (const std::string reason = cuda::nvrtc_unavailable_reason(); !reason.empty()) GTEST_SKIP() << reason;
  const std::array targets{kH100, kL4, kH100, kRtx5090};
  side_by_side(targets.size(), [&](uint64_t i) {
    if (targets[i] == kL4 && cuda::nvrtc_version() < 1204) return;
    const int64_t channels = i < 2 ? 512 : 192;
    expect_compiles(
        kernel_of("halo:fp8", problem_of(in_fp8(square_layer(channels, channels, 256))), targets[i])->program());
  });
}

// So any slip in a scale, a tap or a tile shows at the bound of 16 bits.
TEST(CudaFp8, LosesNothingOnValuesThatItHolds) {
  TILEFOLD_SKIP_WITHOUT_FP8();
  const CaseSpace space{.dtypes = {DType::float16, DType::bfloat16},
                        .layouts = {Layout::channels_last, Layout::channels_last, Layout::channel_slice,
                                    Layout::channels_first, Layout::scrambled},
                        .groups = {1},
                        .in_channels = {32, 48, 64, 96, 128, 192, 272},
                        .out_channels = {32, 40, 64, 96, 136},
                        .most_flops = 2e8};
  check_suitable_cases(space, 0, [](Case c, uint64_t seed) {
    c.options.input_activation.alpha = 0.5F;
    const auto kernel = any_fp8_kernel(c, this_gpu(1 + seed % 7), seed);
    if (!kernel) return false;
    const Trial trial(c, kGpu);
    const Problem p = problem_of(c);
    trial.x().fill(exact_values(seed, 1, p.in_pixels(), -4));
    trial.w().fill(exact_values(seed + 1, p.taps() * (p.transposed ? 1 : p.in_channels), p.out_channels, -9));
    EXPECT_TRUE(kernel_passes(trial, *kernel));
    return true;
  });
}

TEST(CudaFp8, OrdinaryDataLosesAFewPercent) {
  TILEFOLD_SKIP_WITHOUT_FP8();
  Case c = in_fp8(square_layer(128, 128, 32)), doubling = in_fp8(square_layer(192, 128, 36));
  doubling.options.upsample = {2};
  doubling.dtype = DType::bfloat16;
  c.options.algorithm = doubling.options.algorithm = "halo:fp8";
  EXPECT_TRUE(passes(doubling, kGpu));
  c.bias = false;
  const Trial trial(c, kGpu);
  ASSERT_TRUE(trial.run(Plan(c.op, trial.tensors(), c.options)));
  const reference::Deviation lost =
      reference::compare(problem_of(c), {trial.x().host(), trial.w().host(), nullptr, nullptr}, trial.y().host(), 4000);
  EXPECT_LT(lost.norm, 0.045);
  EXPECT_GT(lost.norm, 0.02);
}

// Tensor cores alone would stop adding these once their sum is 2^14 times as large.
TEST(CudaFp8, ALongSumLosesNoMoreThanEach128OfItsTerms) {
  TILEFOLD_SKIP_WITHOUT_FP8();
  const Case c{.x = {1, 2048, 3, 3}, .w = {32, 2048, 3, 3}, .dtype = DType::float16, .bias = false};
  const Trial trial(in_fp8(c), kGpu);
  trial.x().fill([] { return 1.875; });
  trial.w().fill([] { return 1.375 / 64; });
  ASSERT_TRUE(kernel_passes(trial, *any_fp8_kernel(c, this_gpu(1), 0)));
  for (const double sum : trial.y().values()) EXPECT_NEAR(sum / (2048 * 9 * 1.875 * 1.375 / 64), 1, 128 * 0x1p-13);
}

TEST(CudaFp8, APixelChangesOnlyTheOutputsThatReadIt) {
  TILEFOLD_SKIP_WITHOUT_FP8();
  constexpr int64_t kSide = 10, kRow = 4, kColumn = 9;
  Case c = in_fp8(square_layer(64, 64, kSide));
  c.dtype = DType::bfloat16;
  const Trial trial(c, kGpu);
  const auto kernel = any_fp8_kernel(c, this_gpu(), 0);
  ASSERT_TRUE(kernel_passes(trial, *kernel));
  const std::vector<double> before = trial.y().values();
  for (const double wild : {double{NAN}, double{-INFINITY}, 1e30}) {
    const Dims& strides = trial.tensors().x.strides;
    store_element(c.dtype, trial.x().host(), 37 + kRow * strides[2] + kColumn * strides[3], wild);
    trial.x().upload();
    // An infinity gives NaNs, which the reference does not.
    EXPECT_EQ(static_cast<bool>(kernel_passes(trial, *kernel)), !std::isinf(wild)) << wild;
    const std::vector<double> after = trial.y().values();
    for (int64_t at = 0; at < std::ssize(after); ++at) {
      if (std::abs(at / kSide % kSide - kRow) > 1 || std::abs(at % kSide - kColumn) > 1) {
        ASSERT_EQ(after[at], before[at]) << at;
      } else {
        ASSERT_EQ(std::isnan(after[at]), !std::isfinite(wild)) << at;
      }
    }
  }
}

// A norm, an activation and a convolution. With `shared`, the activation's result is an output too.
GraphCase normed_layer(int64_t channels, bool over_channels, bool shared = false) {
  GraphCase c;
  graph::Graph& g = c.graph;
  const auto input = [&](const Dims& shape) { return g.input(DType::float16, shape, graph::dense_strides(shape, 1)); };
  graph::Id x = graph::standardize(g, input({1, channels, 35, 36}), over_channels ? 2 : 12, over_channels ? 1 : 4,
                                   1e-5F, {}, DType::float16);
  x = g.activate(x, {ActivationKind::silu}, DType::float16);
  const ConvOptions options{.padding = {1}, .precision = Precision::fp8, .algorithm = "halo:fp8"};
  c.outputs = {
      {g.convolve(Operator::conv, x, input({128, channels, 3, 3}), {}, options, DType::float16), DType::float16}};
  if (shared) c.outputs.push_back({x, DType::float16, graph::dense_strides(g[x].shape, 1)});
  return c;
}

TEST(CudaFp8, OnlyAnInputThatNothingElseReadsIsStoredRounded) {
  for (const bool shared : {false, true}) {
    const GraphCase c = normed_layer(128, false, shared);
    EXPECT_EQ(graph::find_fp8_inputs(graph::make_schedule(c.graph, c.outputs)).size(), shared ? 0U : 1U);
  }
}

TEST(CudaFp8, ThePassBeforeRoundsTheInputAndATailMayFollow) {
  TILEFOLD_SKIP_WITHOUT_FP8();
  side_by_side(2, [](uint64_t i) {
    GraphCase c = normed_layer(i == 0 ? 128 : 96, i == 1);
    graph::Id& y = c.outputs[0].node;
    if (i == 1)
      y = c.graph.apply(graph::Function::add, {y, c.graph.apply(graph::Function::absolute, {y})}, DType::float16);
    const Runner runner(graph::make_schedule(c.graph, c.outputs), kGpu, {});
    const auto is_rounded = [](const graph::Step& step) { return graph::describe(step).ends_with("rounding to fp8"); };
    EXPECT_EQ(std::ranges::count_if(runner.schedule().steps, is_rounded), 1);
    EXPECT_EQ(std::get<graph::ConvStep>(runner.schedule().steps.back()).tail.has_value(), i == 1);
    EXPECT_TRUE(runs_right(c, runner, 0.06));
  });
}

}  // namespace
}  // namespace tilefold::testing
