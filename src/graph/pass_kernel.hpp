// What a back end makes of a pass.
#pragma once

#include "graph/pass.hpp"
#include "tilefold/context.hpp"

namespace tilefold::graph {

/// Has no mutable state.
class PassKernel {
 public:
  virtual ~PassKernel() = default;
  [[nodiscard]] virtual size_t workspace_bytes() const = 0;
  /// Does ahead of time what the first `run` would otherwise have to.
  virtual void compile() const {}
  /// `buffers` has the address of each that the pass names. The workspace is aligned as for any kernel, and on the CPU
  /// the executor is never null.
  virtual void run(std::span<void* const> buffers, void* workspace, const Context& context) const = 0;
};

}  // namespace tilefold::graph
