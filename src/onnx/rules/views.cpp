// Operators that only move elements, and those that compute shapes.
#include <algorithm>
#include <bit>
#include <numeric>

#include "onnx/rules/rule.hpp"

namespace tilefold::onnx {
namespace {

Value identity(Builder& /*b*/, const Call& call) { return call[0]; }

Value reshape(Builder& /*b*/, const Call& call) {
  const Value& x = call[0];
  Dims shape(call[1].ints);
  double known = 1;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] == 0 && call.node.integer("allowzero", 0) == 0) shape[axis] = x.shape[axis_of(axis, x.rank())];
    if (shape[axis] != -1) known *= static_cast<double>(shape[axis]);
  }
  const auto open = static_cast<int>(std::find(shape.begin(), shape.end(), -1) - shape.begin());
  if (open < shape.size() && known > 0) shape[open] = static_cast<int64_t>(static_cast<double>(x.elements()) / known);
  if (open < shape.size() && known == 0) {
    // As in ONNX Runtime, the open extent of an empty tensor follows from the extents that are not 0.
    const auto product = [](const Dims& dims) {
      return std::accumulate(dims.begin(), dims.end(), 1.0,
                             [](double p, int64_t e) { return e > 0 ? p * static_cast<double>(e) : p; });
    };
    shape[open] = static_cast<int64_t>(product(x.shape) / product(shape));
  }
  return Builder::reshape(x, shape);
}

Value flatten(Builder& /*b*/, const Call& call) {
  const Value& x = call[0];
  const int64_t given = call.node.integer("axis", 1);
  const int axis = given == x.rank() ? x.rank() : axis_of(given, x.rank());
  const std::span<const int64_t> extents(x.shape.begin(), x.shape.end());
  return Builder::reshape(x, {elements_of(extents.first(axis)), elements_of(extents.subspan(axis))});
}

unsigned mask_of(const Ints& axes, int rank) {
  require(rank <= Dims::kCapacity, "the result has ", rank, " axes, but may have at most ", Dims::kCapacity);
  unsigned mask = 0;
  for (const int64_t axis : axes) mask |= 1U << axis_of(axis, rank);
  return mask;
}

Value squeeze(Builder& /*b*/, const Call& call) {
  const Value& x = call[0];
  const unsigned axes = mask_of(call.list("axes", 1), x.rank());
  Dims shape;
  for (int axis = 0; axis < x.rank(); ++axis) {
    if (axes == 0 ? x.shape[axis] != 1 : (axes >> axis & 1U) == 0) shape.push_back(x.shape[axis]);
  }
  return Builder::reshape(x, shape);
}

Value unsqueeze(Builder& /*b*/, const Call& call) {
  const Value& x = call[0];
  const Ints given = call.list("axes", 1);
  const int rank = x.rank() + static_cast<int>(given.size());
  const unsigned axes = mask_of(given, rank);
  require(std::popcount(axes) == std::ssize(given), "axes are ", Dims(given), ", but must differ");
  Dims shape;
  for (int axis = 0, next = 0; axis < rank; ++axis) shape.push_back((axes >> axis & 1U) != 0 ? 1 : x.shape[next++]);
  return Builder::reshape(x, shape);
}

Value transpose(Builder& b, const Call& call) {
  Ints order = call.node.ints("perm");
  for (int axis = order.empty() ? call[0].rank() : 0; axis > 0;) order.push_back(--axis);
  return b.permute(call[0], order);
}

