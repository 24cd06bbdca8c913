// Moves between tensors of any type and strides and float tiles, with the activations applied on the way.
//
// Both directions are one matrix copy. Vectors run along the destination's closest axis, the columns. Where the source
// is contiguous along the rows instead, square blocks are transposed in registers.
#pragma once

#include "cpu/microkernels/activations.hpp"

namespace tilefold::cpu::kernels {

/// A matrix of one element type, read and written as vectors of float.
template <class Isa, DType kType>
struct Matrix {
  using Vec = typename Isa::Vec;
  using Element = std::conditional_t<kType == DType::float32, float, uint16_t>;

  Matrix(const void* start, Steps steps, bool channels_are_columns)
      : data(static_cast<Element*>(const_cast<void*>(start))),
        row_step(channels_are_columns ? steps.pixel : steps.channel),
        column_step(channels_are_columns ? steps.channel : steps.pixel) {}

  [[nodiscard]] bool is_transposed(int64_t rows) const {
    return column_step != 1 && column_step != 0 && row_step == 1 && rows > 1;
  }
  [[nodiscard]] bool is_dense(int64_t columns) const { return column_step == 1 && row_step == columns; }
  [[nodiscard]] TILEFOLD_INLINE Element* at(int64_t row, int64_t column) const {
    return data + row * row_step + column * column_step;
  }

  TILEFOLD_INLINE static Vec read(const Element* from, int64_t step, int64_t count) {
    const auto raw = step != 1              ? Isa::gather(from, step, count)
                     : count == Isa::kLanes ? Isa::load(from)
                                            : Isa::load_first(from, count);
    if constexpr (kType == DType::float16) {
      return Isa::from_fp16(raw);
    } else if constexpr (kType == DType::bfloat16) {
      return Isa::from_bf16(raw);
    } else {
      return raw;
    }
  }

  TILEFOLD_INLINE static void write(Element* to, int64_t step, Vec value, int64_t count) {
    typename VectorOf<Element, Isa::kLanes>::Type raw;
    if constexpr (kType == DType::float16) {
      raw = Isa::to_fp16(value);
    } else if constexpr (kType == DType::bfloat16) {
      raw = Isa::to_bf16(value);
    } else {
      raw = value;
    }
    if (step != 1) {
      Isa::scatter(to, step, raw, count);
    } else if (count == Isa::kLanes) {
      Isa::store(to, raw);
    } else {
      Isa::store_first(to, raw, count);
    }
  }

