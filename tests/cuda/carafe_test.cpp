// CARAFE's kernels: they compile for each architecture without a GPU, and match the reference on one.
#include "cuda/carafe/carafe.hpp"

#include "cuda/runtime/nvrtc.hpp"
#include "cuda/support.hpp"
#include "measure/job.hpp"
#include "support/carafe_cases.hpp"

namespace tilefold::testing {
namespace {

const std::vector<DType> kHalves{DType::float16, DType::bfloat16};

CarafeOffer offer_of(size_t algorithm, const CarafeCase& c, CarafePass pass, const Target& target) {
  return cuda::carafe_algorithms()[algorithm].plan(make_carafe_problem(pass, describe(c, kGpu), c.options), target);
}

cuda::Program program_of(const CarafeOffer& offer) {
  return dynamic_cast<const cuda::CarafeDeviceKernel&>(*std::get<0>(offer)).program();
}

TEST(CudaCarafe, CompilesForEachArchitecture) {
  if (const std::string reason = cuda::nvrtc_unavailable_reason(); !reason.empty()) GTEST_SKIP() << reason;
  struct Build {
    Target target;
    size_t algorithm;
    DType dtype;
    CarafePass pass;
  };
  const std::array<Build, 7> builds{{{kT4, 0, DType::float16, CarafePass::forward},
                                     {kT4, 1, DType::bfloat16, CarafePass::mask_gradient},
                                     {kA100, 0, DType::bfloat16, CarafePass::input_gradient},
                                     {kL4, 1, DType::float32, CarafePass::forward},
                                     {kH100, 0, DType::float16, CarafePass::forward},
                                     {kB200, 2, DType::float64, CarafePass::input_gradient},
                                     {kRtx5090, 0, DType::float16, CarafePass::mask_gradient}}};
  side_by_side(builds.size(), [&](uint64_t i) {
    CarafeCase c{builds[i].dtype, {2, 128, 20, 30}, {.logits = i % 2 == 1}};
    c.layouts.fill(i % 3 == 0 ? CarafeLayout::first : CarafeLayout::last);
    const CarafeOffer offer = offer_of(builds[i].algorithm, c, builds[i].pass, builds[i].target);
    EXPECT_FALSE(cuda::compile(program_of(offer)).cubin.empty()) << i;
  });
}

TEST(CudaCarafe, TilesFitTheSharedMemoryOfEachGpu) {
  for (uint64_t seed = 0; seed < 300; ++seed) {
    CarafeCase c = random_carafe_case(seed, {DType::float32, DType::float16});
    c.options.scratchpad_bytes = seed % 2 == 0 ? 0 : 48000;
    const Target target = std::array{kT4, kA10, kH100}[seed % 3];
    for (const CarafePass pass : kCarafePasses) {
      const CarafeProblem problem = make_carafe_problem(pass, describe(c, kGpu), c.options);
      const auto choice = cuda::choose_carafe_variant(problem, target, false);
      if (c.options.kernel_size <= 5 && c.options.scale_factor <= 2) {
        ASSERT_EQ(choice.index(), 0U) << c;
      }
      if (choice.index() != 0) continue;
      EXPECT_LE(cuda::shared_of(problem, std::get<0>(choice)).bytes, seed % 2 == 0 ? target.shared_bytes : 48000) << c;
    }
  }
}

TEST(CudaCarafe, LeavesLongFloatSumsToTheGeneralKernel) {
  const auto is_tiled = [](int64_t scale) {
    const CarafeCase c{DType::float32, {1, 32, 16, 16}, {.scale_factor = scale}};
    return offer_of(1, c, CarafePass::input_gradient, kH100).index() == 0;
  };
  EXPECT_TRUE(is_tiled(5));
  EXPECT_FALSE(is_tiled(6));
}

TEST(CudaCarafe, NewExtentsNeedNoNewProgram) {
  CarafeCase c{DType::float16, {1, 256, 7, 9}, {}};
  c.layouts.fill(CarafeLayout::last);
  for (const CarafePass pass : kCarafePasses) {
    CarafeCase larger = c;
    larger.x = {16, 256, 100, 168};
    EXPECT_EQ(program_of(offer_of(0, c, pass, kH100)).constants,
              program_of(offer_of(0, larger, pass, kH100)).constants);
  }
}

// Each case tries one pass, since each compiles a kernel.
void check_algorithm(size_t algorithm, uint64_t count, const std::vector<DType>& dtypes) {
  side_by_side(count, [&](uint64_t index) {
    const CarafePass pass = kCarafePasses[index % 3];
    Target target = cuda::device_info(0).target;
    if (index % 2 == 0) target.workers = 1;  // so that a block takes all the chunks
    for (uint64_t seed = algorithm * 1000 + index;; seed += count) {
      CarafeCase c = random_carafe_case(seed, dtypes);
      if (index % 5 == 0) c.options.scratchpad_bytes = 32 << 10;
      if (offer_of(algorithm, c, pass, target).index() != 0) continue;
      const auto plan = [&](const CarafeProblem& p) { return cuda::carafe_algorithms()[algorithm].plan(p, target); };
      EXPECT_TRUE(carafe_passes(c, pass, kGpu, plan));
      return;
    }
  });
}

TEST(CudaCarafe, TensorCoresMatchTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_algorithm(0, 48, kHalves);
}

TEST(CudaCarafe, CudaCoresMatchTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_algorithm(1, 24, {DType::float32, DType::float32, DType::float16, DType::bfloat16});
}

TEST(CudaCarafe, TheGeneralKernelMatchesTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_algorithm(2, 12, {DType::float64, DType::float64, DType::float32, DType::float16, DType::bfloat16});
}

TEST(CudaCarafe, LongSumsOfOneValueKeepToTheBound) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  check_long_carafe_sums(kGpu);
}

TEST(CudaCarafe, TakesManyGroupsAndAMaskPast2To26Elements) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const CarafeOptions options{.groups = 16};
  const TensorDesc x(DType::float16, {2, 128, 150, 160}, MemoryFormat::channels_last, kGpu);
  const CarafeTensors tensors = describe_carafe(x, options, MemoryFormat::channels_last);
  ASSERT_GT(tensors.mask.elements(), 1 << 26);
  for (const CarafePass pass : kCarafePasses) {
    const auto job = carafe_job(pass, tensors, options);
    EXPECT_TRUE(Testbed(job->scene()).measure(job->enter(""), 1e-4).deviation.within(Precision::fp16));
  }
}

}  // namespace
}  // namespace tilefold::testing
