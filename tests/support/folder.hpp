// A temporary folder that goes with its owner. Its name is in no one code page, as a user's may not be.
#pragma once

#include <filesystem>
#include <fstream>
#include <random>
#include <sstream>
#include <string>

#include "system/system.hpp"

namespace tilefold::testing {

class Folder {
 public:
  Folder() {
    const std::string stem = to_text(std::filesystem::temp_directory_path() / "") + "tilefold tést 木 ";
    do {
      path_ = stem + std::to_string(std::random_device()());
    } while (!std::filesystem::create_directory(to_path(path_)));
  }
  ~Folder() { std::filesystem::remove_all(to_path(path_)); }
  Folder(const Folder&) = delete;
  Folder& operator=(const Folder&) = delete;

  [[nodiscard]] std::string path(const std::string& name = "") const { return path_ + "/" + name; }
  /// For what takes a path and not text: only Linux turns the one into the other by itself.
  [[nodiscard]] std::filesystem::path file(const std::string& name = "") const { return to_path(path(name)); }

  /// Returns the file's path.
  std::string write(const std::string& name, const std::string& bytes) const {
    std::ofstream(file(name), std::ios::binary) << bytes;
    return path(name);
  }

  [[nodiscard]] std::string read(const std::string& name) const {
    std::ostringstream bytes;
    bytes << open_to_read(file(name)).rdbuf();
    return bytes.str();
  }

 private:
  std::string path_;
};

}  // namespace tilefold::testing
