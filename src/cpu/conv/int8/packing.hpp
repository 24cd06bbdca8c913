// Packed weights as words, and where the zero points go.
//
// With x' and w' the operands as the instruction takes them, and zx' and zw' their zero points,
//   sum (x' - zx') (w' - zw') = sum x' w' - zx' sum (w' - zw') - zw' sum x'.
// The padding is staged as zx', so the second term depends on the phase alone and goes into each product's bias. The
// third needs a pass of its own. int16 operands have their zero points subtracted, and need neither.
#pragma once

#include "cpu/microkernels/int8/contract.hpp"
#include "cpu/tile/packing.hpp"

namespace tilefold::cpu::int8 {

/// How a layer's values become the operands of some dot product.
struct Encoding {
  Encoding(const Problem& problem, const ProductKernels& dot);

  bool wide;
  bool signed_inputs;  ///< the staged bytes; those on their way to int16 are unsigned
  int64_t per_word;    ///< operands
  int32_t x_shift, w_shift;
  int32_t x_zero_point;  ///< of the staged bytes
  bool corrects;         ///< whether zw' may be other than 0
};

/// A channel's, counted over all groups.
int32_t zero_point_of(const Problem& problem, const PackArgs& args, int64_t channel);

/// The tables of a block.
struct ChannelTables {
  ChannelTables(const float* start, Pieces blocks)
      : multipliers(start),
        bias(start + table_words(blocks)),
        zero_points(reinterpret_cast<const int32_t*>(bias + table_words(blocks))) {}

  static constexpr int64_t kCount = 3;
  static void pack(const Problem& problem, const Encoding& encoding, const PackArgs& args, Pieces blocks, int64_t group,
                   int64_t block, float* start);

  const float* multipliers;
  const float* bias;  ///< the float32 one
  const int32_t* zero_points;
};

void pack_words(const Problem& problem, const Encoding& encoding, const ProductKernels& dot, const PackedLayout& layout,
                const Lowering& lowering, const PackArgs& args);

}  // namespace tilefold::cpu::int8
