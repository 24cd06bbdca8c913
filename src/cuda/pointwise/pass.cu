// One pass of a graph. The host writes its body as macros, and passes its numbers in slots, so that a new extent needs
// no new code.
//
// A thread keeps PARTS vectors of VECTOR lanes, and walks down the rows of one outer position. What varies with the
// lanes alone, such as a norm's factors, stays in its registers. It loads UNROLL rows before it computes any, which is
// what keeps enough bytes in flight. A row that has a mean or a scale lies within ROW_TEAM neighbouring threads of a
// warp.
//
// Constants: those above, SLOTS, MOMENTS, the type Row, and the macros ONCE, DECLARE, FETCH and COMPUTE.
#include "cuda/device/fp8.cuh"
#include "cuda/pointwise/functions.cuh"
#include "cuda/pointwise/pass_arguments.hpp"

constexpr int N = VECTOR * PARTS;

struct PassArguments {
  PassGrid grid;
  i64 slots[SLOTS];
};

// The slots that a Divisor takes.
DEV u32 quotient(u32 n, i64 packed) { return divide(n, {0, u32(packed), u32(packed >> 32)}); }
DEV float as_float(i64 slot) { return __uint_as_float(u32(slot)); }

// A thread's lanes: where each vector starts, and whether the row has it.
struct Lanes {
  int first[PARTS];
  bool real[PARTS];
  DEV int operator[](int e) const { return first[e / VECTOR] + e % VECTOR; }
};

// A thread's elements as they were loaded, in pieces of WIDTH.
template <int T, int WIDTH>
struct Loaded {
  Bits<WIDTH * bytes_of(T)> piece[N / WIDTH];

  // `offset(e)` and `guard(e)` are asked about the first element of each piece.
  template <class Offset, class Guard>
  DEV void load(i64 base, const Lanes& lanes, Offset offset, Guard guard) {
#pragma unroll
    for (int e = 0; e < N; e += WIDTH) {
      piece[e / WIDTH] = load_if<WIDTH * bytes_of(T)>(lanes.real[e / VECTOR] & guard(e),
                                                      advance<bytes_of(T)>(reinterpret_cast<void*>(base), offset(e)));
    }
  }
  DEV float operator[](int e) const { return widen<T>(piece[e / WIDTH], e % WIDTH); }
};

// One element that serves all lanes.
template <int T>
DEV Bits<bytes_of(T)> load_one(i64 base, i64 offset, bool ok) {
  return load_if<bytes_of(T)>(ok, advance<bytes_of(T)>(reinterpret_cast<void*>(base), offset));
}

template <int T, int WIDTH, class Offset, class Element>
DEV void store(i64 base, const Lanes& lanes, bool ok, Offset offset, Element element) {
#pragma unroll
  for (int e = 0; e < N; e += WIDTH) {
    float run[WIDTH];
#pragma unroll
    for (int i = 0; i < WIDTH; ++i) run[i] = element(e + i);
    store_if(ok & lanes.real[e / VECTOR], advance<bytes_of(T)>(reinterpret_cast<void*>(base), offset(e)),
             narrow<T>(run));
  }
}

