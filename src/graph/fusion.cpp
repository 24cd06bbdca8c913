#include "graph/fusion.hpp"

#include <algorithm>
#include <cmath>
#include <utility>

#include "core/geometry.hpp"
#include "core/quantization.hpp"

namespace tilefold::graph {
namespace {

// Past this factor the summed taps cost more than writing the upsampled tensor does.
constexpr int64_t kMostUpsampling = 8;

// Stands among a node's users for the graph's caller.
constexpr Id kCaller = -1;

Dims spread(const Dims& given, int rank, int64_t otherwise) {
  Dims all;
  for (int axis = 0; axis < rank; ++axis) all.push_back(on_axis(given, axis, otherwise));
  return all;
}

void spread_padding(ConvOptions& options, int rank) {
  options.padding_end = spread(options.padding_end.empty() ? options.padding : options.padding_end, rank, 0);
  options.padding = spread(options.padding, rank, 0);
}

bool all_ones(const Dims& dims) {
  return std::all_of(dims.begin(), dims.end(), [](int64_t value) { return value == 1; });
}

bool is_slice(const Graph& graph, Id id) {
  const View* view = graph[id].as<View>();
  if (view == nullptr || view->strides.size() != view->source_strides.size()) return false;
  for (int axis = 0; axis < view->strides.size(); ++axis) {
    const int64_t extent = graph[id].shape[axis];
    if (extent > 1 &&
        (view->strides[axis] != view->source_strides[axis] || extent > graph[graph[id].args[0]].shape[axis]))
      return false;
  }
  return true;
}

// Where the slice starts, if it is a box within its argument.
std::optional<Dims> corner_of(const Graph& graph, Id slice) {
  if (!is_slice(graph, slice)) return std::nullopt;
  const View& view = *graph[slice].as<View>();
  const Dims& whole = graph[graph[slice].args[0]].shape;
  Dims corner;
  for (int axis = 0; axis < whole.size(); ++axis) {
    corner.push_back(whole[axis] == 1 ? 0 : view.offset / view.source_strides[axis] % whole[axis]);
    if (corner[axis] + graph[slice].shape[axis] > whole[axis]) return std::nullopt;
  }
  return corner;
}

// A block's epilogue as it grows, in the order in which kernels apply it.
class Epilogue {
 public:
  Epilogue(Graph& graph, Id conv) : graph_(&graph), last_(conv), shape_(graph[conv].shape), dtype_(graph[conv].dtype) {
    const Node& node = graph[conv];
    block_ = {node.as<Convolution>()->op, *node.as<Convolution>()->options, node.args[0], node.args[1]};
    if (node.args.size() > 2) block_.bias = node.args[2];
    block_.levels = node.as<Convolution>()->levels;
    const Input* w = graph[block_.w].as<Input>();
    folds_ = !block_.levels && (w == nullptr || w->weights == Weights::changing);
  }

  [[nodiscard]] Id last() const { return last_; }
  [[nodiscard]] const Block& block() const { return block_; }
  /// Whether the last node has the type that the kernel stores.
  [[nodiscard]] bool complete() const { return (*graph_)[last_].dtype == dtype_; }

  /// Takes the only user of the last node, if it can.
  bool take(Id id) {
    const Node node = (*graph_)[id];
    if (is_integer(dtype_) || node.shape != shape_ || !node.as<Pointwise>() ||
        (node.dtype != dtype_ && node.dtype != DType::float32))
      return false;
    const auto [function, activation] = *node.as<Pointwise>();
    const bool first = node.args[0] == last_;
    bool taken = function == Function::copy || function == Function::round;
    if (function == Function::activation && stage_ < Stage::activated) {
      block_.options.activation = activation;
      stage_ = Stage::activated, taken = true;
    } else if (function == Function::add || (function == Function::subtract && first)) {
      taken = shift(function, node.args[first ? 1 : 0]);
    } else if (function == Function::multiply || (function == Function::divide && first)) {
      taken = scale(function, node.args[first ? 1 : 0]);
    }
    if (taken) last_ = id;
    return taken;
  }

 private:
  enum class Stage { affine, summed, scaled, activated };

  [[nodiscard]] bool per_channel(Id id) const {
    if (!folds_) return false;
    const Dims& shape = (*graph_)[id].shape;
    for (int axis = 0; axis < shape.size(); ++axis) {
      if (shape[axis] != 1 && axis + shape_.size() - shape.size() != 1) return false;
    }
    return true;
  }

