// Where the stand-in for libcuda.so.1 is built: beside the tests, wherever they have been moved.
#pragma once

#include <filesystem>

namespace tilefold::testing {

inline std::filesystem::path fake_driver_folder() {
  return std::filesystem::read_symlink("/proc/self/exe").parent_path() / "fake_driver";
}

}  // namespace tilefold::testing
