// What follows the loop of each product in this folder: a row of sums, from memory to where ProductArgs sends it.
#pragma once

#include "cpu/microkernels/float/products.hpp"
#include "cpu/microkernels/int8/table.hpp"
#include "cpu/microkernels/matrix/packing.hpp"

namespace tilefold::cpu::matrix::kernels {

using cpu::kernels::for_even_blocks;
using cpu::kernels::Prefetcher;
using cpu::kernels::VectorOf;

/// `Unit` has the `Isa`, and the `kOperands`, `kStepWords` and `kColumnWords` of its ProductKernels.
template <class Unit, int kVectors>
class Finisher {
 public:
  using Isa = typename Unit::Isa;
  using Vec = typename Isa::Vec;
  using Bits = typename Isa::Bits;
  static constexpr int64_t kLanes = Isa::kLanes, kWidth = kVectors * kLanes;

  TILEFOLD_INLINE static void finish(const ProductArgs& __restrict args, int64_t row, const uint32_t* sums) {
    const auto* addend = static_cast<const uint32_t*>(args.addend) + row * args.addend_step;
    Bits totals[kVectors];
    if constexpr (Unit::kOperands == Operands::bfloat16) {
      float exact[kWidth];
      const bool faint = may_be_faint(sums) && is_faint(args, row);
      if (faint) sum_exactly(args, row, exact);
      TILEFOLD_UNROLL
      for (int j = 0; j < kVectors; ++j) {
        const Vec sum = faint ? Isa::load(exact + j * kLanes)
                              : Isa::template fetch<Vec>(sums + j * kLanes) * Isa::load(args.scales + j * kLanes);
        totals[j] = Isa::template as<Bits>(sum + Isa::template fetch<Vec>(addend + j * kLanes));
      }
      if (args.c_rows != nullptr) return round(args, row, totals);
    } else {
      TILEFOLD_UNROLL
      for (int j = 0; j < kVectors; ++j)
        totals[j] = Isa::template fetch<Bits>(sums + j * kLanes) + Isa::template fetch<Bits>(addend + j * kLanes);
      if (args.requantization != nullptr) return requantize(args, row, totals);
    }
    int32_t* c = static_cast<int32_t*>(args.c) + row * args.c_step;
    TILEFOLD_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const bool whole = j < kVectors - 1 || args.columns == kWidth;
      whole ? Isa::put(c + j * kLanes, totals[j])
            : Isa::store_first_words(c + j * kLanes, totals[j], args.columns - j * kLanes);
    }
  }

