#include "graph/decoder_cases.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>
#include <random>

#include "graph/compose.hpp"

namespace tilefold::testing {

using graph::Function;
using graph::Id;

Id Layers::input(const Dims& shape, bool channels_last) {
  return graph.input(dtype_, shape, graph::dense_strides(shape, channels_last ? std::optional(1) : std::nullopt));
}

Id Layers::conv(Id x, int64_t channels, const Dims& kernel, const ConvOptions& options, Operator op) {
  const Dims shape = graph[x].shape;
  Dims w = op == Operator::conv ? Dims{channels, shape[1] / options.groups} : Dims{shape[1], channels / options.groups};
  while (w.size() < shape.size()) w.push_back(kernel[std::min(w.size() - 2, kernel.size() - 1)]);
  const Id weights = input(w), bias = input({channels}), y = graph.convolve(op, x, weights, bias, options, dtype_);
  const float terms = static_cast<float>(graph[weights].elements()) / static_cast<float>(channels);
  return graph.apply(Function::multiply, {y, graph.constant(1.5F / std::sqrt(terms + 1))}, dtype_);
}

Id Layers::same(Id x, int64_t channels, graph::Edge edge, int64_t dilation) {
  if (edge == graph::Edge::fill) return conv(x, channels, {3}, {.padding = {dilation}, .dilation = {dilation}});
  for (int axis = graph[x].shape.size() - 1; axis >= 2; --axis)
    x = graph::pad(graph, x, axis, dilation, dilation, graph[x].shape[axis] > dilation ? edge : graph::Edge::replicate,
                   0);
  return conv(x, channels, {3}, {.dilation = {dilation}});
}

Id Layers::group_norm(Id x) {
  const Dims shape = graph[x].shape;
  const graph::Affine affine{graph::per_channel(graph, input({shape[1]}), shape.size()), std::nullopt};
  return graph::standardize(graph, x, (1U << shape.size()) - 4, std::gcd<int64_t>(shape[1], 2), 0.1F, affine, dtype_);
}

Id Layers::residual_block(Id x, bool norms, graph::Edge edge) {
  Id y = x;
  for (int layer = 0; layer < 2; ++layer) {
    y = graph.activate(norms ? group_norm(y) : y, {norms ? ActivationKind::silu : ActivationKind::leaky_relu, 0.2F},
                       dtype_);
    y = same(y, graph[x].shape[1], edge);
  }
  return graph.apply(Function::add, {y, x}, dtype_);
}

Id Layers::upsample(Id x, int64_t factor) {
  for (int axis = std::max(2, graph[x].shape.size() - 2); axis < graph[x].shape.size(); ++axis)
    x = graph.remap(x, axis, graph[x].shape[axis] * factor, {1, 0, factor});
  return x;
}

Id Layers::shuffle(Id x, int axis, int64_t factor) {
  Dims shape = graph[x].shape, extents, strides;
  const Dims dense = graph::dense_strides(shape);
  shape[1] /= factor;
  for (int each = 0; each < shape.size(); ++each) {
    extents.push_back(shape[each]), strides.push_back(dense[each] * (each == 1 ? factor : 1));
    if (each == axis) extents.push_back(factor), strides.push_back(dense[1]);
  }
  shape[axis] *= factor;
  return graph.reshape(graph.view(x, dense, extents, strides), shape);
}

namespace {

class DecoderDealer {
 public:
  DecoderDealer(uint64_t seed, DType dtype) : random_(seed), dtype_(dtype), layers_(dtype), g_(layers_.graph) {}

  GraphCase deal() && {
    const int64_t rank = any({1, 1, 2, 2, 3});
    Dims shape{any({1, 1, 2, 3}), any({2, 4, 8})};
    while (shape.size() < rank + 2)
      shape.push_back(rank == 1 ? 9 + below(60) : rank == 2 ? 4 + below(10) : 2 + below(5));
    Id x = layers_.input(shape, below(2) == 0);
    std::vector<graph::Output> outputs;
    for (int64_t steps = 2 + below(5); steps > 0; --steps) {
      const Id y = step(x);
      if (g_[y].elements() > kMostElements) continue;
      x = y;
      // As a causal decoder keeps its last frame.
      const int64_t frames = g_[x].shape[2];
      if (below(8) == 0)
        outputs.push_back({g_.apply(Function::copy, {g_.remap(x, 2, 1, {1, frames - 1})}, dtype_), dtype_});
    }
    outputs.push_back({x, dtype_, graph::dense_strides(g_[x].shape, below(2) == 0 ? 1 : g_[x].shape.size() - 1)});
    return {g_, outputs};
  }

