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

/// The layer that has one input channel for each word of a pixel.
inline Problem in_words(Problem problem, const ProductKernels& dot) {
  problem.in_channels = ceil_div(problem.in_channels, Encoding(problem, dot).per_word);
  return problem;
}

/// A channel's, counted over all groups.
int32_t zero_point_of(const Problem& problem, const PackArgs& args, int64_t channel);

/// A value for each channel of a block, repeated for as long as a panel that starts at any of them.
struct ChannelTables {
  ChannelTables(const float* start, Pieces blocks)
      : multipliers(start),
        bias(start + length(blocks)),
        zero_points(reinterpret_cast<const int32_t*>(bias + length(blocks))) {}

  static int64_t length(Pieces blocks) {
    return round_up(blocks.size, kMostLanes) + int64_t{kMostVectors} * kMostLanes;
  }
  static int64_t words(Pieces blocks) { return 3 * length(blocks); }
  static void pack(const Problem& problem, const Encoding& encoding, const PackArgs& args, Pieces blocks, int64_t group,
                   int64_t block, float* start);

  const float* multipliers;
  const float* bias;  ///< the float32 one
  const int32_t* zero_points;
};

/// The taps whose operands lie side by side in the tile, and so fill words together.
enum class Run { tap, row, window };

/// [group][block of output channels]: the tables, then for each product the bias of each column and
/// [panel][run][word][column].
class PackedWords {
 public:
  /// Takes the blocks and the panels of `layout`. Runs are padded with zeros to whole steps.
  PackedWords(const Problem& problem, const Lowering& lowering, const PackedLayout& layout, const Encoding& encoding,
              Run run, int64_t step_words);

  [[nodiscard]] int64_t run_taps(const Product& product) const;
  [[nodiscard]] int64_t run_words(const Product& product) const {
    return round_up(ceil_div(run_taps(product) * problem_.in_channels, encoding_.per_word), step_words);
  }
  /// The words of one column.
  [[nodiscard]] int64_t depth(const Product& product) const {
    return product.taps / run_taps(product) * run_words(product);
  }

  [[nodiscard]] ChannelTables tables(const void* packed, int64_t group, int64_t block) const {
    return {static_cast<const float*>(packed) + block_offset(group, block), layout_.blocks};
  }
  [[nodiscard]] const int32_t* bias(const void* packed, int64_t group, int64_t block, const Product& product) const {
    return static_cast<const int32_t*>(packed) + offset(group, block, &product - lowering_.products.data());
  }
  [[nodiscard]] size_t bytes() const { return (layout_.groups * group_words_ + kMostLanes) * kWordBytes; }
  void pack(const PackArgs& args) const;

  const Run run;
  const int64_t step_words;

 private:
  [[nodiscard]] int64_t block_offset(int64_t group, int64_t block) const {
    return group * group_words_ + block * offsets_[0].back();
  }
  [[nodiscard]] int64_t offset(int64_t group, int64_t block, int64_t product) const {
    return block_offset(group, block) + offsets_[block == layout_.blocks.count() - 1 ? 1 : 0][product];
  }
  template <class Operand>
  void pack_product(const PackArgs& args, int64_t group, int64_t block, const Unit& unit, const Product& product) const;

  const Problem& problem_;
  const Lowering& lowering_;
  const PackedLayout& layout_;
  Encoding encoding_;
  std::array<std::vector<int64_t>, 2> offsets_;  // of each product and of the end, in a whole block and in the last
  int64_t group_words_;
};

}  // namespace tilefold::cpu::int8