// Values are rounded to T first, so that the bytes are those that the convolution would have made itself.
template <int T, class Element>
DEV void store_fp8(i64 base, i64 start, const Lanes& lanes, int count, bool ok, Element element) {
  char* const pixel = advance<bytes_of(T)>(reinterpret_cast<void*>(base), start);
  float values[N];
  EACH values[e] = element(e);
  float largest[PARTS];
#pragma unroll
  for (int part = 0; part < PARTS; ++part)
    largest[part] = lanes.real[part] ? rounded<T>(largest_magnitude<VECTOR>(values + part * VECTOR)) : 0;
  const Fp8Scale scale = scale_of_pixel<ROW_TEAM>(largest);
  const auto halves = narrow<T>(values);
  EACH values[e] = widen<T>(halves, e);
#pragma unroll
  for (int part = 0; part < PARTS; ++part)
    store_if(ok & lanes.real[part], pixel + lanes.first[part], to_fp8<VECTOR>(values + part * VECTOR, scale.factor()));
  // The scale is repeated, since memory would have to read a sector that is written in part.
  constexpr int SCALE_BYTES = 32;
  Bits<VECTOR> copies;
#pragma unroll
  for (u32& word : copies.word) word = __float_as_uint(scale.of_pixel());
#pragma unroll
  for (int part = 0; part < PARTS && part * ROW_TEAM * VECTOR < SCALE_BYTES; ++part)
    store_if(ok & lanes.real[part] & (lanes.first[part] < SCALE_BYTES), pixel + count + lanes.first[part], copies);
}

template <int T>
DEV void store_one(i64 base, i64 offset, bool ok, float value) {
  store_if(ok, advance<bytes_of(T)>(reinterpret_cast<void*>(base), offset), narrow<T>({value}));
}

template <class Element>
DEV float row_mean(const Lanes& lanes, int count, Element element) {
  float sum = 0;
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    float some = 0;
#pragma unroll
    for (int i = 0; i < VECTOR; ++i) some += element(part * VECTOR + i);
    sum += lanes.real[part] ? some : 0;
  }
#pragma unroll
  for (int other = ROW_TEAM / 2; other > 0; other /= 2) sum += __shfl_xor_sync(~0u, sum, other);
  return function::divide(sum, count);
}

// Distances from a thread's first value, which keep the variance at a large mean.
struct Deviations {
  // Of the squares. If the first value is far out they add up to far more than the deviations, and must not overflow.
  static constexpr float SHARE = 0x1p-10f;
  float origin[N] = {}, sum[N] = {}, squares[N] = {};
  int count = 0;

  template <class Element>
  DEV void add(bool ok, Element element) {
    if (ok && count == 0) EACH origin[e] = isfinite(element(e)) ? element(e) : 0;
    EACH {
      const float distance = ok ? element(e) - origin[e] : 0;
      sum[e] += distance;
      squares[e] = fmaf(distance * SHARE, distance, squares[e]);
    }
    count += ok;
  }
};

// Adds up means and squared deviations of parts, as distances from the first finite mean.
struct Total {
  double origin, sum = 0, squares = 0;

  DEV explicit Total(float first) : origin(isfinite(first) ? first : 0) {}
  DEV void add(double count, float2 part) {
    const double distance = part.x - origin;
    sum += count * distance;
    squares += part.y + count * distance * distance;
  }
  DEV float2 result(double count) const {
    const double deviations = squares - sum * sum / count;
    return {float(origin + sum / count), float(deviations < 0 ? 0 : deviations)};
  }
};

DEV void store_moments(const PassGrid& g, const Deviations& mine, int row_thread, int lane_thread, int lane_block,
                       i64 part, int rows) {
  extern __shared__ float2 found[];  // N for each thread
  const int width = g.lane_threads.value * N;
  if (row_thread < g.row_threads && mine.count > 0) {
    EACH {
      const float mean = mine.sum[e] / mine.count;
      found[row_thread * width + lane_thread * N + e] = {
          mine.origin[e] + mean, (mine.squares[e] - mean * mine.SHARE * mine.sum[e]) / mine.SHARE};
    }
  }
  __syncthreads();
  const int each = rows / g.row_threads, longer = rows % g.row_threads;
  for (int i = threadIdx.x; i < width; i += kPassThreads) {
    const int lane = ((lane_block * PARTS + i % N / VECTOR) * g.lane_threads.value + i / N) * VECTOR + i % VECTOR;
    if (lane >= g.lanes) continue;
    Total total(found[i].x);
#pragma unroll 4
    for (int r = 0; r < least(rows, g.row_threads); ++r) total.add(each + (r < longer), found[r * width + i]);
    reinterpret_cast<float2*>(g.parts)[part * g.lanes + lane] = total.result(rows);
  }
}

