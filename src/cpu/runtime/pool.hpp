// tilefold's own threads, for calls that bring no executor.
#pragma once

#include "tilefold/context.hpp"

namespace tilefold::cpu {

/// The most that `set_num_threads` takes.
constexpr int kMaxThreads = 1024;

/// Threads start at the first call that needs them, and again in a forked child. The pool serves one call at a time: a
/// call that finds it busy runs on its own thread alone, so callers never wait for each other.
Executor& default_executor();

}  // namespace tilefold::cpu
