// CARAFE layers in `bench` and `explain`. Each prints its rows and returns its results.
#pragma once

#include "report.hpp"

namespace tilefold::cli {

/// Compiles the kernels of all the CARAFE layers side by side.
void compile_carafe(const Selection& selection, bool all);

Json bench_carafe(const Report& report, SelectedLayer& layer, bool all, double budget_seconds);
Json explain_carafe(const Report& report, SelectedLayer& layer);

}  // namespace tilefold::cli
