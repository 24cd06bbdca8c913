#include "cuda/runtime/driver.hpp"

#include <atomic>

#include "core/process.hpp"
#include "core/text.hpp"

namespace tilefold::cuda {
namespace {

struct LoadedDriver {
  Driver driver;
  std::string failure;
  int version = 0;
};

std::atomic<bool> forked = false;

const char* describe(const Driver& driver, Result result) {
  const char* text = nullptr;
  driver.error_string(result, &text);
  return text != nullptr ? text : "unknown error";
}

std::string load(Driver& driver) {
  void* library = open_library(kNvidiaLibraries.driver);
  if (library == nullptr) return cat("no NVIDIA driver (", kNvidiaLibraries.driver, ") is installed");
  const char* missing = nullptr;
  const auto bind = [&]<class Function>(Function& member, const char* name) {
    member = reinterpret_cast<Function>(find_symbol(library, name));
    if (member == nullptr) missing = name;
  };
#define TILEFOLD_BIND(member, name, parameters) bind(driver.member, #name);
  TILEFOLD_DRIVER_FUNCTIONS(TILEFOLD_BIND)
#undef TILEFOLD_BIND
  if (missing != nullptr) return cat("the NVIDIA driver lacks ", missing, "; one for CUDA 12.0 or later is needed");
  const Result result = driver.init(0);
  if (result != 0) {
    return cat("the NVIDIA driver did not start: ", describe(driver, result),
               result == kNotInitialized ? ", as happens in a process forked from one that uses CUDA" : "");
  }
  call_in_forked_child([] { forked = true; });
  return "";
}

const LoadedDriver& loaded() {
  static const LoadedDriver& once = *[] {
    auto* result = new LoadedDriver;
    result->failure = load(result->driver);
    if (result->failure.empty()) result->driver.version(&result->version);
    return result;
  }();
  return once;
}

}  // namespace

const std::string& unavailable_reason() { return loaded().failure; }

void check_not_forked() {
  if (!forked) return;
  fail(ErrorCode::device, "CUDA cannot be used in a process that was forked after its parent used it; start a new ",
       "process instead, as Python's \"spawn\" method does");
}

const Driver& driver() {
  check_not_forked();
  if (!loaded().failure.empty()) fail(ErrorCode::device, "CUDA is not available: ", loaded().failure);
  return loaded().driver;
}

int driver_version() { return loaded().version; }

void check(Result result, const char* action) {
  if (result == 0) return;
  fail(result == kOutOfMemory ? ErrorCode::out_of_memory : ErrorCode::device, "CUDA could not ", action, ": ",
       describe(driver(), result), " (error ", result, ")");
}

}  // namespace tilefold::cuda
