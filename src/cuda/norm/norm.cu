// Group norm of a dense channels-last tensor, or with BACKWARD its gradients. y and dy have Y_TYPE.
//
// A sample is rows of `lanes` accesses of VECTOR elements. A row holds each channel equally often, so a thread that
// keeps its lane keeps its channels. `reduce` takes two sums for each, `finish` adds a group's sums in a fixed order,
// and `run` goes through the tensor again, from the end, which is what the L2 still holds.
#include "cuda/device/real.cuh"
#include "cuda/norm/norm_arguments.hpp"

// Accesses in flight, and the batches in one fp32 sum, which is then added to a total in double.
constexpr int BATCH = VECTOR * (SIZE + BACKWARD * Y_SIZE) >= 16 ? 4 : 8, ROUND = 16;

// A thread's accesses are `gap` apart within a batch, and its batches `step`.
struct Walk {
  DEV explicit Walk(const NormArguments& a) {
    rows = kNormThreads / a.block_lanes, row = threadIdx.x / a.block_lanes;
    lane = blockIdx.x % a.lane_blocks * a.block_lanes + threadIdx.x % a.block_lanes;
    split = blockIdx.x / a.lane_blocks % a.splits, sample = blockIdx.x / a.lane_blocks / a.splits;
    real = row < rows && lane < a.lanes;
    gap = i64(rows) * a.lanes, step = gap * BATCH * a.splits;
    first = sample * a.vectors + gap * BATCH * split + i64(row) * a.lanes + lane;
    end = real ? (sample + 1) * a.vectors : 0;
  }

  DEV int channel(const NormArguments& a, int e) const { return u32(lane * VECTOR + e) % u32(a.channels); }
  DEV int group(const NormArguments& a, int e) const { return sample * a.groups + channel(a, e) / a.group_channels; }

  template <int BYTES>
  DEV Bits<VECTOR * BYTES> load(const void* tensor, i64 at) const {
    return load_if<VECTOR * BYTES>(at < end, advance<VECTOR * BYTES>(tensor, at));
  }

  int rows, row, lane, split, sample;
  bool real;
  i64 gap, step, first, end;
};

struct Batch {
  DEV Batch(const tilefold::NormData& t, const Walk& walk, i64 at) {
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      xs[b] = walk.load<SIZE>(t.x, at + b * walk.gap);
      if constexpr (BACKWARD) dys[b] = walk.load<Y_SIZE>(t.dy, at + b * walk.gap);
    }
  }

  DEV float x(int b, int e) const { return widen<TYPE>(xs[b], e); }
  DEV float dy(int b, int e) const { return widen<Y_TYPE>(dys[b], e); }

  Bits<VECTOR * SIZE> xs[BATCH];
  Bits<VECTOR * Y_SIZE> dys[BATCH];
};

DEV float parameter(const NormArguments& a, const void* values, int channel, float otherwise) {
  return values ? load_any(a.parameter_type, values, channel) : otherwise;
}

// Forward, the sums of x and of its squares. A round takes them about its own first element, so that a large mean does
// not swamp them in fp32. Backward, the sums of dy and of dy * (x - mean).
DEV void add_round(const NormArguments& a, const Walk& walk, i64& at, double (&totals)[VECTOR][2]) {
  const auto start = walk.load<SIZE>(a.tensors.x, at);
  float centres[VECTOR], sums[VECTOR][2] = {}, count = 0;
#pragma unroll
  for (int e = 0; e < VECTOR; ++e)
    centres[e] = BACKWARD ? a.tensors.statistics[2 * walk.group(a, e)] : widen<TYPE>(start, e);
#pragma unroll 1
  for (int i = 0; i < ROUND && at < walk.end; ++i, at += walk.step) {
    const Batch batch(a.tensors, walk, at);
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      if (at + b * walk.gap >= walk.end) break;
      ++count;
#pragma unroll
      for (int e = 0; e < VECTOR; ++e) {
        const float centred = batch.x(b, e) - centres[e], term = BACKWARD ? batch.dy(b, e) : centred;
        sums[e][0] += term, sums[e][1] += term * centred;
      }
    }
  }
#pragma unroll
  for (int e = 0; e < VECTOR; ++e) {
    const double centre = centres[e], sum = sums[e][0];
    totals[e][0] += BACKWARD ? sum : sum + count * centre;
    totals[e][1] += BACKWARD ? sums[e][1] : sums[e][1] + centre * (2 * sum + count * centre);
  }
}

KERNEL __launch_bounds__(kNormThreads, kNormResident) ENTRY(reduce)(const __grid_constant__ NormArguments a) {
  __shared__ double shares[VECTOR * 2][kNormThreads];
  const Walk walk(a);
  double totals[VECTOR][2] = {};
  follow_previous_kernel();
  for (i64 at = walk.first; at < walk.end;) add_round(a, walk, at, totals);

#pragma unroll
  for (int i = 0; i < VECTOR * 2; ++i) shares[i][threadIdx.x] = totals[i / 2][i % 2];
  for (int left = walk.rows; left > 1; left = (left + 1) / 2) {
    __syncthreads();
    if (walk.row >= left / 2) continue;
#pragma unroll
    for (int i = 0; i < VECTOR * 2; ++i)
      shares[i][threadIdx.x] += shares[i][threadIdx.x + (left + 1) / 2 * a.block_lanes];
  }
  if (!walk.real || walk.row > 0) return;
#pragma unroll
  for (int e = 0; e < VECTOR; ++e) {
    const int part = (walk.lane * VECTOR + e) / a.channels * a.splits + walk.split;
    double* to = a.sums + 2 * ((i64(walk.sample) * a.channels + walk.channel(a, e)) * a.parts + part);
    to[0] = shares[2 * e][threadIdx.x], to[1] = shares[2 * e + 1][threadIdx.x];
  }
}

