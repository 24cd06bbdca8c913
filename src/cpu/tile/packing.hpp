// Packed weights: panels of words, in the order in which the microkernels read them.
//
// Reading them is one forward sweep, so whatever follows a panel is what to prefetch. Within a panel the sum runs over
// (input channel, tap), as PyTorch stores weights, which makes most of packing a plain transposition.
#pragma once

#include <string>

#include "core/integer.hpp"
#include "cpu/microkernels/contract.hpp"
#include "cpu/runtime/tasks.hpp"
#include "cpu/tile/lowering.hpp"

namespace tilefold::cpu {

/// `total` things in pieces of `size`, of which the last may be smaller.
struct Pieces {
  int64_t total = 0;
  int64_t size = 1;

  /// The fewest pieces of at most about `most`, as even as a size that is a multiple of `multiple` allows.
  static Pieces even(int64_t total, int64_t most, int64_t multiple) {
    return {total, std::min(total, round_up(ceil_div(total, ceil_div(total, most)), multiple))};
  }
  [[nodiscard]] int64_t count() const { return ceil_div(total, size); }
  [[nodiscard]] int64_t size_of(int64_t piece) const { return std::min(size, total - piece * size); }
};

/// How the columns of a product are cut into panels: evenly, in whole granules, with zeros after the last column.
struct PanelShape {
  int64_t granule = 1;
  int64_t most_granules = 1;

  [[nodiscard]] int64_t padded(int64_t columns) const { return round_up(columns, granule); }

  /// Calls `visit(first column, columns, padded width)` for each panel.
  template <class Visit>
  void for_each(int64_t columns, Visit visit) const {
    const int64_t granules = ceil_div(columns, granule), panels = ceil_div(granules, most_granules);
    const int64_t small = granules / panels, large_panels = granules % panels;
    for (int64_t panel = 0, first = 0; panel < panels; ++panel) {
      const int64_t width = (small + (panel < large_panels ? 1 : 0)) * granule;
      visit(first, std::min(width, columns - first), width);
      first += width;
    }
  }
};

/// Copies `rows` rows of `columns` floats, and pads each with zeros to `width`.
void copy_padded(const Microkernels& isa, const float* from, int64_t from_step, float* to, int64_t to_step,
                 int64_t rows, int64_t columns, int64_t width);

/// Reads a layer's weights, times their scales, and its bias as float, whatever their type and strides. Output channels
/// count over all groups.
class WeightReader {
 public:
  /// The floats that a packing thread keeps on its stack.
  static constexpr int64_t kBufferFloats = 8192;

  WeightReader(const Problem& problem, const Microkernels& isa, const PackArgs& args)
      : problem_(problem), isa_(isa), args_(args) {}

  /// Fills to[in][z][y][x][out] for a box of the weights, with `pitch` floats for each tap.
  void read(int64_t first_out, int64_t outs, int64_t first_in, int64_t ins, const Index3& first_tap, const Index3& taps,
            float* to, int64_t pitch) const;
  void read(int64_t first_out, int64_t outs, int64_t first_in, int64_t ins, const Index3& first_tap, const Index3& taps,
            float* to) const {
    read(first_out, outs, first_in, ins, first_tap, taps, to, outs);
  }
  /// Zeros if the layer has no bias.
  void read_bias(int64_t first_out, int64_t outs, float* to) const;
  /// Writes `count` values `times` over, then zeros up to `width`.
  static void repeat(const float* values, int64_t count, int64_t times, float* to, int64_t width);

 private:
  const Problem& problem_;
  const Microkernels& isa_;
  const PackArgs& args_;
};

/// The taps whose operands lie side by side in the tile, and so fill words together.
enum class Run { tap, row, window };

/// How a format's operands make up the words of a sum. The defaults are those of float32.
struct Wording {
  int64_t per_word = 1;    ///< operands
  int64_t step_words = 1;  ///< each run is padded with zeros to whole steps
  Run run = Run::tap;
  int64_t tables = 0;      ///< with a word for each channel, before each block: see `table_words`
  int64_t scale_rows = 0;  ///< before each panel
  /// A sum takes this many words of each run in turn. More than a step only if there is one slab.
  int64_t turn_words = step_words;

  [[nodiscard]] int64_t words(int64_t operands) const {
    return per_word * step_words == 1 ? operands : round_up(ceil_div(operands, per_word), step_words);
  }
};

/// A block's channels, repeated for as long as a panel that starts at any of them.
inline int64_t table_words(Pieces blocks) { return round_up(blocks.size, kLineFloats) + kWidestPanel; }

/// [group][block of output channels]: the tables, then for each product the bias of each column and
/// [slab of input channels][panel]: the scales, then [turn][run][word][column].
class PackedLayout {
 public:
  /// Blocks cover the output channels of one group, or those of all groups at once.
  PackedLayout(const Problem& problem, const Lowering& lowering, Pieces blocks, Pieces slabs, PanelShape panels,
               const Wording& wording = {});

