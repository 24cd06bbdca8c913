// `tilefold explain`: each algorithm's estimate for each layer, or why it declined. Runs nothing.
#include "commands.hpp"
#include "report.hpp"

namespace tilefold::cli {
namespace {

std::string heading(const SuiteLayer& layer, const DescribedJob& described) {
  const Job::Facts facts = described.job->facts();
  std::string text = cat(layer.name, ": ", layer.op_name(), layer.pass == Pass::forward ? "" : cat(' ', layer.pass),
                         ", ", facts.precision);
  for (const auto& [name, shape] : described.shapes) text += cat(", ", name, ' ', shape);
  return text + fmt::format(", {:.3g} GFLOP", facts.flops * 1e-9);
}

std::string answer_of(const AlgorithmInfo& info) {
  if (!info.declined.empty()) return "declined: " + info.declined;
  const std::string estimate =
      info.estimated_seconds > 0 ? fmt::format("{:>11}, ", format_seconds(info.estimated_seconds)) : "";
  return cat(estimate, "workspace ", format_bytes(info.workspace_bytes), "; ", info.detail);
}

}  // namespace

int run_explain(const Arguments& arguments) {
  Selection selection = select(arguments);
  Report report("explain", selection, arguments.json);
  for (SelectedLayer& layer : selection.layers) {
    Json results = Json::array();
    layer.attempt([&] {
      const DescribedJob described = job_of(layer.layer, layer.form);
      const Job& job = *described.job;
      report.line(heading(layer.layer, described));
      // The answers matter most when there is no choice to be had.
      std::string chosen;
      layer.attempt([&] { chosen = algorithm_of(job.enter("").info.name); });
      const std::string tuned = selection.follows_tuning ? tuned_for(job) : "";
      for (const AlgorithmInfo& info : job.explain()) {
        if (arguments.json) {
          results.emplace_back(to_json(info))["chosen"] = info.name == chosen;
        } else {
          report.line(fmt::format("  {} {:<{}}  {}{}", info.name == chosen ? '*' : ' ', info.name, kAlgorithmWidth,
                                  answer_of(info),
                                  info.name == tuned                 ? " (tuned)"
                                  : info.name == algorithm_of(tuned) ? cat(" (tuned to ", tuned, ")")
                                                                     : ""));
        }
      }
    });
    report.add(layer, {{"results", results}});
    report.line("");
  }
  report.line("* the algorithm that a call gets; times are estimates");
  return report.finish(Json::object());
}

}  // namespace tilefold::cli
