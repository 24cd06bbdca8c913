#include "support/trial.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/blocked.hpp"
#include "core/element.hpp"
#include "core/quantization.hpp"
#include "core/upsampling.hpp"
#include "reference/check.hpp"
#include "support/noise.hpp"

namespace tilefold::testing {
namespace {

// Levels of an 8-bit type within `reach` of `centre`. With `ends`, only the first and the last, the first at `odds`.
std::function<double()> levels(uint64_t seed, DType dtype, int centre, int reach, bool ends = false,
                               uint64_t odds = 1) {
  const int low = std::max(centre - reach, lowest_of(dtype)), high = std::min(centre + reach, highest_of(dtype));
  return [=, random = std::mt19937_64(seed)]() mutable {
    if (ends) return random() % 16 < odds ? low : high;
    return low + static_cast<int>(random() % (high - low + 1));
  };
}

// Calls `visit(offset)` for each lane of a blocked operand that lies past its channels.
template <class Visit>
void for_each_padding(const TensorDesc& tensor, BlockedLayout layout, int64_t channels, Visit visit) {
  const TensorDesc blocks = blocks_of(tensor, "a tensor", layout);
  const int rank = blocks.shape.size();
  for (int64_t pixel = 0; pixel < blocks.elements() / blocks.shape[1]; ++pixel) {
    int64_t offset = (blocks.shape[1] - 1) * blocks.strides[1], rest = pixel;
    for (int axis = 0; axis < rank; ++axis) {
      if (axis != 1) offset += rest % blocks.shape[axis] * blocks.strides[axis], rest /= blocks.shape[axis];
    }
    for (int64_t lane = (channels - 1) % c0_of(tensor) + 1; lane < c0_of(tensor); ++lane)
      visit(offset + lane * tensor.strides[rank]);
  }
}

}  // namespace

Trial::Trial(const Case& c, Device device)
    : case_(c), device_(device), edge_(c.seed % 2 == 0 ? Edge::end : Edge::start), tensors_(describe(c, device)) {
  const auto make = [&](std::optional<GuardedTensor>& slot, const TensorDesc& desc, uint64_t salt, double scale) {
    slot.emplace(desc, edge_).fill(noise(c.seed * 8 + salt, scale));
    return slot->view();
  };
  const TensorDesc given_w = tensors_.w;
  if (c.w_c0 != 0) tensors_.w = {nullptr, unblocked_weights(given_w, c.options)};
  // Sums of about unit size reach the curved part of each activation.
  const int64_t terms = tensors_.w.elements() / out_channels();
  tensors_.x = make(x_, tensors_.x, 0, 2);
  tensors_.w = make(w_, tensors_.w, 1, 2 / std::sqrt(static_cast<double>(terms)));
  tensors_.y = y_.emplace(tensors_.y, edge_).view();
  if (c.bias) tensors_.bias = make(bias_, *tensors_.bias, 2, 1);
  if (c.residual != Residual::none) tensors_.residual = make(residual_, *tensors_.residual, 3, 1);
  if (c.residual == Residual::in_place) tensors_.residual = tensors_.y;
  if (is_8_bit(c.dtype)) {
    fill_quantized();
  } else if (tensors_.w_scale) {
    // Of either sign, and not so near 0 that the sum is lost beside the bias.
    w_scale_.emplace(*tensors_.w_scale, edge_).fill([next = noise(c.seed * 8 + 5)] {
      const double value = next();
      return value + std::copysign(0.5, value);
    });
    tensors_.w_scale = w_scale_->view();
  }
  block_inputs(given_w);
  reset();
}

int64_t Trial::out_channels() const {
  return case_.op == Operator::conv ? case_.w[0] : case_.w[1] * case_.options.groups;
}

void Trial::block_inputs(const TensorDesc& w) {
  const ConvOptions& options = case_.options;
  const auto poison = [&](const GuardedTensor& tensor, int64_t channels) {
    const DType dtype = tensor.view().dtype;
    for_each_padding(tensor.view(), options.layout, channels, [&](int64_t offset) {
      store_element(dtype, tensor.host(), offset, is_integer(dtype) ? 77 : std::nan(""));
    });
    tensor.upload();
  };
  if (case_.c0 != 0) poison(*x_, case_.x[1]);
  if (case_.c0 != 0 && case_.residual == Residual::separate) poison(*residual_, out_channels());
  if (case_.w_c0 == 0) return;
  // The reference goes on reading the plain weights.
  TensorView from{w_->host(), tensors_.w}, to{blocked_w_.emplace(w, edge_).host(), w};
  from.device = to.device = kCpu;
  to_layout(from, to, options.weight_layout, options.groups);
  blocked_w_->upload();
  tensors_.w = blocked_w_->view();
}

void Trial::fill_quantized() {
  const QuantizedCase& q = case_.quant;
  const Quantization& given = case_.options.quantization;
  const uint64_t seed = case_.seed * 8;
  const int reach = q.ties ? 3 : 255, w_centre = q.ties && tensors_.w_zero_point ? 100 : 0;
  const std::array<uint64_t, 4> odds{0, 16, 1, 8};
  x_->fill(levels(seed, case_.dtype, given.x_zero_point, reach, q.extreme, odds[case_.seed / 2 % 4]));
  w_->fill(levels(seed + 1, q.w_dtype, w_centre, reach, q.extreme, odds[case_.seed / 8 % 4]));
  if (tensors_.w_zero_point) {
    w_zero_point_.emplace(*tensors_.w_zero_point, edge_)
        .fill(levels(seed + 4, q.w_dtype, w_centre, reach, q.extreme, 8));
    tensors_.w_zero_point = w_zero_point_->view();
  }
  // Scales from the size of the sums, whose terms have a mean and a spread, keep most outputs off the clamps.
  const auto mean = [](const std::vector<double>& values) {
    return std::accumulate(values.begin(), values.end(), 0.0) / static_cast<double>(values.size());
  };
  const double terms = static_cast<double>(tensors_.w.elements()) / static_cast<double>(out_channels());
  const double term = (mean(x_->values()) - given.x_zero_point) *
                      (mean(w_->values()) - (w_zero_point_ ? mean(w_zero_point_->values()) : 0));
  const double size = std::abs(term) * terms + (q.ties ? 4 : 1e4) * std::sqrt(terms);
  if (bias_ && !case_.float32_bias) bias_->fill(noise(seed + 2, std::min(size / 2, 2e9)));
  if (!tensors_.w_scale) return;
  const double scale = (given.y_scale ? 64 * *given.y_scale : 1) / size / given.x_scale.value_or(1);
  w_scale_.emplace(*tensors_.w_scale, edge_).fill([&, next = noise(seed + 5, 0.5)] {
    return q.ties ? std::exp2(std::min(std::round(std::log2(scale) + 2 * next()), -2.0)) : scale * (1 + next());
  });
  tensors_.w_scale = w_scale_->view();
}

void Trial::reset() const {
  const double poison = is_integer(tensors_.y.dtype) ? 77 : std::nan("");
  y_->fill(case_.residual == Residual::in_place ? noise(case_.seed * 8 + 3) : [=] { return poison; });
}

::testing::AssertionResult Trial::run(const Plan& plan, const Context& context) const {
  reset();
  const GuardedBytes packed(device_, plan.info().packed_bytes, edge_);
  const GuardedBytes workspace(device_, plan.info().workspace_bytes, edge_);
  plan.pack(tensors_, packed.buffer(), context);
  plan.run(tensors_, packed.buffer(), workspace.buffer(), context);
  if (!packed.download() || !workspace.download() || !y_->fetch())
    return ::testing::AssertionFailure() << "wrote outside its buffers; " << case_;
  int64_t dirty = 0;
  if (case_.c0 != 0) {
    for_each_padding(tensors_.y, case_.options.layout, out_channels(),
                     [&](int64_t offset) { dirty += load_element(tensors_.y.dtype, y_->host(), offset) != 0; });
  }
  if (dirty == 0) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << dirty << " padding lanes are not 0; " << case_;
}

::testing::AssertionResult Trial::verify(int64_t samples) const {
  if (!y_->fetch()) return ::testing::AssertionFailure() << "wrote outside the output; " << case_;
  const Problem problem = make_defining_problem(case_.op, tensors_, case_.options);
  const auto host = [](const std::optional<GuardedTensor>& tensor) { return tensor ? tensor->host() : nullptr; };
  const reference::Inputs inputs{
      host(x_), host(w_),       host(bias_),         host(residual_),
      0,        host(w_scale_), host(w_zero_point_), upsampling_scales(case_.options, case_.x.size() - 2)};
  const reference::Deviation deviation = reference::compare(problem, inputs, y_->host(), samples);
  if (deviation.within(reference::output_precision(problem))) return ::testing::AssertionSuccess();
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
