// Every kernel against the reference on a GPU, in the variants that the cost model would pass over too.
#include <cmath>

#include "cuda/backend.hpp"
#include "cuda/conv/halo/maps.hpp"
#include "cuda/runtime/variants.hpp"
#include "cuda/support.hpp"

namespace tilefold::testing {
namespace {

using Maker = std::function<std::unique_ptr<const Kernel>(const Problem&, uint64_t seed)>;
void check_cases(const CaseSpace& space, uint64_t first_seed, const Maker& make) {
  check_suitable_cases(space, first_seed, [&](const Case& c, uint64_t seed) {
    if (!make(problem_of(c), seed)) return false;
    const Trial trial(c, kGpu);
    const auto kernel = make(make_problem(c.op, trial.tensors(), c.options), seed);
    if (!kernel) return false;
    EXPECT_TRUE(kernel_passes(trial, *kernel)) << c;
    return true;
  });
}

class Halo : public ::testing::TestWithParam<HaloKind> {};

TEST_P(Halo, MatchesTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const std::string_view name = GetParam().name;
  if (GetParam().needs_wgmma && !has_wgmma(this_gpu())) GTEST_SKIP() << "needs wgmma";
  check_cases(GetParam().space, name.size() * 10000,
              [&](const Problem& problem, uint64_t seed) -> std::unique_ptr<const Kernel> {
                Target target = this_gpu(name == "Split" || seed % 4 == 0 ? 0 : static_cast<int>(2 + seed % 7));
                target.workspace_limit = GetParam().workspace_limit;
                const auto plan = any_halo_plan(problem, target, seed, GetParam().wanted);
                return plan ? make_halo_kernel(problem, target, *plan) : nullptr;
              });
}

INSTANTIATE_TEST_SUITE_P(Cuda, Halo, ::testing::ValuesIn(halo_kinds()),
                         [](const auto& info) { return info.param.name; });

TEST(CudaKernels, WeightsThatServeOneCallAreReadAsTheyAreGiven) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  if (!has_wgmma(this_gpu())) GTEST_SKIP() << "needs wgmma";
  const CaseSpace space{.dtypes = {DType::float16, DType::bfloat16},
                        .layouts = {Layout::channels_last, Layout::channels_last, Layout::channels_first},
                        .groups = {1},
                        .in_channels = {16, 24, 32, 64, 128, 200},
                        .out_channels = {8, 24, 32, 48, 96, 288}};
  check_cases(space, 0, [](const Problem& problem, uint64_t seed) -> std::unique_ptr<const Kernel> {
    const Target target = this_gpu(static_cast<int>(seed % 7));
    const auto plan = any_halo_plan(problem, target, seed,
                                    [&](const cuda::HaloPlan& p) { return given_weights(problem, p).has_value(); });
    return plan ? make_halo_kernel(problem, target, *plan) : nullptr;
  });
}

TEST(CudaKernels, SumsThatAreStoredUnchangedAreRight) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  if (!has_wgmma(this_gpu())) GTEST_SKIP() << "needs wgmma";
  const Case c = bare_float_case();
  const Trial trial(c, kGpu);
  const Problem problem = make_problem(c.op, trial.tensors(), c.options);
  const auto plan = any_halo_plan(problem, this_gpu(), 0, is_two_narrow_blocks);
  ASSERT_TRUE(plan);
  EXPECT_TRUE(kernel_passes(trial, *make_halo_kernel(problem, this_gpu(), *plan)));
}

void check_variants(cuda::VariantLister list, const CaseSpace& space) {
  check_cases(space, 0, [&](const Problem& problem, uint64_t seed) -> std::unique_ptr<const Kernel> {
    const Target target = this_gpu();
    if (list == cuda::mma_variants && !cuda::has_tensor_cores(target, cuda::tensor_core_type(problem))) return nullptr;
    const std::vector<cuda::Variant> variants = list(problem, problem, target);
    return variants.empty() ? nullptr : variants[std::mt19937_64(seed)() % variants.size()].make();
  });
}

TEST(CudaKernels, MmaMatchesTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_variants(cuda::mma_variants, tensor_core_space());
}

TEST(CudaKernels, FmaMatchesTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_variants(cuda::fma_variants, {});
}

TEST(CudaKernels, DirectMatchesTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_variants(cuda::direct_variants,
                 {.dtypes = {DType::float32, DType::float16, DType::bfloat16, DType::int8, DType::uint8},
                  .groups = {1, 3, 8, 16, 19, 24, 64},
                  .in_channels = {1, 1, 1, 1, 2, 3},
                  .out_channels = {1, 1, 1, 1, 2, 3, 8}});
}

TEST(CudaKernels, DirectSharesInputsAmongADepthwiseLayersMultiples) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_variants(cuda::direct_variants, {.dtypes = {DType::float32, DType::float16, DType::int8, DType::uint8},
                                         .layouts = {Layout::channels_last, Layout::channels_last, Layout::scrambled},
                                         .groups = {6, 16, 24},
                                         .in_channels = {1},
                                         .out_channels = {2, 2, 4},
                                         .blocks = {0, 0, 0, 8, 3}});
}

TEST(CudaKernels, EveryOrderOfWeightsPacksForEveryOperandType) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const std::array algorithms{"", "tiled:mma", "tiled:fma"};
  side_by_side(algorithms.size() * 4, [&](uint64_t i) {
    Case c{.x = {2, 16, 40}, .w = {16, 16, 3}, .dtype = DType::float16};
    c.op = i % 2 == 0 ? Operator::conv : Operator::conv_transpose;
    c.w_layout = i / 2 % 2 == 0 ? Layout::channels_last : Layout::channels_first;
    c.options.algorithm = algorithms[i / 4];
    EXPECT_TRUE(passes(c, kGpu));
  });
}

