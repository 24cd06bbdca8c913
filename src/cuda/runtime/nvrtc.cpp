#include "cuda/runtime/nvrtc.hpp"

#include <algorithm>
#include <atomic>
#include <memory>
#include <vector>

#include "core/process.hpp"
#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/sources.hpp"

namespace tilefold::cuda {
namespace {

// A driver runs only the code of compilers whose major version it has reached.
std::vector<std::string> library_names() {
  if (std::string named = environment("TILEFOLD_NVRTC"); !named.empty()) return {named};
  std::vector<std::string> names;
  for (const int major : {13, 12}) {
    if (driver_version() != 0 && driver_version() < major * 1000) continue;
    for (const std::string& name : kNvidiaLibraries.nvrtc(major)) names.push_back(name);
  }
  return names;
}

// NVRTC opens its built-ins by name alone, which the loader cannot resolve in a folder that is not on its path.
void open_builtins_beside(const std::filesystem::path& library) {
  std::error_code error;
  for (const auto& file : std::filesystem::directory_iterator(library.parent_path(), error)) {
    if (to_text(file.path().filename()).starts_with(kNvidiaLibraries.builtins_prefix))
      open_library(to_text(file.path()));
  }
}

// A failure is not remembered, since the host program may load the library later.
void* find_library() {
  static std::atomic<void*> found = nullptr;
  if (found != nullptr) return found;
  for (const std::string& name : library_names()) {
    void* library = open_library(name);
    if (library == nullptr || find_symbol(library, "nvrtcGetCUBIN") == nullptr) continue;
    open_builtins_beside(to_path(name));
    return found = library;
  }
  return nullptr;
}

template <class... Arguments>
int call(const char* name, Arguments... arguments) {
  return reinterpret_cast<int (*)(Arguments...)>(find_symbol(find_library(), name))(arguments...);
}

std::string fetch(void* handle, const char* size_function, const char* data_function) {
  size_t size = 0;
  call(size_function, handle, &size);
  std::string bytes(size, '\0');
  call(data_function, handle, bytes.data());
  return bytes;
}

std::vector<int> known_capabilities() {
  int count = 0;
  call("nvrtcGetNumSupportedArchs", &count);
  std::vector<int> known(count);
  call("nvrtcGetSupportedArchs", known.data());
  return known;
}

Compiled compile_once(const Program& program) {
  if (find_library() == nullptr) fail(ErrorCode::device, "cannot compile a CUDA kernel: ", nvrtc_unavailable_reason());
  std::vector<const char*> names{"constants.hpp"}, texts{program.constants.c_str()};
  for (const Source& source : embedded_sources()) {
    names.push_back(source.name);
    texts.push_back(source.text);
  }
  const std::string main = cat("#include \"", program.source, "\"\n");
  void* handle = nullptr;
  int result = call("nvrtcCreateProgram", &handle, main.c_str(), "tilefold.cu", static_cast<int>(names.size()),
                    texts.data(), names.data());
  if (result != 0) fail(ErrorCode::device, "NVRTC could not start (error ", result, ")");
  const std::unique_ptr<void, void (*)(void*)> owner(handle, [](void* owned) { call("nvrtcDestroyProgram", &owned); });

  const CodeTarget code = code_target(program, known_capabilities());
  std::vector<const char*> options{"-std=c++17", "-default-device", "-w", "--ptxas-options=-v"};
  for (const std::string& option : code.options) options.push_back(option.c_str());
  // Since 12.9 NVRTC keeps a disk cache of its own, which would only repeat ours, and whose hits have no log.
  const int version = nvrtc_version();
  if (version >= 1209) options.push_back("--no-cache");
  result = call("nvrtcCompileProgram", handle, static_cast<int>(options.size()), options.data());
  const std::string log = fetch(handle, "nvrtcGetProgramLogSize", "nvrtcGetProgramLog");
  if (result != 0) {
    fail(ErrorCode::device, "NVRTC ", version / 100, ".", version % 100, " could not compile ", program.source, " for ",
         program.architecture, ": ", log.c_str());
  }
  return {
      code.ptx ? fetch(handle, "nvrtcGetPTXSize", "nvrtcGetPTX") : fetch(handle, "nvrtcGetCUBINSize", "nvrtcGetCUBIN"),
      log.substr(0, log.find('\0'))};
}

}  // namespace

int nvrtc_version() {
  int major = 0, minor = 0;
  if (find_library() != nullptr) call("nvrtcVersion", &major, &minor);
  return major * 100 + minor;
}

CodeTarget code_target(const Program& program, std::span<const int> known) {
  const auto knows = [&](int capability) { return std::ranges::count(known, capability) > 0; };
  // A binary for the first chip of a major version runs on its later ones, and PTX on any later chip.
  const int card = knows(program.card_capability) ? program.card_capability : program.card_capability / 10 * 10;
  int source = 0;
  for (const int capability : known)
    source =
        capability <= std::min(program.capability, program.card_capability) ? std::max(source, capability) : source;
  if (!knows(card)) return {{cat("-arch=compute_", source)}, true};
  source = std::min(source, card);
  CodeTarget code{{source == program.capability ? cat("-arch=", program.architecture) : cat("-arch=sm_", source)}};
  // The last name that ptxas is given counts. It still holds the PTX to the instructions of its own target.
  if (source != card) code.options.push_back(cat("--ptxas-options=--gpu-name=sm_", card));
  return code;
}

std::string nvrtc_unavailable_reason() {
  if (find_library() != nullptr) return "";
  std::string tried;
  for (const std::string& name : library_names()) tried.append(tried.empty() ? "" : ", ").append(name);
  return cat("NVRTC could not be loaded (tried ", tried,
             "); install the CUDA toolkit or the nvidia-cuda-nvrtc wheel, or set TILEFOLD_NVRTC to the library's path");
}

// Where ptxas cannot keep wgmma's sums in fixed registers, it copies them while products are in flight and adds waits
// of its own. Version 13.0 has been seen to put such a wait after the copy, which gives wrong sums. So that code is
// never run: the kernel is compiled again in a slower form that waits for each product.
Compiled compile(const Program& program) {
  const auto has_added_waits = [](const Compiled& compiled) { return compiled.log.find("C7517") != std::string::npos; };
  Compiled compiled = compile_once(program);
  if (!has_added_waits(compiled)) return compiled;
  Program careful = program;
  careful.define("UNPIPELINED", "");
  compiled = compile_once(careful);
  if (has_added_waits(compiled))
    fail(ErrorCode::device, "NVRTC could not compile ", program.source,
         " safely; pin another algorithm: ", compiled.log);
  compiled.pipelined = false;
  return compiled;
}

}  // namespace tilefold::cuda
