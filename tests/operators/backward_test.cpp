// The backward pass as a whole. tests/python/test_backward.py holds its float64 form against PyTorch's autograd.
#include "plan/backward.hpp"
#include "cpu/backend.hpp"
#include "support/backward_trial.hpp"
#include "support/errors.hpp"

namespace tilefold::testing {
namespace {

TEST(Backward, RandomLayersMatchTheReference) {
  CaseSpace space;
  space.most_flops = 2e6;
  for (uint64_t seed = 0; seed < 300; ++seed)
    ASSERT_TRUE(backward_passes(random_case(seed, space), kCpu, {seed % 5 != 0, seed % 7 != 0}));
}

// No forward call gives a convolution whose output ends before its input does.
TEST(Backward, EveryAlgorithmServesAnOutputThatGrewAtItsEnd) {
  for (const Dims& w : {Dims{8, 8, 1, 1}, Dims{8, 8, 3, 3}, Dims{8, 1, 3, 3}}) {
    for (const int64_t stride : {1, 2}) {
      Case c = without_epilogue({.op = Operator::conv_transpose,
                                 .x = {2, 8, 6, 7},
                                 .w = w,
                                 .options = {.stride = {stride}, .groups = 8 / w[1], .output_shape = {19, 22}}});
      const BackwardTrial trial(c, kCpu, {.dw = false});
      const Request request{make_backward_steps(c.op, trial.tensors(), c.options).input_gradient.value(), {}};
      for (const Algorithm& algorithm : cpu::algorithms()) {
        if (!ask(algorithm, request).kernel) continue;
        c.options.algorithm = algorithm.name;
        ASSERT_TRUE(trial.run(BackwardPlan(c.op, trial.tensors(), c.options)));
        ASSERT_TRUE(trial.verify()) << algorithm.name;
      }
    }
  }
}

TEST(Backward, AnEmptyBatchGivesZeros) {
  const Case c{.x = {0, 3, 5}, .w = {4, 3, 2}, .options = {.activation = {ActivationKind::relu}}};
  const BackwardTrial trial(c);
  ASSERT_TRUE(trial.run(BackwardPlan(c.op, trial.tensors(), c.options)));
  EXPECT_EQ(trial.values(), std::vector<double>(24 + 4, 0.0));
}

TEST(Backward, ReadsOnlyWhatItNeeds) {
  const Case c{.x = {1, 8, 9}, .w = {4, 8, 2}};
  const BackwardTrial only_dx(c, kCpu, {.dw = false}), only_dw(c, kCpu, {.dx = false});
  BackwardTensors tensors = only_dx.tensors();
  tensors.x.data = nullptr;
  conv_backward(tensors);
  EXPECT_TRUE(only_dx.verify());
  tensors = only_dw.tensors();
  tensors.w.data = nullptr;
  conv_backward(tensors);
  EXPECT_TRUE(only_dw.verify());
}

TEST(Backward, RefusesBadCallsAndWritesNothing) {
  const Case c{.x = {2, 4, 8}, .w = {4, 4, 1}, .residual = Residual::separate};
  const BackwardTrial trial(c);
  using Change = std::function<void(BackwardTensors&, ConvOptions&)>;
  const auto changed = [&](const Change& change) {
    return [&trial, change] {
      BackwardTensors tensors = trial.tensors();
      ConvOptions options;
      change(tensors, options);
      conv_backward(tensors, options);
    };
  };
  const std::vector<std::pair<Change, const char*>> bad{
      {[](auto& t, auto&) { t.dy.shape[2] = 7; }, "dy has shape (2, 4, 7), but needs the output's, (2, 4, 8)"},
      {[](auto& t, auto&) { t.dx->shape[0] = 1; }, "dx has shape (1, 4, 8), but needs x's"},
      {[](auto& t, auto&) { t.dbias->shape[0] = 3; }, "dbias has shape"},
      {[](auto& t, auto&) { t.dw->strides[0] = 0; }, "dw has shape (4, 4, 1) and strides"},
      {[](auto& t, auto&) { t.dw->data = nullptr; }, "dw has a null address"},
      {[](auto& t, auto&) { t.dx->data = t.dresidual->data; }, "must not overlap dx"},
      {[](auto& t, auto&) { t.x.data = t.dx->data; }, "must not overlap x"},
      {[](auto& t, auto&) { t.w.data = t.dw->data; }, "must not overlap w"},
      {[](auto&, auto& o) { o.activation = {ActivationKind::relu}; }, "y and preactivation are missing"},
      {[](auto& t, auto& o) { t.y = t.dy, o.activation = {ActivationKind::gelu}; }, "preactivation is missing"},
      {[](auto&, auto& o) { o.algorithm = "wgrad:none"; }, "for a weight gradient on cpu it must be one of wgrad:"},
      {[](auto& t, auto& o) { t.dx.reset(), o.algorithm = "none"; }, "algorithm is \"none\""},
      {[](auto&, auto& o) { o.layout = BlockedLayout::nc1hwc0; }, "gradients need plain tensors"}};
  for (const auto& [change, message] : bad) EXPECT_TRUE(refuses(changed(change), message));
  EXPECT_TRUE(
      refuses(changed([](auto& t, auto&) { t.dx->dtype = DType::float16; }), "dx is float16", ErrorCode::invalid_type));
  EXPECT_TRUE(refuses(changed([](auto& t, auto&) { t.w.dtype = DType::int8; }), "w is int8", ErrorCode::invalid_type));

  const BackwardPlan plan(c.op, trial.tensors(), c.options);
  std::vector<char> workspace(plan.workspace_bytes());
  BackwardTensors fewer = trial.tensors();
  fewer.dbias.reset();
  EXPECT_TRUE(refuses([&] { plan.run(fewer, {workspace.data(), workspace.size()}); }, "dbias is missing"));
  EXPECT_TRUE(refuses([&] { plan.run(trial.tensors(), {workspace.data(), workspace.size() - 1}); }, "workspace has"));
  EXPECT_TRUE(refuses(
      [&] {
        plan.run(trial.tensors(), {trial.tensors().dx->data, workspace.size()});
      },
      "workspace at"));
  for (const double value : trial.values()) ASSERT_TRUE(std::isnan(value));
}

}  // namespace
}  // namespace tilefold::testing
