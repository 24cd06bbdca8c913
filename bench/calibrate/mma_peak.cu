// The rate of mma.sync in fp16 with fp32 sums, on random operands in registers: the ceiling of halo:mma.
//   nvcc -arch=native bench/calibrate/mma_peak.cu -o mma_peak && ./mma_peak
#include <algorithm>
#include <cstdio>
#include <iterator>

constexpr int kSide = 4, kRounds = 4000, kThreads = 256;

// Two numbers of either sign from 0.5 to 1.
__device__ unsigned random_pair(unsigned seed) {
  seed = (seed ^ seed >> 15) * 0x2c1b3c6d;
  return ((seed ^ seed >> 12) * 0x297a2d39 & 0x83ff83ff) | 0x38003800;
}

// A warp multiplies 64 x 16 by 16 x 64 in each round.
__global__ void __launch_bounds__(kThreads) multiply(float* out) {
  unsigned a[kSide][4], b[2 * kSide][2];
  for (int i = 0; i < 4 * kSide; ++i)
    a[i / 4][i % 4] = random_pair(threadIdx.x * 64 + i), b[i / 2][i % 2] = random_pair(threadIdx.x * 64 + 32 + i);
  float sums[2 * kSide * kSide][4] = {};
  for (int round = 0; round < kRounds; ++round) {
#pragma unroll
    for (int i = 0; i < 2 * kSide * kSide; ++i) {
      const unsigned *rows = a[i % kSide], *columns = b[i / kSide];
      asm volatile(
          "mma.sync.aligned.m16n8k16.row.col.f32.f16.f16.f32 {%0,%1,%2,%3}, {%4,%5,%6,%7}, {%8,%9}, {%0,%1,%2,%3};"
          : "+f"(sums[i][0]), "+f"(sums[i][1]), "+f"(sums[i][2]), "+f"(sums[i][3])
          : "r"(rows[0]), "r"(rows[1]), "r"(rows[2]), "r"(rows[3]), "r"(columns[0]), "r"(columns[1]));
    }
  }
  float total = 0;
  for (const auto& four : sums) total += four[0] + four[1] + four[2] + four[3];
  out[threadIdx.x] = total;
}

int main() {
  cudaDeviceProp gpu{};
  cudaEvent_t start, end;
  float *out = nullptr, milliseconds[21];
  cudaGetDeviceProperties(&gpu, 0);
  cudaMalloc(&out, kThreads * sizeof(float));
  cudaEventCreate(&start), cudaEventCreate(&end);
  for (float& time : milliseconds) {
    cudaEventRecord(start);
    multiply<<<gpu.multiProcessorCount, kThreads>>>(out);
    cudaEventRecord(end), cudaEventSynchronize(end), cudaEventElapsedTime(&time, start, end);
  }
  if (const cudaError_t error = cudaGetLastError()) return std::puts(cudaGetErrorString(error)), 1;
  std::sort(std::begin(milliseconds), std::end(milliseconds));
  const double flops = 2.0 * 64 * 64 * 16 * kRounds * (kThreads / 32) * gpu.multiProcessorCount;
  std::printf("%s: %.0f TFLOP/s\n", gpu.name, flops / milliseconds[10] * 1e-9);
}
