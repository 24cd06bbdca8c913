// The planners, on sizes and thread counts that need no memory and no cores.
#include <algorithm>
#include <map>
#include <set>

#include "cpu/backend.hpp"
#include "cpu/harness.hpp"
#include "cpu/runtime/grid.hpp"
#include "cpu/runtime/tasks.hpp"

namespace tilefold::testing {
namespace {

constexpr Operator kUp = Operator::conv_transpose;

std::vector<Case> everyday_layers() {
  return {
      {.x = {1, 96, 100, 150}, .w = {96, 96, 3, 3}, .options = {.padding = {1}}},
      {.x = {1, 3, 384, 384}, .w = {48, 3, 5, 5}, .options = {.stride = {2}, .padding = {2}}},
      {.x = {1, 384, 28, 28}, .w = {768, 384, 1, 1}},
      {.x = {1, 240, 80, 80}, .w = {240, 1, 5, 5}, .options = {.padding = {2}, .groups = 240}},
      {.x = {1, 64, 300, 400}, .w = {3, 64, 3, 3}, .options = {.padding = {1}}},
      {.x = {1, 48, 40, 40, 40}, .w = {48, 48, 3, 3, 3}, .options = {.padding = {1}}},
      {.op = kUp, .x = {1, 192, 3001}, .w = {192, 96, 12}, .options = {.stride = {6}, .padding = {3}}},
      {.op = kUp, .x = {1, 320, 45, 45}, .w = {320, 160, 4, 4}, .options = {.stride = {2}, .padding = {1}}},
      {.op = kUp, .x = {1, 160, 20, 20, 20}, .w = {160, 80, 2, 2, 2}, .options = {.stride = {2}}},
  };
}

std::vector<Case> extreme_layers() {
  constexpr int64_t kLongest = (int64_t{1} << 31) - 1, kFar = 1 << 30;
  return {
      {.x = {1, 256, 5, 1090, 1922}, .w = {64, 256, 3, 3, 3}},
      {.x = {1, 2, 32800, 32800}, .w = {2, 1, 3, 3}, .options = {.padding = {1}, .groups = 2}},
      {.x = {1, 64, kLongest}, .w = {64, 64, 3}, .options = {.padding = {1}}},
      {.x = {kLongest, 16, 3, 3}, .w = {16, 16, 3, 3}},
      {.x = {1, 16, 1 << 19, 1 << 19}, .w = {16, 16, 1, 1}},
      {.x = {1, kFar, 4}, .w = {16, kFar, 3}},
      {.x = {1, 16, 4}, .w = {kFar, 16, 3}},
      {.x = {1, kFar, 4}, .w = {kFar, 1, 3}, .options = {.groups = kFar}},
      {.x = {1, 16, 5, 5, 5}, .w = {16, 16, 3, 3, 3}, .options = {.padding = {kFar / 2}, .dilation = {kFar / 2}}},
      {.x = {1, 16, kLongest}, .w = {16, 16, 3}, .options = {.stride = {kFar}}},
      {.x = {1, 64, 300, 300}, .w = {64, 64, 256, 256}},
      {.x = {1, 4096, 40, 40}, .w = {512, 4096, 3, 3}, .options = {.padding = {18}, .dilation = {18}}},
      {.op = kUp, .x = {1, 2016, 224}, .w = {2016, 1026, 1024}, .options = {.stride = {256}}},
      {.op = kUp, .x = {1, 256, 10, 10}, .w = {256, 64, 5, 5}, .options = {.stride = {256}}},
      {.op = kUp, .x = {1, 8, 128, 512, 512}, .w = {8, 1, 4, 4, 4}, .options = {.stride = {2}, .padding = {1}}},
      {.op = kUp, .x = {1, 16, 9}, .w = {16, 16, 3}, .options = {.stride = {3}, .dilation = {kFar / 4}}},
  };
}

void expect_bounded_workspace(const Case& c) {
  for (const Subject& subject : subjects()) {
    for (const int workers : {1, 64}) {
      const AlgorithmInfo info = ask(subject.algorithm, request_for(c, workers)).info;
      if (!info.declined.empty()) continue;
      EXPECT_LE(info.workspace_bytes, size_t{8 << 20} * workers) << subject << "; " << c;
      EXPECT_TRUE(info.estimated_seconds > 0 && info.estimated_seconds < 1e12) << subject << "; " << c;
    }
  }
}

TEST(CpuPlanner, WorkspaceIsAtMostEightMebibytesAThreadAtAnySize) {
  for (const auto& layers : {everyday_layers(), extreme_layers()}) {
    for (const Case& c : layers) {
      expect_bounded_workspace(c);
      EXPECT_NE(choose(cpu::algorithms(), request_for(c, 8)).info.name, "reference") << c;
    }
  }
  const CaseSpace vast{.in_channels = {1, 3, 64, 1000, 9000},
                       .out_channels = {1, 3, 64, 1000},
                       .kernels = {1, 2, 3, 4, 7, 16, 31},
                       .strides = {1, 1, 2, 3, 16},
                       .dilations = {1, 1, 2, 12, 500},
                       .longest = {10000000, 5000, 400},
                       .most_flops = 1e18};
  for (uint64_t seed = 0; seed < seed_count(100); ++seed) expect_bounded_workspace(random_case(seed, vast));
}

TEST(CpuPlanner, TheChoiceAndItsPackedFormatIgnoreTheThreadCount) {
  std::vector<Case> cases = everyday_layers();
  for (uint64_t seed = 0; seed < seed_count(150); ++seed) cases.push_back(random_case(seed, {.most_flops = 1e10}));
  for (const Case& c : cases) {
    const AlgorithmInfo alone = choose(cpu::algorithms(), request_for(c, 1)).info;
    for (const int workers : {2, 3, 64}) {
      const AlgorithmInfo info = choose(cpu::algorithms(), request_for(c, workers)).info;
      EXPECT_EQ(info.name, alone.name) << c;
      EXPECT_EQ(info.packed_format, alone.packed_format) << c;
    }
  }
}

// Planners that know an estimate to beat cut their work short, and the one that is asked first varies.
TEST(CpuPlanner, TheChoiceIsTheLowestOfTheEstimatesMadeInFull) {
  std::vector<Case> cases = everyday_layers();
  for (uint64_t seed = 0; seed < seed_count(300); ++seed) cases.push_back(random_case(seed, {.most_flops = 1e10}));
  for (const cpu::Microkernels* isa : cpu::supported_isas()) {
    const std::vector<Algorithm> algorithms = cpu::algorithms_on(*isa);
    for (const Case& c : cases) {
      Request request = request_for(c, 1 + static_cast<int>(c.seed % 4));
      request.target.packs_every_call = c.seed % 3 == 0;
      AlgorithmInfo lowest;
      for (const Algorithm& algorithm : algorithms) {
        const AlgorithmInfo info = ask(algorithm, request).info;
        if (algorithm.last_resort || !info.declined.empty()) continue;
        if (lowest.name.empty() || info.estimated_seconds < lowest.estimated_seconds) lowest = info;
      }
      for (int again = 0; again < 2 && !lowest.name.empty(); ++again) {
        const AlgorithmInfo chosen = choose(algorithms, request).info;
        EXPECT_EQ(chosen.name + chosen.detail, lowest.name + lowest.detail) << c;
      }
    }
  }
}

// The detail of every algorithm names its count of tasks, which differ in size by at most one position per axis.
int64_t task_count(const std::string& detail) {
  const size_t end = detail.find(" tasks");
  return std::stoll(detail.substr(detail.rfind(' ', end - 1)));
}

TEST(CpuPlanner, OneImageSplitsEvenlyAmongManyThreads) {
  for (const Case& c : everyday_layers()) {
    for (const int workers : {16, 64}) {
      const std::string detail = choose(cpu::algorithms(), request_for(c, workers)).info.detail;
      const int64_t tasks = task_count(detail);
      EXPECT_GE(cpu::real(tasks) / cpu::real(round_up(tasks, workers)), 0.85) << workers << ": " << detail << "; " << c;
    }
  }
}

TEST(CpuPlanner, ChangingLengthsShareAFewPackedFormats) {
  std::set<std::string> formats;
  for (int64_t length = 100; length < 5000; length += 37) {
    const Case c{.op = kUp, .x = {1, 256, length}, .w = {256, 128, 16}, .options = {.stride = {8}, .padding = {4}}};
    formats.insert(choose(cpu::algorithms(), request_for(c, 4)).info.packed_format);
  }
  EXPECT_LE(formats.size(), 4U);
}

// With an output_shape, the padding and so the taps of each phase change with the input's length.
TEST(CpuPlanner, EqualFormatsAreEqualBytes) {
  for (const Algorithm& algorithm : cpu::algorithms_on(*cpu::supported_isas()[0])) {
    std::map<std::string, std::string> packed_by_format;
    for (int64_t length = 40; length < 46; ++length) {
      const Case c{.op = kUp,
                   .x = {1, 16, length},
                   .w = {16, 4, 7},
                   .options = {.stride = {3}, .groups = 2, .output_shape = {120}}};
      const Candidate candidate = ask(algorithm, request_for(c, 1));
      if (!candidate.kernel) continue;
      const Trial trial(c);
      const GuardedBytes packed(kCpu, candidate.info.packed_bytes, Edge::start);
      PretendThreads executor(1);
      candidate.kernel->pack({trial.tensors().w.data, trial.tensors().bias->data, packed.host(), {&executor}});
      const std::string bytes(packed.host(), candidate.info.packed_bytes);
      EXPECT_TRUE(packed_by_format.try_emplace(candidate.info.packed_format, bytes).first->second == bytes)
          << algorithm.name << "; " << c;
    }
  }
}

TEST(CpuPlanner, TapsThatMeetOnlyPaddingAreLeftOut) {
  const auto packed_bytes = [](const Case& c) {
    return choose(cpu::algorithms(), request_for(c, 2)).info.packed_bytes;
  };
  EXPECT_EQ(packed_bytes({.x = {1, 64, 4, 4}, .w = {64, 64, 3, 3}, .options = {.padding = {6}, .dilation = {6}}}),
            packed_bytes({.x = {1, 64, 4, 4}, .w = {64, 64, 1, 1}}));
}

TEST(CpuPlanner, WeightsThatServeOneRunAreNotExpanded) {
  Case c{.x = {1, 640, 8, 8}, .w = {640, 640, 3, 3}, .options = {.padding = {1}}};
  const auto packed_bytes = [&] { return Plan(c.op, describe(c), c.options).info().packed_bytes; };
  const size_t reused = packed_bytes();
  c.options.packs_every_call = true;
  EXPECT_LT(packed_bytes(), reused);
}

TEST(CpuPlanner, AWorkspaceLimitShrinksTilesBeforeItFallsBackToTheReference) {
  PretendThreads executor(8);
  Case c{.x = {1, 32, 40, 40}, .w = {32, 32, 3, 3}, .options = {.padding = {1}}};
  for (const size_t limit : {1 << 20, 100 << 10, 20 << 10}) {
    c.options.workspace_limit = limit;
    const Trial trial(c);
    const Plan plan(c.op, trial.tensors(), c.options, {&executor});
    EXPECT_NE(plan.info().name, "reference") << limit;
    ASSERT_TRUE(trial.run(plan, {&executor}));
    EXPECT_TRUE(trial.verify(2000));
  }
}

TEST(CpuPlanner, AGridsBoxesCoverEachPositionOnce) {
  const cpu::Grid grid{{3, 2, 1, 7, 10}, {2, 2, 1, 3, 4}};
  std::vector<int> visits(size_t{3} * 2 * 7 * 10);
  for (int64_t task = 0; task < grid.tasks(); ++task) {
    const cpu::Box box = grid.box(task);
    for (size_t i = 0; i < visits.size(); ++i) {
      bool inside = true;
      auto rest = static_cast<int64_t>(i);
      for (int axis = 0; axis < cpu::kGridAxes; rest /= grid.extent[axis++]) {
        const int64_t at = rest % grid.extent[axis] - box.first[axis];
        inside = inside && at >= 0 && at < box.size[axis] && box.size[axis] <= grid.largest()[axis];
      }
      visits[i] += inside ? 1 : 0;
    }
  }
  EXPECT_EQ(visits, std::vector<int>(visits.size(), 1));
}

TEST(CpuPlanner, TheSearchFindsTheLargestTaskThatFits) {
  const auto cost = [](const cpu::Index5& size) {
    return size[cpu::kX] > 125 ? cpu::kDoesNotFit : 1000 + cpu::real(size[cpu::kX]);
  };
  EXPECT_EQ(cpu::search_grid({1, 1, 1, 1, 1000}, 4, cost).parts[cpu::kX], 8);
  EXPECT_EQ(cpu::search_grid({1, 1, 1, 1, 1000}, 4, [](auto&) { return cpu::kDoesNotFit; }).cycles, cpu::kDoesNotFit);
}

}  // namespace
}  // namespace tilefold::testing
