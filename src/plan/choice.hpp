// Which algorithm runs a problem: the pinned one, else the tuned one, else the lowest estimate. Each must keep to the
// workspace limit.
#pragma once

#include <limits>
#include <memory>
#include <string>

#include "plan/algorithm.hpp"

namespace tilefold {

/// All that a choice depends on.
struct Request {
  Problem problem;
  Target target;
  std::string pinned{};
  size_t workspace_limit = std::numeric_limits<size_t>::max();
  bool operator==(const Request&) const = default;
};

/// An algorithm's answer. The byte counts in `info` include the slack for aligning a caller's buffer.
struct Candidate {
  AlgorithmInfo info;
  std::unique_ptr<const Kernel> kernel;  ///< null if it declined
};

/// Throws, with the names that `device` has, if there is none of this name.
const Algorithm& find_algorithm(AlgorithmList algorithms, const std::string& name, Device device);

Candidate ask(const Algorithm& algorithm, const Request& request);

/// Throws if the pinned name is unknown, or if no algorithm that may run the problem can. A `tuned` name that is
/// unknown, or whose algorithm declines, is passed over.
Candidate choose(AlgorithmList algorithms, const Request& request, const std::string& tuned = {});

using TunedLookup = std::string (*)(const Request& request);

/// `choose`, with the most recent choices of the process remembered. `tuned` is asked only for a new request.
std::shared_ptr<const Candidate> choose_cached(AlgorithmList algorithms, const Request& request,
                                               TunedLookup tuned = nullptr);

/// To be called after a list of algorithms or the tuning has changed.
void forget_choices();

}  // namespace tilefold
