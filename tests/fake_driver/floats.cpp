// Instructions on floats, and conversions. An approximate instruction is made about as coarse as PTX allows.
#include <cfenv>

#include "fake_driver/machine.hpp"

namespace emulator {
namespace {

using Formula = double (*)(double, double, double);

// What an instruction's modifiers do to each operand and result.
struct Modifiers {
  explicit Modifiers(const Instruction& in)
      : rounding(in.rounding()),
        flushes(in.has("ftz")),
        to_unit(in.has("sat")),
        rectifies(in.has("relu")),
        finite(in.has("satfinite")) {}

  [[nodiscard]] double flushed(const Type& t, double x) const {
    const double least = t.bits == 64 ? 0x1p-1022 : t.exponent_bits == 8 ? 0x1p-126 : 0;
    return flushes && std::abs(x) < least ? std::copysign(0.0, x) : x;
  }
  [[nodiscard]] double read(const Type& t, u64 bits) const { return flushed(t, decode(t, bits)); }
  [[nodiscard]] u64 write(const Type& t, double x) const {
    if (to_unit) x = x > 0 ? std::min(x, 1.0) : 0;
    if (rectifies && x <= 0) x = 0;
    return encode(t, flushed(t, x), rounding, finite);
  }

  Rounding rounding;
  bool flushes, to_unit, rectifies, finite;
};

// A sum whose last bit is set if it is inexact, so that rounding it again to fewer bits is right in any direction.
double odd_sum(double a, double b) {
  const double sum = a + b, part = sum - a, lost = (a - (sum - part)) + (b - part);
  if (!std::isfinite(sum) || lost == 0 || (std::bit_cast<u64>(sum) & 1) != 0) return sum;
  return std::nextafter(sum, lost > 0 ? INFINITY : -INFINITY);
}

double keep_bits(double x, int bits) {
  return x != x
             ? x
             : std::bit_cast<double>((std::bit_cast<u64>(x) + (u64{1} << (51 - bits))) >> (52 - bits) << (52 - bits));
}

// The hardware's sine takes turns in fp32, and gives a fixed-point number.
double coarse_sine(double x, double phase) {
  constexpr double kTurn = 6.283185307179586;
  const double turns = decode(kF32, encode(kF32, x * static_cast<float>(1 / kTurn), Rounding::zero));
  return std::trunc(std::sin((turns - std::floor(turns) + phase) * kTurn) * 0x1p22) * 0x1p-22;
}

double lesser(double a, double b) { return a == b ? (std::signbit(a) ? a : b) : std::fmin(a, b); }

Formula formula_of(const Instruction& in) {
  const std::string_view name = in.name();
  const bool is_double = in.types[0].bits == 64;
#define WHEN(condition, ...) \
  if (condition)             \
  return [](double a, [[maybe_unused]] double b, [[maybe_unused]] double c) -> double { return __VA_ARGS__; }
  WHEN(name == "add" && is_double, a + b);
  WHEN(name == "sub" && is_double, a - b);
  WHEN(name == "fma" && is_double, std::fma(a, b, c));
  WHEN(name == "add", odd_sum(a, b));
  WHEN(name == "sub", odd_sum(a, -b));
  WHEN(name == "fma", odd_sum(a * b, c));
  WHEN(name == "mul", a * b);
  WHEN(name == "div" && in.has("approx"), std::abs(b) > 0x1p126 ? a * std::copysign(0.0, b) : keep_bits(a / b, 22));
  WHEN(name == "div", a / b);
  WHEN(name == "neg", -a);
  WHEN(name == "abs", std::abs(a));
  WHEN(name == "copysign", std::copysign(b, a));
  if (in.operands.size() > 3 || in.has("xorsign")) return nullptr;
  WHEN(name == "min" && in.has("NaN"), a != a || b != b ? NAN : lesser(a, b));
  WHEN(name == "max" && in.has("NaN"), a != a || b != b ? NAN : -lesser(-a, -b));
  WHEN(name == "min", lesser(a, b));
  WHEN(name == "max", -lesser(-a, -b));
  WHEN(name == "rcp", 1 / a);
  WHEN(name == "sqrt", std::sqrt(a));
  WHEN(name == "rsqrt", 1 / std::sqrt(a));
  WHEN(name == "ex2", keep_bits(std::exp2(a), 22));
  WHEN(name == "lg2", keep_bits(std::nearbyint(std::log2(a) * 0x1p22) * 0x1p-22, 22));
  WHEN(name == "tanh", keep_bits(std::tanh(a), 10));
  WHEN(name == "sin", coarse_sine(a, 0));
  WHEN(name == "cos", coarse_sine(a, 0.25));
#undef WHEN
  return nullptr;
}

Step conversion(const Instruction& in) {
  const Type to = in.types[0], from = in.types[1];
  const Modifiers m(in);
  const bool to_whole = in.has("rni") || in.has("rzi") || in.has("rmi") || in.has("rpi");
  const auto convert = [=](u64 bits) -> u64 {
    if (!from.is_float()) {
      // In two parts, since a double cannot hold every integer of 64 bits.
      const u64 whole = from.extend(bits), high = whole >> 32 << 32;
      const double upper = from.is_signed ? static_cast<double>(static_cast<i64>(high)) : static_cast<double>(high),
                   lower = static_cast<double>(whole - high);
      return m.write(to, to.bits == 64 ? upper + lower : odd_sum(upper, lower));
    }
    const double x = to_whole ? round_to_integer(m.read(from, bits), m.rounding) : m.read(from, bits);
    if (to.is_float()) return m.write(to, x);
    const double limit = power_of_two(to.bits - to.is_signed);
    if (x != x) return to.bits == 64 || from.bits == 64 ? to.extend(u64{1} << (to.bits - 1)) : 0;
    if (x >= limit) return to.mask() >> to.is_signed;
    return to.is_signed ? static_cast<u64>(static_cast<i64>(std::max(x, -limit))) : static_cast<u64>(std::max(x, 0.0));
  };
  return lanewise(in, [=](u64 a, u64 b, u64, u64) {
    if (to.count == 1) return convert(a);
    return from.count == 2 ? convert(a >> from.bits) << to.bits | convert(a) : convert(a) << to.bits | convert(b);
  });
}

// Gives whether the comparison holds.
auto comparer(const Instruction& in) {
  std::string_view how = in.words[1];
  const bool unordered = how == "nan" || (how.size() == 3 && how.ends_with('u')), ordered = how == "num";
  how = how.substr(0, 2);
  const bool below = ordered || how == "ne" || how[0] == 'l', above = ordered || how == "ne" || how[0] == 'g',
             equal = ordered || how == "eq" || how == "le" || how == "ge";
  return [=, m = Modifiers(in), t = in.types.back()](u64 first, u64 second) {
    const double a = m.read(t, first), b = m.read(t, second);
    return a < b ? below : a > b ? above : a == b ? equal : unordered;
  };
}

}  // namespace

Step float_step(const Instruction& in) {
  if (std::ranges::none_of(in.types, &Type::is_float)) return {};
  const Type t = in.types[0];
  if (in.name() == "cvt") return conversion(in);
  if (in.name() == "setp") return predicate_step(in, comparer(in));
  if (in.name() == "set" && in.operands.size() == 3) {
    const Type from = in.types[1];
    const u64 yes = t.is_float() ? encode(t, 1) : from.count == 2 ? from.mask() : t.mask();
    return lanewise(in, [=, holds = comparer(in)](u64 a, u64 b, u64, u64) {
      return holds(a, b) * yes | (from.count == 2 ? holds(a >> 16, b >> 16) * yes << 16 : 0);
    });
  }
  if (in.name() == "testp" && in.has("finite"))
    return lanewise(in, [t](u64 a, u64, u64, u64) -> u64 { return std::isfinite(decode(t, a)); });
  const Formula formula = formula_of(in);
  const Modifiers m(in);
  if (formula == nullptr) return {};
  if (t.bits == 64 && m.rounding != Rounding::nearest) {
    const int mode = m.rounding == Rounding::zero ? FE_TOWARDZERO
                     : m.rounding == Rounding::up ? FE_UPWARD
                                                  : FE_DOWNWARD;
    return lanewise(in, [=](u64 a, u64 b, u64 c, u64) {
      std::fesetround(mode);
      const volatile double result = formula(decode(t, a), decode(t, b), decode(t, c));
      std::fesetround(FE_TONEAREST);
      return encode(t, result);
    });
  }
  if (t == kF32 && m.rounding == Rounding::nearest && !m.flushes && !m.to_unit) {  // most instructions, so made quick
    if (in.name() == "fma")
      return lanewise(
          in, [](u64 a, u64 b, u64 c, u64) { return bits_of(std::fma(to_float(a), to_float(b), to_float(c))); });
    return lanewise(in, [formula](u64 a, u64 b, u64 c, u64) {
      return bits_of(static_cast<float>(formula(to_float(a), to_float(b), to_float(c))));
    });
  }
  return lanewise(in, [=](u64 a, u64 b, u64 c, u64) {
    u64 result = 0;
    for (int shift = 0; shift < t.bits * t.count; shift += t.bits)
      result |= m.write(t, formula(m.read(t, a >> shift), m.read(t, b >> shift), m.read(t, c >> shift))) << shift;
    return result;
  });
}

}  // namespace emulator
