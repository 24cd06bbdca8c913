// The microkernels of the backward pass, as templates over the thin vector type.
#pragma once

#include "cpu/microkernels/activations.hpp"
#include "cpu/microkernels/float/products.hpp"

namespace tilefold::cpu::kernels {

template <class Isa, int kTaps>
[[gnu::noinline]] void correlate_tap_block(const CorrelateArgs& args, int64_t first_tap) {
  using Vec = typename Isa::Vec;
  Vec sums[kTaps];
  const float* x[kTaps];
  TILEFOLD_UNROLL
  for (int t = 0; t < kTaps; ++t) {
    sums[t] = Vec{};
    x[t] = args.x + args.taps[first_tap + t];
    __asm__("" : "+r"(x[t]));  // else the compiler keeps the offsets, and adds the base at every step
  }
  const float* y = args.y;
  const int64_t y_step = args.y_step;
  for (const int64_t *step = args.steps, *end = step + args.depth; step != end; ++step, y += y_step) {
    const Vec factor = Isa::in_register(Isa::load(y));
    TILEFOLD_UNROLL
    for (int t = 0; t < kTaps; ++t) sums[t] = Isa::fma(Isa::load(x[t] + *step), factor, sums[t]);
  }
  float* to = args.sums + first_tap * args.sums_step;
  TILEFOLD_UNROLL
  for (int t = 0; t < kTaps; ++t, to += args.sums_step) Isa::store(to, Isa::load(to) + sums[t]);
}

template <class Isa>
void correlate_taps(const CorrelateArgs& args) {
  constexpr int kMostTaps = 9;  // each takes an address register
  for_even_blocks<kMostTaps>(
      args.tap_count, [&]<int kTaps>(int64_t first)
                          __attribute__((always_inline)) { correlate_tap_block<Isa, kTaps>(args, first); });
}

/// Calls `through(saved, gradient)` for each vector.
template <class Isa, class Through>
TILEFOLD_INLINE void scale_with(const SlopeLineArgs& given, Through through) {
  using Vec = typename Isa::Vec;
  const SlopeLineArgs args = given;
  const int64_t rest = args.count % Isa::kLanes, whole = args.count - rest;
  for (int64_t i = 0; i < whole; i += Isa::kLanes)
    Isa::store(args.result + i, through(Isa::load(args.saved + i), Isa::load(args.gradient + i)) * args.scale);
  if (rest == 0) return;
  const Vec last = through(Isa::load_first(args.saved + whole, rest), Isa::load_first(args.gradient + whole, rest));
  Isa::store_first(args.result + whole, last * args.scale, rest);
}

/// The slope of a smooth activation at its input.
template <class Isa>
[[gnu::noinline]] typename Isa::Vec curve_slope(ActivationKind kind, typename Isa::Vec x) {
  using Vec = typename Isa::Vec;
  const Vec magnitude = x < 0 ? -x : x;
  if (kind == ActivationKind::gelu) {
    constexpr float kPeakDensity = 0.398942280F, kTiny = 1e-20F;
    const Vec below = magnitude < kTiny ? Isa::broadcast(0.5F) : Activator<Isa>({kind})(x) / x;
    return below + x * kPeakDensity * Activator<Isa>::exp_of_minus(0.5F * x * x);
  }
  // With e = exp(-|x|), the sigmoid's slope is e / (1 + e)^2, in which nothing cancels.
  const Vec e = Activator<Isa>::exp_of_minus(kind == ActivationKind::tanh ? 2 * magnitude : magnitude);
  const Vec upper = 1 / (1 + e), bell = e * upper * upper;
  if (kind == ActivationKind::silu) return (x < 0 ? e * upper : upper) + x * bell;
  return kind == ActivationKind::tanh ? 4 * bell : bell;
}

template <class Isa>
void slope(const SlopeLineArgs& args) {
  using Vec = typename Isa::Vec;
  const ActivationKind kind = args.activation.kind;
  const float alpha = args.activation.alpha, beta = args.activation.beta;
  if (kind == ActivationKind::none) return scale_with<Isa>(args, [](Vec, Vec g) { return g; });
  if (kind == ActivationKind::relu) return scale_with<Isa>(args, [](Vec s, Vec g) { return s <= 0 ? Vec{} : g; });
  if (kind == ActivationKind::leaky_relu)
    return scale_with<Isa>(args, [=](Vec s, Vec g) { return s > 0 ? g : g * alpha; });
  if (kind == ActivationKind::clamp)
    return scale_with<Isa>(args, [=](Vec s, Vec g) { return s <= alpha ? Vec{} : s >= beta ? Vec{} : g; });
  if (kind == ActivationKind::hardswish)
    return scale_with<Isa>(args, [](Vec s, Vec g) { return s <= -3 ? Vec{} : s >= 3 ? g : g * ((s + 1.5F) / 3); });
  if (!args.saved_is_output) return scale_with<Isa>(args, [=](Vec s, Vec g) { return g * curve_slope<Isa>(kind, s); });
  const float lowest = kind == ActivationKind::tanh ? -1 : 0;
  scale_with<Isa>(args, [=](Vec y, Vec g) { return g * ((y - lowest) * (1 - y)); });
}

}  // namespace tilefold::cpu::kernels
