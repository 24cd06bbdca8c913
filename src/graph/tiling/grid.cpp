#include "graph/tiling/grid.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/integer.hpp"

namespace tilefold::graph {
namespace {

// Each tile is traced when a schedule is made, which takes microseconds for each of its nodes.
constexpr int64_t kMostTiles = 1 << 16;
// Tiles are this much longer along the last axis. Whole rows are contiguous, and strips are of fewer kinds than
// squares.
constexpr double kStripAspect = 4;
// Kernels work in tiles of their own, whose sides mostly divide this.
constexpr int64_t kRoundExtent = 8;

// Tiles that begin at whole elements of every resolution are alike, and share a plan.
int64_t round_step(int64_t wanted, int64_t period) {
  while (period > wanted) period = period % 2 == 0 ? period / 2 : 1;
  return round_up(wanted, period);
}

}  // namespace

int64_t Grid::tiles() const {
  int64_t count = 1;
  for (const Cut& cut : cuts) count *= cut.count;
  return count;
}

Dims Grid::position(int64_t tile) const {
  Dims at;
  int64_t inner = tiles();
  for (const Cut& cut : cuts) at.push_back(tile / (inner /= cut.count) % cut.count);
  return at;
}

Directions::Directions(const Windows& windows) : graph_(windows.graph()), along_(slot(graph_.size(), 0)) {
  std::vector<std::vector<std::pair<size_t, double>>> neighbours(along_.size());
  for (Id id = 0; id < graph_.size(); ++id) {
    for (const Link& link : windows.links(id)) {
      neighbours[slot(link.arg, link.from)].emplace_back(slot(id, link.axis), link.pitch);
      neighbours[slot(id, link.axis)].emplace_back(slot(link.arg, link.from), 1 / link.pitch);
    }
  }
  std::vector<size_t> waiting;
  for (Id id = 0; id < graph_.size(); ++id) {
    for (int axis = 0; axis < graph_[id].shape.size(); ++axis) {
      if (along_[slot(id, axis)].direction < 0) {
        along_[slot(id, axis)].direction = static_cast<int>(directions_.size());
        directions_.emplace_back();
        waiting.push_back(slot(id, axis));
      }
      Direction& direction = directions_[along_[slot(id, axis)].direction];
      if (graph_[id].as<Convolution>())
        (axis == 0 ? direction.batch : axis == 1 ? direction.channels : direction.space) = true;
      while (!waiting.empty()) {
        const size_t at = waiting.back();
        waiting.pop_back();
        direction.coarsest = std::max(direction.coarsest, along_[at].pitch);
        for (const auto& [next, pitch] : neighbours[at]) {
          if (along_[next].direction >= 0) continue;
          along_[next] = {along_[at].direction, along_[at].pitch * pitch};
          waiting.push_back(next);
        }
      }
    }
  }
}

std::vector<Grid> Directions::grids(Id id, int lane, unsigned barred) const {
  const Dims& shape = graph_[id].shape;
  std::vector<int> axes;
  for (int axis = 0; axis < shape.size(); ++axis) {
    const int number = along_[slot(id, axis)].direction;
    const Direction& direction = directions_[number];
    const bool slides = direction.batch || direction.space;
    if (shape[axis] > 1 && (barred >> axis & 1U) == 0 && (slides || (axis != lane && !direction.channels)) &&
        axis_of(id, {number, 0, 0}) == axis)
      axes.push_back(axis);
  }
  Dims wanted = shape;
  // A batch comes first, since its tiles do not overlap.
  const auto urgency = [&](int axis) {
    const Direction& direction = directions_[along_[slot(id, axis)].direction];
    return std::tuple(wanted[axis] > 1, direction.batch && !direction.space,
                      static_cast<double>(wanted[axis]) * (axis == axes.back() ? 1 : kStripAspect));
  };
  std::vector<Grid> all(1);
  while (!axes.empty()) {
    int64_t& halved = wanted[std::ranges::max(axes, {}, urgency)];
    if (halved == 1) break;
    halved = ceil_div(halved, 2);
    Grid grid;
    for (const int axis : axes) {
      const auto [direction, pitch] = along_[slot(id, axis)];
      const double period = std::min(directions_[direction].coarsest / pitch, static_cast<double>(shape[axis]));
      const bool rounds = wanted[axis] >= 4 * kRoundExtent;
      const int64_t step = round_step(wanted[axis], std::max<int64_t>(std::llround(period), rounds ? kRoundExtent : 1));
      if (step < shape[axis])
        grid.cuts.push_back({direction, static_cast<double>(step) * pitch, ceil_div(shape[axis], step)});
    }
    if (grid.tiles() > kMostTiles) break;
    if (grid.tiles() > all.back().tiles()) all.push_back(std::move(grid));
  }
  return all;
}

std::optional<int> Directions::axis_of(Id id, const Grid::Cut& cut) const {
  for (int axis = 0; axis < graph_[id].shape.size(); ++axis) {
    if (along_[slot(id, axis)].direction == cut.direction) return axis;
  }
  return std::nullopt;
}

std::optional<Box> Directions::share(Id id, const Grid& grid, const Dims& position, bool typical) const {
  const Dims& shape = graph_[id].shape;
  Box box = Box::whole(shape);
  for (int i = 0; i < position.size(); ++i) {
    const Grid::Cut& cut = grid.cuts[i];
    const std::optional<int> axis = axis_of(id, cut);
    if (!axis && position[i] > 0 && !typical) return std::nullopt;
    if (!axis) continue;
    const auto border = [&](int64_t tile) {
      const double at = static_cast<double>(tile) * cut.length / along_[slot(id, *axis)].pitch;
      return tile == cut.count ? shape[*axis] : std::llround(std::min(at, static_cast<double>(shape[*axis])));
    };
    box.set(*axis, border(position[i]), border(position[i] + 1));
    if (box.extent[*axis] == 0) return std::nullopt;
  }
  return box;
}

}  // namespace tilefold::graph
