// Runs a pass a tile at a time: each index for all of the tile's rows, then each value for all of its elements.
//
// A tile is small enough that the values in use stay in the first-level cache, and large enough that choosing the next
// primitive costs little beside running it. What does not vary with the row is worked out for a task's first tile only.
#pragma once

#include "cpu/microkernels/pointwise_contract.hpp"
#include "graph/pass.hpp"

namespace tilefold::cpu {

/// How a pass is cut into tiles, and where each of its quantities lies in a thread's scratch memory.
struct TilePlan {
  explicit TilePlan(const graph::Pass& pass);

  int64_t lanes, rows;                  ///< of a whole tile
  int64_t floats;                       ///< from one register to the next
  int64_t turns;                        ///< the values that each tile computes
  std::vector<int> register_of_value;   ///< a register serves again once its value has been read for the last time
  int spare_registers;                  ///< the first of three, for arguments that must be spread over a tile
  std::vector<int64_t> place_of_index;  ///< in integers
  int64_t spare_integers;               ///< where those of one more tile begin

  [[nodiscard]] int64_t scratch_bytes() const;
};

class Interpreter {
 public:
  /// For the tiles of one outer position and one block of lanes.
  Interpreter(const graph::Pass& pass, const TilePlan& plan, const PointwiseKernels& kernels,
              std::span<void* const> buffers, char* scratch, int64_t outer, int64_t first_lane);

  /// Computes and stores a tile. No later one may have more rows than the first.
  void run(int64_t first_row, int64_t rows);
  /// A value of the last tile, for each of its elements.
  const float* whole(int value, int spare = 0);
  [[nodiscard]] int64_t lanes() const { return lanes_; }

 private:
  // An index's value for element (row, lane) is at row * row_step + lane * lane_step.
  struct Integers {
    int64_t* data;
    int64_t row_step, lane_step;
    int64_t operator()(int64_t row, int64_t lane) const { return data[row * row_step + lane * lane_step]; }
  };

  [[nodiscard]] Integers integers(int index) const;
  [[nodiscard]] float* floats(int value) const { return registers_ + plan_.register_of_value[value] * plan_.floats; }
  const int64_t* for_each_row(int index, int spare) const;
  void coordinate(int axis, int64_t* to) const;
  void compute_index(int id);
  void compute_value(int id);
  void load(const graph::Access& access, unsigned varies, float* to) const;
  void store(const graph::Store& store);
  void look_ahead(const graph::Access& access);
  void select(const graph::Value& value, float* to);
  void row_means(const graph::Value& value, int64_t rows, float* means);
  TileOperand operand(int value, unsigned varies, int spare);

  const graph::Pass& pass_;
  const TilePlan& plan_;
  const PointwiseKernels& kernels_;
  std::span<void* const> buffers_;
  int64_t* integers_;
  float* registers_;
  int64_t outer_, first_lane_, lanes_, first_row_ = 0, rows_ = 0;
  // Where the next tile's memory probably lies. It is fetched a little with each value, while this one is computed.
  static constexpr int kMostStreams = 6;
  std::array<std::pair<const char*, int64_t>, kMostStreams> streams_{};
  int stream_count_ = 0;
};

}  // namespace tilefold::cpu
