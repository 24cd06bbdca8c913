#include "cpu/conv/int8/levels.hpp"

#include <atomic>
#include <cmath>

#include "cpu/runtime/grid.hpp"
#include "cpu/runtime/tasks.hpp"

namespace tilefold::cpu::int8 {
namespace {

constexpr int64_t kTaskValues = 1024;

// As separate loops, the compiler vectorises it. Memory then bounds it, so it needs no copy for each instruction set.
bool convert(const float* from, int64_t count, float factor, float offset, uint8_t* to) {
  std::array<float, kTaskValues> levels;  // NOLINT(*-member-init): filled as far as it is read
  for (int64_t i = 0; i < count; ++i) levels[i] = std::min(255.F, std::max(0.F, from[i] * factor + offset));
  for (int64_t i = 0; i < count; ++i) to[i] = static_cast<uint8_t>(levels[i]);
  int nans = 0;
  for (int64_t i = 0; i < count; ++i) nans += static_cast<int>(std::isnan(from[i]));
  return nans > 0;
}

}  // namespace

bool to_levels(const float* from, int64_t count, float factor, float offset, uint8_t* to, Executor& executor) {
  std::atomic<bool> has_nan = false;
  run_evenly(executor, ceil_div(count, kTaskValues), real(count) / 2, [&](int64_t task) {
    const int64_t first = task * kTaskValues;
    if (convert(from + first, std::min(kTaskValues, count - first), factor, offset, to + first)) has_nan = true;
  });
  return has_nan;
}

}  // namespace tilefold::cpu::int8
