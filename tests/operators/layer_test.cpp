// The operators that manage their own memory.
#include <thread>

#include "support/errors.hpp"
#include "support/trial.hpp"
#include "tilefold/conv.hpp"

namespace tilefold::testing {
namespace {

const CaseSpace kSmall{.most_flops = 1e6};

TEST(Operators, OneCallMatchesTheReference) {
  for (uint64_t seed = 0; seed < 30; ++seed) {
    const Case c = random_case(seed, kSmall);
    const Trial trial(c);
    (c.op == Operator::conv ? conv : conv_transpose)(trial.tensors(), c.options, {});
    EXPECT_TRUE(trial.verify());
  }
}

TEST(Operators, AnEmptyBatchIsValidAndTouchesNothing) {
  const Case c{.x = {1, 3, 8, 8}, .w = {5, 3, 3, 3}};
  const Trial trial(c);
  ConvTensors tensors = trial.tensors();
  const Conv layer(tensors.w, tensors.bias);
  tensors.x = {nullptr, {DType::float32, {0, 3, 8, 8}}};
  tensors.y = {nullptr, layer.output_desc(tensors.x)};
  EXPECT_EQ(tensors.y.shape, (Dims{0, 5, 6, 6}));
  EXPECT_NO_THROW(conv(tensors));
  EXPECT_NO_THROW(layer.run(tensors.x, tensors.y));
  tensors.x.shape[1] = 4;
  EXPECT_TRUE(refuses([&] { conv(tensors); }, "needs 3 input channels"));
}

TEST(Layer, OutlivesTheCallersWeights) {
  for (uint64_t seed = 30; seed < 60; ++seed) {
    const Case c = random_case(seed, kSmall);
    std::optional<Trial> gone(std::in_place, c);
    const Layer layer(c.op, gone->tensors(), c.options);
    gone->w().fill([] { return 0.0; });
    const Trial trial(c);
    gone.reset();
    layer.run(trial.tensors().x, trial.tensors().y, trial.tensors().residual);
    EXPECT_TRUE(trial.verify());
  }
}

TEST(Layer, RefusesBadOptionsBeforeItSeesAnInput) {
  const Trial trial({.x = {1, 3, 8}, .w = {6, 3, 3}});
  EXPECT_TRUE(refuses([&] { Conv(trial.tensors().w, {}, {.groups = 4}); }, "groups is 4"));
  EXPECT_TRUE(refuses([&] { Conv(trial.tensors().w, {}, {.algorithm = "fastest"}); }, "algorithm is \"fastest\""));
  EXPECT_TRUE(refuses([&] { ConvTranspose(trial.tensors().w, trial.tensors().bias); }, "bias has shape (6)"));
}

TEST(Layer, RunsInAWorkspaceOfTheCallers) {
  const Case c{.x = {1, 16, 20, 20}, .w = {16, 16, 3, 3}, .x_layout = Layout::channels_first};
  const Trial trial(c);
  const ConvTensors& tensors = trial.tensors();
  const Conv layer(tensors.w, tensors.bias);
  const GuardedBytes workspace(kCpu, layer.plan(tensors.x, tensors.y).info().workspace_bytes, Edge::end);
  layer.run(tensors.x, tensors.y, {}, {}, workspace.buffer());
  EXPECT_TRUE(trial.verify());
}

TEST(Layer, RunsFromManyThreadsOnChangingShapesAndLayouts) {
  const Case base{.op = Operator::conv_transpose, .x = {1, 16, 4, 4}, .w = {16, 8, 4, 4}, .options = {.stride = {2}}};
  const Trial weights(base);
  const ConvTranspose layer(weights.tensors().w, weights.tensors().bias, base.options);
  std::vector<std::jthread> threads;
  for (int thread = 0; thread < 6; ++thread) {
    threads.emplace_back([&, thread] {
      for (int step = 0; step < 8; ++step) {
        // The seed and the weights' shape are those of `base`, and so the weights are too.
        Case c = base;
        c.x = {1 + step % 2, 16, 1 + step, 2 + thread % 3 * 4};
        c.x_layout = c.y_layout = thread % 2 == 0 ? Layout::channels_last : Layout::channels_first;
        const Trial trial(c);
        layer.run(trial.tensors().x, trial.tensors().y);
        EXPECT_TRUE(trial.verify());
      }
    });
  }
}

}  // namespace
}  // namespace tilefold::testing
