#include "graph/merging/fp8_inputs.hpp"

#include <algorithm>

#include "core/upsampling.hpp"
#include "core/views.hpp"
#include "graph/merging/places.hpp"

namespace tilefold::graph {

std::vector<Fp8Input> find_fp8_inputs(const Schedule& schedule) {
  const std::vector<std::vector<size_t>> uses = uses_of(schedule);
  std::vector<Fp8Input> found;
  for (size_t step = 0; step < schedule.steps.size(); ++step) {
    const auto* conv = std::get_if<ConvStep>(&schedule.steps[step]);
    if (conv == nullptr || conv->options.precision != Precision::fp8 || upsamples(conv->options) ||
        conv->options.input_activation.kind != ActivationKind::none)
      continue;
    const Place& x = conv->x;
    if (!is_private(schedule, x.buffer) || uses[x.buffer].size() != 2 || x.strides[1] != 1 || x.shape[1] > kLongestRow)
      continue;
    const size_t maker = uses[x.buffer][0];
    const auto* pass = std::get_if<Pass>(&schedule.steps[maker]);
    if (pass == nullptr || pass->moments || !runs_over(*pass, x) ||
        std::ranges::count(buffers_of(*conv), x.buffer) + std::ranges::count(buffers_of(*pass), x.buffer) != 2)
      continue;
    for (size_t store = 0; store < pass->stores.size(); ++store) {
      const std::optional<Place> place = place_of(*pass, pass->stores[store].access, x);
      if (place && place->buffer == x.buffer && lie_alike(*place, x) && place->alignment == kFullAlignment)
        found.push_back({maker, store, step});
    }
  }
  return found;
}

void take_fp8_input(Schedule& schedule, const Fp8Input& input) {
  std::get<Pass>(schedule.steps[input.pass]).stores[input.store].in_fp8 = true;
  std::get<ConvStep>(schedule.steps[input.conv]).x_in_fp8 = true;
}

}  // namespace tilefold::graph
