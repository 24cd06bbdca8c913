// What ONNX Runtime loads: the factory, one provider for each session, and the node of each region.
#include <algorithm>
#include <charconv>
#include <utility>

#include "cpu/runtime/cores.hpp"
#include "onnx/partition.hpp"
#include "onnx/region.hpp"
#include "onnx/rules/rule.hpp"
#include "plan/json.hpp"

#ifdef _WIN32
#define TILEFOLD_ONNX_EXPORT extern "C" __declspec(dllexport)
#else
#define TILEFOLD_ONNX_EXPORT extern "C" __attribute__((visibility("default")))
#endif

namespace tilefold::onnx {
namespace {

constexpr const char* kName = "TilefoldExecutionProvider";
// The host files a provider's options among the session's, under the provider's name in lower case.
constexpr std::string_view kOptionPrefix = "ep.tilefoldexecutionprovider.";
constexpr int64_t kMostThreads = 4096;

// No exception may reach the host.
template <class Work>
abi::Status guarded(Work work) noexcept {
  try {
    work();
    return nullptr;
  } catch (const Error& error) {
    return ort().CreateStatus(error.code() == ErrorCode::invalid_argument ? abi::kInvalidArgument : abi::kFail,
                              error.what());
  } catch (const std::exception& error) {
    return ort().CreateStatus(abi::kFail, error.what());
  }
}

int64_t count_from(const std::string& key, const std::string& text, int64_t most) {
  int64_t value = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), value);
  require(error == std::errc() && end == text.data() + text.size() && value >= 1 && value <= most, key, " is \"", text,
          "\", but must be a whole number from 1 to ", most);
  return value;
}

// What became of the nodes of the session that this thread is making, as lines of JSON. The host may ask about one
// graph several times, and its last question counts.
struct Record {
  std::map<std::string, std::string> declined;
  std::string claimed;
  int regions = 0;
};
thread_local std::optional<Record> record;

std::string line_of(const Node& node, std::string_view key, const std::string& value) {
  return cat("{\"op\": ", json::quote(node.op), ", \"name\": ", json::quote(node.name), ", \"", key, "\": ", value,
             "}\n");
}

struct RegionNode : abi::NodeComputeInfo {
  RegionNode(Model model, std::shared_ptr<Settings> settings) : region(std::move(model), std::move(settings)) {
    CreateState = [](NodeComputeInfo*, OrtNodeComputeContext*, void** state) -> abi::Status {
      return *state = nullptr, nullptr;
    };
    Compute = [](NodeComputeInfo* self, void*, OrtKernelContext* context) {
      return guarded([&] { static_cast<RegionNode*>(self)->region.run(context); });
    };
    ReleaseState = [](NodeComputeInfo*, void*) {};
  }

  Region region;
};

class Provider : public abi::Ep {
 public:
  explicit Provider(const OrtSessionOptions* options) : settings_(std::make_shared<Settings>()) {
    settings_->threads = cpu::default_thread_count();
    for (const auto& [key, value] : read_settings(options, kOptionPrefix)) {
      require(key == "threads" || key == "memory_limit", "an option is \"", key,
              "\", but must be threads or memory_limit");
      if (key == "threads") settings_->threads = static_cast<int>(count_from(key, value, kMostThreads));
      if (key == "memory_limit") settings_->memory_limit = count_from(key, value, INT64_MAX);
    }
    GetName = [](const Ep*) { return kName; };
    GetCapability = [](Ep* self, const OrtGraph* graph, OrtEpGraphSupportInfo* support) {
      return guarded([&] { static_cast<Provider*>(self)->claim(graph, support); });
    };
    Compile = [](Ep* self, const OrtGraph** graphs, const OrtNode** fused, size_t count, abi::NodeComputeInfo** infos,
                 OrtNode**) {
      return guarded([&] {
        for (size_t i = 0; i < count; ++i) infos[i] = static_cast<Provider*>(self)->compile(graphs[i], fused[i]);
      });
    };
    // The provider owns them, so that none is lost where a session fails halfway.
    ReleaseNodeComputeInfos = [](Ep*, abi::NodeComputeInfo**, size_t) {};
  }