  Id as_vector(Id id) {
    const int64_t stride = (*graph_)[id].elements() == 1 ? 0 : 1;
    return graph_->view(id, dense_strides((*graph_)[id].shape), {shape_[1]}, {stride});
  }

  Id combine(Function function, std::optional<Id> left, float otherwise, Id right) {
    return graph_->apply(function, {left ? *left : graph_->constant(otherwise), as_vector(right)});
  }

  bool shift(Function function, Id other) {
    if (stage_ == Stage::activated || (stage_ == Stage::scaled && !folds_)) return false;
    if (block_.residual && (stage_ != Stage::summed || !per_channel(other))) return false;
    if (!per_channel(other) && (function != Function::add || (*graph_)[other].dtype != dtype_)) return false;
    // The output's scale would apply to this term too.
    if (stage_ == Stage::scaled) fold_scale(graph_->constant(std::exchange(block_.options.output_scale, 1.F)));
    if (per_channel(other)) {
      block_.bias = combine(function, block_.bias, 0, other);
    } else {
      block_.residual = other;
    }
    stage_ = block_.residual ? Stage::summed : Stage::affine;
    return true;
  }

  void fold_scale(Id factor) {
    block_.scale = combine(Function::multiply, block_.scale, 1, factor);
    if (block_.bias) block_.bias = combine(Function::multiply, block_.bias, 0, factor);
  }

  bool scale(Function function, Id other) {
    // A factor of 0 or infinity does not distribute over a sum.
    const Constant* number = (*graph_)[other].as<Constant>();
    if (number != nullptr) {
      const float before = block_.options.output_scale;
      const float factor = function == Function::multiply ? before * number->value : before / number->value;
      if (stage_ == Stage::activated || !std::isnormal(factor)) return false;
      block_.options.output_scale = factor;
      stage_ = Stage::scaled;
      return true;
    }
    if (stage_ != Stage::affine || function != Function::multiply || !per_channel(other)) return false;
    fold_scale(other);
    return true;
  }

  Graph* graph_;
  Id last_;
  Dims shape_;
  DType dtype_;
  Block block_{};
  Stage stage_ = Stage::affine;
  bool folds_;  // whether the scale and the bias, which are packed with the weights, may take other nodes
};

class Fuser {
 public:
  Fuser(Graph graph, std::span<const Output> outputs) : fused_{std::move(graph), {}, {}}, made_(fused_.graph.size()) {
    users_.resize(made_);
    for (const Output& output : outputs) users_.at(output.node).push_back(kCaller);
    for (Id id = made_ - 1; id >= 0; --id) {
      if (users_[id].empty()) continue;
      for (const Id arg : fused_.graph[id].args) users_[arg].push_back(id);
    }
    for (Id id = 0; id < made_; ++id) take_crop(id);
    fused_.blocks.resize(made_);
    taken_.resize(made_);
    // Where two convolutions are added, the later one takes the sum.
    for (Id id = made_ - 1; id >= 0; --id) {
      if (!users_[id].empty() && fused_.graph[id].as<Convolution>()) take_epilogue(id);
    }
    fused_.blocks.resize(fused_.graph.size());
    for (std::optional<Block>& block : fused_.blocks) {
      if (block && !block->levels) take_prologue(*block);
    }
    put_in_order(outputs);
  }

  Fused result() && { return std::move(fused_); }

 private:
  // If all users of a transposed convolution crop it alike, as causal decoders do, that is more padding.
  void take_crop(Id id) {
    Graph& graph = fused_.graph;
    const Convolution* conv = graph[id].as<Convolution>();
    const std::vector<Id>& users = users_[id];
    if (conv == nullptr || conv->op != Operator::conv_transpose || conv->options->auto_pad != AutoPad::none ||
        !conv->options->output_shape.empty() || users.empty() || users[0] == kCaller)
      return;
    const std::optional<Dims> corner = corner_of(graph, users[0]);
    const Dims whole = graph[id].shape, part = graph[users[0]].shape;
    const auto crops_alike = [&](Id user) { return graph[user].shape == part && corner_of(graph, user) == corner; };
    if (!corner || part[0] != whole[0] || part[1] != whole[1] || !std::ranges::all_of(users, crops_alike)) return;
    ConvOptions options = *conv->options;
    spread_padding(options, whole.size() - 2);
    for (int axis = 2; axis < whole.size(); ++axis) {
      options.padding[axis - 2] += (*corner)[axis];
      options.padding_end[axis - 2] += whole[axis] - part[axis] - (*corner)[axis];
    }
    const Convolution cropped{conv->op, std::make_shared<const ConvOptions>(std::move(options)), conv->levels};
    graph.replace(id, {cropped, graph[id].dtype, part, graph[id].args});
    for (const Id user : users) graph.replace(user, {Pointwise{Function::copy}, graph[id].dtype, part, {id}});
  }

