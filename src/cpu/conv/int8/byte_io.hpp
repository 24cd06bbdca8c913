// Rows of x into tiles as bytes, and rows of sums into y: what tensor_io.hpp is to the float algorithms.
#pragma once

#include "cpu/conv/int8/packing.hpp"
#include "cpu/tile/tensor_io.hpp"

namespace tilefold::cpu::int8 {

/// Whether a row of pixels with these channels is one run of the tensor.
inline bool is_dense(const Operand& tensor, int64_t channels) {
  return tensor.block == 0 && tensor.stride[2] == channels && (tensor.channel_stride == 1 || channels == 1);
}

class ByteIo {
 public:
  ByteIo(const Problem& problem, const ProductKernels& dot, const Encoding& encoding)
      : problem_(problem), dot_(dot), integers_(*dot.integers), encoding_(encoding) {}

  [[nodiscard]] Levels levels() const {
    const Quantized& q = problem_.quant;
    return {static_cast<float>(q.low - q.y_zero_point), static_cast<float>(q.high - q.y_zero_point), q.y_zero_point};
  }

  /// Pixels lie `pitch` apart, and the padding is the zero point.
  void load(const TensorIo& io, const RunArgs& args, const Row& row, uint8_t* to, int64_t pitch) const;
  /// The row is one block of output channels. Its sums are dense, and may be overwritten.
  void store_integers(const TensorIo& io, const RunArgs& args, const Row& row, int32_t* sums,
                      const ChannelTables& tables) const;
  /// For a float y: scales dense sums in place and adds the float bias. May write a vector past them.
  const float* to_floats(int32_t* sums, int64_t pixels, int64_t channels, const ChannelTables& tables) const;

 private:
  const Problem& problem_;
  const ProductKernels& dot_;
  const IntegerKernels& integers_;
  const Encoding& encoding_;
};

}  // namespace tilefold::cpu::int8
