#include "onnx/partition.hpp"

#include <algorithm>
#include <numeric>

#include "onnx/rules/rule.hpp"

namespace tilefold::onnx {
namespace {

// The rules were written from the operator sets up to this one. A later version of an operator may mean something else.
constexpr int kNewestVersion = 28;

class Partitioner {
 public:
  explicit Partitioner(const Model& model)
      : model_(model),
        count_(static_cast<int>(model.nodes.size())),
        producer_(model.tensors.size(), kAbsent),
        readers_(model.tensors.size()),
        is_size_(model.tensors.size()),
        reasons_(count_),
        stage_(count_),
        group_(count_) {
    std::iota(group_.begin(), group_.end(), 0);
    for (size_t i = 0; i < is_size_.size(); ++i)
      is_size_[i] = model.tensors[i].type == Type::int64 && model.tensors[i].data != nullptr;
    for (int id = 0; id < count_; ++id) visit(id);
  }

  Partition result() && {
    std::vector<bool> convolves(count_), pays(count_);
    for (int id = 0; id < count_; ++id) {
      if (!claims(id) || !is_convolution(model_.nodes[id])) continue;
      const int before = producer_[model_.nodes[id].inputs[0]];
      convolves[root(id)] = true;
      if (gains(model_, model_.nodes[id], before != kAbsent && model_.nodes[before].op == "DequantizeLinear"))
        pays[root(id)] = true;
    }
    std::vector<int> region(count_, kAbsent);
    for (int id = count_ - 1; id >= 0; --id) {
      if (claims(id)) region[id] = pays[root(id)] ? root(id) : region_of_readers(id, region);
    }
    std::map<int, std::vector<int>> members;
    for (int id = 0; id < count_; ++id) {
      if (region[id] != kAbsent && !belongs_to_neighbour(id, region)) {
        members[region[id]].push_back(id);
      } else if (claims(id)) {
        reasons_[id] = region[id] != kAbsent ? "ONNX Runtime may fuse it with its neighbour"
                       : convolves[root(id)] ? "ONNX Runtime is as fast on its convolutions"
                                             : "no convolution runs with it";
        region[id] = kAbsent;
      }
    }
    Partition made{{}, std::move(reasons_)};
    for (auto& [first, nodes] : members) made.regions.push_back(std::move(nodes));
    return made;
  }

 private:
  [[nodiscard]] bool claims(int id) const { return reasons_[id].empty(); }

  int root(int id) {
    while (group_[id] != id) id = group_[id] = group_[group_[id]];
    return id;
  }

  // A stage ends wherever a claimed node feeds one that is not. So the claimed nodes of one stage can run together.
  void visit(int id) {
    const Node& node = model_.nodes[id];
    reasons_[id] = reason_against(node);
    std::vector<int> before;
    for (const std::vector<int>* reads : {&node.inputs, &node.captured}) {
      for (const int tensor : *reads) {
        if (tensor == kAbsent) continue;
        readers_[tensor].push_back(id);
        if (producer_[tensor] != kAbsent) before.push_back(producer_[tensor]);
      }
    }
    for (const int other : before)
      stage_[id] = std::max(stage_[id], stage_[other] + (claims(other) && !claims(id) ? 1 : 0));
    for (const int other : before) {
      if (claims(id) && claims(other) && stage_[other] == stage_[id]) group_[root(other)] = root(id);
    }
    for (const int tensor : node.outputs) {
      if (tensor != kAbsent)
        producer_[tensor] = id, is_size_[tensor] = claims(id) && model_.tensors[tensor].type == Type::int64;
    }
  }

  [[nodiscard]] std::string reason_against(const Node& node) const {
    if (node.assigned) return "it has a provider";
    const Rule* rule = find_rule(node.op);
    if (rule == nullptr) return "tilefold does not have this operator";
    try {
      check_node(node, *rule);
      if (rule->check != nullptr) rule->check(model_, node);
    } catch (const Error& error) {
      return error.what();
    }
    return "";
  }

  void check_node(const Node& node, const Rule& rule) const {
    require(node.version <= kNewestVersion, "its version, ", node.version, ", is newer than tilefold");
    for (const auto& [name, attribute] : node.attributes)
      require(cat(' ', rule.attributes, ' ').find(cat(' ', name, ' ')) != std::string::npos, "it has the attribute ",
              name);
    require(node.input(0) != kAbsent && !node.outputs.empty() && node.outputs[0] != kAbsent,
            "it has no input or no output");
    require(node.op == "Split" || std::ranges::count(node.outputs, kAbsent) + 1 == std::ssize(node.outputs),
            "it has several outputs");
    for (const int tensor : node.outputs) {
      if (tensor != kAbsent) check_tensor(model_.tensors[tensor]);
    }
    for (size_t i = 0; i < node.inputs.size(); ++i) {
      if (node.inputs[i] == kAbsent || rule.operand(i) == '-') continue;
      check_tensor(model_.tensors[node.inputs[i]]);
      check_operand(node.inputs[i], rule.operand(i));
    }
  }

  static void check_tensor(const Tensor& tensor) {
    const Type type = tensor.type;
    require(type == Type::float32 || is_byte(type) || type == Type::int32 || type == Type::int64,
            "its type is not float32 or 8-bit");
    require(tensor.shape.size() <= Dims::kCapacity, "it has more than ", Dims::kCapacity, " axes");
  }

  void check_operand(int id, char kind) const {
    const Tensor& tensor = model_.tensors[id];
    const auto among = [&](std::string_view kinds) { return kinds.find(kind) != std::string_view::npos; };
    if (kind == 'c') return require(tensor.data != nullptr, "an operand is not a small constant");
    if (kind == 'v') {
      require(tensor.type == Type::int64 || producer_[id] == kAbsent || !claims(producer_[id]),
              "it needs a computed value on the host");
      return;
    }
    require(tensor.type == Type::float32 ? among("ftnma")
            : is_byte(tensor.type)       ? among("btwma")
            : tensor.type == Type::int32 ? among("wa")
                                         : is_size_[id] && among("nma"),
            "it works on integers");
  }

  // A node of an earlier stage joins the one region that reads it, as dequantised weights do.
  [[nodiscard]] int region_of_readers(int id, const std::vector<int>& region) const {
    std::optional<int> found;
    for (const int tensor : model_.nodes[id].outputs) {
      if (tensor == kAbsent) continue;
      if (model_.tensors[tensor].leaves_graph) return kAbsent;
      for (const int reader : readers_[tensor]) {
        if (found.value_or(region[reader]) != region[reader]) return kAbsent;
        found = region[reader];
      }
    }
    return found.value_or(kAbsent);
  }

  // ONNX Runtime runs an operator in 8 bits only if it has the conversions on both sides of it.
  [[nodiscard]] bool belongs_to_neighbour(int id, const std::vector<int>& region) const {
    const Node& node = model_.nodes[id];
    const auto outside = [&](int other) { return other == kAbsent || region[other] != region[id]; };
    const std::vector<int>& readers = readers_[node.outputs[0]];
    if (node.op == "DequantizeLinear") return !readers.empty() && std::ranges::all_of(readers, outside);
    return node.op == "QuantizeLinear" && producer_[node.inputs[0]] != kAbsent && outside(producer_[node.inputs[0]]);
  }

  const Model& model_;
  int count_;
  std::vector<int> producer_;
  std::vector<std::vector<int>> readers_;
  std::vector<bool> is_size_;
  std::vector<std::string> reasons_;
  std::vector<int> stage_, group_;
};

}  // namespace

Partition partition(const Model& model) { return Partitioner(model).result(); }

}  // namespace tilefold::onnx
