// From the command line's options to the calls that a command works on.
#pragma once

#include <map>
#include <optional>
#include <string>
#include <vector>

#include "measure/carafe_testbed.hpp"
#include "suite.hpp"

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

struct CarafeLayer {
  CarafeTensors tensors;
  CarafeOptions options;
  CarafeProblem problem;
};

struct SelectedLayer {
  std::string name;
  std::string skipped;  ///< why the command passes over it
  std::string failure;  ///< why it is invalid, or what went wrong with it since
  Workload workload;    ///< with a bias
  bool names_activation = false;
  Problem problem;
  std::optional<CarafeLayer> carafe;  ///< in place of those two
  std::string tuned;                  ///< the algorithm that the tuning file names for it, unless one is pinned

  [[nodiscard]] bool usable() const { return skipped.empty() && failure.empty(); }

  /// Does `work` if the layer is usable, and keeps what that throws as the layer's failure.
  void attempt(const std::function<void()>& work);
  void add_failure(const std::string& algorithm, const std::string& reason);
};

struct Selection {
  Device device;
  std::string device_name;
  int threads = 0;  ///< 0 on a GPU
  MemoryFormat layout = MemoryFormat::channels_last;
  std::optional<int64_t> c0;  ///< set where activations are blocked; 0 for 32 bytes
  std::vector<SelectedLayer> layers;
};

/// The layers that the arguments name. Throws for a fault in the suite or a filter.
Suite filtered_suite(const Arguments& arguments);

/// Throws for a fault in the options or the device. A fault in one layer's geometry is that layer's failure.
Selection select(const Arguments& arguments, Suite suite);
inline Selection select(const Arguments& arguments) { return select(arguments, filtered_suite(arguments)); }

}  // namespace tilefold::cli
