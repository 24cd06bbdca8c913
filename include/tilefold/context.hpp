// Where a call runs: the caller's threads on the CPU, the caller's stream on CUDA.
#pragma once

namespace tilefold {

/// A source of threads. Supply one to keep tilefold's own pool from competing with yours.
class Executor {
 public:
  using Job = void (*)(void* state, int index);

  virtual ~Executor() = default;
  /// How many jobs can make progress at once.
  [[nodiscard]] virtual int concurrency() const = 0;
  /// Calls `job(state, i)` once for each i in [0, count) and returns when all have ended. Jobs neither throw nor wait
  /// for each other, so any order and any number of threads is right.
  virtual void run(int count, Job job, void* state) = 0;
};

struct Context {
  Executor* executor = nullptr;  ///< null: tilefold's own pool
  void* stream = nullptr;        ///< a `cudaStream_t` of the tensors' device; null: the default stream
};

/// Sizes tilefold's own pool. It starts with `OMP_NUM_THREADS` threads, or one for each CPU that the process may use.
void set_num_threads(int count);

}  // namespace tilefold
