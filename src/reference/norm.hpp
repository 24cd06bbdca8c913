// Group norm and its gradients by their definitions, in double.
#pragma once

#include <array>
#include <map>

#include "plan/norm.hpp"

namespace tilefold::reference {

/// What a pass writes, an element at a time. A group's sums are taken when they are first needed.
class NormDefinition {
 public:
  /// Reads only the pass's inputs, of which the backward pass's statistics are one. `period` is as in `Inputs`.
  NormDefinition(const NormProblem& problem, const NormData& data, int64_t period = 0)
      : p_(problem), data_(data), period_(period) {}

  /// Of y, or of dx.
  double result(int64_t offset);
  /// An element of `NormData::statistics`.
  double statistic(int64_t offset) { return group(offset / 2)[offset % 2]; }
  [[nodiscard]] double dweight(int64_t channel) const;
  [[nodiscard]] double dbias(int64_t channel) const;

 private:
  /// m and r and, backward, mean(g) and mean(g * h). Groups count over all samples.
  const std::array<double, 4>& group(int64_t index);
  [[nodiscard]] int64_t group_at(int64_t offset) const;
  [[nodiscard]] double read(DType dtype, const void* base, int64_t offset) const;
  [[nodiscard]] double x(int64_t offset) const { return read(p_.x_dtype, data_.x, offset); }
  [[nodiscard]] double dy(int64_t offset) const { return read(p_.y_dtype, data_.dy, offset); }
  [[nodiscard]] double weight(int64_t offset) const;

  NormProblem p_;
  NormData data_;
  int64_t period_;
  std::map<int64_t, std::array<double, 4>> groups_;
};

NormAlgorithm norm_algorithm();

}  // namespace tilefold::reference
