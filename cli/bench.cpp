// `tilefold bench`: checks each layer's result, then times it.
#include "commands.hpp"
#include "report.hpp"

namespace tilefold::cli {
namespace {

std::string bench_row(const std::string& mode, const std::string& algorithm, const std::string& time,
                      const std::string& rate, const std::string& workspace) {
  return fmt::format("{:<5} {:<{}} {:>11} {:>10} {:>10}", mode, algorithm, kAlgorithmWidth + 2, time, rate, workspace);
}

// Measures one algorithm and prints its row. A failure is noted, so that the layer's other algorithms still run.
Json bench_entrant(const Report& report, SelectedLayer& layer, const Job::Facts& facts, const Testbed& testbed,
                   const Entrant& entrant, double budget_seconds, bool starred) {
  const AlgorithmInfo& info = entrant.info;
  report.progress(layer, info.name);
  Json result = to_json(info);
  try {
    const Measurement measured = testbed.measure(entrant, budget_seconds);
    const double gflops = facts.flops / measured.seconds * 1e-9;
    report.row(layer.layer.name,
               bench_row(cat(facts.precision), starred ? info.name + " *" : info.name, format_seconds(measured.seconds),
                         fmt::format("{:.1f}", gflops), format_bytes(info.workspace_bytes)));
    result.update({{"error", measured.deviation.norm},
                   {"worst_error", measured.deviation.worst},
                   {"seconds", measured.seconds},
                   {"gflops", gflops}});
    if (entrant.pack) result["pack_seconds"] = measured.pack_seconds;
  } catch (const Error& error) {
    result["failure"] = error.what();
    layer.add_failure(info.name, error.what());
  }
  return result;
}

}  // namespace

int run_bench(const Arguments& arguments) {
  Selection selection = select(arguments);
  Report report("bench", selection, arguments.json);
  const double budget_seconds = arguments.seconds.value_or(Testbed::default_seconds(selection.form.device));
  report.progress("compiling");
  compile_ahead(selection, arguments.all);

  report.row("layer", bench_row("mode", "algorithm", "time", "GFLOP/s", "workspace"));
  std::map<std::string, GeometricMean> rates;  // of the chosen algorithms, by operator
  for (SelectedLayer& layer : selection.layers) {
    Json results = Json::array();
    layer.attempt([&](const Job& job) {
      report.progress(layer, "");
      const std::string chosen = job.enter("").info.name;
      const Testbed testbed(job.scene());
      for (const Entrant& entrant : line_up(job, arguments.all)) {
        const bool is_chosen = entrant.info.name == chosen;
        Json result =
            bench_entrant(report, layer, job.facts(), testbed, entrant, budget_seconds, is_chosen && arguments.all);
        result["chosen"] = is_chosen;
        if (is_chosen && result.contains("gflops")) rates[layer.layer.op_name()].add(result["gflops"].get<double>());
        results.push_back(result);
      }
    });
    report.add(layer, {{"results", results}});
  }

  report.line(arguments.all ? "\n* the algorithm that a call gets" : "");
  Json means = Json::object();
  for (const auto& [op, rate] : rates) {
    means[op] = rate.value();
    report.line(fmt::format("{}: {:.1f} GFLOP/s, the geometric mean of {}", op, rate.value(), rate.count()));
  }
  return report.finish({{"mean_gflops", means}});
}

}  // namespace tilefold::cli
