// The C API of convolution and transposed convolution: single calls, layers, plans, streamers and gradients.
#include "tilefold/conv.hpp"
#include "c/bridge.hpp"
#include "tilefold/backward.hpp"
#include "tilefold/streamer.hpp"

using namespace tilefold;
using namespace tilefold::c;

struct tilefold_layer : Layer {};
struct tilefold_plan : Plan {};
struct tilefold_streamer : Streamer {};
struct tilefold_backward_plan : BackwardPlan {};

namespace {

// Which of a call's tensors a function reads.
enum Part { kWeights = 1, kActivations = 2, kAll = kWeights | kActivations };

ConvTensors tensors_of(const tilefold_conv_tensors* given, Part part) {
  const tilefold_conv_tensors t = read(&needed(given, "tensors"), "tensors");
  ConvTensors tensors;
  if ((part & kActivations) != 0) {
    tensors.x = view_of(t.x, "x");
    tensors.y = view_of(t.y, "y");
    tensors.residual = optional_view(t.residual, "residual");
  }
  if ((part & kWeights) != 0) {
    tensors.w = view_of(t.w, "w");
    tensors.bias = optional_view(t.bias, "bias");
    tensors.w_scale = optional_view(t.w_scale, "w_scale");
    tensors.w_zero_point = optional_view(t.w_zero_point, "w_zero_point");
  }
  return tensors;
}

BackwardTensors tensors_of(const tilefold_backward_tensors* given) {
  const tilefold_backward_tensors t = read(&needed(given, "tensors"), "tensors");
  return {view_of(t.x, "x"),
          view_of(t.w, "w"),
          view_of(t.dy, "dy"),
          optional_view(t.dx, "dx"),
          optional_view(t.dw, "dw"),
          optional_view(t.dbias, "dbias"),
          optional_view(t.dresidual, "dresidual"),
          optional_view(t.y, "y"),
          optional_view(t.preactivation, "preactivation")};
}

}  // namespace

tilefold_status tilefold_output_desc(int32_t op, const tilefold_tensor* x, const tilefold_tensor* w,
                                     const tilefold_conv_options* options, tilefold_tensor* y) {
  return guarded(
      [&] { write_desc(output_desc(operator_of(op), view_of(x, "x"), view_of(w, "w"), options_of(options)), y, "y"); });
}

tilefold_status tilefold_conv(int32_t op, const tilefold_conv_tensors* tensors, const tilefold_conv_options* options,
                              const tilefold_context* context) {
  return guarded([&] {
    const auto call = operator_of(op) == Operator::conv ? conv : conv_transpose;
    call(tensors_of(tensors, kAll), options_of(options), CallerContext(context));
  });
}

tilefold_status tilefold_layer_create(int32_t op, const tilefold_conv_tensors* weights,
                                      const tilefold_conv_options* options, const tilefold_context* context,
                                      tilefold_layer** layer) {
  return create(layer, [&] {
    return Layer(operator_of(op), tensors_of(weights, kWeights), options_of(options), CallerContext(context));
  });
}

void tilefold_layer_destroy(tilefold_layer* layer) { delete layer; }

tilefold_status tilefold_layer_output_desc(const tilefold_layer* layer, const tilefold_tensor* x, tilefold_tensor* y) {
  return guarded([&] { write_desc(needed(layer, "layer").output_desc(view_of(x, "x")), y, "y"); });
}

tilefold_status tilefold_layer_workspace_bytes(const tilefold_layer* layer, const tilefold_conv_tensors* tensors,
                                               const tilefold_context* context, size_t* bytes) {
  return guarded([&] {
    const ConvTensors t = tensors_of(tensors, kActivations);
    needed(bytes, "bytes") =
        needed(layer, "layer").plan(t.x, t.y, t.residual, CallerContext(context)).info().workspace_bytes;
  });
}

tilefold_status tilefold_layer_run(const tilefold_layer* layer, const tilefold_conv_tensors* tensors,
                                   tilefold_buffer workspace, const tilefold_context* context) {
  return guarded([&] {
    const ConvTensors t = tensors_of(tensors, kActivations);
    needed(layer, "layer").run(t.x, t.y, t.residual, CallerContext(context), buffer_of(workspace));
  });
}

tilefold_status tilefold_plan_create(int32_t op, const tilefold_conv_tensors* tensors,
                                     const tilefold_conv_options* options, const tilefold_context* context,
                                     tilefold_plan** plan) {
  return create(plan, [&] {
    return Plan(operator_of(op), tensors_of(tensors, kAll), options_of(options), CallerContext(context));
  });
}

