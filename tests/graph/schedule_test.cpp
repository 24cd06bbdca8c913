// What the planner makes of the blocks that decoders are built from. No device is involved.
#include "graph/schedule.hpp"

#include <gtest/gtest.h>

#include "graph/compose.hpp"
#include "graph/memory_plan.hpp"
#include "graph/merging/tail.hpp"
#include "support/errors.hpp"
#include "support/graph_cases.hpp"

namespace tilefold::testing {
namespace {

using graph::Function;
using graph::Id;
using Words = std::vector<std::string>;

class GraphSchedule : public ::testing::Test {
 protected:
  static constexpr DType kType = DType::float16;

  Id tensor(const Dims& shape) { return g_.input(kType, shape, graph::dense_strides(shape, shape.size() > 1 ? 1 : 0)); }
  Id vector(Id x) { return graph::per_channel(g_, tensor({g_[x].shape[1]}), g_[x].shape.size()); }
  Id add(Id a, Id b) { return g_.apply(Function::add, {a, b}, kType); }
  Id activate(Id x, ActivationKind kind) { return g_.activate(x, {kind, 0.1F}, kType); }

  Id conv(Id x, int64_t channels, int64_t padding = 1) {
    Dims w{channels, g_[x].shape[1]};
    while (w.size() < g_[x].shape.size()) w.push_back(3);
    return g_.convolve(Operator::conv, x, tensor(w), tensor({channels}), {.padding = {padding}}, kType);
  }

  graph::Schedule plan(const std::vector<Id>& nodes) {
    std::vector<graph::Output> outputs;
    outputs.reserve(nodes.size());
    for (const Id id : nodes) outputs.push_back({id, kType});
    return graph::make_schedule(g_, outputs);
  }

  static Words words_of(const graph::Schedule& schedule) {
    Words all;
    for (const graph::Step& step : schedule.steps)
      all.push_back((step.index() == 0 ? "conv: " : "pass: ") + graph::describe(step));
    return all;
  }
  Words steps(const std::vector<Id>& nodes) { return words_of(plan(nodes)); }

  graph::Schedule with_tails(const std::vector<Id>& nodes) {
    graph::Schedule schedule = plan(nodes);
    graph::take_tails(schedule, graph::find_tails(schedule));
    return schedule;
  }

  static int64_t peak_of(const graph::Schedule& schedule) {
    return graph::plan_memory(schedule, std::vector<int64_t>(schedule.steps.size()), graph::Pool::blocks).peak_bytes;
  }

  Id wave(Id x) { return add(x, g_.apply(Function::sin, {g_.apply(Function::multiply, {x, vector(x)})})); }

