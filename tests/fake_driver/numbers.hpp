// PTX's types, and the values that their bits stand for. Written apart from the library's own conversions.
#pragma once

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstdint>
#include <optional>
#include <string_view>

namespace emulator {

using u32 = uint32_t;
using u64 = uint64_t;
using i64 = int64_t;

enum class Rounding { nearest, nearest_away, zero, down, up };

struct Type {
  int bits = 0;  ///< of one element
  bool is_signed = false;
  int exponent_bits = 0, fraction_bits = 0;  ///< of a float; the fraction fills the upper part of what is left
  int count = 1;                             ///< of elements packed in a register
  bool has_infinity = true;

  [[nodiscard]] bool is_float() const { return exponent_bits > 0; }
  [[nodiscard]] int bytes() const { return bits * count / 8; }
  [[nodiscard]] u64 mask() const { return ~u64{0} >> (64 - bits); }
  /// The low bits of `value`, extended by this type's sign.
  [[nodiscard]] u64 extend(u64 value) const {
    const int spare = 64 - bits;
    return is_signed ? static_cast<u64>(static_cast<i64>(value << spare) >> spare) : value & mask();
  }
  bool operator==(const Type&) const = default;
};

constexpr Type kF16{16, false, 5, 10}, kBf16{16, false, 8, 7}, kTf32{32, false, 8, 10}, kF32{32, false, 8, 23},
    kF64{64, false, 11, 52}, kE4m3{8, false, 4, 3, 1, false};

inline std::optional<Type> type_named(std::string_view name) {
  if (name.ends_with("x2") && name.size() > 2) {
    std::optional<Type> pair = type_named(name.substr(0, name.size() - 2));
    if (pair) pair->count = 2;
    return pair;
  }
  const std::pair<std::string_view, Type> named[] = {{"pred", {1}}, {"f16", kF16}, {"bf16", kBf16}, {"tf32", kTf32},
                                                     {"f32", kF32}, {"f64", kF64}, {"e4m3", kE4m3}};
  for (const auto& [known, type] : named) {
    if (name == known) return type;
  }
  if (name.find_first_of("bus") != 0) return {};
  const std::pair<std::string_view, int> widths[] = {{"8", 8}, {"16", 16}, {"32", 32}, {"64", 64}};
  for (const auto& [digits, bits] : widths) {
    if (name.substr(1) == digits) return Type{bits, name[0] == 's'};
  }
  return {};
}

inline float to_float(u64 bits) { return std::bit_cast<float>(static_cast<u32>(bits)); }
inline u64 bits_of(float value) { return value != value ? 0x7fffffff : std::bit_cast<u32>(value); }
inline double power_of_two(int exponent) { return std::bit_cast<double>(static_cast<u64>(exponent + 1023) << 52); }

inline double decode(const Type& type, u64 bits) {
  if (type.bits == 64) return std::bit_cast<double>(bits);
  if (type.fraction_bits == 23) return to_float(bits);
  const int top = (1 << type.exponent_bits) - 1, one = 1 << type.fraction_bits;
  bits = (bits & type.mask()) >> (type.bits - 1 - type.exponent_bits - type.fraction_bits);
  const int fraction = static_cast<int>(bits) & (one - 1), exponent = static_cast<int>(bits) / one & top;
  double size =
      (exponent > 0 ? one + fraction : fraction) * power_of_two(std::max(exponent, 1) - top / 2 - type.fraction_bits);
  if (exponent == top && (type.has_infinity || fraction == one - 1)) size = fraction == 0 ? INFINITY : NAN;
  return bits / one > static_cast<u64>(top) ? -size : size;
}

inline double round_to_integer(double value, Rounding rounding) {
  switch (rounding) {
    case Rounding::nearest:
      return std::nearbyint(value);
    case Rounding::nearest_away:
      return std::round(value);
    case Rounding::zero:
      return std::trunc(value);
    case Rounding::down:
      return std::floor(value);
    default:
      return std::ceil(value);
  }
}

/// With `saturate`, what is too large becomes the largest finite value.
inline u64 encode(const Type& type, double value, Rounding rounding = Rounding::nearest, bool saturate = false) {
  if (type.bits == 64) return std::bit_cast<u64>(value);
  if (type.fraction_bits == 23 && rounding == Rounding::nearest) return bits_of(static_cast<float>(value));
  if (value != value) return type.mask() >> 1;
  const int top = (1 << type.exponent_bits) - 1, bias = top / 2;
  const u64 one = u64{1} << type.fraction_bits, largest = type.has_infinity ? top * one - 1 : top * one + one - 2;
  const bool negative = std::signbit(value);
  u64 size = largest + 1;
  if (std::isfinite(value)) {
    const int exponent = std::max(static_cast<int>(std::bit_cast<u64>(value) >> 52 & 2047) - 1023, 1 - bias);
    const double steps = std::abs(round_to_integer(value * power_of_two(type.fraction_bits - exponent), rounding));
    size = std::min(size, (exponent + bias - 1) * one + static_cast<u64>(steps));
    saturate = saturate || rounding == Rounding::zero || rounding == (negative ? Rounding::up : Rounding::down);
  }
  if (saturate) size = std::min(size, largest);
  return u64{negative} << (type.bits - 1) | size << (type.bits - 1 - type.exponent_bits - type.fraction_bits);
}

}  // namespace emulator
