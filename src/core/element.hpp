// Single elements of any type, in portable code. Narrowing rounds to nearest even and keeps NaN.
#pragma once

#include <bit>
#include <cmath>
#include <cstdint>

#include "tilefold/tensor.hpp"

namespace tilefold {

inline float bf16_to_float(uint16_t bits) { return std::bit_cast<float>(uint32_t{bits} << 16); }

inline uint16_t float_to_bf16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  if (std::isnan(value)) return static_cast<uint16_t>(bits >> 16 | 0x40);
  return static_cast<uint16_t>((bits + 0x7fff + (bits >> 16 & 1)) >> 16);
}

inline float fp16_to_float(uint16_t bits) {
  const uint32_t sign = uint32_t{bits & 0x8000U} << 16, magnitude = bits & 0x7fffU;
  if (magnitude >= 0x7c00) return std::bit_cast<float>(sign | 0x7f800000 | magnitude << 13);
  if (magnitude >= 0x0400) return std::bit_cast<float>(sign | ((magnitude << 13) + (112U << 23)));
  return std::bit_cast<float>(sign | std::bit_cast<uint32_t>(static_cast<float>(magnitude) * 0x1p-24F));
}

inline uint16_t float_to_fp16(float value) {
  const auto bits = std::bit_cast<uint32_t>(value);
  const uint32_t sign = bits >> 16 & 0x8000, magnitude = bits & 0x7fffffff;
  if (magnitude > 0x7f800000) return static_cast<uint16_t>(sign | 0x7e00);
  if (magnitude >= 0x477ff000) return static_cast<uint16_t>(sign | 0x7c00);
  // Below the least normal, adding 0.5 leaves the value rounded to a multiple of 2^-24 in the low bits.
  if (magnitude < 0x38800000)
    return static_cast<uint16_t>(sign | (std::bit_cast<uint32_t>(std::fabs(value) + 0.5F) & 0x7ff));
  return static_cast<uint16_t>(sign | (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13);
}

/// The element `offset` elements from `base`.
inline double load_element(DType dtype, const void* base, int64_t offset) {
  if (dtype == DType::float32) return static_cast<const float*>(base)[offset];
  if (dtype == DType::float64) return static_cast<const double*>(base)[offset];
  if (dtype == DType::int8) return static_cast<const int8_t*>(base)[offset];
  if (dtype == DType::uint8) return static_cast<const uint8_t*>(base)[offset];
  if (dtype == DType::int32) return static_cast<const int32_t*>(base)[offset];
  const uint16_t bits = static_cast<const uint16_t*>(base)[offset];
  return dtype == DType::float16 ? fp16_to_float(bits) : bf16_to_float(bits);
}

/// An integer type takes only values of its own.
inline void store_element(DType dtype, void* base, int64_t offset, double value) {
  const auto narrow = static_cast<float>(value);
  if (dtype == DType::float32) {
    static_cast<float*>(base)[offset] = narrow;
  } else if (dtype == DType::float64) {
    static_cast<double*>(base)[offset] = value;
  } else if (dtype == DType::int8 || dtype == DType::uint8) {
    static_cast<uint8_t*>(base)[offset] = static_cast<uint8_t>(static_cast<int32_t>(value));
  } else if (dtype == DType::int32) {
    static_cast<int32_t*>(base)[offset] = static_cast<int32_t>(value);
  } else {
    static_cast<uint16_t*>(base)[offset] = dtype == DType::float16 ? float_to_fp16(narrow) : float_to_bf16(narrow);
  }
}

}  // namespace tilefold
