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
  const std::string stem = to_text(path.stem()), sum = stem.substr(0, stem.find('-'));
  return path.extension() == ".bin" && sum.size() == checksum("").size() &&
         stem.find_first_not_of("0123456789abcdef-") == std::string::npos;
}

std::optional<std::string> read_kernel(const fs::path& path, const std::string& key) {
  const std::string contents = cat(open_to_read(path).rdbuf());
  const std::string_view body = std::string_view(contents).substr(std::min(contents.size(), header_of("").size()));
  if (!body.starts_with(key) || !contents.starts_with(header_of(body))) return std::nullopt;
  std::error_code ignored;
  fs::last_write_time(path, fs::file_time_type::clock::now(), ignored);
  return std::string(body.substr(key.size()));
}

}  // namespace

std::string key_of(const Program& program) {
  return cat(sources_digest(), ' ', program.source, ' ', program.architecture,
             program.card_capability != program.capability ? cat(" on sm_", program.card_capability) : "", '\n',
             program.constants, '\0');
}

std::filesystem::path KernelCache::path_of(const std::string& key) const {
  return folder_ / cat(checksum(key), compiler_ != 0 ? cat('-', compiler_) : "", ".bin");
}

std::optional<std::string> KernelCache::find(const std::string& key) const {
  return folder_.empty() ? std::nullopt : read_kernel(path_of(key), key);
}

std::vector<std::string> KernelCache::find_from_others(const std::string& key) const {
  const std::string sum = checksum(key);
  std::vector<fs::path> paths;
  std::error_code error;
  for (fs::directory_iterator entry(folder_, error); entry != fs::directory_iterator(); entry.increment(error)) {
    if (to_text(entry->path().filename()).starts_with(sum) && is_kernel(entry->path())) paths.push_back(entry->path());
  }
  std::ranges::sort(paths, std::greater());
  std::vector<std::string> kernels;
  for (const fs::path& path : paths) {
    if (std::optional<std::string> kernel = read_kernel(path, key)) kernels.push_back(std::move(*kernel));
  }
  return kernels;
}

bool KernelCache::can_store() const {
  const fs::path probe = folder_ / "probe";
  std::error_code ignored;
  const bool written = !folder_.empty() && write_atomically(probe, "");
  if (written) fs::remove(probe, ignored);
  return written;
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
