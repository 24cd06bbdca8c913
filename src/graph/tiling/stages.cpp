#include "graph/tiling/stages.hpp"

#include <algorithm>
#include <map>
#include <numeric>
#include <utility>

#include "graph/tiling/sweep.hpp"
#include "graph/tiling/tile.hpp"

namespace tilefold::graph {
namespace {

// A box of a whole tensor.
struct Window {
  const Place* place;
  Box box;

  [[nodiscard]] int64_t offset_bytes() const {
    int64_t offset = 0;
    for (int axis = 0; axis < box.first.size(); ++axis) offset += box.first[axis] * place->strides[axis];
    return offset * static_cast<int64_t>(element_bytes(place->dtype));
  }
};

// What one tile computes, and where it writes.
struct Job {
  std::vector<Part> results;
  std::vector<Window> written;
};
using JobOf = std::function<Job(const Dims& position)>;
// From the nodes of a tile's results to those that it writes.
using Ending = std::function<std::vector<Id>(Graph& graph, const std::vector<Id>& results)>;

// The one buffer that the output may lie over: in every tile a convolution adds that very window and writes the sum,
// and nothing else touches either.
std::optional<int> added_in_place(const std::vector<TileKind>& kinds, int output) {
  std::optional<int> found;
  for (const TileKind& kind : kinds) {
    const auto own = static_cast<int>(std::ranges::find(kind.buffers, output) - kind.buffers.begin());
    const auto only_user = [&](int buffer) -> const ConvStep* {
      std::vector<const Step*> users;
      for (const Step& step : kind.schedule.steps)
        users.insert(users.end(), std::ranges::count(buffers_of(step), buffer), &step);
      return users.size() == 1 ? std::get_if<ConvStep>(users[0]) : nullptr;
    };
    const ConvStep* conv = own < std::ssize(kind.buffers) ? only_user(own) : nullptr;
    if (conv == nullptr || !conv->residual || conv->residual->buffer >= kind.schedule.inputs) return std::nullopt;
    const Place& added = *conv->residual;
    const int buffer = kind.buffers[added.buffer];
    const auto lies_apart = [&](const std::vector<int64_t>& offsets) { return offsets[added.buffer] != offsets[own]; };
    if (only_user(added.buffer) != conv || std::ranges::count(kind.buffers, buffer) > 1 ||
        buffer != found.value_or(buffer) || added.offset != conv->y.offset ||
        std::ranges::any_of(kind.offsets, lies_apart))
      return std::nullopt;
    for (int axis = 0; axis < added.shape.size(); ++axis) {
      if (added.shape[axis] > 1 && added.strides[axis] != conv->y.strides[axis]) return std::nullopt;
    }
    found = buffer;
  }
  return found;
}

class Stages {
 public:
  explicit Stages(const Outline& outline)
      : outline_(outline), graph_(outline.graph()), homes_(graph_.size()), stored_(graph_.size()) {
    schedule_.inputs = graph_.inputs();
    schedule_.outputs.resize(outline.outputs());
    schedule_.buffer_bytes.resize(graph_.inputs() + outline.outputs());
    for (Id id = 0; id < graph_.size(); ++id) {
      const Node& node = graph_[id];
      if (const Input* input = node.as<Input>())
        homes_[id] = Place{input->index, node.dtype, node.shape, input->strides, 0, input->alignment},
        stored_[id] = true;
    }
  }

  void add(int begin, const Segment& segment) {
    auto tiling = segment.statistics.begin();
    for (int value = begin; value < segment.end && tiling != segment.statistics.end(); ++value) {
      if (outline_[value].moments > 0) measure(value, *tiling++);
    }
    std::vector<int> results;
    for (int value = begin; value < segment.end; ++value) {
      if (outline_.outlives(value, segment.end) && !stored_[outline_[value].node]) results.push_back(value);
    }
    if (results.empty()) return;
    if (segment.tiling.grid.cuts.empty()) return compute_whole(results);
    compute_in_tiles(results, segment);
  }

