// The library declares the driver's interface itself. Where the toolkit is installed, this holds it against cuda.h.
#include <gtest/gtest.h>

#include "cuda/runtime/driver.hpp"

#if __has_include(<cuda.h>)
#include <cuda.h>

namespace tilefold::cuda {
namespace {

template <class... Arguments, class Returned>
std::vector<size_t> sizes_of(Returned (*)(Arguments...)) {
  return {sizeof(Returned), sizeof(Arguments)...};
}

TEST(DriverAbi, FunctionsTakeArgumentsOfTheSameSizes) {
#define TILEFOLD_COMPARE(member, name, parameters) \
  EXPECT_EQ(sizes_of(Driver().member), sizes_of(decltype (&name)())) << #name;  // NOLINT(bugprone-macro-parentheses)
  TILEFOLD_DRIVER_FUNCTIONS(TILEFOLD_COMPARE)
}

TEST(DriverAbi, ConstantsAgree) {
  const std::vector<std::pair<int, int>> pairs{
      {kOutOfMemory, CUDA_ERROR_OUT_OF_MEMORY},
      {kNotInitialized, CUDA_ERROR_NOT_INITIALIZED},
      {kAttributeMultiprocessors, CU_DEVICE_ATTRIBUTE_MULTIPROCESSOR_COUNT},
      {kAttributeMajor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MAJOR},
      {kAttributeMinor, CU_DEVICE_ATTRIBUTE_COMPUTE_CAPABILITY_MINOR},
      {kAttributeSharedOptIn, CU_DEVICE_ATTRIBUTE_MAX_SHARED_MEMORY_PER_BLOCK_OPTIN},
      {kFunctionStaticShared, CU_FUNC_ATTRIBUTE_SHARED_SIZE_BYTES},
      {kFunctionMaxDynamicShared, CU_FUNC_ATTRIBUTE_MAX_DYNAMIC_SHARED_SIZE_BYTES},
      {kCaptureThreadLocal, CU_STREAM_CAPTURE_MODE_THREAD_LOCAL},
      {kCaptureRelaxed, CU_STREAM_CAPTURE_MODE_RELAXED},
      {kStreamNonBlocking, CU_STREAM_NON_BLOCKING},
      {kLaunchProgrammaticSerialization, CU_LAUNCH_ATTRIBUTE_PROGRAMMATIC_STREAM_SERIALIZATION},
      {kPoolReleaseThreshold, CU_MEMPOOL_ATTR_RELEASE_THRESHOLD},
      {PoolProperties().allocation_type, CU_MEM_ALLOCATION_TYPE_PINNED},
      {PoolProperties().location_type, CU_MEM_LOCATION_TYPE_DEVICE},
      {kMapBytes, CU_TENSOR_MAP_DATA_TYPE_UINT8},
      {kMapFloat16, CU_TENSOR_MAP_DATA_TYPE_FLOAT16},
      {kMapFloat32, CU_TENSOR_MAP_DATA_TYPE_FLOAT32},
      {kMapBFloat16, CU_TENSOR_MAP_DATA_TYPE_BFLOAT16},
      {kMapTFloat32, CU_TENSOR_MAP_DATA_TYPE_TFLOAT32},
      {kMapPromote128, CU_TENSOR_MAP_L2_PROMOTION_L2_128B},
      {kMapSwizzle32, CU_TENSOR_MAP_SWIZZLE_32B},
      {kMapSwizzle64, CU_TENSOR_MAP_SWIZZLE_64B},
      {kMapSwizzle128, CU_TENSOR_MAP_SWIZZLE_128B},
  };
  for (size_t i = 0; i < pairs.size(); ++i) EXPECT_EQ(pairs[i].first, pairs[i].second) << "entry " << i;
}

TEST(DriverAbi, StructuresAgree) {
  EXPECT_EQ(sizeof(LaunchAttribute), sizeof(CUlaunchAttribute));
  EXPECT_EQ(offsetof(LaunchAttribute, value), offsetof(CUlaunchAttribute, value));
  EXPECT_EQ(sizeof(LaunchConfig), sizeof(CUlaunchConfig));
  EXPECT_EQ(offsetof(LaunchConfig, shared_bytes), offsetof(CUlaunchConfig, sharedMemBytes));
  EXPECT_EQ(offsetof(LaunchConfig, attribute_count), offsetof(CUlaunchConfig, numAttrs));
  EXPECT_EQ(sizeof(PoolProperties), sizeof(CUmemPoolProps));
  EXPECT_EQ(offsetof(PoolProperties, device), offsetof(CUmemPoolProps, location.id));
  EXPECT_EQ(sizeof(TensorMap), sizeof(CUtensorMap));
}

}  // namespace
}  // namespace tilefold::cuda
#else
TEST(DriverAbi, Agrees) { GTEST_SKIP() << "cuda.h is not installed"; }
#endif
