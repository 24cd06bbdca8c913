#include "cuda/conv/halo/windows.hpp"

#include <algorithm>

namespace tilefold::cuda {

std::optional<Windows> make_windows(const Folding& folding, int apart_axes) {
  const Lowering& lowering = *folding.lowering;
  if (apart_axes > 0 && lowering.offsets[apart_axes - 1].size() == 1) return std::nullopt;
  Windows windows;
  windows.apart_axes = apart_axes;
  size_t total = 0;
  for (const std::vector<Slot>& slots : folding.classes) {
    std::vector<Windows::One>& list = windows.of_class.emplace_back();
    for (int index = 0; index < std::ssize(slots); ++index) {
      const Index3 offset{slots[index].offset[0], slots[index].offset[1], slots[index].offset[2]};
      // A box holds every in_step-th pixel, so it serves the offsets of one remainder.
      auto window = std::find_if(list.begin(), list.end(), [&](const Windows::One& one) {
        for (int i = 0; i < kAxes; ++i) {
          const int64_t distance = offset[i] - one.origin[i];
          if (distance != 0 && (i < apart_axes || distance % lowering.in_step[i] != 0)) return false;
        }
        return true;
      });
      if (window == list.end()) {
        if (++total > kMaxWindows) return std::nullopt;
        window = list.insert(window, {offset, {}});
      }
      for (int i = 0; i < kAxes; ++i) window->origin[i] = std::min(window->origin[i], offset[i]);
      window->slots.push_back(index);
    }
    // A sum then takes its taps in one order, whichever other phases share its tile.
    std::ranges::sort(list, {}, [&](const Windows::One& one) {
      Index3 rank = one.origin;
      for (int i = apart_axes; i < kAxes; ++i) rank[i] = (rank[i] - lowering.offsets[i].front()) % lowering.in_step[i];
      return rank;
    });
    for (const Windows::One& one : list) {
      for (const int index : one.slots) {
        for (int i = 0; i < kAxes; ++i) {
          windows.halo[i] = std::max(windows.halo[i], (slots[index].offset[i] - one.origin[i]) / lowering.in_step[i]);
        }
      }
    }
  }
  for (const u8 index : folding.class_of_tile)
    windows.mean_count += static_cast<double>(windows.of_class[index].size());
  windows.mean_count = folding.class_of_tile.empty() ? static_cast<double>(total)
                                                     : windows.mean_count / static_cast<double>(folding.tiles);
  return windows;
}

}  // namespace tilefold::cuda