 private:
  TILEFOLD_INLINE static void round(const ProductArgs& args, int64_t row, const Bits* totals) {
    const Vec low = Isa::broadcast(args.bounds.low), high = Isa::broadcast(args.bounds.high);
    uint16_t* y = static_cast<uint16_t*>(args.c) + args.c_rows[row];
    TILEFOLD_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const auto value = Isa::to_bf16(Isa::at_most(Isa::at_least(Isa::template as<Vec>(totals[j]), low), high));
      const bool whole = j < kVectors - 1 || args.columns == kWidth;
      whole ? Isa::store(y + j * kLanes, value) : Isa::store_first(y + j * kLanes, value, args.columns - j * kLanes);
    }
  }

  TILEFOLD_INLINE static void requantize(const ProductArgs& args, int64_t row, const Bits* totals) {
    const Requantization& __restrict to = *args.requantization;
    const Vec low = Isa::broadcast(to.levels.low), high = Isa::broadcast(to.levels.high);
    const Bits zero_point = Isa::repeat_word(&to.levels.zero_point);
    uint8_t* y = to.y + to.y_rows[row];
    TILEFOLD_UNROLL
    for (int j = 0; j < kVectors; ++j) {
      const Vec value = Isa::within(Isa::to_float(totals[j]) * Isa::load(to.multipliers + j * kLanes), low, high);
      const Bits levels = Isa::round_half_even(value) + zero_point;
      const bool whole = j < kVectors - 1 || args.columns == kWidth;
      whole ? Isa::store_bytes(y + to.y_columns[j], levels)
            : Isa::store_first_bytes(y + to.y_columns[j], levels, args.columns - j * kLanes);
    }
  }

  // One finite sum of 2^-60 or more shows an input of over 2^-77, beside which nothing that was flushed counts.
  TILEFOLD_INLINE static bool may_be_faint(const uint32_t* sums) {
    constexpr uint32_t kLeast = (127U - 60) << 23, kInfinity = 255U << 23;
    return !Isa::any((Isa::template fetch<Bits>(sums) & 0x7fffffffU) - kLeast < kInfinity - kLeast);
  }

  // Whether the row has an input other than zero, but none of 2^-63 or more.
  [[gnu::noinline]] static bool is_faint(const ProductArgs& args, int64_t row) {
    using Step = typename VectorOf<uint32_t, Unit::kStepWords>::Type;
    const char* a = static_cast<const char*>(args.a) + args.rows[row];
    Step seen{};
    for (int64_t k = 0; k < args.depth; ++k) seen |= Isa::template fetch<Step>(a + args.steps[k]);
    uint32_t bits = 0;
    for (int word = 0; word < Unit::kStepWords; ++word) bits |= seen[word];
    return (bits & 0x7fff7fffU) != 0 && (bits & 0x60006000U) == 0;
  }

  // In double, whose range has room for every product, and with the scales.
  [[gnu::noinline]] static void sum_exactly(const ProductArgs& args, int64_t row, float* to) {
    constexpr int64_t kTogether = int64_t{2} * Unit::kColumnWords, kStep = int64_t{2} * Unit::kStepWords;
    const auto value = [](const void* from, int64_t index) -> double {
      const uint32_t half = Isa::template fetch<uint16_t>(static_cast<const char*>(from) + 2 * index);
      return Isa::template as<float>(half << 16);
    };
    const char* a = static_cast<const char*>(args.a) + args.rows[row];
    double sums[kWidth] = {};
    for (int64_t term = 0; term < args.depth * kStep; ++term) {
      const double x = value(a + args.steps[term / kStep], term % kStep);
      const int64_t first = term / kTogether * kTogether * kWidth + term % kTogether;
      for (int64_t j = 0; j < kWidth; ++j) sums[j] += x * value(args.b, first + j * kTogether);
    }
    for (int64_t j = 0; j < kWidth; ++j) to[j] = static_cast<float>(sums[j] * args.scales[j]);
  }
};

template <class Unit, int kVectors = Unit::kPanelVectors>
void multiply_panel(const ProductArgs& args) {
  if constexpr (kVectors > 1) {
    if (args.columns <= (kVectors - 1) * Unit::Isa::kLanes) return multiply_panel<Unit, kVectors - 1>(args);
  }
  Unit::template multiply<kVectors>(args);
}

template <class Unit>
constexpr ProductKernels make_products(const char* name) {
  ProductKernels table{.name = name,
                       .operands = Unit::kOperands,
                       .lanes = Unit::Isa::kLanes,
                       .offset_unit = kWordBytes,
                       .long_step = Unit::kStepWords,
                       .panel_vectors = Unit::kPanelVectors,
                       .panel_rows = Unit::kPanelRows,
                       .planar_columns = 0,
                       .cycles = Unit::kCycles,
                       .multiply_panel = multiply_panel<Unit>,
                       .multiply_planar = nullptr,
                       .multiply_lanewise = nullptr,
                       .winograd = nullptr,
                       .integers = &int8::kernels::kIntegerKernels<typename Unit::Isa, false>,
                       .tile_rows = Unit::kTileRows,
                       .column_words = Unit::kColumnWords};
  if constexpr (Unit::kOperands == Operands::bfloat16) table.pairs = &kPairKernels<Unit>;
  return table;
}

}  // namespace tilefold::cpu::matrix::kernels
