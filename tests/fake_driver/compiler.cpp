// A stand-in for NVRTC, which passes each call to the one that TILEFOLD_TEST_NVRTC names, and gives PTX for a cubin.
#include <dlfcn.h>

#include <cstdlib>
#include <string>
#include <vector>

namespace {

template <class... Arguments>
int pass_on(const char* name, Arguments... arguments) {
  static const char* const path = std::getenv("TILEFOLD_TEST_NVRTC");
  static void* const library = path != nullptr ? dlopen(path, RTLD_NOW | RTLD_DEEPBIND) : nullptr;
  if (library == nullptr) return 1;
  return reinterpret_cast<int (*)(Arguments...)>(dlsym(library, name))(arguments...);
}

}  // namespace

extern "C" {

int nvrtcVersion(int* major, int* minor) { return pass_on(__func__, major, minor); }
int nvrtcGetNumSupportedArchs(int* count) { return pass_on(__func__, count); }
int nvrtcGetSupportedArchs(int* known) { return pass_on(__func__, known); }
int nvrtcDestroyProgram(void** program) { return pass_on(__func__, program); }
int nvrtcGetProgramLogSize(void* program, size_t* size) { return pass_on(__func__, program, size); }
int nvrtcGetProgramLog(void* program, char* log) { return pass_on(__func__, program, log); }
int nvrtcGetCUBINSize(void* program, size_t* size) { return pass_on("nvrtcGetPTXSize", program, size); }
int nvrtcGetCUBIN(void* program, char* code) { return pass_on("nvrtcGetPTX", program, code); }

int nvrtcCreateProgram(void** program, const char* source, const char* name, int count, const char* const* headers,
                       const char* const* names) {
  return pass_on(__func__, program, source, name, count, headers, names);
}

int nvrtcCompileProgram(void* program, int count, const char* const* given) {
  std::string architecture;
  std::vector<const char*> options;
  for (int i = 0; i < count; ++i) {
    const std::string_view option = given[i];
    if (option.starts_with("-arch=")) {
      architecture = "-arch=compute" + std::string(option.substr(option.find('_')));
    } else if (!option.starts_with("--ptxas")) {
      options.push_back(given[i]);
    }
  }
  options.push_back(architecture.c_str());
  return pass_on(__func__, program, static_cast<int>(options.size()), options.data());
}
}