 private:
  static constexpr int64_t kMostElements = 6000;

  int64_t below(int64_t count) { return static_cast<int64_t>(random_() % count); }
  int64_t any(std::initializer_list<int64_t> values) { return values.begin()[below(std::ssize(values))]; }
  graph::Edge any_edge() { return static_cast<graph::Edge>(below(4)); }

  // Windows may be shorter than the stride, and padding longer than the window.
  Id odd_convolution(Id x) {
    const Dims shape = g_[x].shape;
    const Operator op = below(2) == 0 ? Operator::conv : Operator::conv_transpose;
    ConvOptions options{.groups = std::gcd(shape[1], any({1, 1, 2}))};
    Dims kernel;
    for (int axis = 2; axis < shape.size(); ++axis) {
      kernel.push_back(1 + below(shape.size() == 3 ? 7 : 3));
      const int64_t stride = any({1, 2, 2, 3}), dilation = any({1, 1, 2, 3}),
                    window = (kernel[axis - 2] - 1) * dilation + 1;
      options.stride.push_back(stride), options.dilation.push_back(dilation);
      if (op == Operator::conv) {
        options.padding.push_back(below(window + 2) + std::max<int64_t>(window - shape[axis], 0));
        options.padding_end.push_back(below(window + 2));
      } else {
        const int64_t most = std::min(window + 2, ((shape[axis] - 1) * stride + window + 1) / 2);
        options.padding.push_back(below(most)), options.padding_end.push_back(below(most));
        options.output_padding.push_back(below(std::max(stride, dilation)));
      }
    }
    if (below(6) == 0) options.padding = options.padding_end = {}, options.auto_pad = AutoPad::same_lower;
    return layers_.conv(x, any({2, 4, 8}), kernel, options, op);
  }

  Id resize(Id x) {
    const int64_t given = g_[x].shape[g_[x].shape.size() - 1], extent = given + 1 + below(given);
    const graph::Line line =
        below(2) == 0 ? graph::Line{given - 1, 0, extent - 1} : graph::Line{2 * given, given - extent, 2 * extent};
    return graph::interpolate(g_, x, {extent}, {&line, 1}, dtype_);
  }

  // Down and up again, beside a skip.
  Id hourglass(Id x) {
    Id y = layers_.conv(x, 4, {3}, {.stride = {2}, .padding = {1}});
    y = layers_.conv(layers_.same(y, 4), 4, {4}, {.stride = {2}, .padding = {1}}, Operator::conv_transpose);
    for (int axis = 2; axis < g_[x].shape.size(); ++axis) y = g_.remap(y, axis, g_[x].shape[axis], {});
    return layers_.same(g_.concat({x, y}, 1), 4);
  }

  // The first frame stands for those before it.
  Id causal(Id x) {
    const Id first = g_.remap(g_.remap(x, 2, 1, {}), 2, 2, {}, graph::Edge::wrap);
    return layers_.conv(g_.concat({first, x}, 2), 4, {3, 1}, {});
  }

  Id step(Id x) {
    const Dims shape = g_[x].shape;
    const int axis = 2 + static_cast<int>(below(shape.size() - 2));
    switch (below(12)) {
      case 0:
      case 1:
        return layers_.residual_block(x, below(2) == 0, any_edge());
      case 2:
        return layers_.same(x, any({2, 8}), any_edge(), any({1, 2, 3}));
      case 3:
        return g_.activate(layers_.same(layers_.upsample(x, any({2, 3})), 4, any_edge()), {ActivationKind::tanh},
                           dtype_);
      case 4:
        return graph::pad(g_, layers_.shuffle(layers_.same(x, 8), axis, 2), axis, -below(2), 0, graph::Edge::fill, 0);
      case 5:
        return resize(x);
      case 6:
        return hourglass(x);
      case 7:
        return causal(x);
      case 8:
        return graph::normalize(g_, x, std::nullopt, graph::mean_square(g_, x, below(2) == 0 ? 2 : 1U << axis), 0.5F,
                                {}, dtype_);
      default:
        return odd_convolution(x);
    }
  }

  std::mt19937_64 random_;
  DType dtype_;
  Layers layers_;
  graph::Graph& g_;
};

}  // namespace

GraphCase random_decoder(uint64_t seed, DType dtype) { return DecoderDealer(seed, dtype).deal(); }

}  // namespace tilefold::testing
