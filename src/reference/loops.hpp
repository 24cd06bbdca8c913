// What the reference kernels share.
#pragma once

#include "core/jobs.hpp"
#include "core/problem.hpp"

namespace tilefold::reference {

/// Scalar loops with a conversion per element, on one thread.
constexpr double kFlopsPerSecond = 1e9;

inline Index3 unflatten(int64_t index, int64_t height, int64_t width) {
  return {index / width / height, index / width % height, index % width};
}

/// Calls `work(i)` for each i in [0, count) on the context's threads.
template <class Work>
void share_out(const Context& context, int64_t count, Work work) {
  const int shares = context.executor->concurrency();
  run_jobs(*context.executor, shares, [&](int share) {
    for (int64_t i = count * share / shares; i < count * (share + 1) / shares; ++i) work(i);
  });
}

}  // namespace tilefold::reference
