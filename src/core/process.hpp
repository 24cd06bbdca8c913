// What tilefold needs of the operating system, so that a port has one file to replace beside the CPU back end's
// questions about the processor.
#pragma once

#include <filesystem>
#include <functional>
#include <memory>
#include <mutex>
#include <string>
#include <string_view>

namespace tilefold {

/// Guards short updates of shared tables. It is held across fork(), so a child never finds it taken or a table torn.
std::mutex& brief_lock();

/// These have `handler` run on the forking thread before each fork(), or in the child after it. They return whether it
/// will.
bool call_before_fork(void (*handler)());
bool call_in_forked_child(void (*handler)());

/// The variable's value, or an empty string.
std::string environment(const char* name);

/// TILEFOLD_CACHE_DIR, else the user's cache folder; empty if there is neither.
std::filesystem::path cache_directory();

/// Writes the file so that readers see all of it or none. Returns false if it could not.
bool write_atomically(const std::filesystem::path& path, std::string_view bytes);

/// Waits until no other thread or process holds the lock for this file, which is `path` with ".lock" after it. The
/// system drops the lock if its holder dies. Throws if the folder cannot be written.
class FileLock {
 public:
  explicit FileLock(const std::filesystem::path& path);
  ~FileLock();
  FileLock(const FileLock&) = delete;
  FileLock& operator=(const FileLock&) = delete;

 private:
  int descriptor_;
};

/// The CPU's model as the system names it or, on ARM, its maker's and its part's numbers.
std::string processor_name();

size_t physical_memory_bytes();

constexpr size_t kHugePageBytes = 2 << 20;

/// A block that starts at a huge page, and asks for such pages for its first `huge_bytes`; null if there is no room.
std::unique_ptr<void, std::function<void(void*)>> map_huge_pages(size_t bytes, size_t huge_bytes);

/// A shared library by name or path, which stays loaded; null if there is none.
void* open_library(const std::string& name);
void* find_symbol(void* library, const char* name);

}  // namespace tilefold
