#include "core/process.hpp"

#include <fstream>
#include <random>

#include "core/text.hpp"

namespace tilefold {

std::mutex& brief_lock() {
  static std::mutex mutex;
  [[maybe_unused]] static const bool registered = call_around_fork([] { mutex.lock(); }, [] { mutex.unlock(); });
  return mutex;
}

std::filesystem::path cache_directory() {
  if (const std::string own = environment("TILEFOLD_CACHE_DIR"); !own.empty()) return to_path(own);
  const std::filesystem::path shared = user_cache_folder();
  return shared.empty() ? shared : shared / "tilefold";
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
  if (file && replace_file(draft, path)) return true;
  std::filesystem::remove(draft, error);
  return false;
}

}  // namespace tilefold
