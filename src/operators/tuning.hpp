// The tuning that this process follows: its file's entries as read, and those that it has tuned since.
#pragma once

#include "plan/tuning_file.hpp"

namespace tilefold {

/// Empty if tuning is kept in no file.
std::filesystem::path tuning_path();

/// The algorithm that tuning names for the request, or an empty string. The first use reads the default file; if that
/// is damaged, it says so on standard error and goes on without it.
std::string tuned_algorithm(const Request& request);

/// Throws unless `record_tuning` can be expected to work.
void check_tuning_file();

/// Writes the entry to the file, and makes later calls follow it.
void record_tuning(const Request& request, const TuningEntry& entry);

}  // namespace tilefold