  Schedule result() && { return std::move(schedule_); }

 private:
  Place allocate(DType dtype, const Dims& shape, const Dims& strides) {
    schedule_.buffer_bytes.push_back(Node{{}, dtype, shape}.bytes());
    return {static_cast<int>(schedule_.buffer_bytes.size()) - 1, dtype, shape, strides};
  }

  const Place& house(int value) {
    const auto& [id, strides, output, moments] = outline_[value];
    const Node& node = graph_[id];
    if (output == kNone) return homes_[id] = allocate(node.dtype, node.shape, strides);
    schedule_.buffer_bytes[schedule_.inputs + output] = node.bytes();
    return homes_[id] = schedule_.outputs[output] = {schedule_.inputs + output, node.dtype, node.shape, strides};
  }

  // The graph's own inputs keep what else their form says.
  Id read(Graph& part, Id id, const Dims& shape, int alignment) const {
    Input input = graph_[id].as<Input>() ? *graph_[id].as<Input>() : Input{};
    input.strides = homes_[id].strides, input.alignment = alignment;
    return part.add({input, graph_[id].dtype, shape});
  }

  // Appends the steps of an untiled graph, which reads these buffers and gives these values.
  void splice(Graph part, std::vector<int> buffers, const std::vector<Id>& results, const std::vector<int>& values) {
    std::vector<Output> outputs;
    for (size_t i = 0; i < values.size(); ++i) {
      const Place& home = house(values[i]);
      outputs.push_back({results[i], home.dtype, home.strides});
      buffers.push_back(home.buffer);
      stored_[outline_[values[i]].node] = true;
    }
    Schedule made = make_schedule(std::move(part), outputs);
    while (buffers.size() < made.buffer_bytes.size()) {
      schedule_.buffer_bytes.push_back(made.buffer_bytes[buffers.size()]);
      buffers.push_back(static_cast<int>(schedule_.buffer_bytes.size()) - 1);
    }
    for (Step& step : made.steps) {
      renumber(step, buffers);
      schedule_.steps.push_back(std::move(step));
    }
  }

  void compute_whole(const std::vector<int>& values) {
    const Id last = outline_[values.back()].node;
    std::vector<bool> needed(last + 1);
    for (const int value : values) needed[outline_[value].node] = true;
    for (Id id = last; id >= 0; --id) {
      for (const Id arg : graph_[id].args) needed[arg] = needed[arg] || (needed[id] && !stored_[id]);
    }
    Graph part;
    std::vector<int> buffers;
    std::vector<Id> made(last + 1), results;
    for (Id id = 0; id <= last; ++id) {
      if (!needed[id]) continue;
      if (stored_[id]) {
        made[id] = read(part, id, graph_[id].shape, homes_[id].alignment);
        buffers.push_back(homes_[id].buffer);
      } else {
        Node node = graph_[id];
        for (Id& arg : node.args) arg = made[arg];
        made[id] = part.add(std::move(node));
      }
    }
    results.reserve(values.size());
    for (const int value : values) results.push_back(made[outline_[value].node]);
    splice(std::move(part), std::move(buffers), results, values);
  }

  // A kind is planned for the least alignment that any of its tiles has.
  void plan_kind(TileKind& kind, Tile& tile, const Job& job, const Ending& ending) const {
    size_t next = 0;
    const auto alignment_of_next = [&](const Place& place) {
      int64_t bytes = place.alignment;
      for (const std::vector<int64_t>& offsets : kind.offsets) bytes = std::gcd(bytes, offsets[next]);
      ++next;
      return static_cast<int>(bytes);
    };
    Graph part;
    tile.trace(job.results);
    const std::vector<Id> written = ending(part, tile.build(part, [&](Graph& into, const Part& source) {
      return read(into, source.node, source.box.extent, alignment_of_next(homes_[source.node]));
    }));
    std::vector<Output> outputs;
    for (size_t i = 0; i < written.size(); ++i) {
      const Place& whole = *job.written[i].place;
      outputs.push_back({written[i], whole.dtype, whole.strides, alignment_of_next(whole)});
    }
    kind.schedule = make_schedule(std::move(part), outputs);
  }

