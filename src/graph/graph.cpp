#include "graph/graph.hpp"

#include <algorithm>
#include <cmath>
#include <cstdlib>
#include <utility>

#include "core/text.hpp"
#include "core/views.hpp"

namespace tilefold::graph {
namespace {

bool holds(DType wide, DType narrow) { return wide == narrow || wide == DType::float32; }

void check_axis(const Node& node, int axis) {
  require(axis >= 0 && axis < node.shape.size(), "axis is ", axis, ", but must be one of the shape ", node.shape);
}

void check_line(const Line& line) {
  require(line.divisor >= 1 && std::max({std::abs(line.multiplier), std::abs(line.offset), line.divisor}) <= kMaxExtent,
          "a line is (", line.multiplier, " * o + ", line.offset, ") / ", line.divisor,
          ", but must have numbers of 31 bits and a positive divisor");
}

Dims broadcast(const Dims& a, const Dims& b) {
  if (a.size() < b.size()) return broadcast(b, a);
  Dims both = a;
  for (int axis = 0; axis < b.size(); ++axis) {
    int64_t& extent = both[axis + a.size() - b.size()];
    require(extent == b[axis] || extent == 1 || b[axis] == 1, "the shapes ", a, " and ", b, " must broadcast");
    extent = std::max(extent, b[axis]);
  }
  return both;
}

}  // namespace

void Levels::add_to(ConvTensors& tensors) const {
  if (!scales.empty()) tensors.w_scale = {scales.data(), {DType::float32, {std::ssize(scales)}}};
  if (!zero_points.empty()) tensors.w_zero_point = {zero_points.data(), {tensors.w.dtype, {std::ssize(zero_points)}}};
}

int64_t Node::elements() const {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

Dims dense_strides(const Dims& shape, std::optional<int> innermost) {
  Dims strides = shape;
  int64_t step = 1;
  if (innermost) strides[*innermost] = std::exchange(step, shape[*innermost]);
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    if (axis != innermost) strides[axis] = std::exchange(step, step * shape[axis]);
  }
  return strides;
}

bool is_dense(const Dims& shape, const Dims& strides) {
  if (shape.size() != strides.size()) return false;
  std::vector<std::pair<int64_t, int64_t>> axes;
  for (int axis = 0; axis < shape.size(); ++axis) {
    if (shape[axis] > 1) axes.emplace_back(strides[axis], shape[axis]);
  }
  std::sort(axes.begin(), axes.end());
  int64_t step = 1;
  for (const auto& [stride, extent] : axes) {
    if (stride != step) return false;
    step *= extent;
  }
  return true;
}

std::pair<int64_t, int64_t> reach(const Line& line, int64_t extent) {
  const int64_t first = floor_div(line.offset, line.divisor);
  const int64_t last = floor_div(line.multiplier * (extent - 1) + line.offset, line.divisor);
  return {std::min(first, last), std::max(first, last)};
}

const Node& Graph::at(Id id) const {
  require(id >= 0 && id < size(), "a node is ", id, ", but the graph has ", size());
  return (*this)[id];
}

Id Graph::add(Node node) {
  require(node.dtype != DType::float64, "a node is ", node.dtype, ", but must have 32 bits at most");
  int64_t room = kMaxElements;
  for (const int64_t extent : node.shape) {
    require(extent >= 1 && extent <= std::min(kMaxExtent, room), "a node has the shape ", node.shape,
            ", but must have extents from 1 to 2^31 - 1, and at most 2^44 elements");
    room /= extent;
  }
  if (auto* input = std::get_if<Input>(&node.form)) input->index = inputs_++;
  nodes_.push_back(std::move(node));
  return size() - 1;
}

Id Graph::input(DType dtype, const Dims& shape, const Dims& strides, int alignment, Weights weights) {
  require(strides.size() == shape.size(), "strides are ", strides, ", but must suit the shape ", shape);
  return add({Input{inputs_, strides, alignment, weights}, dtype, shape});
}

Id Graph::constant(float value) { return add({Constant{value}, DType::float32, {}}); }

Id Graph::ramp(int64_t extent, const Line& line) {
  check_line(line);
  return add({Ramp{line}, DType::float32, {extent}});
}

Id Graph::apply(Function function, std::vector<Id> args, DType dtype) {
  require(std::cmp_equal(args.size(), arity(function)), "a function has ", args.size(), " arguments, but takes ",
          arity(function));
  Dims shape;
  for (const Id arg : args) shape = broadcast(shape, at(arg).shape);
  if (const Constant* operand = arity(function) == 2 ? (*this)[args[1]].as<Constant>() : nullptr) {
    const bool scales = function == Function::multiply || function == Function::divide;
    const bool shifts = function == Function::add || function == Function::subtract;
    if (((scales && operand->value == 1) || (shifts && operand->value == 0)) && (*this)[args[0]].dtype == dtype)
      return args[0];
  }
  return add({Pointwise{function}, dtype, shape, std::move(args)});
}

Id Graph::activate(Id x, const Activation& activation, DType dtype) {
  const bool clamps = activation.kind == ActivationKind::clamp;
  require(clamps ? activation.alpha <= activation.beta : std::isfinite(activation.alpha), "an activation has ",
          activation.alpha, " and ", activation.beta, ", but must have a finite slope, or bounds in order");
  const bool six = activation.kind == ActivationKind::relu6;
  return add({Pointwise{Function::activation, six ? Activation{ActivationKind::clamp, 0, 6} : activation},
              dtype,
              at(x).shape,
              {x}});
}

Id Graph::cast(Id x, DType dtype) { return holds(dtype, at(x).dtype) ? x : apply(Function::round, {x}, dtype); }

Id Graph::view(Id x, const Dims& source_strides, const Dims& shape, const Dims& strides, int64_t offset) {
  const Node& source = at(x);
  require(is_dense(source.shape, source_strides), "a view's source has the strides ", source_strides,
          ", but they must be dense for ", source.shape);
  require(strides.size() == shape.size(), "strides are ", strides, ", but must suit the shape ", shape);
  bool same = shape == source.shape && offset == 0, inside = offset >= 0;
  int64_t room = source.elements() - 1 - offset;
  for (int axis = 0; axis < shape.size() && inside; ++axis) {
    if (shape[axis] <= 1) continue;
    same = same && strides[axis] == source_strides[axis];
    inside = strides[axis] >= 0 && strides[axis] <= room / (shape[axis] - 1);
    if (inside) room -= strides[axis] * (shape[axis] - 1);
  }
  require(inside && room >= 0, "a view has the shape ", shape, ", the strides ", strides, " and the offset ", offset,
          ", but must stay within ", source.elements(), " elements");
  return same ? x : add({View{source_strides, strides, offset}, source.dtype, shape, {x}});
}

Id Graph::reshape(Id x, const Dims& shape) {
  const Id id = view(x, dense_strides(at(x).shape), shape, dense_strides(shape));
  require((*this)[id].elements() == (*this)[x].elements(), "shape is ", shape, ", but must hold all of ",
          (*this)[x].shape);
  return id;
}

Id Graph::remap(Id x, int axis, int64_t extent, const Line& line, Edge edge, float fill) {
  const Node& source = at(x);
  check_axis(source, axis);
  check_line(line);
  const int64_t given = source.shape[axis];
  if (extent == given && line == Line{}) return x;
  const auto [low, high] = reach(line, std::clamp<int64_t>(extent, 1, kMaxExtent));
  require(edge != Edge::reflect || (low > -given && high < 2 * given - 1), "a reflection reaches from ", low, " to ",
          high, ", but must stay within one length of an axis of ", given);
  Dims shape = source.shape;
  shape[axis] = extent;
  return add({Remap{axis, line, edge, fill}, source.dtype, shape, {x}});
}

Id Graph::concat(std::vector<Id> parts, int axis) {
  require(!parts.empty(), "a concatenation has no parts, but needs one");
  check_axis(at(parts[0]), axis);
  if (parts.size() == 1) return parts[0];
  Dims shape = (*this)[parts[0]].shape;
  DType dtype = (*this)[parts[0]].dtype;
  int64_t total = 0;
  for (const Id id : parts) {
    const Node& part = at(id);
    check_axis(part, axis);
    total += shape[axis] = part.shape[axis];
    require(part.shape == shape, "a part has the shape ", part.shape, ", but must match ", (*this)[parts[0]].shape,
            " beside axis ", axis);
    if (part.dtype != dtype) dtype = DType::float32;
  }
  shape[axis] = total;
  return add({Concat{axis}, dtype, shape, std::move(parts)});
}

Id Graph::statistic(Id x, Moment moment, unsigned axes, int64_t group) {
  Dims shape = at(x).shape;
  require(axes >> shape.size() == 0, "axes are the mask ", axes, ", but must be axes of ", shape);
  require(group == 1 || (group > 1 && shape.size() > 1 && (axes & 2U) == 0 && shape[1] % group == 0), "group is ",
          group, ", but must divide axis 1 of ", shape, ", which must be kept");
  for (int axis = 0; axis < shape.size(); ++axis) {
    if ((axes >> axis & 1U) == 0) continue;
    if (shape[axis] == 1) axes &= ~(1U << axis);
    shape[axis] = 1;
  }
  return add({Statistic{moment, axes, group}, DType::float32, shape, {x}});
}

Id Graph::convolve(Operator op, Id x, Id w, std::optional<Id> bias, ConvOptions options, DType dtype) {
  // Float32 weights serve 16-bit tensors only where the precision names their type.
  const bool fp8 = options.precision == Precision::fp8;
  if (dtype != DType::float32 && !fp8) options.precision = dtype == DType::float16 ? Precision::fp16 : Precision::bf16;
  std::vector<Id> args{cast(x, dtype), at(w).dtype == DType::float32 && !fp8 ? w : cast(w, dtype)};
  const Dims shape = output_desc(op, {dtype, at(x).shape}, {dtype, at(w).shape}, options).shape;
  if (bias) {
    require(at(*bias).shape == Dims{shape[1]}, "bias has the shape ", at(*bias).shape, ", but must have ", shape[1],
            " values");
    args.push_back(*bias);
  }
  return add({Convolution{op, std::make_shared<const ConvOptions>(std::move(options))}, dtype, shape, std::move(args)});
}

Id Graph::convolve(Operator op, Id x, Id w, std::optional<Id> bias, ConvOptions options, DType dtype, Levels levels) {
  const Dims shape = output_desc(op, {at(x).dtype, at(x).shape}, {at(w).dtype, at(w).shape}, options).shape;
  std::vector<Id> args{x, w};
  if (bias) args.push_back(*bias);
  return add({Convolution{op, std::make_shared<const ConvOptions>(std::move(options)),
                          std::make_shared<const Levels>(std::move(levels))},
              dtype, shape, std::move(args)});
}

// The builders run again, since an argument's type may be narrower than the part took it to be.
Id Graph::append(const Graph& part, std::span<const Id> args, Id result) {
  require(std::cmp_equal(args.size(), part.inputs()), "a part has ", part.inputs(), " inputs, but got ", args.size());
  std::vector<Id> ids;
  for (Node node : part.nodes_) {
    for (Id& arg : node.args) arg = ids[static_cast<size_t>(arg)];
    if (const Input* input = node.as<Input>()) {
      ids.push_back(args[static_cast<size_t>(input->index)]);
      const Node& given = at(ids.back());
      require(given.shape == node.shape && holds(node.dtype, given.dtype), "an argument is ", given.dtype, ' ',
              given.shape, ", but must be ", node.dtype, ' ', node.shape);
    } else if (node.is(Function::round)) {
      ids.push_back(cast(node.args[0], node.dtype));
    } else if (const Concat* joined = node.as<Concat>()) {
      ids.push_back(concat(node.args, joined->axis));
    } else {
      // A remap that fills keeps its type, which is what rounds the fill.
      const Remap* map = node.as<Remap>();
      if (node.as<View>() || node.is(Function::copy) || (map != nullptr && map->fill == 0))
        node.dtype = (*this)[node.args[0]].dtype;
      ids.push_back(add(std::move(node)));
    }
  }
  return ids.at(static_cast<size_t>(result));
}

}  // namespace tilefold::graph
