// What every command prints: text as the layers finish or one JSON document at the end, and progress on a terminal.
#pragma once

#include <fmt/format.h>

#include <cmath>
#include <nlohmann/json.hpp>
#include <string>

#include "selection.hpp"

namespace tilefold::cli {

using Json = nlohmann::ordered_json;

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

  /// Prints the row of one measurement, and returns its fields.
  [[nodiscard]] Json measured(const SelectedLayer& layer, Precision precision, const std::string& algorithm,
                              const Measurement& measurement, double flops, size_t workspace_bytes) const;

  /// Ends a layer: prints why it was skipped or failed, and puts it in the document together with `fields`.
  void add(const SelectedLayer& layer, const Json& fields);

  /// Prints the counts or the document, and returns the exit status.
  int finish(const Json& summary);

  /// The length of the longest algorithm name of the device.
  [[nodiscard]] size_t algorithm_width() const { return algorithm_width_; }

 private:
  Json document_, layers_ = Json::array();
  bool as_json_;
  size_t total_, name_width_ = 5, algorithm_width_ = 9;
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

Json to_json(const AlgorithmInfo& info);
std::string format_seconds(double seconds);
std::string format_bytes(size_t bytes);

}  // namespace tilefold::cli
