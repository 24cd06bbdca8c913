#include "cuda/runtime/chip.hpp"

namespace tilefold::cuda {
namespace {

size_t row_of(int capability) { return static_cast<size_t>(&gpu_arch(capability) - kGpuArchs.data()); }

}  // namespace

const GpuArch& chip_of(const Target& target) {
  if (target.card_capability == 0) return gpu_arch(target.compute_capability);
  static const auto pairs = [] {
    std::array<std::array<GpuArch, kGpuArchs.size()>, kGpuArchs.size()> all{};
    for (size_t card = 0; card < all.size(); ++card) {
      for (size_t cap = 0; cap < all.size(); ++cap) all[card][cap] = capped(kGpuArchs[card], kGpuArchs[cap]);
    }
    return all;
  }();
  return pairs[row_of(target.card_capability)][row_of(target.compute_capability)];
}

double outrun_intensity(const Target& target) {
  // The share of mma.sync's peak that halo:mma reaches, and how far from the memory's floor such a library stays.
  constexpr double kOfPeak = 0.7, kOverFloor = 1.5;
  const GpuArch& chip = chip_of(target);
  if (!chip.has(kTensorMemory)) return std::numeric_limits<double>::infinity();
  return kOverFloor * kOfPeak * 2 * chip.mma_products * target.workers / chip.memory_bytes_per_cycle;
}

const GpuArch* arch_named(std::string_view name) {
  const std::string text = lower_case(name);
  for (const GpuArch& arch : kGpuArchs) {
    const std::string own = cat("sm_", arch.capability);
    if (text == own || text == own + "a" || text == own.substr(3)) return &arch;
  }
  return nullptr;
}

std::string arch_names() {
  std::string names;
  for (const GpuArch& arch : kGpuArchs) names.append(cat(names.empty() ? "sm_" : ", sm_", arch.capability));
  return names;
}

Target capped_target(Target card, std::string_view cap) {
  if (cap.empty()) return card;
  const GpuArch* arch = arch_named(cap);
  require(arch != nullptr, "TILEFOLD_ARCH is \"", cap, "\", but must be one of ", arch_names());
  const GpuArch& own = chip_of(card);
  if (arch == &own || (arch > &own && !own.has(arch->features & ~kTensorMemory))) return card;
  require(!arch->has(kWgmma), "TILEFOLD_ARCH is \"", cap, "\", but this GPU is sm_", card.compute_capability,
          ", which lacks that architecture's wgmma; sm_89 would serve");
  card.card_capability = card.compute_capability;
  card.compute_capability = arch->capability;
  card.shared_bytes = std::min(card.shared_bytes, arch->shared_kib << 10);
  return card;
}

}  // namespace tilefold::cuda
