#include "support/graph_cases.hpp"

#include <algorithm>
#include <cmath>
#include <map>
#include <numeric>
#include <random>

#include "core/integer.hpp"
#include "graph/compose.hpp"
#include "reference/graph.hpp"
#include "support/guarded.hpp"
#include "support/noise.hpp"

namespace tilefold::testing {
namespace {

using graph::Function;
using graph::Id;

class GraphDealer {
 public:
  GraphDealer(uint64_t seed, DType dtype, bool convolves) : random_(seed), dtype_(dtype), convolves_(convolves) {}

  GraphCase deal() && {
    Dims shape{any({1, 1, 2, 3}), any({1, 3, 8, 16, 24, 40})};
    for (int64_t axes = any({1, 2, 2, 3}); axes > 0; --axes)
      shape.push_back(any({1, 2, 4, 5, 6, 9}) * (shape.size() == 2 ? any({1, 4}) : 1));
    made_.push_back(input(shape));
    for (int64_t steps = 2 + below(9); steps > 0; --steps) {
      const Id id = step(below(3) == 0 ? made_[below(std::ssize(made_))] : made_.back());
      if (g_[id].elements() <= kMostElements) made_.push_back(id);
    }
    std::vector<graph::Output> outputs;
    for (const Id id : made_) {
      if (id != made_.back() && below(5) != 0) continue;
      outputs.push_back({id, below(6) == 0 ? DType::float32 : g_[id].dtype});
      if (below(2) == 0) outputs.back().strides = graph::dense_strides(g_[id].shape, any_axis(id));
    }
    return {std::move(g_), outputs};
  }

 private:
  static constexpr int64_t kMostElements = 12000;

  int64_t below(int64_t count) { return static_cast<int64_t>(random_() % count); }
  int64_t any(std::initializer_list<int64_t> values) { return values.begin()[below(std::ssize(values))]; }
  int any_axis(Id x) { return static_cast<int>(below(g_[x].shape.size())); }

  Id input(const Dims& shape) {
    const int innermost = below(2) == 0 ? shape.size() - 1 : std::min(1, shape.size() - 1);
    return g_.input(
        dtype_, shape, graph::dense_strides(shape, innermost),
        static_cast<int>(element_bytes(dtype_)) * (below(8) == 0 ? 1 : 16 / static_cast<int>(element_bytes(dtype_))));
  }

  // An earlier value of the same shape, or an input that broadcasts.
  Id partner(Id x) {
    for (const Id id : made_) {
      if (g_[id].shape == g_[x].shape && below(2) == 0) return id;
    }
    Dims shape = g_[x].shape;
    const int64_t kind = below(3);
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (kind == 0 ? axis != 1 : kind == 1 && below(2) == 0) shape[axis] = 1;
    }
    return input(shape);
  }

  Id with(Function function, Id x, float number) { return g_.apply(function, {x, g_.constant(number)}, dtype_); }

  Id pointwise(Id x) {
    const auto unary = static_cast<Function>(static_cast<int>(Function::absolute) + below(8));
    switch (below(6)) {
      case 0:
        return g_.activate(x, {static_cast<ActivationKind>(1 + below(9)), 0.2F, 0.9F}, dtype_);
      case 1:
        x = g_.activate(x, {ActivationKind::tanh}, DType::float32);
        return g_.apply(unary,
                        {unary >= Function::sqrt && unary <= Function::log1p
                             ? with(Function::add, with(Function::multiply, x, 0.3F), 0.6F)
                             : x},
                        dtype_);
      case 2:
        return g_.apply(Function::divide, {x, with(Function::add, g_.apply(Function::absolute, {partner(x)}), 1)},
                        dtype_);
      case 3:
        return g_.apply(Function::if_positive,
                        {x, x, g_.apply(Function::multiply, {x, g_.apply(Function::sin, {partner(x)})})}, dtype_);
      case 4:
        return g_.apply(below(2) == 0 ? Function::minimum : Function::maximum, {partner(x), x}, dtype_);
      default:
        return with(Function::multiply,
                    g_.apply(below(3) == 0 ? Function::subtract : Function::add, {x, partner(x)}, dtype_), 0.75F);
    }
  }

  // Splits one axis, permutes, and merges two axes again, as a pixel shuffle does.
  Id shuffle(Id x) {
    const Dims shape = g_[x].shape, order = graph::dense_strides(shape, any_axis(x));
    const int split = any_axis(x), merged = any_axis(x);
    const int64_t factor = std::gcd(shape[split], any({2, 3, 4, 8}));
    Dims extents, strides, result = shape;
    for (int axis = 0; axis < shape.size(); ++axis) {
      extents.push_back(shape[axis] / (axis == split ? factor : 1));
      strides.push_back(order[axis] * (axis == split ? factor : 1));
      if (axis == merged) extents.push_back(factor), strides.push_back(order[split]);
    }
    result[split] /= factor, result[merged] *= factor;
    return g_.reshape(g_.view(x, order, extents, strides), result);
  }