TEST(CudaKernels, GeneralMatchesTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(kGpuCases, [](uint64_t seed) {
    Case c = random_case(
        seed, {.dtypes = {DType::float32, DType::float16, DType::bfloat16, DType::float64, DType::int8, DType::uint8}});
    c.options.algorithm = "general:cuda";
    EXPECT_TRUE(passes(c, kGpu));
  });
}

TEST(CudaKernels, GeneralFillsWhatNoTapReaches) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const CaseSpace space{.dtypes = {DType::float32, DType::float16, DType::float64, DType::int8},
                        .kernels = {1, 2, 3},
                        .strides = {1, 4, 7, 19},
                        .longest = {200, 9, 3},
                        .most_flops = 2e5,
                        .blocks = {0, 0, 8}};
  check_cases(space, 0, [](const Problem& problem, uint64_t) -> std::unique_ptr<const Kernel> {
    auto kernel = kernel_of("general:cuda", problem, this_gpu());
    const bool small = problem.batch * problem.out_pixels() * problem.groups * problem.out_channels < 1'000'000;
    return small && kernel->needs().detail.starts_with("a fill") ? std::move(kernel) : nullptr;
  });
}

TEST(CudaKernels, DefaultChoiceMatchesTheReferenceOnLargerLayers) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  CaseSpace space = tensor_core_space();
  space.groups = {1, 1, 1, 1, 1, 4};
  space.in_channels = {3, 21, 32, 64, 128, 200, 512};
  space.out_channels = {1, 3, 21, 32, 64, 128, 200, 320};
  space.longest = {3000, 70, 20};
  space.most_flops = 2e9;
  side_by_side(kGpuCases, [&](uint64_t seed) {
    const Case c = random_case(seed, space);
    const Trial trial(c, kGpu);
    const Plan plan(c.op, trial.tensors(), c.options);
    ASSERT_TRUE(trial.run(plan));
    EXPECT_TRUE(trial.verify(4000)) << plan.info().name << ": " << plan.info().detail;
  });
}

// No public prologue moves 0, so the problem is given one that does.
TEST(CudaKernels, PaddingStaysZeroWhateverThePrologueMakesOfIt) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  using cuda::InputPath;
  constexpr std::array kPaths{InputPath::copied, InputPath::gather, InputPath::turned, InputPath::relayout};
  constexpr std::array kOthers{"tiled:mma", "tiled:fma", "direct:cuda", "general:cuda"};
  side_by_side(16, [&](uint64_t i) {
    const size_t kind = i % 8;
    const Case c{.x = {2, 8, 30, 40},
                 .w = {16, 8, 3, 3},
                 .options = {.padding = {2}},
                 .dtype = i < 8 ? DType::float16 : DType::float32,
                 .x_layout = kind == 2 ? Layout::channels_first : Layout::channels_last};
    const Trial trial(c, kGpu);
    Problem problem = make_problem(c.op, trial.tensors(), c.options);
    problem.prologue.activation = {ActivationKind::sigmoid};
    if (c.dtype == DType::float32 && kind <= kPaths.size()) problem.precision = Precision::tf32;
    if (kind < kPaths.size() && cuda::beyond_tensor_cores(problem, this_gpu()) != nullptr) return;
    const auto kernel = kind >= kPaths.size()
                            ? kernel_of(kOthers[kind - kPaths.size()], problem, this_gpu())
                            : make_halo_kernel(problem, this_gpu(3),
                                               any_halo_plan(problem, this_gpu(3), i, [&](const cuda::HaloPlan& p) {
                                                 return p.input == kPaths[kind];
                                               }).value());
    if (!kernel) return;
    const ConvTensors& t = trial.tensors();
    const GuardedBytes packed(kGpu, kernel->needs().packed_bytes, Edge::start),
        workspace(kGpu, kernel->needs().workspace_bytes, Edge::start);
    kernel->pack(pack_args(t, packed.buffer().data, {}));
    kernel->run({t.x.data, packed.buffer().data, nullptr, t.y.data, workspace.buffer().data, {}});
    ASSERT_TRUE(trial.y().fetch());
    const std::vector<double> fused = trial.y().values();
    trial.x().fill([values = trial.x().values(), n = 0]() mutable { return 1 / (1 + std::exp(-values[n++])); });
    ASSERT_TRUE(trial.run(Plan(c.op, t, c.options)) && trial.verify());
    const std::vector<double> apart = trial.y().values();
    for (size_t n = 0; n < fused.size(); ++n) ASSERT_NEAR(fused[n], apart[n], 0.01) << kernel->needs().detail;
  });
}

TEST(CudaKernels, NanSurvivesEveryActivation) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(18, [](uint64_t i) {
    Case c{.x = {1, 16, 40}, .w = {16, 16, 1}, .dtype = i % 2 == 0 ? DType::float16 : DType::float32};
    c.options.activation = {static_cast<ActivationKind>(1 + i / 2), 0.1F, 2};
    c.options.input_activation = {i % 3 == 0 ? ActivationKind::relu : ActivationKind::none};
    const Trial trial(c, kGpu);
    trial.x().fill([n = 0]() mutable { return n++ == 7 ? std::nan("") : 0.5; });
    ASSERT_TRUE(trial.run(Plan(c.op, trial.tensors(), c.options)));
    EXPECT_TRUE(trial.verify());
    EXPECT_TRUE(std::isnan(trial.y().values()[7]));
  });
}

}  // namespace
}  // namespace tilefold::testing
