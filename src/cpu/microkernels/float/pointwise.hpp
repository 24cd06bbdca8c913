// The primitives of pointwise_contract.hpp, for one instruction set.
#pragma once

#include "cpu/microkernels/activations.hpp"
#include "cpu/microkernels/float/peaks.hpp"
#include "cpu/microkernels/pointwise_contract.hpp"

namespace tilefold::cpu::kernels {

// Rows in and out of tiles, as elements of kType.
template <class Isa, DType kType, class Element>
class RowMover {
  using Vec = typename Isa::Vec;
  static constexpr int kLanes = Isa::kLanes;
  using Raw = typename VectorOf<Element, kLanes>::Type;
  using Ints = typename Isa::Ints;
  static constexpr uint8_t kSign = kType == DType::int8 ? 0x80 : 0;  // bytes are moved as unsigned ones
  static constexpr bool kWhole = kType >= DType::int8;

 public:
  TILEFOLD_INLINE static Vec widen(Raw raw) {
    if constexpr (kType == DType::float32) return raw;
    if constexpr (kType == DType::float16) return Isa::from_fp16(raw);
    if constexpr (kType == DType::bfloat16) return Isa::from_bf16(raw);
    if constexpr (kType == DType::int32) return __builtin_convertvector(raw, Vec);
    if constexpr (sizeof(Element) == 1) {
      // GCC has vector instructions only for conversions that double or halve a width.
      const auto levels = Isa::widen(__builtin_convertvector(raw ^ kSign, typename Isa::Halves));
      return __builtin_convertvector(Isa::template as<Ints>(levels), Vec) - float{kSign};
    }
  }

  TILEFOLD_INLINE static Raw narrow(Vec value) {
    if constexpr (kType == DType::float32) return value;
    if constexpr (kType == DType::float16) return Isa::to_fp16(value);
    if constexpr (kType == DType::bfloat16) return Isa::to_bf16(value);
    if constexpr (kType == DType::int32) return __builtin_convertvector(value, Ints);
    if constexpr (sizeof(Element) == 1) {
      const Ints levels = __builtin_convertvector(value + float{kSign}, Ints);
      return __builtin_convertvector(Isa::narrow(Isa::template as<typename Isa::Bits>(levels)), Raw) ^ kSign;
    }
  }

  static void load(const RowAccess& given, float* tile) {
    const RowAccess a = given;
    if (a.lane_stride == 1 && a.guards == nullptr && a.lanes % kLanes == 0) {
      for (int64_t row = 0; row < a.rows; ++row) {
        const Element* from = static_cast<const Element*>(a.base) + a.starts[row];
        for (const Element* end = from + a.lanes; from != end; from += kLanes, tile += kLanes)
          Isa::store(tile, widen(Isa::template fetch<Raw>(from)));
      }
      return;
    }
    for (int64_t row = 0; row < a.rows;) {
      const Element* from = static_cast<const Element*>(a.base) + a.starts[row];
      float* to = tile + row * a.lanes;
      if (a.guards != nullptr && a.guards[row] == 0) {
        for (int64_t i = 0; i < a.lanes; i += kLanes) Isa::store(to + i, Vec{});
        ++row;
      } else if (a.lane_stride != 1 && run(a, row, 1) >= kLanes) {
        load_turned(a, from, to);
        row += kLanes;
      } else {
        const int64_t rows = a.lane_stride == 1 ? run(a, row, a.lanes) : 1;
        load_run(from, a.lane_stride, to, rows * a.lanes);
        row += rows;
      }
    }
  }

  static void store(const RowAccess& given, const float* tile) {
    const RowAccess a = given;
    for (int64_t row = 0; row < a.rows;) {
      Element* to = static_cast<Element*>(a.base) + a.starts[row];
      const float* from = tile + row * a.lanes;
      if (a.lane_stride != 1 && run(a, row, 1) >= kLanes) {
        store_turned(a, from, to);
        row += kLanes;
      } else {
        const int64_t rows = a.lane_stride == 1 ? run(a, row, a.lanes) : 1;
        store_run(from, to, a.lane_stride, rows * a.lanes);
        row += rows;
      }
    }
  }

