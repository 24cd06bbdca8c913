// The phase lowering: either operator, on one axis, as dense convolutions with a strided store.
//
//   y[q * out_step + phase.first_output] = sum over phase.taps of x[q * in_step + tap.offset] * w[tap.index]
//
// A convolution has one phase. A transposed convolution has one for each remainder of the output position by the
// stride, so no inserted zero is multiplied and each output is written once. Positions outside x count as zero, and
// those outside y are dropped.
#pragma once

#include <memory>
#include <vector>

#include "core/problem.hpp"

namespace tilefold {

struct Tap {
  int64_t index;   ///< position in the kernel
  int64_t offset;  ///< position in x for q = 0
};

struct Phase {
  int64_t first_output;   ///< negative only in the shifted form
  std::vector<Tap> taps;  ///< by rising offset, evenly spaced; none if the outputs are the bias alone
};

/// A list that is cheap to copy. Phases do not depend on the extents, so algorithms and input lengths share them.
class Phases {
 public:
  void push_back(Phase phase) {
    if (list_.use_count() != 1) list_ = std::make_shared<std::vector<Phase>>(begin(), end());
    list_->push_back(std::move(phase));
  }
  [[nodiscard]] size_t size() const { return list_ ? list_->size() : 0; }
  [[nodiscard]] const Phase* begin() const { return list_ ? list_->data() : nullptr; }
  [[nodiscard]] const Phase* end() const { return begin() + size(); }
  const Phase& operator[](size_t index) const { return (*list_)[index]; }

 private:
  std::shared_ptr<std::vector<Phase>> list_;
};

struct LoweredAxis {
  int64_t in_step = 1;
  int64_t out_step = 1;
  int64_t positions = 0;   ///< q runs over [0, positions)
  Phases phases;           ///< `out_step` of them, by rising first output
  int64_t min_offset = 0;  ///< over all phases
  int64_t max_offset = 0;
};

enum class PhaseForm {
  /// Phase r starts at output r.
  aligned,
  /// Phase r starts at output r - pad % stride. The phases then share the fewest input offsets, which matters when they
  /// are folded into the columns of one product, at the price of up to one more position.
  shifted,
};

/// Lowering lists every phase and tap, so it is for problems that pass this test.
bool can_lower(const Problem& problem);
constexpr const char* kCannotLower = "needs at most 65536 taps and 65536 phases in all";

LoweredAxis lower_axis(const Axis& axis, bool transposed, PhaseForm form = PhaseForm::aligned);

}  // namespace tilefold
