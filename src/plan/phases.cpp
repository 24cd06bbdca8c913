#include "plan/phases.hpp"

#include <algorithm>

#include "core/integer.hpp"
#include "core/process.hpp"

namespace tilefold {
namespace {

struct Geometry {
  bool transposed;
  int64_t kernel, stride, dilation, pad, shift;
  bool operator==(const Geometry&) const = default;
};

Phases list_phases(const Geometry& g) {
  std::vector<std::vector<Tap>> taps(g.transposed ? g.stride : 1);
  for (int64_t j = 0; j < g.kernel && !g.transposed; ++j) taps[0].push_back({j, j * g.dilation - g.pad});
  // Tap j takes input i to output i * stride + landing - shift.
  for (int64_t j = g.kernel - 1; j >= 0 && g.transposed; --j) {
    const int64_t landing = j * g.dilation - g.pad + g.shift;
    taps[floor_mod(landing, g.stride)].push_back({j, -floor_div(landing, g.stride)});
  }
  Phases phases;
  for (int64_t r = 0; r < std::ssize(taps); ++r) phases.push_back({r - g.shift, std::move(taps[r])});
  return phases;
}

Phases shared_phases(const Geometry& geometry) {
  // About as many as a model has. Guarded by brief_lock(), and never destroyed: other threads may still run at exit.
  using Entry = std::pair<Geometry, Phases>;
  static auto& recent = *new std::array<Entry, 32>{};
  {
    const std::lock_guard lock(brief_lock());
    if (auto* found = std::ranges::find(recent, geometry, &Entry::first); found != recent.end()) {
      std::rotate(recent.begin(), found, found + 1);
      return recent[0].second;
    }
  }
  Entry entry{geometry, list_phases(geometry)};
  const std::lock_guard lock(brief_lock());
  std::rotate(recent.begin(), recent.end() - 1, recent.end());
  recent[0].swap(entry);
  return recent[0].second;
}

}  // namespace

bool can_lower(const Problem& problem) {
  constexpr int64_t kMost = 65536;
  double phases = 1;
  for (const Axis& axis : problem.axes) phases *= static_cast<double>(problem.transposed ? axis.stride : 1);
  return phases <= kMost && problem.taps() <= kMost;
}

LoweredAxis lower_axis(const Axis& axis, bool transposed, PhaseForm form) {
  const int64_t reach = (axis.kernel - 1) * axis.dilation;
  const int64_t shift = transposed && form == PhaseForm::shifted ? axis.pad % axis.stride : 0;
  Phases phases = shared_phases({transposed, axis.kernel, axis.stride, axis.dilation, axis.pad, shift});
  if (!transposed) return {axis.stride, 1, axis.out, std::move(phases), -axis.pad, reach - axis.pad};
  return {1,
          axis.stride,
          ceil_div(axis.out + shift, axis.stride),
          std::move(phases),
          -floor_div(reach - axis.pad + shift, axis.stride),
          -floor_div(shift - axis.pad, axis.stride)};
}

}  // namespace tilefold
