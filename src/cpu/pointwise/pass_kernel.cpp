// Cuts a pass into tasks, and adds up its moments. The cut does not depend on the threads, so neither does the result.
#include "cpu/pointwise/pass_kernel.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "cpu/pointwise/interpreter.hpp"
#include "cpu/runtime/tasks.hpp"

namespace tilefold::cpu {
namespace {

// Enough tiles to pay for what a task works out once. With moments they are the terms of a float32 sum, and each task
// ends by adding up a tile in double.
constexpr int64_t kTaskTiles = 32, kMomentTaskTiles = 96;

// The sums of the distances from `origin`, and of their squares.
struct Deviations {
  double origin = 0, count = 0, sum = 0, squares = 0;

  void add(const Deviations& other) {
    if (count == 0) origin = other.origin;
    const double step = other.origin - origin;
    count += other.count;
    sum += other.sum + other.count * step;
    squares += other.squares + step * (2 * other.sum + other.count * step);
  }
};

class InterpretedPass final : public graph::PassKernel {
 public:
  InterpretedPass(graph::Pass pass, const PointwiseKernels& kernels, int workers)
      : pass_(std::move(pass)),
        kernels_(kernels),
        tiles_(pass_),
        task_rows_(tiles_.rows * (pass_.moments ? kMomentTaskTiles : kTaskTiles)),
        splits_(ceil_div(pass_.rows(), task_rows_)),
        lane_blocks_(ceil_div(pass_.lanes(), tiles_.lanes)),
        positions_(pass_.rows() * tiles_.lanes < task_rows_ ? task_rows_ / pass_.rows() : 1) {
    ScratchLayout layout;
    interpreter_ = layout.add<char>(tiles_.scratch_bytes());
    deviations_ = layout.add<float>(pass_.moments ? 3 * tiles_.floats : 0);
    schedule_ = Schedule(ceil_div(pass_.outer(), positions_) * splits_ * lane_blocks_, workers, layout.bytes());
  }

  [[nodiscard]] size_t workspace_bytes() const override {
    const int64_t parts = pass_.moments ? pass_.outer() * splits_ * pass_.lanes() : 0;
    return schedule_.workspace_bytes() + parts * sizeof(Deviations);
  }

  void run(std::span<void* const> buffers, void* workspace, const Context& context) const override {
    auto* parts = reinterpret_cast<Deviations*>(static_cast<char*>(workspace) + schedule_.workspace_bytes());
    schedule_.run(RunArgs{nullptr, nullptr, nullptr, nullptr, workspace, context}, [&](int64_t task, char* scratch) {
      const int64_t first_lane = task % lane_blocks_ * tiles_.lanes, split = task / lane_blocks_ % splits_;
      const int64_t first = task / lane_blocks_ / splits_ * positions_;
      for (int64_t outer = first; outer < std::min(first + positions_, pass_.outer()); ++outer) {
        Interpreter interpreter(pass_, tiles_, kernels_, buffers, interpreter_.in(scratch), outer, first_lane);
        const int64_t begin = split * task_rows_, end = std::min(begin + task_rows_, pass_.rows());
        if (pass_.moments) {
          measure(interpreter, begin, end, deviations_.in(scratch),
                  parts + (outer * splits_ + split) * pass_.lanes() + first_lane);
        } else {
          for (int64_t row = begin; row < end; row += tiles_.rows)
            interpreter.run(row, std::min(tiles_.rows, end - row));
        }
      }
    });
    if (pass_.moments) finish(*pass_.moments, parts, buffers, *context.executor);
  }

 private:
  // Each element of the first tile is the origin for those in its place, which keeps the variance at a large mean.
  void measure(Interpreter& interpreter, int64_t begin, int64_t end, float* origins, Deviations* parts) const {
    float *sums = origins + tiles_.floats, *squares = sums + tiles_.floats;
    const int64_t lanes = interpreter.lanes();
    std::fill_n(sums, 2 * tiles_.floats, 0.F);
    for (int64_t row = begin; row < end; row += tiles_.rows) {
      const int64_t rows = std::min(tiles_.rows, end - row);
      interpreter.run(row, rows);
      const float* tile = interpreter.whole(pass_.moments->value);
      if (row == begin)
        std::transform(tile, tile + rows * lanes, origins, [](float x) { return std::isfinite(x) ? x : 0; });
      kernels_.add_deviations(tile, origins, sums, squares, rows * lanes);
    }
    std::fill_n(parts, lanes, Deviations{});
    if (std::count(squares, squares + tiles_.floats, std::numeric_limits<float>::infinity()) > 0)
      return measure_in_double(interpreter, begin, end, parts);
    for (int64_t row = 0; row < std::min(tiles_.rows, end - begin); ++row) {
      const auto count = static_cast<double>(ceil_div(end - begin - row, tiles_.rows));
      for (int64_t lane = 0, at = row * lanes; lane < lanes; ++lane, ++at)
        parts[lane].add({origins[at], count, sums[at], squares[at]});
    }
  }

  // A sum of squares may overflow float32 where the variance does not.
  void measure_in_double(Interpreter& interpreter, int64_t begin, int64_t end, Deviations* parts) const {
    const int64_t lanes = interpreter.lanes();
    for (int64_t row = begin; row < end; row += tiles_.rows) {
      const int64_t rows = std::min(tiles_.rows, end - row);
      interpreter.run(row, rows);
      const float* tile = interpreter.whole(pass_.moments->value);
      for (int64_t at = 0; at < rows * lanes; ++at) {
        const double origin = std::isfinite(tile[at]) ? tile[at] : 0, distance = tile[at] - origin;
        parts[at % lanes].add({origin, 1, distance, distance * distance});
      }
    }
  }

  void finish(const graph::Moments& moments, const Deviations* parts, std::span<void* const> buffers,
              Executor& executor) const {
    const int64_t lanes = pass_.lanes(), groups = lanes / moments.group, copies = moments.pooled ? 1 : moments.group;
    const double cycles = 8.0 * static_cast<double>(pass_.outer() * splits_ * lanes);
    run_evenly(executor, pass_.outer() * groups, cycles, [&](int64_t task) {
      Deviations all;
      const Deviations* first = parts + task / groups * splits_ * lanes + task % groups * moments.group;
      for (int64_t split = 0; split < splits_; ++split) {
        for (int64_t lane = 0; lane < moments.group; ++lane) all.add(first[split * lanes + lane]);
      }
      const double mean = all.sum / all.count, variance = all.squares / all.count - mean * mean;
      std::fill_n(static_cast<float*>(buffers[moments.mean_buffer]) + task * copies, copies,
                  static_cast<float>(all.origin + mean));
      std::fill_n(static_cast<float*>(buffers[moments.variance_buffer]) + task * copies, copies,
                  static_cast<float>(variance < 0 ? 0 : variance));
    });
  }

  graph::Pass pass_;
  const PointwiseKernels& kernels_;
  TilePlan tiles_;
  int64_t task_rows_, splits_, lane_blocks_;
  int64_t positions_;  // outer ones in a task, where each has little to do
  ScratchLayout::Part<char> interpreter_;
  ScratchLayout::Part<float> deviations_;
  Schedule schedule_;
};

}  // namespace

std::unique_ptr<const graph::PassKernel> make_pass_kernel(graph::Pass pass, const PointwiseKernels& kernels,
                                                          int workers) {
  return std::make_unique<const InterpretedPass>(std::move(pass), kernels, workers);
}

}  // namespace tilefold::cpu
