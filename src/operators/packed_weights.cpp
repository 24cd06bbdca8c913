#include "operators/packed_weights.hpp"

#include <algorithm>
#include <bit>
#include <cstring>
#include <optional>

#include "core/integer.hpp"
#include "core/process.hpp"
#include "cuda/runtime/device.hpp"

namespace tilefold {
namespace {

// Padding makes the copies of tiny weights many times their size, and they would push each other out on every call.
constexpr size_t kLeastBudgetBytes = 256 << 10;
// A change to one value in ten escapes this many samples once in 700,000 times.
constexpr int64_t kSamples = 128;

// Each step is a bijection, so a difference in one value alone always shows.
uint64_t mix(uint64_t hash, uint64_t value) { return (std::rotl(hash, 23) ^ value) * 0x9e3779b97f4a7c15; }

// A small tensor is read whole. In a larger one, the first axis is cut into equal parts with a sample in each.
template <class Bits>
uint64_t mix_samples(uint64_t hash, const ConstTensorView& tensor) {
  const int64_t count = std::min(kSamples, tensor.elements()), rows = tensor.shape.empty() ? 1 : tensor.shape[0];
  uint64_t state = 1;
  const auto below = [&](int64_t extent) {
    state = state * 6364136223846793005 + 1442695040888963407;
    return static_cast<int64_t>((state >> 32) * static_cast<uint64_t>(extent) >> 32);
  };
  for (int64_t i = 0; i < count; ++i) {
    int64_t offset = 0;
    if (count < kSamples) {
      int axis = 0;
      for (int64_t rest = i; rest > 0; rest /= tensor.shape[axis++])
        offset += rest % tensor.shape[axis] * tensor.strides[axis];
    } else {
      offset = (i * rows + below(rows)) / kSamples * tensor.strides[0];
      for (int axis = 1; axis < tensor.shape.size(); ++axis) offset += below(tensor.shape[axis]) * tensor.strides[axis];
    }
    Bits bits = 0;
    std::memcpy(&bits, static_cast<const char*>(tensor.data) + offset * int64_t{sizeof bits}, sizeof bits);
    hash = mix(hash, bits);
  }
  return hash;
}

uint64_t stamp_of(const ConvTensors& tensors, uint64_t version) {
  uint64_t stamp = stamp_of(tensors.w, version);
  for (const auto* tensor : {&tensors.bias, &tensors.w_scale, &tensors.w_zero_point})
    stamp = *tensor ? stamp_of(**tensor, stamp) : mix(stamp, 0);
  return stamp;
}

bool is_capturing(Device device, const Context& context) {
  return device.kind == DeviceKind::cuda && cuda::is_capturing(device.index, context.stream);
}

}  // namespace

uint64_t stamp_of(const ConstTensorView& tensor, uint64_t seed) {
  uint64_t hash = mix(mix(seed, reinterpret_cast<uintptr_t>(tensor.data)), static_cast<uint64_t>(tensor.dtype));
  for (int axis = 0; axis < tensor.shape.size(); ++axis)
    hash = mix(mix(hash, tensor.shape[axis]), tensor.strides[axis]);
  if (tensor.device.kind != DeviceKind::cpu || tensor.data == nullptr) return hash;
  switch (element_bytes(tensor.dtype)) {
    case 1:
      return mix_samples<uint8_t>(hash, tensor);
    case 2:
      return mix_samples<uint16_t>(hash, tensor);
    case 4:
      return mix_samples<uint32_t>(hash, tensor);
    default:
      return mix_samples<uint64_t>(hash, tensor);
  }
}

struct PackedWeights::Key {
  const AlgorithmInfo& info;
  const std::string& variant;
  Device device;
  void* stream;
  bool capturing;
  bool per_stream;  // and the graphs have one copy of their own
};

struct PackedWeights::Copy {
  Copy(const Key& key, const Allocator& allocator)
      : format(key.info.packed_format), variant(key.variant), device(key.device), stream(key.stream) {
    const size_t bytes = key.info.packed_bytes;
    const auto offset = static_cast<size_t>(round_up(static_cast<int64_t>(bytes), kBufferAlignment));
    const size_t total = key.per_stream ? offset + kFingerprintBytes : bytes;
    memory = allocator ? allocator(device, total) : Memory::lasting(device, total);
    buffer = {memory.data(), bytes};
    if (key.per_stream) fingerprint = static_cast<char*>(memory.data()) + offset;
  }
  // An allocator takes memory back in the order of the one stream that it was asked on.
  ~Copy() {
    if (evicted && crossed_streams) cuda::wait_quietly(device.index);
  }
  Copy(const Copy&) = delete;
  Copy& operator=(const Copy&) = delete;

  [[nodiscard]] bool serves(const Key& key) const {
    if (key.per_stream && (captured != key.capturing || (!captured && stream != key.stream))) return false;
    return device == key.device && buffer.bytes >= key.info.packed_bytes && format == key.info.packed_format &&
           variant == key.variant;
  }

  void forget_fingerprint(void* on_stream) const {
    cuda::zero(device.index, fingerprint, kFingerprintBytes, on_stream);
  }

