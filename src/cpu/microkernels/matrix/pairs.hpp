// A dot product of two bfloat16 into each float of a vector, as AVX-512 BF16 has it. The loop is that of float32.
#pragma once

#include "cpu/microkernels/matrix/finish.hpp"

namespace tilefold::cpu::matrix::kernels {

/// `Instruction::add(sum, words of x, words of w)` is the real one, or the tests' model.
template <class Vectors, class Instruction>
struct Pairs {
  using Isa = Vectors;
  static constexpr Operands kOperands = Operands::bfloat16;
  static constexpr int kTileRows = 1, kStepWords = 1, kColumnWords = 1, kPanelVectors = 4, kPanelRows = 6;
  static constexpr double kCycles = 0.5;

  template <int kVectors>
  static void multiply(const ProductArgs& args) {
    constexpr int kMost = cpu::kernels::rows_for<Isa>(kVectors);
    Prefetcher<Isa> prefetcher(args.lookahead, (args.row_count + kMost - 1) / kMost);
    for_even_blocks<kMost>(args.row_count, [&]<int kRows>(int64_t first) {
      alignas(kLineBytes) uint32_t sums[kRows][kVectors * Isa::kLanes];
      multiply_block<kRows, kVectors>(args, first, prefetcher, sums[0]);
      finish_rows<kVectors>(args, first, kRows, sums[0]);
    });
  }

 private:
  using Bits = typename Isa::Bits;

  template <int kRows, int kVectors>
  [[gnu::noinline]] static void multiply_block(const ProductArgs& args, int64_t first, Prefetcher<Isa>& prefetcher,
                                               uint32_t* to) {
    Bits sums[kRows * kVectors];
    const char* rows[kRows];
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) sums[i] = Bits{};
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      rows[i] = static_cast<const char*>(args.a) + args.rows[first + i];
      __asm__("" : "+r"(rows[i]));  // else the compiler keeps the offsets, and adds the base at every step
    }
    const auto* b = static_cast<const char*>(args.b);
    prefetcher.run(
        args.steps, args.depth, [&](int64_t step) __attribute__((always_inline)) {
          Bits weights[kVectors];
          TILEFOLD_UNROLL
          for (int j = 0; j < kVectors; ++j, b += sizeof(Bits)) weights[j] = Isa::template fetch<Bits>(b);
          TILEFOLD_UNROLL
          for (int i = 0; i < kRows; ++i) {
            const Bits inputs = Isa::repeat_word(rows[i] + step);
            TILEFOLD_UNROLL
            for (int j = 0; j < kVectors; ++j)
              sums[i * kVectors + j] = Instruction::add(sums[i * kVectors + j], inputs, weights[j]);
          }
        });
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows * kVectors; ++i) Isa::put(to + i * Isa::kLanes, sums[i]);
  }

  template <int kVectors>
  [[gnu::noinline]] static void finish_rows(const ProductArgs& __restrict args, int64_t first, int64_t count,
                                            const uint32_t* sums) {
    for (int64_t i = 0; i < count; ++i)
      Finisher<Pairs, kVectors>::finish(args, first + i, sums + i * kVectors * Isa::kLanes);
  }
};

}  // namespace tilefold::cpu::matrix::kernels
