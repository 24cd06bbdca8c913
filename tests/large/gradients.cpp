// The backward pass past every limit. A weight gradient over a whole large image would take the reference minutes, so
// there dy is 0 but for some sampled elements, the last included.
#include <set>

#include "core/element.hpp"
#include "core/quantization.hpp"
#include "cuda/runtime/chip.hpp"
#include "dispatch/backends.hpp"
#include "large/large.hpp"
#include "measure/measuring.hpp"
#include "reference/check.hpp"
#include "tilefold/backward.hpp"

namespace tilefold::testing {
namespace {

using namespace measuring;
using reference::Sample;

TensorView writable(const ConstTensorView& view) { return {const_cast<void*>(view.data), view}; }

// Tensors without addresses, on the way to having them.
struct Operands {
  Operands(const Case& c, Device device) : forward(describe(c, device)), p(make_problem(c.op, forward, c.options)) {}

  [[nodiscard]] BackwardTensors read() const { return {.x = forward.x, .w = forward.w, .dy = forward.y}; }
  [[nodiscard]] BackwardTensors for_input() const {
    BackwardTensors tensors = read();
    tensors.dx = writable(forward.x);
    return tensors;
  }
  [[nodiscard]] BackwardTensors for_weights() const {
    BackwardTensors tensors = read();
    tensors.dw = writable(forward.w);
    tensors.dbias = writable(*forward.bias);
    return tensors;
  }
  // dy stands for the saved output too.
  [[nodiscard]] BackwardTensors for_residual() const {
    BackwardTensors tensors = read();
    tensors.y = tensors.dy;
    tensors.dresidual = forward.y;
    return tensors;
  }

