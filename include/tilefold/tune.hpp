// Measured tuning. A call that pins no algorithm gets the one that the tuning file names for its layer, shape and
// device, else the one with the lowest estimate. Nothing is ever timed unless `tune` is called.
#pragma once

#include <string>
#include <vector>

#include "tilefold/plan.hpp"

namespace tilefold {

struct Timing {
  std::string algorithm;
  double seconds = 0;   ///< of one run
  std::string failure;  ///< a wrong result or an error; if set, `seconds` means nothing
};

struct TuneResult {
  Timing tuned;             ///< what calls get from now on
  Timing untuned;           ///< the algorithm with the lowest estimate
  std::vector<Timing> all;  ///< every usable algorithm
};

/// Checks and times each usable algorithm for `seconds` or more (0: a default that suits the device), and keeps the
/// winner in the tuning file. It works on random tensors of its own, so the addresses in `tensors` may be null.
/// Throws, before it times anything, if the file is damaged or of a later version.
TuneResult tune(Operator op, const ConvTensors& tensors, const ConvOptions& options, const Context& context = {},
                double seconds = 0);

/// Reads this file in place of `tuning.json` in the cache folder, and makes `tune` write to it. It need not exist yet.
/// With an empty path no file is read or written. Throws, and changes nothing, if it is damaged or of a later version.
/// On Windows the path is UTF-8.
void set_tuning_file(const std::string& path);

}  // namespace tilefold
