// The machine as the estimates see it. All costs are cycles of one core.
//
// An algorithm's estimate is its time on kRatedWorkers threads, scaled to the real count. So the ranking of algorithms,
// and with it every bit of the result, is the same for any number of threads; only the tiles differ.
#pragma once

#include <algorithm>

#include "cpu/runtime/grid.hpp"
#include "cpu/runtime/machine.hpp"
#include "cpu/runtime/tasks.hpp"

namespace tilefold::cpu {

constexpr int kRatedWorkers = 2;
constexpr double kCyclesPerSecond = 3.5e9;
/// Claiming a task and working out its place.
constexpr double kTaskCycles = 400;
/// Handing work to other threads and hearing back from them.
constexpr double kWakeCycles = 4000;

inline double estimated_seconds(double rated_cycles, const Target& target, const Schedule& schedule) {
  return rated_cycles * kRatedWorkers / target.workers / kCyclesPerSecond * schedule.slowdown();
}

/// The rated cycles above which an estimate cannot win, with room for rounding.
inline double cycles_to_beat(const Target& target) {
  return target.seconds_to_beat * target.workers / kRatedWorkers * kCyclesPerSecond * (1 + 1e-9);
}

inline bool is_beaten(double rated_cycles, const Target& target) { return rated_cycles > cycles_to_beat(target); }
constexpr const char* kBeaten = "is slower";
constexpr const char* kNoTaskFits = "the inputs of one output do not fit in a thread's scratch memory";

/// The rated cycles of one multiply-add for each tap at each position, which no estimate of a direct sum is below.
inline double least_product_cycles(const Problem& problem, const Microkernels& isa) {
  double products = real(problem.batch) * real(problem.groups * problem.in_channels * problem.out_channels);
  for (const Axis& axis : problem.axes)
    products *= real(axis.kernel) * real(ceil_div(axis.out, problem.transposed ? axis.stride : 1));
  return products / isa.lanes * isa.fma_cycles / kRatedWorkers;
}

/// The rated cycles of packing, where it counts. A buffer past the 64 MiB that a thread keeps is fresh pages each time.
inline double pack_cycles(const Problem& problem, const Target& target, double packed_floats) {
  constexpr double kPerWeight = 0.8, kPerPackedFloat = 1.5, kPerFreshFloat = 4, kRecycledFloats = 16e6;
  if (!target.packs_every_call) return 0;
  const double weights = real(problem.groups * problem.in_channels * problem.out_channels * problem.taps());
  const double per_float = kPerPackedFloat + (packed_floats > kRecycledFloats ? kPerFreshFloat : 0);
  return (weights * kPerWeight + packed_floats * per_float) / kRatedWorkers;
}

/// Whether the tensors are large enough for prefetching to repay its instructions: the shared cache needs none.
inline bool is_worth_prefetching(const Problem& problem) {
  constexpr double kLeastBytes = 8e6;
  return problem.least_bytes() > kLeastBytes;
}

/// The bytes that a task can count on finding in the second-level cache again.
inline double cache_budget() { return 0.6 * real(l2_cache_bytes()); }

/// The share of a working set that has left that cache by the time it is read again.
inline double overflow(double bytes) { return std::clamp(bytes / cache_budget() - 1, 0.0, 1.0); }

/// To bring in `bytes` that belong to `footprint` bytes, all of which are read in turn.
inline double fetch_cycles(double bytes, double footprint) {
  constexpr double kSharedCacheBytes = 16e6, kSharedCacheRate = 16, kMemoryRate = 6;  // rates in bytes per cycle
  const double missed = std::clamp(footprint / kSharedCacheBytes - 1, 0.0, 1.0);
  return bytes * ((1 - missed) / kSharedCacheRate + missed / kMemoryRate);
}

/// Prefetching hides most of the shorter of the two behind the longer.
inline double overlapped(double arithmetic, double memory) {
  return std::max(arithmetic, memory) + 0.3 * std::min(arithmetic, memory);
}

/// One `load` or `store` of a matrix between a tensor and a tile that has its channels, or else its pixels, together.
inline double move_cycles(const Microkernels& isa, Steps tensor, bool tile_channels_last, double pixels,
                          double channels) {
  constexpr double kPerVector = 2.5, kPerRow = 2, kPerTransposedVector = 7, kPerElement = 2;
  const double lanes = isa.lanes, along = tile_channels_last ? channels : pixels, across = pixels * channels / along;
  const auto vectors = [&](double count) { return real(static_cast<int64_t>((count + lanes - 1) / lanes)); };
  // Each channel of a channels-first tensor is a stream of its own, too short for the hardware to prefetch.
  constexpr int64_t kPageElements = 1024;
  const double call = 60 + (tensor.pixel == 1 && tensor.channel >= kPageElements ? 15 * channels : 0);
  const double scale = isa.lanes >= 16 ? 1 : 0.6;
  if ((tile_channels_last ? tensor.channel : tensor.pixel) == 1 && along > 1)
    return call + across * (vectors(along) * kPerVector * scale + kPerRow);
  if ((tile_channels_last ? tensor.pixel : tensor.channel) != 1) return call + pixels * channels * kPerElement;
  if (along == 1) return call + vectors(across) * kPerVector;
  return call + vectors(pixels) * vectors(channels) * lanes * kPerTransposedVector * scale;
}

/// One call of a product microkernel over `rows` by `vectors` sums of `depth` terms each.
inline double product_cycles(const Microkernels& isa, double rows, double vectors, double depth) {
  constexpr double kCall = 60, kBlock = 35, kFmaLatency = 4, kPerSum = 2;
  const double held = isa.panel_rows * isa.panel_vectors, block_rows = std::min(8.0, held / vectors);
  const double blocks = real(static_cast<int64_t>(rows / block_rows + 0.999)), mean_rows = rows / blocks;
  const double loads = mean_rows + vectors + 1, fmas = mean_rows * vectors;
  const double step = std::max(kFmaLatency, (std::max(fmas, loads) + 0.12 * loads) * isa.fma_cycles);
  return kCall + blocks * (kBlock + fmas * kPerSum * isa.fma_cycles + depth * step);
}

}  // namespace tilefold::cpu
