// Compiled programs on disk, one file each. A file that is missing, damaged or of another version is a miss, and a
// folder that cannot be written is ignored, so the cache can cost time but never a result.
//
// Format 1: the line "tilefold kernel 1", a line with the checksum of what follows, the program's key, the cubin.
// A file's name is the checksum of the key, and the version of the compiler.
#pragma once

#include <filesystem>
#include <optional>
#include <string>

#include "cuda/runtime/program.hpp"

namespace tilefold::cuda {

/// Everything that the compiled code depends on but the compiler, as text.
std::string key_of(const Program& program);

class KernelCache {
 public:
  /// Room for several thousand kernels, where a large model has a few hundred.
  static constexpr uintmax_t kMostBytes = uintmax_t{512} << 20;

  /// An empty path turns the cache off.
  explicit KernelCache(const std::filesystem::path& root, int compiler = 0)
      : folder_(root.empty() ? root : root / "kernels"), compiler_(compiler) {}

  [[nodiscard]] std::optional<std::string> find(const std::string& key) const;
  /// What any compiler has made of this key, the newest first.
  [[nodiscard]] std::vector<std::string> find_from_others(const std::string& key) const;
  [[nodiscard]] bool can_store() const;
  /// Returns whether it could.
  bool store(const std::string& key, const std::string& cubin) const;
  /// If the kernels take more than `most_bytes`, deletes those that were found or stored longest ago, down to three
  /// quarters of it. Other files stay.
  void evict(uintmax_t most_bytes = kMostBytes) const;

 private:
  [[nodiscard]] std::filesystem::path path_of(const std::string& key) const;

  std::filesystem::path folder_;
  int compiler_;
};

}  // namespace tilefold::cuda