 private:
  void claim(const OrtGraph* graph, OrtEpGraphSupportInfo* support) const {
    const Model model = read_model(graph);
    Partition parts = partition(model);
    // Version 1.23 names no parent for a subgraph at this stage.
    const bool is_subgraph = std::ranges::any_of(model.tensors, &Tensor::from_outside);
    if (takes_one_answer() && (is_subgraph || !nodes_.empty())) {
      for (const std::vector<int>& region : std::exchange(parts.regions, {})) {
        for (const int id : region) parts.reasons[id] = "a subgraph needs ONNX Runtime 1.25";
      }
    }
    const std::vector<const OrtNode*> nodes = nodes_of(graph);
    for (const std::vector<int>& region : parts.regions) {
      std::vector<const OrtNode*> members;
      members.reserve(region.size());
      for (const int id : region) members.push_back(nodes[id]);
      const abi::NodeFusionOptions options;
      check(ort().EpGraphSupportInfo_AddNodesToFuse(support, members.data(), members.size(), &options));
    }
    if (!record) return;
    const char* name = nullptr;
    check(ort().Graph_GetName(graph, &name));
    std::string& lines = record->declined[name] = "";
    for (size_t id = 0; id < nodes.size(); ++id) {
      if (!parts.reasons[id].empty() && !model.nodes[id].assigned)
        lines += line_of(model.nodes[id], "reason", json::quote(parts.reasons[id]));
    }
  }

  RegionNode* compile(const OrtGraph* graph, const OrtNode* fused) {
    Model model = read_model(graph, fused);
    if (record) {
      for (const Node& node : model.nodes) record->claimed += line_of(node, "region", cat(record->regions));
      ++record->regions;
    }
    return &nodes_.emplace_back(std::move(model), settings_);
  }

  std::shared_ptr<Settings> settings_;
  std::deque<RegionNode> nodes_;
};

abi::EpFactory make_factory() {
  using abi::EpFactory;
  EpFactory factory;
  factory.GetName = [](const EpFactory*) { return kName; };
  factory.GetVendor = [](const EpFactory*) { return "tilefold"; };
  factory.GetVendorId = [](const EpFactory*) { return 0U; };
  factory.GetVersion = [](const EpFactory*) { return TILEFOLD_ONNX_VERSION; };
  factory.GetSupportedDevices = [](EpFactory* self, const OrtHardwareDevice* const* devices, size_t count,
                                   OrtEpDevice** made, size_t most, size_t* made_count) {
    *made_count = 0;
    return guarded([&] {
      for (size_t i = 0; i < count && *made_count == 0 && most > 0; ++i) {
        if (ort().HardwareDevice_Type(devices[i]) != abi::kCpuDevice) continue;
        check(ort().CreateEpDevice(self, devices[i], nullptr, nullptr, made));
        *made_count = 1;
      }
    });
  };
  factory.CreateEp = [](EpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, size_t,
                        const OrtSessionOptions* options, const OrtLogger*, abi::Ep** made) {
    *made = nullptr;
    return guarded([&] { *made = new Provider(options); });
  };
  factory.ReleaseEp = [](EpFactory*, abi::Ep* provider) { delete static_cast<Provider*>(provider); };
  factory.CreateAllocator = [](EpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*,
                               OrtAllocator** made) -> abi::Status { return *made = nullptr, nullptr; };
  factory.ReleaseAllocator = [](EpFactory*, OrtAllocator*) {};
  factory.CreateDataTransfer = [](EpFactory*, OrtDataTransferImpl** made) -> abi::Status {
    return *made = nullptr, nullptr;
  };
  factory.IsStreamAware = [](const EpFactory*) { return false; };
  return factory;
}

}  // namespace

// NOLINTBEGIN(readability-identifier-naming): the host looks for these names
TILEFOLD_ONNX_EXPORT abi::Status CreateEpFactories(const char* /*name*/, const abi::ApiBase* base,
                                                   const OrtLogger* /*logger*/, abi::EpFactory** factories, size_t most,
                                                   size_t* count) {
  static abi::EpFactory factory = make_factory();
  *count = most > 0 && connect(*base) ? 1 : 0;
  if (*count > 0) factories[0] = &factory;
  return nullptr;
}

TILEFOLD_ONNX_EXPORT abi::Status ReleaseEpFactory(abi::EpFactory* /*factory*/) { return nullptr; }
// NOLINTEND(readability-identifier-naming)

/// For `tilefold.onnx.report`. Returns what this thread has recorded, valid until its next call, and starts or stops.
TILEFOLD_ONNX_EXPORT const char* tilefold_onnx_record(bool starts) {
  thread_local std::string text;
  text = record ? record->claimed : "";
  if (record) {
    for (const auto& [graph, lines] : record->declined) text += lines;
  }
  record = starts ? std::optional(Record{}) : std::nullopt;
  return text.c_str();
}

}  // namespace tilefold::onnx