  void take_epilogue(Id conv) {
    Epilogue growing(fused_.graph, conv), best = growing;
    while (users_[growing.last()].size() == 1) {
      const Id next = users_[growing.last()][0];
      if (next == kCaller || taken_[next] || !growing.take(next)) break;
      if (growing.complete()) best = growing;
    }
    for (Id id = conv; id != best.last();) taken_[id = users_[id][0]] = true;
    fused_.blocks[best.last()] = best.block();
  }

  // Zero padding, then nearest upsampling, on the way from the convolution back to what is stored.
  void take_index_maps(Block& block) const {
    const Graph& graph = fused_.graph;
    ConvOptions& options = block.options;
    const int rank = graph[block.x].shape.size() - 2;
    if (block.op != Operator::conv || options.auto_pad != AutoPad::none) return;
    spread_padding(options, rank);
    Dims factors = spread({}, rank, 1);
    for (const Remap* map = nullptr; (map = graph[block.x].as<Remap>()) != nullptr && map->axis >= 2;) {
      const Id source = graph[block.x].args[0];
      const int64_t extent = graph[block.x].shape[map->axis], given = graph[source].shape[map->axis];
      const auto [multiplier, offset, divisor] = map->line;
      const int axis = map->axis - 2;
      if (multiplier != 1 || factors[axis] != 1) break;
      if (divisor == 1 && map->edge == Edge::fill && map->fill == 0 && offset <= 0 && extent + offset >= given) {
        options.padding[axis] -= offset;
        options.padding_end[axis] += extent + offset - given;
      } else if (offset == 0 && extent == given * divisor && divisor <= kMostUpsampling && all_ones(options.stride) &&
                 all_ones(options.dilation)) {
        factors[axis] = divisor;
      } else {
        break;
      }
      block.x = source;
    }
    if (!all_ones(factors)) options.upsample = factors;
  }

  // A rectifier is taken where it would be a pass of its own: all its users convolve it, and its argument is stored.
  void take_prologue(Block& block) const {
    const Graph& graph = fused_.graph;
    take_index_maps(block);
    const Node& x = graph[block.x];
    if (!x.is(Function::activation) || fused_.block(block.x) != nullptr) return;
    const Activation& activation = x.as<Pointwise>()->activation;
    const Id source = x.args[0];
    const Id whole = is_slice(graph, source) ? graph[source].args[0] : source;
    const auto convolves = [&](Id user) {
      return user != kCaller && (graph[user].as<Convolution>() || graph[user].as<Remap>());
    };
    if ((activation.kind == ActivationKind::relu || activation.kind == ActivationKind::leaky_relu) &&
        (graph[whole].as<Input>() || fused_.block(whole) != nullptr) && graph[source].dtype == x.dtype &&
        std::all_of(users_[block.x].begin(), users_[block.x].end(), convolves)) {
      block.options.input_activation = activation;
      block.x = source;
    }
  }

  void put_in_order(std::span<const Output> outputs) {
    std::vector<bool> needed(fused_.graph.size());
    std::vector<Id> stack;
    for (const Output& output : outputs) stack.push_back(output.node);
    while (!stack.empty()) {
      const Id id = stack.back();
      stack.pop_back();
      if (needed[id]) continue;
      needed[id] = true;
      for (const Id arg : fused_.reads(id)) stack.push_back(arg);
    }
    for (Id id = 0; id < made_; ++id) visit(id, needed);
  }

  void visit(Id id, std::vector<bool>& needed) {
    if (!needed[id]) return;
    needed[id] = false;
    for (const Id arg : fused_.reads(id)) visit(arg, needed);
    fused_.order.push_back(id);
  }

  Fused fused_;
  int made_;  // the nodes that the graph came with
  std::vector<std::vector<Id>> users_;
  std::vector<bool> taken_;
};

}  // namespace

std::vector<Id> Fused::reads(Id id) const {
  const Block* found = block(id);
  if (found == nullptr) return graph[id].args;
  std::vector<Id> all{found->x, found->w};
  for (const std::optional<Id>& operand : {found->residual, found->scale, found->bias}) {
    if (operand) all.push_back(*operand);
  }
  return all;
}

Fused fuse(Graph graph, std::span<const Output> outputs) { return Fuser(std::move(graph), outputs).result(); }

}  // namespace tilefold::graph
