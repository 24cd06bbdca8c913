#include "carafe.hpp"

#include "reference/carafe.hpp"

namespace tilefold::cli {
namespace {

// The chosen kernel first and then, with `all`, the others but for the reference.
std::vector<CarafeChoice> line_up(const CarafeLayer& layer, bool all) {
  std::vector<CarafeChoice> choices;
  choices.push_back(choose_carafe(layer.problem, layer.options.algorithm));
  for (const CarafeAlgorithm& algorithm : carafe_algorithms(layer.problem.device.kind)) {
    if (!all || algorithm.name == choices[0].algorithm || algorithm.name == reference::kName) continue;
    CarafeOffer offer = algorithm.plan(layer.problem, carafe_target(layer.problem.device, {}));
    if (offer.index() == 0) choices.push_back({algorithm.name, std::move(std::get<0>(offer))});
  }
  return choices;
}

Json describe(const std::string& algorithm, const CarafeKernel& kernel) {
  return {{"algorithm", algorithm},
          {"workspace_bytes", kernel.workspace_bytes()},
          {"reproducible", true},
          {"detail", kernel.detail()}};
}

}  // namespace

std::vector<std::string> compile_carafe(const CarafeLayer& layer, bool all) {
  std::vector<std::string> names;
  for (const CarafeChoice& choice : line_up(layer, all)) {
    choice.kernel->compile();
    names.push_back(choice.algorithm);
  }
  return names;
}

Json bench_carafe(const Report& report, SelectedLayer& layer, bool all, double budget_seconds) {
  const CarafeProblem& problem = layer.carafe->problem;
  const CarafeTestbed testbed(problem.pass, layer.carafe->tensors, layer.carafe->options);
  Json results = Json::array();
  for (const auto& [algorithm, kernel] : line_up(*layer.carafe, all)) {
    report.progress(layer, algorithm);
    Json result = describe(algorithm, *kernel);
    result["chosen"] = results.empty();
    try {
      const Measurement measured = testbed.measure(*kernel, budget_seconds);
      result.update(report.measured(layer, reference::precision_of(problem),
                                    all && results.empty() ? algorithm + " *" : algorithm, measured, problem.flops(),
                                    kernel->workspace_bytes()));
    } catch (const Error& error) {
      result["failure"] = error.what();
      layer.add_failure(algorithm, error.what());
    }
    results.push_back(result);
  }
  return results;
}

Json explain_carafe(const Report& report, SelectedLayer& layer) {
  const auto& [tensors, options, problem] = *layer.carafe;
  report.line(fmt::format("{}: carafe {}, {}, x {}, mask {}, y {}, {:.3g} GFLOP", layer.name, cat(problem.pass),
                          cat(reference::precision_of(problem)), cat(tensors.x.shape), cat(tensors.mask.shape),
                          cat(tensors.y.shape), problem.flops() * 1e-9));
  const std::string chosen = choose_carafe(problem, options.algorithm).algorithm;
  Json results = Json::array();
  for (const CarafeAlgorithm& algorithm : carafe_algorithms(problem.device.kind)) {
    const CarafeOffer offer = algorithm.plan(problem, carafe_target(problem.device, {}));
    const auto* reason = std::get_if<std::string>(&offer);
    Json result = reason != nullptr ? Json{{"algorithm", algorithm.name}, {"declined", *reason}}
                                    : describe(algorithm.name, *std::get<0>(offer));
    result["chosen"] = algorithm.name == chosen;
    results.push_back(result);
    report.line(fmt::format("  {} {:<{}}  {}", algorithm.name == chosen ? '*' : ' ', algorithm.name,
                            report.algorithm_width(),
                            reason != nullptr ? "declined: " + *reason : std::get<0>(offer)->detail()));
  }
  return results;
}

}  // namespace tilefold::cli
