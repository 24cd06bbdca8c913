// From the command line's options to the calls that a command works on.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "layers.hpp"

namespace tilefold::cli {

/// The options as typed. An empty string means that the option was not given.
struct Arguments {
  std::string suite;
  std::map<std::string, std::string> layer_flags;  ///< by the key of a suite's line
  std::vector<std::string> filters, architectures;
  std::string device, dtype, precision, layout, algorithm, tuning_file, pass;
  std::optional<int> threads;
  std::optional<size_t> workspace_limit, scratchpad, input_buffer, accumulator_buffer;
  std::optional<int64_t> c0;
  std::optional<double> seconds;
  bool all = false;
  bool untuned = false;
  bool writes_tuning = false;  ///< so the tuning file need not exist yet
  bool json = false;
};

/// Its job is made where it is needed and then dropped, so that a long suite takes little memory.
struct SelectedLayer {
  SuiteLayer layer;  ///< with the options of the command line
  Form form;
  std::string skipped{};  ///< why the command passes over it
  std::string failure{};  ///< why it is invalid, or what went wrong with it since

  [[nodiscard]] bool usable() const { return skipped.empty() && failure.empty(); }

  /// Does `work` if the layer is usable, and keeps what that throws as the layer's failure.
  void attempt(const std::function<void()>& work);
  /// The same on its job.
  void attempt(const std::function<void(const Job& job)>& work) {
    attempt([&] { work(*job_of(layer, form).job); });
  }
  void add_failure(const std::string& algorithm, const std::string& reason);
};

struct Selection {
  Form form;  ///< but for the type, which a layer may name
  std::string device_name;
  int threads = 0;              ///< 0 on a GPU
  bool follows_tuning = false;  ///< whether the tuning file has a say in the choices
  std::vector<SelectedLayer> layers;
};

/// The algorithm that a call gets or, with `all`, each usable one.
inline std::vector<Entrant> line_up(const Job& job, bool all) {
  return all ? job.usable() : std::vector{job.enter("")};
}

/// Compiles what `line_up` gives for each layer, on all of the host's cores.
void compile_ahead(Selection& selection, bool all);

/// The layers that the arguments name. Throws for a fault in the suite or a filter.
Suite filtered_suite(const Arguments& arguments);

/// Throws for a fault in the options or the device. A fault in one layer's geometry is that layer's failure.
Selection select(const Arguments& arguments, Suite suite);
inline Selection select(const Arguments& arguments) { return select(arguments, filtered_suite(arguments)); }

}  // namespace tilefold::cli
