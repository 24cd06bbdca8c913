// The testbed, and tuning from the search to the next call's choice. No test depends on which algorithm is faster.
#include "operators/backends.hpp"
#include "measure/testbed.hpp"
#include "operators/tuning.hpp"
#include "support/errors.hpp"
#include "support/folder.hpp"
#include "support/trial.hpp"
#include "tilefold/conv.hpp"

namespace tilefold::testing {
namespace {

constexpr double kBrief = 1e-4;  // seconds
const Case kTunedCase{.x = {2, 8, 9, 9}, .w = {8, 8, 3, 3}, .residual = Residual::separate};

void measure_past_the_block(Device device) {
  const Case c{.x = {1, 8, 400, 400}, .w = {8, 8, 1, 1}, .options = {.stride = {8}}, .residual = Residual::separate};
  const Workload workload{c.op, describe(c, device), c.options};
  const Measurement measured = Testbed(workload).measure(Plan(c.op, workload.tensors, c.options), kBrief);
  EXPECT_GT(measured.deviation.norm, 0);
  EXPECT_LT(measured.deviation.norm, 1e-5);
  EXPECT_GT(measured.seconds, 0);
  EXPECT_GT(measured.pack_seconds, 0);
}

TEST(Testbed, ChecksAnInputLongerThanItsRandomBlock) { measure_past_the_block(kCpu); }

TEST(Testbed, ChecksAndTimesOnTheGpu) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  measure_past_the_block(kGpu);
}

TEST(Testbed, MeasuresAKernelWithoutAPlan) {
  const Testbed testbed({kTunedCase.op, describe(kTunedCase), {}});
  const Candidate candidate = choose(algorithms_for(DeviceKind::cpu), {testbed.problem(), {}});
  EXPECT_LT(testbed.measure(*candidate.kernel, kBrief).deviation.norm, 1e-5);
}

TEST(Testbed, RefusesToTimeAWrongResult) {
  const Testbed testbed({kTunedCase.op, describe(kTunedCase), {}});
  const Plan scaled(kTunedCase.op, describe(kTunedCase), {.output_scale = 1.001F});
  EXPECT_TRUE(refuses([&] { (void)testbed.measure(scaled, kBrief); }, "wrong result", ErrorCode::unsupported));
}

TEST(Testbed, SeesAnOutputThatOnlyAnEarlierPlanWrote) {
  struct Forgetful final : Executor {
    [[nodiscard]] int concurrency() const override { return 1; }
    void run(int count, Job job, void* state) override {
      for (int i = 0; working && i < count; ++i) job(state, i);
    }
    bool working = true;
  } executor;
  const Testbed testbed({kTunedCase.op, describe(kTunedCase), {}}, {&executor});
  const Plan plan(kTunedCase.op, describe(kTunedCase), {.algorithm = "reference"});
  EXPECT_GT(testbed.measure(plan, kBrief).seconds, 0);
  executor.working = false;
  EXPECT_TRUE(refuses([&] { (void)testbed.measure(plan, kBrief); }, "the error is inf", ErrorCode::unsupported));
}

TEST(Testbed, RefusesALayerLargerThanMemory) {
  const Case c{.x = {1, 1, 1 << 21, 1 << 21}, .w = {1, 1, 1, 1}};
  EXPECT_TRUE(refuses([&] { Testbed({c.op, describe(c), {}}); }, "this machine has", ErrorCode::out_of_memory));
}

class Tune : public ::testing::Test {
 protected:
  void SetUp() override { set_tuning_file(path_); }
  void TearDown() override { set_tuning_file(""); }
  [[nodiscard]] std::string chosen() const { return Plan(kTunedCase.op, tensors_, {}).info().name; }

