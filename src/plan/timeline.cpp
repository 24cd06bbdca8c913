#include "plan/timeline.hpp"

#include <algorithm>

#include "core/geometry.hpp"
#include "core/integer.hpp"
#include "core/text.hpp"

namespace tilefold {

Timeline::Timeline(Operator op, const Dims& w_shape, const ConvOptions& options)
    : transposed_(op == Operator::conv_transpose),
      stride_(on_axis(options.stride, 0, 1)),
      window_((w_shape[2] - 1) * on_axis(options.dilation, 0, 1) + 1) {
  require(options.output_shape.empty(), "output_shape is ", options.output_shape,
          ", but a streamed layer's output has no fixed length");
  const int64_t extra = on_axis(options.output_padding, 0, 0);
  if (options.auto_pad == AutoPad::none) {
    pad_ = on_axis(options.padding, 0, 0);
    pad_end_ = on_axis(options.padding_end, 0, pad_) - extra;
    return;
  }
  require(transposed_ || stride_ == 1, "padding is \"same\" at stride ", stride_,
          ", which depends on the signal's length, but a streamed layer's must not");
  pad_ = begin_share(window_ + extra - stride_, options.auto_pad);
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
