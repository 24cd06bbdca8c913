// The contract of every loader: map the coordinate, load, transform, mask.
//
// A load outside the image gives `padding_word`, as TMA's zero fill does for all but a quantised layer. The transform
// need not send 0 to 0, so the mask comes last: `prepare` for a value in registers, and for a stage that hardware has
// filled, a pass over its padding afterwards if MASKS. Constants: INPUT_ACTIVATION.
#pragma once

#include "cuda/device/element.cuh"

constexpr bool TRANSFORMS = INPUT_ACTIVATION != kNone;
constexpr bool MASKS = TRANSFORMS && INPUT_ACTIVATION != kRelu && INPUT_ACTIVATION != kLeakyRelu;

DEV u32 padding_word(const Tensors& t) { return QUANTIZED ? t.x_padding : 0; }

template <class Real>
DEV Real transform(const Tensors& t, Real value) {
  return activate<INPUT_ACTIVATION>(value, t.input_slope);
}

DEV float prepare(const Tensors& t, float value, bool inside) { return !MASKS || inside ? transform(t, value) : 0; }

// Both elements of a word of a 16-bit x.
DEV u32 transform_pair(const Tensors& t, u32 pair) {
  if constexpr (!TRANSFORMS) return pair;
  const Bits<4> bits = {pair};
  return narrow_pair<TYPE, false>(transform(t, widen<TYPE>(bits, 0)), transform(t, widen<TYPE>(bits, 1)));
}

// Transforms words of x in place, for a loader that has no time to widen 16-bit ones where it need not.
class WordTransform {
 public:
  DEV explicit WordTransform(const Tensors& t) : t(t) {
    if constexpr (SIZE == 2 && INPUT_ACTIVATION == kLeakyRelu) {
      // The number just below the slope's magnitude, and the rest. Both have its sign and are not 0, so an infinity
      // stays one.
      slope[0] = narrow_pair<TYPE, false>(t.input_slope, t.input_slope) - 0x10001;
      const float rest = t.input_slope - widen<TYPE>(Bits<4>{slope[0]}, 0);
      slope[1] = narrow_pair<TYPE, false>(rest, rest);
    }
  }

  DEV u32 operator()(u32 word) const {
#define RELU(type) asm("max.NaN." type " %0, %0, %1;" : "+r"(word) : "r"(0))
#define LEAKY(type)                                                                             \
  asm("{.reg .b32 below; min." type " below, %0, %3; max.NaN." type " %0, %0, %3; fma.rn." type \
      " %0, below, %2, %0; fma.rn." type " %0, below, %1, %0;}"                                 \
      : "+r"(word)                                                                              \
      : "r"(slope[0]), "r"(slope[1]), "r"(0))
    if constexpr (SIZE == 4) {
      word = narrow<kTFloat32>({transform(t, __uint_as_float(word))}).word[0];
    } else if constexpr (INPUT_ACTIVATION == kRelu) {
      if constexpr (TYPE == kFloat16) RELU("f16x2");
      if constexpr (TYPE == kBFloat16) RELU("bf16x2");
    } else if constexpr (INPUT_ACTIVATION == kLeakyRelu) {
      if constexpr (TYPE == kFloat16) LEAKY("f16x2");
      if constexpr (TYPE == kBFloat16) LEAKY("bf16x2");
    } else {
      word = transform_pair(t, word);
    }
#undef RELU
#undef LEAKY
    return word;
  }

 private:
  const Tensors& t;
  u32 slope[2] = {};
};
