#include "layout/panel.hpp"

#include <cstring>
#include <utility>

namespace tilefold::layout {
namespace {

constexpr int kVectorBytes = 16;
// Up to this many elements are quicker to copy one by one than through a call.
constexpr int kFewLanes = 4;

template <class T>
struct Panels {
  static constexpr int kSize = sizeof(T), kLanes = kVectorBytes / kSize;
  typedef T Vector __attribute__((vector_size(kVectorBytes)));  // NOLINT(modernize-use-using): GCC needs typedef
  using Words = uint64_t __attribute__((vector_size(kVectorBytes)));

  static char* at(Panel panel, int64_t lane, int64_t position, int64_t layer = 0) {
    return panel.data + (lane * panel.lane_step + position * panel.position_step + layer * panel.layer_step) * kSize;
  }

  template <int kCount>
  [[gnu::always_inline]] static Vector load_first(const char* from) {
    Words words{};
    if constexpr (kCount == kLanes) {
      std::memcpy(&words, from, kVectorBytes);
    } else {
      uint64_t low = 0;
      std::memcpy(&low, from, kCount * kSize);
      words = Words{low, 0};
    }
    return __builtin_bit_cast(Vector, words);
  }

  template <int kHalf, int... kLane>
  [[gnu::always_inline]] static Vector zip(Vector a, Vector b, std::integer_sequence<int, kLane...> /*lanes*/) {
    return __builtin_shufflevector(a, b, (kHalf * kLanes / 2 + kLane / 2 + kLane % 2 * kLanes)...);
  }

  // Transposes kRows rows of kColumns elements, one of which counts a whole vector. Each round of zips moves one bit of
  // the row's number into the lane's, and the compiler drops the zips whose results nothing stores.
  template <int kRows, int kColumns>
  [[gnu::always_inline]] static void transpose(const char* from, int64_t from_bytes, char* to, int64_t to_bytes) {
    constexpr std::make_integer_sequence<int, kLanes> kAll;
    Vector rows[kRows], next[kRows];
#pragma GCC unroll 16
    for (int i = 0; i < kRows; ++i) rows[i] = load_first<kColumns>(from + i * from_bytes);
#pragma GCC unroll 4
    for (int round = 1; round < kRows; round *= 2) {
#pragma GCC unroll 8
      for (int i = 0; i < kRows / 2; ++i) {
        next[2 * i] = zip<0>(rows[i], rows[i + kRows / 2], kAll);
        next[2 * i + 1] = zip<1>(rows[i], rows[i + kRows / 2], kAll);
      }
#pragma GCC unroll 16
      for (int i = 0; i < kRows; ++i) rows[i] = next[i];
    }
#pragma GCC unroll 16
    for (int i = 0; i < kColumns; ++i)
      std::memcpy(to + i * to_bytes, reinterpret_cast<const char*>(rows) + i * kRows * kSize, kRows * kSize);
  }

  // Whole vectors of lanes, which are contiguous in one panel as the positions are in the other. Positions go kCount at
  // a time, and the rest in ever smaller counts, so that the few taps of a filter are vectorised too.
  template <bool kGathers, int kCount = kLanes>
  static void turn(Panel from, Panel to, int64_t lanes, int64_t first, int64_t positions, int64_t layers) {
    const int64_t end = positions - (positions - first) % kCount;
    for (int64_t layer = 0; layer < layers && first < end; ++layer) {
      for (int64_t lane = 0; lane < lanes; lane += kLanes) {
        const char* source = at(from, lane, first, layer);
        char* target = at(to, lane, first, layer);
        for (int64_t i = first; i < end; i += kCount) {
          if constexpr (kGathers) {
            transpose<kLanes, kCount>(source, from.lane_step * kSize, target, to.position_step * kSize);
          } else {
            transpose<kCount, kLanes>(source, from.position_step * kSize, target, to.lane_step * kSize);
          }
          source += kCount * kSize * (kGathers ? 1 : from.position_step);
          target += kCount * kSize * (kGathers ? to.position_step : 1);
        }
      }
    }
    if constexpr (kCount > 1) {
      if (end < positions) turn<kGathers, kCount / 2>(from, to, lanes, end, positions, layers);
    }
  }

  // A constant size makes each copy a few instructions.
  template <class Bytes>
  static void copy_runs(Panel from, Panel to, Bytes bytes, int64_t positions, int64_t layers) {
    for (int64_t layer = 0; layer < layers; ++layer) {
      for (int64_t i = 0; i < positions; ++i) std::memcpy(at(to, 0, i, layer), at(from, 0, i, layer), bytes);
    }
  }

  static void copy(Panel from, Panel to, int64_t lanes, int64_t positions, int64_t layers) {
    int64_t lane = 0;
    const int64_t bytes = lanes * kSize;
    if (from.lane_step == 1 && to.lane_step == 1 && (bytes >= kVectorBytes || lanes > kFewLanes)) {
      if (bytes == 16) return copy_runs(from, to, std::integral_constant<size_t, 16>(), positions, layers);
      if (bytes == 32) return copy_runs(from, to, std::integral_constant<size_t, 32>(), positions, layers);
      if (bytes == 64) return copy_runs(from, to, std::integral_constant<size_t, 64>(), positions, layers);
      return copy_runs(from, to, static_cast<size_t>(bytes), positions, layers);
    }
    if (from.position_step == 1 && to.lane_step == 1) {
      turn<true>(from, to, lane = lanes / kLanes * kLanes, 0, positions, layers);
    } else if (from.lane_step == 1 && to.position_step == 1) {
      turn<false>(from, to, lane = lanes / kLanes * kLanes, 0, positions, layers);
    }
    for (; lane < lanes; ++lane) {
      copy_runs({at(from, lane, 0), 0, from.position_step, from.layer_step},
                {at(to, lane, 0), 0, to.position_step, to.layer_step}, std::integral_constant<size_t, kSize>(),
                positions, layers);
    }
  }

  static void clear(Panel to, int64_t lanes, int64_t positions) {
    if (to.lane_step == 1 && to.position_step == lanes) lanes *= positions, positions = 1;
    for (int64_t i = 0; i < positions; ++i) {
      if (to.lane_step == 1) {
        std::memset(at(to, 0, i), 0, lanes * kSize);
      } else {
        for (int64_t lane = 0; lane < lanes; ++lane) std::memset(at(to, lane, i), 0, kSize);
      }
    }
  }

  static constexpr PanelKernels kKernels{copy, clear};
};

}  // namespace

PanelKernels panel_kernels(int64_t element_bytes) {
  if (element_bytes <= 2) return element_bytes == 1 ? Panels<uint8_t>::kKernels : Panels<uint16_t>::kKernels;
  return element_bytes == 4 ? Panels<uint32_t>::kKernels : Panels<uint64_t>::kKernels;
}

}  // namespace tilefold::layout
