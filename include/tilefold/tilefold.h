/* The C API, for C99 and later and for other languages' bindings. docs/c.md is its manual.
 *
 * A struct that begins with `size` can grow: set that to its sizeof, and all else to 0 unless you mean otherwise. A
 * field of 0 is the default, and a null pointer is an absent tensor, default options or the default context. tilefold
 * keeps none of these pointers after a call. Constants keep their values in every release. */
#ifndef TILEFOLD_TILEFOLD_H
#define TILEFOLD_TILEFOLD_H

#include <stddef.h>
#include <stdint.h>

#ifdef __cplusplus
extern "C" {
#endif

/* ---- Errors and the process ---- */

typedef int32_t tilefold_status;
enum {
  TILEFOLD_OK = 0,
  TILEFOLD_INVALID_ARGUMENT = 1, /* a value breaks a rule; nothing was written */
  TILEFOLD_INVALID_TYPE = 2,     /* an element type does not fit; nothing was written */
  TILEFOLD_UNSUPPORTED = 3, /* the call is valid, but the pinned algorithm, the device or this version cannot run it */
  TILEFOLD_OUT_OF_MEMORY = 4,
  TILEFOLD_DEVICE_ERROR = 5, /* no usable GPU, driver or NVRTC, or one of them failed */
  TILEFOLD_SYSTEM_ERROR = 6  /* any other failure */
};

/* The message of this thread's latest failure, valid until its next one. Never null. */
const char* tilefold_last_error(void);
/* The library's own version, such as "0.1.0". */
const char* tilefold_version(void);
/* Sizes tilefold's own pool. */
tilefold_status tilefold_set_num_threads(int32_t count);
/* Follows this file of `tilefold tune` in place of the one in the cache folder. "" follows none. On Windows the
 * path is UTF-8. */
tilefold_status tilefold_set_tuning_file(const char* path);

/* ---- Tensors and contexts ---- */

enum {
  TILEFOLD_FLOAT32 = 0,
  TILEFOLD_FLOAT16 = 1,
  TILEFOLD_BFLOAT16 = 2,
  TILEFOLD_FLOAT64 = 3,
  TILEFOLD_INT8 = 4,
  TILEFOLD_UINT8 = 5,
  TILEFOLD_INT32 = 6
};
enum { TILEFOLD_CPU = 0, TILEFOLD_CUDA = 1 };
enum { TILEFOLD_CHANNELS_FIRST = 0, TILEFOLD_CHANNELS_LAST = 1 };

/* Extents, strides or a per-axis option. An option has no value for its default, one for all axes, or one for each. */
typedef struct tilefold_dims {
  int64_t count;
  int64_t values[8];
} tilefold_dims;

/* A view of memory that you own. Inputs are never written. */
typedef struct tilefold_tensor {
  size_t size;
  void* data; /* the address of element (0, 0, ...) */
  int32_t dtype;
  int32_t device_kind;
  int32_t device_index;
  int32_t format;        /* counts only where there are no strides */
  tilefold_dims shape;   /* (N, C, spatial...) in any format; weights are in PyTorch's order */
  tilefold_dims strides; /* in elements; none for a dense tensor */
} tilefold_tensor;

/* Memory on the tensors' device, for packed weights or workspace. Any alignment will do. */
typedef struct tilefold_buffer {
  void* data;
  size_t bytes;
} tilefold_buffer;

typedef void (*tilefold_job)(void* state, int index);

typedef struct tilefold_context {
  size_t size;
  void* stream; /* on CUDA: a cudaStream_t of the device's primary context */
  /* On the CPU, your own threads in place of tilefold's pool. It must call job(state, i) once for each i in [0, count),
   * in any order and on any threads, and return when all have ended. */
  void (*run)(void* executor, int count, tilefold_job job, void* state);
  void* executor;
  int64_t concurrency; /* with `run`: how many jobs can make progress at once */
} tilefold_context;

/* ---- Blocked layouts ---- */

enum {
  TILEFOLD_PLAIN = 0,
  TILEFOLD_NC1HWC0 = 1,
  TILEFOLD_NDC1HWC0 = 2,
  TILEFOLD_FRACTAL_Z = 3,
  TILEFOLD_FRACTAL_Z_3D = 4,
  TILEFOLD_FRACTAL_NZ = 5
};

/* Functions named _desc fill in all of their last argument but `size`, which you set, and `data`, which stays.
 * A `c0` of 0 stands for 32 bytes of elements. `groups` is 1 unless these are grouped FRACTAL_Z weights. */
tilefold_status tilefold_blocked_desc(const tilefold_tensor* plain, int32_t layout, int64_t c0, int64_t groups,
                                      tilefold_tensor* blocked);
tilefold_status tilefold_to_layout(const tilefold_tensor* plain, const tilefold_tensor* blocked, int32_t layout,
                                   int64_t groups, const tilefold_context* context);
tilefold_status tilefold_from_layout(const tilefold_tensor* blocked, const tilefold_tensor* plain, int32_t layout,
                                     int64_t groups, const tilefold_context* context);

/* ---- Convolution and transposed convolution, in floating point or 8 bits ---- */

enum { TILEFOLD_CONV = 0, TILEFOLD_CONV_TRANSPOSE = 1 };
enum { TILEFOLD_AUTO_PAD_NONE = 0, TILEFOLD_AUTO_PAD_SAME_UPPER = 1, TILEFOLD_AUTO_PAD_SAME_LOWER = 2 };
/* The least precision that products may have. Tensors take the one of their own type, which is the automatic one, and
 * float32 ones TF32 and MIXED (fp16 products) too. */
enum {
  TILEFOLD_PRECISION_AUTOMATIC = 0,
  TILEFOLD_PRECISION_FP32 = 1,
  TILEFOLD_PRECISION_TF32 = 2,
  TILEFOLD_PRECISION_MIXED = 3,
  TILEFOLD_PRECISION_FP16 = 4,
  TILEFOLD_PRECISION_BF16 = 5,
  TILEFOLD_PRECISION_FP64 = 6,
  TILEFOLD_PRECISION_INT8 = 7,
  TILEFOLD_PRECISION_FP8 = 8
};
enum { TILEFOLD_ROUND_HALF_EVEN = 0, TILEFOLD_ROUND_HALF_AWAY = 1 };
enum {
  TILEFOLD_NO_ACTIVATION = 0,
  TILEFOLD_RELU = 1,
  TILEFOLD_RELU6 = 2,
  TILEFOLD_CLAMP = 3,
  TILEFOLD_LEAKY_RELU = 4,
  TILEFOLD_SIGMOID = 5,
  TILEFOLD_TANH = 6,
  TILEFOLD_SILU = 7,
  TILEFOLD_GELU = 8,
  TILEFOLD_HARDSWISH = 9
};

typedef struct tilefold_activation {
  int32_t kind;
  float alpha; /* leaky_relu's slope, or clamp's lower bound */
  float beta;  /* clamp's upper bound */
} tilefold_activation;

/* y = activation(output_scale * (conv(input_activation(x), w) + bias + residual)) */
typedef struct tilefold_conv_options {
  size_t size;
  tilefold_dims stride;
  tilefold_dims padding; /* before each axis, and after it too unless `padding_end` is given */
  tilefold_dims padding_end;
  tilefold_dims dilation;
  tilefold_dims output_padding; /* transposed only */
  tilefold_dims output_shape;   /* transposed only: the spatial extents, from which the padding follows */
  tilefold_dims upsample;       /* not transposed: nearest upsampling of x by these factors comes first */
  int64_t groups;               /* 0 stands for 1 */
  int32_t auto_pad;
  int32_t precision;
  tilefold_activation input_activation;
  tilefold_activation activation;
  const float* output_scale;     /* null: 1 */
  const char* algorithm;         /* pins one by name */
  const size_t* workspace_limit; /* bytes; null: none */
  int32_t packs_every_call;      /* not 0: a plan's packed weights will serve one run, as in training */
  /* For 8-bit tensors. With no scales y is the int32 sums, with `x_scale` and `w_scale` it is floating-point, and with
   * `y_scale` too it has 8 bits. */
  int32_t rounding;
  int32_t x_zero_point;
  int32_t y_zero_point;
  const float* x_scale;
  const float* y_scale;
  /* For blocked tensors, which have the shapes of tilefold_blocked_desc. */
  int32_t layout; /* of x, y and the residual */
  int32_t weight_layout;
  tilefold_dims weight_shape; /* (Co, Ci/G, k...) of blocked weights, for either operator */
} tilefold_conv_options;

/* Floating-point tensors share a type, but the bias may also be float32. So may w beside 16-bit tensors if `precision`
 * names their type; packing may round it to that type. */
typedef struct tilefold_conv_tensors {
  size_t size;
  const tilefold_tensor* x;
  const tilefold_tensor* w;
  const tilefold_tensor* y;
  const tilefold_tensor* bias;
  const tilefold_tensor* residual;     /* may be y itself */
  const tilefold_tensor* w_scale;      /* float32: one value, or one per output channel */
  const tilefold_tensor* w_zero_point; /* the same in w's type */
} tilefold_conv_tensors;

tilefold_status tilefold_output_desc(int32_t op, const tilefold_tensor* x, const tilefold_tensor* w,
                                     const tilefold_conv_options* options, tilefold_tensor* y);

/* One call, which allocates and packs the weights each time. */
tilefold_status tilefold_conv(int32_t op, const tilefold_conv_tensors* tensors, const tilefold_conv_options* options,
                              const tilefold_context* context);

/* A _create function that fails sets its handle to null, and a _destroy function takes null. */

/* A copy of the weights, packed once, for inputs of any size. Many threads may run it at once. */
typedef struct tilefold_layer tilefold_layer;

/* Reads w, the bias, w_scale and w_zero_point. On CUDA it waits for the context's stream. */
tilefold_status tilefold_layer_create(int32_t op, const tilefold_conv_tensors* weights,
                                      const tilefold_conv_options* options, const tilefold_context* context,
                                      tilefold_layer** layer);
void tilefold_layer_destroy(tilefold_layer* layer);
tilefold_status tilefold_layer_output_desc(const tilefold_layer* layer, const tilefold_tensor* x, tilefold_tensor* y);
/* These two read x, y and the residual. With a null `workspace.data`, a run allocates its own. */
tilefold_status tilefold_layer_workspace_bytes(const tilefold_layer* layer, const tilefold_conv_tensors* tensors,
                                               const tilefold_context* context, size_t* bytes);
tilefold_status tilefold_layer_run(const tilefold_layer* layer, const tilefold_conv_tensors* tensors,
                                   tilefold_buffer workspace, const tilefold_context* context);

/* An algorithm for tensors of fixed shapes and strides, in memory that you own. Many threads may run it at once, with
 * a workspace each. Packing and running allocate nothing, never synchronise, and can be captured in a CUDA graph. */
typedef struct tilefold_plan tilefold_plan;

/* Its strings last as long as the plan. */
typedef struct tilefold_plan_info {
  size_t size;
  size_t packed_bytes;
  size_t workspace_bytes;
  const char* algorithm;
  const char* packed_format; /* plans of one layer that name the same format can share packed weights */
} tilefold_plan_info;

/* Reads no data. An address counts only for its alignment, and null stands for one aligned to 16 bytes. */
tilefold_status tilefold_plan_create(int32_t op, const tilefold_conv_tensors* tensors,
                                     const tilefold_conv_options* options, const tilefold_context* context,
                                     tilefold_plan** plan);
void tilefold_plan_destroy(tilefold_plan* plan);
tilefold_status tilefold_plan_get_info(const tilefold_plan* plan, tilefold_plan_info* info);
/* Compiles and loads the CUDA kernels now rather than at first use. */
tilefold_status tilefold_plan_compile(const tilefold_plan* plan);
/* Reads w, the bias, w_scale and w_zero_point. Packed weights cannot be moved or stored. */
tilefold_status tilefold_plan_pack(const tilefold_plan* plan, const tilefold_conv_tensors* tensors,
                                   tilefold_buffer packed, const tilefold_context* context);
/* Reads x and the residual, and writes y. */
tilefold_status tilefold_plan_run(const tilefold_plan* plan, const tilefold_conv_tensors* tensors,
                                  tilefold_buffer packed, tilefold_buffer workspace, const tilefold_context* context);

/* ---- Streaming ---- */

/* A 1D floating-point layer on a signal that arrives in chunks. The outputs of its pushes and its flush are together
 * the layer's output for the whole signal. It serves one thread at a time, and keeps the layer's weights alive. */
typedef struct tilefold_streamer tilefold_streamer;

tilefold_status tilefold_streamer_create(const tilefold_layer* layer, tilefold_streamer** streamer);
void tilefold_streamer_destroy(tilefold_streamer* streamer);
/* The output of the next push or, if `last` is not 0, of the flush. Its length may be 0. `residual` may be null. */
tilefold_status tilefold_streamer_output_desc(const tilefold_streamer* streamer, const tilefold_tensor* x,
                                              const tilefold_tensor* residual, int32_t last, tilefold_tensor* y);
/* These two read x and the residual, and write y. A flush takes the last chunk, which may be empty, and resets. */
tilefold_status tilefold_streamer_push(tilefold_streamer* streamer, const tilefold_conv_tensors* tensors,
                                       const tilefold_context* context);
tilefold_status tilefold_streamer_flush(tilefold_streamer* streamer, const tilefold_conv_tensors* tensors,
                                        const tilefold_context* context);
/* Drops the signal, to begin another. */
tilefold_status tilefold_streamer_reset(tilefold_streamer* streamer);

/* ---- Gradients ---- */

/* Each gradient that is given a place is written, not added to. Types are as above, and dw and dbias may be float32. */
typedef struct tilefold_backward_tensors {
  size_t size;
  const tilefold_tensor* x; /* its data is read only for dw or an input activation */
  const tilefold_tensor* w; /* its data is read only for dx */
  const tilefold_tensor* dy;
  const tilefold_tensor* dx;
  const tilefold_tensor* dw;
  const tilefold_tensor* dbias;
  const tilefold_tensor* dresidual;
  /* An activation needs one of these. silu, gelu, hardswish and leaky_relu with a negative slope need the second. */
  const tilefold_tensor* y;
  const tilefold_tensor* preactivation;
} tilefold_backward_tensors;

/* One call, which allocates its workspace. `op` and `options` are those of the forward call. */
tilefold_status tilefold_conv_backward(int32_t op, const tilefold_backward_tensors* tensors,
                                       const tilefold_conv_options* options, const tilefold_context* context);

/* The same in memory that you own, under the rules of a tilefold_plan. */
typedef struct tilefold_backward_plan tilefold_backward_plan;

tilefold_status tilefold_backward_plan_create(int32_t op, const tilefold_backward_tensors* tensors,
                                              const tilefold_conv_options* options, const tilefold_context* context,
                                              tilefold_backward_plan** plan);
void tilefold_backward_plan_destroy(tilefold_backward_plan* plan);
tilefold_status tilefold_backward_plan_workspace_bytes(const tilefold_backward_plan* plan, size_t* bytes);
tilefold_status tilefold_backward_plan_compile(const tilefold_backward_plan* plan);
tilefold_status tilefold_backward_plan_run(const tilefold_backward_plan* plan, const tilefold_backward_tensors* tensors,
                                           tilefold_buffer workspace, const tilefold_context* context);

/* ---- CARAFE ---- */

/* With x of [N, C, H, W], y is [N, C, H*S, W*S] and the mask is [N, G*K*K, H*S, W*S]. */
typedef struct tilefold_carafe_options {
  size_t size;
  int64_t kernel_size;   /* K; 0 stands for 5 */
  int64_t groups;        /* G; 0 stands for 1 */
  int64_t scale_factor;  /* S; 0 stands for 2 */
  int64_t logits;        /* not 0: the mask is an encoder's raw [N, G*K*K*S*S, H, W], before the shuffle and softmax */
  const char* algorithm; /* pins one by name */
} tilefold_carafe_options;

tilefold_status tilefold_carafe_output_desc(const tilefold_tensor* x, const tilefold_tensor* mask,
                                            const tilefold_carafe_options* options, tilefold_tensor* y);
tilefold_status tilefold_carafe(const tilefold_tensor* x, const tilefold_tensor* mask, const tilefold_tensor* y,
                                const tilefold_carafe_options* options, const tilefold_context* context);
/* Either of dx and dmask may be null. */
tilefold_status tilefold_carafe_backward(const tilefold_tensor* x, const tilefold_tensor* mask,
                                         const tilefold_tensor* dy, const tilefold_tensor* dx,
                                         const tilefold_tensor* dmask, const tilefold_carafe_options* options,
                                         const tilefold_context* context);

#ifdef __cplusplus
}
#endif

#endif
