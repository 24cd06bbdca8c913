// Runs numbered tasks on an executor, each with scratch memory of its own thread.
//
// Every job starts on a contiguous share of the tasks, so that neighbouring tiles and the same weights meet in one
// core's cache, call after call. A job that has finished its share takes tasks from the others'.
#pragma once

#include <algorithm>
#include <atomic>
#include <cstdint>
#include <new>

#include "core/integer.hpp"
#include "core/jobs.hpp"
#include "plan/algorithm.hpp"

namespace tilefold::cpu {

/// The most scratch memory that an algorithm asks for per thread, whatever the problem.
constexpr int64_t kMaxScratchBytes = (8 << 20) - 4096;

/// Lays out the parts of one thread's scratch memory.
class ScratchLayout {
 public:
  template <class T>
  struct Part {
    int64_t offset = 0;
    T* in(char* scratch) const { return reinterpret_cast<T*>(scratch + offset); }
  };

  /// Leaves room after the part for a whole vector to be read from its last element.
  template <class T>
  Part<T> add(int64_t count) {
    const Part<T> part{bytes_};
    bytes_ += round_up(count * static_cast<int64_t>(sizeof(T)) + kBufferAlignment / 2, kBufferAlignment);
    return part;
  }

  [[nodiscard]] int64_t bytes() const { return bytes_; }

 private:
  int64_t bytes_ = 0;
};

/// The start of share `index` when `count` things are dealt as evenly as can be into `shares`.
constexpr int64_t share_start(int64_t count, int64_t shares, int64_t index) {
  return count / shares * index + std::min(index, count % shares);
}

/// Calls `work(task)` for each task, on no more threads than `cycles` of work in all are worth waking.
template <class Work>
void run_evenly(Executor& executor, int64_t tasks, double cycles, Work work) {
  constexpr double kLeastCycles = 10000;
  const auto jobs = static_cast<int>(std::min<double>(
      {1 + cycles / kLeastCycles, static_cast<double>(tasks), static_cast<double>(executor.concurrency())}));
  run_jobs(executor, std::max(jobs, 1), [&](int job) {
    const int64_t end = share_start(tasks, std::max(jobs, 1), job + 1);
    for (int64_t task = share_start(tasks, std::max(jobs, 1), job); task < end; ++task) work(task);
  });
}

/// The workspace is a bundle: a shared part, which holds each share's next task, then one part per thread.
class Schedule {
 public:
  Schedule() = default;
  /// Leaves workers out if the workspace limit has no room for their scratch memory.
  Schedule(int64_t tasks, const Target& target, int64_t scratch_bytes)
      : tasks_(tasks),
        scratch_bytes_(scratch_bytes),
        wanted_jobs_(static_cast<int>(std::min<int64_t>(tasks, target.workers))),
        jobs_(static_cast<int>(
            std::clamp<size_t>(target.workspace_limit / (sizeof(Cursor) + scratch_bytes), 1, wanted_jobs_))) {}

  Schedule(int64_t tasks, int workers, int64_t scratch_bytes) : Schedule(tasks, Target{workers}, scratch_bytes) {}

  [[nodiscard]] double slowdown() const { return static_cast<double>(wanted_jobs_) / jobs_; }
  [[nodiscard]] size_t workspace_bytes() const { return jobs_ * (sizeof(Cursor) + scratch_bytes_); }

  /// The parts of scratch memory. Any job may use one that another's tasks have left something in.
  [[nodiscard]] int parts() const { return jobs_; }
  [[nodiscard]] char* scratch(const RunArgs& args, int64_t part) const {
    return static_cast<char*>(args.workspace) + jobs_ * sizeof(Cursor) + part * scratch_bytes_;
  }

  /// Calls `work(task, scratch)` for each task.
  template <class Work>
  void run(const RunArgs& args, Work work) const {
    run(args, tasks_, work);
  }

  /// The same for another stage, with other tasks.
  template <class Work>
  void run(const RunArgs& args, int64_t tasks, Work work) const {
    Executor& executor = *args.context.executor;
    const int jobs = std::clamp(executor.concurrency(), 1, jobs_);
    auto* cursors = static_cast<Cursor*>(args.workspace);
    for (int job = 0; job < jobs; ++job)
      new (cursors + job) Cursor{share_start(tasks, jobs, job), share_start(tasks, jobs, job + 1)};
    run_jobs(executor, jobs, [&](int job) {
      for (int i = 0; i < jobs; ++i) {
        Cursor& share = cursors[(job + i) % jobs];
        while (share.next.load(std::memory_order_relaxed) < share.end) {
          const int64_t task = share.next.fetch_add(1, std::memory_order_relaxed);
          if (task < share.end) work(task, scratch(args, job));
        }
      }
    });
  }

 private:
  struct alignas(kBufferAlignment) Cursor {
    std::atomic<int64_t> next;
    int64_t end;
  };

  int64_t tasks_ = 0, scratch_bytes_ = 0;
  int wanted_jobs_ = 1, jobs_ = 1;
};

}  // namespace tilefold::cpu
