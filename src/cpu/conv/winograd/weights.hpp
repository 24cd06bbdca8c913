// Transformed weights, in the order in which they are read:
//   [group][unit][block of output channels][product]: the bias of each column, then [point][panel][piece][in].
// The arithmetic's header comes before them. Unless it is exact, the untransformed weights follow, for plain bundles.
// Late weights have only those, and the bias. Last come tallies of them, which each packing task takes while its share
// is in the cache: [group][block][product][panel][slab].
#pragma once

#include "cpu/conv/winograd/arithmetic.hpp"
#include "cpu/conv/winograd/scheme.hpp"

namespace tilefold::cpu::winograd {

class WeightLayout {
 public:
  WeightLayout(const Arithmetic& arithmetic, const Scheme& scheme, Pieces blocks, bool late);

  /// Whether a packing thread has room to transform the weights of one input channel.
  static bool fits(const std::array<Cover, kAxes>& covers, const ProductKernels& dot);

  /// Floats before the bias of the unit's first product.
  [[nodiscard]] int64_t offset(int64_t group, int64_t unit, int64_t block) const {
    return header_floats_ + group * unit_offsets_.back() + unit_offsets_[unit] + block * block_floats_[unit];
  }
  /// The floats of one product, its bias included.
  [[nodiscard]] int64_t product_floats(int64_t product, int64_t columns) const {
    return panels.padded(columns) * (late_ ? 1 : 1 + std::ssize(products[product].pieces) * in_channels_);
  }
  [[nodiscard]] int64_t block_floats(int64_t unit) const { return block_floats_[unit]; }
  [[nodiscard]] int64_t taps_offset() const { return offset(groups_, 0, 0); }
  /// Of the panel that starts at this column.
  [[nodiscard]] int64_t tallies_offset(int64_t group, int64_t block, int64_t product, int64_t column) const {
    return taps_offset() + tap_floats_ + (group * blocks.count() + block) * tally_offsets_.back() +
           tally_offsets_[product] + column * slabs.count() * tally_rows_[product];
  }
  [[nodiscard]] int64_t floats() const { return tallies_offset(groups_, 0, 0, 0); }
  /// All but the header.
  void pack(const Arithmetic& arithmetic, const Lowering& lowering, const PackArgs& args) const;

  Pieces blocks;
  Pieces slabs;  ///< of input channels, one for each packing task
  PanelShape panels;
  std::vector<PointProducts> products;  ///< as in the lowering
  PackedLayout taps;                    ///< of the untransformed weights, in one slab and with no bias

 private:
  class Packer;
  bool late_;
  int64_t groups_, in_channels_, header_floats_, tap_floats_;
  std::vector<int64_t> unit_offsets_, block_floats_, tally_offsets_, tally_rows_;
};

}  // namespace tilefold::cpu::winograd
