// What CARAFE's back ends share: the interface of their algorithms, and the tile planner.
#pragma once

#include "core/carafe_problem.hpp"
#include "plan/algorithm.hpp"

namespace tilefold {

/// The addresses of CarafeTensors. A pass writes through one of them.
struct CarafeData {
  void *x, *mask, *y, *dmask;
};

/// An algorithm with its tiles chosen, for one pass. It has no mutable state.
class CarafeKernel {
 public:
  virtual ~CarafeKernel() = default;
  /// The tiling, for people to read.
  [[nodiscard]] virtual std::string detail() const = 0;
  [[nodiscard]] virtual size_t workspace_bytes() const { return 0; }
  /// Does ahead of time what the first `run` would otherwise have to.
  virtual void compile() const {}
  /// Never called for an empty batch. On the CPU the context's executor is never null.
  virtual void run(const CarafeData& data, void* workspace, const Context& context) const = 0;
};

/// A kernel, or the reason in words why there is none.
using CarafeOffer = std::variant<std::unique_ptr<const CarafeKernel>, std::string>;

/// A back end lists these from the fastest to the most general, and the first that offers a kernel runs.
struct CarafeAlgorithm {
  std::string name;
  std::function<CarafeOffer(const CarafeProblem&, const Target&)> plan;
};

/// The block that covers one whole image.
CarafeAxes whole_block(const CarafeProblem& problem);

/// Splits `block`, whose `ho` and `wo` are multiples of the scale, until its buffers fit.
CarafeTiling fit_tiles(const CarafeProblem& problem, CarafeAxes block, size_t element_size,
                       const Scratchpad& scratchpad);

std::ostream& operator<<(std::ostream& out, const CarafeTiling& tiling);

}  // namespace tilefold
