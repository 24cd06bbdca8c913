// Holds a computed output against the reference and the error bound of its precision.
#pragma once

#include <functional>
#include <limits>
#include <vector>

#include "reference/reference.hpp"

namespace tilefold::reference {

/// The bound on norm(y - ref) / norm(ref). The worst element may be off by 10 times this, times max|ref|.
double error_bound(Precision precision);

/// The precision that a result of this type is held to. An integer's is int8, whose bound is 0.
Precision precision_of(DType dtype);

/// The precision that a convolution's output is held to.
Precision output_precision(const Problem& problem);

struct Deviation {
  double norm = 0;   ///< norm(y - ref) / norm(ref); infinite if the two disagree on a NaN or an infinity
  double worst = 0;  ///< max|y - ref| / max|ref|

  [[nodiscard]] bool within(Precision precision) const {
    return norm <= error_bound(precision) && worst <= 10 * error_bound(precision);
  }
  void require_within(Precision precision) const;
};

/// Compares every element of y or, if it has more than `samples`, that many seeded ones. Samples include the first and
/// the last element, and favour the borders.
Deviation compare(const Problem& problem, const Inputs& inputs, const void* y,
                  int64_t samples = std::numeric_limits<int64_t>::max());

/// The same in two steps, for several outputs of one input, or for one that is not on the host.
struct Sample {
  int64_t offset;  ///< into y, in elements
  double expected;
};
std::vector<Sample> draw_samples(const Problem& problem, const Inputs& inputs, int64_t samples);
/// Every element in turn if there are enough samples, else seeded ones as above.
std::vector<Dims> sample_indices(const Dims& shape, int64_t samples);
Deviation compare(const std::vector<Sample>& samples, const std::function<double(int64_t offset)>& read);

}  // namespace tilefold::reference
