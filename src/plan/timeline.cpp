#include "plan/timeline.hpp"

#include <algorithm>

#include "core/integer.hpp"
#include "core/text.hpp"

namespace tilefold {
namespace {

int64_t value_of(const Dims& option, int64_t fallback) { return option.empty() ? fallback : option[0]; }

}  // namespace

Timeline::Timeline(Operator op, const Dims& w_shape, const ConvOptions& options)
    : transposed_(op == Operator::conv_transpose),
      stride_(value_of(options.stride, 1)),
      window_((w_shape[2] - 1) * value_of(options.dilation, 1) + 1) {
  require(options.output_shape.empty(), "output_shape is ", options.output_shape,
          ", but a streamed layer's output has no fixed length");
  const int64_t extra = value_of(options.output_padding, 0);
  if (options.auto_pad == AutoPad::none) {
    pad_ = value_of(options.padding, 0);
    pad_end_ = value_of(options.padding_end, pad_) - extra;
    return;
  }
  require(transposed_ || stride_ == 1, "padding is \"same\" at stride ", stride_,
          ", which depends on the signal's length, but a streamed layer's must not");
  const int64_t both = std::max<int64_t>(window_ + extra - stride_, 0);
  pad_ = options.auto_pad == AutoPad::same_upper ? both / 2 : both - both / 2;
  pad_end_ = window_ - stride_ - pad_;
}

int64_t Timeline::total(int64_t inputs) const {
  if (inputs == 0) return 0;
  return std::max<int64_t>(transposed_ ? (inputs - 1) * stride_ + window_ - pad_ - pad_end_
                                       : floor_div(inputs + pad_ + pad_end_ - window_, stride_) + 1,
                           0);
}

int64_t Timeline::settled(int64_t inputs) const {
  const int64_t count = transposed_ ? inputs * stride_ - pad_ : floor_div(inputs + pad_ - window_, stride_) + 1;
  return std::clamp<int64_t>(count, 0, total(inputs));
}

Span Timeline::inputs_of(Span outputs) const {
  if (!transposed_) return {outputs.begin * stride_ - pad_, (outputs.end - 1) * stride_ - pad_ + window_};
  // The same history for every phase of the first output, so that the padding takes few values.
  return {(outputs.begin + pad_) / stride_ - (window_ - 1) / stride_, floor_div(outputs.end - 1 + pad_, stride_) + 1};
}

ConvOptions Timeline::options_for(Span outputs, ConvOptions options) const {
  options.auto_pad = AutoPad::none;
  options.padding = options.padding_end = options.output_padding = options.upsample = {};
  if (!transposed_) return options;
  const Span inputs = inputs_of(outputs);
  const int64_t beyond = (inputs.end - 1) * stride_ + window_ - (outputs.end + pad_);
  options.padding = {outputs.begin + pad_ - inputs.begin * stride_};
  options.padding_end = {std::max<int64_t>(beyond, 0)};
  options.output_padding = {std::max<int64_t>(-beyond, 0)};
  return options;
}

}  // namespace tilefold
