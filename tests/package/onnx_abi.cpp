// Compiles only if src/onnx/abi.hpp agrees with ONNX Runtime's own headers.
#include <onnxruntime_c_api.h>

#include <type_traits>

#include "onnx/abi.hpp"
#include "onnx/model.hpp"

namespace {

namespace abi = tilefold::onnx::abi;
using tilefold::onnx::Type;

// Their type, said in ours.
template <class T>
struct Ours {
  using Is =
      std::conditional_t<std::is_enum_v<T> && sizeof(std::conditional_t<std::is_enum_v<T>, T, char>) == sizeof(int),
                         int, T>;
};
template <class T>
using Our = typename Ours<T>::Is;
template <class T>
struct Ours<T*> {
  using Is = Our<T>*;
};
template <class T>
struct Ours<const T> {
  using Is = const Our<T>;
};
template <class Result, class... Parameters, bool kSafe>
struct Ours<Result(Parameters...) noexcept(kSafe)> {
  using Is = Our<Result>(Our<Parameters>...);
};

#define SAME_TYPE(theirs, ours) \
  template <>                   \
  struct Ours<theirs> {         \
    using Is = ours;            \
  }
SAME_TYPE(OrtApi, void);
SAME_TYPE(OrtEpApi, void);
SAME_TYPE(OrtEp, abi::Ep);
SAME_TYPE(OrtEpFactory, abi::EpFactory);
SAME_TYPE(OrtNodeComputeInfo, abi::NodeComputeInfo);
SAME_TYPE(OrtNodeFusionOptions, abi::NodeFusionOptions);

#define IN_TABLE(table, slot, name)                               \
  static_assert(offsetof(table, name) == (slot) * sizeof(void*)); \
  static_assert(std::is_same_v<Our<decltype(table::name)>, decltype(abi::Api::name)>);
#define IN_API(slot, name, ...) IN_TABLE(OrtApi, slot, name)
#define IN_EP_API(slot, name, ...) IN_TABLE(OrtEpApi, slot, name)
TILEFOLD_ORT_API(IN_API)
TILEFOLD_ORT_EP_API(IN_EP_API)

#define MEMBER(type, name)                                                \
  static_assert(offsetof(Ort##type, name) == offsetof(abi::type, name) && \
                std::is_same_v<Our<decltype(Ort##type::name)>, decltype(abi::type::name)>)
MEMBER(ApiBase, GetApi);
MEMBER(ApiBase, GetVersionString);
MEMBER(NodeComputeInfo, ort_version_supported);
MEMBER(NodeComputeInfo, CreateState);
MEMBER(NodeComputeInfo, Compute);
MEMBER(NodeComputeInfo, ReleaseState);
MEMBER(NodeFusionOptions, ort_version_supported);
MEMBER(NodeFusionOptions, drop_constant_initializers);
MEMBER(Ep, ort_version_supported);
MEMBER(Ep, GetName);
MEMBER(Ep, GetCapability);
MEMBER(Ep, Compile);
MEMBER(Ep, ReleaseNodeComputeInfos);
MEMBER(EpFactory, ort_version_supported);
MEMBER(EpFactory, GetName);
MEMBER(EpFactory, GetVendor);
MEMBER(EpFactory, GetSupportedDevices);
MEMBER(EpFactory, CreateEp);
MEMBER(EpFactory, ReleaseEp);
MEMBER(EpFactory, GetVendorId);
MEMBER(EpFactory, GetVersion);
MEMBER(EpFactory, CreateAllocator);
MEMBER(EpFactory, ReleaseAllocator);
MEMBER(EpFactory, CreateDataTransfer);
MEMBER(EpFactory, IsStreamAware);
static_assert(sizeof(OrtEp) <= sizeof(abi::Ep) && sizeof(OrtEpFactory) <= sizeof(abi::EpFactory));

static_assert(ORT_API_VERSION >= abi::kVersion && OrtHardwareDeviceType_CPU == abi::kCpuDevice);
static_assert(ORT_FAIL == abi::kFail && ORT_INVALID_ARGUMENT == abi::kInvalidArgument);
static_assert(ORT_OP_ATTR_INT == abi::kInt && ORT_OP_ATTR_INTS == abi::kInts && ORT_OP_ATTR_FLOAT == abi::kFloat &&
              ORT_OP_ATTR_STRING == abi::kString && ORT_OP_ATTR_TENSOR == abi::kTensor);
static_assert(static_cast<Type>(ONNX_TENSOR_ELEMENT_DATA_TYPE_FLOAT) == Type::float32 &&
              static_cast<Type>(ONNX_TENSOR_ELEMENT_DATA_TYPE_UINT8) == Type::uint8 &&
              static_cast<Type>(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT8) == Type::int8 &&
              static_cast<Type>(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT32) == Type::int32 &&
              static_cast<Type>(ONNX_TENSOR_ELEMENT_DATA_TYPE_INT64) == Type::int64);

}  // namespace
