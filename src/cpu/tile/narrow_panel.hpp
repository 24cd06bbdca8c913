// Packs weights of which several fill a word, one panel of one slab at a time. The format says what each becomes.
#pragma once

#include <algorithm>
#include <array>

#include "cpu/runtime/grid.hpp"
#include "cpu/tile/packing.hpp"

namespace tilefold::cpu {

struct NarrowPanel {
  /// Calls `visit(panel)` for each, on the executor's threads. A first slab's bias is zeros by then.
  template <class Visit>
  static void for_each(const Problem& problem, const ProductKernels& dot, const PackedLayout& layout,
                       const Lowering& lowering, const PackArgs& args, Visit visit) {
    constexpr double kCyclesPerWord = 8;
    const int64_t slabs = layout.slabs.count(), units = std::ssize(lowering.units), blocks = layout.blocks.count();
    const int64_t tasks = layout.groups * blocks * units * slabs;
    run_evenly(*args.context.executor, tasks, kCyclesPerWord * real(layout.floats()), [&](int64_t task) {
      const int64_t slab = task % slabs, block = task / slabs / units % blocks, group = task / slabs / units / blocks;
      const Unit& unit = lowering.units[task / slabs % units];
      for (const Product& product : lowering.products_of(unit)) {
        if (slab >= layout.slabs_of(product)) continue;
        const int64_t index = &product - lowering.products.data(), depth = layout.depth(index, slab);
        const int64_t columns = product.phases * layout.blocks.size_of(block);
        float* bias = static_cast<float*>(args.packed) + layout.offset(group, block, index);
        float* scales = bias + layout.panels.padded(columns) * layout.rows_before(index, slab);
        layout.panels.for_each(columns, [&](int64_t first, int64_t count, int64_t width) {
          float* words = scales + layout.wording.scale_rows * width;
          if (slab == 0) std::fill_n(bias + first, width, 0.F);
          std::fill(scales, words + depth * width, 0.F);
          visit(NarrowPanel{problem, dot, layout, lowering, unit, product, group, block, slab, first, count, width,
                            depth, bias + first, scales, words});
          scales = words + depth * width;
        });
      }
    });
  }

  [[nodiscard]] bool opens_block() const { return &product == lowering.products.data() && slab == 0 && first == 0; }
  /// The output channel of column j, counted over all groups.
  [[nodiscard]] int64_t channel(int64_t j) const {
    return group * layout.blocks.total + block * layout.blocks.size + (first + j) % layout.blocks.size_of(block);
  }

  /// Sets each operand to `read(its offset in w, its column)`. The padding stays zero.
  template <class Operand, class Read>
  void fill(Read read) const {
    const Weights& w = problem.w;
    std::array<int64_t, kWidestPanel> starts{};
    for (int64_t j = 0; j < count; ++j) {
      starts[j] = w.offset(channel(j) / problem.out_channels, channel(j) % problem.out_channels,
                           slab * layout.slabs.size, {0, 0, (first + j) / layout.blocks.size_of(block)});
    }
    const int64_t ins = layout.slabs.size_of(slab), run_taps = layout.run_taps(&product - lowering.products.data());
    // The operands of a turn, and those of a column that lie together: both are powers of two.
    const int64_t turn = layout.wording.per_word * layout.wording.turn_words;
    const int64_t operands = layout.wording.per_word * layout.wording.words(run_taps * ins);
    const int64_t together = layout.wording.per_word * dot.column_words, runs = product.taps / run_taps;
    // A few input channels at a time, whose taps share the cache lines of w.
    constexpr int64_t kInputs = 8;
    for (int64_t first_in = 0; first_in < ins; first_in += kInputs) {
      int64_t tap = 0;
      lowering.for_each_tap(unit, product, [&](const Tap& z, const Tap& y, const Tap& x) {
        const int64_t run = tap / run_taps, before = tap % run_taps * ins, end = count, pitch = together;
        for (int64_t in = first_in; in < std::min(first_in + kInputs, ins); ++in) {
          const int64_t start = (before + in) & -turn;
          const int64_t place = start * runs + run * std::min(turn, operands - start) + before + in - start;
          const int64_t from = w.offset(0, 0, in, {z.index, y.index, x.index});
          Operand* __restrict to = reinterpret_cast<Operand*>(words) + (place & -pitch) * width + (place & (pitch - 1));
          for (int64_t j = 0; j < end; ++j) to[j * pitch] = static_cast<Operand>(read(from + starts[j], j));
        }
        ++tap;
      });
    }
  }

  const Problem& problem;
  const ProductKernels& dot;
  const PackedLayout& layout;
  const Lowering& lowering;
  const Unit& unit;
  const Product& product;
  int64_t group, block, slab;
  int64_t first, count, width;  ///< of its columns, as in PanelShape
  int64_t depth;                ///< words of each
  float *bias, *scales, *words;
};

}  // namespace tilefold::cpu