  ConvTensors forward;
  Problem p;
};

Memory allocate_poisoned(TensorView& view) {
  Memory memory(view.device, bytes_of(view));
  poison(view.device, memory.buffer());
  view.data = memory.data();
  return memory;
}

void run(const BackwardPlan& plan, const BackwardTensors& tensors) {
  const Memory workspace(tensors.dy.device, plan.workspace_bytes());
  plan.run(tensors, workspace.buffer());
  fetch_element(tensors.dy, 0);  // waits, ahead of the workspace's release
}

void expect_samples(const std::vector<Sample>& samples, const ConstTensorView& tensor, Precision precision,
                    const std::string& what) {
  const auto deviation = reference::compare(samples, [&](int64_t offset) { return fetch_element(tensor, offset); });
  EXPECT_TRUE(deviation.within(precision)) << what << ": error " << deviation.norm << ", worst " << deviation.worst;
}

void expect_input_gradient(const Operands& operands, const BackwardPlan& plan) {
  // The other operator, from dy to dx.
  Problem q = operands.p;
  q.transposed = !q.transposed;
  q.w.has_bias = false;
  std::swap(q.x, q.y);
  std::swap(q.in_channels, q.out_channels);
  std::swap(q.w.in_stride, q.w.out_stride);
  for (Axis& axis : q.axes) std::swap(axis.in, axis.out);
  const int64_t terms = q.in_channels * q.taps();

  BackwardTensors t = operands.for_input();
  Memory dy, w;
  const Bytes dy_block = randomise(t.dy, dy, 1, 1, 2), w_block = randomise(t.w, w, 1, 2, 2 / std::sqrt(terms));
  const Memory dx = allocate_poisoned(*t.dx);
  run(plan, t);
  const int64_t count = std::clamp(kReferenceMultiplies / terms, int64_t{64}, kMostGpuSamples);
  expect_samples(reference::draw_samples(q, {dy_block.data(), w_block.data(), nullptr, nullptr, kPeriod}, count), *t.dx,
                 q.precision, "dx by " + plan.input_gradient()->name);
}

// The input position that a tap brings to an output position, if there is one.
std::optional<Index3> source_of(const Problem& p, const Index3& at, const Index3& tap) {
  Index3 from{};
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = p.axes[i];
    const int64_t shift = tap[i] * axis.dilation - axis.pad;
    if (p.transposed && (at[i] - shift) % axis.stride != 0) return std::nullopt;
    from[i] = p.transposed ? (at[i] - shift) / axis.stride : at[i] * axis.stride + shift;
    if (from[i] < 0 || from[i] >= axis.in) return std::nullopt;
  }
  return from;
}

void expect_weight_gradients(const Operands& operands, const std::vector<BackwardPlan>& plans) {
  const Problem& p = operands.p;
  BackwardTensors t = operands.for_weights();
  Memory x, dy;
  const Bytes x_block = randomise(t.x, x, 1, 1, 2);
  randomise(t.dy, dy, 1, 2, 0);
  const Dims shape{p.batch, p.groups * p.out_channels, p.axes[0].out, p.axes[1].out, p.axes[2].out};
  std::vector<Dims> ones = reference::sample_indices(shape, kFewestSamples);
  const auto offset = [&](const Dims& at) { return p.y.offset(at[0], at[1], {at[2], at[3], at[4]}); };
  std::sort(ones.begin(), ones.end(), [&](const Dims& a, const Dims& b) { return offset(a) < offset(b); });
  ones.erase(std::unique(ones.begin(), ones.end()), ones.end());
  double one = 0;
  store_element(t.dy.dtype, &one, 0, 1);
  const size_t size = element_bytes(t.dy.dtype);
  for (const Dims& at : ones) copy_memory(p.device, static_cast<char*>(dy.data()) + offset(at) * size, &one, size);

  // For each such element, one weight of its channel.
  const std::vector<Dims> weights = reference::sample_indices(
      {p.in_channels, p.axes[0].kernel, p.axes[1].kernel, p.axes[2].kernel}, std::ssize(ones));
  std::vector<Sample> dw_samples, dbias_samples;
  for (size_t i = 0; i < ones.size(); ++i) {
    const Dims& weight = weights[i % weights.size()];
    const Index3 tap{weight[1], weight[2], weight[3]};
    const int64_t channel = ones[i][1], group = channel / p.out_channels;
    Sample &dw = dw_samples.emplace_back(), &dbias = dbias_samples.emplace_back();
    dw.offset = p.w.offset(group, channel % p.out_channels, weight[0], tap);
    dbias.offset = channel;
    for (const Dims& at : ones) {
      if (at[1] != channel) continue;
      ++dbias.expected;
      if (const auto from = source_of(p, {at[2], at[3], at[4]}, tap)) {
        const int64_t x_at = p.x.offset(at[0], group * p.in_channels + weight[0], *from);
        dw.expected += load_element(p.x.dtype, x_block.data(), x_at % kPeriod);
      }
    }
  }
  for (const BackwardPlan& plan : plans) {
    const Memory dw = allocate_poisoned(*t.dw), dbias = allocate_poisoned(*t.dbias);
    run(plan, t);
    expect_samples(dw_samples, *t.dw, p.precision, "dw by " + plan.weight_gradient()->name);
    expect_samples(dbias_samples, *t.dbias, p.precision, "dbias");
  }
}

void expect_slope(const Operands& operands, const BackwardPlan& plan) {
  BackwardTensors t = operands.for_residual();
  Memory dy;
  const Bytes block = randomise(t.dy, dy, 1, 1, 2);
  t.y = t.dy;
  const Memory dresidual = allocate_poisoned(*t.dresidual);
  run(plan, t);
  std::vector<Sample> samples;
  for (const Dims& at : reference::sample_indices(t.dy.shape, kMostGpuSamples)) {
    const int64_t offset = offset_of(t.dy, at);
    samples.push_back({offset, std::max(load_element(t.dy.dtype, block.data(), offset % kPeriod), 0.0)});
  }
  expect_samples(samples, *t.dresidual, operands.p.precision, "dresidual");
}

bool takes(Case c, Device device, const std::string& algorithm) {
  c.options.algorithm = algorithm;
  try {
    BackwardPlan(c.op, Operands(c, device).for_weights(), c.options);
  } catch (const Error& error) {
    if (error.code() == ErrorCode::unsupported) return false;
    throw;
  }
  return true;
}

}  // namespace