  [[nodiscard]] std::vector<TileKind> kinds_of(const Grid& grid, const JobOf& job_of, const Ending& ending) const {
    std::vector<TileKind> kinds;
    std::vector<Job> first_jobs;
    std::map<std::vector<int64_t>, size_t> by_signature;
    Tile tile(outline_.windows(), stored_);
    for (int64_t number = 0; number < grid.tiles(); ++number) {
      const Job job = job_of(grid.position(number));
      if (job.results.empty()) continue;
      tile.trace(job.results);
      std::vector<Window> windows;
      for (const Part& source : tile.sources()) windows.push_back({&homes_[source.node], source.box});
      windows.insert(windows.end(), job.written.begin(), job.written.end());
      const auto [known, is_new] = by_signature.try_emplace(tile.signature(), kinds.size());
      if (is_new) kinds.emplace_back(), first_jobs.push_back(job);
      TileKind& kind = kinds[known->second];
      std::vector<int64_t>& offsets = kind.offsets.emplace_back();
      for (const Window& window : windows) {
        offsets.push_back(window.offset_bytes());
        if (is_new) kind.buffers.push_back(window.place->buffer);
      }
    }
    for (size_t i = 0; i < kinds.size(); ++i) plan_kind(kinds[i], tile, first_jobs[i], ending);
    return kinds;
  }

  void append(std::vector<TileKind> kinds, const Tiling& tiling) {
    Sweep sweep{.how = tiling.how};
    for (const TileKind& kind : kinds) {
      sweep.buffers.insert(sweep.buffers.end(), kind.buffers.begin(), kind.buffers.end());
      sweep.tiles += std::ssize(kind.offsets);
    }
    std::ranges::sort(sweep.buffers);
    sweep.buffers.erase(std::unique(sweep.buffers.begin(), sweep.buffers.end()), sweep.buffers.end());
    sweep.kinds = std::make_shared<const std::vector<TileKind>>(std::move(kinds));
    schedule_.steps.emplace_back(std::move(sweep));
  }

  void compute_in_tiles(const std::vector<int>& values, const Segment& segment) {
    const Grid& grid = segment.tiling.grid;
    for (const int value : values) house(value);
    const auto job_of = [&](const Dims& position) {
      Job job;
      for (const int value : values) {
        const Id id = outline_[value].node;
        if (const std::optional<Box> box = outline_.directions().share(id, grid, position))
          job.results.push_back({id, *box}), job.written.push_back({&homes_[id], *box});
      }
      return job;
    };
    std::vector<TileKind> kinds =
        kinds_of(grid, job_of, [](Graph& /*graph*/, const std::vector<Id>& ids) { return ids; });
    for (const int value : values) {
      if (outline_[value].output == kNone) overwrite_residual(kinds, homes_[outline_[value].node], segment.end);
      stored_[outline_[value].node] = true;
    }
    append(std::move(kinds), segment.tiling);
  }

  void overwrite_residual(std::vector<TileKind>& kinds, Place& home, int end) const {
    const std::optional<int> buffer = added_in_place(kinds, home.buffer);
    if (!buffer || *buffer < schedule_.inputs || schedule_.buffer_bytes[*buffer] < schedule_.buffer_bytes[home.buffer])
      return;
    for (int value = 0; value < end; ++value) {
      const Id id = outline_[value].node;
      if (stored_[id] && homes_[id].buffer == *buffer && outline_.outlives(value, end)) return;
    }
    for (TileKind& kind : kinds) std::ranges::replace(kind.buffers, home.buffer, *buffer);
    home.buffer = *buffer;
  }