Value slice(Builder& b, const Call& call) {
  Value x = call[0];
  const Ints starts = call.list("starts", 1), ends = call.list("ends", 2), axes = call.list("axes", 3),
             steps = call.list("", 4);
  const auto suits = [&](const Ints& list) { return list.empty() || list.size() == starts.size(); };
  require(ends.size() == starts.size() && suits(axes) && suits(steps),
          "starts, ends, axes and steps must be equally long");
  for (size_t i = 0; i < starts.size(); ++i) {
    const int axis = axis_of(axes.empty() ? static_cast<int64_t>(i) : axes[i], x.rank());
    const int64_t extent = x.shape[axis], step = std::clamp(steps.empty() ? 1 : steps[i], -extent - 1, extent + 1);
    require(step != 0, "a step is 0, but must not be");
    if (extent == 0) continue;
    const auto position = [&](int64_t given) { return given < 0 ? given + extent : given; };
    const int64_t last = step > 0 ? extent : extent - 1, start = std::clamp<int64_t>(position(starts[i]), 0, last);
    // ONNX Runtime takes the largest integers for the far end, whichever way the step goes.
    const bool to_end = ends[i] == INT64_MAX || ends[i] == INT32_MAX;
    const int64_t end = to_end && step < 0 ? -1 : std::clamp<int64_t>(position(ends[i]), step > 0 ? 0 : -1, last);
    x = b.take(x, axis, std::max<int64_t>(0, (end - start + step - (step > 0 ? 1 : -1)) / step), start, step);
  }
  return x;
}

Value split(Builder& b, const Call& call) {
  const Value& x = call[0];
  const int axis = axis_of(call.node.integer("axis", 0), x.rank());
  const int64_t extent = x.shape[axis], count = std::ssize(call.node.outputs);
  Ints parts = call.list("split", 1);
  if (parts.empty()) {
    parts.assign(count, (extent + count - 1) / count);
    if (call.node.find("num_outputs") != nullptr) parts.back() = extent - parts[0] * (count - 1);
  }
  require(std::ssize(parts) == count && std::ranges::min(parts) >= 0 && std::ranges::max(parts) <= extent &&
              std::reduce(parts.begin(), parts.end()) == extent,
          "the ", count, " parts must add up to axis ", axis, " of ", x.shape);
  return b.take(x, axis, parts[call.output],
                std::reduce(parts.begin(), parts.begin() + static_cast<int64_t>(call.output)));
}

Value join(Builder& b, const std::vector<Value>& parts, int axis) {
  Dims shape = parts[0].shape;
  int64_t total = 0;
  // ONNX Runtime lets an empty part have any shape.
  for (const Value& part : parts) shape = part.elements() > 0 && part.rank() == shape.size() ? part.shape : shape;
  for (const Value& part : parts) {
    if (part.rank() == shape.size()) shape[axis] = part.shape[axis];
    require(part.shape == shape || part.elements() == 0, "the shapes ", part.shape, " and ", shape,
            " must match beside axis ", axis);
    if (part.shape == shape) total += shape[axis];
  }
  shape[axis] = total;
  if (parts[0].type == Type::int64) {
    Ints ints;
    const int64_t outer = elements_of(std::span(shape.begin(), axis));
    for (int64_t row = 0; row < outer; ++row) {
      for (const Value& part : parts) {
        const int64_t length = part.elements() / outer;
        ints.insert(ints.end(), part.ints.begin() + row * length, part.ints.begin() + (row + 1) * length);
      }
    }
    return sizes(shape, std::move(ints));
  }
  const auto made = [&] {
    std::vector<Id> ids;
    for (const Value& part : parts) {
      if (part.elements() > 0) ids.push_back(b.node(part));
    }
    return b.graph.concat(ids, axis);
  };
  return b.make(shape, made, parts[0].type);
}

Value concat(Builder& b, const Call& call) {
  std::vector<Value> parts;
  for (size_t i = 0; i < call.node.inputs.size(); ++i) parts.push_back(call[i]);
  return join(b, parts, axis_of(call.node.integer("axis", 0), parts[0].rank()));
}

void check_gather(const Model& model, const Node& node) {
  require(model.input(node, 1)->type == Type::int64 && elements_of(model.input(node, 1)->shape) == 1,
          "it takes several indices");
}

