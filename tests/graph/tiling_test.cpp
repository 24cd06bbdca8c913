// Tiled runs on either device against the reference, and the limits that they keep.
#include <algorithm>
#include <cmath>
#include <limits>
#include <map>
#include <random>

#include "core/integer.hpp"
#include "cpu/harness.hpp"
#include "cuda/support.hpp"
#include "graph/compose.hpp"
#include "graph/decoder_cases.hpp"
#include "graph/tiling/stages.hpp"
#include "graph/tiling/sweep.hpp"
#include "support/errors.hpp"
#include "support/noise.hpp"

namespace tilefold::testing {
namespace {

using graph::Id;

DType tiled_type(uint64_t seed) {
  return seed % 8 == 3 ? DType::float16 : seed % 8 == 6 ? DType::bfloat16 : DType::float32;
}

GraphCase tiled_case(uint64_t seed) {
  return (seed % 3 == 0 ? random_graph(seed, tiled_type(seed)) : random_decoder(seed, tiled_type(seed)));
}

// Any segments and any grids, whatever they cost.
graph::Schedule tiled_at_random(const GraphCase& c, uint64_t seed, Device device) {
  std::mt19937_64 random(seed);
  // Each kind of tile may compile kernels of its own on a GPU, where none run side by side.
  const size_t most_grids = device == kCpu ? 6 : 2, ways = device == kCpu ? 3 : 2;
  const auto any = [&](const std::vector<graph::Grid>& grids) {
    return graph::Tiling{grids[std::min({random() % (most_grids + 1), grids.size() - 1})],
                         static_cast<graph::Tiles>(random() % ways)};
  };
  const graph::Outline outline(c.graph, c.outputs);
  std::vector<graph::Segment> segments;
  for (int begin = 0; begin < outline.size(); begin = segments.back().end) {
    const int end = std::min(begin + 1 + static_cast<int>(random() % (1 + seed % 20)), outline.size());
    graph::Segment& segment = segments.emplace_back(graph::Segment{end, any(outline.grids_before(end))});
    for (int value = begin; value < end && outline.splits_statistics(segment.tiling.grid); ++value) {
      if (outline[value].moments > 0) segment.statistics.push_back(any(outline.grids_of_statistic(value)));
    }
  }
  return graph::make_schedule(outline, segments);
}

Runner limited(const GraphCase& c, int64_t bytes, Device device = kCpu) {
  return {c.graph, c.outputs, device, {}, {}, MemoryLimit{bytes}};
}

int64_t least_for(const GraphCase& c, Device device = kCpu) {
  return Runner(c.graph, c.outputs, device, {}, {}, MemoryLimit{.bytes = 0, .refuses = false}).memory().peak_bytes;
}

int64_t untiled_peak(const GraphCase& c, Device device = kCpu) {
  return limited(c, std::numeric_limits<int64_t>::max(), device).memory().peak_bytes;
}

std::vector<graph::Sweep> sweeps_of(const graph::Schedule& schedule) {
  std::vector<graph::Sweep> sweeps;
  for (const graph::Step& step : schedule.steps) {
    if (const auto* sweep = std::get_if<graph::Sweep>(&step)) sweeps.push_back(*sweep);
  }
  return sweeps;
}

size_t most_packed_bytes(const Runner& runner) {
  size_t most = 0;
  for (size_t step = 0; step < runner.schedule().steps.size(); ++step) {
    if (const AlgorithmInfo* info = runner.algorithm(step)) most = std::max(most, info->packed_bytes);
    if (const Runner* tile = runner.usual_tile(step)) most = std::max(most, most_packed_bytes(*tile));
  }
  return most;
}

GraphCase image_decoder(int64_t height, int64_t width, bool norms, graph::Edge edge = graph::Edge::fill,
                        int64_t batch = 1) {
  Layers layers(DType::float32);
  Id x = layers.same(layers.input({batch, 2, height, width}), 8, edge);
  for (int stage = 0; stage < 2; ++stage)
    x = layers.residual_block(layers.same(layers.upsample(x, 2), 8, edge), norms, edge);
  return layers.ending_in(layers.same(x, 1, edge));
}

GraphCase vocoder(int64_t frames) {
  Layers layers(DType::float32);
  Id x = layers.input({1, 16, frames});
  for (const int64_t channels : {64, 32})
    x = layers.residual_block(layers.conv(x, channels, {16}, {.stride = {8}, .padding = {4}}, Operator::conv_transpose),
                              false);
  return layers.ending_in(layers.same(x, 1));
}

void expect_limits_kept(const GraphCase& c, Device device, double bound) {
  const int64_t least = least_for(c, device), whole = untiled_peak(c, device);
  for (const int64_t bytes : {least, (least + whole) / 2}) {
    const Runner runner = limited(c, bytes, device);
    EXPECT_LE(runner.memory().peak_bytes, bytes);
    EXPECT_EQ(runner.memory().arena_bytes, 0);
    EXPECT_TRUE(runs_right(c, runner, bound)) << "within " << bytes;
  }
}

// Runs a graph of float32 with one output, on the same noise each time.
class PlainRun final : RunHost {
 public:
  PlainRun(const GraphCase& c, const Runner& runner, const Context& context) : runner_(runner) {
    std::vector<const void*> inputs;
    for (Id id = 0; id < c.graph.size(); ++id) {
      if (!c.graph[id].as<graph::Input>()) continue;
      std::vector<float>& values = blocks_[static_cast<int>(inputs.size())];
      values.resize(c.graph[id].elements());
      std::ranges::generate(values, [next = noise(id, 1, 0)]() mutable { return static_cast<float>(next()); });
      inputs.push_back(values.data());
    }
    Runner::Progress progress;
    runner.run(inputs, *this, context, progress);
  }

