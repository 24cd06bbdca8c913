#include "onnx/rules/builder.hpp"

#include <algorithm>
#include <cmath>
#include <numeric>

#include "core/element.hpp"
#include "core/text.hpp"

namespace tilefold::onnx {

double Value::at(int64_t i) const {
  require(i < elements(), "an operand has the shape ", shape, ", but needs at least ", i + 1, " values");
  return load_element(dtype_of(type), data, i);
}

DType dtype_of(Type type) {
  if (is_byte(type)) return type == Type::int8 ? DType::int8 : DType::uint8;
  return type == Type::int32 ? DType::int32 : DType::float32;
}

int alignment_of(const void* data) {
  return static_cast<int>(std::gcd(reinterpret_cast<uintptr_t>(data), uintptr_t{16}));
}

int axis_of(int64_t axis, int rank) {
  require(axis >= -rank && axis < rank, "an axis is ", axis, ", but the tensor has ", rank);
  return static_cast<int>(axis < 0 ? axis + rank : axis);
}

Dims broadcast(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Dims both = a;
  for (int axis = 0; axis < b.size(); ++axis) {
    int64_t& extent = both[axis + a.size() - b.size()];
    require(b[axis] >= 0 && extent >= 0 && (extent == b[axis] || extent == 1 || b[axis] == 1), "the shapes ", a,
            " and ", b, " must broadcast");
    if (extent == 1) extent = b[axis];
  }
  return both;
}

Value sizes(const Dims& shape, Ints ints) { return {.type = Type::int64, .shape = shape, .ints = std::move(ints)}; }

Id Builder::feed(const Value& x, int layer) {
  const Id id =
      graph.input(dtype_of(x.type), x.shape, graph::dense_strides(x.shape), alignment_of(arguments_[x.source].data),
                  layer == kAbsent ? graph::Weights::changing : weights_);
  feeds.push_back({x.source, layer});
  return id;
}

Id Builder::node(const Value& x) {
  require(x.elements() > 0, "an operand has the shape ", x.shape, ", but must not be empty");
  if (x.node != kAbsent) return graph[x.node].shape == x.shape ? x.node : graph.reshape(x.node, x.shape);
  for (auto [fed, end] = fed_.equal_range(x.source); fed != end; ++fed) {
    if (graph[fed->second].shape == x.shape) return fed->second;
  }
  return fed_.emplace(x.source, feed(x, kAbsent))->second;
}

Id Builder::operand(const Value& x) {
  return x.constant && x.type == Type::float32 && x.elements() == 1 ? graph.constant(static_cast<float>(x.at(0)))
                                                                    : node(x);
}

Value Builder::fill(Type type, const Dims& shape, float number) {
  const auto one = [&] { return graph.cast(graph.constant(number), dtype_of(type)); };
  return expand(make({}, one, type), shape);
}

Value Builder::reshape(const Value& x, const Dims& shape) {
  // In double, a product of absurd extents cannot wrap to the right one.
  double count = 1;
  for (const int64_t extent : shape) count *= extent < 0 ? NAN : static_cast<double>(extent);
  require(count == static_cast<double>(x.elements()), "a tensor of the shape ", x.shape, " cannot take the shape ",
          shape);
  return {x.type, shape, x.node, x.source, x.constant, x.data, x.ints};
}

Value Builder::view(const Value& x, const Dims& shape, const Dims& strides, int64_t offset) {
  if (x.type != Type::int64) {
    const auto made = [&] {
      const Id source = x.node == kAbsent ? node(x) : x.node;
      return graph.view(source, graph::dense_strides(graph[source].shape), shape, strides, offset);
    };
    return make(shape, made, x.type);
  }
  Ints ints(elements_of(shape));
  for (int64_t i = 0; i < std::ssize(ints); ++i) {
    int64_t at = offset, rest = i;
    for (int axis = shape.size() - 1; axis >= 0; rest /= shape[axis--]) at += rest % shape[axis] * strides[axis];
    ints[i] = x.ints[at];
  }
  return sizes(shape, std::move(ints));
}

Value Builder::take(const Value& x, int axis, int64_t extent, int64_t start, int64_t step) {
  Dims shape = x.shape, strides = graph::dense_strides(shape);
  shape[axis] = extent;
  if (extent <= 1) step = 1;
  if (x.type != Type::int64)
    return make(
        shape,
        [&] {
          return graph.remap(node(x), axis, extent, {step, start});
        },
        x.type);
  const int64_t offset = start * strides[axis];
  strides[axis] *= step;
  return view(x, shape, strides, offset);
}

Value Builder::expand(const Value& x, const Dims& shape) {
  const Dims own = graph::dense_strides(x.shape);
  Dims strides;
  for (int axis = x.rank() - shape.size(); axis < x.rank(); ++axis)
    strides.push_back(axis < 0 || x.shape[axis] == 1 ? 0 : own[axis]);
  return view(x, shape, strides);
}

Value Builder::permute(const Value& x, const Ints& order) {
  Ints all(x.rank());
  std::iota(all.begin(), all.end(), 0);
  require(std::ranges::is_permutation(order, all), "perm is ", Dims(order), ", but must name each axis of ", x.shape,
          " once");
  const Dims own = graph::dense_strides(x.shape);
  Dims shape, strides;
  for (const int64_t axis : order)
    shape.push_back(x.shape[static_cast<int>(axis)]), strides.push_back(own[static_cast<int>(axis)]);
  return view(x, shape, strides);
}

}  // namespace tilefold::onnx
