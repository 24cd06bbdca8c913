// Copies between a plain and a blocked tensor, as layout/move.hpp describes. A thread takes LANES lanes of RUN
// positions and turns them in its registers. Threads follow the plain tensor's order, and neighbours complete the
// 32-byte sectors of the blocked one, which the L2 cache joins into lines.
//
// Scattered stores of one or two bytes are slow. With STAGED, a block's threads cover one stretch of the plain tensor,
// or with BY_LANE one stretch for each lane, which they put together in shared memory.
//
// Constants: SIZE of an element in bytes; TO_BLOCKED; LANES, one or two accesses to the blocked tensor; RUN; PIECE, the
// elements of one access to the plain tensor, in which lanes are inner if LANES_INNER.
#include "cuda/device/common.cuh"
#include "cuda/layout/move_arguments.hpp"

// Elements are shifted in and out of words, which keeps narrow ones from taking a register each.
template <int BYTES>
struct Word {
  using Type = u32;
};
template <>
struct Word<1> {
  using Type = u8;
};
template <>
struct Word<2> {
  using Type = u16;
};
template <>
struct Word<8> {
  using Type = u64;
};
using Element = Word<SIZE>::Type;

template <int COUNT>
struct alignas(least(COUNT* SIZE, 16)) Vector {
  using Unit = typename Word<least(COUNT* SIZE, most(SIZE, 4))>::Type;
  static constexpr int PER_UNIT = sizeof(Unit) / SIZE;

  DEV Element get(int i) const { return Element(units[i / PER_UNIT] >> i % PER_UNIT * SIZE * 8); }
  DEV void set(int i, Element value) { units[i / PER_UNIT] |= Unit(value) << i % PER_UNIT * SIZE * 8; }
  DEV static Vector& at(char* address) { return *reinterpret_cast<Vector*>(address); }

  Unit units[COUNT / PER_UNIT];
};

// The place of an element among a thread's, in the plain tensor's order.
DEV constexpr int lane_of(int i) { return LANES_INNER ? i % LANES : i / RUN; }
DEV constexpr int position_of(int i) { return LANES_INNER ? i / LANES : i % RUN; }

DEV Vector<LANES>& blocked_at(const MoveArguments& a, char* blocked, int position) {
  return Vector<LANES>::at(blocked + position * a.blocked_position);
}

DEV void move_whole(const MoveArguments& a, char* plain, i64 lane_pitch, char* blocked) {
  constexpr int PIECES = LANES * RUN / PIECE;
  Vector<PIECE> pieces[PIECES] = {};
  Vector<LANES> vectors[RUN] = {};
  const auto piece_at = [&](int p) -> Vector<PIECE>& {
    return Vector<PIECE>::at(plain + lane_of(p * PIECE) * lane_pitch + position_of(p * PIECE) * a.plain_position);
  };
  if constexpr (TO_BLOCKED) {
#pragma unroll
    for (int p = 0; p < PIECES; ++p) pieces[p] = piece_at(p);
#pragma unroll
    for (int i = 0; i < LANES * RUN; ++i) vectors[position_of(i)].set(lane_of(i), pieces[i / PIECE].get(i % PIECE));
#pragma unroll
    for (int r = 0; r < RUN; ++r) blocked_at(a, blocked, r) = vectors[r];
  } else {
#pragma unroll
    for (int r = 0; r < RUN; ++r) vectors[r] = blocked_at(a, blocked, r);
#pragma unroll
    for (int i = 0; i < LANES * RUN; ++i) pieces[i / PIECE].set(i % PIECE, vectors[position_of(i)].get(lane_of(i)));
#pragma unroll
    for (int p = 0; p < PIECES; ++p) piece_at(p) = pieces[p];
  }
}

