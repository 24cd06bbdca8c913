// The testbed, and tuning from the search to the next call's choice. No test depends on which algorithm is faster.
#include "measure/tune.hpp"

#include "dispatch/tuning.hpp"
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
  const auto job = forward_job({c.op, describe(c, device), c.options});
  const Measurement measured = Testbed(job->scene()).measure(job->enter(""), kBrief);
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

std::unique_ptr<Job> tuned_job(const ConvOptions& options = {}) {
  return forward_job({kTunedCase.op, describe(kTunedCase), options});
}

// Every pass of every operator.
std::vector<std::unique_ptr<Job>> every_job(Device device) {
  std::vector<std::unique_ptr<Job>> jobs;
  for (const Operator op : {Operator::conv, Operator::conv_transpose}) {
    const Case c{.op = op, .x = {2, 8, 9, 7}, .w = {8, 8, 3, 2}, .options = {.stride = {2}}};
    for (const auto job_of : {forward_job, input_gradient_job, weight_gradient_job})
      jobs.push_back(job_of({c.op, describe(c, device), c.options}, {}));
  }
  const TensorDesc x(DType::float32, {2, 8, 5, 6}, MemoryFormat::channels_last, device);
  for (const CarafePass pass : {CarafePass::forward, CarafePass::input_gradient, CarafePass::mask_gradient})
    jobs.push_back(carafe_job(pass, describe_carafe(x, {}, MemoryFormat::channels_last), {}));
  NormProblem norm = make_norm_problem(x, x.dtype, x.dtype, 4, 1e-5F);
  jobs.push_back(norm_job(norm));
  norm.backward = true;
  jobs.push_back(norm_job(norm));
  return jobs;
}

void measure_every_pass(Device device) {
  for (const auto& job : every_job(device)) {
    const Testbed testbed(job->scene());
    Entrant entrant = job->enter("");
    EXPECT_GT(testbed.measure(entrant, kBrief).seconds, 0) << job->key().layer;
    entrant.run = [](const auto&...) {};
    EXPECT_TRUE(refuses([&] { (void)testbed.measure(entrant, 0); }, "wrong result", ErrorCode::unsupported));
  }
}

TEST(Testbed, ChecksAndTimesEveryPass) { measure_every_pass(kCpu); }

TEST(Testbed, ChecksAndTimesEveryPassOnTheGpu) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  measure_every_pass(kGpu);
}

TEST(Testbed, RefusesToTimeAWrongResult) {
  const Testbed testbed(tuned_job()->scene());
  const Entrant scaled = tuned_job({.output_scale = 1.001F})->enter("");
  EXPECT_TRUE(refuses([&] { (void)testbed.measure(scaled, kBrief); }, "wrong result", ErrorCode::unsupported));
}

TEST(Testbed, SeesAnOutputThatOnlyAnEarlierPlanWrote) {
  struct Forgetful final : Executor {
    [[nodiscard]] int concurrency() const override { return 2; }  // a single job would run on the caller
    void run(int count, Job job, void* state) override {
      for (int i = 0; working && i < count; ++i) job(state, i);
    }
    bool working = true;
  } executor;
  const Testbed testbed(tuned_job()->scene(), {&executor});
  const Entrant plan = tuned_job()->enter("reference");
  EXPECT_GT(testbed.measure(plan, kBrief).seconds, 0);
  executor.working = false;
  EXPECT_TRUE(refuses([&] { (void)testbed.measure(plan, kBrief); }, "the error is inf", ErrorCode::unsupported));
}

TEST(Testbed, RefusesALayerLargerThanMemory) {
  const Case c{.x = {1, 1, 1 << 21, 1 << 21}, .w = {1, 1, 1, 1}};
  EXPECT_TRUE(refuses(
      [&] {
        Testbed(forward_job({c.op, describe(c), {}})->scene());
      },
      "this machine has", ErrorCode::out_of_memory));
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
  EXPECT_EQ(result.all.size(), tuned_job()->usable().size());
  for (const Timing& timing : result.all) {
    EXPECT_EQ(timing.failure, "") << timing.algorithm;
    EXPECT_GE(timing.seconds * 1.021, result.tuned.seconds) << timing.algorithm;
  }
  EXPECT_EQ(chosen(), result.tuned.algorithm);
  ASSERT_EQ(read_tuning_file(to_path(path_)).size(), 1U);
  EXPECT_EQ(read_tuning_file(to_path(path_)).begin()->second.algorithm, result.tuned.algorithm);
}

TEST_F(Tune, CallsFollowTheFileInUse) {
  const std::string untuned = chosen();
  record_tuning(tuned_job()->key(), {"reference", 1});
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

TEST_F(Tune, EveryPassHasAnEntryOfItsOwnAndFollowsIt) {
  const auto jobs = every_job(kCpu);
  for (const auto& job : jobs) {
    const std::string winner = tune(*job, kBrief).tuned.algorithm, last = job->explain().back().name;
    EXPECT_EQ(job->enter("").info.name, winner);
    record_tuning(job->key(), {last, 1});
    EXPECT_EQ(job->enter("").info.name, last);
  }
  EXPECT_EQ(read_tuning_file(to_path(path_)).size(), jobs.size());
}

TEST_F(Tune, ABackwardPlanFollowsTheTuningOfBothGradients) {
  const Workload workload{kTunedCase.op, tensors_, {}};
  record_tuning(input_gradient_job(workload)->key(), {"reference", 1});
  record_tuning(weight_gradient_job(workload)->key(), {"wgrad:reference", 1});
  const ConvTensors& t = tensors_;
  const BackwardPlan plan(workload.op, {t.x, t.w, t.y, TensorView(nullptr, t.x), TensorView(nullptr, t.w)}, {});
  EXPECT_EQ(plan.input_gradient().value().name, "reference");
  EXPECT_EQ(plan.weight_gradient().value().name, "wgrad:reference");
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
