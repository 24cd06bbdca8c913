#include "cpu/runtime/cores.hpp"

#include <link.h>
#include <sched.h>

#include <algorithm>
#include <array>
#include <charconv>
#include <climits>
#include <cstdint>
#include <fstream>
#include <string>
#include <thread>

#include "core/integer.hpp"
#include "core/process.hpp"

namespace tilefold::cpu {
namespace {

// Python's packages each bring a runtime of their own, under names like libgomp-a34b3233.so.1.
std::vector<std::string> openmp_runtimes() {
  std::vector<std::string> paths;
  const auto note = [](dl_phdr_info* library, size_t, void* list) {
    const std::string name = std::filesystem::path(library->dlpi_name).filename();
    if (name.starts_with("libgomp") || name.starts_with("libomp") || name.starts_with("libiomp"))
      static_cast<std::vector<std::string>*>(list)->emplace_back(library->dlpi_name);
    return 0;
  };
  dl_iterate_phdr(note, &paths);
  return paths;
}

void add_places(const std::string& runtime, cpu_set_t& cpus) {
  void* library = open_library(runtime);
  if (library == nullptr) return;
  const auto places = reinterpret_cast<int (*)()>(find_symbol(library, "omp_get_num_places"));
  const auto size_of = reinterpret_cast<int (*)(int)>(find_symbol(library, "omp_get_place_num_procs"));
  const auto list = reinterpret_cast<void (*)(int, int*)>(find_symbol(library, "omp_get_place_proc_ids"));
  if (places == nullptr || size_of == nullptr || list == nullptr) return;
  for (int place = 0; place < places(); ++place) {
    std::vector<int> members(size_of(place));
    list(place, members.data());
    for (const int cpu : members) CPU_SET(cpu, &cpus);
  }
}

// Version 2 has "max" for no quota, and version 1 has -1.
int64_t quota_of(const std::filesystem::path& group, bool unified) {
  int64_t quota = 0, period = 0;
  if (unified) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? ceil_div(quota, period) : INT_MAX;
}

}  // namespace

std::vector<int> usable_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  // Only where it binds threads, since asking a runtime may start it.
  const auto is_set = [](const char* name) { return !environment(name).empty(); };
  if (std::ranges::any_of(std::array{"OMP_PROC_BIND", "OMP_PLACES", "GOMP_CPU_AFFINITY", "KMP_AFFINITY"}, is_set)) {
    for (const std::string& runtime : openmp_runtimes()) add_places(runtime, allowed);
  }
  std::vector<int> cpus;
  for (int cpu = 0; cpu < CPU_SETSIZE; ++cpu) {
    if (CPU_ISSET(cpu, &allowed)) cpus.push_back(cpu);
  }
  return cpus;
}

void allow_cpus(const std::vector<int>& cpus) {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (const int cpu : cpus) CPU_SET(cpu, &allowed);
  sched_setaffinity(0, sizeof allowed, &allowed);  // a refusal costs only speed
}

std::optional<int> cpu_quota(const std::filesystem::path& membership, const std::filesystem::path& mounts) {
  int64_t least = INT_MAX;
  std::ifstream file(membership);
  for (std::string id, controllers, name;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, name);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // Every ancestor's quota holds too. A container may see its own group at the top, and nothing below it.
    std::filesystem::path group = mounts / controllers;
    least = std::min(least, quota_of(group, unified));
    for (const std::filesystem::path& part : std::filesystem::path(name).relative_path())
      least = std::min(least, quota_of(group /= part, unified));
  }
  return least < INT_MAX ? std::optional(static_cast<int>(least)) : std::nullopt;
}

std::optional<int> first_count(std::string_view list) {
  constexpr std::string_view kSpace = " \t\r\n";
  std::string_view text = list.substr(0, list.find(','));
  text.remove_prefix(std::min(text.find_first_not_of(kSpace), text.size()));
  text = text.substr(0, text.find_last_not_of(kSpace) + 1);
  int count = 0;
  const auto [end, error] = std::from_chars(text.data(), text.data() + text.size(), count);
  return error == std::errc() && end == text.data() + text.size() && count > 0 ? std::optional(count) : std::nullopt;
}

int default_thread_count() {
  if (const std::optional<int> asked = first_count(environment("OMP_NUM_THREADS"))) return *asked;
  size_t cpus = usable_cpus().size();
  if (cpus == 0) cpus = std::max(std::thread::hardware_concurrency(), 1U);  // more than a cpu_set_t holds
  return std::min(static_cast<int>(cpus), cpu_quota("/proc/self/cgroup", "/sys/fs/cgroup").value_or(INT_MAX));
}

}  // namespace tilefold::cpu
