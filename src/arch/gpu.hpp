// NVIDIA's architectures as data: what each has, and how fast it is. Planners ask here, and never compare a compute
// capability themselves, so a new chip is one more entry.
//
// Limits are those of CUDA's table of compute capabilities. The H100's rates are measured. The others' are scaled from
// the data sheet of the first card named, and no such card has run: they serve only to rank kernels.
#pragma once

#include <algorithm>
#include <array>
#include <cstdint>

#include "arch/gpu_rates.hpp"

namespace tilefold::cuda {

/// Bits of `GpuArch::features`.
enum GpuFeature : uint32_t {
  kEveryChip = 0,
  kAsyncCopy = 1,          ///< cp.async
  kWideRangeProducts = 2,  ///< bf16 and tf32 on tensor cores
  kOverlappedLaunch = 4,   ///< a kernel can start while the one before it ends
  kWgmma = 8,              ///< with TMA and setmaxnreg, in code for this very architecture
  kTensorMemory = 16,      ///< tcgen05, whose products are far faster than mma.sync's. No kernel here uses it.
  kFp8Products = 32,
  kNoChip = 64,
};

struct GpuArch {
  int capability;  ///< 10 * major + minor
  uint32_t features;
  int shared_kib;  ///< the most that a block can have
  int l1_kib;      ///< of a multiprocessor, shared memory included
  int registers;   ///< of a multiprocessor
  double l2_bytes;
  double cycles_per_second;                  ///< under load
  double memory_bytes_per_cycle;             ///< of the whole chip
  double fma_products, mma_products;         ///< in a cycle of a multiprocessor: in fp32, and by mma.sync in fp16
  std::array<int, 3> usual_multiprocessors;  ///< of its common cards, then zeros
  Rates halo = (features & kWgmma) != 0 ? Rates{} : kMmaRates;
  GradientRates gradient = (features & kWgmma) != 0 ? GradientRates{} : kMmaGradientRates;

  [[nodiscard]] constexpr bool has(uint32_t wanted) const { return (features & wanted) == wanted; }
};

constexpr uint32_t kFromAmpere = kAsyncCopy | kWideRangeProducts, kFromAda = kFromAmpere | kFp8Products,
                   kFromHopper = kFromAda | kOverlappedLaunch;

// clang-format off
inline constexpr std::array<GpuArch, 11> kGpuArchs{{
    // sm  features                    shared  L1   registers  L2  clock   memory fma  mma   multiprocessors
    {75,  kEveryChip,                  64,  96,  65536, 4e6,   1.2e9, 230,  64,  480,  {40}},            // T4
    {80,  kFromAmpere,                 163, 192, 65536, 40e6,  1.4e9, 960,  64,  960,  {108}},           // A100
    {86,  kFromAmpere,                 99,  128, 65536, 6e6,   1.7e9, 300,  128, 480,  {72, 82, 84}},    // A10, RTX 3090, A40
    {87,  kFromAmpere,                 163, 192, 65536, 4e6,   1.3e9, 135,  128, 960,  {16}},            // Jetson AGX Orin
    {89,  kFromAda,                    99,  128, 65536, 72e6,  2.5e9, 350,  128, 480,  {128, 58, 142}},  // RTX 4090, L4, L40
    {90,  kFromHopper | kWgmma,        227, 256, 65536, 50e6,  1.7e9, 1700, 128, 1280, {132, 114}},      // H100 SXM, H100 PCIe
    {100, kFromHopper | kTensorMemory, 227, 256, 65536, 126e6, 1.9e9, 3500, 128, 1280, {148}},           // B200
    {103, kFromHopper | kTensorMemory, 227, 256, 65536, 126e6, 1.9e9, 3500, 128, 1280, {148}},           // B300
    {110, kFromHopper | kTensorMemory, 227, 256, 65536, 32e6,  1.5e9, 155,  128, 1280, {20}},            // Jetson Thor
    {120, kFromHopper,                 99,  128, 65536, 96e6,  2.4e9, 640,  128, 480,  {170, 188}},      // RTX 5090, RTX PRO 6000
    {121, kFromHopper,                 99,  128, 65536, 24e6,  2.4e9, 100,  128, 480,  {48}},            // DGX Spark
}};
// clang-format on

/// A chip with no entry of its own stands as the one before it.
constexpr const GpuArch& gpu_arch(int capability) {
  const GpuArch* found = kGpuArchs.data();
  for (const GpuArch& arch : kGpuArchs) found = arch.capability <= capability ? &arch : found;
  return *found;
}

/// A card that keeps to another architecture's instructions and limits, at its own speed.
constexpr GpuArch capped(GpuArch card, const GpuArch& cap) {
  card.capability = cap.capability;
  card.features = cap.features;
  card.shared_kib = std::min(card.shared_kib, cap.shared_kib);
  card.halo = cap.halo;
  card.gradient = cap.gradient;
  return card;
}

}  // namespace tilefold::cuda
