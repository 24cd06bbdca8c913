#include "core/side_by_side.hpp"

#include <algorithm>
#include <atomic>
#include <exception>
#include <thread>
#include <vector>

namespace tilefold {

// Neighbours often share a program, and would wait for each other. So threads take indices that lie far apart.
void side_by_side(size_t count, size_t threads, const std::function<void(size_t)>& visit) {
  const size_t share = (count + threads - 1) / threads;
  std::atomic<size_t> next = 0;
  std::vector<std::exception_ptr> errors(threads);
  const auto work = [&](size_t thread) {
    try {
      for (size_t turn = next++; turn < threads * share; turn = next++) {
        if (const size_t index = turn % threads * share + turn / threads; index < count) visit(index);
      }
    } catch (...) {
      errors[thread] = std::current_exception();
    }
  };
  std::vector<std::thread> others;
  try {
    while (others.size() + 1 < std::min(threads, count)) others.emplace_back(work, others.size() + 1);
  } catch (const std::exception&) {  // NOLINT(bugprone-empty-catch): the threads that did start do all the work
  }
  work(0);
  for (std::thread& other : others) other.join();
  for (const std::exception_ptr& error : errors) {
    if (error) std::rethrow_exception(error);
  }
}

}  // namespace tilefold
