// `tilefold bench`: checks each layer's result, then times it.
#include "carafe.hpp"
#include "commands.hpp"
#include "report.hpp"

namespace tilefold::cli {
namespace {

struct Lineup {
  std::vector<Plan> plans;
  std::string chosen;  // the algorithm that a call would get
};

Lineup line_up(const Workload& workload, bool all) {
  const Plan chosen(workload.op, workload.tensors, workload.options);
  return {all ? usable_plans(workload) : std::vector{chosen}, chosen.info().name};
}

// Measures one plan and prints its row. A failure is noted, so that the layer's other plans still run.
Json bench_plan(const Report& report, SelectedLayer& layer, const Testbed& testbed, const Plan& plan,
                double budget_seconds, bool starred) {
  const AlgorithmInfo& info = plan.info();
  report.progress(layer, info.name);
  Json result = to_json(info);
  try {
    const Measurement measured = testbed.measure(plan, budget_seconds);
    result.update(report.measured(layer, layer.problem.precision, starred ? info.name + " *" : info.name, measured,
                                  layer.problem.flops(), info.workspace_bytes));
    result["pack_seconds"] = measured.pack_seconds;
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
  const double budget_seconds = arguments.seconds.value_or(Testbed::default_seconds(selection.device));

  std::vector<Lineup> lineups;
  std::vector<Plan> every_plan;
  for (SelectedLayer& layer : selection.layers) {
    Lineup& lineup = lineups.emplace_back();
    if (!layer.carafe) layer.attempt([&] { lineup = line_up(layer.workload, arguments.all); });
    every_plan.insert(every_plan.end(), lineup.plans.begin(), lineup.plans.end());
  }
  report.progress(cat("compiling ", every_plan.size(), " plans"));
  compile_together(every_plan);
  try_side_by_side(selection.layers.size(), [&](size_t i) {
    if (const auto& layer = selection.layers[i].carafe) compile_carafe(*layer, arguments.all);
  });

  report.row("layer", fmt::format("{:<5} {:<{}} {:>11} {:>10} {:>10}", "mode", "algorithm",
                                  report.algorithm_width() + 2, "time", "GFLOP/s", "workspace"));
  std::map<std::string, GeometricMean> rates;  // of the chosen algorithms, by operator
  for (size_t i = 0; i < lineups.size(); ++i) {
    SelectedLayer& layer = selection.layers[i];
    Json results = Json::array();
    layer.attempt([&] {
      report.progress(layer, "");
      if (layer.carafe) {
        results = bench_carafe(report, layer, arguments.all, budget_seconds);
        if (results[0].contains("gflops")) rates["carafe"].add(results[0]["gflops"].get<double>());
        return;
      }
      const Testbed testbed(layer.workload);
      for (const Plan& plan : lineups[i].plans) {
        const bool chosen = plan.info().name == lineups[i].chosen;
        Json result = bench_plan(report, layer, testbed, plan, budget_seconds, chosen && arguments.all);
        result["chosen"] = chosen;
        if (chosen && result.contains("gflops")) rates[cat(layer.workload.op)].add(result["gflops"].get<double>());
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
