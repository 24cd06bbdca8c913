// The integer matrix product: one register block, in the three forms of ProductArgs.
//
// Blocks come in only three heights, which keeps the code small: full, about two thirds, and a single row.
#pragma once

#include "cpu/microkernels/int8/vector.hpp"
#include "cpu/microkernels/prefetcher.hpp"

namespace tilefold::cpu::int8::kernels {

using cpu::kernels::Prefetcher;

enum class Form { panel, long_panel, planar, lanewise };

/// Rows that fit beside the operands. A long step holds all of its rows in registers too.
template <class D>
constexpr int rows_for(Form form, int columns) {
  const int free = D::Isa::kRegisters - D::kSpareRegisters - columns - 1;
  const int rows = free / (columns * D::kSumRegisters + (form == Form::long_panel ? 1 : 0));
  return rows < 8 ? rows : 8;
}

template <class D, Form kForm, int kRows, int kColumns>
struct Block {
  using Isa = typename D::Isa;
  using Bits = typename Isa::Bits;
  static constexpr int64_t kLanes = Isa::kLanes;

  template <class Visit>
  TILEFOLD_INLINE static void for_each(Visit visit) {
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      TILEFOLD_UNROLL
      for (int j = 0; j < kColumns; ++j) visit(i, j);
    }
  }

  TILEFOLD_INLINE void step(int64_t offset) {
    Bits weights[kColumns];
    TILEFOLD_UNROLL
    for (int j = 0; j < kColumns; ++j)
      weights[j] = kForm == Form::planar ? Isa::repeat_word(b + j) : Isa::template fetch<Bits>(b + j * kLanes);
    b += kColumns * (kForm == Form::planar ? 1 : kLanes);
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const Bits inputs =
          kForm == Form::panel ? Isa::repeat_word(rows[i] + offset) : Isa::template fetch<Bits>(rows[i] + offset);
      TILEFOLD_UNROLL
      for (int j = 0; j < kColumns; ++j) sums[i][j] = D::add(sums[i][j], inputs, weights[j]);
    }
  }

  // One load brings the weights of every column.
  template <int... kColumn>
  TILEFOLD_INLINE void planar_step(int64_t offset, std::integer_sequence<int, kColumn...> /*columns*/) {
    const auto weights = Isa::template fetch<Bits>(b);
    b += kColumns;
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const auto inputs = Isa::template fetch<Bits>(rows[i] + offset);
      ((sums[i][kColumn] = D::template add_lane<kColumn>(sums[i][kColumn], inputs, weights)), ...);
    }
  }

  // One load brings four words of a row.
  template <int... kWord>
  TILEFOLD_INLINE void long_step(int64_t offset, std::integer_sequence<int, kWord...> /*words*/) {
    Bits inputs[kRows];
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows; ++i) inputs[i] = Isa::template fetch<Bits>(rows[i] + offset);
    (add_word<kWord>(inputs), ...);
  }

  template <int kWord>
  TILEFOLD_INLINE void add_word(const Bits* inputs) {
    TILEFOLD_UNROLL
    for (int j = 0; j < kColumns; ++j, b += kLanes) {
      const auto weights = Isa::template fetch<Bits>(b);
      TILEFOLD_UNROLL
      for (int i = 0; i < kRows; ++i) sums[i][j] = D::template add_lane<kWord>(sums[i][j], weights, inputs[i]);
    }
  }

  template <bool kWhole>
  TILEFOLD_INLINE void requantize(const ProductArgs& args, int64_t first_row) {
    const Requantization to = *args.requantization;
    const auto low = Isa::broadcast(to.levels.low), high = Isa::broadcast(to.levels.high);
    const Bits zero_point = Isa::repeat_word(&to.levels.zero_point);
    const int64_t last = args.columns - (kColumns - 1) * kLanes, *y_rows = to.y_rows + first_row;
    TILEFOLD_UNROLL
    for (int j = 0; j < kColumns; ++j) {
      const auto multiplier = Isa::load(to.multipliers + j * kLanes);
      uint8_t* y = to.y + to.y_columns[j];
      TILEFOLD_UNROLL
      for (int i = 0; i < kRows; ++i) {
        const auto value = Isa::within(Isa::to_float(D::total(sums[i][j])) * multiplier, low, high);
        const Bits levels = Isa::round_half_even(value) + zero_point;
        if (kWhole || j < kColumns - 1) {
          Isa::store_bytes(y + y_rows[i], levels);
        } else {
          Isa::store_first_bytes(y + y_rows[i], levels, last);
        }
      }
    }
  }

  TILEFOLD_INLINE void run(const ProductArgs& args, int64_t first_row, Prefetcher<Isa>& prefetcher) {
    const int64_t addend_step = args.addend_step, c_step = args.c_step;
    const auto place = [=](int i, int j, int64_t step) __attribute__((always_inline)) {
      return kForm == Form::planar ? j * step + (first_row + i) * kLanes : (first_row + i) * step + j * kLanes;
    };
    const auto* addend = static_cast<const int32_t*>(args.addend);
    if (addend == nullptr) {
      for_each([&](int i, int j) __attribute__((always_inline)) { sums[i][j] = D::start(Bits{}); });
    } else if (addend_step == 0) {
      for_each([&](int i, int j) __attribute__((always_inline)) {
        sums[i][j] = D::start(kForm == Form::planar ? Isa::repeat_word(addend + j)
                                                    : Isa::template fetch<Bits>(addend + j * kLanes));
      });
    } else {
      for_each([&](int i, int j) __attribute__((always_inline)) {
        sums[i][j] = D::start(Isa::template fetch<Bits>(addend + place(i, j, addend_step)));
      });
    }
    TILEFOLD_UNROLL
    for (int i = 0; i < kRows; ++i) {
      const char* start = static_cast<const char*>(args.a) +
                          (kForm == Form::planar ? (first_row + i) * kLanes * kWordBytes : args.rows[first_row + i]);
      __asm__("" : "+r"(start));  // else the compiler keeps the offsets, and adds the base at every step
      rows[i] = start;
    }
    b = static_cast<const int32_t*>(args.b);
    const auto advance = [&](int64_t offset) __attribute__((always_inline)) {
      if constexpr (kForm == Form::long_panel) {
        long_step(offset, std::make_integer_sequence<int, 4>());
      } else if constexpr (kForm == Form::planar && D::kByLane) {
        planar_step(offset, std::make_integer_sequence<int, kColumns>());
      } else {
        step(offset);
      }
    };
    if constexpr (kForm == Form::lanewise) {
      for (const int64_t *offset = args.steps, *end = offset + args.depth; offset != end; ++offset) advance(*offset);
    } else {
      prefetcher.run(args.steps, args.depth, advance);
    }
    if constexpr (kForm != Form::planar) {
      if (args.requantization != nullptr)
        return args.columns == kColumns * kLanes ? requantize<true>(args, first_row)
                                                 : requantize<false>(args, first_row);
    }
    auto* c = static_cast<int32_t*>(args.c);
    const int64_t last = kForm == Form::planar ? kLanes : args.columns - (kColumns - 1) * kLanes;
    Bits ends[kRows];
    for_each([&](int i, int j) __attribute__((always_inline)) {
      if (j < kColumns - 1 || last == kLanes) {
        Isa::put(c + place(i, j, c_step), D::total(sums[i][j]));
      } else {
        ends[i] = D::total(sums[i][j]);
      }
    });
    for (int i = 0; i < kRows && last != kLanes; ++i)
      Isa::store_first_words(c + place(i, kColumns - 1, c_step), ends[i], last);
  }

  typename D::Sum sums[kRows][kColumns];
  const char* rows[kRows];
  const int32_t* b;
};

