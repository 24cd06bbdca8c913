// The cost model of the halo kernel: what a plan asks of each part of the chip, and how long that takes.
#pragma once

#include "cuda/halo/plan.hpp"

namespace tilefold::cuda {

/// Counts for one item, unless they say otherwise.
struct Demands {
  bool stream, gather;
  double consumers;
  double rounds;  ///< items on the busiest multiprocessor
  double busy;    ///< the share of multiprocessors that have any
  double steps, stages;
  double tensor_cycles, shared_cycles;
  double input_bytes, weight_bytes, rows, raw_lines, raw_bytes;
  double gather_loads, gather_pieces, gather_lines, turns;
  double input_ahead, weights_ahead;  ///< stages that can be in flight
  double sums, stores;                ///< per consumer thread
  double store_sectors, partial_sectors;
  double store_lines;                                  ///< stretches of y that are contiguous
  double first_bytes;                                  ///< needed before the first product
  double memory_bytes, relayout_bytes, partial_bytes;  ///< for the whole problem
  double splits;
};

Demands demands_of(const Problem& problem, const Target& target, const HaloPlan& plan);

/// Cycles for one of each demand, fitted on an H100 by bench/calibrate.
struct Rates {
  double launch = 3480;
  double tensor = 0.906, shared = 0.755;
  double resident_step = 17.4, streamed_step = 96, stage = 76.7;
  double byte_when_idle = 0.0119,
         byte_when_busy = 0.00809;  ///< from the L2; the second grows with the blocks that compete
  double row = 2.09, raw_line = 6.14, raw_byte = 0.0361;
  double gather_load = 9.59, gather_piece = 3.56, gather_line = 0.642, turn = 263;
  double input_latency = 2020, weight_latency = 613;
  double item = 801, sum = 7.59, store = 30.6, store_sector = 1.26, partial_sector = 1.37, store_line = 1.99;
  double exposed = 0.629;  ///< the share of a streamed item's epilogue that nothing overlaps
  double first_byte = 0.00392;
  double memory = 1.03;
  double relayout_launch = 3580, relayout_byte = 0.00116;
  double reduce_launch = 3870, partial_byte = 0.00103, split = 310;
};

double cycles(const Demands& demands, const Rates& rates = {});

/// A bound below `cycles` for every tile shape, given the rest of the plan.
double least_cycles(const Problem& problem, const Target& target, const HaloPlan& plan);

}  // namespace tilefold::cuda
