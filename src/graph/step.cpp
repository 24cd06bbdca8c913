#include "graph/step.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "core/upsampling.hpp"

namespace tilefold::graph {
namespace {

void note(std::vector<std::string>& words, bool holds, std::string word) {
  if (holds && std::find(words.begin(), words.end(), word) == words.end()) words.push_back(std::move(word));
}

void describe_block(const ConvStep& step, std::vector<std::string>& words) {
  const ConvOptions& options = step.options;
  note(words, upsamples(options), "upsampling");
  note(words, options.input_activation.kind != ActivationKind::none, cat(options.input_activation.kind, " before"));
  note(words, step.scale || options.output_scale != 1, "scale");
  note(words, step.residual.has_value(), "residual");
  note(words, options.activation.kind != ActivationKind::none, cat(options.activation.kind));
}

void describe_pass(const Pass& pass, std::vector<std::string>& words) {
  note(words, pass.moments || pass.has_row_means(), "statistics");
  const auto maps = [](const Index& index) { return index.op != Index::Op::coordinate && index.op != Index::Op::sum; };
  note(words, std::any_of(pass.indices.begin(), pass.indices.end(), maps), "index map");
  for (const Value& value : pass.values) {
    if (value.op != Value::Op::function) continue;
    const auto [function, activation] = value.pointwise;
    note(words, true, function == Function::activation ? cat(activation.kind) : "arithmetic");
  }
  note(words, words.empty(), "copy");
}

}  // namespace

void* address_of(const Place& place, uintptr_t buffer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): while planning, a buffer's address is only its alignment
  return reinterpret_cast<void*>(buffer + place.offset * element_bytes(place.dtype));
}

TensorView stand_in(const Place& place, Device device) {
  TensorView view(address_of(place, place.alignment), {place.dtype, place.shape, MemoryFormat::channels_first, device});
  view.strides = place.strides;
  return view;
}

std::string describe(const Step& step) {
  std::vector<std::string> words;
  if (const auto* conv = std::get_if<ConvStep>(&step)) describe_block(*conv, words);
  if (const auto* pass = std::get_if<Pass>(&step)) describe_pass(*pass, words);
  std::string text;
  for (const std::string& word : words) text += text.empty() ? word : ", " + word;
  return text;
}

std::vector<int> buffers_of(const Step& step) {
  std::vector<int> buffers;
  if (const auto* conv = std::get_if<ConvStep>(&step)) {
    buffers = {conv->x.buffer, conv->w.buffer, conv->y.buffer};
    for (const std::optional<Place>* place : {&conv->bias, &conv->scale, &conv->residual}) {
      if (*place) buffers.push_back((*place)->buffer);
    }
    return buffers;
  }
  const Pass& pass = std::get<Pass>(step);
  for (const Access& load : pass.loads) buffers.push_back(load.buffer);
  for (const Store& store : pass.stores) buffers.push_back(store.access.buffer);
  if (pass.moments) buffers.insert(buffers.end(), {pass.moments->mean_buffer, pass.moments->variance_buffer});
  return buffers;
}

}  // namespace tilefold::graph
