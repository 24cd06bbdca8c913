// The part of ONNX Runtime's binary interface that the provider uses, as of version 23. No wheel ships its headers.
// tests/package/onnx_abi.cpp holds every slot, offset and signature against them. Enumerations are passed as int.
#pragma once

#include <cstddef>
#include <cstdint>

struct OrtAllocator;
struct OrtDataTransferImpl;
struct OrtEpDevice;
struct OrtEpGraphSupportInfo;
struct OrtGraph;
struct OrtHardwareDevice;
struct OrtKernelContext;
struct OrtKeyValuePairs;
struct OrtLogger;
struct OrtMemoryInfo;
struct OrtNode;
struct OrtNodeComputeContext;
struct OrtOpAttr;
struct OrtSessionOptions;
struct OrtStatus;
struct OrtTensorTypeAndShapeInfo;
struct OrtTypeInfo;
struct OrtValue;
struct OrtValueInfo;

namespace tilefold::onnx::abi {

constexpr uint32_t kVersion = 23;
constexpr int kFail = 1, kInvalidArgument = 2;
constexpr int kCpuDevice = 0;
constexpr int kInt = 1, kInts = 2, kFloat = 3, kString = 5, kTensor = 8;  // kinds of attributes

using Status = OrtStatus*;
/// An array of the addresses of functions.
using Table = const void*;

struct ApiBase {
  Table (*GetApi)(uint32_t);
  const char* (*GetVersionString)();
};

struct NodeComputeInfo {
  uint32_t ort_version_supported = kVersion;
  Status (*CreateState)(NodeComputeInfo*, OrtNodeComputeContext*, void**) = nullptr;
  Status (*Compute)(NodeComputeInfo*, void*, OrtKernelContext*) = nullptr;
  void (*ReleaseState)(NodeComputeInfo*, void*) = nullptr;
};

struct NodeFusionOptions {
  uint32_t ort_version_supported = kVersion;
  bool drop_constant_initializers = false;
};

/// The optional functions of this version and of later ones, all null.
constexpr int kSpareSlots = 64;

struct Ep {
  uint32_t ort_version_supported = kVersion;
  const char* (*GetName)(const Ep*) = nullptr;
  Status (*GetCapability)(Ep*, const OrtGraph*, OrtEpGraphSupportInfo*) = nullptr;
  Status (*Compile)(Ep*, const OrtGraph**, const OrtNode**, size_t, NodeComputeInfo**, OrtNode**) = nullptr;
  void (*ReleaseNodeComputeInfos)(Ep*, NodeComputeInfo**, size_t) = nullptr;
  void* spare[kSpareSlots] = {};
};

struct EpFactory {
  uint32_t ort_version_supported = kVersion;
  const char* (*GetName)(const EpFactory*) = nullptr;
  const char* (*GetVendor)(const EpFactory*) = nullptr;
  Status (*GetSupportedDevices)(EpFactory*, const OrtHardwareDevice* const*, size_t, OrtEpDevice**, size_t,
                                size_t*) = nullptr;
  Status (*CreateEp)(EpFactory*, const OrtHardwareDevice* const*, const OrtKeyValuePairs* const*, size_t,
                     const OrtSessionOptions*, const OrtLogger*, Ep**) = nullptr;
  void (*ReleaseEp)(EpFactory*, Ep*) = nullptr;
  uint32_t (*GetVendorId)(const EpFactory*) = nullptr;
  const char* (*GetVersion)(const EpFactory*) = nullptr;
  void* ValidateCompiledModelCompatibilityInfo = nullptr;
  // The host calls these four without asking whether they are null.
  Status (*CreateAllocator)(EpFactory*, const OrtMemoryInfo*, const OrtKeyValuePairs*, OrtAllocator**) = nullptr;
  void (*ReleaseAllocator)(EpFactory*, OrtAllocator*) = nullptr;
  Status (*CreateDataTransfer)(EpFactory*, OrtDataTransferImpl**) = nullptr;
  bool (*IsStreamAware)(const EpFactory*) = nullptr;
  void* spare[kSpareSlots] = {};
};

// X(slot, name, result, parameters...), for the tables `OrtApi` and `OrtEpApi`.
#define TILEFOLD_ORT_API(X)                                                                                          \
  X(0, CreateStatus, Status, int, const char*)                                                                       \
  X(2, GetErrorMessage, const char*, const OrtStatus*)                                                               \
  X(51, GetTensorMutableData, Status, OrtValue*, void**)                                                             \
  X(55, CastTypeInfoToTensorInfo, Status, const OrtTypeInfo*, const OrtTensorTypeAndShapeInfo**)                     \
  X(60, GetTensorElementType, Status, const OrtTensorTypeAndShapeInfo*, int*)                                        \
  X(61, GetDimensionsCount, Status, const OrtTensorTypeAndShapeInfo*, size_t*)                                       \
  X(62, GetDimensions, Status, const OrtTensorTypeAndShapeInfo*, int64_t*, size_t)                                   \
  X(65, GetTensorTypeAndShape, Status, const OrtValue*, OrtTensorTypeAndShapeInfo**)                                 \
  X(90, KernelContext_GetInput, Status, const OrtKernelContext*, size_t, const OrtValue**)                           \
  X(91, KernelContext_GetOutput, Status, OrtKernelContext*, size_t, const int64_t*, size_t, OrtValue**)              \
  X(93, ReleaseStatus, void, OrtStatus*)                                                                             \
  X(96, ReleaseValue, void, OrtValue*)                                                                               \
  X(99, ReleaseTensorTypeAndShapeInfo, void, OrtTensorTypeAndShapeInfo*)                                             \
  X(272, ReadOpAttr, Status, const OrtOpAttr*, int, void*, size_t, size_t*)                                          \
  X(274, KernelContext_ParallelFor, Status, const OrtKernelContext*, void (*)(void*, size_t), size_t, size_t, void*) \
  X(289, GetValueInfoName, Status, const OrtValueInfo*, const char**)                                                \
  X(290, GetValueInfoTypeInfo, Status, const OrtValueInfo*, const OrtTypeInfo**)                                     \
  X(298, GetKeyValuePairs, void, const OrtKeyValuePairs*, const char* const**, const char* const**, size_t*)         \
  X(300, ReleaseKeyValuePairs, void, OrtKeyValuePairs*)                                                              \
  X(307, HardwareDevice_Type, int, const OrtHardwareDevice*)                                                         \
  X(317, GetEpApi, Table)                                                                                            \
  X(326, ValueInfo_GetInitializerValue, Status, const OrtValueInfo*, const OrtValue**)                               \
  X(330, ValueInfo_IsGraphOutput, Status, const OrtValueInfo*, bool*)                                                \
  X(331, ValueInfo_IsConstantInitializer, Status, const OrtValueInfo*, bool*)                                        \
  X(332, ValueInfo_IsFromOuterScope, Status, const OrtValueInfo*, bool*)                                             \
  X(333, Graph_GetName, Status, const OrtGraph*, const char**)                                                       \
  X(344, Graph_GetNumNodes, Status, const OrtGraph*, size_t*)                                                        \
  X(345, Graph_GetNodes, Status, const OrtGraph*, const OrtNode**, size_t)                                           \
  X(349, Node_GetName, Status, const OrtNode*, const char**)                                                         \
  X(350, Node_GetOperatorType, Status, const OrtNode*, const char**)                                                 \
  X(351, Node_GetDomain, Status, const OrtNode*, const char**)                                                       \
  X(352, Node_GetSinceVersion, Status, const OrtNode*, int*)                                                         \
  X(353, Node_GetNumInputs, Status, const OrtNode*, size_t*)                                                         \
  X(354, Node_GetInputs, Status, const OrtNode*, const OrtValueInfo**, size_t)                                       \
  X(355, Node_GetNumOutputs, Status, const OrtNode*, size_t*)                                                        \
  X(356, Node_GetOutputs, Status, const OrtNode*, const OrtValueInfo**, size_t)                                      \
  X(357, Node_GetNumImplicitInputs, Status, const OrtNode*, size_t*)                                                 \
  X(358, Node_GetImplicitInputs, Status, const OrtNode*, const OrtValueInfo**, size_t)                               \
  X(359, Node_GetNumAttributes, Status, const OrtNode*, size_t*)                                                     \
  X(360, Node_GetAttributes, Status, const OrtNode*, const OrtOpAttr**, size_t)                                      \
  X(362, OpAttr_GetTensorAttributeAsOrtValue, Status, const OrtOpAttr*, OrtValue**)                                  \
  X(363, OpAttr_GetType, Status, const OrtOpAttr*, int*)                                                             \
  X(364, OpAttr_GetName, Status, const OrtOpAttr*, const char**)                                                     \
  X(368, Node_GetEpName, Status, const OrtNode*, const char**)                                                       \
  X(378, GetTensorData, Status, const OrtValue*, const void**)                                                       \
  X(379, GetSessionOptionsConfigEntries, Status, const OrtSessionOptions*, OrtKeyValuePairs**)

#define TILEFOLD_ORT_EP_API(X)                                                                                         \
  X(0, CreateEpDevice, Status, EpFactory*, const OrtHardwareDevice*, const OrtKeyValuePairs*, const OrtKeyValuePairs*, \
    OrtEpDevice**)                                                                                                     \
  X(2, EpGraphSupportInfo_AddNodesToFuse, Status, OrtEpGraphSupportInfo*, const OrtNode* const*, size_t,               \
    const NodeFusionOptions*)

struct Api {
#define TILEFOLD_DECLARE(slot, name, result, ...) result (*name)(__VA_ARGS__);  // NOLINT(bugprone-macro-parentheses)
  TILEFOLD_ORT_API(TILEFOLD_DECLARE)
  TILEFOLD_ORT_EP_API(TILEFOLD_DECLARE)
#undef TILEFOLD_DECLARE
};

}  // namespace tilefold::onnx::abi