  /// Words before the block's tables, and before the product's bias.
  [[nodiscard]] int64_t offset(int64_t group, int64_t block) const {
    return group * group_floats_ + block * offsets_[0].back();
  }
  [[nodiscard]] int64_t offset(int64_t group, int64_t block, int64_t product) const {
    return offset(group, block) + offsets_[block == last_block_ ? 1 : 0][product];
  }
  /// A product with no taps takes one slab, for its bias.
  [[nodiscard]] int64_t slabs_of(const Product& product) const { return product.taps > 0 ? last_slab_ + 1 : 1; }
  [[nodiscard]] int64_t run_taps(int64_t product) const { return terms_[product].run_taps; }
  /// The words of one column's sum, in one slab and in all.
  [[nodiscard]] int64_t depth(int64_t product, int64_t slab) const {
    return slab == last_slab_ ? terms_[product].last_depth : terms_[product].depth;
  }
  [[nodiscard]] int64_t depth(int64_t product) const {
    return last_slab_ * terms_[product].depth + terms_[product].last_depth;
  }
  /// The words of one column from its bias to the slab.
  [[nodiscard]] int64_t rows_before(int64_t product, int64_t slab) const {
    return 1 + slab * (wording.scale_rows + terms_[product].depth);
  }
  /// Microkernels of narrow operands may read a vector past the last.
  [[nodiscard]] int64_t floats() const { return groups * group_floats_ + (wording.per_word > 1 ? kLineFloats : 0); }
  [[nodiscard]] std::string format(const Lowering& lowering) const;

  /// What one task packs: some input channels of one block, for every product. The first slab brings the bias.
  struct Slab {
    int64_t group, block, index;
    /// For a lowering of one product: whether the buffer is for this slab alone, which then lies as a first one does.
    bool alone = false;
  };
  [[nodiscard]] float* bias_of(const PackArgs& args, const Slab& slab, int64_t product) const {
    return static_cast<float*>(args.packed) + (slab.alone ? 0 : offset(slab.group, slab.block, product));
  }
  [[nodiscard]] float* panels_of(const PackArgs& args, const Slab& slab, int64_t product, int64_t columns) const {
    return bias_of(args, slab, product) + panels.padded(columns) * rows_before(product, slab.alone ? 0 : slab.index);
  }
  /// Calls `visit(slab)` for each, on the executor's threads.
  template <class Visit>
  void for_each_slab(const PackArgs& args, Visit visit) const {
    const int64_t count = slabs.count();
    run_evenly(*args.context.executor, groups * blocks.count() * count, static_cast<double>(floats()),
               [&](int64_t task) {
                 visit(Slab{task / count / blocks.count(), task / count % blocks.count(), task % count});
               });
  }
  /// As float32.
  void pack(const Problem& problem, const Lowering& lowering, const Microkernels& isa, const PackArgs& args,
            const Slab& slab) const;

  Pieces blocks, slabs;
  PanelShape panels;
  Wording wording;
  int64_t groups;

 private:
  class Packer;
  struct Terms {
    int64_t run_taps, depth, last_depth;
  };

  int64_t last_block_, last_slab_;
  std::vector<Terms> terms_;                     // of each product
  std::array<std::vector<int64_t>, 2> offsets_;  // of each product and of the end, in a whole block and in the last
  int64_t group_floats_;
};

/// What the packers of all formats know of their slab.
class SlabPacker {
 protected:
  SlabPacker(const Problem& problem, const PackedLayout& layout, const Lowering& lowering, const PackArgs& args,
             const PackedLayout::Slab& slab);

  [[nodiscard]] int64_t index_of(const Product& product) const { return &product - lowering_.products.data(); }
  [[nodiscard]] float* slab_of(const Product& product) const {
    return layout_.panels_of(args_, slab_, index_of(product), product.phases * outs_);
  }
  /// Writes the block's bias, which `buffer` has room for, before each product.
  void pack_bias(const WeightReader& reader, float* buffer) const;

  const PackedLayout& layout_;
  const Lowering& lowering_;
  const PackArgs& args_;
  PackedLayout::Slab slab_;
  Index3 kernel_;
  int64_t first_out_, outs_, first_in_, ins_;  ///< output channels count over all groups
};

}  // namespace tilefold::cpu
