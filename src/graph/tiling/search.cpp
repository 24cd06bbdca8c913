#include "graph/tiling/search.hpp"

#include <algorithm>
#include <cmath>
#include <limits>
#include <utility>

namespace tilefold::graph {
namespace {

using Way = Costs::Way;
constexpr double kNever = std::numeric_limits<double>::infinity();
// A thrifty segment at the limit is charged as this many untiled runs, and one at three quarters of it as a tenth of
// that.
constexpr double kThrift = 4, kSteepness = 8;

// The shortest path over the stops. A segment has no tiles only between two stops that follow each other.
class Search {
 public:
  Search(const Costs& costs, int64_t bytes, bool thrifty = false)
      : costs_(costs), stops_(costs.stops()), bytes_(bytes), thrifty_(thrifty), best_(stops_.size()) {
    best_[0].seconds = 0;
    for (int stop = 0; stop + 1 < std::ssize(stops_); ++stop) {
      if (best_[stop].seconds < kNever) leave(stop);
    }
  }

  [[nodiscard]] bool succeeds() const { return best_.back().seconds < kNever; }

  [[nodiscard]] Route route() const {
    std::vector<Segment> made;
    for (auto stop = static_cast<int>(stops_.size()) - 1; stop > 0; stop = best_[stop].from) {
      const Arrival& arrival = best_[stop];
      const Costs::Goal& goal = costs_.goal_at(stop);
      if (arrival.way == nullptr) {
        if (made.empty() || !made.back().tiling.grid.cuts.empty()) made.push_back({goal.end});
        continue;
      }
      Segment& segment = made.emplace_back(Segment{goal.end, goal.tiling(*arrival.way)});
      for (const Costs::Goal& statistic : costs_.statistics()) {
        if (goal.splits_statistics[arrival.way->grid] && statistic.end >= stops_[arrival.from] &&
            statistic.end < goal.end)
          segment.statistics.push_back(statistic.tiling(*best_way(statistic, arrival.from)));
      }
    }
    std::ranges::reverse(made);
    return {std::move(made), best_.back().seconds};
  }

 private:
  struct Arrival {
    double seconds = kNever;
    int from = 0;
    const Way* way = nullptr;  // null with no tiles
  };

  // The seconds, and when thrifty a surcharge that rises steeply as the memory in use nears the limit.
  [[nodiscard]] double price(double seconds, int64_t bytes) const {
    if (!thrifty_ || bytes <= 0) return seconds;
    const double share = static_cast<double>(bytes) / static_cast<double>(bytes_);
    return seconds + kThrift * std::pow(share, kSteepness) * costs_.untiled_work(0, stops_.back());
  }

  [[nodiscard]] double price(const Way& way, int stop) const {
    return price(way.seconds, costs_.held(stops_[stop]) + way.bytes);
  }

  [[nodiscard]] const Way* best_way(const Costs::Goal& statistic, int stop) const {
    const Way* found = nullptr;
    for (const Way& way : statistic.from[stop]) {
      if (costs_.held(stops_[stop]) + way.bytes <= bytes_ &&
          (found == nullptr || price(way, stop) < price(*found, stop)))
        found = &way;
    }
    return found;
  }

  void leave(int from) {
    const int begin = stops_[from];
    const auto arrive = [&](int stop, double seconds, const Way* way) {
      if (seconds += best_[from].seconds; seconds < best_[stop].seconds) best_[stop] = {seconds, from, way};
    };
    if (const Way whole = costs_.untiled(begin, stops_[from + 1]); whole.bytes <= bytes_)
      arrive(from + 1, price(whole.seconds, whole.bytes), nullptr);
    auto statistic = std::ranges::lower_bound(costs_.statistics(), begin, {}, &Costs::Goal::end);
    double measuring_seconds = 0, measuring_work = 0;
    for (int stop = from + 1; stop < std::ssize(stops_); ++stop) {
      const Costs::Goal& goal = costs_.goal_at(stop);
      for (; statistic != costs_.statistics().end() && statistic->end < goal.end; ++statistic) {
        const Way* way = best_way(*statistic, from);
        measuring_seconds += way != nullptr ? price(*way, from) : kNever;
        measuring_work += way != nullptr ? way->work : 0;
      }
      const int64_t room = bytes_ - costs_.held(begin) - costs_.written(begin, goal.end);
      const double most_work = costs_.most_rework() * costs_.untiled_work(begin, goal.end);
      for (const Way& way : goal.from[from]) {
        const bool measures = goal.splits_statistics[way.grid];
        if (way.bytes <= room && way.work + (measures ? measuring_work : 0) <= most_work)
          arrive(stop, price(way.seconds, bytes_ - room + way.bytes) + (measures ? measuring_seconds : 0), &way);
      }
    }
  }

  const Costs& costs_;
  const std::vector<int>& stops_;
  int64_t bytes_;
  bool thrifty_;
  std::vector<Arrival> best_;
};

}  // namespace

std::optional<Route> fastest_within(const Costs& costs, int64_t bytes) {
  const Search search(costs, bytes);
  return search.succeeds() ? std::optional(search.route()) : std::nullopt;
}

std::optional<Route> thriftiest_within(const Costs& costs, int64_t bytes) {
  const Search search(costs, bytes, true);
  return search.succeeds() ? std::optional(search.route()) : std::nullopt;
}

int64_t least_bytes(const Costs& costs) {
  int64_t low = 0, high = costs.untiled(0, costs.stops().back()).bytes;
  while (low < high) {
    const int64_t middle = low + (high - low) / 2;
    if (Search(costs, middle).succeeds()) {
      high = middle;
    } else {
      low = middle + 1;
    }
  }
  return high;
}

}  // namespace tilefold::graph