  Folder folder_;
  std::string path_ = folder_.path("tuning.json");
  ConvTensors tensors_ = describe(kTunedCase);
};

TEST_F(Tune, KeepsAWinnerThatIsNoSlowerThanTheUntunedChoice) {
  const std::string untuned = chosen();
  const TuneResult result = tune(kTunedCase.op, tensors_, {}, {}, kBrief);
  EXPECT_EQ(result.untuned.algorithm, untuned);
  EXPECT_LE(result.tuned.seconds, result.untuned.seconds);
  EXPECT_EQ(result.all.size(), usable_plans({kTunedCase.op, tensors_, {}}).size());
  for (const Timing& timing : result.all) {
    EXPECT_EQ(timing.failure, "") << timing.algorithm;
    EXPECT_GE(timing.seconds * 1.021, result.tuned.seconds) << timing.algorithm;
  }
  EXPECT_EQ(chosen(), result.tuned.algorithm);
  ASSERT_EQ(read_tuning_file(path_).size(), 1U);
  EXPECT_EQ(read_tuning_file(path_).begin()->second.algorithm, result.tuned.algorithm);
}

TEST_F(Tune, CallsFollowTheFileInUse) {
  const std::string untuned = chosen();
  record_tuning(make_request(kTunedCase.op, tensors_, {}, {}), {"reference", 1});
  EXPECT_EQ(chosen(), "reference");
  EXPECT_EQ(Plan(kTunedCase.op, tensors_, {.algorithm = untuned}).info().name, untuned);
  set_tuning_file("");
  EXPECT_EQ(chosen(), untuned);
  set_tuning_file(path_);
  EXPECT_EQ(chosen(), "reference");
  EXPECT_TRUE(refuses([&] { set_tuning_file(folder_.write("bad.json", "{")); }, "bad.json"));
  EXPECT_EQ(chosen(), "reference");
  EXPECT_EQ(tune(kTunedCase.op, tensors_, {}, {}, kBrief).untuned.algorithm, untuned);
}

TEST_F(Tune, TakesAnyViewsAndLeavesThemAlone) {
  for (uint64_t seed = 0; seed < 10; ++seed) {
    const Case c = random_case(seed, {.most_flops = 2e5});
    const Trial trial(c);
    ASSERT_TRUE(trial.run(Plan(c.op, trial.tensors(), c.options)));
    const std::vector<double> before = trial.y().values();
    for (const Timing& timing : tune(c.op, trial.tensors(), c.options, {}, kBrief).all) {
      EXPECT_EQ(timing.failure, "") << timing.algorithm << "; " << c;
    }
    EXPECT_TRUE(trial.y().values() == before);
    EXPECT_TRUE(trial.run(Plan(c.op, trial.tensors(), c.options)) && trial.verify());
  }
}

TEST_F(Tune, EveryAlgorithmTakesFloat32WeightsBeside16BitTensors) {
  for (uint64_t seed = 0; seed < 8; ++seed) {
    Case c = random_case(seed, {.dtypes = {DType::float16, DType::bfloat16}, .most_flops = 2e5});
    c.options.precision = c.dtype == DType::float16 ? Precision::fp16 : Precision::bf16;
    ConvTensors tensors = describe(c);
    tensors.w.dtype = DType::float32;
    for (const Timing& timing : tune(c.op, tensors, c.options, {}, kBrief).all)
      EXPECT_EQ(timing.failure, "") << timing.algorithm << "; " << c;
  }
}

TEST_F(Tune, AScaleThatTakesRandomDataOutOfRangeIsNoFailure) {
  const ConvTensors half = describe({.x = {1, 8, 9}, .w = {8, 8, 3}, .dtype = DType::float16});
  for (const float scale : {1e5F, 1e-6F}) {
    for (const Timing& timing : tune(Operator::conv, half, {.output_scale = scale}, {}, kBrief).all)
      EXPECT_EQ(timing.failure, "") << timing.algorithm << " at " << scale;
  }
}

TEST_F(Tune, ALayerThatHasRunTakesUpItsTuning) {
  const Trial trial(kTunedCase);
  const ConvTensors& tensors = trial.tensors();
  const Conv layer(tensors.w, tensors.bias);
  layer.run(tensors.x, tensors.y, tensors.residual);
  const TuneResult result = layer.tune(tensors.x, tensors.y, {}, kBrief);
  EXPECT_EQ(layer.plan(tensors.x, tensors.y, tensors.residual).info().name, result.tuned.algorithm);
  trial.reset();
  layer.run(tensors.x, tensors.y, tensors.residual);
  EXPECT_TRUE(trial.verify());
}

TEST_F(Tune, RefusesWhatItCannotTuneOrKeep) {
  EXPECT_TRUE(refuses([&] { tune(kTunedCase.op, tensors_, {.algorithm = "reference"}); }, "a pinned layer"));
  EXPECT_TRUE(refuses([&] { tune(kTunedCase.op, tensors_, {}, {}, -1); }, "seconds is -1"));
  EXPECT_TRUE(refuses([&] { tune(kTunedCase.op, describe({.x = {0, 1, 4}, .w = {1, 1, 1}}), {}); }, "an empty batch"));
  folder_.write("tuning.json", "{\"version\": 1,");
  EXPECT_TRUE(refuses([&] { tune(kTunedCase.op, tensors_, {}); }, "is left as it is"));
  EXPECT_EQ(folder_.read("tuning.json"), "{\"version\": 1,");
}

}  // namespace
}  // namespace tilefold::testing
