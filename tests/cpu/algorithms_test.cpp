// Every algorithm on every instruction set, against the reference, over seeded random geometry.
#include <algorithm>
#include <cstring>
#include <map>
#include <utility>

#include "cpu/harness.hpp"
#include "reference/check.hpp"
#include "support/os.hpp"

namespace tilefold::testing {
namespace {

// Checks each subject that takes the case, and that another thread count gives the same bits. Counts them by name.
void check_case(const Case& c, std::map<std::string, int>& runs) {
  constexpr int64_t kSamples = 400;
  static const std::vector<Subject> all = subjects();
  const Trial trial(c);
  const int threads = 1 + static_cast<int>(c.seed % 2), other_threads = 3 + static_cast<int>(c.seed % 13);
  uint64_t turn = c.seed;
  bool first = true;
  for (const Subject& subject : all) {
    const Candidate candidate = ask(subject.algorithm, request_for(c, threads));
    if (!candidate.kernel) continue;
    SCOPED_TRACE(cat(subject, ": ", candidate.info.detail, "; ", c));
    ++runs[subject.algorithm.name];
    if (candidate.info.detail.find("dot products") != std::string::npos) ++runs["dots"];
    ASSERT_TRUE(execute(*candidate.kernel, trial, threads));
    ASSERT_TRUE(std::exchange(first, false) ? trial.verify() : trial.verify(kSamples));
    const std::vector<double> values = trial.y().values();
    ASSERT_TRUE(std::ranges::none_of(values, [](double v) { return v != v; })) << "left an output unwritten";
    if (++turn % 3 != 0) continue;
    const Candidate other = ask(subject.algorithm, request_for(c, other_threads));
    ASSERT_TRUE(other.kernel) << other.info.declined;
    ASSERT_EQ(other.info.packed_format, candidate.info.packed_format);
    ASSERT_TRUE(execute(*other.kernel, trial, other_threads));
    ASSERT_EQ(std::memcmp(values.data(), trial.y().values().data(), values.size() * sizeof(double)), 0)
        << "differs on " << other_threads << " threads: " << other.info.detail;
  }
}

// Every algorithm whose name starts with one of `wanted` must have met a fair share of the cases.
void check_space(const CaseSpace& space, uint64_t seeds, std::initializer_list<const char*> wanted,
                 void (*adjust)(Case&) = nullptr) {
  std::map<std::string, int> runs;
  for (uint64_t seed = 0; seed < seed_count(seeds) && !::testing::Test::HasFailure(); ++seed) {
    Case c = random_case(seed, space);
    if (adjust != nullptr) adjust(c);
    check_case(c, runs);
  }
  for (const Algorithm& algorithm : cpu::algorithms_on(cpu::kPortable)) {
    for (const char* prefix : wanted)
      EXPECT_TRUE(!algorithm.name.starts_with(prefix) ||
                  runs[algorithm.name] >= static_cast<int>(seed_count(seeds) / 10))
          << algorithm.name;
  }
}

TEST(CpuAlgorithms, AnyGeometry) {
  check_space({.most_flops = 3e6}, 150, {"direct", "planar", "tapwise", "depthwise", "col2im", "im2col"});
}

TEST(CpuAlgorithms, FewOutputChannelsAreDotProducts) {
  const CaseSpace space{
      .layouts = {Layout::channels_last, Layout::channels_last, Layout::channel_slice, Layout::scrambled},
      .groups = {1, 1, 1, 3},
      .in_channels = {13, 16, 32, 56, 100, 160, 700},
      .out_channels = {1, 1, 2, 3, 3, 5, 7},
      .most_flops = 3e6};
  std::map<std::string, int> runs;
  for (uint64_t seed = 0; seed < seed_count(50) && !HasFailure(); ++seed) check_case(random_case(seed, space), runs);
  EXPECT_GE(runs["dots"], runs["direct"] / 5);
}

TEST(CpuAlgorithms, SmallGroups) {
  check_space({.groups = {2, 5, 16, 37, 70},
               .in_channels = {1, 1, 1, 2, 3, 4, 8, 16},
               .out_channels = {1, 1, 1, 2, 3, 4, 8, 15},
               .kernels = {1, 2, 3, 3, 4, 5, 7, 12},
               .most_flops = 2e6},
              50, {"depthwise"});
}

TEST(CpuAlgorithms, LargeKernelsStridesAndDilations) {
  check_space(large_windows(3e6), 50, {"direct", "planar", "col2im", "im2col"});
}

// Most outputs are the bias alone, and the last case has too many phases to list.
TEST(CpuAlgorithms, StridesFarOverTheKernel) {
  CaseSpace space{.groups = {1, 1, 2},
                  .in_channels = {1, 5},
                  .out_channels = {1, 3, 20, 70},
                  .kernels = {1, 2, 3},
                  .strides = {3, 11, 40},
                  .longest = {30, 4, 2},
                  .most_flops = 1e6};
  check_space(space, 20, {"col2im"});
  space.out_channels = {8, 24};
  space.blocks = {8};
  check_space(space, 10, {"col2im"});
  const Case c{.op = Operator::conv_transpose, .x = {1, 3, 2, 2}, .w = {3, 2, 2, 2}, .options = {.stride = {300}}};
  EXPECT_EQ(Plan(c.op, describe(c), c.options).info().name, "col2im");
  EXPECT_TRUE(passes(c));
}

// Whole vectors of channels are then transposed straight from w, past the taps that meet only padding.
TEST(CpuAlgorithms, WeightsInTheirUsualOrderOnTinyImages) {
  check_space({.groups = {1, 1, 2},
               .in_channels = {3, 40, 150},
               .out_channels = {16, 21, 48, 80},
               .kernels = {2, 3, 4, 4, 5},
               .strides = {1, 2, 2, 3},
               .longest = {3, 3, 2},
               .most_flops = 3e6},
              30, {"direct", "col2im"}, [](Case& c) { c.w_layout = Layout::channels_first; });
}

TEST(CpuAlgorithms, ManyChannels) {
  check_space({.groups = {1, 1, 2},
               .in_channels = {130, 300, 1024, 1100},
               .out_channels = {2, 24, 65, 130, 200},
               .kernels = {1, 2, 3, 4},
               .strides = {1, 2},
               .longest = {30, 8, 4},
               .most_flops = 8e6},
              20, {"direct"});
}

TEST(CpuAlgorithms, ThinOutputs) {
  check_space({.groups = {1, 1, 2},
               .in_channels = {3, 20, 50, 100},
               .out_channels = {1, 1, 2, 3},
               .kernels = {1, 2, 3, 4, 5},
               .longest = {900, 40, 12},
               .most_flops = 3e6},
              25, {"tapwise"});
}

// Winograd's transforms then read the blocks themselves.
TEST(CpuAlgorithms, FloatBlocksThatAreFull) {
  check_space({.dtypes = {DType::float32},
               .groups = {1, 1, 2},
               .in_channels = {16, 32, 48},
               .out_channels = {16, 32, 80},
               .kernels = {3, 3, 4},
               .strides = {1, 1, 2},
               .dilations = {1, 1, 2},
               .most_flops = 5e6,
               .blocks = {8, 16}},
              20, {"winograd"}, [](Case& c) {
                c.residual = Residual::none;
                c.options.input_activation = {};
                c.options.output_scale = 1;
                c.options.activation = {c.seed % 2 == 0 ? ActivationKind::none : ActivationKind::relu};
              });
}

TEST(CpuAlgorithms, WinogradGeometry) {
  check_space({.groups = {1, 1, 1, 2},
               .in_channels = {8, 9, 16, 24, 70},
               .out_channels = {2, 5, 16, 21, 72},
               .kernels = {1, 2, 3, 3, 3, 4, 4, 5, 7, 11, 20},
               .strides = {1, 1, 1, 2, 2, 3, 9},
               .dilations = {1, 1, 1, 2, 3, 11},
               .longest = {400, 30, 10},
               .most_flops = 1e7},
              80, {"winograd"});
}

// Microkernels then read x and write y themselves wherever a tile lies within them.
TEST(CpuAlgorithms, PlainFloatChannelsLast) {
  check_space({.dtypes = {DType::float32},
               .layouts = {Layout::channels_last, Layout::channels_last, Layout::channel_slice},
               .groups = {1, 1, 1, 2, 16, 48},
               .in_channels = {1, 4, 16, 16, 32, 272},
               .out_channels = {1, 4, 16, 21, 72},
               .kernels = {1, 2, 3, 3, 4, 5, 8},
               .longest = {600, 50, 14},
               .most_flops = 6e6},
              80, {"winograd", "direct", "depthwise"}, [](Case& c) {
                c.residual = Residual::none;
                c.options.input_activation = {};
                c.options.output_scale = 1;
                if (c.options.activation.kind > ActivationKind::clamp) c.options.activation = {};
              });
}

// x and y are small views whose rows lie so far apart that their offsets pass 2^32 elements.
TEST(CpuAlgorithms, OffsetsBeyondThirtyTwoBits) {
  constexpr int64_t kRowStep = int64_t{1} << 30, kRows = 6, kWidth = 20, kChannels = 16, kRow = kWidth * kChannels;
  constexpr size_t kBytes = kRows * kRowStep * sizeof(float);
  char* memory = reserve_pages(kBytes);
  if (memory == nullptr) GTEST_SKIP() << "could not reserve " << kBytes << " bytes of address space";
  float *x = reinterpret_cast<float*>(memory), *y = x + kRow;
  for (int64_t row = 0; row < kRows; ++row) ASSERT_TRUE(open_pages(x + row * kRowStep, 2 * kRow * sizeof(float)));
  for (int64_t i = 0; i < kRows * kRow; ++i) x[i / kRow * kRowStep + i % kRow] = static_cast<float>(i * 7 % 23 - 11);
  for (const auto& [op, kernel] : {std::pair{Operator::conv, 1}, {Operator::conv, 3}, {Operator::conv_transpose, 3}}) {
    const Case c{.op = op,
                 .x = {1, kChannels, kRows, kWidth},
                 .w = {kChannels, 8, kernel, kernel},
                 .options = {.padding = {kernel / 2}, .groups = 2},
                 .bias = false};
    const Trial trial(c);
    ConvTensors tensors = trial.tensors();
    tensors.x.strides[2] = tensors.y.strides[2] = kRowStep;
    const Request request{make_problem(op, tensors, c.options), {.workers = 1}};
    for (const Subject& subject : subjects()) {
      const Candidate candidate = ask(subject.algorithm, request);
      if (!candidate.kernel) continue;
      for (int64_t row = 0; row < kRows; ++row) std::fill_n(y + row * kRowStep, kRow, 1e9F);
      const Memory packed(kCpu, candidate.info.packed_bytes), workspace(kCpu, candidate.info.workspace_bytes);
      PretendThreads executor(1);
      candidate.kernel->pack({tensors.w.data, nullptr, packed.data(), {&executor}});
      candidate.kernel->run({x, packed.data(), nullptr, y, workspace.data(), {&executor}});
      EXPECT_TRUE(reference::compare(request.problem, {x, tensors.w.data, nullptr, nullptr}, y).within(Precision::fp32))
          << subject << "; " << c;
    }
  }
  release_pages(memory, kBytes);
}

TEST(CpuAlgorithms, Pointwise) {
  check_space({.kernels = {1}, .strides = {1}, .most_flops = 2e6}, 30, {"pointwise"}, [](Case& c) {
    c.options.padding = c.options.padding_end = c.options.output_padding = c.options.output_shape = {};
    c.x[0] += 2;
  });
}

}  // namespace
}  // namespace tilefold::testing
