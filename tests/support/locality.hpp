// The locality rules on one device, element by element, for inputs of which a seeded part is zeroed, scaled or
// poisoned.
//
//   1. An input outside an output's window moves that output by no more than rule 2 allows, whatever it holds.
//   2. |y - ref| <= bound * (sum|w| * max|x| + |bias|) over the output's own filter and window. Zeros give the bias.
//   3. A sum of non-negative weights and inputs is not negative.
//
// The input gradient keeps them with dy for x. The weight gradient keeps its bound where a huge x meets only zeros.
#pragma once

#include <map>

#include "support/trial.hpp"
#include "tilefold/backward.hpp"

namespace tilefold::testing {

enum class LocalPass { forward, input_gradient, weight_gradient };

/// What happens to some boxes of pixels, to scattered pixels, or to all that follow some point.
enum class Damage {
  zeros,
  faint,     ///< scaled down
  loud,      ///< scaled up, by one of several factors
  sentinel,  ///< one huge value, up to the largest of the type
  nan,
  infinity,
  huge_channel,  ///< a sentinel in the first channel alone
  zero_channel,  ///< the first channel is zero there, and is all that every other filter reads
  non_negative,  ///< zeros, amid rectified inputs and sparse weights that are not negative
};
constexpr int kDamages = 9;

/// One pass of a floating-point case, without its activation, residual, scales and blocks.
class LocalityTrial {
 public:
  LocalityTrial(const Case& c, LocalPass pass, Damage damage, Device device = kCpu);

  /// Runs with this algorithm pinned, or with the default one, and checks every element.
  [[nodiscard]] ::testing::AssertionResult passes(const std::string& algorithm = {}, const Context& context = {}) const;
  /// The device's algorithms that take this pass.
  [[nodiscard]] std::vector<std::string> algorithms() const;

  /// For running a bare kernel: the case as it is tried, its forward tensors, and the verdict on what was written.
  [[nodiscard]] const Case& tried() const { return case_; }
  [[nodiscard]] const ConvTensors& tensors() const { return tensors_; }
  [[nodiscard]] BackwardTensors backward_tensors() const;
  [[nodiscard]] const GuardedTensor& result() const;
  [[nodiscard]] ::testing::AssertionResult verify() const;

 private:
  /// What the definition says of one output.
  struct Expected {
    double value = 0, allowed = 0, least = 0;
    bool reads_nan = false;
  };

  void expect_outputs();
  void expect_weight_gradient(const std::vector<bool>& region);

  Case case_;
  LocalPass pass_;
  Damage damage_;
  ConvTensors tensors_;
  Problem problem_;
  std::optional<GuardedTensor> x_, w_, y_, bias_;  // each holds its own gradient in the passes that have one
  std::vector<Expected> expected_;
  std::vector<bool> held_;  // the elements of dw that are held to the bound
};

/// Tries all three passes of the case, with the damage that its seed picks, on every algorithm that takes them. Counts
/// the runs of each.
::testing::AssertionResult keeps_locality(const Case& c, Device device, std::map<std::string, int>& runs);

}  // namespace tilefold::testing
