#include "cpu/runtime/pool.hpp"

#include <algorithm>
#include <atomic>
#include <chrono>
#include <condition_variable>
#include <mutex>
#include <thread>
#include <vector>

#include "core/process.hpp"
#include "core/text.hpp"
#include "cpu/runtime/cores.hpp"

namespace tilefold {
namespace cpu {
namespace {

// Long enough to bridge the gap between two layers of a model, short enough to leave the cores to the host after it.
constexpr std::chrono::microseconds kSpinTime{100};

// Tells the core that this thread is spinning.
void relax() {
#if defined(__x86_64__)
  __builtin_ia32_pause();
#elif defined(__aarch64__)
  __asm__ volatile("yield");
#endif
}

// A value that threads wait on: they spin for a while, then sleep.
class Signal {
 public:
  template <class Ready>
  void wait(Ready ready) {
    const auto deadline = std::chrono::steady_clock::now() + kSpinTime;
    do {
      if (ready()) return;
      relax();
    } while (std::chrono::steady_clock::now() < deadline);
    std::unique_lock lock(mutex_);
    ++sleepers_;
    wake_.wait(lock, ready);
    --sleepers_;
  }

  // Call after the change that makes `ready` true.
  void notify() {
    if (sleepers_ == 0) return;
    { const std::lock_guard lock(mutex_); }
    wake_.notify_all();
  }

 private:
  std::atomic<int> sleepers_ = 0;
  std::mutex mutex_;
  std::condition_variable wake_;
};

// The threads of one process. The caller works too, and takes the jobs of any thread that is slow to wake.
class Crew {
 public:
  bool try_run(int threads, int count, Executor::Job job, void* state) {
    if (busy_.exchange(true)) return false;
    if (threads != size_) resize(threads);
    job_ = job;
    state_ = state;
    count_ = count;
    unfinished_ = count - 1;
    unclaimed_ = count - 1;
    posted_.notify();
    job(state, 0);
    work();
    finished_.wait([this] { return unfinished_ == 0; });
    busy_ = false;
    return true;
  }

 private:
  void work() {
    for (int left = unclaimed_; left > 0; left = unclaimed_) {
      if (!unclaimed_.compare_exchange_weak(left, left - 1)) continue;
      job_(state_, count_ - left);
      if (--unfinished_ == 0) finished_.notify();
    }
  }

  void serve() {
    while (!stopping_) {
      posted_.wait([this] { return unclaimed_ > 0 || stopping_; });
      work();
    }
  }

  void resize(int threads) {
    stopping_ = true;
    posted_.notify();
    for (std::thread& thread : threads_) thread.join();
    threads_.clear();
    stopping_ = false;
    size_ = threads;
    try {
      // A new thread inherits its maker's CPUs, and OpenMP may have bound that one to a single core.
      const std::vector<int> cpus = usable_cpus();
      while (std::ssize(threads_) < threads - 1) {
        threads_.emplace_back([this, cpus, worker = threads_.size() + 1] {
          allow_cpus(cpus, worker);
          serve();
        });
      }
    } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the threads that did start take all the jobs
    }
  }

  std::atomic<bool> busy_ = false, stopping_ = false;
  std::atomic<int> unclaimed_ = 0, unfinished_ = 0;
  Signal posted_, finished_;
  // Written only by the holder of `busy_`, and read only by a thread that has claimed a job.
  Executor::Job job_ = nullptr;
  void* state_ = nullptr;
  int count_ = 0;
  int size_ = 1;
  std::vector<std::thread> threads_;
};

// Crews are never destroyed: at exit their threads may still run, and a forked child has none to join.
std::atomic<Crew*> current_crew = nullptr;
std::atomic<int> chosen_threads = 0;
[[maybe_unused]] const bool kForkSafe = call_in_forked_child([] { current_crew = nullptr; });

Crew& crew() {
  Crew* known = current_crew;
  if (known != nullptr) return *known;
  auto fresh = std::make_unique<Crew>();
  return current_crew.compare_exchange_strong(known, fresh.get()) ? *fresh.release() : *known;
}

class Pool final : public Executor {
 public:
  [[nodiscard]] int concurrency() const override {
    if (int unset = 0; chosen_threads == 0)
      chosen_threads.compare_exchange_strong(unset, std::min(default_thread_count(), kMaxThreads));
    return chosen_threads;
  }

  void run(int count, Job job, void* state) override {
    if (count > 1 && crew().try_run(concurrency(), count, job, state)) return;
    for (int i = 0; i < count; ++i) job(state, i);
  }
};

}  // namespace

Executor& default_executor() {
  static Pool& pool = *new Pool;
  return pool;
}

}  // namespace cpu

void set_num_threads(int count) {
  require(count >= 1 && count <= cpu::kMaxThreads, "the thread count is ", count, ", but must be from 1 to ",
          cpu::kMaxThreads);
  cpu::chosen_threads = count;
}

}  // namespace tilefold
