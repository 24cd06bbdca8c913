#include "support/backward_trial.hpp"

#include <algorithm>
#include <cmath>

#include "reference/check.hpp"
#include "support/noise.hpp"

namespace tilefold::testing {
namespace {

constexpr std::array kGradients{&BackwardTensors::dx, &BackwardTensors::dw, &BackwardTensors::dbias,
                                &BackwardTensors::dresidual};
constexpr std::array kNames{"dx", "dw", "dbias", "dresidual"};

// A relative bound says little of a handful of sums that may cancel, so their terms get one sign.
constexpr int64_t kHandful = 32;

TensorView in_double(std::vector<double>& values, const Dims& shape) {
  return {values.data(), {DType::float64, shape}};
}

}  // namespace

BackwardTrial::BackwardTrial(const Case& c, Device device, Wanted wanted)
    : case_(c), device_(device), edge_(c.seed % 2 == 0 ? Edge::end : Edge::start) {
  const ConvTensors forward = describe(c, device);
  const auto make = [&](std::optional<GuardedTensor>& slot, const TensorDesc& desc,
                        const std::function<double()>& next) {
    slot.emplace(desc, edge_).fill(next);
    return slot->view();
  };
  const int64_t terms = forward.w.elements() / c.x[1];
  const double w_scale = 2 / std::sqrt(static_cast<double>(terms));
  tensors_.x = make(x_, forward.x, noise(c.seed * 8, 2, forward.w.elements() < kHandful ? 1.5 : 0));
  tensors_.w = make(w_, forward.w, noise(c.seed * 8 + 1, w_scale, forward.x.elements() < kHandful ? w_scale : 0));
  tensors_.dy = dy_.emplace(forward.y, edge_).view();
  fill_dy();

  const Activation& given = c.options.activation;
  const Activation activation = given.kind == ActivationKind::relu6 ? Activation{ActivationKind::clamp, 0, 6} : given;
  const bool invertible =
      activation.kind == ActivationKind::leaky_relu ? activation.alpha >= 0 : activation.kind <= ActivationKind::tanh;
  if (activation.kind != ActivationKind::none) {
    const TensorDesc desc = lay_out(c.dtype, forward.y.shape, c.residual_layout, device, c.seed + 8);
    const std::function<double()> next = noise(c.seed * 8 + 3, given.kind == ActivationKind::relu6 ? 8 : 4);
    if (invertible && c.seed % 3 != 0) {
      tensors_.y = make(saved_, desc, [&] { return reference::activate(activation, next()); });
    } else {
      tensors_.preactivation = make(saved_, desc, next);
    }
  }

  TensorDesc dw = forward.w;
  if (c.float32_bias && c.dtype != DType::float64) dw.dtype = DType::float32;
  if (wanted.dx) tensors_.dx = gradients_[0].emplace(forward.x, edge_).view();
  if (wanted.dw) tensors_.dw = gradients_[1].emplace(dw, edge_).view();
  if (forward.bias) {
    TensorDesc dbias = *forward.bias;
    dbias.dtype = dw.dtype;
    tensors_.dbias = gradients_[2].emplace(dbias, edge_).view();
  }
  if (c.residual == Residual::separate) tensors_.dresidual = gradients_[3].emplace(*forward.residual, edge_).view();
  if (c.residual == Residual::in_place) tensors_.dresidual = dy_->view();
}

// The mean keeps the bias's gradient from cancelling.
void BackwardTrial::fill_dy() const { dy_->fill(noise(case_.seed * 8 + 2, 1, 0.25)); }

::testing::AssertionResult BackwardTrial::run(const BackwardPlan& plan, const Context& context) const {
  return run(plan.workspace_bytes(), [&](Buffer workspace) { plan.run(tensors_, workspace, context); });
}

::testing::AssertionResult BackwardTrial::run(size_t workspace_bytes, const std::function<void(Buffer)>& pass) const {
  if (case_.residual == Residual::in_place) fill_dy();
  for (const auto& gradient : gradients_) {
    if (gradient) gradient->fill([] { return std::nan(""); });
  }
  const GuardedBytes workspace(device_, workspace_bytes, edge_);
  pass(workspace.buffer());
  bool inside = workspace.download() && (case_.residual != Residual::in_place || dy_->fetch());
  for (const auto& gradient : gradients_) inside = inside && (!gradient || gradient->fetch());
  if (inside) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "wrote outside its buffers; " << case_;
}

std::vector<double> BackwardTrial::values() const {
  std::vector<double> all;
  for (const auto& gradient : gradients_) {
    for (const double value : gradient ? gradient->values() : std::vector<double>()) all.push_back(value);
  }
  return all;
}

::testing::AssertionResult BackwardTrial::verify() const {
  const std::vector<double> in_place = dy_->values();
  if (std::ranges::all_of(expected_, &std::vector<double>::empty)) {
    if (case_.residual == Residual::in_place) fill_dy();
    std::vector<double> x = x_->values(), w = w_->values(), dy = dy_->values();
    std::vector<double> saved = saved_ ? saved_->values() : std::vector<double>();
    const Dims& shape = tensors_.dy.shape;
    BackwardTensors exact{in_double(x, case_.x), in_double(w, case_.w), in_double(dy, shape)};
    if (saved_) (tensors_.y ? exact.y : exact.preactivation) = in_double(saved, shape);
    for (size_t i = 0; i < kGradients.size(); ++i) {
      const std::optional<TensorView>& gradient = tensors_.*kGradients[i];
      if (!gradient) continue;
      expected_[i].resize(gradient->elements());
      exact.*kGradients[i] = in_double(expected_[i], gradient->shape);
    }
    ConvOptions options = case_.options;
    options.algorithm.clear();
    options.precision = Precision::automatic;
    (case_.op == Operator::conv ? conv_backward : conv_transpose_backward)(exact, options, {});
  }
  const Precision precision = make_problem(case_.op, describe(case_), case_.options).precision;
  for (size_t i = 0; i < kGradients.size(); ++i) {
    const std::vector<double> got = gradients_[i] ? gradients_[i]->values() : in_place;
    std::vector<reference::Sample> samples;
    for (const double value : expected_[i]) samples.push_back({std::ssize(samples), value});
    const reference::Deviation deviation = reference::compare(samples, [&](int64_t at) { return got[at]; });
    if (deviation.within(precision)) continue;
    return ::testing::AssertionFailure() << kNames[i] << " has error " << deviation.norm << ", worst "
                                         << deviation.worst << "; " << case_;
  }
  return ::testing::AssertionSuccess();
}

Case without_epilogue(Case c) {
  c.bias = false;
  c.residual = Residual::none;
  c.options.input_activation = c.options.activation = {};
  c.options.output_scale = 1;
  return c;
}

::testing::AssertionResult backward_passes(const Case& c, Device device, Wanted wanted, const Context& context) {
  const BackwardTrial trial(c, device, wanted);
  const BackwardPlan plan(c.op, trial.tensors(), c.options, context);
  ::testing::AssertionResult result = trial.run(plan, context);
  if (result) result = trial.verify();
  for (const auto& info : {plan.input_gradient(), plan.weight_gradient()}) {
    if (info) result << "; " << info->name << ": " << info->detail;
  }
  return result;
}

}  // namespace tilefold::testing
