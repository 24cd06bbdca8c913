#include "support/locality.hpp"

#include <algorithm>
#include <cmath>
#include <limits>

#include "core/integer.hpp"
#include "core/upsampling.hpp"
#include "dispatch/backends.hpp"
#include "reference/check.hpp"
#include "support/noise.hpp"

namespace tilefold::testing {
namespace {

constexpr double kInfinity = std::numeric_limits<double>::infinity();

Case plain_case(Case c, LocalPass pass) {
  c.residual = Residual::none;
  c.float32_bias = false;
  c.w_scale = Per::nothing;
  c.options.activation = {};
  c.options.output_scale = 1;
  if (pass != LocalPass::forward) c.options.input_activation = {}, c.bias = false;
  return c;
}

bool has_fp16_range(const Problem& p) { return p.x.dtype == DType::float16 || p.precision == Precision::mixed; }

Index3 extents(const Problem& p, int64_t Axis::*extent) {
  return {p.axes[0].*extent, p.axes[1].*extent, p.axes[2].*extent};
}

int64_t count_of(const Index3& extent) { return extent[0] * extent[1] * extent[2]; }

Index3 index_of(int64_t flat, const Index3& extent) {
  return {flat / extent[2] / extent[1], flat / extent[2] % extent[1], flat % extent[2]};
}

// The layer that gives the input gradient.
Problem reversed(Problem p) {
  p.transposed = !p.transposed;
  std::swap(p.in_channels, p.out_channels);
  for (Axis& axis : p.axes) std::swap(axis.in, axis.out);
  return p;
}

// Calls `visit(tap, pixel of x)` for each tap of an output's filter. The pixel is -1 in the padding.
template <class Visit>
void for_each_tap(const Problem& p, const Index3& scales, int64_t output, Visit visit) {
  const Index3 out = index_of(output, extents(p, &Axis::out));
  for (int64_t tap = 0; tap < p.taps(); ++tap) {
    const Index3 j = index_of(tap, extents(p, &Axis::kernel));
    int64_t pixel = 0;
    bool lands = true, inside = true;
    for (int i = 0; i < kAxes; ++i) {
      const Axis& a = p.axes[i];
      const int64_t shift = j[i] * a.dilation - a.pad;
      const int64_t at = p.transposed ? floor_div(out[i] - shift, a.stride) : out[i] * a.stride + shift;
      lands = lands && (!p.transposed || (out[i] - shift) % a.stride == 0);
      inside = inside && at >= 0 && at < a.in;
      pixel = pixel * (a.in / scales[i]) + at / scales[i];
    }
    if (lands) visit(tap, inside ? pixel : -1);
  }
}

std::vector<bool> draw_region(uint64_t seed, const Index3& extent) {
  std::mt19937_64 random(seed);
  const auto below = [&](int64_t end) { return static_cast<int64_t>(random() % end); };
  const int64_t kind = below(4), cut = below(extent[2]);
  std::vector<bool> region(count_of(extent));
  for (int64_t box = 0; box < (kind < 2 ? 1 + kind : 1); ++box) {
    Index3 first{}, end{};
    for (int i = 0; i < kAxes; ++i) first[i] = below(extent[i]), end[i] = first[i] + 1 + below(extent[i] / 2 + 1);
    for (int64_t pixel = 0; pixel < std::ssize(region); ++pixel) {
      const Index3 at = index_of(pixel, extent);
      const auto within = [&](int i) { return at[i] >= first[i] && at[i] < end[i]; };
      if (kind < 2 ? within(0) && within(1) && within(2) : kind == 2 ? below(40) == 0 : at[2] >= cut)
        region[pixel] = true;
    }
  }
  return region;
}

// What becomes of a value within the region.
double damaged(Damage damage, double value, bool first_channel, uint64_t turn, bool narrow) {
  constexpr std::array kFactors{3.0, 10.0, 30.0, 1000.0}, kSentinels{-9999.0, 1e9, -1e20, -3.3e38};
  const double sentinel = kSentinels[narrow ? 0 : turn % 4];
  switch (damage) {
    case Damage::faint:
      return value / kFactors[turn % (narrow ? 3 : 4)];
    case Damage::loud:
      return value * kFactors[turn % 4];
    case Damage::sentinel:
      return sentinel;
    case Damage::nan:
      return first_channel || turn % 2 == 0 ? std::nan("") : value;
    case Damage::infinity:
      return first_channel ? (turn % 2 == 0 ? kInfinity : -kInfinity) : value;
    case Damage::huge_channel:
      return first_channel ? sentinel : value;
    case Damage::zero_channel:
      return first_channel ? 0 : value;
    default:
      return 0;
  }
}

template <class Change>
void rewrite(const GuardedTensor& tensor, Change change) {
  tensor.fill([&, values = tensor.values(), i = int64_t{-1}]() mutable { return ++i, change(i, values[i]); });
}

// The channels of x and y that an element of w joins, counted over all groups.
std::pair<int64_t, int64_t> channels_of(const Problem& p, int64_t element) {
  const int64_t pair = element / p.taps(), inner = p.transposed ? p.out_channels : p.in_channels;
  const int64_t first = pair / inner, second = pair / (p.in_channels * p.out_channels) * inner + pair % inner;
  return p.transposed ? std::pair(first, second) : std::pair(second, first);
}

}  // namespace

LocalityTrial::LocalityTrial(const Case& c, LocalPass pass, Damage damage, Device device)
    : case_(plain_case(c, pass)),
      pass_(pass),
      damage_(damage),
      tensors_(describe(case_, device)),
      problem_(make_defining_problem(c.op, tensors_, case_.options)) {
  const auto make = [&](std::optional<GuardedTensor>& slot, const TensorDesc& desc, uint64_t salt, double scale,
                        double centre) {
    slot.emplace(desc, c.seed % 2 == 0 ? Edge::end : Edge::start).fill(noise(c.seed * 8 + salt, scale, centre));
    return slot->view();
  };
  // A relative bound says little of a handful of sums that may cancel, so their terms get one sign.
  const double centre = pass == LocalPass::weight_gradient && tensors_.w.elements() < 128 ? 1 : 0;
  const double dy_scale = pass == LocalPass::weight_gradient ? 0.125 : 1;
  tensors_.x = make(x_, tensors_.x, 0, 1, centre);
  tensors_.w = make(w_, tensors_.w, 1, 1 / std::sqrt(static_cast<double>(problem_.taps() * problem_.in_channels)), 0);
  tensors_.y = make(y_, tensors_.y, 2, dy_scale, centre * dy_scale);
  if (case_.bias) tensors_.bias = make(bias_, *tensors_.bias, 3, c.seed % 3 == 0 ? 1 : 1e-3, 0);

  const bool backwards = pass == LocalPass::input_gradient;
  if (backwards) problem_ = reversed(problem_);
  const GuardedTensor& source = backwards ? *y_ : *x_;
  const Dims shape = source.view().shape;
  Index3 extent{1, 1, 1};
  for (int i = 2; i < shape.size(); ++i) extent[kAxes + i - shape.size()] = shape[i];
  const std::vector<bool> region = draw_region(c.seed, extent);
  rewrite(source, [&](int64_t i, double value) {
    if (!region[i % count_of(extent)]) return damage == Damage::non_negative ? std::max(value, 0.0) : value;
    return damaged(damage, value, i / count_of(extent) % shape[1] == 0, c.seed / kDamages, has_fp16_range(problem_));
  });
  if (pass == LocalPass::weight_gradient) {
    expect_weight_gradient(region);
    return;
  }
  rewrite(*w_, [&, random = std::mt19937_64(c.seed)](int64_t i, double value) mutable {
    const auto [in, out] = channels_of(problem_, i);
    if (damage == Damage::non_negative) return random() % 4 == 0 ? std::abs(value) : 0;
    return damage == Damage::zero_channel && out % 2 == 0 && in % problem_.in_channels != 0 ? 0 : value;
  });
  expect_outputs();
}

void LocalityTrial::expect_outputs() {
  const Problem& p = problem_;
  const Index3 scales = upsampling_scales(case_.options, case_.x.size() - 2);
  std::vector<double> x = (pass_ == LocalPass::forward ? x_ : y_)->values();
  for (double& value : x) value = reference::activate(p.prologue.activation, value);
  const std::vector<double> w = w_->values(), bias = bias_ ? bias_->values() : std::vector<double>();
  const int64_t in_pixels = p.in_pixels() / count_of(scales), outs = p.groups * p.out_channels;
  const int64_t w_step = p.taps() * (p.transposed ? p.out_channels : 1);
  // Half of float16's least step, which no result can be nearer than.
  const double bound = reference::error_bound(p.precision), grain = p.y.dtype == DType::float16 ? 0x1p-25 : 0;
  const double largest = has_fp16_range(p) ? 6e4 : 1e38;
  expected_.resize(p.batch * outs * p.out_pixels());
  for (int64_t output = 0; output < p.out_pixels(); ++output) {
    std::vector<std::pair<int64_t, int64_t>> taps;
    for_each_tap(p, scales, output, [&](int64_t tap, int64_t pixel) { taps.emplace_back(tap, pixel); });
    for (int64_t plane = 0; plane < p.batch * outs; ++plane) {
      const int64_t out = plane % outs, group = out / p.out_channels;
      const double* filter = &w[p.taps() * (p.transposed ? group * p.in_channels * p.out_channels + out % p.out_channels
                                                         : out * p.in_channels)];
      const double* image = &x[(plane / outs * p.groups + group) * p.in_channels * in_pixels];
      double sum = 0, weights = 0, peak = 0, least = 0;
      Expected& e = expected_[plane * p.out_pixels() + output];
      for (int64_t in = 0; in < p.in_channels; ++in) {
        for (const auto& [tap, pixel] : taps) {
          const double weight = filter[in * w_step + tap], value = pixel < 0 ? 0 : image[in * in_pixels + pixel];
          sum += weight * value;
          weights += std::abs(weight);
          peak = std::max(peak, std::abs(value));
          least = std::min({least, weight, value});
          e.reads_nan = e.reads_nan || std::isnan(value);
        }
      }
      const double own_bias = bias_ ? bias[out] : 0;
      e.value = sum + own_bias;
      e.allowed = peak == 0 ? 0 : bound * (weights * peak + std::abs(own_bias)) + grain;
      if (!(weights * peak < largest)) e.allowed = kInfinity;  // its own sum may overflow
      e.least = least == 0 ? own_bias : -kInfinity;
    }
  }
}

// dy is zero wherever it meets the region: in every channel, or in every other one, whose gradients alone are then held
// to the bound. Beside a non-finite x, the other channels of x are.
void LocalityTrial::expect_weight_gradient(const std::vector<bool>& region) {
  const Problem& p = problem_;
  const bool finite = damage_ != Damage::nan && damage_ != Damage::infinity;
  const int64_t masked_step = damage_ != Damage::loud && case_.seed % 5 < 2 ? 2 : 1;
  std::vector<bool> meets(p.out_pixels());
  for (int64_t output = 0; output < p.out_pixels(); ++output) {
    for_each_tap(p, {1, 1, 1}, output, [&](int64_t, int64_t pixel) {
      if (pixel >= 0 && region[pixel]) meets[output] = true;
    });
  }
  rewrite(*y_, [&](int64_t i, double value) {
    const int64_t channel = i / p.out_pixels() % (p.groups * p.out_channels);
    return meets[i % p.out_pixels()] && channel % masked_step == 0 ? 0 : value;
  });
  std::vector<double> x = x_->values(), dy = y_->values(), dw(tensors_.w.elements());
  const auto in_double = [](std::vector<double>& values, const TensorDesc& like) {
    return TensorView{values.data(), {DType::float64, like.shape}};
  };
  ConvOptions options = case_.options;
  options.algorithm.clear();
  options.precision = Precision::automatic;
  (case_.op == Operator::conv ? conv_backward : conv_transpose_backward)({.x = in_double(x, tensors_.x),
                                                                          .w = in_double(dw, tensors_.w),
                                                                          .dy = in_double(dy, tensors_.y),
                                                                          .dw = in_double(dw, tensors_.w)},
                                                                         options, {});
  const bool in_all = damage_ == Damage::nan && case_.seed / kDamages % 2 == 0;
  for (int64_t i = 0; i < std::ssize(dw); ++i) {
    const auto [in, out] = channels_of(p, i);
    expected_.push_back({.value = dw[i]});
    held_.push_back(finite ? out % masked_step == 0 : in > 0 && !in_all);
  }
}

BackwardTensors LocalityTrial::backward_tensors() const {
  BackwardTensors tensors{.x = tensors_.x, .w = tensors_.w, .dy = tensors_.y};
  (pass_ == LocalPass::input_gradient ? tensors.dx : tensors.dw) = result().view();
  // What a pass does not read may have no address.
  (pass_ == LocalPass::input_gradient ? tensors.x : tensors.w).data = nullptr;
  return tensors;
}

const GuardedTensor& LocalityTrial::result() const {
  return pass_ == LocalPass::forward ? *y_ : pass_ == LocalPass::input_gradient ? *x_ : *w_;
}

::testing::AssertionResult LocalityTrial::verify() const {
  const auto failure = [&] {
    return ::testing::AssertionFailure() << "pass " << static_cast<int>(pass_) << " with damage "
                                         << static_cast<int>(damage_) << " of " << case_ << ": ";
  };
  if (!result().fetch()) return failure() << "wrote outside its result";
  const std::vector<double> values = result().values();
  std::vector<reference::Sample> samples;
  for (int64_t i = 0; i < std::ssize(values); ++i) {
    const Expected& e = expected_[i];
    const double value = values[i];
    bool right = true;
    if (!std::isfinite(e.value)) {
      right = e.reads_nan ? std::isnan(value) : !std::isfinite(value);
    } else if (pass_ == LocalPass::weight_gradient) {
      if (held_[i]) samples.push_back({i, e.value});
    } else if (e.allowed < kInfinity) {
      right = std::abs(value - e.value) <= e.allowed && value >= e.least;
    }
    if (!right)
      return failure() << "element " << i << " is " << value << ", not " << e.value << " within " << e.allowed;
  }
  if (samples.empty()) return ::testing::AssertionSuccess();
  const reference::Deviation deviation = reference::compare(samples, [&](int64_t at) { return values[at]; });
  if (deviation.within(problem_.precision)) return ::testing::AssertionSuccess();
  return failure() << "error " << deviation.norm << ", worst " << deviation.worst;
}

::testing::AssertionResult LocalityTrial::passes(const std::string& algorithm, const Context& context) const {
  ConvOptions options = case_.options;
  options.algorithm = algorithm;
  const Device device = tensors_.x.device;
  result().fill([] { return 77; });
  AlgorithmInfo info;
  ::testing::AssertionResult verdict = ::testing::AssertionSuccess();
  if (pass_ == LocalPass::forward) {
    const Plan plan(case_.op, tensors_, options, context);
    info = plan.info();
    const GuardedBytes packed(device, info.packed_bytes, Edge::end), workspace(device, info.workspace_bytes, Edge::end);
    plan.pack(tensors_, packed.buffer(), context);
    plan.run(tensors_, packed.buffer(), workspace.buffer(), context);
    verdict = verify();
  } else {
    const BackwardPlan plan(case_.op, backward_tensors(), options, context);
    info = (pass_ == LocalPass::input_gradient ? plan.input_gradient() : plan.weight_gradient()).value();
    const GuardedBytes workspace(device, plan.workspace_bytes(), Edge::end);
    plan.run(backward_tensors(), workspace.buffer(), context);
    verdict = verify();
  }
  return verdict << "; " << info.name << ": " << info.detail;
}

std::vector<std::string> LocalityTrial::algorithms() const {
  std::vector<std::string> names;
  if (pass_ == LocalPass::weight_gradient) {
    for (const auto& algorithm : algorithms_for<WeightGradientKernel>(tensors_.x.device.kind))
      names.push_back(algorithm.name);
  } else {
    for (const auto& algorithm : algorithms_for(tensors_.x.device.kind)) names.push_back(algorithm.name);
  }
  std::erase_if(names, [&](const std::string& name) {
    ConvOptions options = case_.options;
    options.algorithm = name;
    try {
      if (pass_ == LocalPass::forward) return Plan(case_.op, tensors_, options), false;
      return BackwardPlan(case_.op, backward_tensors(), options), false;
    } catch (const Error& error) {
      if (error.code() != ErrorCode::unsupported) throw;
      return true;
    }
  });
  return names;
}

::testing::AssertionResult keeps_locality(const Case& c, Device device, std::map<std::string, int>& runs) {
  for (const LocalPass pass : {LocalPass::forward, LocalPass::input_gradient, LocalPass::weight_gradient}) {
    if (pass != LocalPass::forward && upsamples(c.options)) break;
    const LocalityTrial trial(c, pass, static_cast<Damage>(c.seed % kDamages), device);
    for (const std::string& name : trial.algorithms()) {
      if (::testing::AssertionResult result = trial.passes(name); !result) return result;
      ++runs[name];
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace tilefold::testing
