#include "cpu/staged/staged_tiling.hpp"

#include <iomanip>
#include <optional>

#include "cpu/runtime/grid.hpp"
#include "tilefold/tile.hpp"

namespace tilefold::cpu {
namespace {

constexpr int64_t kLanes = tile::kAccumulatorLanes, kFloat = sizeof(float);
// No more of a buffer is used, which keeps every product of extents within 64 bits.
constexpr int64_t kMostBufferBytes = 1 << 30;
// A byte of partial sums stays on the core, so it counts for less than a byte of memory.
constexpr double kSumWeight = 0.125;

// The sum of clamp(first + i * step, 0, most) over i below `count`.
double clamped_sum(int64_t first, int64_t step, int64_t count, int64_t most) {
  const int64_t low = std::clamp<int64_t>(ceil_div(-first, step), 0, count);
  const int64_t high = std::clamp(ceil_div(most - first, step), low, count);
  return real(high - low) * real(2 * first + (low + high - 1) * step) / 2 + real(count - high) * real(most);
}

// The pixels within x of all windows along one axis.
double loaded_extent(const Axis& axis, const LoweredAxis& lowered, Pieces tiles) {
  const int64_t step = tiles.size * lowered.in_step, first = lowered.min_offset;
  return clamped_sum(first + window_extent(lowered, tiles.size), step, tiles.count() - 1, axis.in) +
         real(std::clamp<int64_t>(first + window_extent(lowered, tiles.total), 0, axis.in)) -
         clamped_sum(first, step, tiles.count(), axis.in);
}

class Planner {
 public:
  Planner(const Problem& problem, const Lowering& lowering) : problem_(problem), lowering_(lowering) {}

  [[nodiscard]] double window_floats(int64_t rows, int64_t columns, int64_t ins) const {
    const auto& axes = lowering_.axes;
    return real(window_extent(axes[0], 1)) * real(window_extent(axes[1], rows)) *
           real(window_extent(axes[2], columns)) * real(round_up(ins, std::min(ins, kLanes)));
  }
  [[nodiscard]] double weight_floats(int64_t outs, int64_t ins) const {
    return real(lowering_.most_taps * ins) * real(round_up(outs, kLanes));
  }

  [[nodiscard]] StagedTiling tiling(int64_t rows, int64_t columns, int64_t outs, int64_t ins) const {
    StagedTiling t{{lowering_.axes[1].positions, rows},
                   {lowering_.axes[2].positions, columns},
                   {problem_.out_channels, outs},
                   {problem_.in_channels, ins},
                   static_cast<int64_t>(window_floats(rows, columns, ins)),
                   static_cast<int64_t>(weight_floats(outs, ins)),
                   rows * columns * round_up(outs, kLanes),
                   {}};
    t.traffic = traffic(t);
    return t;
  }

 private:
  [[nodiscard]] StagedTraffic traffic(const StagedTiling& t) const {
    const Problem& p = problem_;
    const std::array<Pieces, kAxes> tiles{Pieces{lowering_.axes[0].positions, 1}, t.rows, t.columns};
    const double size = real(static_cast<int64_t>(element_bytes(p.x.dtype))), outs = real(p.out_channels);
    // Each axis's phases, summed: the tiles that they have, those times their taps, and the windows that they load.
    double boxes = 1, taps = 1, windows = 1, positions_with_taps = 1;
    for (int i = 0; i < kAxes; ++i) {
      const LoweredAxis& axis = lowering_.axes[i];
      const double all = loaded_extent(p.axes[i], axis, tiles[i]);
      const Pieces but_last{(tiles[i].count() - 1) * tiles[i].size, tiles[i].size};
      const double most = but_last.total > 0 ? loaded_extent(p.axes[i], axis, but_last) : 0;
      double own_boxes = 0, own_taps = 0, own_windows = 0, own_positions = 0;
      for (int64_t phase = 0; phase < axis.out_step; ++phase) {
        const int64_t positions = phase_positions(p.axes[i], axis, phase), count = ceil_div(positions, tiles[i].size);
        const int64_t phase_taps = std::ssize(axis.phases[phase].taps);
        own_boxes += real(count);
        own_taps += real(count) * real(phase_taps);
        if (phase_taps > 0) own_windows += count == tiles[i].count() ? all : most, own_positions += real(positions);
      }
      boxes *= own_boxes;
      taps *= own_taps;
      windows *= t.ins.count() == 1 ? all : own_windows;
      positions_with_taps *= own_positions;
    }
    const double layers = real(p.batch) * real(p.groups), outputs = layers * real(p.out_pixels()) * outs;
    return {.x = layers * windows * real(p.in_channels) * size * (t.ins.count() == 1 ? 1 : real(t.outs.count())),
            .weights = layers * taps * real(p.in_channels) * outs * kFloat,
            .bias = layers * boxes * outs * kFloat,
            .sums = layers * positions_with_taps * outs * real(t.ins.count()) * kFloat,
            .residual = p.epilogue.has_residual ? outputs * size : 0,
            .y = outputs * size};
  }

