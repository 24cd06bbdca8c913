#include "reference/check.hpp"

#include <algorithm>
#include <cmath>
#include <random>

#include "core/element.hpp"

namespace tilefold::reference {
namespace {

class Tally {
 public:
  void add(double got, double expected) {
    if (std::isfinite(got) && std::isfinite(expected)) {
      error_squares_ += (got - expected) * (got - expected);
      squares_ += expected * expected;
      worst_ = std::max(worst_, std::abs(got - expected));
      largest_ = std::max(largest_, std::abs(expected));
    } else if (got != expected && !(std::isnan(got) && std::isnan(expected))) {
      error_squares_ = worst_ = std::numeric_limits<double>::infinity();
    }
  }

  [[nodiscard]] Deviation result() const {
    return worst_ == 0 ? Deviation{} : Deviation{std::sqrt(error_squares_ / squares_), worst_ / largest_};
  }

 private:
  double error_squares_ = 0, squares_ = 0, worst_ = 0, largest_ = 0;
};

int64_t pick(std::mt19937_64& random, int64_t extent) {
  constexpr uint64_t kBorder = 3;
  const auto near = static_cast<int64_t>(random() % std::min<uint64_t>(kBorder, extent));
  const uint64_t kind = random() % 8;
  return kind == 0 ? near : kind == 1 ? extent - 1 - near : static_cast<int64_t>(random() % extent);
}

}  // namespace

double error_bound(Precision precision) {
  switch (precision) {
    case Precision::int8:
      return 0;
    case Precision::fp64:
      return 1e-12;
    case Precision::tf32:
    case Precision::mixed:
    case Precision::fp16:
      return 1e-3;
    case Precision::bf16:
      return 5e-3;
    case Precision::fp8:
      return 0.15;
    default:
      return 1e-5;
  }
}

Precision precision_of(DType dtype) {
  return dtype == DType::float32    ? Precision::fp32
         : dtype == DType::float16  ? Precision::fp16
         : dtype == DType::bfloat16 ? Precision::bf16
         : dtype == DType::float64  ? Precision::fp64
                                    : Precision::int8;
}

Precision output_precision(const Problem& problem) {
  return problem.quantized() ? precision_of(problem.y.dtype) : problem.precision;
}

void Deviation::require_within(Precision precision) const {
  if (within(precision)) return;
  fail(ErrorCode::unsupported, "wrong result: the error is ", norm, " (worst element ", worst, "), but the bound is ",
       error_bound(precision));
}

std::vector<Dims> sample_indices(const Dims& shape, int64_t samples) {
  int64_t total = 1;
  for (const int64_t extent : shape) total *= extent;
  std::mt19937_64 random(total);
  std::vector<Dims> indices(std::min(total, samples), shape);
  for (int64_t i = 0; i < std::ssize(indices); ++i) {
    int64_t flat = total > samples && i == 1 ? total - 1 : i;
    for (int axis = shape.size() - 1; axis >= 0; --axis) {
      indices[i][axis] = total > samples && i > 1 ? pick(random, shape[axis]) : flat % shape[axis];
      flat /= shape[axis];
    }
  }
  return indices;
}

std::vector<Sample> draw_samples(const Problem& p, const Inputs& inputs, int64_t samples) {
  std::vector<Sample> drawn;
  for (const Dims& at :
       sample_indices({p.batch, p.groups * p.out_channels, p.axes[0].out, p.axes[1].out, p.axes[2].out}, samples)) {
    const Index3 pixel{at[2], at[3], at[4]};
    drawn.push_back({p.y.offset(at[0], at[1], pixel), output_at(p, inputs, at[0], at[1], pixel)});
  }
  return drawn;
}

Deviation compare(const std::vector<Sample>& samples, const std::function<double(int64_t offset)>& read) {
  Tally tally;
  for (const Sample& sample : samples) tally.add(read(sample.offset), sample.expected);
  return tally.result();
}

Deviation compare(const Problem& p, const Inputs& inputs, const void* y, int64_t samples) {
  return compare(draw_samples(p, inputs, samples), [&](int64_t offset) { return load_element(p.y.dtype, y, offset); });
}

}  // namespace tilefold::reference
