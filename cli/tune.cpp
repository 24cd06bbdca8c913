// `tilefold tune`: times every usable algorithm, keeps the winners, and says how far the untuned choice is from them.
#include "measure/tune.hpp"

#include "commands.hpp"
#include "dispatch/tuning.hpp"
#include "report.hpp"
#include "system/system.hpp"

namespace tilefold::cli {
namespace {

Json to_json(const Timing& timing) {
  if (!timing.failure.empty()) return {{"algorithm", timing.algorithm}, {"failure", timing.failure}};
  return {{"algorithm", timing.algorithm}, {"seconds", timing.seconds}};
}

std::string format_gap(double ratio) { return fmt::format("{:.1f}%", (ratio - 1) * 100); }

}  // namespace

int run_tune(const Arguments& arguments) {
  Selection selection = select(arguments);
  const std::string path = to_text(tuning_path());
  require(!path.empty(),
          "there is no cache folder to keep the tuning in; give --tuning-file or set TILEFOLD_CACHE_DIR");
  check_tuning_file();
  Report report("tune", selection, arguments.json);

  report.progress("compiling");
  compile_ahead(selection, true);

  const auto columns = [&](const std::string& algorithm, const std::string& time) {
    return fmt::format("{:<{}} {:>11}  ", algorithm, kAlgorithmWidth, time);
  };
  report.row("layer", columns("untuned", "time") + columns("tuned", "time") + "    gap");
  GeometricMean ratios;
  std::pair<double, std::string> worst{0, ""};
  for (SelectedLayer& layer : selection.layers) {
    Json fields{{"results", Json::array()}};
    layer.attempt([&](const Job& job) {
      report.progress(layer, "");
      const TuneResult result = tune(job, arguments.seconds.value_or(0));
      fields.update({{"untuned", result.untuned.algorithm}, {"tuned", result.tuned.algorithm}});
      for (const Timing& timing : result.all) {
        fields["results"].push_back(to_json(timing));
        if (!timing.failure.empty()) layer.add_failure(timing.algorithm, timing.failure);
      }
      if (!result.untuned.failure.empty()) return;
      const double ratio = result.untuned.seconds / result.tuned.seconds;
      fields["untuned_over_tuned"] = ratio;
      ratios.add(ratio);
      worst = std::max(worst, {ratio, layer.layer.name});
      report.row(layer.layer.name, columns(result.untuned.algorithm, format_seconds(result.untuned.seconds)) +
                                       columns(result.tuned.algorithm, format_seconds(result.tuned.seconds)) +
                                       fmt::format("{:>7}", format_gap(ratio)));
    });
    report.add(layer, fields);
  }

  report.line(cat("\nThe winners are in ", path));
  if (ratios.count() == 0) return report.finish(Json::object());
  report.line(fmt::format("Untuned, a layer takes {} longer on the geometric mean, and {} at worst ({})",
                          format_gap(ratios.value()), format_gap(worst.first), worst.second));
  return report.finish({{"mean_untuned_over_tuned", ratios.value()}});
}

}  // namespace tilefold::cli
