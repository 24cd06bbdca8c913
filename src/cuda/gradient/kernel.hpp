// What the kernels of the backward pass share: their launching, and the copies that a split sum goes through.
#pragma once

#include "core/integer.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/gradient/gradient_arguments.hpp"
#include "cuda/runtime/module.hpp"
#include "plan/gradient.hpp"

namespace tilefold::cuda {

/// Null if the tuned kernels can index the weight gradient in 32 bits and sum it in fp32, else the reason.
const char* beyond_tuned_gradients(const Problem& problem);

/// A weight gradient, perhaps with its tensors exchanged. At stride 1 the taps can slide over either, flipped.
struct Oriented {
  Problem problem;
  bool swapped = false;
  int64_t first_weight = 0;  ///< elements from the caller's address to the problem's first tap

  [[nodiscard]] WeightGradientArgs arrange(WeightGradientArgs args) const;
};
std::vector<Oriented> orientations(const Problem& problem);

GradientTensors gradient_tensors(const Problem& problem, const WeightGradientArgs& args);

/// Where the splits of a sum over pixels leave their parts of `problem.w`.
class Copies {
 public:
  /// The workspace that splits may take. One copy of the weights is allowed whatever its size.
  static constexpr int64_t kMostBytes = int64_t{64} << 20;

  /// One split writes the weights themselves, unless it is to go `apart`, or `adds` to what it wrote in 16 bits.
  Copies(const Problem& problem, int64_t splits, bool adds, bool apart = false);

  /// The most splits that fit in `bytes`, and at least 1.
  static int64_t most_splits(const Problem& problem, const Target& target, int64_t bytes = kMostBytes);

  [[nodiscard]] int64_t splits() const { return splits_; }
  [[nodiscard]] bool direct() const { return direct_; }
  [[nodiscard]] int64_t bytes() const { return direct_ ? 0 : round_up(splits_ * pitch() * 4, 128); }
  /// The stores to the weights that fill only part of a sector.
  [[nodiscard]] double scattered_stores() const { return scattered_; }
  /// For writing the copies and adding them up.
  [[nodiscard]] double cycles() const;

  [[nodiscard]] Destination destination(const Problem& problem, void* w, void* workspace) const;
  [[nodiscard]] std::pair<Grid, SumArguments> sum(const Problem& problem, void* w, const void* workspace) const;

 private:
  [[nodiscard]] int64_t pitch() const { return round_up(elements_, 4); }

  int64_t elements_, splits_;
  bool direct_;
  int64_t ways_ = 1, turned_ = 0;  // as in SumArguments
  double scattered_ = 0;
};

/// A kernel whose program ends in gradient_sum.cuh.
template <class Args>
class BackwardKernel : public Loaded<WithProgram<GradientKernel<Args>>> {
 public:
  using Loaded<WithProgram<GradientKernel<Args>>>::Loaded;

 protected:
  [[nodiscard]] Program new_program(const char* source) const {
    Program program(source, this->problem(), this->target());
    program.entries = {Entry::run, Entry::reduce};
    return program;
  }

  void add_up(const Copies& copies, void* w, const void* workspace, const Context& context) const {
    if (copies.direct()) return;
    const auto [grid, arguments] = copies.sum(this->problem(), w, workspace);
    this->launch(Entry::reduce, grid, context, arguments);
  }
};

using WeightKernel = BackwardKernel<WeightGradientArgs>;

Program mend_program(const Problem& problem, const Target& target);

/// A weight gradient that pads its tiles with zeros, and so ends with gradient_mend.cu.
class TunedGradient : public WeightKernel {
 public:
  using WeightKernel::WeightKernel;
  void compile() const override;

 protected:
  /// Adds up the copies that lie at `sums`, and mends the result.
  void finish(const Copies& copies, const void* sums, const WeightGradientArgs& args) const;

 private:
  const Module& mender() const;  // NOLINT(modernize-use-nodiscard)

  LazyModule mender_;
};

}  // namespace tilefold::cuda
