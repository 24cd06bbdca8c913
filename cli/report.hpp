// What every command prints: text or one JSON document, a layer at a time, and progress on a terminal.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

#include "selection.hpp"

namespace tilefold::cli {

using Json = nlohmann::ordered_json;

/// Holds the longest name of a built-in algorithm.
constexpr int kAlgorithmWidth = 16;

class Report {
 public:
  Report(const char* command, const Selection& selection, bool as_json);

  /// Replaces the progress line, if standard error is a terminal.
  void progress(const std::string& doing) const;
  /// The same for the next layer, with its number.
  void progress(const SelectedLayer& layer, const std::string& doing) const;

  /// Prints a line of the text form.
  void line(const std::string& text) const;
  /// The same with a first column that is as wide as the longest layer name.
  void row(const std::string& name, const std::string& rest) const;

  /// Ends a layer: prints why it was skipped or failed, and puts it in the document together with `fields`.
  void add(const SelectedLayer& layer, const Json& fields);

  /// Prints the counts or the document, and returns the exit status.
  int finish(const Json& summary);

 private:
  /// Prints members of the document, with no braces around them.
  static void print_members(const Json& members);

  bool as_json_, follows_tuning_;
  size_t total_, done_ = 0, name_width_ = 5;
  int skipped_ = 0, failed_ = 0, tuned_ = 0;
};

class GeometricMean {
 public:
  void add(double value) {
    log_sum_ += std::log(value);
    ++count_;
  }
  [[nodiscard]] int count() const { return count_; }
  [[nodiscard]] double value() const { return std::exp(log_sum_ / count_); }

 private:
  double log_sum_ = 0;
  int count_ = 0;
};

/// The algorithm that the tuning file names for the job, or an empty string.
std::string tuned_for(const Job& job);

Json to_json(const AlgorithmInfo& info);
std::string format_seconds(double seconds);
std::string format_bytes(size_t bytes);

}  // namespace tilefold::cli
