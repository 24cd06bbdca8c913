#include "graph/tiling/costs.hpp"

#include <algorithm>
#include <numeric>
#include <utility>

namespace tilefold::graph {
namespace {

// The estimates grow with the square of these.
constexpr size_t kMostStops = 96, kMostStopsForSpeed = 24;
// For speed, the largest value of a tile that all cores share is within these bytes. That of a core's own tile is from
// half of its cache down to this share, and there are enough such tiles to keep many cores equally busy.
constexpr int64_t kLeastSharedBytes = 4 << 20, kMostSharedBytes = 32 << 20, kLeastShareOfCache = 12,
                  kLeastOwnTiles = 48;
// Packing gathers, and so takes about this many times as long as a copy.
constexpr double kPackingOverCopy = 4;

double real(int64_t count) { return static_cast<double>(count); }

}  // namespace

Costs::Costs(const Outline& outline, const Speeds& speeds, const ScratchOf& scratch_of, Aim aim,
             std::span<const int64_t> released)
    : outline_(outline),
      speeds_(speeds),
      aim_(aim),
      held_(outline.size() + 1),
      work_before_(1),
      demand_(outline.windows()) {
  for (int value = 0; value < outline.size(); ++value) {
    values_.push_back(estimate(value, scratch_of));
    work_before_.push_back(work_before_.back() + values_.back().work);
    held_[value + 1] += outline.node(value).bytes();
    if (outline[value].output == kNone)
      held_[outline.readers(outline[value].node).last + 1] -= outline.node(value).bytes();
  }
  for (Id id = 0; id < outline.graph().size() && !released.empty(); ++id) {
    const Input* input = outline.graph()[id].as<Input>();
    if (input != nullptr && outline.readers(id).last != kNone)
      held_[outline.readers(id).last + 1] -= released[input->index];
  }
  std::partial_sum(held_.begin(), held_.end(), held_.begin());
  choose_stops();
  for (const int stop : stops_) goals_.push_back(goal(stop, outline.grids_before(stop), std::nullopt));
  for (int value = 0; value < outline.size(); ++value) {
    if (outline[value].moments > 0)
      statistics_.push_back(goal(value, outline.grids_of_statistic(value), outline.node(value).args[0]));
  }
}

// A value is written once, and read about once.
Costs::Value Costs::estimate(int value, const ScratchOf& scratch_of) const {
  const Graph& graph = outline_.graph();
  const Node& node = outline_.node(value);
  const int64_t moved = outline_[value].moments ? graph[node.args[0]].bytes() / 2 : 2 * node.bytes();
  const double moving = real(moved) / speeds_.bytes_per_second;
  Value made{moving, moving, {}, 0};
  const Block* block = outline_.block(value);
  if (block == nullptr) return made;
  const Node &x = graph[block->x], &w = graph[block->w];
  const Node& pixels = block->op == Operator::conv ? node : x;
  made.work += 2 * real(pixels.elements() / pixels.shape[1]) * real(w.elements()) / speeds_.flops_per_second;
  const auto place = [](const Node& of, std::optional<int> innermost) {
    const Input* input = of.as<Input>();
    return input != nullptr ? Place{input->index, of.dtype, of.shape, input->strides, 0, input->alignment}
                            : Place{kNone, of.dtype, of.shape, dense_strides(of.shape, innermost)};
  };
  made.scratch =
      scratch_of({block->op, block->options, place(x, 1), place(w, {}), place(node, 1), {}, {}, {}, block->levels});
  made.pack_seconds =
      speeds_.step_seconds + kPackingOverCopy * real(made.scratch.packed_bytes) / speeds_.bytes_per_second;
  return made;
}

// After each convolution, and wherever much less is held than at the last stop.
void Costs::choose_stops() {
  stops_ = {0};
  for (int position = 1; position <= outline_.size(); ++position) {
    const int64_t freed = held_[stops_.back()] - held_[position];
    if (position == outline_.size() || outline_.block(position - 1) != nullptr ||
        2 * freed > outline_.node(position - 1).bytes())
      stops_.push_back(position);
  }
  while (stops_.size() > (aim_ == Aim::memory ? kMostStops : kMostStopsForSpeed)) {
    std::vector<int> fewer{0};
    for (size_t i = 1; i + 2 < stops_.size(); i += 2)
      fewer.push_back(held_[stops_[i]] < held_[stops_[i + 1]] ? stops_[i] : stops_[i + 1]);
    fewer.push_back(outline_.size());
    stops_ = std::move(fewer);
  }
}

int64_t Costs::written(int begin, int end) const {
  int64_t bytes = 0;
  for (int value = begin; value < end; ++value) {
    if (outline_.outlives(value, end) || outline_[value].moments) bytes += outline_.node(value).bytes();
  }
  // The last value takes the place of a residual that the segment reads for nothing else.
  const Block* block = outline_.block(end - 1);
  if (block == nullptr || !block->residual || outline_[end - 1].output != kNone) return bytes;
  const int added = outline_.value_of(*block->residual);
  const bool in_place = added != kNone && added < begin && !outline_.outlives(added, end) &&
                        outline_.readers(*block->residual).before < begin &&
                        outline_[added].strides == outline_[end - 1].strides &&
                        outline_.node(added).shape == outline_.node(end - 1).shape;
  return bytes - (in_place ? outline_.node(end - 1).bytes() : 0);
}

Costs::Way Costs::untiled(int begin, int end) const {
  Way way{0, {}, held_[begin], 0, untiled_work(begin, end)};
  for (int value = begin; value < end; ++value) {
    const auto& [work, moving, scratch, pack_seconds] = values_[value];
    const int64_t packed_bytes = scratch.frozen ? 0 : scratch.packed_bytes;
    way.bytes =
        std::max(way.bytes, held_[value] + outline_.node(value).bytes() + packed_bytes + scratch.workspace_bytes);
    way.seconds += work + speeds_.step_seconds + (scratch.frozen ? 0 : pack_seconds);
  }
  return way;
}

bool Costs::is_worth_a_walk(const Grid& grid, int64_t largest_bytes) const {
  const int64_t bytes = largest_bytes / grid.tiles(), cache_bytes = speeds_.own_cache_bytes;
  return (bytes >= kLeastSharedBytes && bytes <= kMostSharedBytes) ||
         (2 * bytes <= cache_bytes && bytes * kLeastShareOfCache >= cache_bytes && grid.tiles() >= kLeastOwnTiles);
}

Costs::Goal Costs::goal(int end, std::vector<Grid> grids, std::optional<Id> measured) {
  Goal made{end, std::move(grids), {}, {}};
  made.from.resize(std::ranges::upper_bound(stops_, end) - stops_.begin());
  int64_t largest_bytes = 0;
  for (int value = 0; value < end; ++value) largest_bytes = std::max(largest_bytes, outline_.node(value).bytes());
  for (int grid = 0; grid < std::ssize(made.grids); ++grid) {
    const bool tried = grid == 0
                           ? measured.has_value()
                           : aim_ == Aim::memory || (!measured && is_worth_a_walk(made.grids[grid], largest_bytes));
    made.splits_statistics.push_back(tried && (measured || outline_.splits_statistics(made.grids[grid])));
    if (tried) walk(made, grid, measured);
  }
  return made;
}

// Follows a tile in the middle of the grid back through the graph. What it needs of a value does not depend on where
// its segment begins, so one walk gives the ways from all stops.
void Costs::walk(Goal& goal, int grid, std::optional<Id> measured) {
  const Grid& cut = goal.grids[grid];
  const double tiles = real(cut.tiles());
  double kinds = 1;
  Dims middle;
  for (const Grid::Cut& each : cut.cuts)
    middle.push_back((each.count - 1) / 2), kinds *= real(std::min<int64_t>(each.count, 3));
  const auto ask_for_share = [&](Id id) {
    const std::optional<Box> box = outline_.directions().share(id, cut, middle, true);
    if (box) demand_.ask(id, *box);
    return box ? box->elements() : 0;
  };
  demand_.clear();
  if (measured) ask_for_share(*measured);

  std::vector<int64_t> in_use(goal.end);
  int64_t peak_bytes = 0, packed_bytes = 0, most_packed_bytes = 0;
  // A tile's moments take a pass, and three small ones to store them.
  const int done = goal.end + (measured ? *outline_[goal.end].moments : 0);
  double work = untiled_work(goal.end, done) / tiles, moving_within = 0, steps = measured ? 4 : 0, pack_seconds = 0;
  const auto compute = [&](int value) {
    const Id id = outline_[value].node;
    const int64_t own = !measured && outline_.outlives(value, goal.end) ? ask_for_share(id) : 0;
    demand_.pass_on(id);
    const int64_t elements = demand_.elements(id);
    if (elements == 0) return;
    const Value& whole = values_[value];
    const double share = real(elements) / real(outline_.node(value).elements());
    work += whole.work * share, steps += 1, pack_seconds += whole.pack_seconds;
    if (own == 0) moving_within += whole.moving * share;
    packed_bytes += whole.scratch.packed_bytes;
    most_packed_bytes = std::max(most_packed_bytes, whole.scratch.packed_bytes);
    // One that is needed for its own share alone goes straight to its place.
    const int64_t bytes =
        elements == own ? 0 : elements * static_cast<int64_t>(element_bytes(outline_.node(value).dtype));
    in_use[value] = std::min(whole.scratch.workspace_bytes, 2 * outline_.node(value).bytes() / cut.tiles() + (1 << 20));
    for (int at = value; at <= std::clamp(outline_.readers(id).last, value, goal.end - 1); ++at)
      peak_bytes = std::max(peak_bytes, in_use[at] += bytes);
  };

  Id id = measured ? outline_[goal.end].node - 1 : outline_[goal.end - 1].node;
  int position = goal.end;
  for (auto stop = std::ssize(goal.from) - 1; stop >= 0; --stop) {
    for (; position > stops_[stop]; --id) {
      const int value = outline_.value_of(id);
      if (value == kNone) {
        demand_.pass_on(id);
      } else if (position = value; !outline_[value].moments || !goal.splits_statistics[grid]) {
        compute(value);
      }
    }
    if (work * tiles > most_rework() * untiled_work(aim_ == Aim::memory ? 0 : position, done)) return;
    if (work * tiles > most_rework() * untiled_work(position, done)) continue;
    const auto offer = [&](Tiles how, int64_t bytes, double tile_seconds, double packings) {
      const double reading_weights = real(packed_bytes) / speeds_.bytes_per_second;
      goal.from[stop].push_back({grid, how, peak_bytes + bytes,
                                 tiles * (tile_seconds + reading_weights) + packings * pack_seconds, tiles * work});
    };
    const double steps_seconds = steps * speeds_.step_seconds;
    offer(Tiles::pack_each, most_packed_bytes, work + steps_seconds, tiles);
    if (kinds < tiles) offer(Tiles::share_packed, packed_bytes, work + steps_seconds, kinds);
    // Each core packs for the kinds that it meets.
    if (aim_ == Aim::speed && cut.tiles() >= kLeastOwnTiles &&
        peak_bytes + most_packed_bytes <= speeds_.own_cache_bytes)
      offer(Tiles::side_by_side, packed_bytes, work - moving_within + steps_seconds / speeds_.cores,
            std::max(kinds, speeds_.cores * kinds / 3));
  }
}

}  // namespace tilefold::graph
