// Lets a kernel that prepares weights skip its work while they stay the same, with no word to the host.
//
// Every block hashes the same samples, and keeps its own record of the hash for which it last did its share. So no
// block waits for another, a record that matches vouches for that share on any stream, and while nothing changes
// nothing is written. The work must give the same bytes when it is done twice at once.
#pragma once

#include "cuda/device/common.cuh"

// A bijection in which every bit of the input sways every bit of the output.
DEV u32 scramble(u32 bits) {
  bits = (bits ^ bits >> 16) * 0x85ebca6b;
  bits = (bits ^ bits >> 13) * 0xc2b2ae35;
  return bits ^ bits >> 16;
}

// The index-th of COUNT samples. The outermost axis is cut into COUNT equal parts with a sample in each, so a short one
// is read whole. The other coordinates are drawn freely, which no pattern of pruning follows.
template <u32 COUNT>
DEV const char* sample_address(const Sampled& tensor, u32 index) {
  const char* at = tensor.data;
  u32 random = index;
#pragma unroll 1
  for (int axis = 0; axis < tensor.axes; ++axis) {
    random = scramble(random + 0x9e3779b9);
    const u32 extent = tensor.extent[axis];
    const u32 place =
        axis + 1 < tensor.axes ? random : index * (~0u / COUNT + 1) + (extent > COUNT ? random / COUNT : 0);
    at += __umulhi(place, extent) * tensor.stride_bytes[axis];
  }
  return at;
}

DEV uint4 load_sample(const char* at, int bytes) {
  uint4 bits = {};
  if (bytes == 16) bits = __ldcg(reinterpret_cast<const uint4*>(at));
  if (bytes == 8) bits.y = __ldcg(reinterpret_cast<const u32*>(at) + 1);
  if (bytes == 8 || bytes == 4) bits.x = __ldcg(reinterpret_cast<const u32*>(at));
  if (bytes == 2) bits.x = __ldcg(reinterpret_cast<const u16*>(at));
  if (bytes == 1) bits.x = __ldcg(reinterpret_cast<const u8*>(at));
  return bits;
}

// Follows the previous kernel, and calls work() unless the gate's tensors look as they did when this block last did.
template <class Work>
DEV void unless_unchanged(const Gate& gate, Work work) {
  constexpr int OF_WEIGHTS = 4, SAMPLES = OF_WEIGHTS + 3;  // for each thread
  const auto tensor = [&](int i) -> const Sampled& {
    return i < OF_WEIGHTS ? gate.weights : gate.others[i - OF_WEIGHTS];
  };
  extern __shared__ u32 warp_hashes[];
  u32 fingerprint = 0;
  if (gate.seen == nullptr) {
    follow_previous_kernel();
  } else {
    const char* at[SAMPLES];
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      at[i] = i < OF_WEIGHTS ? sample_address<OF_WEIGHTS * kGatedThreads>(tensor(i), i * kGatedThreads + threadIdx.x)
                             : sample_address<kGatedThreads>(tensor(i), threadIdx.x);
      // The L2 is coherent, so this may run while the previous kernel still writes.
      if (at[i] != nullptr) asm volatile("prefetch.global.L2 [%0];" ::"l"(at[i]));
    }
    asm volatile("prefetch.global.L2 [%0];" ::"l"(gate.seen + blockIdx.x));
    follow_previous_kernel();
    const u32 seen = __ldcg(gate.seen + blockIdx.x);
    uint4 samples[SAMPLES];
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) samples[i] = load_sample(at[i], tensor(i).unit_bytes);
    u32 hash = 0;
#pragma unroll
    for (int i = 0; i < SAMPLES; ++i) {
      const uint4& s = samples[i];
      hash += scramble(scramble(scramble(scramble(s.x ^ (i * kGatedThreads + threadIdx.x) * 0x9e3779b9) ^ s.y) ^ s.z) ^
                       s.w);
    }
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) hash += __shfl_xor_sync(~0u, hash, distance);
    if (threadIdx.x % 32 == 0) warp_hashes[threadIdx.x / 32] = hash;
    __syncthreads();
#pragma unroll
    for (int warp = 0; warp < kGatedThreads / 32; ++warp) fingerprint += warp_hashes[warp];
    fingerprint += fingerprint == 0;  // which stands for no record
    // Another stream may write the record between two threads' reads of it.
    if (__syncthreads_and(fingerprint == seen)) return;
  }
  work();
  if (gate.seen == nullptr) return;
  __threadfence();
  __syncthreads();
  if (threadIdx.x == 0) gate.seen[blockIdx.x] = fingerprint;
}
