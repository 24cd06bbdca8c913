// How a layer is cut into tasks, and the search for the best cut.
#pragma once

#include <array>
#include <cstdint>
#include <functional>
#include <limits>

namespace tilefold::cpu {

/// The axes of the work, slowest first. Columns are blocks of output channels and phases: whatever has its own weights.
enum GridAxis { kColumns, kImages, kZ, kY, kX };
constexpr int kGridAxes = 5;
using Index5 = std::array<int64_t, kGridAxes>;

struct Box {
  Index5 first{};
  Index5 size{};
};

constexpr double real(int64_t value) { return static_cast<double>(value); }
constexpr int64_t positions_in(const Index5& size) { return size[kImages] * size[kZ] * size[kY] * size[kX]; }
/// Of the line of positions at this image, z and y.
constexpr int64_t line_offset(const std::array<int64_t, 3>& at, const Index5& step) {
  return at[0] * step[kImages] + at[1] * step[kZ] + at[2] * step[kY];
}

/// Each axis is cut into parts whose sizes differ by at most 1. A task is one part of every axis.
struct Grid {
  Index5 extent{};
  Index5 parts{};
  double cycles = 0;  ///< estimated, until the last worker has finished

  [[nodiscard]] int64_t tasks() const { return parts[kColumns] * positions_in(parts); }
  [[nodiscard]] Index5 largest() const;
  [[nodiscard]] Box box(int64_t task) const;
};

constexpr double kDoesNotFit = std::numeric_limits<double>::infinity();

/// The cycles that one task of this size takes, or kDoesNotFit.
using TaskCost = std::function<double(const Index5& size)>;

/// Grows the task from a single position, always along the axis that pays most, then tries the neighbours of the best
/// size met. That takes a few hundred estimates at most. `cycles` is kDoesNotFit if no task fits.
Grid search_grid(const Index5& extent, int workers, const TaskCost& cost, const Index5& most_parts);
inline Grid search_grid(const Index5& extent, int workers, const TaskCost& cost) {
  return search_grid(extent, workers, cost, extent);
}

}  // namespace tilefold::cpu
