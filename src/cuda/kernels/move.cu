// Copies between a plain and a blocked tensor, as layout/move.hpp describes. It needs no shared memory: a thread takes
// LANES lanes of RUN positions and turns them in its registers. Threads follow the plain tensor's order, and
// neighbours complete the 32-byte sectors of the blocked one, which the L2 cache joins into lines.
//
// Constants: SIZE of an element in bytes; TO_BLOCKED; LANES, one access to the blocked tensor; RUN; PIECE, the elements
// of one access to the plain tensor, in which lanes are inner if LANES_INNER.
#include "common.cuh"
#include "move_arguments.hpp"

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
struct alignas(COUNT* SIZE) Vector {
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

DEV void move_whole(const MoveArguments& a, char* plain, char* blocked) {
  constexpr int PIECES = LANES * RUN / PIECE;
  Vector<PIECE> pieces[PIECES] = {};
  Vector<LANES> vectors[RUN] = {};
  const auto piece_at = [&](int p) -> Vector<PIECE>& {
    return Vector<PIECE>::at(plain + lane_of(p * PIECE) * a.plain_lane + position_of(p * PIECE) * a.plain_position);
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
DEV void move_part(const MoveArguments& a, char* plain, char* blocked, int first, int end, int positions) {
  if (!TO_BLOCKED && first >= end) return;
#pragma unroll 1
  for (int r = 0; r < positions; ++r, plain += a.plain_position) {
    Vector<LANES> vector = {};
    if constexpr (!TO_BLOCKED) vector = blocked_at(a, blocked, r);
#pragma unroll
    for (int lane = 0; lane < LANES; ++lane) {
      Element* element = reinterpret_cast<Element*>(plain + lane * a.plain_lane);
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

KERNEL __launch_bounds__(kMoveThreads) convolve(const __grid_constant__ MoveArguments a) {
  u32 index = blockIdx.x * kMoveThreads + threadIdx.x;
  const bool idle = index >= a.threads;
  char *plain = a.plain, *blocked = a.blocked;
  i64 channel = a.first_channel;
  int positions = a.positions;
#pragma unroll
  for (int i = 0; i < kMostMoveAxes; ++i) {
    if (i == a.rank) break;
    const u32 at = peel(index, a.axes[i].extent);
    plain += at * a.axes[i].plain;
    blocked += at * a.axes[i].blocked;
    channel += at * a.axes[i].channel;
    positions -= at * a.axes[i].position;
  }
  follow_previous_kernel();
  if (idle) return;
  if (channel >= 0 && channel + LANES <= a.channels && positions >= RUN) return move_whole(a, plain, blocked);
  move_part(a, plain, blocked, within_lanes(-channel), within_lanes(a.channels - channel), least(positions, RUN));
}