  [[nodiscard]] const std::vector<float>& output() const { return blocks_.at(runner_.schedule().inputs); }

 private:
  void* take(int block) override {
    blocks_[block].resize(ceil_div(runner_.memory().block_bytes[block], sizeof(float)));
    return blocks_[block].data();
  }
  void give_back(int block) override { blocks_.erase(block); }
  Kept kept(int /*weights*/, int /*bias*/) override { throw std::logic_error("nothing is frozen"); }

  const Runner& runner_;
  std::map<int, std::vector<float>> blocks_;
};

GraphCase narrow_chain(int64_t length) {
  Layers layers(DType::float32);
  return layers.ending_in(layers.same(layers.residual_block(layers.same(layers.input({1, 1, length}), 8), false), 1));
}

TEST(CpuTiles, AnyGridsMatchTheReference) {
  for (uint64_t seed = 0; seed < seed_count(240); ++seed) {
    const GraphCase c = tiled_case(seed);
    EXPECT_TRUE(runs_right(c, Runner(tiled_at_random(c, seed, kCpu), kCpu, {}), bound_of(tiled_type(seed))))
        << "seed " << seed;
  }
}

TEST(CpuTiles, RandomGraphsKeepAnyLimitFromTheLeastOn) {
  for (uint64_t seed = 0; seed < seed_count(40); ++seed) {
    SCOPED_TRACE(seed);
    expect_limits_kept(tiled_case(seed), kCpu, bound_of(tiled_type(seed)));
  }
}

TEST(CpuTiles, StatisticsAcrossTilesKeepTheVarianceAtALargeMean) {
  Layers layers(DType::float32);
  const GraphCase c = layers.ending_in(layers.group_norm(layers.input({2, 4, 61, 47}, true)));
  const graph::Outline outline(c.graph, c.outputs);
  const graph::Segment segment{
      outline.size(), {outline.grids_before(outline.size())[3]}, {{outline.grids_of_statistic(0)[6]}}};
  const Runner runner(graph::make_schedule(outline, {&segment, 1}), kCpu, {});
  EXPECT_EQ(sweeps_of(runner.schedule()).size(), 2);
  EXPECT_TRUE(runs_right(c, runner, 4e-4, 1000));
}

TEST(CpuTiles, ALongNarrowChainStaysInTheCacheAndGivesTheSameBitsOnAnyThreads) {
#ifdef TILEFOLD_EMULATED
  GTEST_SKIP() << "too long under emulation";
#endif
  const GraphCase c = narrow_chain(1 << 20);
  const Runner runner(c.graph, c.outputs, kCpu, {}), whole(graph::make_schedule(c.graph, c.outputs), kCpu, {});
  ASSERT_EQ(sweeps_of(runner.schedule()).size(), 1);
  EXPECT_EQ(sweeps_of(runner.schedule())[0].how, graph::Tiles::side_by_side);
  const PlainRun tiled(c, runner, {}), untiled(c, whole, {});
  EXPECT_TRUE(
      std::ranges::equal(tiled.output(), untiled.output(), [](float a, float b) { return std::fabs(a - b) < 1e-5; }));
  PretendThreads many(37);
  EXPECT_TRUE(PlainRun(c, Runner(c.graph, c.outputs, kCpu, {&many}), {&many}).output() == tiled.output());
}

TEST(TilePlans, WithNoLimitASmallOrAWideChainIsLeftWhole) {
  Layers wide(DType::float32);
  const Id x = wide.residual_block(wide.input({1, 512, 64, 64}, true), false);
  for (const GraphCase& c : {narrow_chain(1 << 14), wide.ending_in(x)})
    EXPECT_TRUE(sweeps_of(Runner(c.graph, c.outputs, kCpu, {}).schedule()).empty());
}

TEST(TileThreads, ShareOneRunner) {
  const GraphCase c = narrow_chain(5000);
  const graph::Outline outline(c.graph, c.outputs);
  for (const graph::Tiles how : {graph::Tiles::share_packed, graph::Tiles::side_by_side}) {
    const graph::Segment segment{outline.size(), {outline.grids_before(outline.size())[4], how}};
    const Runner runner(graph::make_schedule(outline, {&segment, 1}), kCpu, {});
    const PlainRun alone(c, runner, {});
    side_by_side(8, [&](uint64_t /*run*/) { EXPECT_TRUE(PlainRun(c, runner, {}).output() == alone.output()); });
  }
}

TEST(TilePlans, ALimitThatIsMetAnywayChangesNoStep) {
  const GraphCase c = image_decoder(64, 64, true);
  const Runner runner = limited(c, untiled_peak(c));
  EXPECT_TRUE(sweeps_of(runner.schedule()).empty());
  EXPECT_EQ(runner.schedule().steps.size(), graph::make_schedule(c.graph, c.outputs).steps.size());
}

TEST(TilePlans, TheRefusalNamesTheLeastLimit) {
  const GraphCase c = image_decoder(128, 128, true);
  const int64_t least = least_for(c);
  EXPECT_TRUE(refuses([&] { limited(c, 1000); }, cat("memory_limit is 1000 bytes, but must be at least ", least)));
  EXPECT_EQ(limited(c, least).memory().peak_bytes, least);
}

TEST(CpuTiles, WideLayersPackWithinHalfOfALimitAndOnlyThenTakeTiles) {
#ifdef TILEFOLD_EMULATED
  GTEST_SKIP() << "too long under emulation";
#endif
  Layers layers(DType::float32);
  const GraphCase c = layers.ending_in(layers.same(layers.same(layers.input({1, 512, 64, 64}, true), 512), 512));
  PretendThreads one(1);
  const std::vector<float> wanted = PlainRun(c, Runner(c.graph, c.outputs, kCpu, {&one}), {&one}).output();
  const double bound = bound_of(DType::float32) * std::ranges::max(wanted);
  // A tensor has 8 MiB, and a layer's plain weights 9.
  for (const int64_t bytes : {24 << 20, 40 << 20}) {
    const Runner runner(c.graph, c.outputs, kCpu, {&one}, {}, MemoryLimit{bytes});
    EXPECT_EQ(sweeps_of(runner.schedule()).empty(), bytes > 24 << 20);
    EXPECT_LE(most_packed_bytes(runner), bytes / 2);
    EXPECT_TRUE(std::ranges::equal(PlainRun(c, runner, {&one}).output(), wanted,
                                   [&](float a, float b) { return std::fabs(a - b) < bound; }));
  }
}

TEST(TilePlans, EveryPaddingModeTakesAFractionOfTheMemory) {
  for (const graph::Edge edge : {graph::Edge::fill, graph::Edge::replicate, graph::Edge::reflect, graph::Edge::wrap}) {
    for (const bool norms : {false, true}) {
      const GraphCase c = image_decoder(384, 256, norms, edge);
      EXPECT_LT(least_for(c), untiled_peak(c) / 6) << static_cast<int>(edge) << ' ' << norms;
    }
  }
}

TEST(TilePlans, ALongerInputNeedsOnlyItsOutputMoreAndNoMoreKindsOfTile) {
  constexpr int64_t kWorkingBytes = 16 << 20;
  for (const int64_t frames : {10'000, 100'000, 1'000'000}) {
    const GraphCase c = vocoder(frames);
    const auto sweeps = sweeps_of(limited(c, c.graph[c.outputs[0].node].bytes() + kWorkingBytes).schedule());
    ASSERT_FALSE(sweeps.empty());
    EXPECT_LE(sweeps.back().kinds->size(), 3);
    EXPECT_LE(sweeps.back().tiles, frames / 100);
  }
}

TEST(TilePlans, TilesFuseAsTheWholeGraphDoes) {
  for (const GraphCase& c : {image_decoder(100, 75, false), vocoder(1001)}) {
    const auto words = [](const graph::Schedule& schedule) {
      std::vector<std::string> all;
      for (const graph::Step& step : schedule.steps) all.push_back(graph::describe(step));
      return all;
    };
    const graph::Outline outline(c.graph, c.outputs);
    const graph::Segment segment{outline.size(), {outline.grids_before(outline.size())[5]}};
    const auto sweeps = sweeps_of(graph::make_schedule(outline, {&segment, 1}));
    for (const graph::TileKind& kind : *sweeps.at(0).kinds)
      EXPECT_EQ(words(kind.schedule), words(graph::make_schedule(c.graph, c.outputs)));
  }
}

TEST(TilePlans, ABatchIsCutFirstAndKeepsItsOwnStatistics) {
  const GraphCase c = image_decoder(64, 64, true, graph::Edge::fill, 16);
  const auto sweeps = sweeps_of(limited(c, untiled_peak(c) / 5).schedule());
  ASSERT_EQ(sweeps.size(), 1);
  EXPECT_EQ(sweeps[0].kinds->size(), 1);
}

TEST(CpuTiles, ASumTakesThePlaceOfItsResidual) {
  Layers layers(DType::float32);
  const Id y = layers.residual_block(layers.same(layers.input({1, 2, 40, 30}), 8), true);
  const GraphCase c = layers.ending_in(layers.same(y, 1));
  const graph::Outline outline(c.graph, c.outputs);
  const int end = outline.value_of(y) + 1;
  const std::vector<graph::Segment> segments{{end - 2}, {end, {outline.grids_before(end)[3]}}, {outline.size()}};
  const Runner runner(graph::make_schedule(outline, segments), kCpu, {});
  const graph::TileKind kind = sweeps_of(runner.schedule()).at(0).kinds->at(0);
  EXPECT_EQ(std::ranges::count(kind.buffers, kind.buffers.back()), 2);
  EXPECT_TRUE(runs_right(c, runner, bound_of(DType::float32)));
}

TEST(TilePlans, AnInputThatComesFreeMakesRoom) {
  Layers layers(DType::float32);
  const Id x = layers.input({1, 8, 512, 512}, true);
  const GraphCase c = layers.ending_in(layers.same(layers.same(x, 8), 8));
  const Runner runner(c.graph, c.outputs, kCpu, {}, {}, MemoryLimit{untiled_peak(c) - c.graph[x].bytes() / 2, {0}});
  EXPECT_TRUE(sweeps_of(runner.schedule()).empty());
}

TEST(CudaTiles, AnyGridsMatchTheReference) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  side_by_side(seed_count(32), [](uint64_t seed) {
    const GraphCase c = tiled_case(seed);
    EXPECT_TRUE(runs_right(c, Runner(tiled_at_random(c, seed, kGpu), kGpu, {}), bound_of(tiled_type(seed))))
        << "seed " << seed;
  });
}

TEST(CudaTiles, DecodersKeepAnyLimitFromTheLeastOn) {
  TILEFOLD_SKIP_WITHOUT_GPU();
  const std::vector cases{image_decoder(40, 24, true), image_decoder(24, 40, false, graph::Edge::wrap), vocoder(60)};
  side_by_side(cases.size(), [&](uint64_t i) { expect_limits_kept(cases[i], kGpu, bound_of(DType::float32)); });
}

}  // namespace
}  // namespace tilefold::testing
