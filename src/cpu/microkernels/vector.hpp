// The thin vector type that all microkernels are written over.
//
// Arithmetic, comparison and selection are the compiler's own operators on `Isa::Vec`. An instruction set adds the few
// things that those cannot say, by hiding members of `Generic`. Its type lives in an unnamed namespace and every kernel
// is a template over it, so no code is shared between instruction sets. For the same reason these files call nothing
// from the standard library.
#pragma once

#include <cstdint>
#include <utility>

#include "cpu/microkernels/contract.hpp"

#define TILEFOLD_INLINE [[gnu::always_inline]] inline
#define TILEFOLD_UNROLL _Pragma("GCC unroll 32")

namespace tilefold::cpu::kernels {

template <class T, int kCount>
struct VectorOf {
  typedef T Type __attribute__((vector_size(kCount * sizeof(T))));  // NOLINT(modernize-use-using): GCC needs typedef
};

template <class Isa, int kLaneCount>
struct Generic {
  static constexpr int kLanes = kLaneCount;
  static constexpr bool kHasMasks = false;  ///< whether `store_first` is a single instruction
  using Vec = typename VectorOf<float, kLanes>::Type;
  using Ints = typename VectorOf<int32_t, kLanes>::Type;
  using Bits = typename VectorOf<uint32_t, kLanes>::Type;
  using Halves = typename VectorOf<uint16_t, kLanes>::Type;

  TILEFOLD_INLINE static int64_t least(int64_t a, int64_t b) { return a < b ? a : b; }

  TILEFOLD_INLINE static Vec broadcast(float value) { return value - Vec{}; }
  TILEFOLD_INLINE static Vec fma(Vec a, Vec b, Vec c) { return a * b + c; }
  /// Stops the compiler from loading a value again for each of its uses.
  TILEFOLD_INLINE static Vec in_register(Vec value) {
#if defined(__x86_64__)
    __asm__("" : "+v"(value));
#endif
    return value;
  }
  /// These two keep a NaN in `value`.
  TILEFOLD_INLINE static Vec at_least(Vec value, Vec bound) { return bound > value ? bound : value; }
  TILEFOLD_INLINE static Vec at_most(Vec value, Vec bound) { return bound < value ? bound : value; }

  TILEFOLD_INLINE static Vec within(Vec value, Vec low, Vec high) {
    return Isa::at_most(Isa::at_least(value, low), high);
  }

  /// Any type, at any alignment.
  template <class V>
  TILEFOLD_INLINE static V fetch(const void* from) {
    V value;
    __builtin_memcpy(&value, from, sizeof value);
    return value;
  }

  template <class V>
  TILEFOLD_INLINE static void put(void* to, V value) {
    __builtin_memcpy(to, &value, sizeof value);
  }

  TILEFOLD_INLINE static Vec load(const float* from) { return fetch<Vec>(from); }
  TILEFOLD_INLINE static Halves load(const uint16_t* from) { return fetch<Halves>(from); }
  TILEFOLD_INLINE static void store(float* to, Vec value) { put(to, value); }
  TILEFOLD_INLINE static void store(uint16_t* to, Halves value) { put(to, value); }

  /// The first `count` lanes, from elements `step` apart; zero in the others.
  template <class T>
  [[gnu::noinline]] static auto gather(const T* from, int64_t step, int64_t count) {
    typename VectorOf<T, kLanes>::Type value{};
    for (int i = 0; i < count; ++i) value[i] = from[i * step];
    return value;
  }

  template <class T, class V>
  [[gnu::noinline]] static void scatter(T* to, int64_t step, V value, int64_t count) {
    for (int i = 0; i < count; ++i) to[i * step] = value[i];
  }

  TILEFOLD_INLINE static Vec load_first(const float* from, int64_t count) { return gather(from, 1, count); }
  TILEFOLD_INLINE static Halves load_first(const uint16_t* from, int64_t count) { return gather(from, 1, count); }
  TILEFOLD_INLINE static void store_first(float* to, Vec value, int64_t count) { scatter(to, 1, value, count); }
  TILEFOLD_INLINE static void store_first(uint16_t* to, Halves value, int64_t count) { scatter(to, 1, value, count); }

