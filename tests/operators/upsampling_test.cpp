// Nearest upsampling in a convolution. The reference repeats the input, and knows nothing of summed taps.
#include "cuda/conv/tap_sums.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "measure/job.hpp"
#include "support/backward_trial.hpp"
#include "support/errors.hpp"
#include "support/locality.hpp"

namespace tilefold::testing {
namespace {

Case upsampling_case(uint64_t seed) {
  CaseSpace space;
  space.dtypes.push_back(DType::float64);
  space.strides = {1};
  space.longest = {40, 12, 5};
  space.most_flops = 2e5;
  if (seed % 8 == 0) space.blocks = {4, 16};
  for (std::mt19937_64 random(seed);;) {
    Case c = random_case(random(), space);
    if (c.op != Operator::conv) continue;
    for (int i = 2; i < (seed % 3 == 0 ? 3 : c.x.size()); ++i) c.options.upsample.push_back(1 + random() % 3);
    return c;
  }
}

TEST(Upsampling, RandomLayersMatchTheReference) {
  for (uint64_t seed = 0; seed < 200; ++seed) ASSERT_TRUE(passes(upsampling_case(seed)));
}

TEST(Upsampling, RandomLayersMatchTheReferenceOnCuda) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  for (uint64_t seed = 0; seed < 24; ++seed) {
    Case c = upsampling_case(seed);
    c.options.algorithm = seed % 4 == 0 ? "" : "general:cuda";
    ASSERT_TRUE(passes(c, kGpu));
  }
}

void expect_locality(Device device, uint64_t seeds) {
  for (uint64_t seed = 0; seed < seeds; ++seed) {
    const Case c = upsampling_case(seed);
    if (c.c0 != 0 || c.dtype == DType::float64) continue;
    for (const Damage damage : {Damage::nan, static_cast<Damage>(seed % kDamages)})
      EXPECT_TRUE(LocalityTrial(c, LocalPass::forward, damage, device).passes());
  }
}

TEST(Upsampling, AnOutputDependsOnItsOwnWindowAlone) { expect_locality(kCpu, 100); }

TEST(Upsampling, AnOutputDependsOnItsOwnWindowAloneOnCuda) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  expect_locality(kGpu, 12);
}

TEST(Upsampling, TheDeviceSourceCompiles) {
  if (const std::string reason = cuda::nvrtc_unavailable_reason(); !reason.empty()) GTEST_SKIP() << reason;
  for (const DType dtype : {DType::float32, DType::float16, DType::bfloat16, DType::float64})
    EXPECT_FALSE(cuda::compile(cuda::tap_sums_program(dtype, {132, 90})).cubin.empty());
}

TEST(Upsampling, DoublingTakesFourMultipliesForNine) {
  const Case c{.x = {1, 1, 8, 8}, .w = {1, 1, 3, 3}, .options = {.padding = {1}, .upsample = {2}}};
  const Problem problem = make_problem(c.op, describe(c), c.options);
  EXPECT_EQ(problem.out_pixels(), 256);
  EXPECT_EQ(problem.flops(), 2 * 4 * 256);
}

TEST(Upsampling, TheTestbedThatTuningUsesKnowsTheRightResult) {
  const Case c{.x = {1, 4, 6, 6}, .w = {4, 4, 3, 3}, .options = {.padding = {1}, .upsample = {2}}};
  const auto job = forward_job({c.op, describe(c), c.options});
  EXPECT_LT(Testbed(job->scene()).measure(job->enter(""), 1e-6).deviation.norm, 1e-5);
}

TEST(Upsampling, RefusesWhatItCannotServe) {
  const auto plan = [](const ConvOptions& options, Operator op = Operator::conv, DType dtype = DType::float32) {
    return [=] {
      const TensorDesc x(dtype, {1, 2, 4, 4}), w(dtype, {2, 2, 3, 3});
      Plan(op, {{nullptr, x}, {nullptr, w}, {nullptr, output_desc(op, x, w, options)}}, options);
    };
  };
  EXPECT_TRUE(refuses(plan({.upsample = {0}}), "upsample is (0), but must be from 1"));
  EXPECT_TRUE(refuses(plan({.upsample = {2, 2, 2}}), "one for each of 2 spatial axes"));
  EXPECT_TRUE(refuses(plan({.stride = {1, 2}, .upsample = {2}}), "stride is (1, 2), but must be 1"));
  EXPECT_TRUE(refuses(plan({.upsample = {2}}, Operator::conv_transpose), "only conv takes it"));
  EXPECT_TRUE(refuses(plan({.upsample = {1 << 30, 1}}), "an upsampled extent may be at most"));
  EXPECT_TRUE(refuses(plan({.upsample = {2}}, Operator::conv, DType::int8), "w is int8", ErrorCode::invalid_type));
  const Case c{.x = {1, 2, 4}, .w = {2, 2, 3}, .options = {.upsample = {2}}};
  EXPECT_TRUE(refuses([&] { conv_backward(BackwardTrial(c).tensors(), c.options); }, "has no backward pass",
                      ErrorCode::unsupported));
}

}  // namespace
}  // namespace tilefold::testing
