// The search for a job's fastest algorithm.
#pragma once

#include "measure/job.hpp"
#include "tilefold/tune.hpp"

namespace tilefold {

/// Every `output_scale` but 1 costs the same, and the caller's may take random sums out of the output type's range.
inline float scale_to_tune(float output_scale) { return output_scale == 1 ? 1 : 0.5F; }

/// Checks and times each usable algorithm, and keeps the winner in the tuning file.
TuneResult tune(const Job& job, double seconds);

/// The public `tune`, which calls `pause` before each measurement. If that throws, the search ends and nothing is kept.
TuneResult tune_with_pauses(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context,
                            double seconds, const std::function<void()>& pause);

}  // namespace tilefold
