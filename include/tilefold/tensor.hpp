// Views of memory that the caller owns. Shapes are (N, C, spatial...); the layout is a matter of strides.
#pragma once

#include <array>
#include <cstddef>
#include <cstdint>
#include <initializer_list>
#include <span>

namespace tilefold {

enum class DType { float32, float16, bfloat16, float64, int8, uint8, int32 };

enum class DeviceKind { cpu, cuda };

struct Device {
  DeviceKind kind = DeviceKind::cpu;
  int index = 0;  ///< the CUDA device's ordinal
  bool operator==(const Device&) const = default;
};

/// A short list of extents, strides or per-axis options, held without allocation.
class Dims {
 public:
  static constexpr int kCapacity = 8;

  Dims() = default;
  Dims(std::initializer_list<int64_t> values) : Dims(std::span<const int64_t>(values.begin(), values.size())) {}
  explicit Dims(std::span<const int64_t> values);

  void push_back(int64_t value);
  [[nodiscard]] int size() const { return size_; }
  [[nodiscard]] bool empty() const { return size_ == 0; }
  int64_t& operator[](int i) { return values_[static_cast<size_t>(i)]; }
  int64_t operator[](int i) const { return values_[static_cast<size_t>(i)]; }
  [[nodiscard]] const int64_t* begin() const { return values_.data(); }
  [[nodiscard]] const int64_t* end() const { return values_.data() + size_; }
  bool operator==(const Dims&) const = default;

 private:
  std::array<int64_t, kCapacity> values_{};
  int size_ = 0;
};

enum class MemoryFormat { channels_first, channels_last };

/// Everything about a tensor but its address.
struct TensorDesc {
  TensorDesc() = default;
  /// A dense tensor.
  TensorDesc(DType dtype, const Dims& shape, MemoryFormat format = MemoryFormat::channels_first, Device device = {});

  /// The product of the extents.
  [[nodiscard]] int64_t elements() const;
  bool operator==(const TensorDesc&) const = default;

  DType dtype = DType::float32;
  Device device;
  Dims shape;
  Dims strides;  ///< in elements; an input's may be zero or negative
};

/// A tensor that tilefold writes. `data` is the address of element (0, 0, ...).
struct TensorView : TensorDesc {
  TensorView() = default;
  TensorView(void* data, const TensorDesc& desc) : TensorDesc(desc), data(data) {}
  void* data = nullptr;
};

/// A tensor that tilefold only reads.
struct ConstTensorView : TensorDesc {
  ConstTensorView() = default;
  ConstTensorView(const void* data, const TensorDesc& desc) : TensorDesc(desc), data(data) {}
  ConstTensorView(const TensorView& view) : TensorDesc(view), data(view.data) {}
  const void* data = nullptr;
};

/// Untyped memory on the tensors' device, for packed weights or workspace. Any alignment will do.
struct Buffer {
  void* data = nullptr;
  size_t bytes = 0;
};

/// Bytes in one element.
size_t element_bytes(DType dtype);

}  // namespace tilefold
