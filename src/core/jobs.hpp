// The one way in which the library hands work to an executor.
#pragma once

#include <cfenv>

#include "tilefold/context.hpp"

namespace tilefold {

/// Calls `work(job)` for each job in [0, jobs). Each runs in the caller's floating-point mode, so that a caller that
/// flushes denormals gets the same bits from every thread, and leaves its thread's own mode as it was.
template <class Work>
void run_jobs(Executor& executor, int jobs, Work work) {
  if (jobs == 1) return work(0);
  struct State {
    Work& work;
    std::fenv_t mode;
  } state{work, {}};
  std::fegetenv(&state.mode);
  const auto run = [](void* shared, int job) {
    auto& given = *static_cast<State*>(shared);
    std::fenv_t own;
    std::fegetenv(&own);
    std::fesetenv(&given.mode);
    given.work(job);
    std::fesetenv(&own);
  };
  executor.run(jobs, run, &state);
}

}  // namespace tilefold
