#include "report.hpp"

#include <unistd.h>

#include <algorithm>
#include <cstdio>

#include "operators/backends.hpp"
#include "operators/tuning.hpp"

namespace tilefold::cli {
namespace {

constexpr int kReportVersion = 1;

std::vector<int64_t> to_vector(const Dims& dims) { return {dims.begin(), dims.end()}; }

}  // namespace

Report::Report(const char* command, const Selection& selection, bool as_json)
    : as_json_(as_json), total_(selection.layers.size()) {
  const char* layout = selection.c0                                      ? "blocked"
                       : selection.layout == MemoryFormat::channels_last ? "channels_last"
                                                                         : "channels_first";
  document_ = {{"version", kReportVersion},
               {"command", command},
               {"device", cat(selection.device)},
               {"device_name", selection.device_name},
               {"threads", selection.threads > 0 ? Json(selection.threads) : Json()},
               {"layout", layout},
               {"c0", selection.c0.value_or(0) > 0 ? Json(*selection.c0) : Json()},
               {"tuning_file", tuning_path().string()}};
  for (const SelectedLayer& layer : selection.layers) name_width_ = std::max(name_width_, layer.name.size());
  for (const Algorithm& algorithm : algorithms_for(selection.device.kind)) {
    algorithm_width_ = std::max(algorithm_width_, algorithm.name.size());
  }
  const int threads = selection.threads;
  line(cat(selection.device, ": ", selection.device_name,
           threads > 0 ? cat(", ", threads, threads == 1 ? " thread" : " threads") : "", "; ", layout,
           ", convolutions with bias and, by default, ReLU\n"));
}

void Report::progress(const std::string& doing) const {
  // Cut short, since a line that wraps cannot be erased.
  if (isatty(STDERR_FILENO) != 0) fmt::print(stderr, "\r\033[K{:.79}", doing);
}

void Report::progress(const SelectedLayer& layer, const std::string& doing) const {
  progress(fmt::format("[{}/{}] {} {}", layers_.size() + 1, total_, layer.name, doing));
}

void Report::line(const std::string& text) const {
  if (as_json_) return;
  progress("");
  fmt::print("{}\n", text);
  std::fflush(stdout);
}

void Report::row(const std::string& name, const std::string& rest) const {
  line(fmt::format("{:<{}}  {}", name, name_width_, rest));
}

Json Report::measured(const SelectedLayer& layer, Precision precision, const std::string& algorithm,
                      const Measurement& measurement, double flops, size_t workspace_bytes) const {
  const double gflops = flops / measurement.seconds * 1e-9;
  row(layer.name, fmt::format("{:<5} {:<{}} {:>11} {:>10.1f} {:>10}", cat(precision), algorithm, algorithm_width_ + 2,
                              format_seconds(measurement.seconds), gflops, format_bytes(workspace_bytes)));
  return {{"error", measurement.deviation.norm},
          {"worst_error", measurement.deviation.worst},
          {"seconds", measurement.seconds},
          {"gflops", gflops}};
}

void Report::add(const SelectedLayer& layer, const Json& fields) {
  Json entry{{"name", layer.name}, {"status", "ok"}};
  if (!layer.usable()) {
    const bool skipped = !layer.skipped.empty();
    ++(skipped ? skipped_ : failed_);
    entry["status"] = skipped ? "skipped" : "failed";
    entry["reason"] = skipped ? layer.skipped : layer.failure;
    row(layer.name, skipped ? "skipped: " + layer.skipped : "FAILED: " + layer.failure);
  }
  if (const ConvTensors& tensors = layer.workload.tensors; layer.problem.in_channels > 0) {
    entry.update({{"op", cat(layer.workload.op)},
                  {"x", to_vector(tensors.x.shape)},
                  {"w", to_vector(tensors.w.shape)},
                  {"y", to_vector(tensors.y.shape)},
                  {"dtype", cat(tensors.x.dtype)},
                  {"precision", cat(layer.problem.precision)},
                  {"flops", layer.problem.flops()},
                  {"least_bytes", layer.problem.least_bytes()}});
  }
  if (layer.carafe) {
    const auto& [tensors, options, problem] = *layer.carafe;
    entry.update({{"op", "carafe"},
                  {"pass", cat(problem.pass)},
                  {"x", to_vector(tensors.x.shape)},
                  {"mask", to_vector(tensors.mask.shape)},
                  {"y", to_vector(tensors.y.shape)},
                  {"dtype", cat(problem.dtype)},
                  {"flops", problem.flops()},
                  {"least_bytes", problem.least_bytes()}});
  }
  if (!layer.tuned.empty()) {
    entry["tuned"] = layer.tuned;
    ++tuned_;
  }
  entry.update(fields);
  layers_.push_back(entry);
}

int Report::finish(const Json& summary) {
  progress("");
  if (tuned_ > 0) line(cat("Tuned in ", tuning_path().string(), ": ", tuned_, " of ", total_, " layers"));
  line(fmt::format("{} ok, {} skipped, {} failed", total_ - skipped_ - failed_, skipped_, failed_));
  if (as_json_) {
    document_["layers"] = layers_;
    document_.update(summary);
    fmt::print("{}\n", document_.dump(1, ' ', false, Json::error_handler_t::replace));
  }
  require(std::fflush(stdout) == 0 && std::ferror(stdout) == 0, "could not write the report to standard output");
  return failed_ > 0 ? 1 : 0;
}

Json to_json(const AlgorithmInfo& info) {
  if (!info.declined.empty()) return {{"algorithm", info.name}, {"declined", info.declined}};
  return {{"algorithm", info.name},
          {"estimated_seconds", info.estimated_seconds},
          {"workspace_bytes", info.workspace_bytes},
          {"packed_bytes", info.packed_bytes},
          {"reproducible", info.reproducible},
          {"detail", info.detail}};
}

std::string format_seconds(double seconds) {
  if (seconds < 1e-3) return fmt::format("{:.1f} us", seconds * 1e6);
  return seconds < 1 ? fmt::format("{:.3f} ms", seconds * 1e3) : fmt::format("{:.3f} s", seconds);
}

std::string format_bytes(size_t bytes) {
  const auto value = static_cast<double>(bytes);
  if (value < 0x1p10) return fmt::format("{} B", bytes);
  return value < 0x1p20 ? fmt::format("{:.1f} KiB", value / 0x1p10) : fmt::format("{:.1f} MiB", value / 0x1p20);
}

}  // namespace tilefold::cli