  graph::Graph g_;
};

TEST_F(GraphSchedule, AVocoderBlockIsTwoConvolutionsAndNoPass) {
  const Id x = tensor({2, 32, 100});
  const Id inner = conv(activate(x, ActivationKind::leaky_relu), 32);
  const Id y = add(conv(activate(inner, ActivationKind::leaky_relu), 32), x);
  EXPECT_EQ(steps({y}), (Words{"conv: leaky_relu before, leaky_relu", "conv: residual"}));
}

TEST_F(GraphSchedule, ABatchNormBecomesOneSmallPassAndAScale) {
  const Id y = conv(tensor({2, 16, 20, 20}), 32);
  const Id normed = graph::normalize(g_, y, vector(y), vector(y), 1e-5F, {vector(y), vector(y)}, kType);
  const Id result = activate(normed, ActivationKind::relu);
  EXPECT_EQ(steps({result}), (Words{"pass: arithmetic", "conv: scale, relu"}));
  EXPECT_EQ(std::get<graph::Pass>(plan({result}).steps[0]).extents, Dims{32});
}

TEST_F(GraphSchedule, ZeroPaddingAndNearestUpsamplingGoIntoTheConvolution) {
  Id x = tensor({1, 16, 8, 8});
  for (const int axis : {2, 3}) x = g_.remap(x, axis, 16, {1, 0, 2});
  for (const int axis : {2, 3}) x = graph::pad(g_, x, axis, 2, 0, graph::Edge::fill, 0);
  const graph::Schedule schedule = plan({conv(x, 16, 0)});
  ASSERT_EQ(schedule.steps.size(), 1);
  const ConvOptions& options = std::get<graph::ConvStep>(schedule.steps[0]).options;
  EXPECT_EQ(options.upsample, (Dims{2, 2}));
  EXPECT_EQ(options.padding, (Dims{2, 2}));
  EXPECT_EQ(options.padding_end, (Dims{0, 0}));
}

TEST_F(GraphSchedule, ASumIsStoredByThePassThatTakesItsStatistics) {
  const Id x = add(tensor({1, 32, 20, 20}), tensor({1, 32, 20, 20}));
  Id h = activate(graph::standardize(g_, x, 12, 4, 1e-5F, {vector(x), vector(x)}, kType), ActivationKind::silu);
  h = graph::pad(g_, h, 3, 1, 1, graph::Edge::reflect, 0);
  h = graph::pad(g_, h, 2, 1, 1, graph::Edge::reflect, 0);
  EXPECT_EQ(steps({add(conv(h, 32, 0), x)}),
            (Words{"pass: statistics, arithmetic", "pass: index map, arithmetic, silu", "conv: residual"}));
}

TEST_F(GraphSchedule, ANormOverTheChannelsIsOnePass) {
  const Id x = conv(tensor({1, 96, 4, 10, 10}), 96);
  const Id h =
      graph::normalize(g_, x, std::nullopt, graph::mean_square(g_, x, 2), 1e-6F, {vector(x), std::nullopt}, kType);
  EXPECT_EQ(steps({conv(h, 96)}), (Words{"conv: ", "pass: statistics, arithmetic", "conv: "}));
}

TEST_F(GraphSchedule, ConvolutionsWriteStraightIntoASkipConnectionsConcatenation) {
  const Id skip = conv(tensor({1, 8, 20, 20}), 16);
  EXPECT_EQ(steps({conv(g_.concat({conv(skip, 24), skip}, 1), 8)}), Words(3, "conv: "));
}

TEST_F(GraphSchedule, ADenseBlockGrowsInOneBuffer) {
  std::vector<Id> parts{conv(tensor({1, 8, 20, 20}), 16)};
  for (int i = 0; i < 4; ++i) parts.push_back(conv(g_.concat(parts, 1), 8));
  EXPECT_EQ(steps({parts.back()}), Words(5, "conv: "));
}

TEST_F(GraphSchedule, FramesFoldedIntoTheBatchAreStrides) {
  const Id x = conv(tensor({2, 16, 3, 8, 8}), 16);
  const Dims dense = graph::dense_strides(g_[x].shape);
  const Id moved = g_.view(x, dense, {2, 3, 16, 8, 8}, {dense[0], dense[2], dense[1], dense[3], dense[4]});
  EXPECT_EQ(steps({conv(g_.reshape(moved, {6, 16, 8, 8}), 16)}), Words(2, "conv: "));
}

TEST_F(GraphSchedule, AChainHoldsTwoTensorsAndReusesTheirBlocks) {
  Id x = tensor({1, 32, 64, 64});
  for (int i = 0; i < 10; ++i) x = activate(conv(x, 32), ActivationKind::relu);
  const graph::MemoryPlan memory = graph::plan_memory(plan({x}), std::vector<int64_t>(10), graph::Pool::blocks);
  EXPECT_EQ(graph::plan_memory(plan({x}), std::vector<int64_t>(10), graph::Pool::arena).arena_bytes, 2 * g_[x].bytes());
  EXPECT_EQ(memory.peak_bytes, 2 * g_[x].bytes());
  EXPECT_EQ(memory.block_bytes.size(), g_.inputs() + 3);
}

TEST_F(GraphSchedule, ResidualUnitsWithTailsHaveNoPassAndNoHigherPeak) {
  Id x = conv(tensor({2, 32, 100}), 32);
  for (int unit = 0; unit < 2; ++unit) x = add(conv(wave(conv(wave(x), 32)), 32), x);
  const Id y = conv(wave(x), 8);
  EXPECT_EQ(words_of(with_tails({y})),
            (Words{"conv: arithmetic, two outputs", "conv: arithmetic", "conv: residual, arithmetic, two outputs",
                   "conv: arithmetic", "conv: residual, arithmetic", "conv: "}));
  EXPECT_LE(peak_of(with_tails({y})), peak_of(plan({y})));
}

TEST_F(GraphSchedule, ATailNeverRaisesThePeak) {
  const Id y = conv(conv(tensor({2, 32, 100}), 256), 32);
  EXPECT_EQ(graph::find_tails(plan({y, conv(wave(y), 32)})).size(), 1);
  const std::vector outputs{y, conv(wave(y), 32)};
  EXPECT_EQ(words_of(with_tails(outputs)), steps(outputs));
}

TEST_F(GraphSchedule, ATailReadsOnlyItsOwnElementAndVectors) {
  const Id y = conv(tensor({2, 32, 100}), 32);
  const auto gated = [&](Id gate) { return g_.apply(Function::maximum, {y, gate}, kType); };
  EXPECT_EQ(graph::find_tails(plan({conv(gated(vector(y)), 32)})).size(), 1);
  for (const Id gate : {tensor({2, 32, 100}), tensor({2, 32, 1}), tensor({1, 1, 100}), g_.remap(y, 2, 100, {-1, 99})})
    EXPECT_TRUE(graph::find_tails(plan({conv(gated(gate), 32)})).empty());
}

TEST_F(GraphSchedule, ACropOfATransposedConvolutionIsPadding) {
  const Id y =
      g_.convolve(Operator::conv_transpose, tensor({2, 16, 50}), tensor({16, 8, 8}), {}, {.stride = {4}}, kType);
  const Dims strides = graph::dense_strides(g_[y].shape);
  const auto crop = [&](int64_t first) { return g_.view(y, strides, {2, 8, 200}, strides, first); };
  const auto options = [&](Id a, Id b) { return std::get<graph::ConvStep>(plan({add(a, b)}).steps[0]).options; };
  EXPECT_EQ(options(crop(1), crop(1)).padding, Dims{1});
  EXPECT_EQ(options(crop(1), crop(1)).padding_end, Dims{3});
  EXPECT_TRUE(options(crop(1), crop(2)).padding.empty());
}

TEST_F(GraphSchedule, ALongChainIsCutIntoPassesOfBoundedSize) {
  Id x = tensor({1, 8, 50});
  for (int i = 0; i < 3000; ++i) x = add(activate(x, ActivationKind::tanh), vector(x));
  for (const graph::Step& step : plan({x}).steps) EXPECT_LT(std::get<graph::Pass>(step).values.size(), 400);
}

TEST_F(GraphSchedule, BadNodesAreRefusedByName) {
  const Id x = tensor({1, 8, 5});
  EXPECT_TRUE(refuses([&] { add(x, tensor({1, 8, 4})); }, "must broadcast"));
  EXPECT_TRUE(refuses([&] { g_.view(x, {40, 5, 1}, {41}, {1}); }, "must stay within 40 elements"));
  EXPECT_TRUE(refuses([&] { graph::pad(g_, x, 2, 5, 0, graph::Edge::reflect, 0); }, "a reflection reaches from -5"));
  EXPECT_TRUE(refuses([&] { g_.statistic(x, graph::Moment::mean, 4, 3); }, "group is 3"));
  EXPECT_TRUE(refuses([&] { g_.concat({x, 99}, 1); }, "a node is 99"));
}

}  // namespace
}  // namespace tilefold::testing
