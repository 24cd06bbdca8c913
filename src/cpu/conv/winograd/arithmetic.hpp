// What the numbers in Winograd's buffers are: floats, or the words of a quantised layer.
//
// The drivers move four-byte elements, typed as float, and never compute with them. All that does is here: the way in
// from x and w, the microkernels, and the way out to y.
#pragma once

#include <memory>

#include "cpu/tile/packing.hpp"
#include "cpu/tile/tensor_io.hpp"

namespace tilefold::cpu::winograd {

/// The defaults are those of floats.
class Arithmetic {
 public:
  Arithmetic(const Problem& problem, const Microkernels& isa, const ProductKernels& dot)
      : given(problem), problem(problem), isa(isa), dot(dot) {}
  virtual ~Arithmetic() = default;

  /// The channels of x that a row of elements stands for.
  [[nodiscard]] virtual Row in_channels(const Row& row) const { return row; }
  /// `pitch` is whole vectors.
  virtual void load(const TensorIo& io, const RunArgs& /*args*/, const Row& row, float* tile, int64_t pitch) const {
    io.load(row, tile, {pitch, 1});
  }
  /// The row is one block of output channels, and its sums are dense. They may be overwritten.
  virtual void store(const TensorIo& io, const RunArgs& /*args*/, const Row& row, float* sums) const {
    io.store(row, sums, {row.channels, 1});
  }

  /// As in WeightReader, for all taps.
  virtual void read_weights(const PackArgs& args, int64_t first_out, int64_t outs, int64_t first_in, int64_t ins,
                            float* to) const {
    WeightReader(given, isa, args).read(first_out, outs, first_in, ins, {}, kernel_of(given), to);
  }
  virtual void read_bias(const PackArgs& args, int64_t first_out, int64_t outs, float* to) const {
    WeightReader(given, isa, args).read_bias(first_out, outs, to);
  }
  /// Whole cache lines before the weights in the packed buffer: what `store` needs or, for floats, the Limits.
  [[nodiscard]] virtual int64_t header_floats() const { return kLineFloats; }
  virtual void pack_header(const PackArgs& /*args*/) const {}

  const Problem given;
  Problem problem;  ///< with an input channel for each element
  const Microkernels& isa;
  const ProductKernels& dot;
  bool exact = false;  ///< if so, no tile needs a Guard
  int most_points = kMostPoints;
};

/// Why the layer's geometry does not suit; empty if it does.
std::string reason_to_decline(const Problem& problem);
/// How the output channels of a group are cut.
Pieces output_blocks(const Problem& problem, int64_t lanes);
/// With tiles of `outputs` positions along x, for a layer that suits.
Offer plan(std::unique_ptr<const Arithmetic> arithmetic, const Target& target, int outputs);

}  // namespace tilefold::cpu::winograd
