#include "cuda/runtime/kernel_cache.hpp"

#include <fstream>

#include "core/checksum.hpp"
#include "core/process.hpp"
#include "cuda/runtime/sources.hpp"

namespace tilefold::cuda {
namespace {

std::string header_of(std::string_view body) { return cat("tilefold kernel 1\n", checksum(body), '\n'); }

}  // namespace

std::string key_of(const Program& program) {
  return cat(sources_digest(), ' ', program.source, ' ', program.architecture, '\n', program.constants, '\0');
}

std::filesystem::path KernelCache::path_of(const std::string& key) const {
  return folder_ / checksum(key).append(".bin");
}

std::optional<std::string> KernelCache::find(const std::string& key) const {
  if (folder_.empty()) return std::nullopt;
  const std::ifstream file(path_of(key), std::ios::binary);
  const std::string contents = cat(file.rdbuf());
  const std::string_view body = std::string_view(contents).substr(std::min(contents.size(), header_of("").size()));
  if (!body.starts_with(key) || !contents.starts_with(header_of(body))) return std::nullopt;
  return std::string(body.substr(key.size()));
}

bool KernelCache::store(const std::string& key, const std::string& cubin) const {
  const std::string body = key + cubin;
  return !folder_.empty() && write_atomically(path_of(key), header_of(body).append(body));
}

}  // namespace tilefold::cuda
