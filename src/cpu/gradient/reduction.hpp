// What all weight-gradient kernels share: a long sum over pixels, cut up so that its order is fixed.
//
// The weights are cut into blocks whose sums stay in the cache, and the pixels into tiles. A task adds up one block
// over one split, which is a range of tiles. Splits are then added in order. Blocks, tiles and splits follow from the
// problem and the workspace limit alone, so the result is the same on any number of threads.
//
// No chain of additions is long: a tile is summed in registers, a run of tiles in the block's sums, and the runs in
// the task's total.
#pragma once

#include "cpu/gradient/algorithms.hpp"
#include "cpu/runtime/cost.hpp"
#include "cpu/tile/tensor_io.hpp"

namespace tilefold::cpu::gradient {

constexpr int64_t kTilesInRun = 32;

/// A kernel's work in plain numbers. Cycles are those of one core.
struct Work {
  int64_t blocks = 1, tiles = 1;
  int64_t sum_floats = 0;     ///< of one block
  int64_t result_floats = 0;  ///< of one block, once its sums are condensed
  double tile_cycles = 0, condense_cycles = 0;
};

struct Splitting {
  int64_t splits = 1;
  double cycles = 0;  ///< as if on kRatedWorkers threads, with a penalty for too few tasks to fill more
};

/// Splits' results take at most `most_bytes`.
Splitting split_work(const Work& work, size_t most_bytes);

/// Loads rows of x or of y, either of which is the x of `problem`.
class Source : public TensorIo {
 public:
  Source(const Problem& problem, const Microkernels& isa, const RunArgs& args)
      : TensorIo(problem, isa, args), viewed_(problem), kernels_(isa), given_(args) {}

  /// Deals the channels of `row.channels` groups of `members` into [member][pixel][group].
  void load_members(const Row& row, int64_t members, float* tile, int64_t pixel_step, int64_t member_step) const;

 private:
  const Problem& viewed_;
  const Microkernels& kernels_;
  const RunArgs& given_;
};

struct Sources {
  Source x, y;
};

/// Things [first, first + count) of `total`, in parts of `size`.
struct Range {
  Range(int64_t part, int64_t size, int64_t total) : first(part * size), count(std::min(size, total - first)) {}
  int64_t first, count;
};

/// The size, in whole `unit`s if `most` has room for one, of the fewest even parts of at most `most`.
int64_t even_part(int64_t total, int64_t most, int64_t unit);

class ReductionKernel : public WeightGradientKernel {
 public:
  [[nodiscard]] Kernel::Needs needs() const final;
  void run(const WeightGradientArgs& args) const override;

 protected:
  ReductionKernel(const Problem& problem, const Microkernels& isa);

  /// To be called once, by the constructor, after it has added its own parts to `scratch_`.
  void settle(const Work& work, const Target& target, std::string detail);

  /// Makes the block's sums ready for `sum_tiles`: by default, zeros.
  virtual void clear(int64_t block, float* sums) const;
  /// Adds the tiles [first, end) to the block's sums. Gives the block's result, in `sums` or in
  /// the scratch memory.
  virtual const float* sum_tiles(const Sources& sources, int64_t block, int64_t first, int64_t end, float* sums,
                                 char* scratch) const = 0;
  virtual void write(int64_t block, const float* result, void* w) const = 0;

  /// An axis of a block's result.
  struct Extent {
    int64_t count, step, w_step;
  };
  /// Rounds a result into w, from `offset` on. `lanes` is contiguous in the result, and taps are `tap_step` apart.
  void store(const float* result, Extent lanes, Extent inputs, int64_t tap_step, void* w, int64_t offset) const;

  const Problem problem_;
  const Microkernels& isa_;
  ScratchLayout scratch_;

 private:
  void run_task(const Sources& sources, const WeightGradientArgs& args, int64_t task, char* scratch) const;
  void add_splits(const WeightGradientArgs& args) const;
  [[nodiscard]] size_t partial_bytes() const;

  Problem y_as_input_;
  Work work_;
  int64_t splits_ = 1;
  ScratchLayout::Part<float> sums_, total_;
  Schedule schedule_;
  double seconds_ = 0;
  std::string detail_;
};

/// The cycles to load a matrix of this tensor into a tile, and to fetch it from wherever the problem's tensors live.
struct LoadCost {
  double moving, fetching;
};
LoadCost load_cost(const Problem& problem, const Microkernels& isa, Steps steps, bool tile_channels_last, double rows,
                   double pixels, double channels);

}  // namespace tilefold::cpu::gradient
