// The answers of Windows 10 and later to system.hpp. Only the wide forms of its calls take every name.
#define NOMINMAX 1
#include <io.h>
#include <windows.h>

#include <algorithm>
#include <array>
#include <cerrno>
#include <fstream>

#include "system/system.hpp"
#include "tilefold/error.hpp"

namespace tilefold {
namespace {

namespace fs = std::filesystem;

constexpr int kGroupSize = 64;
constexpr DWORD kShareAll = FILE_SHARE_READ | FILE_SHARE_WRITE | FILE_SHARE_DELETE;

std::wstring widen(std::string_view text) {
  std::wstring wide(text.size(), L'\0');
  const auto size = static_cast<int>(text.size());
  wide.resize(MultiByteToWideChar(CP_UTF8, MB_ERR_INVALID_CHARS, text.data(), size, wide.data(), size));
  if (wide.empty() && !text.empty()) throw Error(ErrorCode::invalid_argument, "a path must be UTF-8, but is not");
  return wide;
}

std::string narrow(std::wstring_view wide) {
  std::string text(3 * wide.size(), '\0');
  text.resize(WideCharToMultiByte(CP_UTF8, 0, wide.data(), static_cast<int>(wide.size()), text.data(),
                                  static_cast<int>(text.size()), nullptr, nullptr));
  return text;
}

// For the calls that return the length of their text, or the room that it needs if it does not fit, or 0.
template <class Call>
std::wstring text_of(Call call) {
  for (std::wstring text(MAX_PATH, L'\0');;) {
    const DWORD length = call(text.data(), static_cast<DWORD>(text.size()));
    const bool fits = length < text.size();
    text.resize(fits ? length : length + 1);
    if (fits) return text;
  }
}

// In the C library's words, since the system's are in a code page.
std::error_code last_error() {
  const std::error_condition reason = std::system_category().default_error_condition(static_cast<int>(GetLastError()));
  return {reason.category() == std::generic_category() ? reason.value() : EIO, std::generic_category()};
}

// A file cannot be replaced while a reader or a virus scanner has it open, nor opened while it is being replaced. Both
// pass in moments, and Windows has no call that waits for that.
template <class Attempt>
void retry_while(Attempt is_refused) {
  constexpr ULONGLONG kPatienceMilliseconds = 2000;
  const ULONGLONG start = GetTickCount64();
  while (is_refused() && GetTickCount64() - start < kPatienceMilliseconds) Sleep(1);
}

HMODULE pin(const void* address) {
  HMODULE module = nullptr;
  GetModuleHandleExW(GET_MODULE_HANDLE_EX_FLAG_FROM_ADDRESS | GET_MODULE_HANDLE_EX_FLAG_PIN,
                     static_cast<LPCWSTR>(address), &module);
  return module;
}

// The pool's threads run this module's code until the process ends, so FreeLibrary must leave it.
[[maybe_unused]] const auto kThisModule = pin(&kNvidiaLibraries);

// Never from the working folder, where anyone's file may lie. A bare name is first sought among the loaded libraries.
HMODULE load(const fs::path& name) {
  std::error_code error;
  const bool bare = !name.has_parent_path();
  const fs::path full = bare ? name : fs::absolute(name, error).make_preferred();
  DWORD mode = 0;
  SetThreadErrorMode(SEM_FAILCRITICALERRORS, &mode);  // or a damaged file opens a message box
  const HMODULE module = LoadLibraryExW(
      full.c_str(), nullptr, LOAD_LIBRARY_SEARCH_DEFAULT_DIRS | (bare ? 0 : LOAD_LIBRARY_SEARCH_DLL_LOAD_DIR));
  SetThreadErrorMode(mode, nullptr);
  return module;
}

// Every release of a major version has the same name. CUDA 13 moved it from bin to bin\x64.
std::vector<std::string> nvrtc_names(int major) {
  const std::string name = "nvrtc64_" + std::to_string(major) + "0_0.dll", toolkit = environment("CUDA_PATH");
  if (toolkit.empty()) return {name};
  return {name, toolkit + (major >= 13 ? "\\bin\\x64\\" : "\\bin\\") + name};
}

// The system's records of one kind, which differ in size.
template <class Visit>
void for_each_record(LOGICAL_PROCESSOR_RELATIONSHIP kind, Visit visit) {
  using Record = SYSTEM_LOGICAL_PROCESSOR_INFORMATION_EX;
  DWORD bytes = 0;
  GetLogicalProcessorInformationEx(kind, nullptr, &bytes);
  std::vector<char> records(bytes);
  if (!GetLogicalProcessorInformationEx(kind, reinterpret_cast<Record*>(records.data()), &bytes)) return;
  for (DWORD at = 0; at < bytes;) {
    const auto& record = *reinterpret_cast<const Record*>(&records[at]);
    visit(record);
    at += record.Size;
  }
}

void add_cpus(int group, uint64_t mask, std::vector<int>& cpus) {
  for (int bit = 0; bit < kGroupSize; ++bit) {
    if ((mask >> bit & 1) != 0) cpus.push_back(group * kGroupSize + bit);
  }
}

}  // namespace

bool call_around_fork(void (*)(), void (*)()) { return true; }

bool call_in_forked_child(void (*)()) { return true; }

// Not getenv: each C library in the process has its own copy of the variables, and Python changes only one.
std::string environment(const char* name) {
  const std::wstring wide = widen(name);
  return narrow(text_of([&](wchar_t* text, DWORD room) { return GetEnvironmentVariableW(wide.c_str(), text, room); }));
}

std::vector<std::string> command_line(int /*argc*/, char** /*argv*/) {
  int count = 0;
  const std::unique_ptr<wchar_t*, decltype(&LocalFree)> words(CommandLineToArgvW(GetCommandLineW(), &count), LocalFree);
  if (!words) throw std::bad_alloc();
  std::vector<std::string> arguments(count);
  std::transform(words.get(), words.get() + count, arguments.begin(), narrow);
  return arguments;
}

bool is_terminal(std::FILE* stream) { return _isatty(_fileno(stream)) != 0; }

fs::path to_path(std::string_view text) { return widen(text); }

std::string to_text(const fs::path& path) { return narrow(path.native()); }

fs::path user_cache_folder() { return to_path(environment("LOCALAPPDATA")); }

// MinGW's standard library knows no links. One among the folders needs no following: the file's name in it is the same.
fs::path follow_links(const fs::path& path, std::error_code& error) {
  const DWORD attributes = GetFileAttributesW(path.c_str());
  if (attributes == INVALID_FILE_ATTRIBUTES || (attributes & FILE_ATTRIBUTE_REPARSE_POINT) == 0)
    return fs::absolute(path, error);
  const HANDLE file =
      CreateFileW(path.c_str(), 0, kShareAll, nullptr, OPEN_EXISTING, FILE_FLAG_BACKUP_SEMANTICS, nullptr);
  if (file == INVALID_HANDLE_VALUE) return error = last_error(), fs::path();
  std::wstring real =
      text_of([&](wchar_t* text, DWORD room) { return GetFinalPathNameByHandleW(file, text, room, 0); });
  error = real.empty() ? last_error() : std::error_code();
  CloseHandle(file);
  constexpr std::wstring_view kShare = LR"(\\?\UNC\)", kDrive = LR"(\\?\)";
  if (real.starts_with(kShare)) return real.replace(0, kShare.size(), LR"(\\)");
  return real.erase(0, real.starts_with(kDrive) ? kDrive.size() : 0);
}

bool replace_file(const fs::path& draft, const fs::path& path) {
  bool moved = false;
  retry_while([&] {
    moved = MoveFileExW(draft.c_str(), path.c_str(), MOVEFILE_REPLACE_EXISTING) != 0;
    return !moved && (GetLastError() == ERROR_SHARING_VIOLATION || GetLastError() == ERROR_ACCESS_DENIED);
  });
  return moved;
}

std::ifstream open_to_read(const fs::path& path) {
  std::ifstream file;
  retry_while([&] {
    file.open(path, std::ios::binary);
    return !file.is_open() && errno == EACCES;
  });
  return file;
}

FileLock::FileLock(const fs::path& path, std::error_code& error) {
  const HANDLE file = CreateFileW(path.c_str(), GENERIC_READ | GENERIC_WRITE, kShareAll, nullptr, OPEN_ALWAYS,
                                  FILE_ATTRIBUTE_NORMAL, nullptr);
  file_ = reinterpret_cast<intptr_t>(file);
  OVERLAPPED start{};
  const bool locked = file != INVALID_HANDLE_VALUE && LockFileEx(file, LOCKFILE_EXCLUSIVE_LOCK, 0, 1, 0, &start);
  error = locked ? std::error_code() : last_error();
}

FileLock::~FileLock() {
  const auto file = reinterpret_cast<HANDLE>(file_);
  if (file == INVALID_HANDLE_VALUE) return;
  // Closing alone would drop the lock only when the system finds time.
  OVERLAPPED start{};
  UnlockFileEx(file, 0, 1, 0, &start);
  CloseHandle(file);
}

void* open_library(const std::string& name) {
  const fs::path path = to_path(name);
  HMODULE module = load(path);
  if (module != nullptr || path.has_parent_path()) return module;
  // Installers and conda put their libraries' folders on PATH.
  const std::string folders = environment("PATH");
  for (size_t start = 0, end = 0; module == nullptr && start < folders.size(); start = end + 1) {
    end = std::min(folders.find(';', start), folders.size());
    const fs::path folder = to_path(std::string_view(folders).substr(start, end - start));
    if (folder.is_absolute()) module = load(folder / path);
  }
  return module;
}

void* find_symbol(void* library, const char* name) {
  return reinterpret_cast<void*>(GetProcAddress(static_cast<HMODULE>(library), name));
}

const NvidiaLibraries kNvidiaLibraries{"nvcuda.dll", "nvrtc-builtins64_", nvrtc_names};

size_t physical_memory_bytes() {
  MEMORYSTATUSEX status{};
  status.dwLength = sizeof status;
  GlobalMemoryStatusEx(&status);
  return status.ullTotalPhys;
}

// Large pages take a privilege that accounts lack by default, so these are small ones.
std::unique_ptr<void, std::function<void(void*)>> map_huge_pages(size_t bytes, size_t /*huge_bytes*/) {
  if (bytes > SIZE_MAX / 2) return {};
  void* mapping = VirtualAlloc(nullptr, bytes + kHugePageBytes, MEM_RESERVE, PAGE_NOACCESS);
  if (mapping == nullptr) return {};
  char* start = static_cast<char*>(mapping) + -reinterpret_cast<uintptr_t>(mapping) % kHugePageBytes;
  std::unique_ptr<void, std::function<void(void*)>> block(start, [=](void*) { VirtualFree(mapping, 0, MEM_RELEASE); });
  if (VirtualAlloc(start, bytes, MEM_COMMIT, PAGE_READWRITE) == nullptr) block.reset();
  return block;
}

// Pages that are reset still count against the limit on committed memory.
bool offer_pages(void* /*start*/, size_t /*bytes*/) { return false; }

std::string processor_name() {
  std::array<wchar_t, 256> wide{};
  DWORD bytes = sizeof wide;
  RegGetValueW(HKEY_LOCAL_MACHINE, LR"(HARDWARE\DESCRIPTION\System\CentralProcessor\0)", L"ProcessorNameString",
               RRF_RT_REG_SZ | RRF_ZEROONFAILURE, nullptr, wide.data(), &bytes);
  std::string name = narrow(wide.data());
  name.erase(name.find_last_not_of(' ') + 1).erase(0, name.find_first_not_of(' '));
  return name.empty() ? "unknown CPU" : name;
}

int64_t level2_cache_bytes() {
  int64_t bytes = 0;
  for_each_record(RelationCache, [&](const auto& record) {
    if (bytes == 0 && record.Cache.Level == 2) bytes = record.Cache.CacheSize;
  });
  return bytes;
}

bool has_neon_dot() { return false; }
bool has_neon_matrix() { return false; }

// Windows grants it on first use.
bool request_tile_state() { return true; }

// A process that was confined to some CPUs of its group keeps to them. Any other may use every group, its own first.
std::vector<int> usable_cpus() {
  GROUP_AFFINITY own{};
  GetThreadGroupAffinity(GetCurrentThread(), &own);
  DWORD_PTR allowed = 0, present = 0;
  GetProcessAffinityMask(GetCurrentProcess(), &allowed, &present);  // both are 0 once it has threads in several groups
  std::vector<int> cpus;
  if (allowed != present) return add_cpus(own.Group, allowed, cpus), cpus;
  for_each_record(RelationGroup, [&](const auto& record) {
    const PROCESSOR_GROUP_INFO* groups = record.Group.GroupInfo;
    for (int i = 0, count = record.Group.ActiveGroupCount; i < count; ++i) {
      const int group = (own.Group + i) % count;
      add_cpus(group, groups[group].ActiveProcessorMask, cpus);
    }
  });
  return cpus;
}

ProcessorGroup processor_group(const std::vector<int>& cpus, size_t worker) {
  ProcessorGroup group{cpus[worker % cpus.size()] / kGroupSize, 0};
  for (const int cpu : cpus) {
    if (cpu / kGroupSize == group.number) group.mask |= uint64_t{1} << cpu % kGroupSize;
  }
  return group;
}

// Before Windows 11, all of a process's threads stay in one group unless they are sent to another.
void allow_cpus(const std::vector<int>& cpus, size_t worker) {
  if (cpus.empty()) return;
  const ProcessorGroup group = processor_group(cpus, worker);
  GROUP_AFFINITY affinity{};
  affinity.Group = static_cast<WORD>(group.number);
  affinity.Mask = group.mask;
  SetThreadGroupAffinity(GetCurrentThread(), &affinity, nullptr);  // a refusal costs only speed
}

std::optional<int> cpu_quota() { return std::nullopt; }

}  // namespace tilefold