// At the end of the run, or where only the lanes [first, end) are no padding.
DEV void move_part(const MoveArguments& a, char* plain, i64 lane_pitch, char* blocked, int first, int end,
                   int positions) {
  if (!TO_BLOCKED && first >= end) return;
#pragma unroll 1
  for (int r = 0; r < positions; ++r, plain += a.plain_position) {
    Vector<LANES> vector = {};
    if constexpr (!TO_BLOCKED) vector = blocked_at(a, blocked, r);
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      Element* element = reinterpret_cast<Element*>(plain + lane * lane_pitch);
      const bool real = lane >= first && lane < end;
      if constexpr (TO_BLOCKED) {
        vector.set(lane, real ? *element : 0);
      } else if (real) {
        *element = vector.get(lane);
      }
    }
    if constexpr (TO_BLOCKED) blocked_at(a, blocked, r) = vector;
  }
}

DEV int within_lanes(i64 lane) { return lane < 0 ? 0 : lane > LANES ? LANES : int(lane); }

struct Place {
  char *plain, *blocked;
  i64 channel;
  int positions;
};

DEV Place locate(const MoveArguments& a, u32 index) {
  Place p = {a.plain, a.blocked, a.first_channel, a.positions};
#pragma unroll
  for (int i = 0; i < kMostMoveAxes; ++i) {
    if (i == a.rank) break;
    const u32 at = peel(index, a.axes[i].extent);
    p.plain += at * a.axes[i].plain;
    p.blocked += at * a.axes[i].blocked;
    p.channel += at * a.axes[i].channel;
    p.positions -= at * a.axes[i].position;
  }
  return p;
}

DEV void move(const MoveArguments& a, const Place& p, char* plain, i64 lane_pitch) {
  if (p.channel >= 0 && p.channel + LANES <= a.channels && p.positions >= RUN)
    return move_whole(a, plain, lane_pitch, p.blocked);
  move_part(a, plain, lane_pitch, p.blocked, within_lanes(-p.channel), within_lanes(a.channels - p.channel),
            least(p.positions, RUN));
}

// Copies [from, to) of `stage` to `origin`; both are aligned to 16 bytes. `mine` counts among `threads`.
DEV void flush(char* origin, char* stage, int from, int to, int mine, int threads) {
  const int first = least((from + 15) & ~15, to), end = most(to & ~15, first);
  for (int at = first + mine * 16; at < end; at += threads * 16)
    Vector<16 / SIZE>::at(origin + at) = Vector<16 / SIZE>::at(stage + at);
  const int at = mine < 16 ? from + mine : end + mine - 16;
  if (at < (mine < 16 ? first : to)) origin[at] = stage[at];
}

DEV int misalignment(const char* address) { return reinterpret_cast<u64>(address) % 16; }

KERNEL __launch_bounds__(kMoveThreads) ENTRY(run)(const __grid_constant__ MoveArguments a) {
  extern __shared__ __align__(16) char stage[];
  const u32 first = blockIdx.x * a.block_threads, count = least(a.block_threads, a.threads - first);
  const Place p = locate(a, first + threadIdx.x);
  follow_previous_kernel();
  if constexpr (!STAGED) {
    if (threadIdx.x < count) move(a, p, p.plain, a.plain_lane);
    return;
  }
  // Every byte lies in the stage as it does in memory, modulo 16.
  const Place start = locate(a, first);
  const int from = misalignment(start.plain),
            pitch = BY_LANE ? kMoveThreads * SIZE + (a.plain_lane & 15) : a.plain_lane;
  if (threadIdx.x < count) move(a, p, stage + from + int(p.plain - start.plain), pitch);
  __syncthreads();
  if constexpr (BY_LANE) {
    for (int lane = threadIdx.x / 32; lane < within_lanes(a.channels - start.channel); lane += kMoveThreads / 32) {
      const int at = from + lane * pitch;
      flush(start.plain + lane * a.plain_lane - at % 16, stage + at - at % 16, at % 16,
            at % 16 + least(count, start.positions) * SIZE, threadIdx.x % 32, 32);
    }
  } else {
    const char* end = first + count == a.threads ? a.plain_end : locate(a, first + count).plain;
    flush(start.plain - from, stage, from, from + int(end - start.plain), threadIdx.x, kMoveThreads);
  }
}
