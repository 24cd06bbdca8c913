// Every microkernel, instantiated for one instruction set.
#pragma once

#include "cpu/microkernels/blocks.hpp"
#include "cpu/microkernels/carafe.hpp"
#include "cpu/microkernels/lanewise.hpp"
#include "cpu/microkernels/moves.hpp"
#include "cpu/microkernels/peaks.hpp"
#include "cpu/microkernels/pointwise.hpp"
#include "cpu/microkernels/products.hpp"
#include "cpu/microkernels/transforms.hpp"

namespace tilefold::cpu::kernels {

template <class Isa>
constexpr Microkernels make_table(const char* name) {
  return {.name = name,
          .lanes = Isa::kLanes,
          .panel_vectors = Isa::kPanelVectors,
          .panel_rows = rows_for<Isa>(Isa::kPanelVectors),
          .planar_columns = Isa::kPlanarColumns,
          .fma_cycles = Isa::kFmaCycles,
          .load = load<Isa>,
          .store = store<Isa>,
          .load_blocks = load_blocks<Isa>,
          .store_blocks = store_blocks<Isa>,
          .deal = deal<Isa>,
          .multiply_panel = multiply_panel<Isa>,
          .multiply_planar = multiply_planar<Isa>,
          .multiply_lanewise = multiply_lanewise<Isa>,
          .spread = spread<Isa>,
          .accumulate = accumulate<Isa>,
          .winograd = find_transforms<Isa>,
          .row_peaks = row_peaks<Isa>,
          .column_peaks = column_peaks<Isa>,
          .window_peaks = window_peaks<Isa>,
          .survey = survey<Isa>,
          .blend = blend<Isa>,
          .correlate = correlate<Isa>,
          .softmax = softmax<Isa>,
          .pointwise = make_pointwise<Isa>()};
}

}  // namespace tilefold::cpu::kernels
