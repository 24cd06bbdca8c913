// Every microkernel, instantiated for one instruction set.
#pragma once

#include "cpu/microkernels/float/blocks.hpp"
#include "cpu/microkernels/float/carafe.hpp"
#include "cpu/microkernels/float/dots.hpp"
#include "cpu/microkernels/float/gradient.hpp"
#include "cpu/microkernels/float/lanewise.hpp"
#include "cpu/microkernels/float/moves.hpp"
#include "cpu/microkernels/float/peaks.hpp"
#include "cpu/microkernels/float/pointwise.hpp"
#include "cpu/microkernels/float/products.hpp"
#include "cpu/microkernels/float/transforms.hpp"

namespace tilefold::cpu::kernels {

template <class Isa>
constexpr Microkernels make_table(const char* name) {
  return {.name = name,
          .lanes = Isa::kLanes,
          .dot = {.name = name,
                  .operands = Operands::float32,
                  .lanes = Isa::kLanes,
                  .offset_unit = 1,
                  .long_step = 1,
                  .panel_vectors = Isa::kPanelVectors,
                  .panel_rows = rows_for<Isa>(Isa::kPanelVectors),
                  .planar_columns = Isa::kPlanarColumns,
                  .cycles = Isa::kFmaCycles,
                  .multiply_panel = multiply_panel<Isa>,
                  .multiply_planar = multiply_planar<Isa>,
                  .multiply_lanewise = nullptr,
                  .winograd = find_transforms<Isa>,
                  .integers = nullptr},
          .dots = {.name = name,
                   .operands = Operands::float32,
                   .lanes = 1,
                   .offset_unit = 1,
                   .long_step = Isa::kLanes,
                   .panel_vectors = Isa::kPlanarColumns,
                   .panel_rows = rows_for<Isa>(Isa::kPlanarColumns),
                   .planar_columns = 0,
                   .cycles = Isa::kFmaCycles,
                   .multiply_panel = multiply_dots<Isa>,
                   .multiply_planar = nullptr,
                   .multiply_lanewise = nullptr,
                   .winograd = nullptr,
                   .integers = nullptr,
                   .column_words = Isa::kLanes},
          .load = load<Isa>,
          .store = store<Isa>,
          .load_blocks = load_blocks<Isa>,
          .store_blocks = store_blocks<Isa>,
          .deal = deal<Isa>,
          .multiply_lanewise = multiply_lanewise<Isa>,
          .spread = spread<Isa>,
          .accumulate = accumulate<Isa>,
          .row_peaks = row_peaks<Isa>,
          .row_squares = measure_rows<Isa, true, false>,
          .window_peaks = window_peaks<Isa>,
          .tally = tally<Isa>,
          .survey = survey<Isa>,
          .correlate_taps = correlate_taps<Isa>,
          .slope = slope<Isa>,
          .blend = blend<Isa>,
          .correlate = correlate<Isa>,
          .softmax = softmax<Isa>,
          .pointwise = make_pointwise<Isa>()};
}

}  // namespace tilefold::cpu::kernels