  // Each tile writes the moments of its own share, and that share's size as a multiple of the average one's.
  void measure(int first, const Tiling& tiling) {
    std::vector<int> values(*outline_[first].moments);
    std::iota(values.begin(), values.end(), first);
    if (tiling.grid.cuts.empty()) return compute_whole(values);
    const Statistic statistic = *outline_.node(first).as<Statistic>();
    const Id x = outline_.node(first).args[0];
    const auto is_reduced = [&](int axis) { return (statistic.axes >> axis & 1U) != 0; };
    Dims shape = outline_.node(first).shape;
    std::vector<int> axes;
    for (const Grid::Cut& cut : tiling.grid.cuts) {
      axes.push_back(outline_.directions().axis_of(x, cut).value());
      if (is_reduced(axes.back())) shape[axes.back()] = cut.count;
    }
    std::vector<Place> parts(3);
    for (Place& part : parts)
      part = allocate(DType::float32, shape, dense_strides(shape, std::min(1, shape.size() - 1)));
    const auto job_of = [&](const Dims& position) {
      const Box box = outline_.directions().share(x, tiling.grid, position).value();
      Box slot = box;
      for (int axis = 0; axis < shape.size(); ++axis) {
        if (is_reduced(axis)) slot.set(axis, 0, 1);
      }
      for (int i = 0; i < position.size(); ++i) {
        if (is_reduced(axes[i])) slot.first[axes[i]] = position[i];
      }
      return Job{{{x, box}}, {{parts.data(), slot}, {&parts[1], slot}, {&parts[2], slot}}};
    };
    const auto ending = [&](Graph& part, const std::vector<Id>& results) {
      double weight = 1;
      for (int axis = 0; axis < shape.size(); ++axis) {
        if (is_reduced(axis))
          weight *= static_cast<double>(part[results[0]].shape[axis] * shape[axis]) /
                    static_cast<double>(graph_[x].shape[axis]);
      }
      const Id mean = part.statistic(results[0], Moment::mean, statistic.axes, statistic.group);
      const Id variance = part.statistic(results[0], Moment::variance, statistic.axes, statistic.group);
      const Dims kept = part[mean].shape;
      return std::vector{mean, variance,
                         part.view(part.constant(static_cast<float>(weight)), {}, kept, Box::whole(kept).first)};
    };
    append(kinds_of(tiling.grid, job_of, ending), tiling);
    combine(parts, statistic.axes, values);
  }

  void combine(const std::vector<Place>& parts, unsigned axes, const std::vector<int>& values) {
    Graph g;
    const auto input = [&](const Place& place) { return g.input(place.dtype, place.shape, place.strides); };
    const Id means = input(parts[0]), variances = input(parts[1]), weights = input(parts[2]);
    const auto average = [&](Id x) {
      return g.statistic(g.apply(Function::multiply, {x, weights}), Moment::mean, axes);
    };
    const Id mean = average(means), apart = g.apply(Function::subtract, {means, mean});
    const Id variance = average(g.apply(Function::add, {variances, g.apply(Function::multiply, {apart, apart})}));
    std::vector<Id> results;
    results.reserve(values.size());
    for (const int value : values)
      results.push_back(outline_.node(value).as<Statistic>()->moment == Moment::mean ? mean : variance);
    splice(std::move(g), {parts[0].buffer, parts[1].buffer, parts[2].buffer}, results, values);
  }

  const Outline& outline_;
  const Graph& graph_;
  std::vector<Place> homes_;
  std::vector<bool> stored_;
  Schedule schedule_;
};

}  // namespace

Schedule make_schedule(const Outline& outline, std::span<const Segment> segments) {
  Stages stages(outline);
  int begin = 0;
  for (const Segment& segment : segments) {
    stages.add(begin, segment);
    begin = segment.end;
  }
  return std::move(stages).result();
}

}  // namespace tilefold::graph
