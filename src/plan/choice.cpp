#include "plan/choice.hpp"

#include <algorithm>
#include <array>
#include <atomic>
#include <list>
#include <mutex>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "core/process.hpp"
#include "plan/carafe.hpp"
#include "plan/gradient.hpp"
#include "plan/norm.hpp"

namespace tilefold {
namespace {

// Of each pass. Holds every layer of a large model at a few input sizes, and keeps memory flat when sizes never repeat.
constexpr size_t kCachedChoices = 1024;

uint64_t hash_of(std::initializer_list<int64_t> values) {
  uint64_t hash = 0;
  for (const int64_t value : values) hash = (hash ^ static_cast<uint64_t>(value)) * 0x100000001b3;
  return hash;
}

// One hash of what stays from call to call of a layer, and one of what its inputs change.
struct Hashes {
  uint64_t layer, input;
};

Hashes hashes_of(const Problem& p) {
  return {hash_of({p.groups, p.in_channels, p.out_channels, p.taps(), p.axes[2].stride, p.axes[2].dilation}),
          hash_of({p.batch, p.in_pixels(), p.out_pixels(), p.x.channel_stride, p.x.batch_stride})};
}

Hashes hashes_of(const CarafeProblem& p) {
  return {hash_of({static_cast<int>(p.pass), p.groups, p.channels, p.kernel, p.scale}),
          hash_of({p.batch, p.height, p.width})};
}

Hashes hashes_of(const NormProblem& p) {
  return {hash_of({p.backward, p.channels, p.groups}), hash_of({p.batch, p.pixels})};
}

// Null if the algorithm is to be asked about the problem.
template <class K>
const char* reason_not_to_ask(const AlgorithmOf<K>& algorithm, const typename PassOf<K>::Problem& problem) {
  if constexpr (std::is_same_v<typename PassOf<K>::Problem, Problem>) {
    if (algorithm.numbers == Numbers::fp8 && problem.precision != Precision::fp8) return "needs precision fp8";
    if (algorithm.numbers == (problem.quantized() ? Numbers::floats : Numbers::quantized))
      return problem.quantized() ? "needs floating-point tensors" : "needs int8 or uint8 tensors";
    if (problem.blocked() && !algorithm.takes_blocks) return "does not take blocked tensors";
  }
  return PassOf<K>::kRunsEmptyBatch && problem.batch == 0 && !algorithm.last_resort ? "the batch is empty" : nullptr;
}

// 0 if `name` is none of the algorithm's.
template <class K>
int tiling_named(const AlgorithmOf<K>& algorithm, const std::string& name) {
  for (int tiling = 1; tiling <= algorithm.tilings; ++tiling) {
    if (name == tiling_name(algorithm.name, tiling)) return tiling;
  }
  return 0;
}

template <class K>
CandidateOf<K> ask_by_name(const AlgorithmOf<K>& algorithm, RequestOf<K> request, const std::string& name) {
  request.target.tiling = tiling_named(algorithm, name);
  return ask(algorithm, request);
}

// Leaves room to align a caller's buffer.
size_t with_slack(size_t bytes) { return bytes == 0 ? 0 : bytes + kBufferAlignment - 1; }

// A kernel that passes the workspace limit counts as declined.
void weigh(AlgorithmInfo& info, KernelNeeds needs, size_t workspace_limit) {
  info.estimated_seconds = needs.estimated_seconds;
  info.workspace_bytes = with_slack(needs.workspace_bytes);
  info.packed_bytes = with_slack(needs.packed_bytes);
  info.packed_format = std::move(needs.packed_format);
  info.detail = std::move(needs.detail);
  if (info.workspace_bytes > workspace_limit)
    info.declined =
        cat("needs ", info.workspace_bytes, " bytes of workspace, but workspace_limit is ", workspace_limit);
}

// Leaves the last resorts out. The layer's last winner is asked first, since its estimate lets most of the others
// decline before they have planned. The order has no bearing on the result: of equal estimates, the first listed wins.
template <class K>
CandidateOf<K> lowest_estimate(AlgorithmsOf<K> algorithms, RequestOf<K> request) {
  static std::array<std::atomic<uint8_t>, 1021> last_winners;
  std::atomic<uint8_t>& last_winner = last_winners[hashes_of(request.problem).layer % last_winners.size()];
  CandidateOf<K> best;
  size_t winner = 0;
  for (size_t i = 0, first = last_winner; i < algorithms.size(); ++i) {
    const size_t index = (first + i) % algorithms.size();
    if (algorithms[index].last_resort) continue;
    CandidateOf<K> candidate = ask(algorithms[index], request);
    if (!candidate.kernel) continue;
    const double seconds = candidate.info.estimated_seconds;
    if (best.kernel && std::pair(best.info.estimated_seconds, winner) < std::pair(seconds, index)) continue;
    best = std::move(candidate);
    winner = index;
    request.target.seconds_to_beat = seconds;
  }
  last_winner = static_cast<uint8_t>(winner);
  return best;
}

template <class K>
class RecentChoices {
 public:
  using Choice = std::shared_ptr<const CandidateOf<K>>;

