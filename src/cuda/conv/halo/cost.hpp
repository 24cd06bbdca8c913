// The cost model of the halo kernel: what a plan asks of each part of the chip, and how long that takes.
#pragma once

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
  double input_bytes, weight_bytes, rows, raw_lines, raw_bytes;
  double plane_rows, activated_bytes, gather_units;
  double gather_loads, gather_pieces, gather_lines, turns;
  double input_ahead, weights_ahead;  ///< stages that can be in flight
  double sums, requantized, stores;   ///< per consumer thread
  double store_sectors, partial_sectors;
  double store_lines;                                  ///< stretches of y that are contiguous
  double first_bytes;                                  ///< needed before the first product
  double memory_bytes, relayout_bytes, partial_bytes;  ///< for the whole problem
  double splits;
};

Demands demands_of(const Problem& problem, const Target& target, const HaloPlan& plan);

/// Cycles for one of each demand, fitted on an H100 by bench/calibrate.
struct Rates {
  double launch = 3270;
  double tensor = 0.912, shared = 0.775;
  double resident_step = 22.6, streamed_step = 76.1, stage = 70.2;
  double byte_when_idle = 0.00743,
         byte_when_busy = 0.00564;  ///< from the L2; the second grows with the blocks that compete
  double row = 2.3, raw_line = 5.28, raw_byte = 0.0389;
  double gather_load = 9.82, gather_piece = 2.08, gather_line = 0.731, turn = 294;
  double input_latency = 2100, weight_latency = 571;
  double item = 693, sum = 10.8, requantize = 20, store = 24.1, store_sector = 1.13, partial_sector = 1.19,
         store_line = 4.56;
  double exposed = 0.797;  ///< the share of a streamed item's epilogue that nothing overlaps
  double first_byte = 0.00252;
  double memory = 1.03;
  double relayout_launch = 3100, relayout_byte = 0.00113;
  double reduce_launch = 2320, partial_byte = 0.0014, split = 537;
  double plane_row = 2.21, activated_byte = 0.0831, gather_unit = 74.1;
};

double cycles(const Demands& demands, const Rates& rates = {});

/// A bound below `cycles` for every tile shape, given the rest of the plan.
double least_cycles(const Problem& problem, const Target& target, const HaloPlan& plan);

}  // namespace tilefold::cuda
