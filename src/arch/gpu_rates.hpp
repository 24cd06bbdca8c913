// The rates of the two halo kernels' cost models. The values here are an H100's, and bench/calibrate fits others.
#pragma once

namespace tilefold::cuda {

/// Cycles for one of each of the `Demands` of a convolution.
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

/// Cycles for one of each thing that a weight gradient's plan asks of the chip.
struct GradientRates {
  double launch = 993, block = 5250;
  double tensor = 0.914, shared = 0.783, step = 10.7, stage = 58.6;
  double byte_when_idle = 0.00451, byte_when_busy = 0.014, row = 1.37, load = 28.8, latency = 393;
  double store = 5.03, store_sector = 0.307;
  double memory = 0.999, copied_byte = 0.00178;
  double reduce_launch = 852, reduce_byte = 0.0013, split = 3.26;
  double scattered_store = 0.03;
};

}  // namespace tilefold::cuda
