#include "arch/cpu.hpp"

#if defined(__x86_64__)
#include <cpuid.h>
#endif

#include <algorithm>

#include "system/system.hpp"

namespace tilefold::cpu {
namespace {

// Fitted on an AMD EPYC of the Zen 4 generation. ARM borrows these.
constexpr Rates kZen4{
    .cycles_per_second = 3.5e9,
    .pipe_lanes = 8,
    .fma_latency = 4,
    .task = 400,
    .wake = 4000,
    .memory = {.shared_cache_bytes = 16e6,
               .shared_cache_rate = 16,
               .main_rate = 6,
               .least_prefetched_bytes = 8e6,
               .usable_share = 0.6,
               .exposed_share = 0.3,
               .cold_share = 0},
    .product = {.call = 60, .block = 35, .per_sum = 2, .per_load = 0.12},
    .move = {.call = 60,
             .per_row = 2,
             .per_vector = 2.5,
             .per_transposed_vector = 7,
             .per_element = 2,
             .per_stream = 15,
             .narrow_vector = 0.6},
    .pack = {.per_weight = 0.8, .per_packed_float = 1.5, .per_fresh_float = 4, .per_late_float = 0.4},
    .tiled = {.spill = 1, .weights = 1},
    .planar = {.unaligned_load = 1.5, .per_column = 0.25},
    .tapwise = {.call = 80, .per_shifted_vector = 2.5},
    .depthwise = {.call = 10, .block = 12, .per_spread_vector = 2.2, .per_tap = 1.2, .per_sum = 2},
    .col2im = {.per_added_vector = 6, .spill = 1},
    .winograd = {
        .pass = 50, .per_input_vector = 2.4, .per_output_vector = 2.4, .per_point = 0, .spill = 1, .weights = 1}};

// Fitted by bench/calibrate/fit_cpu.py on a Xeon of the Ice Lake generation, but for `wake`, `pack` and the threshold
// for prefetching, which was timed apart. Its units are twice as wide as Zen 4's and its outer caches slower, so fewer
// multiplications for more traffic pay less often.
constexpr Rates kIceLake{
    .cycles_per_second = 2.9e9,
    .pipe_lanes = 16,
    .fma_latency = 7.9,
    .task = 2100,
    .wake = 4000,
    .memory = {.shared_cache_bytes = 12e6,
               .shared_cache_rate = 10,
               .main_rate = 8.2,
               .least_prefetched_bytes = 5e6,
               .usable_share = 0.63,
               .exposed_share = 0.7,
               .cold_share = 0.94},
    .product = {.call = 42, .block = 55, .per_sum = 0.92, .per_load = 0.43},
    .move = {.call = 124,
             .per_row = 1.9,
             .per_vector = 3,
             .per_transposed_vector = 7.4,
             .per_element = 1.2,
             .per_stream = 7.1,
             .narrow_vector = 0.6},
    .pack = kZen4.pack,
    .tiled = {.spill = 0.74, .weights = 1.2},
    .planar = {.unaligned_load = 5.3, .per_column = 0.28},
    .tapwise = {.call = 50, .per_shifted_vector = 9.6},
    .depthwise = {.call = 14, .block = 13, .per_spread_vector = 16, .per_tap = 0.94, .per_sum = 11},
    .col2im = {.per_added_vector = 1.4, .spill = 0.14},
    .winograd = {.pass = 360,
                 .per_input_vector = 8.3,
                 .per_output_vector = 0.82,
                 .per_point = 8.5,
                 .spill = 0.74,
                 .weights = 1.4}};

// Fitted likewise on an EPYC of the Zen 5 generation, whose units are as wide as Intel's and whose outer caches are
// fast.
constexpr Rates kZen5{.cycles_per_second = 2.9e9,
                      .pipe_lanes = 16,
                      .fma_latency = 7.7,
                      .task = 620,
                      .wake = 4000,
                      .memory = {.shared_cache_bytes = 16e6,
                                 .shared_cache_rate = 24,
                                 .main_rate = 13,
                                 .least_prefetched_bytes = 8e6,
                                 .usable_share = 0.65,
                                 .exposed_share = 0.69,
                                 .cold_share = 0.83},
                      .product = {.call = 160, .block = 18, .per_sum = 0.96, .per_load = 0.14},
                      .move = {.call = 89,
                               .per_row = 1.4,
                               .per_vector = 1.7,
                               .per_transposed_vector = 3.7,
                               .per_element = 1.9,
                               .per_stream = 4.7,
                               .narrow_vector = 0.6},
                      .pack = {.per_weight = 0.8, .per_packed_float = 1, .per_fresh_float = 4, .per_late_float = 0.3},
                      .tiled = {.spill = 0.95, .weights = 1.3},
                      .planar = {.unaligned_load = 3.3, .per_column = 0.38},
                      .tapwise = {.call = 62, .per_shifted_vector = 3.7},
                      .depthwise = {.call = 24, .block = 17, .per_spread_vector = 7.4, .per_tap = 1.3, .per_sum = 5.6},
                      .col2im = {.per_added_vector = 1, .spill = 0.21},
                      .winograd = {.pass = 210,
                                   .per_input_vector = 4.6,
                                   .per_output_vector = 1.1,
                                   .per_point = 3.1,
                                   .spill = 1.1,
                                   .weights = 1.3}};

// Fitted likewise on an EPYC of the Zen 3 generation. Every x86 processor without AVX-512 runs the same kernels, and
// takes these.
constexpr Rates kZen3{.cycles_per_second = 3.5e9,
                      .pipe_lanes = 8,
                      .fma_latency = 6.4,
                      .task = 370,
                      .wake = 4000,
                      .memory = {.shared_cache_bytes = 15e6,
                                 .shared_cache_rate = 26,
                                 .main_rate = 6.6,
                                 .least_prefetched_bytes = 8e6,
                                 .usable_share = 0.45,
                                 .exposed_share = 0.81,
                                 .cold_share = 0},
                      .product = {.call = 29, .block = 13, .per_sum = 4.6, .per_load = 0.18},
                      .move = {.call = 106,
                               .per_row = 2.4,
                               .per_vector = 2.3,
                               .per_transposed_vector = 5.1,
                               .per_element = 1.9,
                               .per_stream = 5.6,
                               .narrow_vector = 0.62},
                      .pack = kZen4.pack,
                      .tiled = {.spill = 1.4, .weights = 1.3},
                      .planar = {.unaligned_load = 1.9, .per_column = 0.44},
                      .tapwise = {.call = 100, .per_shifted_vector = 2},
                      .depthwise = {.call = 13, .block = 12, .per_spread_vector = 12, .per_tap = 1.2, .per_sum = 2.4},
                      .col2im = {.per_added_vector = 1.7, .spill = 0.1},
                      .winograd = {.pass = 290,
                                   .per_input_vector = 6.1,
                                   .per_output_vector = 2.4,
                                   .per_point = 0,
                                   .spill = 0.19,
                                   .weights = 0.78}};

// Fitted likewise on a Xeon of the Emerald Rapids generation, whose cores are those of Sapphire Rapids, with ten of
// them busy.
constexpr Rates kSapphireRapids{
    .cycles_per_second = 2.9e9,
    .pipe_lanes = 16,
    .fma_latency = 7.9,
    .task = 1500,
    .wake = 4000,
    .memory = {.shared_cache_bytes = 11e6,
               .shared_cache_rate = 13,
               .main_rate = 8.9,
               .least_prefetched_bytes = 5e6,
               .usable_share = 0.65,
               .exposed_share = 0.89,
               .cold_share = 1.4},
    .product = {.call = 210, .block = 24, .per_sum = 1.5, .per_load = 0.43},
    .move = {.call = 81,
             .per_row = 1.1,
             .per_vector = 3.6,
             .per_transposed_vector = 8.6,
             .per_element = 2,
             .per_stream = 6,
             .narrow_vector = 0.6},
    .pack = {.per_weight = 0.8, .per_packed_float = 1.5, .per_fresh_float = 4, .per_late_float = 0.8},
    .tiled = {.spill = 0.35, .weights = 1.1},
    .planar = {.unaligned_load = 5.7, .per_column = 0.21},
    .tapwise = {.call = 61, .per_shifted_vector = 7.4},
    .depthwise = {.call = 39, .block = 12, .per_spread_vector = 17, .per_tap = 1.1, .per_sum = 8.8},
    .col2im = {.per_added_vector = 2.2, .spill = 0.065},
    .winograd = {.pass = 290,
                 .per_input_vector = 8,
                 .per_output_vector = 0.83,
                 .per_point = 7.1,
                 .spill = 0.38,
                 .weights = 1.9}};

// The second-level cache is the usual one, for where the system does not tell.
[[maybe_unused]] constexpr Cpu kNarrow{"x86 without AVX-512", kZen3, 512 << 10};
[[maybe_unused]] constexpr Cpu kAmd{"AMD with AVX-512", kZen4, 1 << 20};
[[maybe_unused]] constexpr Cpu kWideAmd{"AMD from Zen 5 on", kZen5, 1 << 20};
// On Emerald Rapids the dot product of bfloat16 takes four times as long as a multiply-add of floats.
[[maybe_unused]] constexpr Cpu kXeonWithAmx{"Intel with AMX", kSapphireRapids, 2 << 20, 4};
[[maybe_unused]] constexpr Cpu kXeon{"Intel with AVX-512", kIceLake, 1 << 20, 4};
[[maybe_unused]] constexpr Cpu kArm{"ARM", kZen4, 1 << 20};
[[maybe_unused]] constexpr Cpu kOther{"other", kZen4, 1 << 20};

#if defined(__x86_64__)
struct Leaf {
  explicit Leaf(unsigned leaf, unsigned subleaf = 0) { __get_cpuid_count(leaf, subleaf, &a, &b, &c, &d); }
  unsigned a = 0, b = 0, c = 0, d = 0;
};

bool all(unsigned bits, unsigned wanted) { return (bits & wanted) == wanted; }

Cpu identify() {
  const unsigned vendor = Leaf(0).b;
  Cpu cpu = kNarrow;
  if (!all(Leaf(1).c, bit_OSXSAVE | bit_AVX | bit_FMA | bit_F16C)) return cpu;
  // The registers that the operating system saves: xmm and ymm; the masks and both halves of zmm.
  constexpr unsigned kYmmState = 0x06, kZmmState = 0xe0;
  unsigned saved = 0, high = 0;
  __asm__ volatile("xgetbv" : "=a"(saved), "=d"(high) : "c"(0));
  const Leaf extended(7);
  if (!all(saved, kYmmState) || !all(extended.b, bit_AVX2)) return cpu;
  cpu.features |= kHasAvx2;
  if (extended.a >= 1 && all(Leaf(7, 1).a, bit_AVXVNNI)) cpu.features |= kHasAvxVnni;
  if (!all(saved, kZmmState) || !all(extended.b, bit_AVX512F | bit_AVX512BW | bit_AVX512DQ | bit_AVX512VL)) return cpu;
  const uint32_t features = cpu.features;
  // AMX-BF16, AMX-TILE and AMX-INT8, which compilers name differently; the tiles' configuration and data.
  constexpr unsigned kAmx = 1U << 22 | 1U << 24 | 1U << 25, kTileState = 3U << 17;
  // AMD's families are 15 plus this field, and Zen 5's is 26.
  constexpr unsigned kZen5Field = 11;
  cpu = vendor != signature_INTEL_ebx ? kAmd : all(extended.d, kAmx) ? kXeonWithAmx : kXeon;
  if (vendor == signature_AMD_ebx && (Leaf(1).a >> 20 & 255) >= kZen5Field) cpu = kWideAmd;
  cpu.features = features | kHasAvx512;
  if (all(extended.c, bit_AVX512VNNI)) cpu.features |= kHasAvx512Vnni;
  if (extended.a >= 1 && all(Leaf(7, 1).a, bit_AVX512BF16)) cpu.features |= kHasAvx512Bf16;
  if (all(extended.d, kAmx) && all(saved, kTileState)) cpu.features |= kHasAmx;
  return cpu;
}
#elif defined(__aarch64__)
Cpu identify() {
  Cpu cpu = kArm;
  if (has_neon_dot()) cpu.features |= kHasNeonDot;
  if (has_neon_matrix()) cpu.features |= kHasNeonMatrix;
  return cpu;
}
#else
Cpu identify() { return kOther; }
#endif

}  // namespace

Cpu probe_cpu() {
  Cpu cpu = identify();
  constexpr int64_t kLeast = 256 << 10, kMost = 2 << 20;
  if (const int64_t told = level2_cache_bytes(); told > 0) cpu.l2_bytes = std::clamp(told, kLeast, kMost);
  return cpu;
}

}  // namespace tilefold::cpu
