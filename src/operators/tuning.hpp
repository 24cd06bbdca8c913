// The tuning that this process follows: its file's entries as read, and those that it has tuned since.
#pragma once

#include "plan/tuning_file.hpp"
#include "tilefold/tune.hpp"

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

/// `tune`, which calls `pause` before each measurement. If that throws, the search ends and nothing is kept.
TuneResult tune_with_pauses(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context,
                            double seconds, const std::function<void()>& pause);

}  // namespace tilefold