  const std::string format, variant;
  const Device device;
  void* const stream;
  Memory memory;
  Buffer buffer;
  void* fingerprint = nullptr;
  bool captured = false, crossed_streams = false, evicted = false;
};

std::shared_ptr<const Buffer> PackedWeights::get(const Plan& plan, const ConvTensors& tensors, const Context& context,
                                                 const Use& use) {
  const Device device = tensors.w.device;
  const bool on_cuda = device.kind == DeviceKind::cuda, watched = source_ == Source::watched;
  Key key{plan.info(), use.variant, device, context.stream, is_capturing(device, context), on_cuda && watched};
  const uint64_t stamp = watched ? stamp_of(tensors, use.version) : 0;
  std::shared_ptr<Copy> copy = find(key, stamp);
  if (!copy && !key.capturing) {
    forget_older_than(stamp, device, context);
    make_room(key.info.packed_bytes, tensors.w);
  } else if (!copy) {
    std::unique_lock lock(brief_lock());
    if (stamp != stamp_) {  // the graph itself may change these weights, in ways that no sample shows
      lock.unlock();
      key.per_stream = false;
      copy = std::make_shared<Copy>(key, use.allocator ? use.allocator : Allocator([&](Device on, size_t bytes) {
                                      return Memory::scratch(on, bytes, context);
                                    }));
      plan.pack(tensors, copy->buffer, context);
      return {copy, &copy->buffer};
    }
  }
  if (!copy) {
    // What a graph uses is made outside it, on a stream of its own, since nothing in the graph has run yet.
    const bool aside = on_cuda && (key.capturing || (!watched && !use.allocator));
    std::optional<cuda::Stream> own;
    if (aside) own.emplace(device.index);
    const Context first = aside ? Context{.stream = own->handle()} : context;
    copy = std::make_shared<Copy>(key, aside ? Allocator() : use.allocator);
    if (key.per_stream) {
      copy->forget_fingerprint(first.stream);
    } else {
      plan.pack(tensors, copy->buffer, first);
    }
    if (aside || (on_cuda && !watched)) cuda::wait(device.index, first.stream);
    keep(copy, key, stamp);
    if (!key.capturing) make_room(0, tensors.w);  // other threads may have added theirs meanwhile
  }
  if (key.per_stream) PlanSteps::pack(plan, tensors, copy->buffer, copy->fingerprint, context);
  return {copy, &copy->buffer};
}

void PackedWeights::run(const Plan& plan, const ConvTensors& tensors, const Context& context, const Use& use,
                        Buffer workspace, const TailSlots* tail) {
  const std::shared_ptr<const Buffer> packed = get(plan, tensors, context, use);
  const bool given = workspace.data != nullptr;
  const Memory own = Memory::scratch(tensors.w.device, given ? 0 : plan.info().workspace_bytes, context);
  PlanSteps::run(plan, tensors, *packed, given ? workspace : own.buffer(), context, tail);
}

std::shared_ptr<PackedWeights::Copy> PackedWeights::find(const Key& key, uint64_t stamp) {
  const std::lock_guard lock(brief_lock());
  const auto found = std::ranges::find_if(copies_, [&](const auto& copy) { return copy->serves(key); });
  if (stamp != stamp_ || found == copies_.end()) return nullptr;
  std::rotate(found, found + 1, copies_.end());
  Copy& copy = *copies_.back();
  copy.captured |= key.capturing;
  copy.crossed_streams |= key.device.kind == DeviceKind::cuda && copy.stream != key.stream;
  return copies_.back();
}

void PackedWeights::forget_older_than(uint64_t stamp, Device device, const Context& context) {
  Copies old, captured;
  {
    const std::lock_guard lock(brief_lock());
    if (stamp == stamp_) return;
    stamp_ = stamp;
    old = copies_;
    std::erase_if(copies_, [](const auto& copy) { return !copy->captured; });
    captured = copies_;
  }
  for (const auto& copy : captured) {
    if (copy->device == device) copy->forget_fingerprint(context.stream);
  }
}

void PackedWeights::make_room(size_t bytes, const TensorDesc& w) {
  const size_t budget = std::max(kMostCopies * w.elements() * element_bytes(w.dtype), kLeastBudgetBytes);
  Copies old;
  const std::lock_guard lock(brief_lock());
  old = copies_;
  const Copy* newest = bytes == 0 && !old.empty() ? old.back().get() : nullptr;  // stays, however large
  for (const auto& copy : old) bytes += copy->buffer.bytes;
  for (const auto& copy : old) {
    if (bytes <= budget || copy->captured || copy.get() == newest) continue;
    bytes -= copy->buffer.bytes;
    copy->evicted = true;
    std::erase(copies_, copy);
  }
}

// Threads that meet a new format together each pack it, so none waits on a lock. Only the first copy is kept.
void PackedWeights::keep(const std::shared_ptr<Copy>& copy, const Key& key, uint64_t stamp) {
  copy->captured = key.capturing;
  const std::lock_guard lock(brief_lock());
  const bool is_first = std::ranges::none_of(copies_, [&](const auto& other) { return other->serves(key); });
  if (key.capturing || (is_first && stamp == stamp_)) copies_.push_back(copy);
}

bool PackedWeights::release() {
  Copies old;
  const std::lock_guard lock(brief_lock());
  old = copies_;
  std::erase_if(copies_, [](const auto& copy) { return !copy->captured; });
  stamp_ = 0;
  return !copies_.empty();
}

size_t PackedWeights::bytes() const {
  const std::lock_guard lock(brief_lock());
  size_t total = 0;
  for (const auto& copy : copies_) total += copy->buffer.bytes;
  return total;
}

void pack_and_run(const Plan& plan, const ConvTensors& tensors, const Context& context, Buffer scratch,
                  const TailSlots* tail) {
  const size_t packed_bytes = plan.info().packed_bytes, workspace_bytes = plan.info().workspace_bytes;
  const bool given = scratch.data != nullptr;
  const Memory own = Memory::scratch(tensors.w.device, given ? 0 : packed_bytes + workspace_bytes, context);
  char* start = static_cast<char*>(given ? scratch.data : own.data());
  PlanSteps::run_once(plan, tensors, {start, packed_bytes}, {start + packed_bytes, workspace_bytes}, context, tail);
}

}  // namespace tilefold