  Id slice(Id x) {
    Dims shape = g_[x].shape, strides = graph::dense_strides(shape);
    const int axis = any_axis(x), other = any_axis(x);
    const int64_t first = below(shape[axis]), step = any({1, 1, 2}), offset = first * strides[axis];
    shape[axis] = 1 + below((shape[axis] - first + step - 1) / step), strides[axis] *= step;
    if (below(3) == 0) std::swap(shape[axis], shape[other]), std::swap(strides[axis], strides[other]);
    return g_.apply(Function::copy, {g_.view(x, graph::dense_strides(g_[x].shape), shape, strides, offset)},
                    g_[x].dtype);
  }

  Id remap(Id x) {
    const int axis = below(4) == 0 ? any_axis(x) : 2 + static_cast<int>(below(g_[x].shape.size() - 2));
    const int64_t extent = g_[x].shape[axis], factor = any({2, 2, 3});
    const auto edge = static_cast<graph::Edge>(below(2) * below(4));
    const graph::Line line{2, 1 - factor, 2 * factor};
    const std::array lines{line, line};
    const int last = g_[x].shape.size() - 1;
    switch (below(6)) {
      case 0:
        return g_.remap(x, axis, extent * factor, {1, 0, factor});
      case 1:
        return g_.remap(x, axis, extent, {-1, extent - 1});
      case 2:
        return graph::interpolate(g_, x, {g_[x].shape[last - 1] * factor, g_[x].shape[last] * factor}, lines, dtype_);
      case 3:
        return graph::pool(g_, x, {{3, 1}, {factor - 1, 2}, {1, 0}, {1, 1}, below(2) == 0}, dtype_);
      default:
        return graph::pad(g_, x, axis, below(std::min<int64_t>(extent, 3)), below(std::min<int64_t>(extent, 3)), edge,
                          below(3) == 0 ? 0.5F : 0);
    }
  }

  Id concat(Id x) {
    const int axis = below(2) == 0 ? 1 : any_axis(x);
    std::vector<Id> parts{x};
    for (int64_t more = any({1, 1, 2}); more > 0; --more) {
      const Id other = partner(x);
      parts.push_back(g_[other].shape == g_[x].shape ? other : pointwise(x));
    }
    // As in a dense block: the same parts again, and what was made of them.
    if (axis == 1 && below(3) == 0)
      parts.push_back(pointwise(convolves_ ? convolve(g_.concat(parts, 1), true) : g_.concat(parts, 1)));
    return g_.concat(parts, axis);
  }

  Id norm(Id x) {
    const Dims shape = g_[x].shape;
    const unsigned all = (1U << shape.size()) - 1;
    const auto axes = static_cast<unsigned>(any({all - 3, all - 3, 2, 2, all - 1, all, 1U << (shape.size() - 1), 1}));
    const int64_t group = (axes & 2U) == 0 ? std::gcd(shape[1], any({1, 4, 8})) : 1;
    const graph::Affine affine{graph::per_channel(g_, input({shape[1]}), shape.size()), std::nullopt};
    if (below(4) == 0) return g_.statistic(x, graph::Moment::mean, axes);
    if (below(3) == 0)
      return graph::normalize(g_, x, std::nullopt, graph::mean_square(g_, x, axes), 0.5F, affine, dtype_);
    return graph::standardize(g_, x, axes, group, 0.5F, affine, dtype_);
  }

  Id convolve(Id x, bool keeps_extents = false) {
    const Dims shape = g_[x].shape;
    const bool transposed = below(4) == 0;
    const int64_t channels = below(2) == 0 ? shape[1] : any({1, 8, 16}), kernel = any({1, 3});
    Dims w = transposed ? Dims{shape[1], channels} : Dims{channels, shape[1]};
    while (w.size() < shape.size()) w.push_back(w.size() + 2 < shape.size() ? 1 : kernel);
    ConvOptions options{.stride = {keeps_extents ? 1 : any({1, 1, 2})}};
    for (int axis = 2; axis < w.size(); ++axis) options.padding.push_back(w[axis] / 2);
    const std::optional<Id> bias = below(2) == 0 ? std::optional(input({channels})) : std::nullopt;
    const Id y =
        g_.convolve(transposed ? Operator::conv_transpose : Operator::conv, x, input(w), bias, options, dtype_);
    const Id scaled = with(Function::divide, y, std::sqrt(static_cast<float>(shape[1] * kernel * kernel)));
    return below(2) == 0 ? scaled : pointwise(g_.apply(Function::add, {scaled, partner(scaled)}, dtype_));
  }

  Id step(Id x) {
    switch (below(convolves_ ? 11 : 8)) {
      case 0:
        return shuffle(x);
      case 1:
        return slice(x);
      case 2:
      case 3:
        return remap(x);
      case 4:
        return concat(x);
      case 5:
        return norm(x);
      case 6:
      case 7:
        return pointwise(x);
      default:
        return g_[x].elements() * g_[x].shape[1] < 16 * kMostElements ? convolve(x) : pointwise(x);
    }
  }

