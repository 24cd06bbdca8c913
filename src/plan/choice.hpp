// Which algorithm runs a problem: the pinned one, else the lowest estimate within the workspace limit.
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

Candidate ask(const Algorithm& algorithm, const Request& request);

/// Throws if the pinned name is unknown, or if no algorithm that may run the problem can.
Candidate choose(AlgorithmList algorithms, const Request& request);

/// `choose`, with the most recent choices of the process remembered.
std::shared_ptr<const Candidate> choose_cached(AlgorithmList algorithms, const Request& request);

}  // namespace tilefold
