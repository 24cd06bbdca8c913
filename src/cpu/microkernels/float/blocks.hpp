// Loads and stores of blocked tensors, for tiles that have their channels together. Each vector is moved as two halves,
// so blocks of half a vector, such as float's 32 bytes under AVX-512, run at full width too.
#pragma once

#include "cpu/microkernels/float/moves.hpp"

namespace tilefold::cpu::kernels {

/// Steps through a tensor's channels, a vector at a time.
template <class Isa, DType kType>
class BlockCursor {
 public:
  using Tensor = Matrix<Isa, kType>;
  using Element = typename Tensor::Element;
  using Vec = typename Isa::Vec;

  BlockCursor(const void* data, Steps steps, Blocks blocks)
      : next_(static_cast<Element*>(const_cast<void*>(data))), pixel_step_(steps.pixel), blocks_(blocks) {}

  TILEFOLD_INLINE void advance() {
    low_ = take_half();
    high_ = take_half();
  }

  [[nodiscard]] TILEFOLD_INLINE Vec read(int64_t pixel) const {
    Half low, high;
    __builtin_memcpy(&low, low_ + pixel * pixel_step_, sizeof low);
    __builtin_memcpy(&high, high_ + pixel * pixel_step_, sizeof high);
    const auto both = join(low, high, std::make_integer_sequence<int, Isa::kLanes>());
    if constexpr (kType == DType::float32) {
      return both;
    } else {
      return kType == DType::float16 ? Isa::from_fp16(both) : Isa::from_bf16(both);
    }
  }

  TILEFOLD_INLINE void write(int64_t pixel, Vec value) const {
    constexpr std::make_integer_sequence<int, kHalf> kLanes;
    if constexpr (kType == DType::float32) {
      split(pixel, value, kLanes);
    } else {
      split(pixel, kType == DType::float16 ? Isa::to_fp16(value) : Isa::to_bf16(value), kLanes);
    }
  }

 private:
  static constexpr int kHalf = Isa::kLanes / 2;
  using Half = typename VectorOf<Element, kHalf>::Type;

  TILEFOLD_INLINE Element* take_half() {
    if (blocks_.first_lane == blocks_.lanes) next_ += blocks_.step - blocks_.lanes, blocks_.first_lane = 0;
    blocks_.first_lane += kHalf;
    return (next_ += kHalf) - kHalf;
  }

  template <int... kLane>
  TILEFOLD_INLINE static auto join(Half low, Half high, std::integer_sequence<int, kLane...> /*lanes*/) {
    return __builtin_shufflevector(low, high, kLane...);
  }

  template <class Whole, int... kLane>
  TILEFOLD_INLINE void split(int64_t pixel, Whole both, std::integer_sequence<int, kLane...> /*lanes*/) const {
    const Half low = __builtin_shufflevector(both, both, kLane...);
    const Half high = __builtin_shufflevector(both, both, (kHalf + kLane)...);
    __builtin_memcpy(low_ + pixel * pixel_step_, &low, sizeof low);
    __builtin_memcpy(high_ + pixel * pixel_step_, &high, sizeof high);
  }

  Element *next_, *low_ = nullptr, *high_ = nullptr;
  int64_t pixel_step_;
  Blocks blocks_;
};

template <class Isa, DType kType>
void load_blocks_as(const LoadArgs args, Blocks blocks) {
  BlockCursor<Isa, kType> from(args.source, args.source_steps, blocks);
  const Activator<Isa> activator(args.activation);
  const bool plain = args.activation.kind == ActivationKind::none;
  for (int64_t channel = 0; channel < args.channels; channel += Isa::kLanes) {
    from.advance();
    for (int64_t i = 0; i < args.pixels; ++i) {
      const auto value = from.read(i);
      Isa::store(args.tile + i * args.tile_steps.pixel + channel, plain ? value : activator(value));
    }
  }
}

template <class Isa, DType kType>
void store_blocks_as(const StoreArgs args, Blocks blocks, Blocks residual_blocks) {
  BlockCursor<Isa, kType> to(args.y, args.y_steps, blocks),
      residual(args.residual, args.residual_steps, residual_blocks);
  const Activator<Isa> activator(args.activation);
  const ActivationKind kind = args.activation.kind;
  const bool plain = args.residual == nullptr && args.scale == 1 && kind <= ActivationKind::clamp;
  const auto scale = Isa::broadcast(args.scale);
  const auto low = Isa::broadcast(kind == ActivationKind::none ? kUnbounded.low : args.activation.alpha);
  const auto high = Isa::broadcast(kind == ActivationKind::clamp ? args.activation.beta : kUnbounded.high);
  for (int64_t channel = 0; channel < args.channels; channel += Isa::kLanes) {
    const float* sums = args.tile + channel;
    to.advance();
    if (plain) {
      for (int64_t i = 0; i < args.pixels; ++i)
        to.write(i, Isa::within(Isa::load(sums + i * args.tile_steps.pixel), low, high));
      continue;
    }
    if (args.residual != nullptr) residual.advance();
    for (int64_t i = 0; i < args.pixels; ++i) {
      auto value = Isa::load(sums + i * args.tile_steps.pixel);
      if (args.residual != nullptr) value += residual.read(i);
      to.write(i, activator(value * scale));
    }
  }
}

template <class Isa>
void load_blocks(const LoadArgs& args, Blocks blocks) {
  if (args.dtype == DType::float32) return load_blocks_as<Isa, DType::float32>(args, blocks);
  if (args.dtype == DType::float16) return load_blocks_as<Isa, DType::float16>(args, blocks);
  load_blocks_as<Isa, DType::bfloat16>(args, blocks);
}

template <class Isa>
void store_blocks(const StoreArgs& args, Blocks blocks, Blocks residual) {
  if (args.dtype == DType::float32) return store_blocks_as<Isa, DType::float32>(args, blocks, residual);
  if (args.dtype == DType::float16) return store_blocks_as<Isa, DType::float16>(args, blocks, residual);
  store_blocks_as<Isa, DType::bfloat16>(args, blocks, residual);
}

}  // namespace tilefold::cpu::kernels