  Choice find(const RequestOf<K>& request) {
    const auto found = index_.find(request);
    if (found == index_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->second;
  }

  void insert(const RequestOf<K>& request, const Choice& choice) {
    if (index_.contains(request)) return;
    recent_.emplace_front(request, choice);
    index_.emplace(request, recent_.begin());
    if (recent_.size() <= kCachedChoices) return;
    index_.erase(recent_.back().first);
    recent_.pop_back();
  }

 private:
  struct Hash {
    size_t operator()(const RequestOf<K>& request) const {
      const auto [layer, input] = hashes_of(request.problem);
      return layer * 31 + input;
    }
  };
  using Entries = std::list<std::pair<RequestOf<K>, Choice>>;

  Entries recent_;
  std::unordered_map<RequestOf<K>, typename Entries::iterator, Hash> index_;
};

using ChoiceCache = std::tuple<RecentChoices<Kernel>, RecentChoices<WeightGradientKernel>, RecentChoices<CarafeKernel>,
                               RecentChoices<NormKernel>>;

// Guarded by brief_lock(). A choice goes into the cache that its search began with, so none outlives `forget_choices`.
std::shared_ptr<ChoiceCache>& current_cache() {
  // Never destroyed: other threads may still run at exit.
  static auto& cache = *new std::shared_ptr(std::make_shared<ChoiceCache>());
  return cache;
}

}  // namespace

template <class K>
const AlgorithmOf<K>& Chooser<K>::find(AlgorithmsOf<K> algorithms, const std::string& name, Device device) {
  const auto found = std::ranges::find_if(algorithms, [&](const auto& each) { return tiling_named(each, name) > 0; });
  if (found != algorithms.end()) return *found;
  std::string names;
  for (const AlgorithmOf<K>& algorithm : algorithms) names.append(names.empty() ? "" : ", ").append(algorithm.name);
  fail(ErrorCode::invalid_argument, "algorithm is \"", name, "\", but for a ", PassOf<K>::kSubject, " on ", device,
       " it must be one of ", names);
}

template <class K>
CandidateOf<K> Chooser<K>::ask(const AlgorithmOf<K>& algorithm, const RequestOf<K>& request) {
  CandidateOf<K> candidate;
  AlgorithmInfo& info = candidate.info;
  info.name = tiling_name(algorithm.name, request.target.tiling);
  info.reproducible = algorithm.reproducible;
  if (const char* reason = reason_not_to_ask(algorithm, request.problem)) {
    info.declined = reason;
    return candidate;
  }
  auto problem = request.problem;
  if (!PassOf<K>::kRunsEmptyBatch) problem.batch = std::max<int64_t>(problem.batch, 1);
  Target target = request.target;
  target.workspace_limit = request.workspace_limit - std::min(request.workspace_limit, kBufferAlignment - 1);
  OfferOf<K> offer = algorithm.plan(problem, target);
  if (auto* reason = std::get_if<std::string>(&offer)) {
    info.declined = std::move(*reason);
    return candidate;
  }
  weigh(info, std::get<0>(offer)->needs(), request.workspace_limit);
  if constexpr (std::is_same_v<K, Kernel>) {
    // Packing also checks the range of the sums, which depends on the type of x.
    if (problem.quantized()) info.packed_format += cat('/', problem.x.dtype);
  }
  if (info.declined.empty()) candidate.kernel = std::move(std::get<0>(offer));
  return candidate;
}

template <class K>
CandidateOf<K> Chooser<K>::choose(AlgorithmsOf<K> algorithms, const RequestOf<K>& request, const std::string& tuned) {
  const Device device = request.problem.device;
  if (!request.pinned.empty()) {
    CandidateOf<K> candidate = ask_by_name(find(algorithms, request.pinned, device), request, request.pinned);
    if (candidate.kernel) return candidate;
    // The last resort serves an empty batch for all of them.
    if (!PassOf<K>::kRunsEmptyBatch || request.problem.batch > 0) {
      fail(ErrorCode::unsupported, "algorithm is \"", request.pinned, "\", which cannot run this ", PassOf<K>::kSubject,
           ": ", candidate.info.declined);
    }
  }
  for (const AlgorithmOf<K>& algorithm : algorithms) {
    if (tiling_named(algorithm, tuned) == 0) continue;
    if (CandidateOf<K> candidate = ask_by_name(algorithm, request, tuned); candidate.kernel) return candidate;
  }
  if (CandidateOf<K> best = lowest_estimate<K>(algorithms, request); best.kernel) return best;
  std::string reasons;
  for (const AlgorithmOf<K>& algorithm : algorithms) {
    CandidateOf<K> candidate = ask(algorithm, request);
    if (candidate.kernel) return candidate;
    reasons.append("\n  ").append(algorithm.name).append(": ").append(candidate.info.declined);
  }
  fail(ErrorCode::unsupported, "no algorithm on ", device, " can run this ", PassOf<K>::kSubject, ":", reasons);
}

template <class K>
std::shared_ptr<const CandidateOf<K>> Chooser<K>::choose_cached(AlgorithmsOf<K> algorithms, const RequestOf<K>& request,
                                                                Tuned tuned) {
  std::shared_ptr<ChoiceCache> cache;
  {
    const std::lock_guard lock(brief_lock());
    if (auto choice = std::get<RecentChoices<K>>(*current_cache()).find(request)) return choice;
    cache = current_cache();
  }
  const std::string name = tuned != nullptr && request.pinned.empty() ? tuned(request) : "";
  auto choice = std::make_shared<const CandidateOf<K>>(choose(algorithms, request, name));
  const std::lock_guard lock(brief_lock());
  std::get<RecentChoices<K>>(*cache).insert(request, choice);
  return choice;
}

template struct Chooser<Kernel>;
template struct Chooser<WeightGradientKernel>;
template struct Chooser<CarafeKernel>;
template struct Chooser<NormKernel>;

void forget_choices() {
  auto cache = std::make_shared<ChoiceCache>();
  const std::lock_guard lock(brief_lock());
  current_cache().swap(cache);
}

}  // namespace tilefold
