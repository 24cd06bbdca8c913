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
  double input_bytes, weight_bytes, rows;
  double gather_loads, gather_pieces;
  double input_ahead, weights_ahead;  ///< stages that can be in flight
  double sums, stores;                ///< per consumer thread
  double store_sectors;
  double first_bytes;                                  ///< needed before the first product
  double memory_bytes, relayout_bytes, partial_bytes;  ///< for the whole problem
  double splits;
};

Demands demands_of(const Problem& problem, const Target& target, const HaloPlan& plan);

/// Cycles for one of each demand, fitted on an H100 by bench/calibrate.
struct Rates {
  double launch = 3000;
  double tensor = 1.05, shared = 1.0;
  double resident_step = 10, streamed_step = 10, stage = 30;
  double byte_when_idle = 0.018, byte_when_busy = 0.01;  ///< from the L2; the second grows with the blocks that compete
  double row = 1.0;
  double gather_load = 4, gather_piece = 20, gather_byte = 0.03;
  double input_latency = 1200, weight_latency = 900;
  double item = 400, sum = 4, store = 15, store_sector = 1.2;
  double exposed = 0.8;  ///< the share of a streamed item's epilogue that nothing overlaps
  double first_byte = 0.03;
  double memory = 1.0;
  double relayout_launch = 3500, relayout_byte = 0.0008;
  double reduce_launch = 3500, partial_byte = 0.0008, split = 100;
};

double cycles(const Demands& demands, const Rates& rates = {});

/// A bound below `cycles` for every tile shape, given the rest of the plan.
double least_cycles(const Problem& problem, const Target& target, const HaloPlan& plan);

}  // namespace tilefold::cuda
