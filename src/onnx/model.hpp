// An ONNX graph, copied out of the host's.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "tilefold/tensor.hpp"

namespace tilefold::onnx {

/// ONNX's numbers for the element types that have a meaning here.
enum class Type { unknown = 0, float32 = 1, uint8 = 2, int8 = 3, int32 = 6, int64 = 7 };

constexpr bool is_byte(Type type) { return type == Type::uint8 || type == Type::int8; }
constexpr int64_t size_of(Type type) { return type == Type::int64 ? 8 : is_byte(type) ? 1 : 4; }

using Ints = std::vector<int64_t>;

template <class Shape>
int64_t elements_of(const Shape& shape) {
  int64_t count = 1;
  for (const int64_t extent : shape) count *= extent;
  return count;
}

struct Tensor {
  std::string name;
  Type type = Type::unknown;
  Ints shape{};  ///< with -1 for an unknown extent; empty for a scalar, and for an unknown rank
  bool constant = false, leaves_graph = false;
  bool from_outside = false;   ///< whether it belongs to a graph around this one
  const void* data = nullptr;  ///< of a small constant, while the host's graph lasts
};

/// A tensor attribute holds its first element.
struct Attribute {
  Ints ints{};
  float number = 0;
  std::string text{};
};

constexpr int kAbsent = -1;

struct Node {
  std::string op, name;  ///< the operator has its domain before it, unless that is ONNX's own
  int version = 0;       ///< the operator set that last changed the operator
  bool assigned = false;
  std::vector<int> inputs{}, outputs{};
  std::vector<int> captured{};  ///< what its subgraphs read
  std::map<std::string, Attribute, std::less<>> attributes{};

  [[nodiscard]] int input(size_t i) const { return i < inputs.size() ? inputs[i] : kAbsent; }
  [[nodiscard]] const Attribute* find(std::string_view key) const {
    const auto found = attributes.find(key);
    return found == attributes.end() ? nullptr : &found->second;
  }
  [[nodiscard]] Ints ints(std::string_view key) const { return find(key) != nullptr ? find(key)->ints : Ints{}; }
  [[nodiscard]] int64_t integer(std::string_view key, int64_t otherwise) const {
    return ints(key).empty() ? otherwise : find(key)->ints[0];
  }
  [[nodiscard]] float number(std::string_view key, float otherwise) const {
    return find(key) != nullptr ? find(key)->number : otherwise;
  }
  [[nodiscard]] std::string text(std::string_view key, const char* otherwise) const {
    return find(key) != nullptr ? find(key)->text : otherwise;
  }
};

/// Each node comes after those that it reads.
struct Model {
  std::vector<Tensor> tensors;
  std::vector<Node> nodes;
  std::vector<int> inputs, outputs;  ///< of a region, in the order of the node that stands for it

  /// Null if the node leaves that input out.
  [[nodiscard]] const Tensor* input(const Node& node, size_t i) const {
    return node.input(i) == kAbsent ? nullptr : &tensors[node.inputs[i]];
  }
};

/// A dense tensor that a run is given.
struct Argument {
  Dims shape;
  const void* data;
};

}  // namespace tilefold::onnx