 private:
  // The rows from `first` on that start `step` apart, up to a vector of them if that is 1.
  TILEFOLD_INLINE static int64_t run(const RowAccess& a, int64_t first, int64_t step) {
    const int64_t end = a.lane_stride == 1 ? a.rows : Isa::least(a.rows, first + kLanes);
    int64_t row = first + 1;
    while (row < end && a.starts[row] == a.starts[row - 1] + step && (a.guards == nullptr || a.guards[row] != 0)) ++row;
    return row - first;
  }

  TILEFOLD_INLINE static void load_run(const Element* from, int64_t step, float* to, int64_t count) {
    int64_t i = 0;
    for (; step == 1 && i + kLanes <= count; i += kLanes) Isa::store(to + i, widen(Isa::template fetch<Raw>(from + i)));
    for (; i < count; i += kLanes) {
      const int64_t some = Isa::least(kLanes, count - i);
      if constexpr (!kWhole) {
        if (step == 1) return Isa::store(to + i, widen(Isa::load_first(from + i, some)));
      }
      Isa::store(to + i, widen(Isa::gather(from + i * step, step, some)));
    }
  }

  TILEFOLD_INLINE static void store_run(const float* from, Element* to, int64_t step, int64_t count) {
    int64_t i = 0;
    for (; step == 1 && i + kLanes <= count; i += kLanes) Isa::put(to + i, narrow(Isa::load(from + i)));
    if constexpr (!kWhole) {
      if (step == 1 && i < count) return Isa::store_first(to + i, narrow(Isa::load(from + i)), count - i);
    }
    for (; i < count; i += kLanes)
      Isa::scatter(to + i * step, step, narrow(Isa::load(from + i)), Isa::least(kLanes, count - i));
  }

  // A vector of rows that are neighbours in memory, as in a channels-first tensor.
  static void load_turned(const RowAccess& a, const Element* from, float* to) {
    for (int64_t lane = 0; lane < a.lanes; lane += kLanes) {
      const int64_t some = Isa::least(kLanes, a.lanes - lane);
      Vec block[kLanes];
      TILEFOLD_UNROLL
      for (int i = 0; i < kLanes; ++i)
        block[i] = i < some ? widen(Isa::template fetch<Raw>(from + (lane + i) * a.lane_stride)) : Vec{};
      Isa::transpose(block);
      TILEFOLD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (some == kLanes) Isa::store(to + i * a.lanes + lane, block[i]);
        if (some < kLanes) Isa::store_first(to + i * a.lanes + lane, block[i], some);
      }
    }
  }

  static void store_turned(const RowAccess& a, const float* from, Element* to) {
    for (int64_t lane = 0; lane < a.lanes; lane += kLanes) {
      Vec block[kLanes];
      TILEFOLD_UNROLL
      for (int i = 0; i < kLanes; ++i) block[i] = Isa::load(from + i * a.lanes + lane);
      Isa::transpose(block);
      TILEFOLD_UNROLL
      for (int i = 0; i < kLanes; ++i) {
        if (lane + i < a.lanes) Isa::put(to + (lane + i) * a.lane_stride, narrow(block[i]));
      }
    }
  }
};

template <class Isa>
class Elementary {
  using Vec = typename Isa::Vec;
  using Bits = typename Isa::Bits;
  using Function = graph::Function;
  static constexpr int kLanes = Isa::kLanes;

