// Tensors that TMA cannot read are copied to channels-last a slab at a time, which bounds the workspace.
#pragma once

#include <optional>

#include "cuda/gradient/kernel.hpp"

namespace tilefold::cuda {

class Slabs {
 public:
  /// What a kernel reads of one slab: the tensors themselves where it can, and else their copies.
  struct Slab {
    Problem problem;
    const void *x, *y;
  };

  /// Nothing if no slab fits the workspace. If neither tensor needs a copy, there is one slab.
  static std::optional<Slabs> cut(const Problem& problem, const Target& target);

  [[nodiscard]] int64_t count() const { return count_; }
  [[nodiscard]] const Problem& largest() const { return largest_; }
  [[nodiscard]] int64_t bytes() const { return bytes_[0] + bytes_[1]; }

  [[nodiscard]] std::vector<Program> programs(const Target& target) const;
  /// Enqueues the copies of a slab into the start of the workspace.
  [[nodiscard]] Slab stage(int64_t index, const WeightGradientArgs& args) const;

 private:
  explicit Slabs(const Problem& problem);
  /// Slabs take `length` of y's pixels along `axis` in one image, or `length` images if that is -1.
  void size(int axis, int64_t length);
  [[nodiscard]] Slab in_place(int64_t index, const void* x, const void* y) const;

  Problem whole_, largest_;
  std::array<bool, 2> copied_{};  // x and y
  std::array<int64_t, 2> bytes_{};
  int axis_ = -1;
  int64_t length_ = 0, count_ = 1;
};

}  // namespace tilefold::cuda
