// The steps of a choice that forward algorithms and weight gradients share. A candidate of either kind has an `info`,
// and a `kernel` that is null if its algorithm declined.
#pragma once

#include <algorithm>

#include "plan/choice.hpp"

namespace tilefold::ranking {

/// Leaves room to align a caller's buffer.
inline size_t with_slack(size_t bytes) { return bytes == 0 ? 0 : bytes + kBufferAlignment - 1; }

/// The request's target, with the workspace that a planner may use.
inline Target target_of(const Request& request) {
  Target target = request.target;
  target.workspace_limit = request.workspace_limit - std::min(request.workspace_limit, kBufferAlignment - 1);
  return target;
}

/// Throws if there is none of this name. `rule` leads up to the list of names.
template <class Entry, class... Rule>
const Entry& find(std::span<const Entry> algorithms, const std::string& name, const Rule&... rule) {
  std::string names;
  for (const Entry& algorithm : algorithms) {
    if (algorithm.name == name) return algorithm;
    names.append(names.empty() ? "" : ", ").append(algorithm.name);
  }
  fail(ErrorCode::invalid_argument, "algorithm is \"", name, "\", but ", rule..., " one of ", names);
}

/// Fills in the candidate from an algorithm's offer, which counts as declined if it passes the workspace limit.
template <class Answer, class Offered>
void weigh(Answer& candidate, Offered offer, const Request& request) {
  AlgorithmInfo& info = candidate.info;
  if (auto* reason = std::get_if<std::string>(&offer)) {
    info.declined = std::move(*reason);
    return;
  }
  Kernel::Needs needs = std::get<0>(offer)->needs();
  info.estimated_seconds = needs.estimated_seconds;
  info.workspace_bytes = with_slack(needs.workspace_bytes);
  info.packed_bytes = with_slack(needs.packed_bytes);
  info.packed_format = std::move(needs.packed_format);
  info.detail = std::move(needs.detail);
  if (info.workspace_bytes > request.workspace_limit) {
    info.declined =
        cat("needs ", info.workspace_bytes, " bytes of workspace, but workspace_limit is ", request.workspace_limit);
  } else {
    candidate.kernel = std::move(std::get<0>(offer));
  }
}

[[noreturn]] inline void refuse_pin(const AlgorithmInfo& info) {
  fail(ErrorCode::unsupported, "algorithm is \"", info.name, "\", which cannot run this layer: ", info.declined);
}

}  // namespace tilefold::ranking
