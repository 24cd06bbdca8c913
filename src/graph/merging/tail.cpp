#include "graph/merging/tail.hpp"

#include <algorithm>
#include <numeric>

#include "core/quantization.hpp"
#include "core/views.hpp"
#include "graph/merging/places.hpp"

namespace tilefold::graph {
namespace {

bool is_vector(const Place& place) {
  const auto stays = [&](int axis) { return axis == 1 || place.strides[axis] == 0; };
  return !is_integer(place.dtype) && std::ranges::all_of(box_axes(place), stays) &&
         (place.strides[1] == 0 || (place.strides[1] == 1 && place.alignment == kFullAlignment));
}

// With the pass's own output as `beside`.
std::optional<Tail> tail_of(const Pass& pass, const Place& y) {
  if (!runs_over(pass, y) || pass.moments || pass.stores.size() != 1) return std::nullopt;
  Tail tail{pass.values, pass.stores[0].value, {}, place_of(pass, pass.stores[0].access, y)};
  if (!tail.beside || tail.beside->dtype != y.dtype || tail.beside->strides[1] != 1 ||
      tail.beside->alignment != kFullAlignment)
    return std::nullopt;
  bool reads_y = false;
  for (Value& value : tail.values) {
    if (value.op == Value::Op::constant || value.op == Value::Op::function) continue;
    const std::optional<Place> place =
        value.op == Value::Op::load ? place_of(pass, pass.loads[value.source], y) : std::nullopt;
    if (!place || !(place->buffer == y.buffer ? lie_alike(*place, y) : is_vector(*place))) return std::nullopt;
    reads_y |= place->buffer == y.buffer;
    value.source = place->buffer == y.buffer ? kNone : static_cast<int>(tail.vectors.size());
    if (value.source != kNone) tail.vectors.push_back(*place);
  }
  return reads_y ? std::optional(std::move(tail)) : std::nullopt;
}

// The bytes in use during each step.
std::vector<int64_t> bytes_in_use(const Schedule& schedule, const std::vector<std::vector<size_t>>& uses) {
  std::vector<int64_t> changes(schedule.steps.size() + 1);
  for (int buffer = 0; buffer < std::ssize(uses); ++buffer) {
    if (uses[buffer].empty()) continue;
    changes[uses[buffer].front()] += schedule.buffer_bytes[buffer];
    if (is_private(schedule, buffer)) changes[uses[buffer].back() + 1] -= schedule.buffer_bytes[buffer];
  }
  std::partial_sum(changes.begin(), changes.end(), changes.begin());
  return changes;
}

}  // namespace

std::vector<TailOffer> find_tails(const Schedule& schedule) {
  const std::vector<std::vector<size_t>> uses = uses_of(schedule);
  std::vector<TailOffer> offers;
  for (size_t step = 0; step + 1 < schedule.steps.size(); ++step) {
    const auto* conv = std::get_if<ConvStep>(&schedule.steps[step]);
    const auto* pass = std::get_if<Pass>(&schedule.steps[step + 1]);
    if (conv == nullptr || pass == nullptr || conv->levels || conv->y.strides[1] != 1) continue;
    std::optional<Tail> tail = tail_of(*pass, conv->y);
    if (!tail || !tail->beside) continue;
    const Place result = *tail->beside;
    const auto holds_result = [&](const Place& vector) { return vector.buffer == result.buffer; };
    if (std::ranges::count(uses[result.buffer], step) > 0 || std::ranges::any_of(tail->vectors, holds_result)) continue;
    ConvStep merged = *conv;
    if (is_private(schedule, conv->y.buffer) && uses[conv->y.buffer].size() == 2) {
      merged.y = result;
      tail->beside.reset();
    } else if (result.strides != conv->y.strides) {
      continue;
    }
    merged.tail = std::move(tail);
    offers.push_back({step, std::move(merged)});
  }
  return offers;
}

void take_tails(Schedule& schedule, std::span<const TailOffer> offers) {
  const std::vector<std::vector<size_t>> uses = uses_of(schedule);
  const std::vector<int64_t> in_use = bytes_in_use(schedule, uses), &bytes = schedule.buffer_bytes;
  const int64_t peak = *std::ranges::max_element(in_use);
  const auto is_sweep = [&](size_t step) { return std::holds_alternative<Sweep>(schedule.steps[step]); };
  // A residual that dies here can take y's place, which makes room for the second output.
  const auto frees_residual = [&](const ConvStep& conv, size_t step) {
    if (!conv.residual || !lie_alike(*conv.residual, conv.y)) return false;
    const int from = conv.residual->buffer, to = conv.y.buffer;
    return is_private(schedule, from) && is_private(schedule, to) && bytes[from] == bytes[to] &&
           uses[from].back() == step && uses[to].front() == step && std::ranges::count(buffers_of(conv), from) == 1 &&
           std::ranges::none_of(uses[to], is_sweep);
  };
  std::vector<int> numbers(bytes.size());
  std::iota(numbers.begin(), numbers.end(), 0);
  std::vector<bool> gone(schedule.steps.size());
  for (const auto& [step, merged] : offers) {
    const int y = std::get<ConvStep>(schedule.steps[step]).y.buffer;
    const bool keeps_y = merged.tail && merged.tail->beside, in_place = keeps_y && frees_residual(merged, step);
    const int result = keeps_y ? merged.tail->beside->buffer : merged.y.buffer;
    const int64_t more = uses[result].front() > step ? bytes[result] : 0;
    if (in_use[step] + more - (keeps_y && !in_place ? 0 : bytes[y]) > peak) continue;
    if (in_place) numbers[y] = numbers[merged.residual->buffer];
    schedule.steps[step] = merged;
    gone[step + 1] = true;
  }
  std::vector<Step> steps;
  for (size_t step = 0; step < gone.size(); ++step) {
    if (!is_sweep(step)) renumber(schedule.steps[step], numbers);
    if (!gone[step]) steps.push_back(std::move(schedule.steps[step]));
  }
  schedule.steps = std::move(steps);
}

}  // namespace tilefold::graph
