// What TMA does on Hopper, done by threads: copies a box of a tensor of five axes into shared memory, densely and
// swizzled, with padding where it lies outside the tensor.
//
// A thread takes every THREADS-th unit of 16 bytes. Those lie at the same places in every box, so it keeps the offset
// and the place of each in registers, and a copy then costs a few instructions a unit. A place has a field for each
// axis with a guard bit above it, so that two additions test all ten bounds.
#pragma once

#include "cuda/device/barriers.cuh"
#include "cuda/device/warp.cuh"

// Where a box lies.
struct BoxPlace {
  const char* origin;
  u32 begins, ends;  // added to a unit's place, they set the guard of each axis on which it has reached that bound

  // With no axis placed yet.
  DEV BoxPlace(const BoxMap& map, const char* data) : origin(data), begins(map.guards), ends(map.guards) {}

  // The box starts at `at` on axis K, and at `rest` on the following ones. The first axis counts units.
  template <int K = 0, class... Rest>
  DEV BoxPlace with(const BoxMap& map, int at, Rest... rest) const {
    const BoxMap::Axis& axis = map.axes[K];
    const auto reaching = [&](int distance) {
      const u32 clamped = min(max(distance, 0), axis.span);
      return K == 0 ? clamped : divide(clamped + axis.step.value - 1, axis.step) << axis.shift;
    };
    BoxPlace box = *this;
    box.begins -= reaching(-at);
    box.ends -= reaching(axis.extent - at);
    box.origin += at * (K == 0 ? 16 : axis.stride_bytes);
    if constexpr (sizeof...(Rest) > 0) box = box.with<K + 1>(map, rest...);
    return box;
  }

  DEV BoxPlace of_lane(int lane) const {
    BoxPlace box = *this;
    box.origin = reinterpret_cast<const char*>(__shfl_sync(~0u, reinterpret_cast<u64>(origin), lane));
    box.begins = __shfl_sync(~0u, begins, lane), box.ends = __shfl_sync(~0u, ends, lane);
    return box;
  }
};

template <int ROW, int THREADS, int UNITS>
class BoxCopier {
  static constexpr int GROUP = 4;  // units to a branch

 public:
  DEV BoxCopier(const BoxMap& map, u32 thread)
      : map(map), thread(thread), count((map.units - thread + THREADS - 1) / THREADS) {
    for_each_group<0, UNITS>([&](int i) {
      u32 rest = thread + i * THREADS, place = 0, offset = 0;
#pragma unroll
      for (int k = 0; k < 5; ++k) {
        const u32 index = k < 4 ? peel(rest, map.axes[k].box) : rest;
        place += index << map.axes[k].shift;
        offset += index * map.axes[k].pitch_units;
      }
      places[i] = place, offsets[i] = offset;
    });
  }

  // With zeros for padding. The units have landed when `barrier_arrive_after_copies` arrives.
  DEV void copy(u32 to, const BoxPlace& place) const {
#if __CUDA_ARCH__ >= 800
    const Box box = start(to, place);
    for_each_group<0, UNITS>([&](int i) {
      asm volatile(
          "{.reg .pred p; setp.ne.u32 p, %3, 0; @p cp.async.cg.shared.global.L2::128B [%0], [%1], 16, %2;}" ::"r"(
              destination(box, i)),
          "l"(source(box, i)), "r"(is_inside(box, i) ? 16 : 0), "r"(u32(exists(box, i)))
          : "memory");
    });
#else
    pass<8>(
        to, place, 0, [] {}, [](u32 word, bool) { return word; });
#endif
  }

  // The same through registers, BATCH units at a time, with change(word, whether it is no padding) on the way.
  // `await_room` is called when the loads are under way.
  template <int BATCH, class AwaitRoom, class Change>
  DEV void pass(u32 to, const BoxPlace& place, u32 padding, AwaitRoom await_room, Change change) const {
    const Box box = start(to, place);
    static_for<(UNITS + BATCH - 1) / BATCH>([&](auto batch) {
      constexpr int FIRST = batch.value * BATCH, END = least(FIRST + BATCH, UNITS);
      Bits<16> units[BATCH];
      for_each_group<FIRST, END>(
          [&](int i) { units[i - FIRST] = load_if<16>(exists(box, i) & is_inside(box, i), source(box, i), padding); });
      if constexpr (FIRST == 0) await_room();
      for_each_group<FIRST, END>([&](int i) {
#pragma unroll
        for (u32& word : units[i - FIRST].word) word = change(word, is_inside(box, i));
        if (exists(box, i)) store_shared(destination(box, i), units[i - FIRST]);
      });
    });
  }

 private:
  struct Box : BoxPlace {
    u32 to[2];  // two rounds of the threads are a whole number of the swizzle's periods
    u32 count, unit_bytes;
  };

  template <int FIRST, int END, class Visit>
  DEV void for_each_group(Visit visit) const {
    if constexpr (FIRST < END) {
      if (FIRST * THREADS >= map.units) return;
#pragma unroll
      for (int i = FIRST; i < FIRST + GROUP; ++i) visit(i);
      for_each_group<FIRST + GROUP, END>(visit);
    }
  }

  DEV Box start(u32 to, const BoxPlace& place) const {
    to += thread * 16;
    // This is 0, as shared memory is small. If it knew, the compiler would work out 64-bit offsets and a mask of the
    // units ahead, which cost more than they save.
    const u32 hidden = to >> 31;
    return {place, {swizzled<ROW>(to), swizzled<ROW>(to + THREADS * 16)}, count + hidden, 16 + hidden};
  }

  static DEV bool exists(const Box& box, int i) { return i < box.count; }
  DEV bool is_inside(const Box& box, int i) const {
    return ((~(places[i] + box.begins) | (places[i] + box.ends)) & map.guards) == 0;
  }
  DEV const char* source(const Box& box, int i) const {
    const char* at;
    asm("mad.wide.u32 %0, %1, %2, %3;" : "=l"(at) : "r"(offsets[i]), "r"(box.unit_bytes), "l"(box.origin));
    return at;
  }
  static DEV u32 destination(const Box& box, int i) { return box.to[i % 2] + i / 2 * 2 * THREADS * 16; }

  const BoxMap& map;
  u32 thread, count, places[UNITS], offsets[UNITS];
};

// BYTES adjacent bytes, by THREADS threads.
template <int BYTES, int THREADS>
DEV void copy_bytes(u32 to, const char* from, u32 thread) {
  constexpr int STEP = THREADS * 16, BATCH = __CUDA_ARCH__ >= 800 ? 1 : 16;
  to += thread * 16, from += thread * 16;
#pragma unroll
  for (int first = 0; first < BYTES; first += BATCH * STEP) {
    const auto exists = [&](int at) { return at + STEP <= BYTES || at + int(thread) * 16 < BYTES; };
    if constexpr (BATCH == 1) {
      if (exists(first)) copy_unit(to + first, from + first, true);
    } else {
      Bits<16> units[BATCH];
#pragma unroll
      for (int i = 0, at = first; i < BATCH && at < BYTES; ++i, at += STEP)
        units[i] = load_if<16>(exists(at), from + at);
#pragma unroll
      for (int i = 0, at = first; i < BATCH && at < BYTES; ++i, at += STEP) {
        if (exists(at)) store_shared(to + at, units[i]);
      }
    }
  }
}

// A thread must not end while its copies are under way.
DEV void finish_copies() {
  commit_copies();
  wait_for_copies<0>();
}
