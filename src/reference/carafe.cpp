#include "reference/carafe.hpp"

#include <algorithm>
#include <cmath>
#include <vector>

#include "core/element.hpp"
#include "reference/reference.hpp"

namespace tilefold::reference {
namespace {

class Definition {
 public:
  Definition(const CarafeProblem& problem, const CarafeData& data, int64_t period)
      : p_(problem), data_(data), period_(period) {}

  [[nodiscard]] double output(int64_t n, int64_t c, int64_t p, int64_t q) const {
    const Weights weight(*this, n, c / p_.channels, p, q);
    double sum = 0;
    for (int64_t tap = 0; tap < p_.taps(); ++tap) {
      const auto [i, j] = source(tap, p, q);
      if (inside(i, j)) sum += weight(tap) * read(data_.x, p_.x.offset(n, c, i, j));
    }
    return sum;
  }

  [[nodiscard]] double input_gradient(int64_t n, int64_t c, int64_t i, int64_t j) const {
    double sum = 0;
    for (int64_t tap = 0; tap < p_.taps(); ++tap) {
      const int64_t row = i - tap / p_.kernel + p_.radius(), column = j - tap % p_.kernel + p_.radius();
      if (!inside(row, column)) continue;
      for (int64_t p = row * p_.scale; p < (row + 1) * p_.scale; ++p) {
        for (int64_t q = column * p_.scale; q < (column + 1) * p_.scale; ++q) {
          sum += Weights(*this, n, c / p_.channels, p, q)(tap) * read(data_.y, p_.y.offset(n, c, p, q));
        }
      }
    }
    return sum;
  }

  [[nodiscard]] double mask_gradient(int64_t n, int64_t channel, int64_t row, int64_t column) const {
    if (!p_.logits) return weight_gradient(n, channel / p_.taps(), channel % p_.taps(), row, column);
    const int64_t s = p_.scale, p = row * s + channel / s % s, q = column * s + channel % s;
    const int64_t group = channel / (s * s) / p_.taps(), tap = channel / (s * s) % p_.taps();
    const Weights weight(*this, n, group, p, q);
    double mean = 0;
    for (int64_t t = 0; t < p_.taps(); ++t) mean += weight(t) * weight_gradient(n, group, t, p, q);
    return weight(tap) * (weight_gradient(n, group, tap, p, q) - mean);
  }

 private:
  // One output pixel's weights for one group.
  class Weights {
   public:
    Weights(const Definition& of, int64_t n, int64_t group, int64_t p, int64_t q)
        : of_(of),
          first_(of.p_.tap_offset(of.p_.mask, n, group, 0, p, q)),
          step_(of.p_.tap_offset(of.p_.mask, n, group, 1, p, q) - first_) {
      if (!of.p_.logits) return;
      for (int64_t tap = 0; tap < of.p_.taps(); ++tap) largest_ = std::max(largest_, stored(tap));
      for (int64_t tap = 0; tap < of.p_.taps(); ++tap) total_ += std::exp(stored(tap) - largest_);
    }

    double operator()(int64_t tap) const {
      return of_.p_.logits ? std::exp(stored(tap) - largest_) / total_ : stored(tap);
    }

   private:
    [[nodiscard]] double stored(int64_t tap) const { return of_.read(of_.data_.mask, first_ + tap * step_); }

    const Definition& of_;
    int64_t first_, step_;
    double largest_ = -HUGE_VAL, total_ = 0;
  };

  [[nodiscard]] double weight_gradient(int64_t n, int64_t group, int64_t tap, int64_t p, int64_t q) const {
    const auto [i, j] = source(tap, p, q);
    if (!inside(i, j)) return 0;
    double sum = 0;
    for (int64_t c = group * p_.channels; c < (group + 1) * p_.channels; ++c) {
      sum += read(data_.y, p_.y.offset(n, c, p, q)) * read(data_.x, p_.x.offset(n, c, i, j));
    }
    return sum;
  }

  [[nodiscard]] std::pair<int64_t, int64_t> source(int64_t tap, int64_t p, int64_t q) const {
    return {p / p_.scale + tap / p_.kernel - p_.radius(), q / p_.scale + tap % p_.kernel - p_.radius()};
  }
  [[nodiscard]] bool inside(int64_t i, int64_t j) const { return i >= 0 && i < p_.height && j >= 0 && j < p_.width; }
  [[nodiscard]] double read(const void* base, int64_t offset) const {
    return load_element(p_.dtype, base, period_ == 0 ? offset : offset % period_);
  }

  const CarafeProblem& p_;
  const CarafeData& data_;
  int64_t period_;
};

std::pair<CarafeOperand, Dims> written_by(const CarafeProblem& p) {
  if (p.pass == CarafePass::forward) return {p.y, carafe_output_shape(p)};
  if (p.pass == CarafePass::mask_gradient) return {p.dmask, carafe_mask_shape(p)};
  return {p.x, {p.batch, p.groups * p.channels, p.height, p.width}};
}

class ReferenceCarafe final : public CarafeKernel {
 public:
  explicit ReferenceCarafe(const CarafeProblem& problem) : p_(problem) {}

  [[nodiscard]] Needs needs() const override { return {.detail = "plain loops in double, on one thread"}; }

  void run(const CarafeArgs& args) const override {
    const CarafeData& data = args.data;
    const auto [operand, shape] = written_by(p_);
    void* to = p_.pass == CarafePass::forward ? data.y : p_.pass == CarafePass::input_gradient ? data.x : data.dmask;
    for (int64_t plane = 0; plane < shape[0] * shape[1]; ++plane) {
      for (int64_t pixel = 0; pixel < shape[2] * shape[3]; ++pixel) {
        const std::array at{plane / shape[1], plane % shape[1], pixel / shape[3], pixel % shape[3]};
        store_element(p_.dtype, to, operand.offset(at[0], at[1], at[2], at[3]), carafe_at(p_, data, at));
      }
    }
  }

 private:
  CarafeProblem p_;
};

}  // namespace

double carafe_at(const CarafeProblem& problem, const CarafeData& data, const std::array<int64_t, 4>& index,
                 int64_t period) {
  const Definition definition(problem, data, period);
  const auto [n, c, row, column] = index;
  if (problem.pass == CarafePass::forward) return definition.output(n, c, row, column);
  if (problem.pass == CarafePass::input_gradient) return definition.input_gradient(n, c, row, column);
  return definition.mask_gradient(n, c, row, column);
}

std::vector<Sample> draw_samples(const CarafeProblem& problem, const CarafeData& data, int64_t samples,
                                 int64_t period) {
  const auto [operand, shape] = written_by(problem);
  std::vector<Sample> drawn;
  for (const Dims& at : sample_indices(shape, samples)) {
    drawn.push_back(
        {operand.offset(at[0], at[1], at[2], at[3]), carafe_at(problem, data, {at[0], at[1], at[2], at[3]}, period)});
  }
  return drawn;
}

CarafeAlgorithm carafe_algorithm() {
  const auto plan = [](const CarafeProblem& problem, const Target&) -> CarafeOffer {
    return std::make_unique<const ReferenceCarafe>(problem);
  };
  return {.name = kName, .plan = plan, .last_resort = true};
}

}  // namespace tilefold::reference
