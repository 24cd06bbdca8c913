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

// The index-th of `count` samples. The outermost axis is cut into that many equal parts with a sample in each, so a
// short one is read whole. The other coordinates are drawn freely, which no pattern of pruning follows.
DEV const char* sample_address(const Sampled& tensor, u32 index, u32 count, u32 part) {
  const char* at = tensor.data;
  u32 random = index;
#pragma unroll 1
  for (int axis = 0; axis < tensor.axes; ++axis) {
    random = scramble(random + 0x9e3779b9);
    const u32 extent = tensor.extent[axis];
    const u32 place = axis + 1 < tensor.axes ? random : index * part + (extent > count ? __umulhi(random, part) : 0);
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
// The next kernel waits for all this, so its code is short: a thread takes two samples of one tensor. A warp serves
// each of the small tensors, and the rest the weights.
template <class Work>
DEV void unless_unchanged(const Gate& gate, Work work) {
  constexpr u32 WARPS = kGatedThreads / 32, SMALL = 2 * 32, LARGE = SMALL * (WARPS - 3);
  extern __shared__ u32 warp_hashes[];
  u32 fingerprint = 0;
  if (gate.seen == nullptr) {
    follow_previous_kernel();
  } else {
    let_next_kernel_start();
    const u32 warp = threadIdx.x / 32, lane = threadIdx.x % 32;
    const Sampled& tensor = gate.tensors[warp < 3 ? warp + 1 : 0];
    const char* at[2];
#pragma unroll
    for (int i = 0; i < 2; ++i) {
      at[i] = sample_address(tensor, 2 * (warp < 3 ? lane : threadIdx.x - 3 * 32) + i, warp < 3 ? SMALL : LARGE,
                             warp < 3 ? ~0u / SMALL + 1 : ~0u / LARGE + 1);
      if (tensor.data != nullptr) prefetch(at[i]);
    }
    prefetch(gate.seen);
    follow_previous_kernel();
    const u32 seen = __ldcg(gate.seen + blockIdx.x);
    const uint4 samples[2] = {load_sample(at[0], tensor.unit_bytes), load_sample(at[1], tensor.unit_bytes)};
    u32 hash = threadIdx.x * 0x9e3779b9;
#pragma unroll
    for (const uint4& s : samples) hash = scramble(scramble(scramble(scramble(hash ^ s.x) ^ s.y) ^ s.z) ^ s.w);
#pragma unroll
    for (int distance = 16; distance > 0; distance /= 2) hash += __shfl_xor_sync(~0u, hash, distance);
    if (lane == 0) warp_hashes[warp] = hash;
    __syncthreads();
#pragma unroll
    for (int i = 0; i < WARPS; ++i) fingerprint += warp_hashes[i];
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
