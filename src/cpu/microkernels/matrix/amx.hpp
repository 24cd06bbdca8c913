// Intel's AMX: eight tiles of 16 rows by 16 words. Four hold a block of 32 by 32 sums, two its inputs and two its
// weights.
//
// A tile's rows are evenly spaced in memory, and a product's need not be: its lines of positions have the halo between
// them. So a tile starts at the next row that is wanted, and takes along every later one that falls on its grid. The
// sums of its other rows are dropped.
//
// Each call configures the tiles and releases them. So it assumes nothing of what oneDNN or another library left on the
// thread, leaves nothing behind, and an idle thread has no tile state to save.
#pragma once

#include "cpu/microkernels/matrix/finish.hpp"

namespace tilefold::cpu::matrix::kernels {

/// What LDTILECFG reads.
struct alignas(kLineBytes) TileConfiguration {
  uint8_t palette, start_row, reserved[14];
  uint16_t row_bytes[16];
  uint8_t rows[16];
};
static_assert(sizeof(TileConfiguration) == 64);

/// `Tiles` has the instructions: the real ones, or the tests' model.
template <class Vectors, class Tiles, Operands kKind>
struct Amx {
  using Isa = Vectors;
  static constexpr Operands kOperands = kKind;
  static constexpr int kTileRows = 16, kStepWords = 16, kColumnWords = 1, kPanelVectors = 2, kPanelRows = 2 * kTileRows;
  /// The unit itself takes a sixteenth. Loading a tile for each product, mostly from the second-level cache, takes
  /// more.
  static constexpr double kCycles = 0.125;

  template <int kVectors>
  static void multiply(const ProductArgs& __restrict args) {
    static constexpr TileConfiguration kAllWhole{
        1, 0, {}, {64, 64, 64, 64, 64, 64, 64, 64}, {16, 16, 16, 16, 16, 16, 16, 16}};
    Ahead ahead(args.lookahead, (args.row_count + kPanelRows - 1) / kPanelRows * args.depth);
    Sums<kVectors> sums;
    Tiles::configure(kAllWhole);
    for (int64_t next = 0; next < args.row_count;) {
      Group groups[2] = {take_rows(args, next), {}};
      if (next == args.row_count) {
        multiply_block<1, kVectors>(args, groups, ahead, sums);
      } else {
        groups[1] = take_rows(args, next);
        multiply_block<2, kVectors>(args, groups, ahead, sums);
      }
    }
    Tiles::release();
    sums.finish(args, kPanelRows);
  }

 private:
  // The sums are tiles 0 to 3.
  static constexpr int kInputs = 4, kWeights = 6;

  // The rows from `first` on, which are those of a tile whose bits are set.
  struct Group {
    int64_t first;
    unsigned wanted;
  };

  // The last block's sums. The vector units finish them a few rows at a time, while the tiles work on the next block.
  template <int kVectors>
  struct Sums {
    alignas(kLineBytes) uint32_t rows[kPanelRows][kVectors * Isa::kLanes];
    int64_t next = 0;
    unsigned left = 0;

    TILEFOLD_INLINE void finish(const ProductArgs& args, int64_t count) {
      for (; count > 0 && left != 0; --count, left &= left - 1)
        Finisher<Amx, kVectors>::finish(args, next++, rows[__builtin_ctz(left)]);
    }
  };

  // A step reads 32 lines of weights, so unlike a Prefetcher it asks for several.
  class Ahead {
   public:
    Ahead(const Lookahead& lookahead, int64_t steps) : left_(lookahead) {
      const int64_t lines = lookahead.line_count + lookahead.weight_bytes / kLineBytes;
      per_step_ = steps > 0 ? Isa::least((lines + steps - 1) / steps, kMostLines) : 0;
    }

    TILEFOLD_INLINE void step() {
      int64_t count = per_step_;
      for (; count > 0 && left_.line_count > 0; --count, --left_.line_count) __builtin_prefetch(*left_.lines++, 0, 2);
      for (; count > 0 && left_.weight_bytes > 0;
           --count, left_.weight_bytes -= kLineBytes, left_.weights += kLineBytes)
        __builtin_prefetch(left_.weights, 0, 2);
    }

   private:
    static constexpr int64_t kMostLines = 8;  // half of those that a core can wait for at once
    Lookahead left_;
    int64_t per_step_;
  };

  TILEFOLD_INLINE static Group take_rows(const ProductArgs& args, int64_t& next) {
    Group group{next, 0};
    int64_t place = args.rows[next];
    for (int i = 0; i < kTileRows && next < args.row_count; ++i, place += args.row_step) {
      if (args.rows[next] == place) group.wanted |= 1U << i, ++next;
    }
    return group;
  }

  template <int kCount, class Visit>
  TILEFOLD_INLINE static void for_each(Visit visit) {
    visit.template operator()<0>();
    if constexpr (kCount > 1) visit.template operator()<1>();
  }

  template <int kGroups, int kVectors>
  static void multiply_block(const ProductArgs& __restrict args, const Group* groups, Ahead& ahead,
                             Sums<kVectors>& sums) {
    constexpr int64_t kWidth = int64_t{kVectors} * Isa::kLanes, kPitch = kWidth * kWordBytes;
    const auto* a = static_cast<const char*>(args.a);
    const char* const starts[2] = {a + args.rows[groups[0].first], a + args.rows[groups[kGroups - 1].first]};
    const auto* b = static_cast<const char*>(args.b);
    const int64_t row_step = args.row_step;
    for_each<kGroups>([]<int kI>() { for_each<kVectors>([]<int kJ>() { Tiles::template zero<2 * kI + kJ>(); }); });
    // Tiles are not renamed, so each is loaded as late as can be, when the last product that read it is done.
    const int64_t rows_per_step = kPanelRows / (args.depth + 1) + 1;
    for (int64_t k = 0; k < args.depth; ++k, b += kStepWords * kPitch) {
      const int64_t step = args.steps[k];
      for_each<kGroups>([&]<int kI>() {
        Tiles::template load<kInputs + kI>(starts[kI] + step, row_step);
        for_each<kVectors>([&]<int kJ>() {
          if (kI == 0) Tiles::template load<kWeights + kJ>(b + kJ * kLineBytes, kPitch);
          Tiles::template multiply<kKind, 2 * kI + kJ, kInputs + kI, kWeights + kJ>();
        });
      });
      ahead.step();
      sums.finish(args, rows_per_step);
    }
    sums.finish(args, kPanelRows);
    for_each<kGroups>([&]<int kI>() {
      for_each<kVectors>(
          [&]<int kJ>() { Tiles::template store<2 * kI + kJ>(&sums.rows[kI * kTileRows][kJ * Isa::kLanes], kPitch); });
    });
    sums.left = groups[0].wanted | groups[1].wanted << kTileRows;
  }
};

}  // namespace tilefold::cpu::matrix::kernels
