#include "reference/norm.hpp"

#include <cmath>

#include "core/element.hpp"
#include "reference/reference.hpp"

namespace tilefold::reference {
namespace {

class ReferenceNorm final : public NormKernel {
 public:
  explicit ReferenceNorm(const NormProblem& problem) : p_(problem) {}

  [[nodiscard]] Needs needs() const override { return {.detail = "plain loops in double, on one thread"}; }

  void run(const NormArgs& args) const override {
    const NormData& t = args.data;
    NormDefinition definition(p_, t);
    for (int64_t i = 0; i < p_.elements(); ++i)
      store_element(p_.backward ? p_.x_dtype : p_.y_dtype, t.result, i, definition.result(i));
    if (!p_.backward) {
      for (int64_t i = 0; i < 2 * p_.batch * p_.groups; ++i)
        t.statistics[i] = static_cast<float>(definition.statistic(i));
      return;
    }
    for (int64_t c = 0; c < p_.channels; ++c) {
      if (t.dweight != nullptr) store_element(p_.parameter_dtype, t.dweight, c, definition.dweight(c));
      if (t.dbias != nullptr) store_element(p_.parameter_dtype, t.dbias, c, definition.dbias(c));
    }
  }

 private:
  NormProblem p_;
};

}  // namespace

double NormDefinition::result(int64_t offset) {
  const auto [m, r, mean_g, mean_gh] = group(group_at(offset));
  const double h = (x(offset) - m) * r;
  if (p_.backward) return r * (dy(offset) * weight(offset) - mean_g - h * mean_gh);
  return h * weight(offset) + (data_.bias != nullptr ? read(p_.parameter_dtype, data_.bias, offset % p_.channels) : 0);
}

double NormDefinition::dweight(int64_t channel) const {
  double sum = 0;
  for (int64_t i = channel; i < p_.elements(); i += p_.channels) {
    const auto statistic = [&](int which) { return read(DType::float32, data_.statistics, 2 * group_at(i) + which); };
    sum += dy(i) * (x(i) - statistic(0)) * statistic(1);
  }
  return sum;
}

double NormDefinition::dbias(int64_t channel) const {
  double sum = 0;
  for (int64_t i = channel; i < p_.elements(); i += p_.channels) sum += dy(i);
  return sum;
}

const std::array<double, 4>& NormDefinition::group(int64_t index) {
  if (const auto found = groups_.find(index); found != groups_.end()) return found->second;
  const int64_t width = p_.channels / p_.groups;
  const int64_t first = index / p_.groups * p_.pixels * p_.channels + index % p_.groups * width;
  const auto mean = [&](auto term) {
    double sum = 0;
    for (int64_t pixel = 0; pixel < p_.pixels; ++pixel) {
      for (int64_t c = 0; c < width; ++c) sum += term(first + pixel * p_.channels + c);
    }
    return sum / static_cast<double>(p_.pixels * width);
  };
  if (!p_.backward) {
    const double m = mean([&](int64_t i) { return x(i); });
    const double variance = mean([&](int64_t i) { return (x(i) - m) * (x(i) - m); });
    return groups_[index] = {m, 1 / std::sqrt(variance + p_.eps)};
  }
  const double m = read(DType::float32, data_.statistics, 2 * index);
  const double r = read(DType::float32, data_.statistics, 2 * index + 1);
  return groups_[index] = {m, r, mean([&](int64_t i) { return dy(i) * weight(i); }),
                           mean([&](int64_t i) { return dy(i) * weight(i) * (x(i) - m) * r; })};
}

int64_t NormDefinition::group_at(int64_t offset) const {
  return offset / (p_.pixels * p_.channels) * p_.groups + offset % p_.channels / (p_.channels / p_.groups);
}

double NormDefinition::read(DType dtype, const void* base, int64_t offset) const {
  return load_element(dtype, base, period_ == 0 ? offset : offset % period_);
}

double NormDefinition::weight(int64_t offset) const {
  return data_.weight != nullptr ? read(p_.parameter_dtype, data_.weight, offset % p_.channels) : 1;
}

NormAlgorithm norm_algorithm() {
  const auto plan = [](const NormProblem& problem, const Target&) -> NormOffer {
    return std::make_unique<const ReferenceNorm>(problem);
  };
  return {.name = kName, .plan = plan, .last_resort = true};
}

}  // namespace tilefold::reference
