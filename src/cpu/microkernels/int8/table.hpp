// Every integer microkernel, instantiated for one instruction set.
#pragma once

#include "cpu/microkernels/int8/moves.hpp"
#include "cpu/microkernels/int8/products.hpp"
#include "cpu/microkernels/int8/transforms.hpp"

namespace tilefold::cpu::int8::kernels {

template <class D, bool kLanewiseAlone = false>
constexpr DotKernels make_dot_kernels() {
  DotKernels table{.operands = D::kOperands,
                   .long_step = D::kByLane ? 4 : 1,
                   .panel_vectors = D::kPanelVectors,
                   .panel_rows = rows_for<D>(Form::panel, D::kPanelVectors),
                   .planar_columns = D::kPlanarColumns,
                   .dot_cycles = D::kCycles,
                   .multiply_panel = nullptr,
                   .multiply_planar = nullptr,
                   .multiply_lanewise = multiply<D, Form::lanewise, 1>,
                   .roll = roll<typename D::Isa, D::kOperands == Operands::int16>,
                   .winograd = nullptr};
  if constexpr (!kLanewiseAlone) {
    table.multiply_panel = multiply_panel<D>;
    table.multiply_planar = multiply<D, Form::planar, D::kPlanarColumns>;
    if constexpr (D::kOperands == Operands::int16) table.winograd = find_transforms<typename D::Isa>;
  }
  return table;
}

template <class Wide, class ForInt8 = Wide, class ForUint8 = ForInt8>
constexpr IntegerKernels make_table(const char* name) {
  using Isa = typename Wide::Isa;
  return {.name = name,
          .lanes = Isa::kLanes,
          .for_int8 = make_dot_kernels<ForInt8>(),
          .for_uint8 = make_dot_kernels<ForUint8>(),
          .wide = make_dot_kernels<Wide, true>(),
          .copy = copy<Isa>,
          .widen = widen<Isa>,
          .scale = scale<Isa>};
}

}  // namespace tilefold::cpu::int8::kernels
