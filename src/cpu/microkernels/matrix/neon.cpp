// NEON's matrix products: usmmla and bfmmla multiply two rows by two columns, each of two words, into four sums.
//
// Weights are packed so that one load is such a pair of columns. A pair of rows takes a load and an insertion, which a
// block of 6 rows by 16 columns repays eight times.
#include "cpu/microkernels/int8/neon.hpp"

#include "cpu/microkernels/matrix/finish.hpp"

namespace tilefold::cpu::matrix {
namespace {

struct Tag {};

template <Operands kKind>
struct Mmla {
  using Isa = int8::kernels::Neon<Tag>;
  using Bits = Isa::Bits;
  static constexpr Operands kOperands = kKind;
  static constexpr int kTileRows = 2, kStepWords = 2, kColumnWords = 2, kPanelVectors = 4, kPanelRows = 6;
  static constexpr double kCycles = kKind == Operands::bfloat16 ? 0.4 : 0.3;

  template <int kVectors>
  static void multiply(const ProductArgs& __restrict args) {
    constexpr int64_t kWidth = int64_t{kVectors} * Isa::kLanes;
    kernels::Prefetcher<Isa> prefetcher(args.lookahead, (args.row_count + kPanelRows - 1) / kPanelRows);
    uint32_t sums[kPanelRows][kWidth];
    for (int64_t first = 0; first < args.row_count; first += kPanelRows) {
      const int64_t rows = Isa::least(kPanelRows, args.row_count - first);
      const auto block = rows > 4   ? multiply_block<3, kVectors>
                         : rows > 2 ? multiply_block<2, kVectors>
                                    : multiply_block<1, kVectors>;
      block(args, first, prefetcher, sums[0]);
      for (int64_t i = 0; i < rows; ++i) kernels::Finisher<Mmla, kVectors>::finish(args, first + i, sums[i]);
    }
  }

 private:
  TILEFOLD_INLINE static Bits add(Bits sums, Bits x, Bits w) {
    if constexpr (kKind == Operands::bfloat16) {
      __asm__("bfmmla %0.4s, %1.8h, %2.8h" : "+w"(sums) : "w"(x), "w"(w));
    } else {
      __asm__("usmmla %0.4s, %1.16b, %2.16b" : "+w"(sums) : "w"(x), "w"(w));
    }
    return sums;
  }

  // An odd last row is paired with itself.
  template <int kPairs, int kVectors>
  [[gnu::noinline]] static void multiply_block(const ProductArgs& args, int64_t first,
                                               kernels::Prefetcher<Isa>& prefetcher, uint32_t* to) {
    constexpr int kColumnPairs = 2 * kVectors;
    Bits sums[kPairs][kColumnPairs];
    const uint8_t* rows[2 * kPairs];
    TILEFOLD_UNROLL
    for (int i = 0; i < kPairs * kColumnPairs; ++i) sums[i / kColumnPairs][i % kColumnPairs] = Bits{};
    TILEFOLD_UNROLL
    for (int i = 0; i < 2 * kPairs; ++i) {
      rows[i] = static_cast<const uint8_t*>(args.a) + args.rows[Isa::least(first + i, args.row_count - 1)];
      __asm__("" : "+r"(rows[i]));  // else the compiler keeps the offsets, and adds the base at every step
    }
    const auto* b = static_cast<const char*>(args.b);
    prefetcher.run(
        args.steps, args.depth, [&](int64_t step) __attribute__((always_inline)) {
          Bits inputs[kPairs];
          TILEFOLD_UNROLL
          for (int64_t i = 0; i < kPairs; ++i)
            inputs[i] = vreinterpretq_u32_u8(vcombine_u8(vld1_u8(rows[2 * i] + step), vld1_u8(rows[2 * i + 1] + step)));
          TILEFOLD_UNROLL
          for (int j = 0; j < kColumnPairs; ++j, b += sizeof(Bits)) {
            const auto weights = Isa::fetch<Bits>(b);
            TILEFOLD_UNROLL
            for (int i = 0; i < kPairs; ++i) sums[i][j] = add(sums[i][j], inputs[i], weights);
          }
        });
    TILEFOLD_UNROLL
    for (int64_t i = 0; i < kPairs; ++i) {
      TILEFOLD_UNROLL
      for (int64_t j = 0; j < kVectors; ++j) {
        const Bits left = sums[i][2 * j], right = sums[i][2 * j + 1];
        Isa::put(to + (2 * i * kVectors + j) * Isa::kLanes, __builtin_shufflevector(left, right, 0, 1, 4, 5));
        Isa::put(to + ((2 * i + 1) * kVectors + j) * Isa::kLanes, __builtin_shufflevector(left, right, 2, 3, 6, 7));
      }
    }
  }
};

}  // namespace

constinit const ProductKernels kNeonMatrixQuads =
    kernels::make_products<Mmla<Operands::unsigned_by_signed>>("neon-i8mm");
constinit const ProductKernels kNeonBfloat16 = kernels::make_products<Mmla<Operands::bfloat16>>("neon-bf16");

}  // namespace tilefold::cpu::matrix
