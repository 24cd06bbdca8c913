// Padding, resizing and pooling.
#include <algorithm>
#include <cmath>
#include <numeric>

#include "graph/compose.hpp"
#include "onnx/rules/rule.hpp"

namespace tilefold::onnx {
namespace {

using graph::Edge;
using graph::Line;

// Between these, a float32 scale is a fraction whose parts fit in a line.
constexpr float kLeastScale = 1.F / 32, kMostScale = 1 << 12;

// The axes that a node lists, or else all.
std::vector<int> axes_of(const Ints& given, int rank) {
  std::vector<int> axes(given.empty() ? rank : given.size());
  for (size_t i = 0; i < axes.size(); ++i) axes[i] = axis_of(given.empty() ? static_cast<int64_t>(i) : given[i], rank);
  return axes;
}

// Negative amounts cut first, so that a reflection or a wrap sees only what is left.
Value pad(Builder& b, const Call& call) {
  Value x = call[0];
  const Ints pads = call.list("pads", 1);
  if (pads.empty() && call.has(3) && call[3].elements() == 0) return x;
  const std::vector<int> axes = axes_of(call.list("", 3), x.rank());
  require(pads.size() == 2 * axes.size(), "there are ", pads.size(), " pads, but ", axes.size(), " axes need two each");
  const std::string mode = call.node.text("mode", "constant");
  const Edge edge = mode == "constant" ? Edge::fill
                    : mode == "edge"   ? Edge::replicate
                    : mode == "wrap"   ? Edge::wrap
                                       : Edge::reflect;
  const float fill =
      call.has(2) && call[2].elements() > 0 ? static_cast<float>(call[2].at(0)) : call.node.number("value", 0);
  for (size_t i = 0; i < axes.size(); ++i) {
    const int axis = axes[i];
    const int64_t before = pads[i], after = pads[i + axes.size()];
    require(std::max(before, after) <= INT32_MAX && std::min(before, after) >= -INT32_MAX &&
                x.shape[axis] + before + after >= 0,
            "the pads ", before, " and ", after, " must leave axis ", axis, " of ", x.shape, " an extent");
    Dims shape = x.shape;
    shape[axis] += before + after;
    const int64_t start = std::max<int64_t>(-before, 0), kept = x.shape[axis] - start + std::min<int64_t>(after, 0);
    if (kept <= 0 || x.elements() == 0) {
      require(edge == Edge::fill || elements_of(shape) == 0, "nothing of ", x.shape, " is left to pad in the mode ",
              mode);
      x = b.fill(x.type, shape, fill);
      continue;
    }
    const Value cut = b.take(x, axis, kept, start);
    x = b.make(
        shape,
        [&] {
          return b.graph.remap(b.node(cut), axis, shape[axis], {1, -std::max<int64_t>(before, 0)}, edge, fill);
        },
        x.type);
  }
  return x;
}

std::string coordinates_of(const Node& node) { return node.text("coordinate_transformation_mode", "half_pixel"); }

// ONNX Runtime finds the nearest pixel in float32, which agrees with exact arithmetic only for whole factors.
void check_resize(const Model& model, const Node& node) {
  const std::string mode = node.text("mode", "nearest"), coordinates = coordinates_of(node);
  const bool nearest = mode == "nearest";
  require(node.version >= 11 && (nearest || mode == "linear"),
          "it is neither nearest nor linear, as of operator set 11");
  require(coordinates == "half_pixel" || coordinates == "pytorch_half_pixel" || coordinates == "asymmetric" ||
              (coordinates == "align_corners" && !nearest),
          "its coordinates are of a rare kind");
  require(node.integer("antialias", 0) == 0 && node.integer("exclude_outside", 0) == 0 &&
              node.text("keep_aspect_ratio_policy", "stretch") == "stretch",
          "it filters, or keeps an aspect ratio");
  const Tensor *scales = model.input(node, 2), *extents = model.input(node, 3);
  if (extents == nullptr || elements_of(extents->shape) == 0) {
    require(scales != nullptr && scales->data != nullptr, "its scales are not constant");
    for (const float scale : std::span(static_cast<const float*>(scales->data), elements_of(scales->shape))) {
      require(scale >= kLeastScale && scale <= kMostScale && (!nearest || scale == std::floor(scale)),
              "it has the scale ", scale);
    }
  } else if (nearest) {
    const Ints& shape = model.input(node, 0)->shape;
    require(extents->data != nullptr && !shape.empty(), "its factors are not known to be whole");
    const std::vector<int> axes = axes_of(node.ints("axes"), static_cast<int>(shape.size()));
    require(std::ssize(axes) == elements_of(extents->shape), "its sizes do not suit its axes");
    for (size_t i = 0; i < axes.size(); ++i) {
      require(shape[axes[i]] > 0 && static_cast<const int64_t*>(extents->data)[i] % shape[axes[i]] == 0,
              "its factors are not known to be whole");
    }
  }
}

// Where each output lies in the input, at a scale of p / q.
Line line_of(const std::string& coordinates, int64_t in, int64_t out, int64_t p, int64_t q) {
  if (p == q) return {};
  if (out == 1 && (coordinates == "align_corners" || coordinates == "pytorch_half_pixel")) return {0, 0, 1};
  const Line line = coordinates == "align_corners" ? Line{in - 1, 0, out - 1}
                    : coordinates == "asymmetric"  ? Line{q, 0, p}
                                                   : Line{2 * q, q - p, 2 * p};
  const int64_t common = std::gcd(std::gcd(line.multiplier, line.offset), line.divisor);
  return {line.multiplier / common, line.offset / common, line.divisor / common};
}

// For a whole factor, as a line that is rounded down.
Line nearest_on(const Line& line, const std::string& rounding) {
  const int64_t d = line.divisor;
  const int64_t shift = rounding == "floor"               ? 0
                        : rounding == "ceil"              ? 2 * d - 1
                        : rounding == "round_prefer_ceil" ? d
                                                          : d - 1;
  return {1, floor_div(2 * line.offset + shift, 2 * line.multiplier), d / line.multiplier};
}

Value resize(Builder& b, const Call& call) {
  const Value& x = call[0];
  const bool by_size = call.has(3) && call[3].elements() > 0;
  const std::vector<int> axes = axes_of(call.node.ints("axes"), x.rank());
  require(call[by_size ? 3 : 2].elements() == std::ssize(axes), "it needs a scale or a size for each of ", axes.size(),
          " axes");
  Dims shape = x.shape;
  std::vector<Line> lines(x.rank());
  for (size_t i = 0; i < axes.size(); ++i) {
    const int64_t in = x.shape[axes[i]];
    int64_t &out = shape[axes[i]], p = 0, q = in;
    if (by_size) {
      p = out = call[3].ints[i];
      require(out >= 0 && out <= INT32_MAX && (in > 0 || out == 0), "an axis of ", in, " cannot be resized to ", out);
    } else {
      auto scale = static_cast<float>(call[2].at(static_cast<int64_t>(i)));
      out = static_cast<int64_t>(scale * static_cast<float>(in));
      for (q = 1; scale != std::floor(scale); q *= 2) scale *= 2;
      p = static_cast<int64_t>(scale);
    }
    if (out > 0) lines[axes[i]] = line_of(coordinates_of(call.node), in, out, p, q);
  }
  if (shape == x.shape) return x;
  return b.make(shape, [&] {
    Id y = b.node(x);
    if (call.node.text("mode", "nearest") == "linear")
      return graph::interpolate(b.graph, y, shape, lines, DType::float32);
    const std::string rounding = call.node.text("nearest_mode", "round_prefer_floor");
    for (const int axis : axes) y = b.graph.remap(y, axis, shape[axis], nearest_on(lines[axis], rounding));
    return y;
  });
}

void check_pool(const Model& /*model*/, const Node& node) {
  const Ints kernel = node.ints("kernel_shape"), pads = node.ints("pads");
  require(!kernel.empty() && kernel.size() <= 3 && std::ranges::min(kernel) > 0 &&
              std::ranges::max(kernel) <= graph::kMostPoolTaps && elements_of(kernel) <= graph::kMostPoolTaps,
          "its window has more than ", graph::kMostPoolTaps, " taps");
  const std::string mode = node.text("auto_pad", "NOTSET");
  require(mode == "NOTSET" || (mode == "VALID" && pads.empty()), "its padding is automatic");
  for (const char* name : {"strides", "dilations"})
    require(
        node.ints(name).empty() || (node.ints(name).size() == kernel.size() && std::ranges::min(node.ints(name)) > 0),
        "its ", name, " do not suit its window");
  require(pads.empty() || (pads.size() == 2 * kernel.size() && std::ranges::min(pads) >= 0),
          "its pads do not suit its window");
  // Such a window could lie wholly in the padding.
  require(elements_of(node.ints("dilations")) == 1 || pads.empty() || std::ranges::max(pads) == 0,
          "it is both dilated and padded");
}

// An average is divided by that of a tensor of ones, which has zeros wherever the padding does not count.
Value pool(Builder& b, const Call& call) {
  const Value& x = call[0];
  const Node& node = call.node;
  graph::Pooling p{Dims(node.ints("kernel_shape")),
                   Dims(node.ints("strides")),
                   {},
                   Dims(node.ints("dilations")),
                   node.op == "AveragePool"};
  const int rank = p.kernel.size();
  require(x.rank() == rank + 2, "the input has the shape ", x.shape, ", but needs ", rank + 2, " axes");
  while (p.stride.size() < rank) p.stride.push_back(1);
  while (p.dilation.size() < rank) p.dilation.push_back(1);
  Ints pads = node.ints("pads"), beyond;
  pads.resize(size_t{2} * rank);
  Dims shape = x.shape, plane;
  for (int axis = 0; axis < rank; ++axis) {
    const int64_t in = x.shape[axis + 2], stride = p.stride[axis], window = (p.kernel[axis] - 1) * p.dilation[axis] + 1;
    const int64_t room = in + pads[axis] + pads[axis + rank] - window;
    const bool up = node.integer("ceil_mode", 0) != 0;
    // ONNX Runtime rounds towards 0, so an input a little shorter than the window still has an output.
    int64_t out = (up ? floor_div(room + stride - 1, stride) : room / stride) + 1;
    if (up && (out - 1) * stride >= in + pads[axis]) --out;
    require(out >= 0 && in > 0, "the input has the shape ", x.shape, ", but must hold a window of ", p.kernel);
    shape[axis + 2] = out;
    beyond.push_back(std::max<int64_t>((out - 1) * stride - room, 0));
    plane.push_back(in), p.padding.push_back(0);
  }
  const auto pooled = [&](Id y, float fill, float past) {
    const int first = b.graph[y].shape.size() - rank;
    for (int axis = 0; axis < rank; ++axis) {
      y = graph::pad(b.graph, y, first + axis, pads[axis], pads[axis + rank], Edge::fill, fill);
      y = graph::pad(b.graph, y, first + axis, 0, beyond[axis], Edge::fill, past);
    }
    return graph::pool(b.graph, y, p, dtype_of(x.type));
  };
  const auto made = [&] {
    if (!p.average) return pooled(b.node(x), -INFINITY, -INFINITY);
    const bool counts = node.integer("count_include_pad", 0) != 0;
    const Id y = pooled(b.node(x), 0, 0);
    if (std::ranges::max(beyond) == 0 && (counts || std::ranges::max(pads) == 0)) return y;
    return b.apply(Function::divide, y, pooled(b.fill(Type::float32, plane, 1).node, counts ? 1 : 0, 0));
  };
  return b.make(shape, made, x.type);
}

}  // namespace

Rules resampling_rules() {
  return {{"Pad", "tv", "mode pads value", pad},
          {"Resize", "f-v",
           "antialias axes coordinate_transformation_mode cubic_coeff_a exclude_outside extrapolation_value "
           "keep_aspect_ratio_policy mode nearest_mode",
           resize, check_resize},
          {"MaxPool", "t", "auto_pad ceil_mode dilations kernel_shape pads storage_order strides", pool, check_pool},
          {"AveragePool", "f", "auto_pad ceil_mode count_include_pad dilations kernel_shape pads strides", pool,
           check_pool}};
}

}  // namespace tilefold::onnx
