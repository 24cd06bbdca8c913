// All that tilefold asks of the operating system. linux.cpp and windows.cpp each answer every question, so a port is
// one more such file. Text that goes in or out is UTF-8.
#pragma once

#include <cstdint>
#include <cstdio>
#include <filesystem>
#include <functional>
#include <iosfwd>
#include <memory>
#include <optional>
#include <string>
#include <string_view>
#include <vector>

namespace tilefold {

// The process

/// These have `before` run on the forking thread before each fork(), `after` in both processes unless it is null, or
/// `handler` in the child. They return whether they will, which holds trivially where there is no fork().
bool call_around_fork(void (*before)(), void (*after)());
bool call_in_forked_child(void (*handler)());

/// The variable's value, or an empty string.
std::string environment(const char* name);

/// The arguments of main(), which Windows passes in a code page that cannot spell every name.
std::vector<std::string> command_line(int argc, char** argv);

bool is_terminal(std::FILE* stream);

// Files

/// Every conversion between text and a path goes through these: on Windows a path's own may use a code page.
std::filesystem::path to_path(std::string_view text);
std::string to_text(const std::filesystem::path& path);

/// For messages. A stream would double each backslash.
inline std::string in_quotes(const std::filesystem::path& path) { return '"' + to_text(path) + '"'; }

/// Where the user's programs keep their caches; empty if there is no such folder.
std::filesystem::path user_cache_folder();

/// The file that `path` leads to if it is a link, and otherwise a name of the same file. It need not exist.
std::filesystem::path follow_links(const std::filesystem::path& path, std::error_code& error);

/// Gives `draft` the name `path` in one step, though others may be reading the file that has it. Returns whether it
/// did.
bool replace_file(const std::filesystem::path& draft, const std::filesystem::path& path);

/// Opens a file as bytes, though another process may be replacing it. On a failure, errno says why.
std::ifstream open_to_read(const std::filesystem::path& path);

/// Makes the file if need be, and waits until no other thread or process holds its lock. The system drops the lock if
/// its holder dies.
class FileLock {
 public:
  FileLock(const std::filesystem::path& path, std::error_code& error);
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

 private:
  intptr_t file_;  ///< -1 if it did not open
};

// Libraries

/// A shared library by name or path, which stays loaded; null if there is none.
void* open_library(const std::string& name);
void* find_symbol(void* library, const char* name);

struct NvidiaLibraries {
  const char* driver;
  const char* builtins_prefix;  ///< of the library that NVRTC opens by name
  /// A major version of NVRTC: its name, and its paths in the CUDA toolkit.
  std::vector<std::string> (*nvrtc)(int major);
};
extern const NvidiaLibraries kNvidiaLibraries;

// Memory

size_t physical_memory_bytes();

constexpr size_t kHugePageBytes = 2 << 20;

/// A block that starts at a huge page, and asks for such pages for its first `huge_bytes`; null if there is no room.
std::unique_ptr<void, std::function<void(void*)>> map_huge_pages(size_t bytes, size_t huge_bytes);
/// Lets the system take the pages of such a block if it runs short. They can be written at any time, but what they held
/// is lost. Returns whether the system knows of such offers.
bool offer_pages(void* start, size_t bytes);

// Processors

/// The CPU's model as the system names it or, on ARM, its maker's and its part's numbers.
std::string processor_name();

/// The size of a core's second-level cache, or 0 if the system does not tell.
int64_t level2_cache_bytes();

/// Whether an ARM processor has NEON's dot product, which only the system may ask it.
bool has_neon_dot();
/// The same for its matrix products of both int8 and bfloat16.
bool has_neon_matrix();

/// Asks that all threads, and those of forked children, may use AMX's tiles. Returns whether they may.
bool request_tile_state();

/// The CPUs that the process may use, however narrowly an OpenMP runtime has bound the calling thread.
std::vector<int> usable_cpus();

/// Lets the calling thread, which is number `worker` of a pool, run on as many of these as the system allows one
/// thread.
void allow_cpus(const std::vector<int>& cpus, size_t worker);

/// The time that the process may use, rounded up to whole CPUs, if it has a quota.
std::optional<int> cpu_quota();

// What the tests reach inside each system's answers.
#ifdef _WIN32
/// CPUs are numbered 64 * group + bit, and a thread runs in one group. This is that of the worker's turn among `cpus`.
struct ProcessorGroup {
  int number;
  uint64_t mask;
};
ProcessorGroup processor_group(const std::vector<int>& cpus, size_t worker);
#else
/// The tightest quota of control groups of either version. `membership` is /proc/self/cgroup, `mounts` /sys/fs/cgroup.
std::optional<int> cgroup_quota(const std::filesystem::path& membership, const std::filesystem::path& mounts);
#endif

}  // namespace tilefold