 public:
  static void apply(const graph::Pointwise& pointwise, DType dtype, const TileOperand* args, float* to, int64_t count) {
    const auto unary = [&](auto f) { each<1>(args, to, count, [f](const Vec* x) { return f(x[0]); }); };
    const auto binary = [&](auto f) { each<2>(args, to, count, [f](const Vec* x) { return f(x[0], x[1]); }); };
    switch (pointwise.function) {
      case Function::copy:
        return unary([](Vec x) { return x; });
      case Function::round:
        if (dtype >= DType::int8) {
          const Vec low = Isa::broadcast(graph::lowest_float(dtype)),
                    high = Isa::broadcast(graph::highest_float(dtype));
          return unary([=](Vec x) { return nearest(Isa::at_most(x > low ? x : low, high)); });
        }
        if (dtype == DType::float16) return unary([](Vec x) { return Isa::from_fp16(Isa::to_fp16(x)); });
        return unary([](Vec x) { return Isa::from_bf16(Isa::to_bf16(x)); });
      case Function::activation:
        if (pointwise.activation.kind == ActivationKind::silu)
          return unary([](Vec x) { return Activator<Isa>::silu(x); });
        return unary(Activator<Isa>(pointwise.activation));
      case Function::absolute:
        return unary([](Vec x) { return absolute(x); });
      case Function::sqrt:
        return unary([](Vec x) { return root(x); });
      case Function::rsqrt:
        return unary([](Vec x) { return 1 / root(x); });
      case Function::exp:
        return unary([](Vec x) { return exponential<false>(x); });
      case Function::expm1:
        return unary([](Vec x) { return exponential<true>(x); });
      case Function::log1p:
        return unary([](Vec x) { return log1p(x); });
      case Function::sin:
        if (is_near(args[0], count)) return unary([](Vec x) { return near_wave<false>(x); });
        return unary([](Vec x) { return wave<false>(x); });
      case Function::cos:
        if (is_near(args[0], count)) return unary([](Vec x) { return near_wave<true>(x); });
        return unary([](Vec x) { return wave<true>(x); });
      case Function::erf:
        return unary([](Vec x) { return erf(x); });
      case Function::nearest:
        return unary([](Vec x) { return nearest(x); });
      case Function::add:
        return binary([](Vec a, Vec b) { return a + b; });
      case Function::subtract:
        return binary([](Vec a, Vec b) { return a - b; });
      case Function::multiply:
        return binary([](Vec a, Vec b) { return a * b; });
      case Function::divide:
        return binary([](Vec a, Vec b) { return a / b; });
      case Function::minimum:
        return binary([](Vec a, Vec b) { return is_number(b) ? Isa::at_most(a, b) : b; });
      case Function::maximum:
        return binary([](Vec a, Vec b) { return is_number(b) ? Isa::at_least(a, b) : b; });
      case Function::if_positive:
        return each<3>(args, to, count, [](const Vec* x) { return x[0] > 0 ? x[1] : x[2]; });
    }
  }

  static void row_means(const float* tile, int64_t rows, int64_t lanes, float* means) {
    for (int64_t row = 0; row < rows; ++row, tile += lanes) {
      Vec sum{};
      int64_t i = 0;
      for (; i + kLanes <= lanes; i += kLanes) sum += Isa::load(tile + i);
      if (i < lanes) sum += Isa::load_first(tile + i, lanes - i);
      TILEFOLD_UNROLL
      for (int half = kLanes / 2; half > 0; half /= 2) {
        typename Isa::Ints other{};
        TILEFOLD_UNROLL
        for (int lane = 0; lane < kLanes; ++lane) other[lane] = lane ^ half;
        sum += Isa::permute(sum, other);
      }
      means[row] = sum[0] / static_cast<float>(lanes);
    }
  }

  static void spread(const float* values, int64_t step, int64_t rows, int64_t lanes, float* tile) {
    for (int64_t row = 0; row < rows; ++row, tile += lanes) {
      const Vec each = Isa::broadcast(values[row * step]);
      for (int64_t i = 0; i < lanes; i += kLanes) Isa::store(tile + i, each);
    }
  }

  static void add_deviations(const float* tile, const float* shifts, float* sums, float* squares, int64_t count) {
    for (int64_t i = 0; i < count; i += kLanes) {
      const int64_t some = count - i;
      const Vec d = some >= kLanes ? Isa::load(tile + i) - Isa::load(shifts + i)
                                   : Isa::load_first(tile + i, some) - Isa::load_first(shifts + i, some);
      Isa::store(sums + i, Isa::load(sums + i) + d);
      Isa::store(squares + i, Isa::fma(d, d, Isa::load(squares + i)));
    }
  }

 private:
  static constexpr float kRounder = 0x1.8p23F;  // adding it leaves the nearest integer in the low bits
  static constexpr float kFarthest = 6000;      // of the angles that `near_wave` takes

