#include "plan/choice.hpp"

#include <algorithm>
#include <atomic>
#include <list>
#include <mutex>
#include <unordered_map>
#include <utility>

#include "core/process.hpp"
#include "plan/ranking.hpp"

namespace tilefold {
namespace {

// Holds every layer of a large model at a few input sizes, and keeps memory flat when sizes never repeat.
constexpr size_t kCachedChoices = 1024;

Candidate choose_pinned(AlgorithmList algorithms, const Request& request) {
  Candidate candidate = ask(find_algorithm(algorithms, request.pinned, request.problem.device), request);
  if (!candidate.kernel) ranking::refuse_pin(candidate.info);
  return candidate;
}

uint64_t hash_of(std::initializer_list<int64_t> values) {
  uint64_t hash = 0;
  for (const int64_t value : values) hash = (hash ^ static_cast<uint64_t>(value)) * 0x100000001b3;
  return hash;
}

// Leaves the last resorts out. The layer's last winner is asked first, since its estimate lets most of the others
// decline before they have planned. The order has no bearing on the result: of equal estimates, the first listed wins.
Candidate lowest_estimate(AlgorithmList algorithms, Request request) {
  static std::array<std::atomic<uint8_t>, 1021> last_winners;
  const Problem& p = request.problem;
  std::atomic<uint8_t>& last_winner =
      last_winners[hash_of({p.groups, p.in_channels, p.out_channels, p.taps(), p.axes[2].stride, p.axes[2].dilation}) %
                   last_winners.size()];
  Candidate best;
  size_t winner = 0;
  for (size_t i = 0, first = last_winner; i < algorithms.size(); ++i) {
    const size_t index = (first + i) % algorithms.size();
    if (algorithms[index].last_resort) continue;
    Candidate candidate = ask(algorithms[index], request);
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

struct RequestHash {
  size_t operator()(const Request& request) const {
    const Problem& p = request.problem;
    return hash_of({p.batch, p.groups, p.in_channels, p.out_channels, p.taps(), p.in_pixels(), p.out_pixels(),
                    p.axes[2].dilation, p.x.channel_stride, p.x.batch_stride});
  }
};

class ChoiceCache {
 public:
  std::shared_ptr<const Candidate> find(const Request& request) {
    const auto found = index_.find(request);
    if (found == index_.end()) return nullptr;
    recent_.splice(recent_.begin(), recent_, found->second);
    return found->second->second;
  }

  void insert(const Request& request, const std::shared_ptr<const Candidate>& choice) {
    if (index_.contains(request)) return;
    recent_.emplace_front(request, choice);
    index_.emplace(request, recent_.begin());
    if (recent_.size() <= kCachedChoices) return;
    index_.erase(recent_.back().first);
    recent_.pop_back();
  }

 private:
  using Entries = std::list<std::pair<Request, std::shared_ptr<const Candidate>>>;
  Entries recent_;
  std::unordered_map<Request, Entries::iterator, RequestHash> index_;
};

// Guarded by brief_lock(). A choice goes into the cache that its search began with, so none outlives `forget_choices`.
std::shared_ptr<ChoiceCache>& current_cache() {
  // Never destroyed: other threads may still run at exit.
  static auto& cache = *new std::shared_ptr(std::make_shared<ChoiceCache>());
  return cache;
}

}  // namespace

const Algorithm& find_algorithm(AlgorithmList algorithms, const std::string& name, Device device) {
  return ranking::find(algorithms, name, "on ", device, " it must be");
}

Candidate ask(const Algorithm& algorithm, const Request& request) {
  Candidate candidate;
  AlgorithmInfo& info = candidate.info;
  info.name = algorithm.name;
  info.reproducible = algorithm.reproducible;
  if (algorithm.numbers == (request.problem.quantized() ? Numbers::floats : Numbers::quantized)) {
    info.declined = request.problem.quantized() ? "needs floating-point tensors" : "needs int8 or uint8 tensors";
    return candidate;
  }
  if (request.problem.blocked() && !algorithm.takes_blocks) {
    info.declined = "does not take blocked tensors";
    return candidate;
  }
  Problem problem = request.problem;
  problem.batch = std::max<int64_t>(problem.batch, 1);
  ranking::weigh(candidate, algorithm.plan(problem, ranking::target_of(request)), request);
  return candidate;
}

Candidate choose(AlgorithmList algorithms, const Request& request, const std::string& tuned) {
  if (!request.pinned.empty()) return choose_pinned(algorithms, request);
  for (const Algorithm& algorithm : algorithms) {
    if (algorithm.name != tuned) continue;
    if (Candidate candidate = ask(algorithm, request); candidate.kernel) return candidate;
  }
  if (Candidate best = lowest_estimate(algorithms, request); best.kernel) return best;
  std::string reasons;
  for (const Algorithm& algorithm : algorithms) {
    Candidate candidate = ask(algorithm, request);
    if (candidate.kernel) return candidate;
    reasons.append("\n  ").append(algorithm.name).append(": ").append(candidate.info.declined);
  }
  fail(ErrorCode::unsupported, "no algorithm on ", request.problem.device, " can run this layer:", reasons);
}

std::shared_ptr<const Candidate> choose_cached(AlgorithmList algorithms, const Request& request, TunedLookup tuned) {
  std::shared_ptr<ChoiceCache> cache;
  {
    const std::lock_guard lock(brief_lock());
    if (auto choice = current_cache()->find(request)) return choice;
    cache = current_cache();
  }
  const std::string name = tuned != nullptr && request.pinned.empty() ? tuned(request) : "";
  auto choice = std::make_shared<const Candidate>(choose(algorithms, request, name));
  const std::lock_guard lock(brief_lock());
  cache->insert(request, choice);
  return choice;
}

void forget_choices() {
  auto cache = std::make_shared<ChoiceCache>();
  const std::lock_guard lock(brief_lock());
  current_cache().swap(cache);
}

}  // namespace tilefold
