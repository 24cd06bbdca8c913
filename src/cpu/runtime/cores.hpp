// How many threads the process should run.
#pragma once

#include <optional>
#include <string_view>

namespace tilefold::cpu {

/// The first count of a list such as OMP_NUM_THREADS holds, if it is a positive number.
std::optional<int> first_count(std::string_view list);

/// OMP_NUM_THREADS if it is set, and else the usable CPUs, within the quota.
int default_thread_count();

}  // namespace tilefold::cpu
