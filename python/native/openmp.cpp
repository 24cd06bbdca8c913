#include "openmp.hpp"

#include <atomic>
#include <cstdint>

#include "core/process.hpp"
#include "cpu/backend.hpp"

namespace tilefold::python {
namespace {

// What GCC compiles `#pragma omp parallel` to. LLVM's and Intel's runtimes export it too, but not on Windows.
using Parallel = void (*)(void (*body)(void*), void* data, unsigned threads, unsigned flags);

// What Clang compiles it to: the calling thread's number, a request for the next team's size, and the fork.
struct Location {
  int32_t reserved = 0, flags = 2, unused[2] = {};
  const char* source = ";unknown;unknown;0;0;;";
};
using Body = void (*)(int32_t* thread, int32_t* member, void (*body)(void*), void* data);
int32_t (*thread_number)(Location*) = nullptr;
void (*request_threads)(Location*, int32_t thread, int32_t threads) = nullptr;
void (*fork_call)(Location*, int32_t arguments, Body, ...) = nullptr;

void parallel_by_fork_call(void (*body)(void*), void* data, unsigned threads, unsigned /*flags*/) {
  static Location location;
  request_threads(&location, thread_number(&location), static_cast<int32_t>(threads));
  fork_call(
      &location, 2, [](int32_t*, int32_t*, void (*given)(void*), void* state) { given(state); }, body, data);
}

// omp_pause_resource_all, which returns 0 if it has ended the calling thread's team.
using Pause = int (*)(int kind);
constexpr int kSoftPause = 1;

std::atomic<Parallel> parallel = nullptr;
std::atomic<Pause> pause_team = nullptr;
thread_local bool team_ended = false;

// In a forked child libgomp would wait for threads that are gone. With the team ended first, both processes start a
// new one when they need it. A child of a team that would not end is left with tilefold's own pool.
void before_fork() {
  const Pause pause = pause_team;
  team_ended = pause != nullptr && pause(kSoftPause) == 0;
}

void in_forked_child() {
  if (!team_ended) parallel = nullptr, pause_team = nullptr;
}

struct Region {
  int count;
  Executor::Job job;
  void* state;
  std::atomic<int> next = 0;
};

// The runtime may give fewer threads than were asked for, so each takes jobs until none is left.
void work(void* data) {
  auto& region = *static_cast<Region*>(data);
  for (int i = region.next++; i < region.count; i = region.next++) region.job(region.state, i);
}

}  // namespace

bool OpenMP::adopt(const std::string& library) {
  void* handle = open_library(library);
  if (handle == nullptr) return false;
  const auto bind = [&]<class Function>(Function& function, const char* name) {
    return (function = reinterpret_cast<Function>(find_symbol(handle, name))) != nullptr;
  };
  parallel = reinterpret_cast<Parallel>(find_symbol(handle, "GOMP_parallel"));
  if (parallel == nullptr && bind(thread_number, "__kmpc_global_thread_num") &&
      bind(request_threads, "__kmpc_push_num_threads") && bind(fork_call, "__kmpc_fork_call"))
    parallel = parallel_by_fork_call;
  pause_team = reinterpret_cast<Pause>(find_symbol(handle, "omp_pause_resource_all"));
  [[maybe_unused]] static const bool registered =
      call_in_forked_child(in_forked_child) && call_around_fork(before_fork, nullptr);
  return parallel != nullptr;
}

void OpenMP::run(int count, Job job, void* state) {
  Region region{count, job, state};
  if (count <= 1 || threads_ == 1) {
    work(&region);
  } else if (const Parallel start = parallel) {
    // Always the whole team: libgomp ends the threads that a smaller one leaves out, and starts them again later.
    start(work, &region, static_cast<unsigned>(threads_), 0);
  } else {
    cpu::default_executor().run(count, job, state);
  }
}

}  // namespace tilefold::python