KERNEL __launch_bounds__(kPassThreads) ENTRY(run)(const __grid_constant__ PassArguments a) {
  const PassGrid& g = a.grid;
  u32 outer = blockIdx.x, rest = threadIdx.x;
  const int lane_block = peel(outer, g.lane_blocks), split = peel(outer, g.splits);
  const int run_thread = peel(rest, g.row_run), lane_thread = peel(rest, g.lane_threads);
  const int row_thread = rest * g.row_run.value + run_thread;
  Lanes lanes;
#pragma unroll
  for (int part = 0; part < PARTS; ++part) {
    const u32 first = ((lane_block * PARTS + part) * g.lane_threads.value + lane_thread) * VECTOR;
    lanes.real[part] = first < u32(g.lanes);
    lanes.first[part] = first;
  }
  const Row begin = split * g.block_rows, end = min(begin + g.block_rows, g.rows);
  Deviations deviations;
  follow_previous_kernel();

  ONCE
#pragma unroll 1
      for (Row first_row = begin; first_row < end; first_row += UNROLL * g.row_threads) {
    DECLARE
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const Row row = first_row + u * g.row_threads + row_thread;
      const bool ok = row < end && row_thread < g.row_threads;
      FETCH
    }
#pragma unroll
    for (int u = 0; u < UNROLL; ++u) {
      const Row row = first_row + u * g.row_threads + row_thread;
      const bool ok = row < end && row_thread < g.row_threads;
      COMPUTE
    }
  }
  if constexpr (MOMENTS)
    store_moments(g, deviations, row_thread, lane_thread, lane_block, i64(outer) * g.splits.value + split, end - begin);
}

#if MOMENTS
// A team adds up one group's parts, in a fixed order.
KERNEL __launch_bounds__(kFinishThreads) ENTRY(finish)(const __grid_constant__ PassGrid g) {
  __shared__ double2 sums[kFinishThreads];
  const int member = threadIdx.x % g.team, groups = g.lanes / g.group;
  const i64 task = (i64(blockIdx.x) * blockDim.x + threadIdx.x) / g.team, mine = min(task, g.all_groups - 1);
  const float2* parts =
      reinterpret_cast<float2*>(g.parts) + mine / groups * g.splits.value * g.lanes + mine % groups * g.group;
  follow_previous_kernel();
  Total total(parts[0].x);
  const int across = least(g.team, g.group), down = g.team / across;
  if (member < across * down) {
    for (int lane = member % across; lane < g.group; lane += across) {
      for (i64 first = member / across; first < g.splits.value; first += kFinishLoads * down) {
        // A part past the last counts no rows.
        float2 some[kFinishLoads];
#pragma unroll
        for (int i = 0; i < kFinishLoads; ++i) {
          const i64 split = first + i * down;
          some[i] = split < g.splits.value ? parts[split * g.lanes + lane] : float2{};
        }
#pragma unroll
        for (int i = 0; i < kFinishLoads; ++i)
          total.add(max(min(g.block_rows, g.rows - (first + i * down) * g.block_rows), i64(0)), some[i]);
      }
    }
  }
  double2& own = sums[threadIdx.x];
  own = {total.sum, total.squares};
  for (int other = g.team / 2; other > 0; other /= 2) {
    __syncthreads();
    if (member < other) own = {own.x + (&own)[other].x, own.y + (&own)[other].y};
  }
  __syncthreads();
  const double count = double(g.rows) * g.group, sum = (&own)[-member].x / count;
  const double variance = (&own)[-member].y / count - sum * sum;
  for (int copy = member; copy < g.copies && task == mine; copy += g.team) {
    g.means[task * g.copies + copy] = total.origin + sum;
    g.variances[task * g.copies + copy] = variance < 0 ? 0 : variance;
  }
}
#endif
