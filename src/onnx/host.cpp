#include "onnx/host.hpp"

#include <cstring>
#include <memory>
#include <stdexcept>
#include <unordered_map>

#include "onnx/rules/rule.hpp"

namespace tilefold::onnx {
namespace {

// Rules look at exponents, scales and the like. Asking for a large constant could make the host copy it.
constexpr int64_t kMostReadElements = 64;

abi::Api api;
bool is_before_1_25 = false;

template <class Function>
void fetch(Function& function, abi::Table table, size_t slot) {
  std::memcpy(&function, static_cast<const char*>(table) + slot * sizeof function, sizeof function);
}

template <class Result, class Of>
Result ask(abi::Status (*get)(Of*, Result*), std::type_identity_t<Of*> of) {
  Result result{};
  check(get(of, &result));
  return result;
}

template <class Item, class Of>
std::vector<Item> list(abi::Status (*count)(const Of*, size_t*), abi::Status (*get)(const Of*, Item*, size_t),
                       const Of* of) {
  std::vector<Item> items(ask(count, of));
  if (!items.empty()) check(get(of, items.data(), items.size()));
  return items;
}

std::string text_of(const char* text) { return text == nullptr ? "" : text; }

using ShapeInfo = std::unique_ptr<OrtTensorTypeAndShapeInfo, void (*)(OrtTensorTypeAndShapeInfo*)>;
ShapeInfo info_of(const OrtValue* value) {
  return {ask(api.GetTensorTypeAndShape, value), api.ReleaseTensorTypeAndShapeInfo};
}

Ints shape_of(const OrtTensorTypeAndShapeInfo* info) { return list(api.GetDimensionsCount, api.GetDimensions, info); }
Type type_of(const OrtTensorTypeAndShapeInfo* info) { return static_cast<Type>(ask(api.GetTensorElementType, info)); }

// A call with no room fails, and tells how much is needed.
template <class Container>
Container read_array(const OrtOpAttr* attribute, int kind) {
  size_t bytes = 0;
  if (const abi::Status status = api.ReadOpAttr(attribute, kind, nullptr, 0, &bytes)) api.ReleaseStatus(status);
  Container values(bytes / sizeof(typename Container::value_type), 0);
  if (bytes > 0) check(api.ReadOpAttr(attribute, kind, values.data(), bytes, &bytes));
  return values;
}

Attribute read_attribute(const OrtOpAttr* attribute) {
  Attribute read;
  size_t bytes = 0;
  const int kind = ask(api.OpAttr_GetType, attribute);
  if (kind == abi::kInt) check(api.ReadOpAttr(attribute, kind, &read.ints.emplace_back(), sizeof(int64_t), &bytes));
  if (kind == abi::kFloat) check(api.ReadOpAttr(attribute, kind, &read.number, sizeof(float), &bytes));
  if (kind == abi::kInts) read.ints = read_array<Ints>(attribute, kind);
  if (kind == abi::kString) read.text = text_of(read_array<std::string>(attribute, kind).c_str());
  if (kind == abi::kTensor) {
    const std::unique_ptr<OrtValue, void (*)(OrtValue*)> value(ask(api.OpAttr_GetTensorAttributeAsOrtValue, attribute),
                                                               api.ReleaseValue);
    const ShapeInfo info = info_of(value.get());
    if (elements_of(shape_of(info.get())) == 0) return read;
    const void* data = ask(api.GetTensorData, value.get());
    if (type_of(info.get()) == Type::float32) std::memcpy(&read.number, data, sizeof(float));
    if (type_of(info.get()) == Type::int64) std::memcpy(&read.ints.emplace_back(), data, sizeof(int64_t));
  }
  return read;
}

class Reader {
 public:
  Reader(const OrtGraph* graph, const OrtNode* fused) : reads_data_(fused == nullptr) {
    for (const OrtNode* node : nodes_of(graph)) model.nodes.push_back(read_node(node));
    if (fused == nullptr) return;
    model.inputs = tensors(list(api.Node_GetNumInputs, api.Node_GetInputs, fused));
    model.outputs = tensors(list(api.Node_GetNumOutputs, api.Node_GetOutputs, fused));
  }

  Model model;

 private:
  Node read_node(const OrtNode* from) {
    const std::string domain = text_of(ask(api.Node_GetDomain, from)),
                      op = text_of(ask(api.Node_GetOperatorType, from));
    Node node{domain.empty() || domain == "ai.onnx" ? op : domain + '.' + op, text_of(ask(api.Node_GetName, from)),
              ask(api.Node_GetSinceVersion, from), !text_of(ask(api.Node_GetEpName, from)).empty()};
    node.inputs = tensors(list(api.Node_GetNumInputs, api.Node_GetInputs, from));
    node.outputs = tensors(list(api.Node_GetNumOutputs, api.Node_GetOutputs, from));
    node.captured = tensors(list(api.Node_GetNumImplicitInputs, api.Node_GetImplicitInputs, from));
    if (find_rule(node.op) == nullptr) return node;
    for (const OrtOpAttr* attribute : list(api.Node_GetNumAttributes, api.Node_GetAttributes, from))
      node.attributes[text_of(ask(api.OpAttr_GetName, attribute))] = read_attribute(attribute);
    return node;
  }

