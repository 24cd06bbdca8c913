// The three steps of a call, for callers who manage all memory themselves: plan, pack, run.
#pragma once

#include <memory>
#include <optional>
#include <string>
#include <vector>

#include "tilefold/context.hpp"
#include "tilefold/options.hpp"
#include "tilefold/tensor.hpp"

namespace tilefold {

/// The tensors of one call. All share a device and an element type, but the bias may also be float32. So may w beside
/// 16-bit tensors if `precision` names their type; packing may round it to that type. In a quantised call x and w are
/// each int8 or uint8, the bias is int32 (or float32 if y is float), and a residual has y's type.
struct ConvTensors {
  ConstTensorView x{};
  ConstTensorView w{};
  TensorView y{};
  std::optional<ConstTensorView> bias{};          ///< one value per output channel
  std::optional<ConstTensorView> residual{};      ///< y's shape; may be y itself
  std::optional<ConstTensorView> w_scale{};       ///< float32: one value, or one per output channel
  std::optional<ConstTensorView> w_zero_point{};  ///< the same in w's type; leave it out if it is 0, which is faster
};

/// The dense output for this input. It is channels-last if x is or, where x could be either, if w is.
TensorDesc output_desc(Operator op, const TensorDesc& x, const TensorDesc& w, const ConvOptions& options);

/// What one algorithm says of one call.
struct AlgorithmInfo {
  std::string name;
  bool reproducible = true;  ///< bitwise the same from run to run, and for any thread count
  std::string declined;      ///< why it cannot run the call; if set, the fields below mean nothing
  double estimated_seconds = 0;
  size_t workspace_bytes = 0;
  size_t packed_bytes = 0;
  std::string packed_format;  ///< plans of one layer that name the same format can share packed weights
  std::string detail;         ///< the tiling, for people to read
};

/// An algorithm and its tiling for tensors of fixed shapes and strides. Immutable, cheap to copy, and safe to use from
/// many threads. `pack` and `run` allocate nothing, never synchronise, and can be captured in a CUDA graph.
class Plan {
 public:
  /// Reads no data. An address counts only for its alignment, and null stands for one aligned to 16 bytes.
  Plan(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context = {});

  [[nodiscard]] const AlgorithmInfo& info() const;

  /// Compiles and loads the CUDA kernels now rather than at first use. Several plans can compile at once.
  void compile() const;

  /// Reads `tensors.w`, its scales and zero points and the bias, and fills `info().packed_bytes` of `packed`. Packed
  /// weights stay where they were written and in this process: they are not a storage format. On CUDA the values of
  /// `w_scale` go unchecked, since reading them would synchronise. It waits only to read the zero points of a sum so
  /// long that some zero point could take it past int32. While the stream is being captured, it assumes the worst.
  void pack(const ConvTensors& tensors, Buffer packed, const Context& context = {}) const;

  /// Reads `tensors.x` and `tensors.residual`, and writes `tensors.y`. Needs `info().workspace_bytes` of `workspace`.
  void run(const ConvTensors& tensors, Buffer packed, Buffer workspace, const Context& context = {}) const;

 private:
  friend struct PlanSteps;
  struct State;
  std::shared_ptr<const State> state_;
};

/// Every algorithm of the tensors' device, most specialised first, with its estimate or its reason to decline.
std::vector<AlgorithmInfo> explain(Operator op, const ConvTensors& tensors, const ConvOptions& options,
                                   const Context& context = {});

}  // namespace tilefold
