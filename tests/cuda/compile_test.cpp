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
  const std::array names{"tiled:mma", "tiled:fma", "direct:cuda", "general:cuda", "col2im:fma"};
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

TEST_F(CudaCompile, EachBandedKernel) {
  const std::array targets{kT4, kH100};
  side_by_side(targets.size(), [&](uint64_t i) {
    const Case c{.x = {4, 32, 40, 40},
                 .w = {32, 1, 7, 7},
                 .options = {.groups = 32},
                 .dtype = i == 0 ? DType::float16 : DType::bfloat16};
    expect_compiles(kernel_of("banded:mma", problem_of(c), targets[i])->program());
  });
}

// On Hopper, and on one of the other generations in turn.
TEST_F(CudaCompile, EachKindOfHaloKernel) {
  const std::array others{kA10, kT4, kRtx5090, kA100, kL4};
  side_by_side(2 * halo_kinds().size(), [&](uint64_t i) {
    const HaloKind& kind = halo_kinds()[i / 2];
    Target target = i % 2 == 0 || kind.needs_wgmma ? kH100 : others[i / 2 % others.size()];
    target.workspace_limit = kind.workspace_limit;
    for (uint64_t seed = 0;; ++seed) {
      const Problem problem = problem_of(random_case(seed, kind.space));
      if (const auto plan = any_halo_plan(problem, target, seed, kind.wanted))
        return expect_compiles(make_halo_kernel(problem, target, *plan)->program());
    }
  });
}

TEST_F(CudaCompile, UnsignedInputBySignedWeightsOnHopper) {
  const Case c{.x = {2, 64, 20, 20}, .w = {64, 64, 3, 3}, .dtype = DType::uint8};
  const cuda::Program program = kernel_of("halo:wgmma", problem_of(c), kH100)->program();
  EXPECT_NE(program.constants.find("u8.s8"), std::string::npos);
  expect_compiles(program);
}

TEST_F(CudaCompile, ACapForbidsLaterInstructions) {
  cuda::Program program =
      kernel_of("general:cuda", problem_of(bare_float_case()), cuda::capped_target(kH100, "sm_86"))->program();
  EXPECT_NE(cuda::compile(program).log.find("for 'sm_90'"), std::string::npos);
  program.constants += "__global__ void later() { asm volatile(\"griddepcontrol.wait;\"); }\n";
  EXPECT_THROW(cuda::compile(program), Error);
}

TEST(CudaCodeTarget, AnOlderCompilerFallsBackToTheSameMajorOrToPtx) {
  const std::vector<int> known{75, 80, 86, 87, 89, 90, 100, 101, 120};  // NVRTC 12.8's
  const auto options = [&](const Target& target) {
    const cuda::CodeTarget code = cuda::code_target({"cuda/conv/general.cu", DType::float16, target}, known);
    EXPECT_EQ(code.ptx, code.options[0].starts_with("-arch=compute_"));
    return cat(code.options[0], code.options.size() > 1 ? code.options[1].substr(code.options[1].rfind('=')) : "");
  };
  for (const auto& [capability, expected] : {std::pair{87, "sm_87"},
                                             {88, "sm_80"},
                                             {90, "sm_90a"},
                                             {103, "sm_100"},
                                             {110, "compute_101"},
                                             {121, "sm_120"},
                                             {130, "compute_120"}})
    EXPECT_EQ(options({1, capability}), cat("-arch=", expected));
  EXPECT_EQ(options(cuda::capped_target(kH100, "sm_75")), "-arch=sm_75=sm_90");
  EXPECT_EQ(options(cuda::capped_target(kH100, "sm_120")), "-arch=sm_90");
  EXPECT_EQ(options(cuda::capped_target({1, 121}, "sm_86")), "-arch=sm_86=sm_120");
  EXPECT_EQ(options(cuda::capped_target({1, 110}, "sm_86")), "-arch=compute_86");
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
