#include "graph/tiling/windows.hpp"

#include <algorithm>
#include <cstdlib>
#include <utility>

#include "core/geometry.hpp"
#include "core/integer.hpp"
#include "core/upsampling.hpp"

namespace tilefold::graph {
namespace {

int64_t window_of(const Axis& axis) { return (axis.kernel - 1) * axis.dilation + 1; }

// Empty where only the layer's own options can say its geometry.
std::vector<Axis> axes_of(const Graph& graph, const Node& node) {
  const Convolution& conv = *node.as<Convolution>();
  if (upsamples(*conv.options)) return {};
  const auto all = resolve_axes(conv.op, graph[node.args[0]].shape, graph[node.args[1]].shape, *conv.options);
  std::vector<Axis> axes(all.end() - (node.shape.size() - 2), all.end());
  for (const Axis& axis : axes) {
    const int64_t past_the_taps = axis.out + axis.pad - (axis.in - 1) * axis.stride - window_of(axis);
    if (conv.op == Operator::conv_transpose && past_the_taps >= std::max(axis.stride, axis.dilation)) return {};
  }
  return axes;
}

// The line for the positions from `first` on.
Line from(Line line, int64_t first) {
  line.offset += line.multiplier * first;
  return line;
}

// Wherever the positions leave the part that is read, that ends where the whole axis does. So the edge's rule holds.
void cut_remap(const Node& node, int64_t given, const Box& box, Piece& piece) {
  const Remap& map = *node.as<Remap>();
  const Line line = from(map.line, box.first[map.axis]);
  auto [low, high] = reach(line, box.extent[map.axis]);
  const auto read = [&](int64_t first, int64_t last) {
    piece.reads.push_back({node.args[0], box});
    piece.reads.back().box.set(map.axis, first, last + 1);
  };
  if (map.edge != Edge::wrap) {
    if (map.edge == Edge::reflect)
      std::tie(low, high) = std::pair(std::min(low, 2 * (given - 1) - high), std::max(high, -low));
    low = std::clamp<int64_t>(low, 0, given - 1);
    read(low, std::clamp<int64_t>(high, 0, given - 1));
  } else if (high - low + 1 >= given) {
    low -= floor_mod(low, given);
    read(0, given - 1);
  } else if (floor_mod(low, given) <= floor_mod(high, given)) {
    read(floor_mod(low, given), floor_mod(high, given));
  } else {
    read(floor_mod(low, given), given - 1);
    read(0, floor_mod(high, given));
  }
  piece.numbers.push_back(line.offset - low * line.divisor);
}

void cut_concat(const Graph& graph, const Node& node, const Box& box, Piece& piece) {
  const int axis = node.as<Concat>()->axis;
  int64_t start = 0;
  for (const Id part : node.args) {
    const int64_t extent = graph[part].shape[axis];
    const int64_t begin = std::max<int64_t>(box.first[axis] - start, 0), end = std::min(box.end(axis) - start, extent);
    start += extent;
    if (begin >= end) continue;
    piece.reads.push_back({part, box});
    piece.reads.back().box.set(axis, begin, end);
  }
}

Box broadcast_from(const Dims& shape, const Box& box) {
  Box read = Box::whole(shape);
  for (int axis = 0, own = box.first.size() - shape.size(); axis < shape.size(); ++axis, ++own) {
    if (shape[axis] > 1) read.set(axis, box.first[own], box.end(own));
  }
  return read;
}

Convolution with_padding(Convolution conv, std::span<const int64_t> sides) {
  ConvOptions options = *conv.options;
  options.auto_pad = AutoPad::none;
  options.padding = options.padding_end = options.output_padding = options.output_shape = {};
  for (size_t i = 0; i < sides.size(); i += 2) {
    options.padding.push_back(sides[i]);
    options.padding_end.push_back(std::max<int64_t>(sides[i + 1], 0));
    if (conv.op == Operator::conv_transpose) options.output_padding.push_back(std::max<int64_t>(-sides[i + 1], 0));
  }
  conv.options = std::make_shared<const ConvOptions>(std::move(options));
  return conv;
}

}  // namespace

Box Box::whole(const Dims& shape) {
  Box box{shape, shape};
  for (int axis = 0; axis < shape.size(); ++axis) box.first[axis] = 0;
  return box;
}

int64_t Box::elements() const {
  int64_t count = 1;
  for (const int64_t each : extent) count *= each;
  return count;
}

bool Box::contains(const Box& other) const {
  for (int axis = 0; axis < first.size(); ++axis) {
    if (other.first[axis] < first[axis] || other.end(axis) > end(axis)) return false;
  }
  return true;
}

Windows::Windows(const Fused& fused) : fused_(fused), runs_(graph().size()), axes_(graph().size()) {
  for (Id id = 0; id < graph().size(); ++id) {
    const Node& node = graph()[id];
    if (node.as<View>()) runs_[id] = runs_of(node, graph()[node.args[0]].shape);
    if (node.as<Convolution>()) axes_[id] = axes_of(graph(), node);
  }
}

std::vector<Windows::Run> Windows::runs_of(const Node& node, const Dims& source) {
  const View& view = *node.as<View>();
  std::vector<int> inner_first;
  for (int axis = 0; axis < source.size(); ++axis) {
    if (source[axis] > 1) inner_first.push_back(axis);
  }
  std::ranges::sort(inner_first, {}, [&](int axis) { return view.source_strides[axis]; });
  std::vector<Run> runs;
  for (const int axis : inner_first) {
    const int64_t unit = view.source_strides[axis];
    int64_t within = view.offset % unit;
    for (int own = 0; own < node.shape.size(); ++own) {
      if (view.strides[own] % unit != 0) within += (node.shape[own] - 1) * view.strides[own];
    }
    if (within < unit) runs.push_back({unit, 1, {}, {}});
    runs.back().source.push_back(axis);
    runs.back().span *= source[axis];
  }
  for (int own = 0; own < node.shape.size(); ++own) {
    if (node.shape[own] == 1 || view.strides[own] == 0) continue;
    const auto divides = [&](const Run& run) { return view.strides[own] % run.unit == 0; };
    std::find_if(runs.rbegin(), runs.rend(), divides)->own.push_back(own);
  }
  return runs;
}

bool Windows::is_cuttable(Id id) const {
  const Node& node = graph()[id];
  return node.as<Pointwise>() || node.as<View>() || node.as<Remap>() || node.as<Concat>() || node.as<Statistic>() ||
         node.as<Ramp>() || node.as<Input>() || !axes_[id].empty();
}

void Windows::widen(Id id, Box& box) const {
  const Node& node = graph()[id];
  if (!is_cuttable(id)) {
    box = Box::whole(node.shape);
    return;
  }
  // A kernel upsamples whole pixels, so the box must read all copies of each.
  const Block* block = fused_.block(id);
  for (int i = 0; block != nullptr && i < block->options.upsample.size() && !block->options.padding.empty(); ++i) {
    const int axis = 2 + i;
    const int64_t factor = block->options.upsample[i];
    const int64_t pad = on_axis(block->options.padding, i, 0);
    const int64_t overhang = graph()[block->w].shape[axis] - 1 - pad;
    box.set(axis, std::max<int64_t>(box.first[axis] - floor_mod(box.first[axis] - pad, factor), 0),
            std::min(round_up(box.end(axis) + overhang, factor) - overhang, node.shape[axis]));
  }
  const Statistic* statistic = node.as<Statistic>();
  const Convolution* conv = node.as<Convolution>();
  if (conv != nullptr || (statistic != nullptr && statistic->group > 1)) box.set(1, 0, node.shape[1]);
  // No padding can say a box that reads nothing else.
  for (int axis = 2; conv != nullptr && conv->op == Operator::conv && axis < node.shape.size(); ++axis) {
    const Axis& along = axes_[id][axis - 2];
    if (box.first[axis] * along.stride - along.pad >= along.in ||
        (box.end(axis) - 1) * along.stride - along.pad + window_of(along) <= 0)
      box.set(axis, 0, along.out);
  }
}

void Windows::cut(Id id, const Box& box, Piece& piece) const {
  const Node& node = graph()[id];
  piece.reads.clear(), piece.numbers.clear();
  if (node.as<Pointwise>()) {
    for (const Id arg : node.args) piece.reads.push_back({arg, broadcast_from(graph()[arg].shape, box)});
  } else if (node.as<View>()) {
    cut_view(id, box, piece);
  } else if (const Remap* map = node.as<Remap>()) {
    cut_remap(node, graph()[node.args[0]].shape[map->axis], box, piece);
  } else if (node.as<Concat>()) {
    cut_concat(graph(), node, box, piece);
  } else if (const Ramp* ramp = node.as<Ramp>()) {
    piece.numbers.push_back(floor_mod(from(ramp->line, box.first[0]).offset, ramp->line.divisor));
  } else if (const Statistic* statistic = node.as<Statistic>()) {
    Box& read = piece.reads.emplace_back(Part{node.args[0], box}).box;
    for (int axis = 0; axis < node.shape.size(); ++axis) {
      if ((statistic->axes >> axis & 1U) != 0) read.set(axis, 0, graph()[node.args[0]].shape[axis]);
    }
  } else {
    for (const Id arg : node.args) piece.reads.push_back({arg, Box::whole(graph()[arg].shape)});
    if (!axes_[id].empty()) cut_convolution(id, box, piece);
  }
}

// Of each run, only the outermost axis is cut. The numbers are the source's strides, the view's, and the offset.
void Windows::cut_view(Id id, const Box& box, Piece& piece) const {
  const Node& node = graph()[id];
  const View& view = *node.as<View>();
  Box& read = piece.reads.emplace_back(Part{node.args[0], Box::whole(graph()[node.args[0]].shape)}).box;
  const int rank = read.first.size();
  piece.numbers.assign(rank, 1);
  piece.numbers.resize(rank + node.shape.size() + 1);
  int64_t unit = 1;
  for (const Run& run : runs_[id]) {
    int64_t low = view.offset / run.unit % run.span, length = 0;
    for (const int own : run.own) {
      const int64_t step = view.strides[own] / run.unit;
      low += box.first[own] * step, length += (box.extent[own] - 1) * step;
      piece.numbers[rank + own] = step * unit;
    }
    for (const int axis : run.source) piece.numbers[axis] = view.source_strides[axis] / run.unit * unit;
    const int outermost = run.source.back();
    const int64_t step = view.source_strides[outermost] / run.unit;
    read.set(outermost, low / step, (low + length) / step + 1);
    piece.numbers.back() += low % step * unit;
    unit *= step * read.extent[outermost];
  }
}

// The numbers are the padding before and after each axis. A negative one after it is output padding.
void Windows::cut_convolution(Id id, const Box& box, Piece& piece) const {
  Box& read = piece.reads[0].box;
  read.set(0, box.first[0], box.end(0));
  for (int axis = 2; axis < box.first.size(); ++axis) {
    const Axis& along = axes_[id][axis - 2];
    const int64_t stride = along.stride, window = window_of(along), last = along.in - 1;
    if (graph()[id].as<Convolution>()->op == Operator::conv) {
      const int64_t begin = box.first[axis] * stride - along.pad,
                    end = begin + (box.extent[axis] - 1) * stride + window;
      read.set(axis, std::max<int64_t>(begin, 0), std::clamp<int64_t>(end, 1, along.in));
      piece.numbers.insert(piece.numbers.end(), {read.first[axis] - begin, std::max<int64_t>(end - along.in, 0)});
    } else {
      const int64_t begin = box.first[axis] + along.pad, end = begin + box.extent[axis];
      const int64_t low = std::clamp<int64_t>(std::min(ceil_div(begin - window + 1, stride), begin / stride), 0, last);
      const int64_t high = std::min((end - 1) / stride, last);
      read.set(axis, low, high + 1);
      piece.numbers.insert(piece.numbers.end(), {begin - low * stride, high * stride + window - end});
    }
  }
}

Id Windows::build(Graph& tile, Id id, const Box& box, const Piece& piece, std::vector<Id> args) const {
  Node node = graph()[id];
  const std::span<const int64_t> numbers = piece.numbers;
  if (node.as<View>()) {
    const auto rank = static_cast<size_t>(piece.reads[0].box.first.size());
    return tile.view(args[0], Dims(numbers.first(rank)), box.extent, Dims(numbers.subspan(rank, box.extent.size())),
                     numbers.back());
  }
  if (node.as<Concat>() && args.size() == 1 && tile[args[0]].dtype == node.dtype) return args[0];
  if (node.as<Concat>() && args.size() == 1) node.form = Pointwise{Function::copy};
  if (auto* map = std::get_if<Remap>(&node.form)) {
    args = {tile.concat(args, map->axis)};
    map->line.offset = numbers[0];
    if (map->line == Line{} && tile[args[0]].shape == box.extent && tile[args[0]].dtype == node.dtype) return args[0];
  }
  if (auto* ramp = std::get_if<Ramp>(&node.form)) ramp->line.offset = numbers[0];
  if (const Statistic* statistic = node.as<Statistic>())
    return tile.statistic(args[0], statistic->moment, statistic->axes, statistic->group);
  if (!axes_[id].empty()) node.form = with_padding(*node.as<Convolution>(), numbers);
  node.shape = box.extent, node.args = std::move(args);
  return tile.add(std::move(node));
}

std::vector<Link> Windows::links(Id id) const {
  const Node& node = graph()[id];
  std::vector<Link> links;
  const auto link = [&](int axis, Id arg, int from, double pitch) {
    if (from >= 0 && node.shape[axis] > 1 && graph()[arg].shape[from] > 1 && pitch > 0)
      links.push_back({axis, arg, from, pitch});
  };
  const auto ratio = [](int64_t a, int64_t b) { return static_cast<double>(std::abs(a)) / static_cast<double>(b); };
  if (const View* view = node.as<View>()) {
    for (const Run& run : runs_[id]) {
      if (run.own.empty()) continue;
      const int own = std::ranges::max(run.own, {}, [&](int axis) { return view->strides[axis]; });
      link(own, node.args[0], run.source.back(), ratio(view->strides[own], view->source_strides[run.source.back()]));
    }
  } else if (!axes_[id].empty()) {
    const bool transposed = node.as<Convolution>()->op == Operator::conv_transpose;
    link(0, node.args[0], 0, 1);
    for (int axis = 2; axis < node.shape.size(); ++axis) {
      const int64_t stride = axes_[id][axis - 2].stride;
      link(axis, node.args[0], axis, transposed ? ratio(1, stride) : ratio(stride, 1));
    }
  } else if (is_cuttable(id)) {
    const Remap* map = node.as<Remap>();
    for (const Id arg : node.args) {
      for (int axis = 0; axis < node.shape.size(); ++axis) {
        link(axis, arg, axis + graph()[arg].shape.size() - node.shape.size(),
             map != nullptr && map->axis == axis ? ratio(map->line.multiplier, map->line.divisor) : 1);
      }
    }
  }
  return links;
}

}  // namespace tilefold::graph