void tilefold_plan_destroy(tilefold_plan* plan) { delete plan; }

tilefold_status tilefold_plan_get_info(const tilefold_plan* plan, tilefold_plan_info* info) {
  return guarded([&] {
    const AlgorithmInfo& own = needed(plan, "plan").info();
    write({0, own.packed_bytes, own.workspace_bytes, own.name.c_str(), own.packed_format.c_str()}, info, "info");
  });
}

tilefold_status tilefold_plan_compile(const tilefold_plan* plan) {
  return guarded([&] { needed(plan, "plan").compile(); });
}

tilefold_status tilefold_plan_pack(const tilefold_plan* plan, const tilefold_conv_tensors* tensors,
                                   tilefold_buffer packed, const tilefold_context* context) {
  return guarded(
      [&] { needed(plan, "plan").pack(tensors_of(tensors, kWeights), buffer_of(packed), CallerContext(context)); });
}

tilefold_status tilefold_plan_run(const tilefold_plan* plan, const tilefold_conv_tensors* tensors,
                                  tilefold_buffer packed, tilefold_buffer workspace, const tilefold_context* context) {
  return guarded([&] {
    needed(plan, "plan")
        .run(tensors_of(tensors, kActivations), buffer_of(packed), buffer_of(workspace), CallerContext(context));
  });
}

tilefold_status tilefold_streamer_create(const tilefold_layer* layer, tilefold_streamer** streamer) {
  return create(streamer, [&] { return Streamer(needed(layer, "layer")); });
}

void tilefold_streamer_destroy(tilefold_streamer* streamer) { delete streamer; }

tilefold_status tilefold_streamer_output_desc(const tilefold_streamer* streamer, const tilefold_tensor* x,
                                              const tilefold_tensor* residual, int32_t last, tilefold_tensor* y) {
  return guarded([&] {
    write_desc(
        needed(streamer, "streamer").output_desc(view_of(x, "x"), optional_view(residual, "residual"), last != 0), y,
        "y");
  });
}

tilefold_status tilefold_streamer_push(tilefold_streamer* streamer, const tilefold_conv_tensors* tensors,
                                       const tilefold_context* context) {
  return guarded([&] {
    const ConvTensors t = tensors_of(tensors, kActivations);
    needed(streamer, "streamer").push(t.x, t.y, t.residual, CallerContext(context));
  });
}

tilefold_status tilefold_streamer_flush(tilefold_streamer* streamer, const tilefold_conv_tensors* tensors,
                                        const tilefold_context* context) {
  return guarded([&] {
    const ConvTensors t = tensors_of(tensors, kActivations);
    needed(streamer, "streamer").flush(t.x, t.y, t.residual, CallerContext(context));
  });
}

tilefold_status tilefold_streamer_reset(tilefold_streamer* streamer) {
  return guarded([&] { needed(streamer, "streamer").reset(); });
}

tilefold_status tilefold_conv_backward(int32_t op, const tilefold_backward_tensors* tensors,
                                       const tilefold_conv_options* options, const tilefold_context* context) {
  return guarded([&] {
    const auto call = operator_of(op) == Operator::conv ? conv_backward : conv_transpose_backward;
    call(tensors_of(tensors), options_of(options), CallerContext(context));
  });
}

tilefold_status tilefold_backward_plan_create(int32_t op, const tilefold_backward_tensors* tensors,
                                              const tilefold_conv_options* options, const tilefold_context* context,
                                              tilefold_backward_plan** plan) {
  return create(plan, [&] {
    return BackwardPlan(operator_of(op), tensors_of(tensors), options_of(options), CallerContext(context));
  });
}

void tilefold_backward_plan_destroy(tilefold_backward_plan* plan) { delete plan; }

tilefold_status tilefold_backward_plan_workspace_bytes(const tilefold_backward_plan* plan, size_t* bytes) {
  return guarded([&] { needed(bytes, "bytes") = needed(plan, "plan").workspace_bytes(); });
}

tilefold_status tilefold_backward_plan_compile(const tilefold_backward_plan* plan) {
  return guarded([&] { needed(plan, "plan").compile(); });
}

tilefold_status tilefold_backward_plan_run(const tilefold_backward_plan* plan, const tilefold_backward_tensors* tensors,
                                           tilefold_buffer workspace, const tilefold_context* context) {
  return guarded([&] { needed(plan, "plan").run(tensors_of(tensors), buffer_of(workspace), CallerContext(context)); });
}
