#include "report.hpp"

#include <algorithm>
#include <cstdio>

#include "dispatch/tuning.hpp"
#include "system/system.hpp"

namespace tilefold::cli {
namespace {

constexpr int kReportVersion = 1;

// A longer name pushes its own row out, and not every other.
constexpr size_t kWidestName = 60;

std::string dump(const Json& value) { return value.dump(1, ' ', false, Json::error_handler_t::replace); }

}  // namespace

Report::Report(const char* command, const Selection& selection, bool as_json)
    : as_json_(as_json), follows_tuning_(selection.follows_tuning), total_(selection.layers.size()) {
  const Form& form = selection.form;
  const int threads = selection.threads;
  const char* layout = form.c0                                      ? "blocked"
                       : form.layout == MemoryFormat::channels_last ? "channels_last"
                                                                    : "channels_first";
  for (const SelectedLayer& layer : selection.layers)
    name_width_ = std::max(name_width_, std::min(layer.layer.name.size(), kWidestName));
  line(cat(form.device, ": ", selection.device_name,
           threads > 0 ? cat(", ", threads, threads == 1 ? " thread" : " threads") : "", "; ", layout,
           ", convolutions with bias and, by default, ReLU\n"));
  if (!as_json_) return;
  fmt::print("{{");
  print_members({{"version", kReportVersion},
                 {"command", command},
                 {"device", cat(form.device)},
                 {"device_name", selection.device_name},
                 {"threads", threads > 0 ? Json(threads) : Json()},
                 {"layout", layout},
                 {"c0", form.c0.value_or(0) > 0 ? Json(*form.c0) : Json()},
                 {"tuning_file", to_text(tuning_path())}});
  fmt::print(",\n \"layers\": [");
}

void Report::print_members(const Json& members) {
  const std::string text = dump(members);
  fmt::print("{}", text.substr(1, text.size() - 3));
}

void Report::progress(const std::string& doing) const {
  // Cut short, since a line that wraps cannot be erased. Blanks erase, since Windows's console may know no escapes.
  if (!is_terminal(stderr)) return;
  fmt::print(stderr, "\r{:79}\r{:.79}", "", doing);
  std::fflush(stderr);
}

void Report::progress(const SelectedLayer& layer, const std::string& doing) const {
  progress(fmt::format("[{}/{}] {} {}", done_ + 1, total_, layer.layer.name, doing));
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

void Report::add(const SelectedLayer& selected, const Json& fields) {
  const SuiteLayer& layer = selected.layer;
  Json entry{{"name", layer.name}, {"status", "ok"}};
  // A layer that failed after it was validated has its facts too.
  SelectedLayer{layer, selected.form, selected.skipped}.attempt([&] {
    const auto [job, shapes] = job_of(layer, selected.form);
    const Job::Facts facts = job->facts();
    entry.update({{"op", layer.op_name()}, {"pass", cat(layer.pass)}});
    for (const auto& [name, shape] : shapes) entry[name] = std::vector(shape.begin(), shape.end());
    entry.update({{"dtype", cat(selected.form.dtype)},
                  {"precision", cat(facts.precision)},
                  {"flops", facts.flops},
                  {"least_bytes", facts.least_bytes}});
    if (const std::string tuned = follows_tuning_ ? tuned_for(*job) : ""; !tuned.empty()) {
      entry["tuned"] = tuned;
      ++tuned_;
    }
  });
  if (!selected.usable()) {
    const bool skipped = !selected.skipped.empty();
    ++(skipped ? skipped_ : failed_);
    entry["status"] = skipped ? "skipped" : "failed";
    entry["reason"] = skipped ? selected.skipped : selected.failure;
    row(layer.name, skipped ? "skipped: " + selected.skipped : "FAILED: " + selected.failure);
  }
  if (as_json_) {
    entry.update(fields);
    progress("");
    fmt::print("{}\n{}", done_ > 0 ? "," : "", dump(entry));
  }
  ++done_;
}

int Report::finish(const Json& summary) {
  progress("");
  if (tuned_ > 0) line(cat("Tuned in ", to_text(tuning_path()), ": ", tuned_, " of ", total_, " layers"));
  line(fmt::format("{} ok, {} skipped, {} failed", total_ - skipped_ - failed_, skipped_, failed_));
  if (as_json_) {
    fmt::print("\n ]{}", summary.empty() ? "" : ",");
    if (!summary.empty()) print_members(summary);
    fmt::print("\n}}\n");
  }
  require(std::fflush(stdout) == 0 && std::ferror(stdout) == 0, "could not write the report to standard output");
  return failed_ > 0 ? 1 : 0;
}

std::string tuned_for(const Job& job) { return has_tuning() ? tuned_under(job.key()) : ""; }

Json to_json(const AlgorithmInfo& info) {
  if (!info.declined.empty()) return {{"algorithm", info.name}, {"declined", info.declined}};
  Json result{{"algorithm", info.name}};
  if (info.estimated_seconds > 0) result["estimated_seconds"] = info.estimated_seconds;
  result.update({{"workspace_bytes", info.workspace_bytes},
                 {"packed_bytes", info.packed_bytes},
                 {"reproducible", info.reproducible},
                 {"detail", info.detail}});
  return result;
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
