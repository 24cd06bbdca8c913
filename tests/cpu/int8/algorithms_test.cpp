// Every quantised algorithm on every instruction set, against the int64 reference, over seeded random cases.
#include "cpu/conv/int8/algorithms.hpp"

#include <algorithm>
#include <map>

#include "core/quantization.hpp"
#include "cpu/harness.hpp"

namespace tilefold::cpu::int8 {
extern const ProductKernels kEvexTwin;
}

namespace tilefold::cpu::matrix {
extern const ProductKernels kModelledAmxQuads;
}

namespace tilefold::testing {
namespace {

// Each integer instruction set, beside the least float one that goes with it.
std::vector<cpu::int8::Isa> integer_isas() {
  std::vector<cpu::int8::Isa> isas;
  for (const cpu::Microkernels* isa : cpu::supported_isas()) {
    const std::vector<const cpu::ProductKernels*> products = cpu::supported_products(*isa);
    for (size_t i = 0; products[i] != &isa->dot; ++i) {
      // A matrix unit is taken along by the first set, which has the vectors that follow it.
      if (i == 0 || (products[i - 1]->multiply_lanewise != nullptr &&
                     std::string_view(products[i]->name) != products[i - 1]->name))
        isas.emplace_back(std::span(products).subspan(i), *isa);
    }
  }
#if defined(__x86_64__)
  if (&isas[0].for_int8 == &cpu::int8::kAvx512Quads)
    isas.emplace_back(std::array{&cpu::matrix::kModelledAmxQuads, &cpu::int8::kEvexTwin, &cpu::int8::kAvx2Pairs},
                      cpu::kAvx2);
#endif
  return isas;
}

// The first result is held against the reference in full, and an integer one then stands for it.
void check_case(const Case& c, std::map<std::string, int>& runs) {
  static const std::vector<cpu::int8::Isa> isas = integer_isas();
  const Trial trial(c);
  std::vector<double> expected;
  uint64_t turn = c.seed;
  for (const cpu::int8::Isa& isa : isas) {
    for (const Algorithm& algorithm : cpu::int8::algorithms_on(isa)) {
      const int threads = std::array{1, 2, 2, 7, 16}[++turn % 5];
      const Candidate candidate = ask(algorithm, request_for(c, threads));
      if (!candidate.kernel) continue;
      SCOPED_TRACE(cat(algorithm.name, ": ", candidate.info.detail, "; ", c));
      ++runs[algorithm.name];
      ASSERT_TRUE(execute(*candidate.kernel, trial, threads));
      if (expected.empty()) {
        ASSERT_TRUE(trial.verify());
        expected = trial.y().values();
      } else {
        ASSERT_TRUE(is_integer(c.quant.y_dtype) ? trial.verify(1) : trial.verify(200));
        ASSERT_TRUE(!is_integer(c.quant.y_dtype) || trial.y().values() == expected);
      }
    }
  }
}

void check_space(CaseSpace space, uint64_t seeds, const char* wanted, void (*adjust)(Case&) = nullptr) {
  seeds = seed_count(seeds);
  space.dtypes = {DType::int8, DType::uint8};
  std::map<std::string, int> runs;
  for (uint64_t seed = 0; seed < seeds && !::testing::Test::HasFailure(); ++seed) {
    Case c = random_case(seed, space);
    if (adjust != nullptr) adjust(c);
    check_case(c, runs);
  }
  EXPECT_GE(runs[wanted], seeds / 2);
}

// The form that most layers have, in which the microkernels write y themselves.
void make_usual(Case& c) {
  c.quant.w_dtype = DType::int8;
  c.quant.w_zero_point = Per::nothing;
  c.options.quantization.rounding = Rounding::half_even;
  c.y_layout = c.seed % 3 == 0 ? Layout::channel_slice : Layout::channels_last;
}

TEST(CpuInt8, AnyGeometry) { check_space({.most_flops = 1e6}, 120, "im2col:int8"); }

TEST(CpuInt8, UsualLayers) {
  check_space({.groups = {1, 1, 2}, .out_channels = {1, 3, 8, 16, 21, 32, 72, 128}, .most_flops = 1e6}, 60,
              "direct:int8", make_usual);
}

TEST(CpuInt8, BlockedLayouts) { check_space({.most_flops = 5e5, .blocks = {4, 32}}, 24, "direct:int8"); }

TEST(CpuInt8, Depthwise) {
  const CaseSpace space{
      .groups = {1, 5, 16, 37, 70}, .in_channels = {1}, .out_channels = {1, 1, 2, 3, 20}, .most_flops = 5e5};
  check_space(space, 36, "depthwise:int8");
  check_space(space, 24, "depthwise:int8", make_usual);
}

TEST(CpuInt8, ThinTransposedLayersGetThePlanarKernels) {
  std::map<std::string, int> runs;
  for (const int64_t stride : {1, 2}) {
    for (const int64_t filter : {2, 3, 4, 5, 7}) {
      for (const DType dtype : {DType::int8, DType::uint8}) {
        Case c{.op = Operator::conv_transpose,
               .x = {1, 12, 3, 19},
               .w = {12, 3, filter, filter},
               .dtype = dtype,
               .seed = static_cast<uint64_t>(filter * stride)};
        c.options = {.stride = {stride}, .padding = {(filter - 1) / 2}, .quantization = {.x_zero_point = 100}};
        c.quant = {.w_dtype = dtype, .w_zero_point = dtype == DType::uint8 ? Per::tensor : Per::nothing};
        check_case(c, runs);
      }
    }
  }
  EXPECT_EQ(runs["planar:int8"], 20 * integer_isas().size());
}

TEST(CpuInt8, LargeKernelsStridesAndDilations) { check_space(large_windows(1e6), 30, "direct:int8"); }

TEST(CpuInt8, ManyChannels) {
  check_space({.groups = {1},
               .in_channels = {256, 1100, 4200},
               .out_channels = {2, 17, 65},
               .kernels = {1, 2, 3},
               .strides = {1, 2},
               .longest = {12, 4, 3},
               .most_flops = 3e6},
              15, "direct:int8");
}

TEST(CpuInt8, WinogradCovers) {
  const CaseSpace space{.groups = {1, 1, 2},
                        .in_channels = {8, 9, 17, 32, 70},
                        .out_channels = {1, 3, 8, 21, 72},
                        .kernels = {2, 3, 3, 4, 5, 7},
                        .strides = {1, 1, 1, 2},
                        .dilations = {1, 1, 1, 2, 11},
                        .most_flops = 2e6};
  check_space(space, 45, "winograd:3:int8");
  check_space(space, 15, "winograd:2:int8", make_usual);
}

// 255 * 255 * 9 * 917 is the last such sum below 2^29, and F(2,3) on two axes takes two more bits.
TEST(CpuInt8, WinogradTakesOnlySumsThatItsDoublingCannotOverflow) {
  for (const int64_t channels : {917, 918}) {
    std::map<std::string, int> runs;
    for (const uint64_t seed : {0, 2, 8, 10}) {
      Case c{.x = {1, channels, 4, 4}, .w = {2, channels, 3, 3}, .dtype = DType::uint8, .seed = seed};
      c.options.quantization.x_zero_point = seed % 4 == 0 ? 255 : 0;
      c.quant = {.w_dtype = DType::uint8, .extreme = true};
      check_case(c, runs);
    }
    EXPECT_EQ(runs["winograd:2:int8"] > 0, channels == 917);
  }
}

// x and w each hold one end of their range throughout, and the sums come up to the ends of int32.
TEST(CpuInt8, ExtremeSumsAreExact) {
  std::map<std::string, int> runs;
  for (const uint64_t seed : {0, 2, 8, 10}) {
    for (const DType w : {DType::int8, DType::uint8}) {
      Case c{.x = {1, 16512, 2}, .w = {2, 16512, 2}, .dtype = DType::uint8, .bias = false, .seed = seed};
      c.options.quantization.x_zero_point = seed % 4 == 0 ? 0 : 255;
      c.quant = {.w_dtype = w, .w_zero_point = seed < 8 ? Per::nothing : Per::channel, .extreme = true};
      check_case(c, runs);
    }
  }
  EXPECT_EQ(runs["direct:int8"], 8 * integer_isas().size());
  EXPECT_EQ(runs["matrix:int8"], 8 * std::ranges::count_if(integer_isas(), [](const auto& isa) {
                                   return isa.matrix != nullptr && cpu::is_granted(*isa.matrix);
                                 }));
}

}  // namespace
}  // namespace tilefold::testing
