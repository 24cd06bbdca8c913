#include "support/os.hpp"

#ifdef _WIN32
#define NOMINMAX 1
#include <windows.h>
#else
#include <sys/mman.h>
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <cstdlib>

#include "system/system.hpp"

namespace tilefold::testing {

Variable::Variable(const char* name, const std::string& value) : name_(name), before_(environment(name)) {
  set_environment(name, value.c_str());
}

Variable::~Variable() { set_environment(name_, before_.empty() ? nullptr : before_.c_str()); }

#ifdef _WIN32

// The C library passes its own copy of the variables to the shell, and keeps the system's in step.
void set_environment(const char* name, const char* value) {
  _wputenv_s(to_path(name).c_str(), to_path(value != nullptr ? value : "").c_str());
}

size_t page_bytes() { return 4096; }

char* reserve_pages(size_t bytes) {
  return static_cast<char*>(VirtualAlloc(nullptr, bytes, MEM_RESERVE, PAGE_NOACCESS));
}

bool open_pages(void* start, size_t bytes) { return VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE) != nullptr; }

void release_pages(char* start, size_t) { VirtualFree(start, 0, MEM_RELEASE); }

std::filesystem::path fake_driver_folder() {
  std::wstring program(1 << 15, L'\0');
  program.resize(GetModuleFileNameW(nullptr, program.data(), static_cast<DWORD>(program.size())));
  return std::filesystem::path(program).parent_path() / "fake_driver";
}

const char* const kLibraryPath = "PATH";

int run_in_shell(const std::string& folder, const std::string& line) {
  std::string own = "cd /d \"" + folder + "\" && ";
  for (const char c : line) own += c == '\'' ? "\"" : c == '"' ? "\\\"" : std::string(1, c);
  return _wsystem(to_path(own).c_str());
}

#else

void set_environment(const char* name, const char* value) {
  value != nullptr ? setenv(name, value, 1) : unsetenv(name);
}

size_t page_bytes() { return static_cast<size_t>(sysconf(_SC_PAGESIZE)); }

char* reserve_pages(size_t bytes) {
  void* start = mmap(nullptr, bytes, PROT_NONE, MAP_PRIVATE | MAP_ANONYMOUS | MAP_NORESERVE, -1, 0);
  return start != MAP_FAILED ? static_cast<char*>(start) : nullptr;
}

bool open_pages(void* start, size_t bytes) { return mprotect(start, bytes, PROT_READ | PROT_WRITE) == 0; }

void release_pages(char* start, size_t bytes) { munmap(start, bytes); }

std::filesystem::path fake_driver_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "fake_driver";
}

const char* const kLibraryPath = "LD_LIBRARY_PATH";

int run_in_shell(const std::string& folder, const std::string& line) {
  const int status = std::system(("cd '" + folder + "' && " + line).c_str());
  return WIFEXITED(status) ? WEXITSTATUS(status) : -1;
}

#endif

}  // namespace tilefold::testing
