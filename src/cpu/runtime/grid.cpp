#include "cpu/runtime/grid.hpp"

#include <cmath>

#include "core/integer.hpp"
#include "cpu/runtime/tasks.hpp"

namespace tilefold::cpu {
namespace {

// A worker that is held up delays the end by part of a task, so of two equal cuts the finer is better. Each
// other worker adds to the odds: of 16 virtual cores, the slowest often has half the speed of the rest.
constexpr double kStraggle = 0.03, kMostStraggle = 0.45;
// A worker without a task is not quite free: the estimates of the others are less sure than that it does nothing.
constexpr double kIdleness = 0.5;
constexpr int kRefinements = 4;
// With this many tasks each, it hardly matters that some workers have one fewer.
constexpr int64_t kAmpleTasks = 16;

// extent * part / parts, exactly. The product may pass 64 bits, but what a guess in double leaves of it does not.
int64_t share_of(int64_t extent, uint64_t part, int64_t parts) {
  const auto guess =
      static_cast<uint64_t>(static_cast<double>(extent) * static_cast<double>(part) / static_cast<double>(parts));
  return static_cast<int64_t>(guess) + floor_div(static_cast<int64_t>(extent * part - guess * parts), parts);
}

struct Rated {
  Grid grid;
  double work;  // cycles of all tasks together
};

Rated rate(Grid grid, int workers, const TaskCost& cost) {
  const Index5 size = grid.largest();
  double tasks = 1, mean_share = 1;
  for (int axis = 0; axis < kGridAxes; ++axis) {
    tasks *= real(grid.parts[axis]);
    mean_share *= real(grid.extent[axis]) / real(grid.parts[axis] * size[axis]);
  }
  const double longest = cost(size),
               straggle = std::min(kStraggle * (std::min<double>(workers, tasks) - 1), kMostStraggle);
  grid.cycles = longest * (1 + straggle + (std::ceil(tasks / workers) - 1) * mean_share);
  if (tasks > 1) grid.cycles *= 1 + kIdleness * (1 - tasks / (std::ceil(tasks / workers) * workers));
  return {grid, longest * mean_share * tasks};
}

}  // namespace

Index5 Grid::largest() const {
  Index5 size{};
  for (int axis = 0; axis < kGridAxes; ++axis) size[axis] = ceil_div(extent[axis], parts[axis]);
  return size;
}

Box Grid::box(int64_t task) const {
  Box box;
  for (int axis = kGridAxes - 1; axis >= 0; --axis) {
    const int64_t part = task % parts[axis];
    task /= parts[axis];
    // Larger and smaller parts alternate, so that every run of tasks has its share of both.
    const auto start = [&](int64_t i) { return share_of(extent[axis], i, parts[axis]); };
    box.first[axis] = start(part);
    box.size[axis] = start(part + 1) - box.first[axis];
  }
  return box;
}

Grid search_grid(const Index5& extent, int workers, const TaskCost& cost, const Index5& most_parts) {
  Rated grown = rate({extent, most_parts}, workers, cost);
  Grid best = grown.grid;
  const auto consider = [&](Grid grid, int axis, int64_t parts) {
    grid.parts[axis] = parts;
    const Rated rated = rate(grid, workers, cost);
    if (rated.grid.cycles < best.cycles) best = rated.grid;
    return rated;
  };
  while (grown.work < kDoesNotFit) {
    Rated next{{}, kDoesNotFit};
    double best_gain = -kDoesNotFit;
    for (int axis = kGridAxes - 1; axis >= 0; --axis) {
      const int64_t parts = grown.grid.parts[axis];
      if (parts == 1) continue;
      const Rated rated = consider(grown.grid, axis, ceil_div(parts, 2));
      if (const double gain = grown.work - rated.work; gain > best_gain) best_gain = gain, next = rated;
    }
    grown = next;
  }
  for (int round = 0; round < kRefinements && best.cycles < kDoesNotFit; ++round) {
    const Grid start = best;
    const auto attempt = [&](const Grid& grid, int axis, int64_t parts) {
      if (parts >= 1 && parts <= most_parts[axis] && parts != start.parts[axis]) consider(grid, axis, parts);
    };
    // The parts of one axis that give each worker `more` tasks than now, with none left waiting.
    const auto filling = [&](const Grid& grid, int axis, int64_t more) {
      return (ceil_div(start.tasks(), workers) + more) * workers / (grid.tasks() / grid.parts[axis]);
    };
    for (int axis = 0; axis < kGridAxes; ++axis) {
      const int64_t parts = start.parts[axis], size = ceil_div(extent[axis], parts);
      attempt(start, axis, std::min(ceil_div(extent[axis], size + 1), parts * 2 / 3));
      attempt(start, axis, std::max(ceil_div(extent[axis], std::max<int64_t>(size - 1, 1)), parts * 3 / 2));
      if (start.tasks() % workers == 0 || start.tasks() > kAmpleTasks * workers) continue;
      for (int64_t more = 0; more < 3; ++more) attempt(start, axis, filling(start, axis, more));
      for (int other = 0; other < kGridAxes; ++other) {
        for (const int64_t changed : {start.parts[other] - 1, start.parts[other] + 1, start.parts[other] * 2}) {
          if (other == axis || changed < 1 || changed > most_parts[other]) continue;
          Grid grid = start;
          grid.parts[other] = changed;
          attempt(grid, axis, filling(grid, axis, 0));
        }
      }
    }
    if (best.parts == start.parts) break;
  }
  return best;
}

}  // namespace tilefold::cpu