  std::vector<int> tensors(const std::vector<const OrtValueInfo*>& values) {
    std::vector<int> ids;
    for (const OrtValueInfo* value : values) {
      const std::string name = value == nullptr ? "" : text_of(ask(api.GetValueInfoName, value));
      if (!name.empty() && ids_.emplace(name, static_cast<int>(model.tensors.size())).second)
        model.tensors.push_back(read_tensor(value, name));
      ids.push_back(name.empty() ? kAbsent : ids_[name]);
    }
    return ids;
  }

  Tensor read_tensor(const OrtValueInfo* value, const std::string& name) const {
    Tensor tensor{.name = name,
                  .constant = ask(api.ValueInfo_IsConstantInitializer, value),
                  .leaves_graph = ask(api.ValueInfo_IsGraphOutput, value),
                  .from_outside = ask(api.ValueInfo_IsFromOuterScope, value)};
    const OrtTypeInfo* type = nullptr;
    if (const abi::Status untyped = api.GetValueInfoTypeInfo(value, &type)) api.ReleaseStatus(untyped);
    if (const OrtTensorTypeAndShapeInfo* info = type == nullptr ? nullptr : ask(api.CastTypeInfoToTensorInfo, type))
      tensor.type = type_of(info), tensor.shape = shape_of(info);
    if (!reads_data_ || !tensor.constant || elements_of(tensor.shape) > kMostReadElements) return tensor;
    if (const OrtValue* stored = ask(api.ValueInfo_GetInitializerValue, value)) {
      tensor.shape = shape_of(info_of(stored).get());
      tensor.data = ask(api.GetTensorData, stored);
    }
    return tensor;
  }

  bool reads_data_;
  std::unordered_map<std::string, int> ids_;
};

}  // namespace

bool connect(const abi::ApiBase& base) {
  abi::Table table = base.GetApi(abi::kVersion);
  if (table == nullptr) return false;
  const std::string_view version = base.GetVersionString();
  is_before_1_25 = version.starts_with("1.23.") || version.starts_with("1.24.");
#define TILEFOLD_FETCH(slot, name, ...) fetch(api.name, table, slot);
  TILEFOLD_ORT_API(TILEFOLD_FETCH)
  table = api.GetEpApi();
  TILEFOLD_ORT_EP_API(TILEFOLD_FETCH)
#undef TILEFOLD_FETCH
  return true;
}

const abi::Api& ort() { return api; }

bool takes_one_answer() { return is_before_1_25; }

void check(abi::Status status) {
  if (status == nullptr) return;
  const std::unique_ptr<OrtStatus, void (*)(OrtStatus*)> owned(status, api.ReleaseStatus);
  throw std::runtime_error(api.GetErrorMessage(status));
}

std::vector<const OrtNode*> nodes_of(const OrtGraph* graph) {
  return list(api.Graph_GetNumNodes, api.Graph_GetNodes, graph);
}

Model read_model(const OrtGraph* graph, const OrtNode* fused) { return std::move(Reader(graph, fused).model); }

std::map<std::string, std::string> read_settings(const OrtSessionOptions* options, std::string_view prefix) {
  const std::unique_ptr<OrtKeyValuePairs, void (*)(OrtKeyValuePairs*)> pairs(
      ask(api.GetSessionOptionsConfigEntries, options), api.ReleaseKeyValuePairs);
  const char *const *keys = nullptr, *const *values = nullptr;
  size_t count = 0;
  api.GetKeyValuePairs(pairs.get(), &keys, &values, &count);
  std::map<std::string, std::string> settings;
  for (size_t i = 0; i < count; ++i) {
    if (const std::string key = keys[i]; key.starts_with(prefix)) settings[key.substr(prefix.size())] = values[i];
  }
  return settings;
}

Argument Kernel::input(size_t index) const {
  const OrtValue* value = nullptr;
  check(api.KernelContext_GetInput(context_, index, &value));
  return {Dims(shape_of(info_of(value).get())), ask(api.GetTensorData, value)};
}

void* Kernel::output(size_t index, const Dims& shape) const {
  OrtValue* value = nullptr;
  check(api.KernelContext_GetOutput(context_, index, shape.begin(), shape.size(), &value));
  return ask(api.GetTensorMutableData, value);
}

void Kernel::run(int count, Job job, void* state) {
  std::pair work{job, state};
  const auto each = [](void* given, size_t index) {
    const auto& [what, with] = *static_cast<decltype(work)*>(given);
    what(with, static_cast<int>(index));
  };
  check(api.KernelContext_ParallelFor(context_, each, count, 0, &work));
}

}  // namespace tilefold::onnx
