// The tensors of one call, and what their framework lends it: an allocator, a stream and threads.
//
// The package's `Framework` objects answer for each framework. PyTorch's plain tensors are read and made here instead,
// since a model's host time is mostly this. That takes DLPack and PyTorch's Python interface, and none of its
// libraries.
#pragma once

#include <nanobind/ndarray.h>

#include <array>

#include "bindings.hpp"

namespace tilefold::python {

/// An output as the framework is asked for it.
struct Output {
  Output(const TensorDesc& desc, bool of_pytorch);

  TensorDesc desc;
  nb::tuple layout;
  nb::tuple for_pytorch;  ///< the shape, the strides and the type
};

class Framework {
 public:
  explicit Framework(nb::handle framework);

  [[nodiscard]] bool is_pytorch() const { return is_pytorch_; }

  /// The view stays valid as long as this object.
  TensorView read(nb::handle tensor, const char* name, bool writable = false);
  std::optional<ConstTensorView> read_optional(nb::handle tensor, const char* name);

  /// The new tensor, and its address.
  [[nodiscard]] std::pair<nb::object, void*> make(const Output& output, nb::handle like) const;
  /// None and nothing for null.
  [[nodiscard]] std::pair<nb::object, std::optional<TensorView>> make_optional(const Output* output,
                                                                               nb::handle like) const;
  /// Memory on CUDA for the length of one call. The GIL must be held when it is freed.
  [[nodiscard]] Memory scratch(Device device, size_t bytes, void* stream) const;
  /// For lasting memory. It takes the GIL itself, and is null on the CPU, where the library's has huge pages.
  [[nodiscard]] Allocator allocator(Device device) const;

  [[nodiscard]] void* stream(Device device) const;
  /// Those of PyTorch's OpenMP runtime, or 0 for tilefold's pool.
  [[nodiscard]] int openmp_threads(Device device) const;

 private:
  nb::handle framework_;
  bool is_pytorch_;
  std::array<nb::object, 7> owners_;
  size_t owned_ = 0;
};

/// Tells apart the executors that a plan may be made for.
int workers_of(int openmp_threads, Device device);

/// Comes before planning for a GPU, so that the library finds a wheel's NVRTC.
void preload_compiler(Device device);

nb::dlpack::dtype dlpack_type(DType dtype);

/// Nothing unless this is an ordinary PyTorch tensor on the CPU or CUDA, whose memory holds its values.
std::optional<TensorView> read_plain(nb::handle tensor);

/// A new PyTorch tensor on the CPU or the current CUDA device, and its address. `layout` has its shape, strides and
/// type.
std::pair<nb::object, void*> make_plain(Device device, nb::handle layout);

/// Of PyTorch's own class `Parameter`.
bool is_parameter(nb::handle tensor);

}  // namespace tilefold::python