Check gradient_check(Tier tier, std::string name, const Case& c, Device device, const std::vector<std::string>& pins) {
  const Operands operands(c, device);
  ConvOptions options = c.options, rectified = c.options;
  rectified.activation = {ActivationKind::relu};
  const BackwardPlan input(c.op, operands.for_input(), options), slope(c.op, operands.for_residual(), rectified);
  std::vector<BackwardPlan> weights;
  for (const std::string& pin : pins) {
    options.algorithm = pin;
    weights.emplace_back(c.op, operands.for_weights(), options);
  }
  const size_t y_bytes = bytes_of(operands.forward.y);
  Check check{tier, std::move(name), y_bytes + std::max(y_bytes, bytes_of(operands.forward.x)), [=] {
                expect_input_gradient(operands, input);
                expect_weight_gradients(operands, weights);
                expect_slope(operands, slope);
              }};
  check.compiles = {[=] { input.compile(); }, [=] { slope.compile(); }};
  for (const BackwardPlan& plan : weights) check.compiles.emplace_back([=] { plan.compile(); });
  return check;
}

void add_gradients(Checks& checks, Device device) {
  const bool on_gpu = device.kind == DeviceKind::cuda;
  for (const Family& family : families(device)) {
    if (is_8_bit(family.forms[0].first)) continue;
    // The CPU's last resort is the reference, and a GPU's would need minutes for a slow layer.
    std::set<std::string> waiting;
    for (const WeightGradientAlgorithm& algorithm : algorithms_for<WeightGradientKernel>(device.kind)) {
      if (!algorithm.last_resort || (on_gpu && family.tier == Tier::quick)) waiting.insert(algorithm.name);
    }
    if (on_gpu) waiting.erase(cuda::chip_of(target_for(device)).has(cuda::kWgmma) ? "wgrad:mma" : "wgrad:wgmma");
    auto forms = family.forms;
    if (waiting.contains("wgrad:bf16")) forms.emplace_back(DType::bfloat16, forms[0].second);
    for (const auto& [dtype, layout] : forms) {
      if (is_8_bit(dtype)) continue;
      for (const auto& [kind, layer] : family.layers) {
        Case c = recast(layer, dtype, layout);
        if (on_gpu && dtype == DType::float32) c.options.precision = Precision::tf32;
        if (on_gpu && dtype == DType::float32 && !cuda::has_tensor_cores(target_for(device), cuda::kTFloat32))
          waiting.erase("wgrad:mma");
        // On the CPU each algorithm gets one layer, of a kind that suits it.
        std::vector<std::string> pins;
        for (const WeightGradientAlgorithm& algorithm : algorithms_for<WeightGradientKernel>(device.kind)) {
          const std::string& name = algorithm.name;
          const bool suits = on_gpu || (kind != "pointwise" && (kind == "depthwise") == name.ends_with("depthwise"));
          if (!suits || !(waiting.contains(name) || (on_gpu && !algorithm.last_resort)) || !takes(c, device, name))
            continue;
          waiting.erase(pins.emplace_back(name));
        }
        const std::string name = cat(family.name, '_', kind, '_', dtype, '_', name_of(layout), "_gradients");
        if (!pins.empty()) checks.push_back(gradient_check(family.tier, name, c, device, pins));
      }
    }
    checks.push_back({Tier::quick, family.name + "_has_a_layer_for_every_weight_gradient", 0,
                      [waiting] { EXPECT_EQ(waiting, std::set<std::string>()); }});
  }
}

}  // namespace tilefold::testing