  std::mt19937_64 random_;
  DType dtype_;
  bool convolves_;
  graph::Graph g_;
  std::vector<Id> made_;
};

// Each block has guards of its own, which are checked as it is given back.
class GuardedHost final : public RunHost {
 public:
  GuardedHost(const Runner& runner, Device device) : runner_(runner), device_(device) {
    for (const graph::Place& place : runner.schedule().outputs) {
      TensorDesc desc(place.dtype, place.shape, MemoryFormat::channels_first, device);
      desc.strides = place.strides;
      outputs.push_back(std::make_unique<GuardedTensor>(desc, Edge::start));
      outputs.back()->upload();
    }
  }

  void* take(int block) override {
    peak_bytes = std::max(peak_bytes, held_bytes_ += runner_.memory().block_bytes[block]);
    if (const auto output = static_cast<size_t>(block - runner_.schedule().inputs); output < outputs.size())
      return outputs[output]->view().data;
    const auto bytes = static_cast<size_t>(runner_.memory().block_bytes[block] + 15) / 16 * 16;
    const auto& memory = blocks_[block] = std::make_unique<GuardedBytes>(device_, bytes, Edge::end);
    memory->upload();
    return memory->buffer().data;
  }

  void give_back(int block) override {
    if (block < runner_.schedule().inputs) return;
    held_bytes_ -= runner_.memory().block_bytes[block];
    intact = blocks_.at(block)->download() && intact;
    blocks_.erase(block);
  }

  Kept kept(int /*weights*/, int /*bias*/) override { throw std::logic_error("nothing is frozen"); }

  std::vector<std::unique_ptr<GuardedTensor>> outputs;
  bool intact = true;
  int64_t peak_bytes = 0;

 private:
  const Runner& runner_;
  Device device_;
  int64_t held_bytes_ = 0;
  std::map<int, std::unique_ptr<GuardedBytes>> blocks_;
};

}  // namespace

GraphCase random_graph(uint64_t seed, DType dtype, bool convolves) {
  return GraphDealer(seed, dtype, convolves).deal();
}

::testing::AssertionResult runs_right(const GraphCase& c, Device device, double bound, double centre) {
  return runs_right(c, Runner(graph::make_schedule(c.graph, c.outputs), device, {}), bound, centre);
}

::testing::AssertionResult runs_right(const GraphCase& c, const Runner& runner, double bound, double centre) {
  const Device device = runner.device();
  std::vector<std::unique_ptr<GuardedTensor>> inputs;
  std::vector<const void*> on_host, on_device;
  for (Id id = 0; id < c.graph.size(); ++id) {
    const graph::Node& node = c.graph[id];
    const auto* input = node.as<graph::Input>();
    if (input == nullptr) continue;
    const int64_t skipped = input->alignment < 16 ? 1 : 0, shift = skipped * input->alignment;
    inputs.push_back(std::make_unique<GuardedTensor>(
        TensorDesc(node.dtype, {node.elements() + skipped}, MemoryFormat::channels_first, device), Edge::start));
    inputs.back()->fill(noise(id, 1, centre));
    on_host.push_back(static_cast<char*>(inputs.back()->host()) + shift);
    on_device.push_back(static_cast<char*>(inputs.back()->view().data) + shift);
  }
  GuardedHost host(runner, device);
  const GuardedBytes arena(Device{}, round_up(runner.memory().arena_bytes, 16), Edge::end);
  Runner::Progress progress{.arena = Memory(arena.buffer(), [](void*) {})};
  // As if the inputs came one by one.
  for (size_t count = 1; count <= on_device.size(); ++count) runner.run({on_device.data(), count}, host, {}, progress);
  if (host.peak_bytes > runner.memory().peak_bytes)
    return ::testing::AssertionFailure() << "took " << host.peak_bytes << " bytes, not " << runner.memory().peak_bytes;
  const std::vector<std::vector<double>> wanted = reference::evaluate(c.graph, on_host);
  for (size_t i = 0; i < c.outputs.size(); ++i) {
    if (!host.outputs[i]->fetch() || !host.intact) return ::testing::AssertionFailure() << "wrote outside its memory";
    const std::vector<double>&want = wanted[c.outputs[i].node], got = host.outputs[i]->values();
    double largest = 1;
    for (const double value : want) largest = std::max(largest, std::fabs(value));
    for (size_t at = 0; at < want.size(); ++at) {
      if (!(std::fabs(got[at] - want[at]) <= bound * largest))
        return ::testing::AssertionFailure()
               << "element " << at << " of output " << i << " is " << got[at] << ", not " << want[at];
    }
  }
  return ::testing::AssertionSuccess();
}

}  // namespace tilefold::testing
