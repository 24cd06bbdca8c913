// The tuning file: which algorithm won, by device, algorithm set and layer. docs/cli.md has the format.
#pragma once

#include <compare>
#include <filesystem>
#include <map>
#include <string>

#include "plan/choice.hpp"

namespace tilefold {

struct TuningKey {
  std::string device;
  std::string algorithm_set;
  std::string layer;
  auto operator<=>(const TuningKey&) const = default;
};

struct TuningEntry {
  std::string algorithm;
  double seconds = 0;
};

using TuningTable = std::map<TuningKey, TuningEntry>;

template <class K>
struct TuningKeys {
  static TuningKey of(const std::string& device_name, AlgorithmsOf<K> algorithms, const RequestOf<K>& request);
};

/// A convolution's epilogue and the layout of its weights are not in the key: they cost every algorithm about the same.
template <class List, class K = typename List::value_type::Kernel>
TuningKey tuning_key(const std::string& device_name, const List& algorithms, const RequestOf<K>& request) {
  return TuningKeys<K>::of(device_name, algorithms, request);
}

/// Room for about 250,000 entries.
constexpr size_t kLargestTuningFileBytes = size_t{64} << 20;

/// A missing or empty file has no entries. Throws if it is unreadable, too large, damaged or of a later version.
TuningTable read_tuning_file(const std::filesystem::path& path);

/// Adds or replaces these entries, and keeps all others, whoever else writes at the same time. With none, only checks.
/// Throws as `read_tuning_file` does, or if it cannot write, and then leaves the file as it was.
void update_tuning_file(const std::filesystem::path& path, const TuningTable& entries);

}  // namespace tilefold
