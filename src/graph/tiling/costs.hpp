// Estimates of the time and the memory that each way to run a stretch of an outline takes.
#pragma once

#include <functional>

#include "graph/tiling/outline.hpp"
#include "graph/tiling/stages.hpp"
#include "graph/tiling/tile.hpp"

namespace tilefold::graph {

/// A device as the estimates see it.
struct Speeds {
  double flops_per_second;
  double bytes_per_second;
  double step_seconds;  ///< what a step takes however small it is
  int cores = 1;
  int64_t own_cache_bytes = 0;  ///< of a core. What stays there moves at no cost
};

/// For speed alone, far fewer ways are worth an estimate, and each core may have a tile of its own.
enum class Aim { memory, speed };

/// What a convolution needs beside its tensors.
struct Scratch {
  int64_t packed_bytes = 0, workspace_bytes = 0;
  bool frozen = false;  ///< whether the host keeps its packed weights where it runs whole
};
using ScratchOf = std::function<Scratch(const ConvStep& step)>;

class Costs {
 public:
  /// One way to reach a goal from a stop.
  struct Way {
    int grid;  ///< among the goal's
    Tiles how;
    int64_t bytes;  ///< beside the whole values
    double seconds;
    double work;  ///< the seconds of its arithmetic and its passes over memory alone
  };
  /// The values that outlive a stop, or a statistic.
  struct Goal {
    int end;  ///< the position before which it computes values
    std::vector<Grid> grids;
    std::vector<bool> splits_statistics;
    std::vector<std::vector<Way>> from;  ///< for each stop up to `end`

    [[nodiscard]] Tiling tiling(const Way& way) const { return {grids[way.grid], way.how}; }
  };

  /// `released` has for each input the bytes that come free after its last use, or is empty.
  Costs(const Outline& outline, const Speeds& speeds, const ScratchOf& scratch_of, Aim aim,
        std::span<const int64_t> released = {});

  /// A segment may do this many times the work of an untiled run.
  [[nodiscard]] double most_rework() const { return aim_ == Aim::memory ? 8 : 1.25; }

  /// The positions at which a segment may begin or end, from 0 to the outline's size.
  [[nodiscard]] const std::vector<int>& stops() const { return stops_; }
  [[nodiscard]] const Goal& goal_at(int stop) const { return goals_[stop]; }
  /// In the order of the outline.
  [[nodiscard]] const std::vector<Goal>& statistics() const { return statistics_; }

  /// The bytes of the values that are whole at a position, less those of the inputs that have come free.
  [[nodiscard]] int64_t held(int position) const { return held_[position]; }
  /// What a tiled segment adds to that with the values that outlive it.
  [[nodiscard]] int64_t written(int begin, int end) const;
  /// From one position to another, with no tiles. The bytes are the peak, with all that is held.
  [[nodiscard]] Way untiled(int begin, int end) const;
  [[nodiscard]] double untiled_work(int begin, int end) const { return work_before_[end] - work_before_[begin]; }

 private:
  struct Value {
    double work, moving;  // seconds for all of it, and the part of those that goes to memory
    Scratch scratch;
    double pack_seconds;
  };

  [[nodiscard]] Value estimate(int value, const ScratchOf& scratch_of) const;
  void choose_stops();
  [[nodiscard]] bool is_worth_a_walk(const Grid& grid, int64_t largest_bytes) const;
  Goal goal(int end, std::vector<Grid> grids, std::optional<Id> measured);
  void walk(Goal& goal, int grid, std::optional<Id> measured);

  const Outline& outline_;
  Speeds speeds_;
  Aim aim_;
  std::vector<Value> values_;
  std::vector<int64_t> held_;
  std::vector<double> work_before_;
  std::vector<int> stops_;
  std::vector<Goal> goals_, statistics_;
  Demand demand_;
};

}  // namespace tilefold::graph