  const Problem& problem_;
  const Lowering& lowering_;
};

// From `total` down to 1 or to `least`, in steps of about 1.5, in sizes that cut it evenly. Those above 16 are whole
// blocks if `in_blocks`.
std::vector<int64_t> candidates(int64_t total, int64_t least, bool in_blocks) {
  std::vector<int64_t> sizes{total};
  for (int64_t parts = 2; sizes.back() > least; parts += (parts + 1) / 2) {
    int64_t size = std::max(ceil_div(total, parts), least);
    if (in_blocks && size > kLanes) size = round_up(size, kLanes);
    if (size < sizes.back()) sizes.push_back(size);
  }
  return sizes;
}

}  // namespace

std::variant<StagedTiling, std::string> fit_tiles(const Problem& problem, const Lowering& lowering,
                                                  const StagedBuffers& buffers) {
  const Planner planner(problem, lowering);
  const double input_floats = real(std::min(buffers.input_bytes, kMostBufferBytes) / kFloat);
  const int64_t sum_floats = std::min(buffers.accumulator_bytes, kMostBufferBytes) / kFloat;
  const LoweredAxis& y = lowering.axes[1];
  const std::vector<int64_t> all_outs = candidates(problem.out_channels, kLanes, true);
  const std::vector<int64_t> all_ins = candidates(problem.in_channels, 1, true);
  const auto cost = [](const StagedTiling& t) { return t.traffic.through_memory() + kSumWeight * t.traffic.sums; };
  std::optional<StagedTiling> best;
  for (const int64_t columns : candidates(lowering.axes[2].positions, 1, false)) {
    for (const int64_t outs : all_outs) {
      for (const int64_t ins : all_ins) {
        const double one_row = planner.window_floats(1, columns, ins);
        const double room = input_floats - planner.weight_floats(outs, ins) - one_row;
        const int64_t held_rows = std::min(sum_floats / round_up(outs, kLanes) / columns, y.positions);
        if (room < 0 || held_rows == 0 || (ins > 1 && ins * lowering.most_taps > kLongestSum)) continue;
        const auto more_rows = static_cast<int64_t>(room / (planner.window_floats(2, columns, ins) - one_row));
        const int64_t rows = Pieces::even(y.positions, std::min(held_rows, 1 + more_rows), 1).size;
        const StagedTiling tiling = planner.tiling(rows, columns, outs, ins);
        if (!best || cost(tiling) < cost(*best)) best = tiling;
      }
    }
  }
  if (best) return *best;
  return cat("needs buffers of at least (", std::fixed, std::setprecision(0),
             (planner.window_floats(1, 1, 1) + planner.weight_floats(1, 1)) * kFloat, ", ", kLanes * kFloat,
             ") bytes, but they are (", buffers.input_bytes, ", ", buffers.accumulator_bytes, ")");
}

std::string StagedTiling::describe(const Problem& problem) const {
  return cat("tiles of ", rows.size, 'x', columns.size, " positions by ", outs.size, " output by ", ins.size,
             " input channels, in ", input_bytes(), " bytes of input buffer and ", accumulator_bytes(),
             " of accumulator; bytes into the input buffer: ", std::fixed, std::setprecision(0), traffic.x, " x, ",
             traffic.weights, " weights; into the accumulator: ", traffic.bias, " bias, ", traffic.sums,
             " sums; in the store: ", traffic.residual, " residual, ", traffic.y,
             " y; through memory: ", traffic.through_memory(), ", ", std::setprecision(2),
             traffic.through_memory() / problem.least_bytes(), " times the least possible");
}

}  // namespace tilefold::cpu
