// Every integer microkernel, instantiated for one instruction set.
#pragma once

#include "cpu/microkernels/int8/moves.hpp"
#include "cpu/microkernels/int8/products.hpp"
#include "cpu/microkernels/int8/transforms.hpp"

namespace tilefold::cpu::int8::kernels {

template <class Isa, bool kWide>
constexpr IntegerKernels kIntegerKernels{copy<Isa>, widen<Isa>, roll<Isa, kWide>, scale<Isa>};

template <class D, bool kLanewiseAlone = false>
constexpr ProductKernels make_products(const char* name) {
  using Isa = typename D::Isa;
  ProductKernels table{.name = name,
                       .operands = D::kOperands,
                       .lanes = Isa::kLanes,
                       .offset_unit = kWordBytes,
                       .long_step = D::kByLane ? 4 : 1,
                       .panel_vectors = D::kPanelVectors,
                       .panel_rows = rows_for<D>(Form::panel, D::kPanelVectors),
                       .planar_columns = D::kPlanarColumns,
                       .cycles = D::kCycles,
                       .multiply_panel = nullptr,
                       .multiply_planar = nullptr,
                       .multiply_lanewise = multiply<D, Form::lanewise, 1>,
                       .winograd = nullptr,
                       .integers = &kIntegerKernels<Isa, D::kOperands == Operands::int16>};
  if constexpr (!kLanewiseAlone) {
    table.multiply_panel = multiply_panel<D>;
    table.multiply_planar = multiply<D, Form::planar, D::kPlanarColumns>;
    if constexpr (D::kOperands == Operands::int16) table.winograd = find_transforms<Isa>;
  }
  return table;
}

}  // namespace tilefold::cpu::int8::kernels
