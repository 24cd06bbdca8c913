// An executor on the threads of an OpenMP runtime that the process has already loaded. PyTorch's threads spin between
// its operators, so a second pool beside them would have to fight for the cores.
#pragma once

#include <string>

#include "tilefold/context.hpp"

namespace tilefold::python {

class OpenMP final : public Executor {
 public:
  /// Takes the runtime that this shared library is or, on Linux, is linked to. Returns false if there is none.
  static bool adopt(const std::string& library);

  explicit OpenMP(int threads) : threads_(threads) {}
  [[nodiscard]] int concurrency() const override { return threads_; }
  void run(int count, Job job, void* state) override;
  /// With no threads, the context is that of tilefold's own pool.
  Context context(void* stream = nullptr) { return {threads_ > 0 ? this : nullptr, stream}; }

 private:
  int threads_;
};

}  // namespace tilefold::python