  /// Lane i takes lane index[i] % kLanes.
  TILEFOLD_INLINE static Vec permute(Vec value, Ints index) {
    Vec result{};
    TILEFOLD_UNROLL
    for (int i = 0; i < kLanes; ++i) result[i] = value[index[i] & (kLanes - 1)];
    return result;
  }

  TILEFOLD_INLINE static Bits widen(Halves value) { return __builtin_convertvector(value, Bits); }
  TILEFOLD_INLINE static Halves narrow(Bits value) { return __builtin_convertvector(value, Halves); }

  TILEFOLD_INLINE static Vec from_bf16(Halves value) { return as<Vec>(Isa::widen(value) << 16); }

  TILEFOLD_INLINE static Halves to_bf16(Vec value) {
    const Bits bits = as<Bits>(value);
    // NOLINTNEXTLINE(misc-redundant-expression): true except for NaN
    return Isa::narrow((value == value ? bits + 0x7fff + (bits >> 16 & 1) : bits | 0x400000) >> 16);
  }

  // The same steps as core/element.hpp, with selection in place of branches.
  TILEFOLD_INLINE static Vec from_fp16(Halves value) {
    const Bits bits = Isa::widen(value), magnitude = bits & 0x7fff;
    const Bits small = as<Bits>(__builtin_convertvector(as<Ints>(magnitude), Vec) * 0x1p-24F);
    const Bits finite = magnitude >= 0x400 ? (magnitude << 13) + (112U << 23) : small;
    return as<Vec>((bits & 0x8000) << 16 | (magnitude >= 0x7c00 ? magnitude << 13 | 0x7f800000 : finite));
  }

  TILEFOLD_INLINE static Halves to_fp16(Vec value) {
    const Bits bits = as<Bits>(value), magnitude = bits & 0x7fffffff;
    Bits result = (magnitude - (112U << 23) + 0xfff + (magnitude >> 13 & 1)) >> 13;
    result = magnitude < 0x38800000 ? as<Bits>(as<Vec>(magnitude) + 0.5F) & 0x7ff : result;
    result = magnitude >= 0x477ff000 ? Bits{} + 0x7c00 : result;
    result = magnitude > 0x7f800000 ? Bits{} + 0x7e00 : result;
    return Isa::narrow((bits >> 16 & 0x8000) | result);
  }

  template <class To, class From>
  TILEFOLD_INLINE static To as(From value) {
    return __builtin_bit_cast(To, value);
  }

  /// Rows become columns, by exchanging ever smaller blocks across the diagonal.
  template <int kBlock = kLanes / 2>
  TILEFOLD_INLINE static void transpose(Vec* rows) {
    TILEFOLD_UNROLL
    for (int i = 0; i < kLanes; ++i) {
      if ((i & kBlock) == 0) exchange<kBlock>(rows[i], rows[i + kBlock], std::make_integer_sequence<int, kLanes>());
    }
    if constexpr (kBlock > 1) transpose<kBlock / 2>(rows);
  }

  /// Lane i gets the sum of the lanes of rows[i], in an order that is the same for every i. The rows are overwritten.
  template <int kBlock = kLanes / 2>
  TILEFOLD_INLINE static Vec add_lanes(Vec* rows) {
    TILEFOLD_UNROLL
    for (int i = 0; i < kBlock; ++i) {
      exchange<kBlock>(rows[i], rows[i + kBlock], std::make_integer_sequence<int, kLanes>());
      rows[i] += rows[i + kBlock];
    }
    if constexpr (kBlock > 1) return add_lanes<kBlock / 2>(rows);
    return rows[0];
  }

 private:
  template <int kBlock, int... kLane>
  TILEFOLD_INLINE static void exchange(Vec& a, Vec& b, std::integer_sequence<int, kLane...> /*lanes*/) {
    const Vec upper = __builtin_shufflevector(a, b, ((kLane & kBlock) != 0 ? kLanes + kLane - kBlock : kLane)...);
    b = __builtin_shufflevector(a, b, ((kLane & kBlock) != 0 ? kLanes + kLane : kLane + kBlock)...);
    a = upper;
  }
};

}  // namespace tilefold::cpu::kernels
