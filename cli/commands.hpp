// The commands. Each returns the exit status: 1 if a layer failed, else 0.
#pragma once

#include "selection.hpp"

namespace tilefold::cli {

int run_bench(const Arguments& arguments);
int run_compile(const Arguments& arguments);
int run_explain(const Arguments& arguments);
int run_tune(const Arguments& arguments);

}  // namespace tilefold::cli