struct alignas(16) Pair {
  double first, second;
};

// The sum of term(i) for each i below `count`, by a whole warp.
template <class Term>
DEV Pair warp_sum(u32 count, Term term) {
  Pair sum = {};
#pragma unroll 8
  for (u32 i = threadIdx.x % 32; i < count; i += 32) {
    const Pair next = term(i);
    sum.first += next.first, sum.second += next.second;
  }
  for (int distance = 16; distance > 0; distance /= 2) {
    sum.first += __shfl_xor_sync(~0u, sum.first, distance);
    sum.second += __shfl_xor_sync(~0u, sum.second, distance);
  }
  return sum;
}

DEV void finish_group(const NormArguments& a, int group) {
  const u32 count = a.group_channels * a.parts;
  const Pair* parts = reinterpret_cast<const Pair*>(a.sums) + i64(group) * count;
  const int first_channel = group % a.groups * a.group_channels;
  const Pair sum = warp_sum(count, [&](u32 i) -> Pair {
    const float weight = BACKWARD ? parameter(a, a.tensors.weight, first_channel + i / a.parts, 1) : 1;
    return {parts[i].first * weight, parts[i].second * weight};
  });
  if (threadIdx.x % 32 > 0) return;
  const double first = sum.first / a.group_elements, second = sum.second / a.group_elements;
  float* statistics = a.tensors.statistics + 2 * group;
  if constexpr (BACKWARD) {
    const double reciprocal = statistics[1];
    a.slopes[2 * group] = -second * reciprocal * reciprocal * reciprocal, a.slopes[2 * group + 1] = -first * reciprocal;
  } else {
    const double variance = second - first * first;
    statistics[0] = first, statistics[1] = rsqrt((variance < 0 ? 0 : variance) + a.eps);
  }
}

DEV void store_parameter(const NormArguments& a, void* values, int channel, float value) {
  if (!values || threadIdx.x % 32 > 0) return;
  if (a.parameter_type == kFloat32) store_real<kFloat32>(values, channel, value);
  if (a.parameter_type == kFloat16) store_real<kFloat16>(values, channel, value);
  if (a.parameter_type == kBFloat16) store_real<kBFloat16>(values, channel, value);
}

DEV void finish_channel(const NormArguments& a, int channel) {
  const Pair sum = warp_sum(a.batch * a.parts, [&](u32 i) -> Pair {
    const u32 sample = i / a.parts;
    const Pair part =
        reinterpret_cast<const Pair*>(a.sums)[(i64(sample) * a.channels + channel) * a.parts + i % a.parts];
    return {part.first, part.second * a.tensors.statistics[2 * (sample * a.groups + channel / a.group_channels) + 1]};
  });
  store_parameter(a, a.tensors.dbias, channel, sum.first);
  store_parameter(a, a.tensors.dweight, channel, sum.second);
}

// A warp takes one group of one sample or, after those, the gradients of one channel's parameters.
KERNEL __launch_bounds__(kNormThreads) ENTRY(finish)(const __grid_constant__ NormArguments a) {
  const int job = blockIdx.x * (kNormThreads / 32) + threadIdx.x / 32, channel = job - a.batch * a.groups;
  follow_previous_kernel();
  if (channel < 0) return finish_group(a, job);
  if (BACKWARD && channel < a.channels) finish_channel(a, channel);
}

KERNEL __launch_bounds__(kNormThreads, kNormResident) ENTRY(run)(const __grid_constant__ NormArguments a) {
  constexpr int RESULT = BACKWARD ? TYPE : Y_TYPE;
  const tilefold::NormData& t = a.tensors;
  const Walk walk(a);
  follow_previous_kernel();
  if (walk.first >= walk.end) return;

  float means[VECTOR], scales[VECTOR], slopes[VECTOR], offsets[VECTOR];
#pragma unroll
  for (int e = 0; e < VECTOR; ++e) {
    const int channel = walk.channel(a, e), group = walk.group(a, e);
    means[e] = t.statistics[2 * group];
    scales[e] = t.statistics[2 * group + 1] * parameter(a, t.weight, channel, 1);
    slopes[e] = BACKWARD ? a.slopes[2 * group] : scales[e];
    offsets[e] = BACKWARD ? a.slopes[2 * group + 1] : parameter(a, t.bias, channel, 0);
  }
  for (i64 at = walk.end - 1 - (walk.end - 1 - walk.first) % walk.step; at >= walk.first; at -= walk.step) {
    const Batch batch(t, walk, at);
#pragma unroll
    for (int b = 0; b < BATCH; ++b) {
      float results[VECTOR];
#pragma unroll
      for (int e = 0; e < VECTOR; ++e) {
        results[e] = (batch.x(b, e) - means[e]) * slopes[e] + offsets[e];
        if constexpr (BACKWARD) results[e] += batch.dy(b, e) * scales[e];
      }
      const i64 to = at + b * walk.gap;
      store_if(to < walk.end, advance<VECTOR * bytes_of(RESULT)>(t.result, to), narrow<RESULT>(results));
    }
  }
}
