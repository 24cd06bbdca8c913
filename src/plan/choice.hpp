// Which algorithm runs a problem, in any pass: the pinned one, else the tuned one, else the lowest estimate. Each must
// keep to the workspace limit.
#pragma once

#include <limits>
#include <memory>
#include <string>

#include "plan/algorithm.hpp"

namespace tilefold {

/// All that a choice depends on.
template <class P>
struct BasicRequest {
  P problem;
  Target target;
  std::string pinned{};
  size_t workspace_limit = std::numeric_limits<size_t>::max();
  bool operator==(const BasicRequest&) const = default;
};

template <class K>
using RequestOf = BasicRequest<typename PassOf<K>::Problem>;

/// An algorithm's answer. The byte counts in `info` include the slack for aligning a caller's buffer.
template <class K>
struct CandidateOf {
  AlgorithmInfo info;
  std::unique_ptr<const K> kernel;  ///< null if it declined
};

using Request = RequestOf<Kernel>;
using Candidate = CandidateOf<Kernel>;

/// The functions below, compiled once for each pass.
template <class K>
struct Chooser {
  using Tuned = std::string (*)(const RequestOf<K>& request);

  static const AlgorithmOf<K>& find(AlgorithmsOf<K> algorithms, const std::string& name, Device device);
  static CandidateOf<K> ask(const AlgorithmOf<K>& algorithm, const RequestOf<K>& request);
  static CandidateOf<K> choose(AlgorithmsOf<K> algorithms, const RequestOf<K>& request, const std::string& tuned);
  static std::shared_ptr<const CandidateOf<K>> choose_cached(AlgorithmsOf<K> algorithms, const RequestOf<K>& request,
                                                             Tuned tuned);
};

/// Throws, with the names that `device` has, if there is none of this name.
template <class List, class K = typename List::value_type::Kernel>
const AlgorithmOf<K>& find_algorithm(const List& algorithms, const std::string& name, Device device) {
  return Chooser<K>::find(algorithms, name, device);
}

template <class K>
CandidateOf<K> ask(const AlgorithmOf<K>& algorithm, const RequestOf<K>& request) {
  return Chooser<K>::ask(algorithm, request);
}

/// Throws if the pinned name is unknown, or if no algorithm that may run the problem can. A `tuned` name that is
/// unknown, or whose algorithm declines, is passed over.
template <class List, class K = typename List::value_type::Kernel>
CandidateOf<K> choose(const List& algorithms, const RequestOf<K>& request, const std::string& tuned = {}) {
  return Chooser<K>::choose(algorithms, request, tuned);
}

/// `choose`, with the most recent choices of the process remembered. `tuned` is asked only for a new request.
template <class List, class K = typename List::value_type::Kernel>
std::shared_ptr<const CandidateOf<K>> choose_cached(const List& algorithms, const RequestOf<K>& request,
                                                    typename Chooser<K>::Tuned tuned = nullptr) {
  return Chooser<K>::choose_cached(algorithms, request, tuned);
}

/// To be called after a list of algorithms or the tuning has changed.
void forget_choices();

}  // namespace tilefold
