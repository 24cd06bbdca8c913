// The search: every usable algorithm is checked and timed, and the close ones again.
#include "measure/tune.hpp"

#include <algorithm>
#include <cstdlib>

#include "dispatch/tuning.hpp"

namespace tilefold {
namespace {

// Algorithms within this factor of the fastest are timed again, in turns, since a busy machine can slow any one timing.
constexpr double kCloseFactor = 1.5;
constexpr int kRounds = 3;
// The untuned choice stays unless another is faster by this factor, so that noise changes nothing.
constexpr double kWorthwhileFactor = 1.02;

template <class View>
void drop_data(View& view) {
  view.data = nullptr;
  for (int i = 0; i < view.strides.size(); ++i) view.strides[i] = view.shape[i] > 1 ? std::abs(view.strides[i]) : 1;
}

ConvTensors without_data(ConvTensors tensors) {
  drop_data(tensors.x);
  drop_data(tensors.w);
  drop_data(tensors.y);
  for (auto* tensor : {&tensors.bias, &tensors.residual, &tensors.w_scale, &tensors.w_zero_point}) {
    if (*tensor) drop_data(**tensor);
  }
  return tensors;
}

Workload workload_to_tune(Operator op, const ConvTensors& tensors, const ConvOptions& options) {
  // The layout of the weights has no bearing on a run.
  Workload workload{op, without_data(tensors), options};
  workload.tensors.w = {nullptr, plain_weights(op, workload.tensors.w, options)};
  workload.options.weight_layout = BlockedLayout::none;
  workload.options.weight_shape = {};
  workload.options.output_scale = scale_to_tune(options.output_scale);
  return workload;
}

// A failed algorithm counts as endlessly slow.
double cost(const Timing& timing) {
  return timing.failure.empty() && timing.seconds > 0 ? timing.seconds : std::numeric_limits<double>::infinity();
}

const Timing& fastest(const std::vector<Timing>& timings) {
  return *std::min_element(timings.begin(), timings.end(),
                           [](const Timing& a, const Timing& b) { return cost(a) < cost(b); });
}

std::vector<Timing> race(const Testbed& testbed, const std::vector<Entrant>& entrants, double seconds,
                         const std::function<void()>& pause) {
  std::vector<Timing> timings(entrants.size());
  for (int round = 0; round < kRounds; ++round) {
    const double limit = kCloseFactor * cost(fastest(timings));
    const auto close = [&](const Timing& timing) { return timing.failure.empty() && cost(timing) <= limit; };
    if (round > 0 && std::count_if(timings.begin(), timings.end(), close) < 2) break;
    for (size_t i = 0; i < entrants.size(); ++i) {
      Timing& timing = timings[i];
      if (!close(timing)) continue;
      pause();
      timing.algorithm = entrants[i].info.name;
      try {
        timing.seconds = std::min(cost(timing), testbed.measure(entrants[i], seconds).seconds);
      } catch (const Error& error) {
        timing.failure = error.what();
      }
    }
  }
  return timings;
}

TuneResult search(const Job& job, const TuningKey& key, const Context& context, double seconds,
                  const std::function<void()>& pause) {
  check_tuning_file();
  const std::string untuned = job.untuned();
  const std::vector<Entrant> entrants = job.usable();
  compile_together(entrants);
  TuneResult result;
  result.all = race(Testbed(job.scene(), context), entrants,
                    seconds > 0 ? seconds : Testbed::default_seconds(job.facts().device), pause);
  for (const Timing& timing : result.all) {
    if (timing.algorithm == untuned) result.untuned = timing;
  }
  const Timing& best = fastest(result.all);
  if (!best.failure.empty()) {
    fail(ErrorCode::unsupported, "no algorithm ran this layer right; ", best.algorithm, ": ", best.failure);
  }
  result.tuned = cost(best) * kWorthwhileFactor < cost(result.untuned) ? best : result.untuned;
  record_tuning(key, {result.tuned.algorithm, result.tuned.seconds});
  return result;
}

}  // namespace

TuneResult tune(const Job& job, double seconds) {
  return search(job, job.key(), {}, seconds, [] {});
}

TuneResult tune(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context,
                double seconds) {
  return tune_with_pauses(op, tensors, options, context, seconds, [] {});
}

TuneResult tune_with_pauses(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context,
                            double seconds, const std::function<void()>& pause) {
  require(options.algorithm.empty(), "algorithm is \"", options.algorithm, "\", but a pinned layer cannot be tuned");
  require(seconds >= 0 && seconds <= Testbed::kMostSeconds, "seconds is ", seconds, ", but must be from 0 to ",
          Testbed::kMostSeconds);
  const TuningKey key = tuning_key_of(make_request(op, tensors, options, context));
  return search(*forward_job(workload_to_tune(op, tensors, options), context), key, context, seconds, pause);
}

}  // namespace tilefold