/// The rows from `first` to `end`, which are whole blocks.
template <class D, Form kForm, int kRows, int kColumns>
[[gnu::noinline]] void multiply_blocks(const ProductArgs& __restrict args, int64_t first, int64_t end,
                                       Prefetcher<typename D::Isa>& prefetcher) {
  for (; first < end; first += kRows) {
    __asm__("" : "+r"(first));  // else the compiler keeps a running address for every sum
    Block<D, kForm, kRows, kColumns> block;
    block.run(args, first, prefetcher);
  }
}

template <class D, Form kForm, int kColumns>
void multiply(const ProductArgs& args) {
  constexpr int kRows = rows_for<D>(kForm, kColumns), kFewerRows = (kRows + 2) / 2;
  if constexpr (kColumns > 1) {
    if (args.columns <= (kColumns - 1) * (kForm == Form::planar ? 1 : D::Isa::kLanes))
      return multiply<D, kForm, kColumns - 1>(args);
  }
  // As many short blocks as leave the fewest single rows.
  const int64_t count = args.row_count;
  int64_t in_short = 0;
  for (int64_t rows = kFewerRows; rows <= D::Isa::least(count, int64_t{3} * kFewerRows); rows += kFewerRows) {
    if ((count - rows) % kRows < (count - in_short) % kRows) in_short = rows;
  }
  const int64_t in_full = (count - in_short) / kRows * kRows;
  Prefetcher<typename D::Isa> prefetcher(args.lookahead, (count + kRows - 1) / kRows);
  multiply_blocks<D, kForm, kRows, kColumns>(args, 0, in_full, prefetcher);
  multiply_blocks<D, kForm, kFewerRows, kColumns>(args, in_full, in_full + in_short, prefetcher);
  multiply_blocks<D, kForm, 1, kColumns>(args, in_full + in_short, count, prefetcher);
}

template <class D>
void multiply_panel(const ProductArgs& args) {
  if constexpr (D::kByLane) {
    if (args.long_steps) return multiply<D, Form::long_panel, D::kPanelVectors>(args);
  }
  multiply<D, Form::panel, D::kPanelVectors>(args);
}

}  // namespace tilefold::cpu::int8::kernels
