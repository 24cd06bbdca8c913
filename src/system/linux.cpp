// Linux's answers to system.hpp.
#include <dlfcn.h>
#include <fcntl.h>
#include <link.h>
#include <pthread.h>
#include <sched.h>
#include <sys/auxv.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <sys/syscall.h>
#include <unistd.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <climits>
#include <cstdlib>
#include <fstream>

#include "system/system.hpp"

namespace tilefold {
namespace {

namespace fs = std::filesystem;

// Python's packages each bring a runtime of their own, under names like libgomp-a34b3233.so.1.
std::vector<std::string> openmp_runtimes() {
  std::vector<std::string> paths;
  const auto note = [](dl_phdr_info* library, size_t, void* list) {
    const std::string name = fs::path(library->dlpi_name).filename();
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
int64_t quota_of(const fs::path& group, bool unified) {
  int64_t quota = 0, period = 0;
  if (unified) {
    std::ifstream(group / "cpu.max") >> quota >> period;
  } else {
    std::ifstream(group / "cpu.cfs_quota_us") >> quota;
    std::ifstream(group / "cpu.cfs_period_us") >> period;
  }
  return quota > 0 && period > 0 ? (quota - 1) / period + 1 : INT_MAX;
}

std::vector<std::string> nvrtc_names(int major) {
  const std::string name = "libnvrtc.so." + std::to_string(major);
  return {name, "/usr/local/cuda/lib64/" + name};
}

}  // namespace

bool call_around_fork(void (*before)(), void (*after)()) { return pthread_atfork(before, after, after) == 0; }

bool call_in_forked_child(void (*handler)()) { return pthread_atfork(nullptr, nullptr, handler) == 0; }

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::vector<std::string> command_line(int argc, char** argv) { return {argv, argv + argc}; }

bool is_terminal(std::FILE* stream) { return isatty(fileno(stream)) != 0; }

fs::path to_path(std::string_view text) { return text; }

std::string to_text(const fs::path& path) { return path; }

fs::path user_cache_folder() {
  // The XDG Base Directory Specification calls a relative path invalid.
  if (fs::path shared = environment("XDG_CACHE_HOME"); shared.is_absolute()) return shared;
  const fs::path home = environment("HOME");
  return home.empty() ? home : home / ".cache";
}

fs::path follow_links(const fs::path& path, std::error_code& error) { return fs::weakly_canonical(path, error); }

bool replace_file(const fs::path& draft, const fs::path& path) { return std::rename(draft.c_str(), path.c_str()) == 0; }

std::ifstream open_to_read(const fs::path& path) { return std::ifstream(path, std::ios::binary); }

FileLock::FileLock(const fs::path& path, std::error_code& error)
    : file_(open(path.c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666)) {
  int result = -1;
  if (file_ >= 0) {
    do {
      result = flock(static_cast<int>(file_), LOCK_EX);
    } while (result < 0 && errno == EINTR);
  }
  error.assign(result < 0 ? errno : 0, std::generic_category());
}

FileLock::~FileLock() {
  if (file_ < 0) return;
  // Closing alone would leave the lock held by a child that was forked meanwhile.
  flock(static_cast<int>(file_), LOCK_UN);
  close(static_cast<int>(file_));
}

void* open_library(const std::string& name) { return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

const NvidiaLibraries kNvidiaLibraries{"libcuda.so.1", "libnvrtc-builtins.so.", nvrtc_names};

size_t physical_memory_bytes() { return static_cast<size_t>(sysconf(_SC_PHYS_PAGES) * sysconf(_SC_PAGESIZE)); }

std::unique_ptr<void, std::function<void(void*)>> map_huge_pages(size_t bytes, size_t huge_bytes) {
  if (bytes > SIZE_MAX / 2) return {};
  // What lies outside the block is never touched, and so takes no memory.
  const size_t mapped = bytes + 2 * kHugePageBytes;
  void* mapping = mmap(nullptr, mapped, PROT_READ | PROT_WRITE, MAP_PRIVATE | MAP_ANONYMOUS, -1, 0);
  if (mapping == MAP_FAILED) return {};
  char* start = static_cast<char*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePageBytes;
  madvise(start, huge_bytes, MADV_HUGEPAGE);  // a refusal costs only speed
  return {start, [mapping, mapped](void*) { munmap(mapping, mapped); }};
}

bool offer_pages(void* start, size_t bytes) { return madvise(start, bytes, MADV_FREE) == 0; }

std::string processor_name() {
  std::ifstream file("/proc/cpuinfo");
  std::string name;
  for (std::string line; std::getline(file, line) && !line.empty();) {
    const size_t colon = line.find(": ");
    if (colon == std::string::npos) continue;
    if (line.starts_with("model name") || line.starts_with("CPU implementer") || line.starts_with("CPU part")) {
      name.append(name.empty() ? "" : " ").append(line, colon + 2);
    }
  }
  return name.empty() ? "unknown CPU" : name;
}

int64_t level2_cache_bytes() {
#ifdef _SC_LEVEL2_CACHE_SIZE
  return std::max<int64_t>(sysconf(_SC_LEVEL2_CACHE_SIZE), 0);
#else
  return 0;
#endif
}

bool has_neon_dot() {
#ifdef __aarch64__
  return (getauxval(AT_HWCAP) & HWCAP_ASIMDDP) != 0;
#else
  return false;
#endif
}

bool has_neon_matrix() {
#ifdef __aarch64__
  constexpr uint64_t kBoth = 1 << 13 | 1 << 14;  // HWCAP2_I8MM and HWCAP2_BF16, which older headers lack
  return (getauxval(AT_HWCAP2) & kBoth) == kBoth;
#else
  return false;
#endif
}

// Linux refuses before 5.16, and while a thread has a signal stack that is too small for the tiles.
bool request_tile_state() {
#ifdef __x86_64__
  constexpr long kRequestPermission = 0x1023, kTileData = 18;  // ARCH_REQ_XCOMP_PERM, XFEATURE_XTILEDATA
  return syscall(SYS_arch_prctl, kRequestPermission, kTileData) == 0;
#else
  return false;
#endif
}

std::vector<int> usable_cpus() {
  cpu_set_t allowed;
  if (sched_getaffinity(0, sizeof allowed, &allowed) != 0) return {};
  // A runtime narrows the calling thread to one of its places. Ask only where it binds threads: asking may start it.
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

void allow_cpus(const std::vector<int>& cpus, size_t /*worker*/) {
  cpu_set_t allowed;
  CPU_ZERO(&allowed);
  for (const int cpu : cpus) CPU_SET(cpu, &allowed);
  sched_setaffinity(0, sizeof allowed, &allowed);  // a refusal costs only speed
}

std::optional<int> cgroup_quota(const fs::path& membership, const fs::path& mounts) {
  int64_t least = INT_MAX;
  std::ifstream file(membership);
  for (std::string id, controllers, name;
       std::getline(file, id, ':') && std::getline(file, controllers, ':') && std::getline(file, name);) {
    const bool unified = controllers.empty();
    if (!unified && ("," + controllers + ",").find(",cpu,") == std::string::npos) continue;
    // Every ancestor's quota holds too. A container may see its own group at the top, and nothing below it.
    fs::path group = mounts / controllers;
    least = std::min(least, quota_of(group, unified));
    for (const fs::path& part : fs::path(name).relative_path())
      least = std::min(least, quota_of(group /= part, unified));
  }
  return least < INT_MAX ? std::optional(static_cast<int>(least)) : std::nullopt;
}

std::optional<int> cpu_quota() { return cgroup_quota("/proc/self/cgroup", "/sys/fs/cgroup"); }

}  // namespace tilefold
