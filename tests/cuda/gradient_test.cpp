// The backward pass's kernels against the reference on a GPU, in the variants that the cost models would pass over too.
#include "cuda/gradient/backend.hpp"

#include "cuda/gradient/algorithms.hpp"
#include "cuda/gradient/halo/halo_plan.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/support.hpp"
#include "plan/backward.hpp"
#include "support/backward_trial.hpp"

namespace tilefold::testing {
namespace {

using Gradient = std::unique_ptr<const cuda::WeightKernel>;
using cuda::HaloGradientPlan;

// One feature of a kernel, cases that tend to have it, and a draw among the kernels that do.
struct GradientKind {
  const char* name;
  CaseSpace space;
  std::function<Gradient(const Problem&, Target, uint64_t seed)> draw;
};

std::ostream& operator<<(std::ostream& out, const GradientKind& kind) { return out << kind.name; }

auto any_halo(const std::function<bool(const HaloGradientPlan&)>& wanted, size_t workspace_limit = size_t{1} << 30) {
  return [=](const Problem& problem, Target target, uint64_t seed) -> Gradient {
    std::mt19937_64 random(seed);
    std::optional<HaloGradientPlan> drawn;
    uint64_t seen = 0;
    target.workspace_limit = workspace_limit;
    cuda::for_each_gradient_plan(problem, target, nullptr, [&](const HaloGradientPlan& plan) {
      if (wanted(plan) && random() % ++seen == 0) drawn = plan;
      return std::numeric_limits<double>::infinity();
    });
    return drawn ? make_halo_gradient(*drawn, target) : nullptr;
  };
}

auto any_of(cuda::GradientLister list) {
  return [=](const Problem& problem, const Target& target, uint64_t seed) -> Gradient {
    const std::vector<cuda::GradientVariant> variants = list(problem, target);
    return variants.empty() ? nullptr : variants[std::mt19937_64(seed)() % variants.size()].make();
  };
}

const std::vector<GradientKind>& gradient_kinds() {
  static const std::vector<GradientKind> kinds = [] {
    using P = const HaloGradientPlan&;
    const CaseSpace halves{.dtypes = {DType::float16, DType::float16, DType::bfloat16}};
    CaseSpace last = halves;
    last.layouts = {Layout::channels_last};
    last.in_channels = {8, 16, 24, 32, 48, 64, 96, 200};
    last.out_channels = {8, 16, 32, 40, 64, 136, 256};
    CaseSpace batched = last;
    batched.batches = {4, 8, 11, 35};
    const CaseSpace floats{.dtypes = {DType::float32},
                           .float32_precisions = {Precision::fp32, Precision::tf32, Precision::mixed}};
    const CaseSpace relaxed{.dtypes = {DType::float32}, .float32_precisions = {Precision::tf32, Precision::mixed}};
    CaseSpace relaxed_last = last;
    relaxed_last.dtypes = relaxed.dtypes, relaxed_last.float32_precisions = relaxed.float32_precisions;
    const CaseSpace thin{.groups = {1, 3, 8, 16, 19, 24, 64},
                         .in_channels = {1, 1, 1, 1, 2, 3},
                         .out_channels = {1, 1, 1, 1, 2, 4},
                         .kernels = {1, 2, 3, 3, 4, 5, 7, 19}};
    return std::vector<GradientKind>{
        {"HaloInPlace", last, any_halo([](P p) { return p.slabs->bytes() == 0; })},
        {"HaloUnsplit", last, any_halo([](P p) {
           return p.copies().direct() && p.problem().w.in_stride == 1 && p.problem().in_channels % 16 == 0;
         })},
        {"HaloFourAtoms", last, any_halo([](P p) { return p.rows->atoms_in_block() == 4; })},
        {"HaloByImages", batched, any_halo([](P p) { return p.shape.images_inner; })},
        {"HaloBundled", halves, any_halo([](P p) { return p.bundle > 1; })},
        {"HaloInSlabs", halves, any_halo([](P p) { return p.slabs->count() > 1; }, 96 << 10)},
        {"HaloFloats", relaxed, any_halo([](P) { return true; }, 512 << 10)},
        {"HaloFloatsInPlace", relaxed_last, any_halo([](P p) { return p.slabs->bytes() == 0; })},
        {"TiledHalves", halves, any_of(cuda::tiled_gradients)},
        {"TiledFloats", floats, any_of(cuda::tiled_gradients)},
        {"Direct", thin, any_of(cuda::direct_gradients)},
    };
  }();
  return kinds;
}

Problem gradient_of(const Case& c, const BackwardTensors& tensors) {
  return make_backward_steps(c.op, tensors, c.options).weight_gradient.value_or(Problem());
}

Problem gradient_of(const Case& c) {
  const ConvTensors t = describe(c, kGpu);
  return gradient_of(c, {.x = t.x, .w = t.w, .dy = t.y, .dw = TensorView(nullptr, t.w)});
}

// Runs twice. The results must be right, and the same to the bit.
void expect_passes(const Case& c, const BackwardTrial& trial, const cuda::WeightKernel& kernel) {
  const BackwardTensors& t = trial.tensors();
  const Kernel::Needs needs = kernel.needs();
  const auto run = [&] {
    return trial.run(needs.workspace_bytes + kBufferAlignment, [&](Buffer workspace) {
      void* aligned = std::align(kBufferAlignment, needs.workspace_bytes, workspace.data, workspace.bytes);
      const bool transposed = c.op == Operator::conv_transpose;
      kernel.run({transposed ? t.dy.data : t.x.data,
                  transposed ? t.x.data : t.dy.data,
                  t.dw.value_or(TensorView()).data,
                  aligned,
                  {}});
    });
  };
  ASSERT_TRUE(run()) << needs.detail;
  ASSERT_TRUE(trial.verify()) << needs.detail;
  const std::vector<double> first = trial.values();
  ASSERT_TRUE(run());
  EXPECT_TRUE(first == trial.values()) << c << needs.detail;
}

class WeightGradient : public ::testing::TestWithParam<GradientKind> {};

TEST_P(WeightGradient, MatchesTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const GradientKind& kind = GetParam();
  const std::string_view name = kind.name;
  if (name.starts_with("HaloFloats") && !cuda::has_tensor_cores(this_gpu(), cuda::kTFloat32))
    GTEST_SKIP() << "needs tf32";
  check_suitable_cases(kind.space, name.size() * 10000, [&](const Case& drawn, uint64_t seed) {
    const Case c = without_epilogue(drawn);
    const Target target = this_gpu(seed % 4 == 0 ? 0 : static_cast<int>(1 + seed % 11));
    if (!kind.draw(gradient_of(c), target, seed)) return false;
    const BackwardTrial trial(c, kGpu, {.dx = false});
    const Gradient kernel = kind.draw(gradient_of(c, trial.tensors()), target, seed);
    if (kernel) expect_passes(c, trial, *kernel);
    return kernel != nullptr;
  });
}

INSTANTIATE_TEST_SUITE_P(Cuda, WeightGradient, ::testing::ValuesIn(gradient_kinds()),
                         [](const auto& info) { return info.param.name; });

TEST(CudaGradient, LongSumsOnOneMultiprocessorStayWithinTheBound) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(2 * cuda::weight_gradient_algorithms().size(), [](uint64_t i) {
    const Case c = without_epilogue({.x = {2, 8, 300007},
                                     .w = {8, 1, 2},
                                     .options = {.groups = 8},
                                     .dtype = i % 2 == 0 ? DType::bfloat16 : DType::float32});
    const BackwardTrial trial(c, kGpu, {.dx = false});
    const auto candidate =
        ask(cuda::weight_gradient_algorithms()[i / 2], {gradient_of(c, trial.tensors()), this_gpu(1)});
    if (candidate.kernel) expect_passes(c, trial, static_cast<const cuda::WeightKernel&>(*candidate.kernel));
    const bool optional = candidate.info.name.ends_with("mma") || !cuda::has_tensor_cores(this_gpu(), cuda::kBFloat16);
    EXPECT_TRUE(candidate.kernel || optional) << candidate.info.declined;
  });
}

TEST(CudaGradient, WholePassMatchesTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(2 * kGpuCases, [](uint64_t seed) {
    Case c = random_case(seed, {.dtypes = {DType::float32, DType::float16, DType::bfloat16, DType::float64},
                                .batches = {0, 1, 1, 2, 2, 3, 5}});
    if (seed % 4 == 0) c.options.algorithm = "wgrad:general";
    EXPECT_TRUE(backward_passes(c, kGpu, {.dx = seed % 3 == 0}));
  });
}

TEST(CudaGradient, EveryKernelCompiles) {
  if (const std::string reason = cuda::nvrtc_unavailable_reason(); !reason.empty()) GTEST_SKIP() << reason;
  std::vector<cuda::Program> programs;
  const std::array older{kT4, kA100, kA10, kL4, kB200, kRtx5090};
  for (size_t i = 0, turn = 0; i < 2 * gradient_kinds().size(); ++i) {
    const GradientKind& kind = gradient_kinds()[i / 2];
    const std::string_view name = kind.name;
    Target target = i % 2 == 0 && name.starts_with("Halo") ? kH100 : older[turn++ % older.size()];
    if (name.starts_with("HaloFloats") && !cuda::has_tensor_cores(target, cuda::kTFloat32)) target = kA10;
    Gradient kernel;
    for (uint64_t seed = i; !kernel && seed < 1000; ++seed)
      kernel = kind.draw(gradient_of(without_epilogue(random_case(seed, kind.space))), target, seed);
    ASSERT_TRUE(kernel) << "no case suits " << name;
    programs.push_back(kernel->program());
  }
  for (const DType dtype : {DType::float16, DType::float64}) {
    const Problem p = gradient_of(without_epilogue(random_case(1, {.dtypes = {dtype}})));
    const Slope slope{kGpu, 2, 24, {1, 3, 5}, p.y, p.y, p.y, {ActivationKind::gelu}, false, 2, true, true, dtype};
    programs.push_back(static_cast<const cuda::BackwardKernel<SlopeArgs>&>(*cuda::plan_slope(slope, kT4)).program());
    programs.push_back(
        static_cast<const cuda::WeightKernel&>(*std::get<0>(cuda::plan_general_gradient(p, kH100))).program());
  }
  for (const DType dtype : {DType::bfloat16, DType::float32}) {
    const Problem p = gradient_of(without_epilogue(random_case(1, {.dtypes = {dtype}})));
    const Target target = dtype == DType::float32 ? kH100 : kT4;
    programs.push_back(cuda::mend_program(p, target));
    const Case first{.x = {2, 32, 8, 8}, .w = {32, 32, 3, 3}, .dtype = dtype, .x_layout = Layout::channels_first};
    const auto moves = cuda::Slabs::cut(gradient_of(without_epilogue(first)), target).value().programs(target);
    ASSERT_FALSE(moves.empty());
    programs.push_back(moves[0]);
  }
  side_by_side(programs.size(), [&](uint64_t i) { expect_compiles(programs[i]); });
}

TEST(CudaGradient, WorkspaceIsBoundedAtAnySize) {
  for (const int64_t side : {32, 128, 400}) {
    for (const Layout layout : {Layout::channels_first, Layout::channels_last}) {
      const Case c{.x = {2, 32, side, side, side},
                   .w = {32, 32, 3, 3, 3},
                   .options = {.padding = {1}},
                   .dtype = DType::float16,
                   .x_layout = layout,
                   .y_layout = layout};
      const auto chosen = choose(cuda::weight_gradient_algorithms(), {gradient_of(without_epilogue(c)), kH100});
      EXPECT_NE(chosen.info.name, "wgrad:general");
      EXPECT_LE(chosen.info.workspace_bytes, size_t{64} << 20);
    }
  }
}

}  // namespace
}  // namespace tilefold::testing
