#include "core/process.hpp"

#include <dlfcn.h>
#include <fcntl.h>
#include <pthread.h>
#include <sys/file.h>
#include <sys/mman.h>
#include <unistd.h>

#include <cerrno>
#include <cstdlib>
#include <fstream>
#include <random>

#include "core/text.hpp"

namespace tilefold {

std::mutex& brief_lock() {
  static std::mutex mutex;
  [[maybe_unused]] static const int registered =
      pthread_atfork([] { mutex.lock(); }, [] { mutex.unlock(); }, [] { mutex.unlock(); });
  return mutex;
}

bool call_before_fork(void (*handler)()) { return pthread_atfork(handler, nullptr, nullptr) == 0; }

bool call_in_forked_child(void (*handler)()) { return pthread_atfork(nullptr, nullptr, handler) == 0; }

std::string environment(const char* name) {
  const char* value = std::getenv(name);
  return value != nullptr ? value : "";
}

std::filesystem::path cache_directory() {
  using std::filesystem::path;
  if (const path own = environment("TILEFOLD_CACHE_DIR"); !own.empty()) return own;
  // The XDG Base Directory Specification calls a relative path invalid.
  if (const path shared = environment("XDG_CACHE_HOME"); shared.is_absolute()) return shared / "tilefold";
  if (const path home = environment("HOME"); !home.empty()) return home / ".cache" / "tilefold";
  return {};
}

bool write_atomically(const std::filesystem::path& path, std::string_view bytes) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  // Process numbers repeat across containers that share a folder, so the draft's name is random.
  std::filesystem::path draft = path;
  draft += cat(".", std::random_device()(), ".tmp");
  std::ofstream file(draft, std::ios::binary);
  file.write(bytes.data(), static_cast<std::streamsize>(bytes.size()));
  file.close();
  if (file) std::filesystem::rename(draft, path, error);
  if (file && !error) return true;
  std::filesystem::remove(draft, error);
  return false;
}

FileLock::FileLock(const std::filesystem::path& path) {
  std::error_code error;
  std::filesystem::create_directories(path.parent_path(), error);
  descriptor_ = open((path.string() + ".lock").c_str(), O_RDWR | O_CREAT | O_CLOEXEC, 0666);
  int result = descriptor_;
  if (descriptor_ >= 0) {
    do {
      result = flock(descriptor_, LOCK_EX);
    } while (result < 0 && errno == EINTR);
  }
  if (result >= 0) return;
  const std::string reason = std::generic_category().message(errno);
  if (descriptor_ >= 0) close(descriptor_);
  fail(ErrorCode::invalid_argument, "the file ", path, " cannot be locked for writing: ", reason);
}

FileLock::~FileLock() {
  // Closing alone would leave the lock held by a child that was forked meanwhile.
  flock(descriptor_, LOCK_UN);
  close(descriptor_);
}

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

void* open_library(const std::string& name) { return dlopen(name.c_str(), RTLD_NOW | RTLD_LOCAL); }

void* find_symbol(void* library, const char* name) { return dlsym(library, name); }

}  // namespace tilefold
