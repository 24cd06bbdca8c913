// Every device source compiles for every generation of GPU that it serves. This needs NVRTC, but no GPU.
#include "cuda/backend.hpp"
#include "cuda/norm/norm.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "cuda/support.hpp"

namespace tilefold::testing {
namespace {

class CudaCompile : public ::testing::Test {
 protected:
  void SetUp() override {
    if (const std::string reason = cuda::nvrtc_unavailable_reason(); !reason.empty()) GTEST_SKIP() << reason;
  }
};

TEST_F(CudaCompile, EachAlgorithmOnEachGeneration) {
  const std::array targets{kT4, kA100, kA10, kL4, kH100, kB200, kRtx5090};
  const std::array names{"tiled:mma", "tiled:fma", "direct:cuda", "general:cuda"};
  side_by_side(targets.size() * names.size(), [&](uint64_t i) {
    const Target& target = targets[i / names.size()];
    const std::string_view name = names[i % names.size()];
    // Each generation gets another case, and so other types, layouts and epilogues.
    for (uint64_t seed = i * 100;; ++seed) {
      if (const auto kernel = kernel_of(name, problem_of(random_case(seed, tensor_core_space())), target))
        return expect_compiles(kernel->program());
    }
  });
}

TEST_F(CudaCompile, EachKindOfHaloKernel) {
  side_by_side(halo_kinds().size(), [&](uint64_t i) {
    const HaloKind& kind = halo_kinds()[i];
    for (uint64_t seed = 0;; ++seed) {
      const Problem problem = problem_of(random_case(seed, kind.space));
      if (const auto plan = any_halo_plan(problem, kH100, seed, kind.wanted))
        return expect_compiles(make_halo_kernel(problem, kH100, *plan)->program());
    }
  });
}

// norm_test.cpp runs these against the reference.
TEST_F(CudaCompile, BothPassesOfANorm) {
  const std::array targets{kT4, kA100, kH100, kRtx5090};
  side_by_side(targets.size(), [&](uint64_t i) {
    const NormProblem problem{.backward = i % 2 == 0,
                              .pixels = 35,
                              .channels = i == 3 ? 3 : 64,
                              .x_dtype = i == 0 ? DType::float16 : DType::bfloat16,
                              .y_dtype = i == 2 ? DType::bfloat16 : DType::float32};
    const auto offer = ask(cuda::norm_algorithms()[0], {problem, targets[i]});
    expect_compiles(dynamic_cast<const cuda::NormDeviceKernel&>(*offer.kernel).program());
  });
}

TEST_F(CudaCompile, SumsThatAreStoredUnchangedStayPipelined) {
  const Problem problem = problem_of(bare_float_case());
  const auto plan = any_halo_plan(problem, kH100, 0, is_two_narrow_blocks);
  ASSERT_TRUE(plan);
  cuda::Program program = make_halo_kernel(problem, kH100, *plan)->program();
  expect_compiles(program);
  program.define("UNPIPELINED", "");
  EXPECT_FALSE(cuda::compile(program).cubin.empty());
}

TEST_F(CudaCompile, AFailureGivesTheCompilersMessage) {
  cuda::Program program = kernel_of("general:cuda", problem_of(bare_float_case()), kH100)->program();
  program.constants += "#error made to fail\n";
  try {
    cuda::compile(program);
    FAIL() << "it compiled";
  } catch (const Error& error) {
    EXPECT_EQ(error.code(), ErrorCode::device);
    EXPECT_NE(std::string(error.what()).find("made to fail"), std::string::npos);
  }
}

}  // namespace
}  // namespace tilefold::testing
