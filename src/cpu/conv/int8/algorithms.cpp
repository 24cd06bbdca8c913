#include "cpu/conv/int8/algorithms.hpp"

#include <algorithm>

#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/int8/bytes.hpp"
#include "cpu/runtime/machine.hpp"
#include "cpu/tile/live_taps.hpp"

namespace tilefold::cpu::int8 {
namespace {

// Bounds the table of steps.
constexpr double kMostWeights = 0x1p24;

const ProductKernels& first_of(std::span<const ProductKernels* const> products, std::initializer_list<Operands> kinds) {
  return **std::ranges::find_if(products, [&](const ProductKernels* dot) {
    return dot->tile_rows == 1 && std::ranges::count(kinds, dot->operands) > 0;
  });
}

const ProductKernels* matrix_among(std::span<const ProductKernels* const> products) {
  const auto found = std::ranges::find_if(
      products, [](const ProductKernels* dot) { return dot->tile_rows > 1 && dot->operands != Operands::bfloat16; });
  return found != products.end() ? *found : nullptr;
}

// Long steps, unless padding the runs to them costs more than they save.
int64_t step_for(const Problem& problem, const ProductKernels& dot, Run run) {
  int64_t taps = 1;
  for (int i = run == Run::window ? 0 : run == Run::row ? 2 : kAxes; i < kAxes; ++i)
    taps *= ceil_div(problem.axes[i].kernel, problem.transposed ? problem.axes[i].stride : 1);
  const int64_t words = ceil_div(taps * problem.in_channels, Encoding(problem, dot).per_word);
  return dot.tile_rows > 1 || 5 * round_up(words, dot.long_step) <= 6 * words ? dot.long_step : 1;
}

// Where a pixel's channels do not fill whole steps, a row of taps fills them together, so that a 7x7 layer of 3
// channels takes 42 words rather than 49.
Offer plan_panels(const Problem& problem, const Isa& isa, const Target& target, bool im2col,
                  const ProductKernels* matrix) {
  if (matrix != nullptr && !is_granted(*matrix)) return kNotGranted;
  const ProductKernels& dot = matrix != nullptr ? *matrix : dot_for(problem, isa);
  const bool fills_steps = problem.in_channels % (Encoding(problem, dot).per_word * dot.long_step) == 0;
  const Run run = im2col ? Run::window : !fills_steps && has_dense_rows(problem) ? Run::row : Run::tap;
  return plan_direct_in(std::make_shared<Bytes>(problem, isa.floats, dot, run, step_for(problem, dot, run)), target);
}

Offer plan_planes(const Problem& problem, const Isa& isa, const Target& target) {
  return plan_planar_in(std::make_shared<Bytes>(problem, isa.floats, dot_for(problem, isa)), target);
}

}  // namespace

Isa::Isa(std::span<const ProductKernels* const> products, const Microkernels& floats)
    : for_int8(first_of(products, {Operands::unsigned_by_signed, Operands::both_signed, Operands::int16})),
      for_uint8(first_of(products, {Operands::unsigned_by_signed, Operands::both_unsigned, Operands::int16})),
      wide(first_of(products, {Operands::int16})),
      matrix(matrix_among(products)),
      floats(floats) {}

std::vector<Algorithm> algorithms_on(const Isa& isa) {
  const auto make = [&](const char* name, auto plan, auto... more) {
    return Algorithm{.name = name,
                     .plan = [=](const Problem& problem, const Target& target) -> Offer {
                       const LiveTaps live(problem);
                       if (real(problem.in_channels) * real(live.problem.taps()) > kMostWeights)
                         return "needs at most 2^24 weights for each output channel";
                       return live.adapt(plan(live.problem, isa, target, more...));
                     },
                     .numbers = Numbers::quantized,
                     .takes_blocks = true};
  };
  std::vector<Algorithm> list{
      make("depthwise:int8", plan_depthwise),           make("planar:int8", plan_planes),
      make("winograd:2:int8", plan_winograd, 2),        make("winograd:3:int8", plan_winograd, 3),
      make("direct:int8", plan_panels, false, nullptr), make("im2col:int8", plan_panels, true, nullptr)};
  if (isa.matrix != nullptr) list.push_back(make("matrix:int8", plan_panels, false, isa.matrix));
  return list;
}

}  // namespace tilefold::cpu::int8
