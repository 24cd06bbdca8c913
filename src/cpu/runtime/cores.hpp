// How many threads the process should run, and on which CPUs.
#pragma once

#include <filesystem>
#include <optional>
#include <string_view>
#include <vector>

namespace tilefold::cpu {

/// The CPUs that the process may use. Under OMP_PROC_BIND an OpenMP runtime narrows the calling thread to one of its
/// places, so all of those count too.
std::vector<int> usable_cpus();

/// Lets the calling thread run on any of these.
void allow_cpus(const std::vector<int>& cpus);

/// The tightest quota of the process's control groups, of either version, rounded up to whole CPUs. `membership` is
/// /proc/self/cgroup, and `mounts` /sys/fs/cgroup.
std::optional<int> cpu_quota(const std::filesystem::path& membership, const std::filesystem::path& mounts);

/// The first count of a list such as OMP_NUM_THREADS holds, if it is a positive number.
std::optional<int> first_count(std::string_view list);

/// OMP_NUM_THREADS if it is set, and else the usable CPUs, within the quota.
int default_thread_count();

}  // namespace tilefold::cpu
