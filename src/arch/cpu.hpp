// Processors as data: what this one has, and how fast its family is. Planners ask here, and nothing else asks the
// processor, so a new family or feature is one more entry.
#pragma once

#include <cstdint>

namespace tilefold::cpu {

/// Bits of `Cpu::features`. Each implies that the operating system saves the registers that it needs.
enum Feature : uint32_t {
  kBaseline = 0,
  kHasAvx2 = 1,  ///< with FMA and F16C
  kHasAvxVnni = 2,
  kHasAvx512 = 4,  ///< F, BW, DQ and VL
  kHasAvx512Vnni = 8,
  kHasNeonDot = 16,
  kHasNeonMatrix = 32,  ///< i8mm and bf16
  kHasAvx512Bf16 = 64,
  kHasAmx = 128,  ///< of int8 and bfloat16; the process must still ask for the tile state
};

/// What the cost model knows of a family. Times are cycles of one core. bench/calibrate reads it as a list of doubles.
struct Rates {
  double cycles_per_second;
  double pipe_lanes;   ///< floats that a multiply-add unit takes at once; a wider vector takes several turns
  double fma_latency;  ///< or whatever else keeps a step of a small block from being shorter
  double task;         ///< claiming a task and working out its place
  double wake;         ///< handing work to other threads and hearing back from them
  struct {
    double shared_cache_bytes;
    double shared_cache_rate, main_rate;  ///< bytes in a cycle
    double least_prefetched_bytes;        ///< tensors below this do not repay the instructions
    double usable_share;                  ///< of the second-level cache
    double exposed_share;                 ///< of the shorter of arithmetic and fetching, which run side by side
    double cold_share;                    ///< of weights that fit in that cache, at their first use in a call
  } memory;
  struct {
    double call, block, per_sum;  ///< of a product microkernel, beside its multiply-adds
    double per_load;              ///< in multiply-adds
  } product;
  struct {
    double call, per_row, per_vector, per_transposed_vector, per_element;
    double per_stream;     ///< a channel of a channels-first tensor, too short for the hardware to prefetch
    double narrow_vector;  ///< what one of under 16 lanes takes, as a share
  } move;
  struct {
    double per_weight, per_packed_float;
    double per_fresh_float;  ///< more, on pages that are touched for the first time
    double per_late_float;   ///< in place of all three, where a task packs within its own cache
  } pack;
  // Each algorithm's own loops. A `spill` or `weights` multiplies the bytes that leave the cache.
  struct {
    double spill, weights;
  } tiled;
  struct {
    double unaligned_load, per_column;  ///< in multiply-adds
  } planar;
  struct {
    double call, per_shifted_vector;
  } tapwise;
  struct {
    double call, block;
    double per_spread_vector, per_tap, per_sum;  ///< in multiply-adds
  } depthwise;
  struct {
    double per_added_vector, spill;
  } col2im;
  struct {
    double pass, per_input_vector, per_output_vector;
    double per_point;  ///< of a vector of sums, for leaving the first-level cache between the stages
    double spill, weights;
  } winograd;
};

struct Cpu {
  const char* family;
  Rates rates;
  int64_t l2_bytes;               ///< of one core
  double bfloat16_dot_turns = 1;  ///< what a vector of pairs takes, in multiply-adds of floats
  uint32_t features = kBaseline;

  [[nodiscard]] bool has(uint32_t wanted) const { return (features & wanted) == wanted; }
};

Cpu probe_cpu();

/// The result of one probe. Only a calibration changes it.
inline Cpu& probed_cpu() {
  static Cpu cpu = probe_cpu();
  return cpu;
}

inline const Cpu& this_cpu() { return probed_cpu(); }

}  // namespace tilefold::cpu
