// Winograd's transforms in integers, with up to four points. Those of inputs and weights work on int16, and those of
// outputs on sums.
//
// With four points the weights' matrix has halves, so it is doubled, and so are the outputs. Per axis an input grows at
// most twofold and a weight threefold, so 255 stays within int16 on all three axes.
#pragma once

#include "cpu/microkernels/int8/vector.hpp"

namespace tilefold::cpu::int8::kernels {

enum class Stage { input, weights, output };

template <Stage kStage, int kOutputs, int kTaps, class V>
TILEFOLD_INLINE void apply_matrix(const V* in, V* out) {
  if constexpr (kTaps == 1) {
    for (int p = 0; p < kOutputs; ++p) out[p] = in[kStage == Stage::weights ? 0 : p];
  } else if constexpr (kOutputs == 2 && kTaps == 2) {
    if constexpr (kStage == Stage::input) out[0] = in[0] - in[1], out[1] = in[1], out[2] = in[2] - in[1];
    if constexpr (kStage == Stage::weights) out[0] = in[0], out[1] = in[0] + in[1], out[2] = in[1];
    if constexpr (kStage == Stage::output) out[0] = in[0] + in[1], out[1] = in[1] + in[2];
  } else if constexpr (kStage == Stage::input) {
    out[0] = in[0] - in[2], out[1] = in[1] + in[2], out[2] = in[2] - in[1], out[3] = in[3] - in[1];
  } else if constexpr (kStage == Stage::weights) {
    const V even = kTaps == 3 ? in[0] + in[kTaps - 1] : in[0];
    out[0] = in[0] << 1, out[1] = even + in[1], out[2] = even - in[1], out[3] = in[kTaps - 1] << 1;
  } else {
    out[0] = in[0] + (in[1] + in[2]), out[1] = in[1] - in[2];
    if constexpr (kOutputs == 3) out[2] = in[1] + in[2];
    out[kOutputs - 1] += in[3];
  }
}

template <class Isa, Stage kStage, int kOutputs, int kTaps>
void transform(const TransformArgs& given) {
  using Bits = typename Isa::Bits;
  using V = std::conditional_t<kStage == Stage::output, Bits, typename Isa::Shorts>;
  constexpr int kPoints = kOutputs + kTaps - 1;
  constexpr int kIn = kStage == Stage::weights ? kTaps : kPoints, kOut = kStage == Stage::output ? kOutputs : kPoints;
  const TransformArgs args = given;
  for (int64_t i = 0; i < args.outer.count; ++i) {
    for (int64_t j = 0; j < args.inner.count; ++j) {
      int64_t from_at = i * args.outer.from_step + j * args.inner.from_step;
      int64_t to_at = i * args.outer.to_step + j * args.inner.to_step;
      for (int64_t k = 0; k < args.floats; k += Isa::kLanes, from_at += Isa::kLanes, to_at += Isa::kLanes) {
        V in[kIn], out[kOut];
        TILEFOLD_UNROLL
        for (int p = 0; p < kIn; ++p) in[p] = Isa::template fetch<V>(args.from[p] + from_at);
        apply_matrix<kStage, kOutputs, kTaps>(in, out);
        TILEFOLD_UNROLL
        for (int p = 0; p < kOut; ++p) {
          if constexpr (kStage == Stage::output) {
            if (args.bias != nullptr) {
              out[p] = Isa::template as<Bits>(Isa::template as<typename Isa::Ints>(out[p]) >> args.shift) +
                       Isa::template fetch<Bits>(args.bias + k);
            }
            if (k + Isa::kLanes > args.floats) {
              Isa::store_first_words(reinterpret_cast<int32_t*>(args.to[p] + to_at), out[p], args.floats - k);
              continue;
            }
          }
          Isa::put(args.to[p] + to_at, out[p]);
        }
      }
    }
  }
}

template <class Isa, int kOutputs, int kTaps>
constexpr Transforms kTransforms{transform<Isa, Stage::input, kOutputs, kTaps>,
                                 transform<Isa, Stage::weights, kOutputs, kTaps>,
                                 transform<Isa, Stage::output, kOutputs, kTaps>};

template <class Isa>
Transforms find_transforms(int outputs, int taps) {
  if (outputs == 1) return kTransforms<Isa, 1, 1>;
  if (outputs == 3) return taps == 1 ? kTransforms<Isa, 3, 1> : kTransforms<Isa, 3, 2>;
  return taps == 1 ? kTransforms<Isa, 2, 1> : taps == 2 ? kTransforms<Isa, 2, 2> : kTransforms<Isa, 2, 3>;
}

}  // namespace tilefold::cpu::int8::kernels
