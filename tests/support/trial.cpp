#include "support/trial.hpp"

#include <cmath>

#include "reference/check.hpp"

namespace tilefold::testing {
namespace {

std::function<double()> noise(uint64_t seed, double scale = 1) {
  return [random = std::mt19937_64(seed), scale]() mutable {
    return (static_cast<double>(random() >> 11) * 0x1p-52 - 1) * scale;
  };
}

}  // namespace

Trial::Trial(const Case& c, Device device)
    : case_(c), device_(device), edge_(c.seed % 2 == 0 ? Edge::end : Edge::start), tensors_(describe(c, device)) {
  const auto make = [&](std::optional<GuardedTensor>& slot, const TensorDesc& desc, uint64_t salt, double scale) {
    slot.emplace(desc, edge_).fill(noise(c.seed * 8 + salt, scale));
    return slot->view();
  };
  // Sums of about unit size reach the curved part of each activation.
  const int64_t terms = tensors_.w.elements() / tensors_.y.shape[1];
  tensors_.x = make(x_, tensors_.x, 0, 2);
  tensors_.w = make(w_, tensors_.w, 1, 2 / std::sqrt(static_cast<double>(terms)));
  tensors_.y = y_.emplace(tensors_.y, edge_).view();
  if (c.bias) tensors_.bias = make(bias_, *tensors_.bias, 2, 1);
  if (c.residual != Residual::none) tensors_.residual = make(residual_, *tensors_.residual, 3, 1);
  if (c.residual == Residual::in_place) tensors_.residual = tensors_.y;
  reset();
}

void Trial::reset() const {
  y_->fill(case_.residual == Residual::in_place ? noise(case_.seed * 8 + 3) : [] { return std::nan(""); });
}

::testing::AssertionResult Trial::run(const Plan& plan, const Context& context) const {
  reset();
  const GuardedBytes packed(device_, plan.info().packed_bytes, edge_);
  const GuardedBytes workspace(device_, plan.info().workspace_bytes, edge_);
  plan.pack(tensors_, packed.buffer(), context);
  plan.run(tensors_, packed.buffer(), workspace.buffer(), context);
  if (packed.download() && workspace.download() && y_->fetch()) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "wrote outside its buffers; " << case_;
}

::testing::AssertionResult Trial::verify(int64_t samples) const {
  if (!y_->fetch()) return ::testing::AssertionFailure() << "wrote outside the output; " << case_;
  const Problem problem = make_problem(case_.op, tensors_, case_.options);
  const reference::Inputs inputs{x_->host(), w_->host(), bias_ ? bias_->host() : nullptr,
                                 residual_ ? residual_->host() : nullptr};
  const reference::Deviation deviation = reference::compare(problem, inputs, y_->host(), samples);
  if (deviation.within(problem.precision)) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "error " << deviation.norm << ", worst " << deviation.worst << "; " << case_;
}

::testing::AssertionResult passes(const Case& c, Device device, const Context& context) {
  const Trial trial(c, device);
  const Plan plan(c.op, trial.tensors(), c.options, context);
  ::testing::AssertionResult result = trial.run(plan, context);
  if (result) result = trial.verify();
  return result << "; " << plan.info().name << ": " << plan.info().detail;
}

}  // namespace tilefold::testing