  Element* data;
  int64_t row_step, column_step;
};

/// Transposes up to a square of vectors: `square[r]` gets the first `columns` elements of row r.
template <class Isa, class Source>
TILEFOLD_INLINE void read_square(const typename Source::Element* from, int64_t column_step, int64_t rows,
                                 int64_t columns, typename Isa::Vec* square) {
  const auto next = [&]() __attribute__((always_inline)) {
    __asm__("" : "+r"(from));  // one moving pointer, rather than a register for each multiple of the step
    return (from += column_step) - column_step;
  };
  if (rows == Isa::kLanes && columns == Isa::kLanes) {
    TILEFOLD_UNROLL
    for (int i = 0; i < Isa::kLanes; ++i) square[i] = Source::read(next(), 1, Isa::kLanes);
  } else {
    TILEFOLD_UNROLL
    for (int i = 0; i < Isa::kLanes; ++i) square[i] = i < columns ? Source::read(next(), 1, rows) : typename Isa::Vec{};
  }
  Isa::transpose(square);
}

template <class Isa, class Source>
[[gnu::noinline]] void read_transposed(const typename Source::Element* from, int64_t column_step, int64_t rows,
                                       int64_t columns, typename Isa::Vec* block) {
  typename Isa::Vec square[Isa::kLanes];
  read_square<Isa, Source>(from, column_step, rows, columns, square);
  TILEFOLD_UNROLL
  for (int i = 0; i < Isa::kLanes; ++i) block[i] = square[i];
}

/// The usual transposition, with at most a clamp, which goes from registers straight to the destination.
template <class Isa, bool kBounded, class Source, class Destination>
[[gnu::noinline]] void transpose_plainly(const Source from, const Destination to, int64_t rows, int64_t columns,
                                         Bounds bounds) {
  constexpr int kLanes = Isa::kLanes;
  // The axis along which the tensor is contiguous is the inner loop, since the tile is in the cache either way.
  const int64_t outer = kBounded ? rows : columns, inner = kBounded ? columns : rows;
  for (int64_t i = 0; i < outer; i += kLanes) {
    for (int64_t j = 0; j < inner; j += kLanes) {
      const int64_t row = kBounded ? i : j, column = kBounded ? j : i;
      const int64_t height = Isa::least(kLanes, rows - row), width = Isa::least(kLanes, columns - column);
      typename Isa::Vec square[kLanes];
      read_square<Isa, Source>(from.at(row, column), from.column_step, height, width, square);
      auto* place = to.data + row * to.row_step + column;
      TILEFOLD_UNROLL
      for (int r = 0; r < kLanes; ++r, place += to.row_step) {
        if (r >= height) break;
        __asm__("" : "+r"(place));
        if (kBounded) square[r] = Isa::within(square[r], Isa::broadcast(bounds.low), Isa::broadcast(bounds.high));
        Destination::write(place, 1, square[r], width);
      }
    }
  }
}

/// Calls `put(row, column, vector, count)` for the whole of `from`.
template <class Isa, bool kMayTranspose, class Source, class Put>
TILEFOLD_INLINE void for_each_vector(const Source from, int64_t rows, int64_t columns, const Put put) {
  constexpr int kLanes = Isa::kLanes;
  if (kMayTranspose && from.is_transposed(rows)) {
    typename Isa::Vec block[kLanes];
    const auto move_block = [&](int64_t row, int64_t column) __attribute__((always_inline)) {
      const int64_t height = Isa::least(kLanes, rows - row), width = Isa::least(kLanes, columns - column);
      read_transposed<Isa, Source>(from.at(row, column), from.column_step, height, width, block);
      for (int i = 0; i < height; ++i) put(row + i, column, block[i], width);
    };
    for (int64_t row = 0; row < rows; row += kLanes) {
      for (int64_t column = 0; column < columns; column += kLanes) move_block(row, column);
    }
    return;
  }
  if (from.column_step == 0 && columns > 0) {  // one value for each row, such as a bias
    for (int64_t row = 0; row < rows; ++row) {
      const auto value = Isa::broadcast(Source::read(from.at(row, 0), 1, 1)[0]);
      for (int64_t column = 0; column < columns; column += kLanes)
        put(row, column, value, Isa::least(kLanes, columns - column));
    }
    return;
  }
  const int64_t whole = from.column_step == 1 ? columns / kLanes * kLanes : 0;
  for (int64_t row = 0; row < rows; ++row) {
    const auto* start = from.at(row, 0);
    for (int64_t column = 0; column < whole; column += kLanes)
      put(row, column, Source::read(start + column, 1, kLanes), kLanes);
    for (int64_t column = whole; column < columns; column += kLanes) {
      const int64_t count = Isa::least(kLanes, columns - column);
      put(row, column, Source::read(from.at(row, column), from.column_step, count), count);
    }
  }
}

/// Whether vectors should run along the channels of a destination with these steps.
template <class Isa>
bool runs_along_channels(Steps to, int64_t pixels, int64_t channels) {
  if (channels == 1 || pixels == 1) return pixels == 1;
  return to.channel * (to.channel < 0 ? -1 : 1) <= to.pixel * (to.pixel < 0 ? -1 : 1);
}

template <class Isa, DType kType>
void load_as(const LoadArgs& args) {
  using Tile = Matrix<Isa, DType::float32>;
  const bool by_channel = runs_along_channels<Isa>(args.tile_steps, args.pixels, args.channels);
  const Matrix<Isa, kType> from(args.source, args.source_steps, by_channel);
  const Tile to(args.tile, args.tile_steps, by_channel);
  int64_t rows = by_channel ? args.pixels : args.channels, columns = by_channel ? args.channels : args.pixels;
  if (from.is_dense(columns) && to.is_dense(columns)) columns *= rows, rows = 1;
  if (args.activation.kind == ActivationKind::none && to.column_step == 1) {
    if (from.is_transposed(rows)) return transpose_plainly<Isa, false>(from, to, rows, columns, kUnbounded);
    return for_each_vector<Isa, false>(
        from, rows,
        columns, [=](int64_t row, int64_t column, auto value, int64_t count) __attribute__((always_inline)) {
          Tile::write(to.data + row * to.row_step + column, 1, value, count);
        });
  }
  const Activator<Isa> activator(args.activation);
  for_each_vector<Isa, true>(
      from, rows, columns, [=](int64_t row, int64_t column, auto value, int64_t count) __attribute__((always_inline)) {
        Tile::write(to.at(row, column), to.column_step, activator(value), count);
      });
}

/// `kPlain` promises contiguous columns in y, no residual and a clamp at most, which leaves no branch in the loops.
template <class Isa, DType kType, bool kPlain>
void store_as(const StoreArgs& args, bool by_channel) {
  using Tensor = Matrix<Isa, kType>;
  using Vec = typename Isa::Vec;
  const Matrix<Isa, DType::float32> from(args.tile, args.tile_steps, by_channel);
  const Tensor to(args.y, args.y_steps, by_channel), residual(args.residual, args.residual_steps, by_channel);
  int64_t rows = by_channel ? args.pixels : args.channels, columns = by_channel ? args.channels : args.pixels;
  if (from.is_dense(columns) && to.is_dense(columns) && (residual.data == nullptr || residual.is_dense(columns)))
    columns *= rows, rows = 1;
  const Activator<Isa> activator(args.activation);
  const ActivationKind kind = args.activation.kind;
  const Bounds bounds{kind == ActivationKind::none ? kUnbounded.low : args.activation.alpha,
                      kind == ActivationKind::clamp ? args.activation.beta : kUnbounded.high};
  if constexpr (kPlain) {
    if (from.is_transposed(rows)) return transpose_plainly<Isa, true>(from, to, rows, columns, bounds);
  }
  const Vec scale = Isa::broadcast(args.scale), low = Isa::broadcast(bounds.low), high = Isa::broadcast(bounds.high);
  for_each_vector<Isa, !kPlain>(
      from, rows, columns, [=](int64_t row, int64_t column, Vec value, int64_t count) __attribute__((always_inline)) {
        if constexpr (kPlain) {
          value = Isa::within(value, low, high);
          Tensor::write(to.data + row * to.row_step + column, 1, value, count);
        } else {
          if (residual.data != nullptr) value += Tensor::read(residual.at(row, column), residual.column_step, count);
          Tensor::write(to.at(row, column), to.column_step, activator(value * scale), count);
        }
      });
}

template <class Isa, DType kType>
void store_as(const StoreArgs& args) {
  const bool by_channel = runs_along_channels<Isa>(args.y_steps, args.pixels, args.channels);
  const bool plain = (by_channel ? args.y_steps.channel : args.y_steps.pixel) == 1 && args.residual == nullptr &&
                     args.scale == 1 && args.activation.kind <= ActivationKind::clamp;
  plain ? store_as<Isa, kType, true>(args, by_channel) : store_as<Isa, kType, false>(args, by_channel);
}

template <class Isa>
void load(const LoadArgs& args) {
  if (args.dtype == DType::float32) return load_as<Isa, DType::float32>(args);
  args.dtype == DType::float16 ? load_as<Isa, DType::float16>(args) : load_as<Isa, DType::bfloat16>(args);
}

template <class Isa>
void store(const StoreArgs& args) {
  if (args.dtype == DType::float32) return store_as<Isa, DType::float32>(args);
  args.dtype == DType::float16 ? store_as<Isa, DType::float16>(args) : store_as<Isa, DType::bfloat16>(args);
}

template <class Isa, DType kType>
void deal_as(const DealArgs args) {
  using Source = Matrix<Isa, kType>;
  constexpr int kLanes = Isa::kLanes;
  for (int64_t layer = 0; layer < args.layers; ++layer) {
    const auto* from = static_cast<const typename Source::Element*>(args.source) + layer * args.layer_step;
    const DealArgs::Place* places = args.places;
    for (int64_t column = 0; column < args.columns; column += kLanes, places += args.rows) {
      for (int64_t row = 0; row < args.rows; row += kLanes) {
        const int64_t height = Isa::least(kLanes, args.rows - row);
        typename Isa::Vec square[kLanes];
        read_square<Isa, Source>(from + column * args.column_step + row, args.column_step, height,
                                 Isa::least(kLanes, args.columns - column), square);
        TILEFOLD_UNROLL
        for (int r = 0; r < kLanes; ++r) {
          if (r >= height) break;
          const DealArgs::Place place = places[row + r];
          if (place.to != nullptr) Isa::store(place.to + layer * place.step, square[r]);
        }
      }
    }
  }
}

template <class Isa>
void deal(const DealArgs& args) {
  if (args.dtype == DType::float32) return deal_as<Isa, DType::float32>(args);
  args.dtype == DType::float16 ? deal_as<Isa, DType::float16>(args) : deal_as<Isa, DType::bfloat16>(args);
}

template <class Isa>
void accumulate(const AccumulateArgs& given) {
  const AccumulateArgs args = given;
  const int64_t rest = args.columns % Isa::kLanes, whole = args.columns - rest;
  for (int64_t i = 0; i < args.rows; ++i) {
    const float* from = args.from + i * args.from_step;
    float* to = args.to + i * args.to_step;
    for (int64_t j = 0; j < whole; j += Isa::kLanes) Isa::store(to + j, Isa::load(to + j) + Isa::load(from + j));
    if (rest > 0)
      Isa::store_first(to + whole, Isa::load_first(to + whole, rest) + Isa::load_first(from + whole, rest), rest);
  }
}

}  // namespace tilefold::cpu::kernels
