// A streamed call is an ordinary one on the backlog, with its padding written out as zeros.
#include "tilefold/streamer.hpp"

#include <algorithm>

#include "core/blocked.hpp"
#include "core/geometry.hpp"
#include "core/quantization.hpp"
#include "core/text.hpp"
#include "core/upsampling.hpp"
#include "core/views.hpp"
#include "dispatch/backlog.hpp"
#include "operators/layer_state.hpp"

namespace tilefold {
namespace {

// Gives the plain weights.
TensorDesc check_streamable(Operator op, const TensorDesc& given, const ConvOptions& options) {
  const TensorDesc w = plain_weights(op, given, options);
  require(w.shape.size() == 3, "w has shape ", w.shape, ", but a streamed layer has one spatial axis");
  if (is_integer(w.dtype)) fail(ErrorCode::invalid_type, "w is ", w.dtype, ", but a streamed layer is floating-point");
  require(options.layout == BlockedLayout::none, "layout is ", options.layout, ", but a streamed layer's is plain");
  return w;
}

}  // namespace

struct Streamer::State {
  explicit State(std::shared_ptr<Layer::State> shared)
      : layer(std::move(shared)),
        w(check_streamable(layer->op, layer->weights.w, layer->options)),
        in_channels(layer->op == Operator::conv ? w.shape[1] * layer->options.groups : w.shape[0]),
        out_channels(output_channels(layer->op, w.shape, layer->options)),
        timeline(layer->op, w.shape, layer->options),
        inputs(upsampling_scales(layer->options, 1)[2]) {}

  void check_chunk(const TensorDesc& chunk, const char* name, int64_t images, int64_t channels) const {
    check_desc(chunk, name);
    require(chunk.device == w.device, name, " is on ", chunk.device, ", but must be on w's device, ", w.device);
    check_working_type(chunk, name, w, layer->options);
    require(chunk.shape.size() == 3 && chunk.shape[1] == channels, name, " has shape ", chunk.shape, ", but needs (N, ",
            channels, ", length)");
    require(images < 0 || chunk.shape[0] == images, name, " has shape ", chunk.shape, ", but the signal's batch is ",
            images);
  }

  // Validates a call, and gives its outputs.
  [[nodiscard]] Span outputs_for(const TensorDesc& x, const std::optional<TensorDesc>& residual, bool last) const {
    check_chunk(x, "x", batch, in_channels);
    const int64_t length = inputs.length_with(x.shape[2]);
    const int64_t end = last ? timeline.total(length) : timeline.settled(length);
    if (residual) {
      require(batch < 0 || has_residual, "residual is given, but the signal's first chunk had none");
      check_chunk(*residual, "residual", x.shape[0], out_channels);
    } else if (batch < 0 || !has_residual) {
      return {emitted, end};
    }
    const int64_t added = residuals.length_with(residual ? residual->shape[2] : 0);
    require(!last || added == end, "residual has a length of ", added, " in all, but needs the whole output's, ", end);
    return {emitted, std::min(end, added)};
  }

  [[nodiscard]] TensorDesc output(int64_t images, int64_t length) const {
    return {working_type(w, layer->options), {images, out_channels, length}, MemoryFormat::channels_last, w.device};
  }

  void advance(const ConstTensorView& x, const TensorView& y, const std::optional<ConstTensorView>& residual, bool last,
               const Context& context) {
    const Span outputs = outputs_for(x, residual, last);
    check_chunk(y, "the output", x.shape[0], out_channels);
    require(y.shape[2] == outputs.length(), "the output has shape ", y.shape, ", but this chunk gives a length of ",
            outputs.length());
    check_address(x, "x");
    if (residual) check_address(*residual, "residual");

    Span read = timeline.inputs_of(outputs);
    if (outputs.length() == 0) read.end = read.begin;
    ConvTensors tensors = layer->tensors(inputs.stage(x, read, context), y, {});
    const bool adds = residual || (batch >= 0 && has_residual);
    if (adds)
      tensors.residual =
          residuals.stage(residual.value_or(ConstTensorView(nullptr, output(x.shape[0], 0))), outputs, context);
    if (outputs.length() > 0) {
      const ConvOptions options = timeline.options_for(outputs, layer->options);
      const Plan plan(layer->op, tensors, options, context);
      // Packed formats tell apart the plans of one set of options.
      const std::string variant = "streamed/" + std::to_string(options.padding.empty() ? 0 : options.padding[0]);
      layer->packed.run(plan, tensors, context, {variant}, workspace.at_least(w.device, plan.info().workspace_bytes));
    }

    inputs.commit();
    if (adds) residuals.commit();
    batch = x.shape[0];
    has_residual = adds;
    emitted = outputs.end;
  }

  const std::shared_ptr<Layer::State> layer;
  const TensorDesc w;
  const int64_t in_channels, out_channels;
  const Timeline timeline;
  Backlog inputs, residuals;
  Room workspace;
  int64_t batch = -1;  // until the first chunk
  bool has_residual = false;
  int64_t emitted = 0;
};

Streamer::Streamer(const Layer& layer) : state_(std::make_unique<State>(layer.state_)) {}
Streamer::Streamer(Streamer&&) noexcept = default;
Streamer& Streamer::operator=(Streamer&&) noexcept = default;
Streamer::~Streamer() = default;

TensorDesc Streamer::output_desc(const TensorDesc& x, const std::optional<TensorDesc>& residual, bool last) const {
  const int64_t length = state_->outputs_for(x, residual, last).length();
  return state_->output(x.shape[0], length);
}

void Streamer::push(const ConstTensorView& x, const TensorView& y, const std::optional<ConstTensorView>& residual,
                    const Context& context) {
  state_->advance(x, y, residual, false, context);
}

void Streamer::flush(const ConstTensorView& x, const TensorView& y, const std::optional<ConstTensorView>& residual,
                     const Context& context) {
  state_->advance(x, y, residual, true, context);
  reset();
}

void Streamer::reset() {
  state_->inputs.reset();
  state_->residuals.reset();
  state_->batch = -1;
  state_->emitted = 0;
}

}  // namespace tilefold
