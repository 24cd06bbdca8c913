#include "graph/step.hpp"

#include <algorithm>

#include "core/text.hpp"
#include "core/upsampling.hpp"
#include "core/views.hpp"

namespace tilefold::graph {
namespace {

void note(std::vector<std::string>& words, bool holds, std::string word) {
  if (holds && std::find(words.begin(), words.end(), word) == words.end()) words.push_back(std::move(word));
}

void describe_values(std::span<const Value> values, std::vector<std::string>& words) {
  for (const Value& value : values) {
    if (value.op != Value::Op::function) continue;
    const auto [function, activation] = value.pointwise;
    note(words, true, function == Function::activation ? cat(activation.kind) : "arithmetic");
  }
}

void describe_block(const ConvStep& step, std::vector<std::string>& words) {
  const ConvOptions& options = step.options;
  note(words, upsamples(options), "upsampling");
  note(words, options.input_activation.kind != ActivationKind::none, cat(options.input_activation.kind, " before"));
  note(words, step.scale || options.output_scale != 1, "scale");
  note(words, step.residual.has_value(), "residual");
  note(words, options.activation.kind != ActivationKind::none, cat(options.activation.kind));
  if (step.tail) describe_values(step.tail->values, words);
  note(words, step.tail && step.tail->beside, "two outputs");
}

void describe_pass(const Pass& pass, std::vector<std::string>& words) {
  note(words, pass.moments || pass.has_row_means(), "statistics");
  const auto maps = [](const Index& index) { return index.op != Index::Op::coordinate && index.op != Index::Op::sum; };
  note(words, std::any_of(pass.indices.begin(), pass.indices.end(), maps), "index map");
  describe_values(pass.values, words);
  note(words, std::ranges::any_of(pass.stores, &Store::in_fp8), "rounding to fp8");
  note(words, words.empty(), "copy");
}

template <class AnyStep, class Visit>
void visit_buffers(AnyStep& step, Visit visit) {
  if (auto* conv = std::get_if<ConvStep>(&step)) {
    visit(conv->x.buffer), visit(conv->w.buffer), visit(conv->y.buffer);
    for (auto* place : {&conv->bias, &conv->scale, &conv->residual}) {
      if (*place) visit((*place)->buffer);
    }
    if (!conv->tail) return;
    for (auto& vector : conv->tail->vectors) visit(vector.buffer);
    if (conv->tail->beside) visit(conv->tail->beside->buffer);
    return;
  }
  auto& pass = std::get<Pass>(step);
  for (auto& load : pass.loads) visit(load.buffer);
  for (auto& store : pass.stores) visit(store.access.buffer);
  if (pass.moments) visit(pass.moments->mean_buffer), visit(pass.moments->variance_buffer);
}

}  // namespace

void* address_of(const Place& place, uintptr_t buffer) {
  // NOLINTNEXTLINE(performance-no-int-to-ptr): while planning, a buffer's address is only its alignment
  return reinterpret_cast<void*>(buffer + place.offset * element_bytes(place.dtype));
}

TensorView stand_in(const Place& place, Device device) {
  // The buffer's address and the offset must not add up to an alignment that some other address of it would lack.
  const int64_t offset_bytes = place.offset * static_cast<int64_t>(element_bytes(place.dtype));
  const bool adds_up =
      place.alignment < kFullAlignment && offset_bytes % (2 * int64_t{place.alignment}) == place.alignment;
  TensorView view(address_of(place, adds_up ? kFullAlignment : place.alignment),
                  {place.dtype, place.shape, MemoryFormat::channels_first, device});
  view.strides = place.strides;
  return view;
}

std::string describe(const Step& step) {
  std::vector<std::string> words;
  if (const auto* conv = std::get_if<ConvStep>(&step)) describe_block(*conv, words);
  if (const auto* pass = std::get_if<Pass>(&step)) describe_pass(*pass, words);
  if (const auto* sweep = std::get_if<Sweep>(&step))
    words.push_back(cat(sweep->tiles, sweep->how == Tiles::side_by_side ? " tiles side by side" : " tiles"));
  std::string text;
  for (const std::string& word : words) text += text.empty() ? word : ", " + word;
  return text;
}

std::vector<int> buffers_of(const Step& step) {
  if (const auto* sweep = std::get_if<Sweep>(&step)) return sweep->buffers;
  std::vector<int> buffers;
  visit_buffers(step, [&](int buffer) { buffers.push_back(buffer); });
  return buffers;
}

void renumber(Step& step, std::span<const int> numbers) {
  visit_buffers(step, [&](int& buffer) { buffer = numbers[buffer]; });
}

}  // namespace tilefold::graph
