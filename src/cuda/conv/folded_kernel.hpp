// What the kernels that run a Folding share: its constants, its packed format and the packing itself.
#pragma once

#include "cuda/conv/folding.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {

/// The types of a quantised layer's two operands, as PTX spells them: "u8.s8".
std::string integer_types(const Problem& problem);

class FoldedKernel : public LoadedKernel {
 public:
  FoldedKernel(const Problem& problem, const Target& target, const Folding& folding, const Reduction& reduction);
  void pack(const PackArgs& args) const final;
  [[nodiscard]] std::unique_ptr<const Kernel> with_tail(std::string_view source) const final;

 protected:
  [[nodiscard]] virtual std::unique_ptr<FoldedKernel> copy() const = 0;
  /// With the constants of columns.cuh, gather.cuh and pack.cuh.
  [[nodiscard]] Program folded_program(const char* source) const;
  /// With the packed size and format, and the start of the detail.
  [[nodiscard]] Needs folded_needs() const;
  [[nodiscard]] Tensors folded_tensors() const;
  [[nodiscard]] const SlotTable& table() const { return table_; }

 private:
  Folding folding_;
  Reduction reduction_;
  SlotTable table_{};
  std::string tail_;
};

}  // namespace tilefold::cuda
