#include "cuda/runtime/kernel_cache.hpp"

#include <algorithm>
#include <fstream>
#include <vector>

#include "core/checksum.hpp"
#include "core/process.hpp"
#include "cuda/runtime/sources.hpp"

namespace tilefold::cuda {
namespace {

namespace fs = std::filesystem;

std::string header_of(std::string_view body) { return cat("tilefold kernel 1\n", checksum(body), '\n'); }

bool is_kernel(const fs::path& path) {
  const std::string stem = to_text(path.stem());
  return path.extension() == ".bin" && stem.size() == checksum("").size() &&
         stem.find_first_not_of("0123456789abcdef") == std::string::npos;
}

}  // namespace

std::string key_of(const Program& program) {
  return cat(sources_digest(), ' ', program.source, ' ', program.architecture, '\n', program.constants, '\0');
}

std::filesystem::path KernelCache::path_of(const std::string& key) const {
  return folder_ / checksum(key).append(".bin");
}

std::optional<std::string> KernelCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  const std::string contents = cat(open_to_read(path_of(key)).rdbuf());
  const std::string_view body = std::string_view(contents).substr(std::min(contents.size(), header_of("").size()));
  if (!body.starts_with(key) || !contents.starts_with(header_of(body))) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path_of(key), fs::file_time_type::clock::now(), ignored);
  return std::string(body.substr(key.size()));
}

bool KernelCache::store(const std::string& key, const std::string& cubin) const {
  const std::string body = key + cubin;
  return !folder_.empty() && write_atomically(path_of(key), header_of(body).append(body));
}

// Other processes may be deleting the same files, so every failure only skips one.
void KernelCache::evict(uintmax_t most_bytes) const {
  struct File {
    fs::file_time_type used;
    uintmax_t bytes;
    fs::path path;
  };
  std::vector<File> files;
  uintmax_t total = 0;
  std::error_code error;
  for (fs::directory_iterator entry(folder_, error); entry != fs::directory_iterator(); entry.increment(error)) {
    const File file{entry->last_write_time(error), entry->file_size(error), entry->path()};
    if (error || !is_kernel(file.path)) continue;
    total += file.bytes;
    files.push_back(file);
  }
  if (total <= most_bytes) return;
  std::ranges::sort(files, {}, &File::used);
  for (const File& file : files) {
    if (total <= most_bytes / 4 * 3) return;
    fs::remove(file.path, error);
    total -= file.bytes;
  }
}

}  // namespace tilefold::cuda
