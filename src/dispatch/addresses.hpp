// The checks that stand between a caller's addresses and a kernel.
#pragma once

#include <optional>

#include "core/views.hpp"

namespace tilefold {

/// An optional tensor as it was when the plan was made.
struct Expected {
  Expected(const std::optional<ConstTensorView>& tensor, const char* name)
      : desc(tensor), alignment(tensor ? alignment_of(tensor->data) : 0), name(name) {}

  void check(const ConstTensorView* tensor) const;

  std::optional<TensorDesc> desc;
  int alignment;
  const char* name;
};

inline const ConstTensorView* pointer_to(const std::optional<ConstTensorView>& tensor) {
  return tensor ? &*tensor : nullptr;
}

/// The first address in the buffer that has `kBufferAlignment`. `needed` includes the slack for that.
void* aligned_start(Buffer buffer, size_t needed, const char* name);

/// Throws if the first `used` bytes of the buffer meet the range, or the tensor if there is one.
void check_apart(Buffer buffer, size_t used, const char* buffer_name, const void* data, ByteRange range,
                 const char* name);
void check_apart(Buffer buffer, size_t used, const char* buffer_name, const ConstTensorView* tensor, const char* name);

/// Whether two views of one shape are of the same memory, element by element.
bool same_elements(const ConstTensorView& a, const ConstTensorView& b);

}  // namespace tilefold
