#include "cpu/conv/int8/algorithms.hpp"

#include <algorithm>

#include "cpu/tile/live_taps.hpp"

namespace tilefold::cpu::int8 {
namespace {

const ProductKernels& first_of(std::span<const ProductKernels* const> products, std::initializer_list<Operands> kinds) {
  return **std::ranges::find_if(
      products, [&](const ProductKernels* dot) { return std::ranges::count(kinds, dot->operands) > 0; });
}

}  // namespace

Isa::Isa(std::span<const ProductKernels* const> products, const Microkernels& floats)
    : for_int8(first_of(products, {Operands::unsigned_by_signed, Operands::both_signed, Operands::int16})),
      for_uint8(first_of(products, {Operands::unsigned_by_signed, Operands::both_unsigned, Operands::int16})),
      wide(first_of(products, {Operands::int16})),
      floats(floats) {}

std::vector<Algorithm> algorithms_on(const Isa& isa) {
  const auto make = [&](const char* name, auto plan, auto... more) {
    return Algorithm{.name = name,
                     .plan =
                         [=](const Problem& problem, const Target& target) {
                           const LiveTaps live(problem);
                           return live.adapt(plan(live.problem, isa, target, more...));
                         },
                     .numbers = Numbers::quantized,
                     .takes_blocks = true};
  };
  return {make("depthwise:int8", plan_depthwise),    make("planar:int8", plan_planar),
          make("winograd:2:int8", plan_winograd, 2), make("winograd:3:int8", plan_winograd, 3),
          make("direct:int8", plan_direct),          make("im2col:int8", plan_im2col)};
}

}  // namespace tilefold::cpu::int8
