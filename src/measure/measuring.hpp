// Random tensors and timing on either device.
#pragma once

#include <functional>
#include <vector>

#include "dispatch/memory.hpp"

namespace tilefold::measuring {

/// Elements in the random block: the largest prime below 2^20.
constexpr int64_t kPeriod = 1048573;
/// What the sets of tensors cover together on a GPU: twice the largest L2 cache.
constexpr int64_t kColdBytes = int64_t{256} << 20;
/// Bounds the size of a graph, and so the time to build it.
constexpr int64_t kMostLaunches = 512;
/// The reference's work for one result, in multiplies, and the samples that it may buy. Each is a transfer from a GPU.
constexpr int64_t kReferenceMultiplies = 2'000'000, kFewestSamples = 256, kMostSamples = 4096, kMostGpuSamples = 1024;

using Bytes = std::vector<char>;
using Launch = std::function<void(int64_t set, const Context& context)>;

/// The distance from one set's tensor to the next one's, which keeps the alignment of an allocation.
int64_t slot_bytes(const TensorDesc& tensor);

void check_fits(Device device, size_t bytes);

/// All ones is NaN in every floating-point type.
void poison(Device device, Buffer buffer);

/// Allocates `sets` copies of the tensor and fills them from within `scale` of `centre`, or, if it is 8-bit, from its
/// whole range. Returns the block that they repeat.
Bytes randomise(ConstTensorView& tensor, Memory& memory, int64_t sets, uint64_t seed, double scale, double centre = 0);

double fetch_element(const ConstTensorView& tensor, int64_t offset);

/// The median seconds of a launch. On CUDA the launches take turns over the sets, and are replayed from a graph.
double time_launches(Device device, const Launch& launch, int64_t sets, const Context& context, double budget_seconds);

}  // namespace tilefold::measuring
