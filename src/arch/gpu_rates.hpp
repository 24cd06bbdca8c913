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
  double box = 0, copied_unit = 0;  ///< where threads do the work of TMA
  /// For a block's sums in fp8 to leave the tensor cores, and for each of them to be added. From an H200.
  double drain = 60, promoted_sum = 2;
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
  double float_rows = 32, turned_byte = 0.03;  ///< in tf32: to load the rows of a product, and to turn y
};

// The same with mma.sync and cp.async, from an H200 under TILEFOLD_ARCH=sm_86. Those of memory stay the H100's, and so
// do those that no channels-last layer shows.
// clang-format off
inline constexpr Rates kMmaRates{
    .launch = 10300, .tensor = 1, .shared = 0.741, .resident_step = 101, .streamed_step = 136, .stage = 252,
    .byte_when_idle = 0.00839, .byte_when_busy = 0.00614, .row = 0.512, .raw_line = 1, .raw_byte = 0.005,
    .gather_load = 9.08, .gather_piece = 2.25, .gather_line = 0.83, .input_latency = 1810, .weight_latency = 767,
    .item = 1130, .sum = 5.87, .store = 17.5, .store_sector = 0.641, .partial_sector = 1.71, .store_line = 5.25,
    .exposed = 0.685, .first_byte = 0.00293, .relayout_launch = 3370, .plane_row = 0.5, .gather_unit = 87.6,
    .box = 560, .copied_unit = 52.4};

inline constexpr GradientRates kMmaGradientRates{
    .launch = 4020, .block = 15500, .tensor = 1.24, .shared = 0.612, .step = 8.13, .stage = 1050,
    .byte_when_idle = 0.00461, .byte_when_busy = 0.015, .row = 5.24, .load = 265, .latency = 406,
    .store = 5.56, .store_sector = 0.324, .reduce_launch = 717, .split = 3.75, .scattered_store = 0.0322};
// clang-format on

}  // namespace tilefold::cuda
