// The machine as the estimates see it. All costs are cycles of one core.
//
// An algorithm's estimate is its time on kRatedWorkers threads, scaled to the real count. So the ranking of algorithms,
// and with it every bit of the result, is the same for any number of threads; only the tiles differ.
#pragma once

#include <algorithm>
#include <cmath>

#include "arch/cpu.hpp"
#include "cpu/microkernels/contract.hpp"
#include "cpu/runtime/grid.hpp"
#include "cpu/runtime/tasks.hpp"

namespace tilefold::cpu {

constexpr int kRatedWorkers = 2;

inline const Rates& rates() { return this_cpu().rates; }

/// Whether one instruction multiplies as many rows as a vector has lanes, as a matrix unit does.
inline bool has_whole_tiles(const ProductKernels& dot) { return dot.tile_rows > 1 && dot.tile_rows >= dot.lanes; }

/// Whether a vector runs along the depth, so that each holds one sum.
inline bool are_dot_products(const ProductKernels& dot) { return dot.lanes == 1; }

/// One multiply-add of a whole vector, at best.
inline double vector_cycles(const ProductKernels& dot) {
  if (dot.tile_rows > 1) return dot.cycles;
  return dot.cycles * std::max((are_dot_products(dot) ? dot.long_step : dot.lanes) / rates().pipe_lanes, 1.0) *
         (dot.operands == Operands::bfloat16 ? this_cpu().bfloat16_dot_turns : 1);
}

inline double estimated_seconds(double rated_cycles, const Target& target, const Schedule& schedule) {
  return rated_cycles * kRatedWorkers / target.workers / rates().cycles_per_second * schedule.slowdown();
}

/// The rated cycles above which an estimate cannot win, with room for rounding.
inline double cycles_to_beat(const Target& target) {
  return target.seconds_to_beat * target.workers / kRatedWorkers * rates().cycles_per_second * (1 + 1e-9);
}

inline bool is_beaten(double rated_cycles, const Target& target) { return rated_cycles > cycles_to_beat(target); }
constexpr const char* kBeaten = "is slower";
constexpr const char* kNoTaskFits = "the inputs of one output do not fit in a thread's scratch memory";

/// The rated cycles of one multiply-add for each tap at each position, which no estimate of a direct sum is below.
inline double least_product_cycles(const Problem& problem, const Microkernels& isa) {
  double products = real(problem.batch) * real(problem.groups * problem.in_channels * problem.out_channels);
  for (const Axis& axis : problem.axes)
    products *= real(axis.kernel) * real(ceil_div(axis.out, problem.transposed ? axis.stride : 1));
  return products / isa.lanes * vector_cycles(isa.dot) / kRatedWorkers;
}

/// The rated cycles of packing, where it counts. A buffer past the 512 MiB that a thread keeps is fresh pages each
/// time.
inline double pack_cycles(const Problem& problem, const Target& target, double packed_floats) {
  constexpr double kRecycledFloats = 134e6;
  const auto& pack = rates().pack;
  if (!target.packs_every_call) return 0;
  const double weights = real(problem.groups * problem.in_channels * problem.out_channels * problem.taps());
  const double per_float = pack.per_packed_float + (packed_floats > kRecycledFloats ? pack.per_fresh_float : 0);
  return (weights * pack.per_weight + packed_floats * per_float) / kRatedWorkers;
}

/// Whether the tensors are large enough for prefetching to repay its instructions: the shared cache needs none.
inline bool is_worth_prefetching(const Problem& problem) {
  return problem.least_bytes() > rates().memory.least_prefetched_bytes;
}

/// The bytes that a task can count on finding in the second-level cache again.
inline double cache_budget() { return rates().memory.usable_share * real(this_cpu().l2_bytes); }

/// The share of a working set that has left that cache by the time it is read again.
inline double overflow(double bytes) { return std::clamp(bytes / cache_budget() - 1, 0.0, 1.0); }

/// The share of its weights that a task fetches, where it has `share` of the positions that they serve.
inline double fetched_share(double held_bytes, double share) {
  return std::max(overflow(held_bytes), std::min(1.0, share * rates().memory.cold_share));
}

/// To bring in `bytes` that belong to `footprint` bytes, all of which are read in turn.
inline double fetch_cycles(double bytes, double footprint) {
  const auto& memory = rates().memory;
  const double missed = std::clamp(footprint / memory.shared_cache_bytes - 1, 0.0, 1.0);
  return bytes * ((1 - missed) / memory.shared_cache_rate + missed / memory.main_rate);
}

/// Prefetching hides most of the shorter of the two behind the longer.
inline double overlapped(double arithmetic, double memory) {
  return std::max(arithmetic, memory) + rates().memory.exposed_share * std::min(arithmetic, memory);
}

/// One `load` or `store` of a matrix between a tensor and a tile that has its channels, or else its pixels, together.
inline double move_cycles(int vector_lanes, Steps tensor, bool tile_channels_last, double pixels, double channels) {
  const auto& move = rates().move;
  const double lanes = vector_lanes, along = tile_channels_last ? channels : pixels, across = pixels * channels / along;
  const auto vectors = [&](double count) { return real(static_cast<int64_t>((count + lanes - 1) / lanes)); };
  constexpr int64_t kPageElements = 1024;
  const double call =
      move.call + (tensor.pixel == 1 && tensor.channel >= kPageElements ? move.per_stream * channels : 0);
  const double scale = vector_lanes >= 16 ? 1 : move.narrow_vector;
  if ((tile_channels_last ? tensor.channel : tensor.pixel) == 1 && along > 1)
    return call + across * (vectors(along) * move.per_vector * scale + move.per_row);
  if ((tile_channels_last ? tensor.pixel : tensor.channel) != 1) return call + pixels * channels * move.per_element;
  if (along == 1 && tile_channels_last) return call + vectors(across) * move.per_vector;
  return call + vectors(pixels) * vectors(channels) * lanes * move.per_transposed_vector * scale;
}

/// One call of a product microkernel over `rows` by `vectors` sums of `depth` terms each.
inline double product_cycles(const ProductKernels& dot, double rows, double vectors, double depth) {
  const auto& product = rates().product;
  const double fma = vector_cycles(dot);
  if (has_whole_tiles(dot)) {
    // Tiles are configured for each call, and their sums leave through memory, a row at a time.
    constexpr double kConfiguring = 250, kPerRow = 12, kPerSum = 8;
    return product.call + kConfiguring +
           std::ceil(rows / dot.tile_rows) * dot.tile_rows * (kPerRow + vectors * (kPerSum + depth * fma));
  }
  const double held = dot.panel_rows * dot.panel_vectors, block_rows = std::min(8.0, held / vectors);
  const double blocks = real(static_cast<int64_t>(rows / block_rows + 0.999)), mean_rows = rows / blocks;
  const double loads = mean_rows + vectors + 1, fmas = mean_rows * vectors;
  const double step = std::max(rates().fma_latency, (std::max(fmas, loads) + product.per_load * loads) * fma);
  if (are_dot_products(dot)) {
    // Each sum's lanes are added up, and it is stored alone.
    const double per_dot = 2 + dot.long_step / 4.0;
    return product.call + blocks * (product.block + fmas * per_dot + depth / dot.long_step * step);
  }
  return product.call + blocks * (product.block + fmas * product.per_sum * fma + depth * step);
}

}  // namespace tilefold::cpu