  template <int kArity, class F>
  [[gnu::noinline]] static void each(const TileOperand* args, float* to, int64_t count, F f) {
    const float* from[kArity];
    int64_t step[kArity];
    TILEFOLD_UNROLL
    for (int a = 0; a < kArity; ++a) from[a] = args[a].data, step[a] = args[a].uniform ? 0 : kLanes;
    for (float* end = to + count; to < end; to += kLanes) {
      Vec x[kArity];
      TILEFOLD_UNROLL
      for (int a = 0; a < kArity; ++a) x[a] = Isa::load(from[a]), from[a] += step[a];
      Isa::store(to, f(x));
    }
  }

  template <int kCount>
  TILEFOLD_INLINE static Vec polynomial(Vec x, const float (&coefficients)[kCount]) {
    return Activator<Isa>::polynomial(x, coefficients);
  }

  TILEFOLD_INLINE static Vec fma(Vec a, float factor, Vec c) { return Activator<Isa>::fma(a, factor, c); }
  TILEFOLD_INLINE static Bits bits(Vec x) { return Isa::template as<Bits>(x); }
  TILEFOLD_INLINE static Vec from(Bits x) { return Isa::template as<Vec>(x); }
  TILEFOLD_INLINE static Vec absolute(Vec x) { return from(bits(x) & 0x7fffffff); }
  TILEFOLD_INLINE static auto is_number(Vec x) { return absolute(x) <= __builtin_inff(); }

  TILEFOLD_INLINE static Vec with_sign_of(Vec x, Vec magnitude) {
    return from(bits(magnitude) | (bits(x) & 0x80000000));
  }

  // From 2^23 on, every float is an integer.
  TILEFOLD_INLINE static Vec nearest(Vec x) {
    return absolute(x) < 0x1p23F ? with_sign_of(x, absolute(x) + 0x1p23F - 0x1p23F) + 0 : x;
  }

  // Near 0, where 1 - erfc would cancel, it is the Taylor series.
  TILEFOLD_INLINE static Vec erf(Vec x) {
    static constexpr float kSeries[] = {1.F / 685440, -1.F / 75600, 1.F / 9360, -1.F / 1320, 1.F / 216, -1.F / 42,
                                        1.F / 10,     -1.F / 3,     1};
    const Vec size = absolute(x), square = x * x;
    return size < 0.875F ? x * 1.12837917F * polynomial(square, kSeries)
                         : with_sign_of(x, absolute(1 - Activator<Isa>::erfc(size, square)));
  }

  TILEFOLD_INLINE static Vec root(Vec x) {
    TILEFOLD_UNROLL
    for (int i = 0; i < kLanes; ++i) x[i] = __builtin_sqrtf(x[i]);
    return x;
  }

  // e^x = 2^n * (1 + rest). The power is applied in two halves, which reach from the denormals to infinity.
  template <bool kMinusOne>
  TILEFOLD_INLINE static Vec exponential(Vec x) {
    constexpr float kLog2E = 1.44269504F, kLn2High = 0.693359375F, kLn2Low = -2.12194440e-4F;
    static constexpr float kSeries[] = {1.F / 5040, 1.F / 720, 1.F / 120, 1.F / 24, 1.F / 6, 1.F / 2, 1};
    x = Isa::within(x, Isa::broadcast(-110), Isa::broadcast(100));
    const Vec n = fma(x, kLog2E, Isa::broadcast(kRounder)) - kRounder, r = fma(n, -kLn2Low, fma(n, -kLn2High, x));
    const Vec half = fma(n, 0.5F, Isa::broadcast(kRounder)), rest = r * polynomial(r, kSeries);
    const Vec first = from((bits(half) + 127) << 23),
              second = from((bits(n - (half - kRounder) + kRounder) + 127) << 23);
    const Vec value = Isa::fma(first, rest, first) * second;
    return kMinusOne ? absolute(n) < 2 ? Isa::fma(first * second, rest, first * second - 1) : value - 1 : value;
  }

