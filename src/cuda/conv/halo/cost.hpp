// The cost model of the halo kernel: what a plan asks of each part of the chip, and how long that takes.
#pragma once

#include "arch/gpu_rates.hpp"
#include "cuda/conv/halo/plan.hpp"

namespace tilefold::cuda {

/// Counts for one item, unless they say otherwise.
struct Demands {
  bool stream, gather;
  double consumers;
  double rounds;  ///< items on the busiest multiprocessor
  double busy;    ///< the share of multiprocessors that have any
  double steps, stages;
  double tensor_cycles, shared_cycles;
  double drains, promoted_sums;  ///< of one warpgroup, in fp8
  double input_bytes, weight_bytes, rows, raw_lines, raw_bytes;
  double plane_rows, activated_bytes, gather_units;
  double boxes, copied_units;  ///< that one producer thread copies
  double gather_loads, gather_pieces, gather_lines, turns;
  double input_ahead, weights_ahead;  ///< stages that can be in flight
  double sums, requantized, stores;   ///< per consumer thread
  double store_sectors, partial_sectors;
  double store_lines;                                   ///< stretches of y that are contiguous
  double first_bytes;                                   ///< needed before the first product
  double memory_cycles, relayout_bytes, partial_bytes;  ///< for a whole slab
  double splits, slabs;
};

Demands demands_of(const Problem& problem, const Target& target, const HaloPlan& plan);

double cycles(const Demands& demands, const Rates& rates);

/// A bound below `cycles` for every tile shape, given the rest of the plan.
double least_cycles(const Problem& problem, const Target& target, const HaloPlan& plan);

}  // namespace tilefold::cuda
