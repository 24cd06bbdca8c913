// The packed copies of a layer's weights are shared, bounded, and never older than the weights.
#include "operators/packed_weights.hpp"

#include <gtest/gtest.h>

#include <vector>

namespace tilefold::testing {
namespace {

using Source = PackedWeights::Source;

// A 1x1 layer on one pixel of ones, so each output is the sum of its row of weights and its bias.
struct Sums {
  explicit Sums(int64_t channels) : x(channels, 1), w(channels * channels, 1), bias(channels), y(channels) {
    const TensorDesc pixel(DType::float32, {1, channels, 1});
    tensors = {{x.data(), pixel},
               {w.data(), {DType::float32, {channels, channels, 1}}},
               {y.data(), pixel},
               ConstTensorView(bias.data(), {DType::float32, {channels}})};
  }

  [[nodiscard]] Plan plan() const { return {Operator::conv, tensors, {}}; }
  float run(PackedWeights& packed, const PackedWeights::Use& use = {}) {
    packed.run(plan(), tensors, {}, use);
    return y.back();
  }

  std::vector<float> x, w, bias, y;
  ConvTensors tensors;
};

Allocator counting(int& count) {
  return [&count](Device device, size_t bytes) {
    ++count;
    return Memory(device, bytes);
  };
}

TEST(PackedWeights, WatchedOnesArePackedAgainOnlyAfterAChange) {
  Sums layer(100);
  PackedWeights packed(Source::watched);
  int packs = 0;
  PackedWeights::Use use{.allocator = counting(packs)};
  EXPECT_EQ(layer.run(packed, use), 100);
  EXPECT_EQ(layer.run(packed, use), 100);
  EXPECT_EQ(packs, 1);
  for (size_t i = 1; i < layer.w.size(); i += 2) layer.w[i] = 3;
  EXPECT_EQ(layer.run(packed, use), 200);
  layer.bias.back() = 7;
  EXPECT_EQ(layer.run(packed, use), 207);
  layer.w.back() = 4;
  ++use.version;
  EXPECT_EQ(layer.run(packed, use), 208);
  std::vector<float> moved = layer.w;
  moved.back() = 5;
  layer.tensors.w.data = moved.data();
  EXPECT_EQ(layer.run(packed, use), 209);
  EXPECT_EQ(packs, 5);
  EXPECT_EQ(packed.bytes(), layer.plan().info().packed_bytes);
  EXPECT_FALSE(packed.release());
  EXPECT_EQ(packed.bytes(), 0);
}

TEST(PackedWeights, TheLeastRecentlyUsedGoButNotFromUnderACall) {
  Sums layer(256);
  PackedWeights packed(Source::fixed);
  int packs = 0;
  const auto held = packed.get(layer.plan(), layer.tensors, {}, {"held"});
  for (int i = 0; i < 40; ++i) {
    EXPECT_EQ(layer.run(packed, {std::to_string(i)}), 256);
    EXPECT_EQ(layer.run(packed, {"often", 0, counting(packs)}), 256);
    EXPECT_LE(packed.bytes(), PackedWeights::kMostCopies * layer.w.size() * sizeof(float));
  }
  EXPECT_EQ(packs, 1);
  EXPECT_NE(packed.get(layer.plan(), layer.tensors, {}, {"held"})->data, held->data);
  const Memory workspace(Device{}, layer.plan().info().workspace_bytes);
  layer.y.back() = 0;
  layer.plan().run(layer.tensors, *held, workspace.buffer());
  EXPECT_EQ(layer.y.back(), 256);
}

TEST(PackAndRun, ReadsAllWeightsBeforeItWritesAnOutputOverThem) {
  Sums layer(1024);
  layer.tensors.y.data = &layer.w[layer.w.size() - layer.y.size()];
  pack_and_run(Plan(Operator::conv, layer.tensors, {.algorithm = "direct", .packs_every_call = true}), layer.tensors,
               {});
  EXPECT_EQ(layer.w.back(), 1024);
}

}  // namespace
}  // namespace tilefold::testing
