// The tuning that this process follows, which is its file's entries as read and those that it has tuned since, and the
// choice of a kernel that heeds it.
#pragma once

#include "dispatch/backends.hpp"
#include "plan/tuning_file.hpp"

namespace tilefold {

/// Empty if tuning is kept in no file. The first use of anything here reads the default file; if that is damaged, it
/// says so on standard error and goes on without it.
std::filesystem::path tuning_path();

bool has_tuning();

/// The algorithm that tuning names under this key, or an empty string.
std::string tuned_under(const TuningKey& key);

/// Throws unless `record_tuning` can be expected to work.
void check_tuning_file();

/// Writes the entry to the file, and makes later calls follow it.
void record_tuning(const TuningKey& key, const TuningEntry& entry);

template <class K = Kernel>
TuningKey tuning_key_of(const RequestOf<K>& request) {
  const Device device = request.problem.device;
  return tuning_key(device_name(device), algorithms_for<K>(device.kind), request);
}

template <class K = Kernel>
std::string tuned_algorithm(const RequestOf<K>& request) {
  return has_tuning() ? tuned_under(tuning_key_of<K>(request)) : "";
}

/// The kernel that a call gets.
template <class K = Kernel>
std::shared_ptr<const CandidateOf<K>> choice_for(const RequestOf<K>& request) {
  return choose_cached(algorithms_for<K>(request.problem.device.kind), request, tuned_algorithm<K>);
}

}  // namespace tilefold
