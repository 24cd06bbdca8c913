// `tilefold explain`: each algorithm's estimate for each layer, or why it declined. Runs nothing.
#include "carafe.hpp"
#include "commands.hpp"
#include "report.hpp"

namespace tilefold::cli {

int run_explain(const Arguments& arguments) {
  Selection selection = select(arguments);
  Report report("explain", selection, arguments.json);
  for (SelectedLayer& layer : selection.layers) {
    Json results = Json::array();
    layer.attempt([&] {
      if (layer.carafe) {
        results = explain_carafe(report, layer);
        return;
      }
      const Operator op = layer.workload.op;
      const ConvTensors& tensors = layer.workload.tensors;
      const ConvOptions& options = layer.workload.options;
      report.line(fmt::format("{}: {}, {}, x {}, w {}, y {}, {:.3g} GFLOP", layer.name, cat(op),
                              cat(layer.problem.precision), cat(tensors.x.shape), cat(tensors.w.shape),
                              cat(tensors.y.shape), layer.problem.flops() * 1e-9));
      // The answers matter most when there is no choice to be had.
      std::string chosen;
      layer.attempt([&] { chosen = Plan(op, tensors, options).info().name; });
      for (const AlgorithmInfo& info : explain(op, tensors, options)) {
        Json result = to_json(info);
        result["chosen"] = info.name == chosen;
        results.push_back(result);
        const std::string answer = info.declined.empty()
                                       ? fmt::format("{:>11}, workspace {}; {}", format_seconds(info.estimated_seconds),
                                                     format_bytes(info.workspace_bytes), info.detail)
                                       : "declined: " + info.declined;
        report.line(fmt::format("  {} {:<{}}  {}", info.name == chosen ? '*' : ' ', info.name, report.algorithm_width(),
                                info.name == layer.tuned ? answer + " (tuned)" : answer));
      }
    });
    report.add(layer, {{"results", results}});
    report.line("");
  }
  report.line("* the algorithm that a call gets; times are estimates");
  return report.finish(Json::object());
}

}  // namespace tilefold::cli
