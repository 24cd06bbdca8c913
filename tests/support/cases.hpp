// Test cases: a layer, the shape of its input and the layout of each tensor, written out or drawn from a seed.
#pragma once

#include <random>
#include <vector>

#include "tilefold/plan.hpp"

namespace tilefold::testing {

enum class Layout {
  channels_first,
  channels_last,
  channel_slice,  ///< channels-last, within a buffer that has 8 more channels
  scrambled,      ///< axes in a seeded order, with gaps, and some reversed
};

enum class Residual { none, separate, in_place };

enum class Per { nothing, tensor, channel };

/// What a case has besides if its `dtype`, which is then x's, is int8 or uint8.
struct QuantizedCase {
  DType w_dtype = DType::int8;
  DType y_dtype = DType::int32;  ///< must agree with the scales in the options
  Per w_scale = Per::channel;    ///< unless the output is int32
  Per w_zero_point = Per::nothing;
  bool extreme = false;  ///< x and w hold only the ends of their ranges
  bool ties = false;     ///< values near the zero points and scales that are powers of two, so that halves are common
};

struct Case {
  Operator op = Operator::conv;
  Dims x{};
  Dims w{};
  ConvOptions options{};
  DType dtype = DType::float32;
  Layout x_layout = Layout::channels_last;
  Layout y_layout = Layout::channels_last;
  Layout w_layout = Layout::channels_first;
  Layout residual_layout = Layout::channels_last;
  bool bias = true;
  bool float32_bias = false;
  Residual residual = Residual::none;
  uint64_t seed = 0;
  QuantizedCase quant{};
  Per w_scale = Per::nothing;  ///< of a floating-point case
  int64_t c0 = 0, w_c0 = 0;    ///< set by `with_blocks`; x and w above stay the plain shapes
};

/// The case with NC1HWC0 or NDC1HWC0 activations of this C0, and FRACTAL_Z weights of `w_c0`; 0 leaves either plain.
/// Blocked activations are dense, but for a `channel_slice` of the blocks and `scrambled` ones.
Case with_blocks(Case c, int64_t c0, int64_t w_c0 = 0);

std::ostream& operator<<(std::ostream& out, const Case& c);

/// What `random_case` draws from. Repeating a value makes it likelier. int8 and uint8 give quantised cases.
struct CaseSpace {
  std::vector<DType> dtypes{DType::float32, DType::float32, DType::float16, DType::bfloat16};
  std::vector<Precision> float32_precisions{Precision::automatic};
  std::vector<Layout> layouts{Layout::channels_first, Layout::channels_last, Layout::channels_last,
                              Layout::channel_slice, Layout::scrambled};
  std::vector<int64_t> batches{1, 1, 2, 3};
  std::vector<int64_t> groups{1, 1, 1, 1, 2, 3, 8, 19};
  std::vector<int64_t> in_channels{1, 1, 2, 3, 8, 16, 21, 32, 40, 64, 96};  ///< per group
  std::vector<int64_t> out_channels{1, 1, 2, 3, 8, 16, 21, 32, 48, 64, 72};
  std::vector<int64_t> kernels{1, 2, 3, 3, 3, 4, 5, 7};
  std::vector<int64_t> strides{1, 1, 1, 2, 2, 3, 4};
  std::vector<int64_t> dilations{1, 1, 1, 1, 2, 3};
  std::vector<Per> w_scales{Per::nothing, Per::nothing, Per::nothing, Per::tensor,
                            Per::channel};      ///< of floating-point cases
  std::array<int64_t, 3> longest{300, 40, 12};  ///< input extent, by rank
  double most_flops = 2e7;                      ///< keeps the reference quick
  std::vector<int64_t> blocks{};                ///< if given, the C0 of activations, or 0
  std::vector<int64_t> weight_blocks{};         ///< the same for weights, which only a Plan can pack, not a bare Kernel
};

/// A valid case. Half of them have the same kernel, stride and dilation on every axis, as most real layers do.
Case random_case(uint64_t seed, const CaseSpace& space = {});

TensorDesc lay_out(DType dtype, const Dims& shape, Layout layout, Device device = {}, uint64_t seed = 0);

/// The case's tensors with null addresses, which is enough to plan with.
ConvTensors describe(const Case& c, Device device = {});

}  // namespace tilefold::testing
