// The arguments of pass.cu. Both the host compiler and NVRTC read this file.
#pragma once

#include "cuda/device/arguments.hpp"

namespace tilefold::cuda {

constexpr int kPassThreads = 256;
/// The sum of a statistic's parts is all latency, so it has many threads with several loads in flight in each.
constexpr int kFinishThreads = 1024, kFinishLoads = 8;

/// A block takes `block_rows` rows of one outer position, and `lane_threads` vectors of each. Its threads run over
/// `row_run` rows, then over the vectors, then over more rows: `row_threads` in all.
struct PassGrid {
  i64 rows, block_rows;
  int lanes, row_threads;
  Divisor lane_blocks, splits, lane_threads, row_run;

  // With moments:
  float* parts;  ///< [outer][split][lane] of a mean and a sum of squared deviations
  float *means, *variances;
  i64 all_groups;  ///< over all outer positions
  int group, copies;
  int team;  ///< the threads that finish one group: a power of two
};

}  // namespace tilefold::cuda
