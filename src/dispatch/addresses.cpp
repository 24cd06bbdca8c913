#include "dispatch/addresses.hpp"

#include "plan/algorithm.hpp"

namespace tilefold {

void Expected::check(const ConstTensorView* tensor) const {
  require((tensor != nullptr) == desc.has_value(), name, tensor != nullptr ? " is given" : " is missing",
          ", but the plan was made ", desc ? "with" : "without", " one");
  if (tensor == nullptr) return;
  require(*desc == *tensor, name, " is ", tensor->dtype, " on ", tensor->device, " with shape ", tensor->shape,
          " and strides ", tensor->strides, ", but the plan was made for ", desc->dtype, " on ", desc->device,
          " with shape ", desc->shape, " and strides ", desc->strides);
  check_address(*tensor, name);
  require(alignment_of(tensor->data) >= alignment, name, " is at address ", tensor->data,
          ", but the plan was made for one aligned to ", alignment, " bytes");
}

void* aligned_start(Buffer buffer, size_t needed, const char* name) {
  if (needed == 0) return nullptr;
  require(buffer.data != nullptr && buffer.bytes >= needed, name, " has ", buffer.data != nullptr ? buffer.bytes : 0,
          " bytes, but the plan needs ", needed);
  const uintptr_t past = reinterpret_cast<uintptr_t>(buffer.data) % kBufferAlignment;
  return static_cast<char*>(buffer.data) + (kBufferAlignment - past) % kBufferAlignment;
}

void check_apart(Buffer buffer, size_t used, const char* buffer_name, const void* data, ByteRange range,
                 const char* name) {
  if (used == 0 || range.begin == range.end) return;
  const auto start = static_cast<int64_t>(reinterpret_cast<uintptr_t>(buffer.data) - reinterpret_cast<uintptr_t>(data));
  require(start >= range.end || start + static_cast<int64_t>(used) <= range.begin, buffer_name, " at address ",
          buffer.data, " must not overlap ", name);
}

void check_apart(Buffer buffer, size_t used, const char* buffer_name, const ConstTensorView* tensor, const char* name) {
  if (tensor != nullptr) check_apart(buffer, used, buffer_name, tensor->data, byte_range(*tensor), name);
}

bool same_elements(const ConstTensorView& a, const ConstTensorView& b) {
  for (int i = 0; i < a.shape.size(); ++i) {
    if (a.shape[i] > 1 && a.strides[i] != b.strides[i]) return false;
  }
  return a.data == b.data;
}

}  // namespace tilefold
