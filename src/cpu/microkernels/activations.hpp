// Activations on vectors. Each is accurate relative to its own value, tails included, and keeps NaN.
#pragma once

#include "cpu/microkernels/vector.hpp"

namespace tilefold::cpu::kernels {

template <class Isa>
class Activator {
  using Vec = typename Isa::Vec;
  using Bits = typename Isa::Bits;

 public:
  explicit Activator(const Activation& activation)
      : kind_(activation.kind), alpha_(Isa::broadcast(activation.alpha)), beta_(Isa::broadcast(activation.beta)) {}

  /// For none, relu and leaky_relu.
  [[nodiscard]] TILEFOLD_INLINE Vec rectify(Vec x) const {
    if (kind_ == ActivationKind::none) return x;
    return kind_ == ActivationKind::relu ? Isa::at_least(x, Vec{}) : x < 0 ? x * alpha_ : x;
  }

  TILEFOLD_INLINE Vec operator()(Vec x) const {
    if (kind_ == ActivationKind::clamp) return Isa::within(x, alpha_, beta_);
    return kind_ <= ActivationKind::leaky_relu ? rectify(x) : curve(kind_, x);
  }

  /// e^-x for x >= 0.
  TILEFOLD_INLINE static Vec exp_of_minus(Vec x) { return decay(x).value(); }

  /// For z >= 0. The caller may know z's square better than z.
  TILEFOLD_INLINE static Vec erfc(Vec z, Vec square) {
    // A least-squares fit of erfc(z) * exp(z * z) / t in t = 1 / (1 + z / 2), for z from 0 to 10.
    static constexpr float kFit[] = {-0.0601011783F, 0.289414446F, -0.496773996F, 0.288462228F, -0.0333693453F,
                                     0.205350472F,   0.242481313F, 0.282453645F,  0.282082365F};
    const Vec t = 1 / (1 + 0.5F * z);
    return t * polynomial(t, kFit) * decay(square).value();
  }

  TILEFOLD_INLINE static Vec fma(Vec a, float factor, Vec c) { return Isa::fma(a, Isa::broadcast(factor), c); }

  template <int kCount>
  TILEFOLD_INLINE static Vec polynomial(Vec x, const float (&coefficients)[kCount]) {
    Vec sum = Isa::broadcast(coefficients[0]);
    TILEFOLD_UNROLL
    for (int i = 1; i < kCount; ++i) sum = Isa::fma(sum, x, Isa::broadcast(coefficients[i]));
    return sum;
  }

  TILEFOLD_INLINE static Vec silu(Vec x) { return x * sigmoid(x); }

 private:
  static constexpr float kLargestExponent = 87;  // e to the power of this, or of minus this, is a normal float

  TILEFOLD_INLINE static Vec magnitude(Vec x) { return Isa::template as<Vec>(Isa::template as<Bits>(x) & 0x7fffffff); }

  // e^-x = power * (1 + rest) for x >= 0, where the power of two is 0 in place of a denormal.
  struct Decay {
    Vec power, rest;
    [[nodiscard]] TILEFOLD_INLINE Vec value() const { return Isa::fma(power, rest, power); }
  };

  TILEFOLD_INLINE static Decay decay(Vec x) {
    constexpr float kRounder = 0x1.8p23F, kLog2E = 1.44269504F, kLn2High = 0.693359375F, kLn2Low = -2.12194440e-4F;
    static constexpr float kSeries[] = {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1};
    const Vec exponent = -Isa::at_most(x, Isa::broadcast(kLargestExponent));
    const Vec rounded = fma(exponent, kLog2E, Isa::broadcast(kRounder)), n = rounded - kRounder;
    const Vec r = fma(n, -kLn2Low, fma(n, -kLn2High, exponent));
    const Vec power = Isa::template as<Vec>((Isa::template as<Bits>(rounded) + 127) << 23);
    return {x > kLargestExponent ? Vec{} : power, r * polynomial(r, kSeries)};
  }

  TILEFOLD_INLINE static Vec sigmoid(Vec x) {
    const Vec e = decay(magnitude(x)).value();
    return (x < 0 ? e : Isa::broadcast(1)) / (1 + e);
  }

  TILEFOLD_INLINE static Vec tanh(Vec x) {
    const Decay e = decay(2 * magnitude(x));
    const Vec below_one = Isa::fma(-e.power, e.rest, 1 - e.power), value = below_one / (2 - below_one);
    return x < 0 ? -value : value;
  }

  TILEFOLD_INLINE static Vec gelu(Vec x) {
    const Vec tail = 0.5F * erfc(magnitude(x) * 0.707106781F, 0.5F * x * x);
    return x * (x < 0 ? tail : 1 - tail);
  }

  [[gnu::noinline]] static Vec curve(ActivationKind kind, Vec x) {
    switch (kind) {
      case ActivationKind::sigmoid:
        return sigmoid(x);
      case ActivationKind::tanh:
        return tanh(x);
      case ActivationKind::silu:
        return silu(x);
      case ActivationKind::gelu:
        return gelu(x);
      default:
        return x * (Isa::within(x + 3, Vec{}, Isa::broadcast(6)) * (1.F / 6));
    }
  }

  ActivationKind kind_;
  Vec alpha_, beta_;
};

}  // namespace tilefold::cpu::kernels