Value gather(Builder& b, const Call& call) {
  const Value &x = call[0], &index = call[1];
  const int axis = axis_of(call.node.integer("axis", 0), x.rank());
  const int64_t extent = x.shape[axis], at = index.ints[0];
  require(at >= -extent && at < extent, "the index is ", at, ", but must lie on axis ", axis, " of ", x.shape);
  Dims shape;
  for (int each = 0; each < x.rank(); ++each) {
    for (int i = 0; i < (each == axis ? index.rank() : 1); ++i) shape.push_back(each == axis ? 1 : x.shape[each]);
  }
  return Builder::reshape(b.take(x, axis, 1, at < 0 ? at + extent : at), shape);
}

Value expand(Builder& b, const Call& call) { return b.expand(call[0], broadcast(call[0].shape, Dims(call[1].ints))); }

void check_floats(const Model& model, const Node& node) {
  require(model.tensors[node.outputs[0]].type == Type::float32, "its result is not float32");
}

Value constant_of_shape(Builder& b, const Call& call) {
  return b.fill(Type::float32, broadcast(Dims(call[0].ints), Dims(call[0].ints)), call.node.number("value", 0));
}

Value shape_of(Builder& /*b*/, const Call& call) {
  const Dims& shape = call[0].shape;
  const auto bound = [&](const char* name, int64_t otherwise) {
    const int64_t given = call.node.integer(name, otherwise);
    return std::clamp<int64_t>(given < 0 ? given + shape.size() : given, 0, shape.size());
  };
  const int64_t start = bound("start", 0), end = std::max(start, bound("end", shape.size()));
  return sizes({end - start}, Ints(shape.begin() + start, shape.begin() + end));
}

Value shuffle(Builder& b, const Call& call) {
  const Value& x = call[0];
  const int64_t s = call.node.integer("blocksize", 1);
  require(x.rank() == 4 && s >= 1 && s <= INT16_MAX, "the input has the shape ", x.shape,
          ", but needs 4 axes, and blocks of 1 to ", INT16_MAX);
  const int64_t n = x.shape[0], c = x.shape[1], h = x.shape[2], w = x.shape[3];
  const auto move = [&](const Dims& cut, const Ints& order, const Dims& shape) {
    return Builder::reshape(b.permute(Builder::reshape(x, cut), order), shape);
  };
  const bool depth_first = call.node.text("mode", "DCR") == "DCR";
  if (call.node.op == "SpaceToDepth") {
    return move({n, c, h / s, s, w / s, s}, depth_first ? Ints{0, 3, 5, 1, 2, 4} : Ints{0, 1, 3, 5, 2, 4},
                {n, c * s * s, h / s, w / s});
  }
  const Dims shape{n, c / s / s, h * s, w * s};
  if (depth_first) return move({n, s, s, shape[1], h, w}, {0, 3, 4, 1, 5, 2}, shape);
  return move({n, shape[1], s, s, h, w}, {0, 1, 4, 2, 5, 3}, shape);
}

}  // namespace

Rules view_rules() {
  return {{"Identity", "m", "", identity},
          {"Reshape", "mv", "allowzero", reshape},
          {"Flatten", "m", "axis", flatten},
          {"Squeeze", "mv", "axes", squeeze},
          {"Unsqueeze", "mv", "axes", unsqueeze},
          {"Transpose", "m", "perm", transpose},
          {"Slice", "mv", "starts ends axes", slice},
          {"Split", "mv", "axis split num_outputs", split},
          {"Concat", "m", "axis", concat},
          {"Gather", "mc", "axis", gather, check_gather},
          {"Expand", "fv", "", expand},
          {"ConstantOfShape", "v", "value", constant_of_shape, check_floats},
          {"Shape", "m", "start end", shape_of},
          {"DepthToSpace", "m", "blocksize mode", shuffle},
          {"SpaceToDepth", "m", "blocksize mode", shuffle}};
}

}  // namespace tilefold::onnx