  // 1 + x = 2^n * m with m near 1, and log m = 2 atanh((m - 1) / (m + 1)). The last term restores what 1 + x lost.
  TILEFOLD_INLINE static Vec log1p(Vec x) {
    constexpr uint32_t kRootHalf = 0x3f3504f3;
    static constexpr float kSeries[] = {2.F / 9, 2.F / 7, 2.F / 5, 2.F / 3, 2};
    const Vec sum = 1 + x;
    const auto n = Isa::template as<typename Isa::Ints>(bits(sum) - kRootHalf) >> 23;
    const Vec m = from(bits(sum) - (Isa::template as<Bits>(n) << 23)), s = (m - 1) / (m + 1);
    const Vec value =
        __builtin_convertvector(n, Vec) * 0.693147181F + (s * polynomial(s * s, kSeries) + (x - (sum - 1)) / sum);
    const Vec at_or_below = sum == 0 ? Isa::broadcast(-__builtin_inff()) : Isa::broadcast(__builtin_nanf(""));
    return sum > 0 ? sum < __builtin_inff() ? value : sum : at_or_below;
  }

  // x = n * pi + r, with n a half-integer for the cosine. Pi's first parts are so short that n times each is exact.
  template <bool kCosine>
  TILEFOLD_INLINE static Vec near_wave(Vec x) {
    constexpr float kPi[] = {0x1.92p+1F, 0x1.fb4p-11F, 0x1.444p-23F, 0x1.68c234p-38F};
    static constexpr float kSeries[] = {1.F / 6227020800, -1.F / 39916800, 1.F / 362880,
                                        -1.F / 5040,      1.F / 120,       -1.F / 6};
    const Vec rounded = kCosine ? fma(x, 0.318309886F, Isa::broadcast(0.5F)) + kRounder
                                : fma(x, 0.318309886F, Isa::broadcast(kRounder)),
              n = rounded - kRounder - (kCosine ? 0.5F : 0.F);
    Vec r = x;
    TILEFOLD_UNROLL
    for (const float part : kPi) r = Isa::fma(n, Isa::broadcast(-part), r);
    const Vec square = r * r;
    return from(bits(Isa::fma(r * square, polynomial(square, kSeries), r)) ^ bits(rounded) << 31);
  }

  template <bool kCosine>
  TILEFOLD_INLINE static Vec wave(Vec x) {
    Vec value = near_wave<kCosine>(x);
    for (int i = 0; i < kLanes; ++i) {
      if (__builtin_fabsf(x[i]) > kFarthest) value[i] = kCosine ? __builtin_cosf(x[i]) : __builtin_sinf(x[i]);
    }
    return value;
  }

  static bool is_near(const TileOperand& tile, int64_t count) {
    if (tile.uniform) return false;
    typename Isa::Ints peaks{};
    int64_t i = 0;
    for (; i + kLanes <= count; i += kLanes) peaks = larger(peaks, peak_of<Isa>(Isa::load(tile.data + i)));
    if (i < count) peaks = larger(peaks, peak_of<Isa>(Isa::load_first(tile.data + i, count - i)));
    Peak peak = 0;
    for (int lane = 0; lane < kLanes; ++lane) peak = peaks[lane] > peak ? peaks[lane] : peak;
    return peak <= Isa::template as<Peak>(kFarthest);
  }
};

template <class Isa, class Move>
TILEFOLD_INLINE void with_mover(DType dtype, Move move) {
  if (dtype == DType::float32) return move(RowMover<Isa, DType::float32, float>());
  if (dtype == DType::float16) return move(RowMover<Isa, DType::float16, uint16_t>());
  if (dtype == DType::bfloat16) return move(RowMover<Isa, DType::bfloat16, uint16_t>());
  if (dtype == DType::int8) return move(RowMover<Isa, DType::int8, uint8_t>());
  if (dtype == DType::uint8) return move(RowMover<Isa, DType::uint8, uint8_t>());
  move(RowMover<Isa, DType::int32, int32_t>());
}

template <class Isa>
void load_rows(const RowAccess& from, float* tile) {
  with_mover<Isa>(from.dtype, [&](auto mover) { mover.load(from, tile); });
}

template <class Isa>
void store_rows(const RowAccess& to, const float* tile) {
  with_mover<Isa>(to.dtype, [&](auto mover) { mover.store(to, tile); });
}

template <class Isa>
constexpr PointwiseKernels make_pointwise() {
  return {load_rows<Isa>,          store_rows<Isa>,
          Elementary<Isa>::apply,  Elementary<Isa>::row_means,
          Elementary<Isa>::spread, Elementary<Isa>::add_deviations};
}

}  // namespace tilefold::cpu::kernels
