#include "cpu/tensor_io.hpp"

#include <cstring>

#include "core/integer.hpp"

namespace tilefold::cpu {
namespace {

void clear(float* tile, Steps steps, int64_t pixels, int64_t channels) {
  if (pixels == 0) return;
  const bool by_channel = steps.channel == 1 && (steps.pixel != 1 || pixels == 1);
  int64_t runs = by_channel ? pixels : channels, length = by_channel ? channels : pixels;
  const int64_t step = by_channel ? steps.pixel : steps.channel;
  if (step == length) length *= runs, runs = 1;
  for (int64_t run = 0; run < runs; ++run) {
    if (length == 1) {
      tile[run * step] = 0;
    } else {
      std::memset(tile + run * step, 0, length * sizeof(float));
    }
  }
}

}  // namespace

TensorIo::Inside TensorIo::clip(const Row& row, int64_t Axis::*extent) const {
  for (int axis = 0; axis < 2; ++axis) {
    if (row.at[axis] < 0 || row.at[axis] >= problem_.axes[axis].*extent) return {0, 0};
  }
  const auto before = [&](int64_t x) {
    return std::clamp<int64_t>(row.step == 1 ? x - row.at[2] : ceil_div(x - row.at[2], row.step), 0, row.pixels);
  };
  const int64_t first = before(0);
  return {first, before(problem_.axes[2].*extent) - first};
}

int64_t TensorIo::byte_offset(const Operand& tensor, const Row& row, int64_t pixel) const {
  return bytes_ * tensor.offset(row.image, row.first_channel, {row.at[0], row.at[1], row.at[2] + pixel * row.step});
}

void TensorIo::load(const Row& row, float* tile, Steps steps) const {
  const auto [first, count] = clip(row, &Axis::in);
  clear(tile, steps, first, row.channels);
  clear(tile + (first + count) * steps.pixel, steps, row.pixels - first - count, row.channels);
  if (count == 0) return;
  const Operand& x = problem_.x;
  isa_.load({x.dtype, static_cast<const char*>(args_.x) + byte_offset(x, row, first),
             row_steps(x, count > 1 ? row.step : 1), tile + first * steps.pixel, steps, count, row.channels,
             problem_.epilogue.input_activation});
}

void TensorIo::store(const Row& row, const float* tile, Steps steps) const {
  const auto [first, count] = clip(row, &Axis::out);
  if (count == 0) return;
  const Problem& p = problem_;
  const int64_t step = count > 1 ? row.step : 1;
  const auto* residual = static_cast<const char*>(args_.residual);
  isa_.store({p.y.dtype, tile + first * steps.pixel, steps, static_cast<char*>(args_.y) + byte_offset(p.y, row, first),
              row_steps(p.y, step), residual != nullptr ? residual + byte_offset(p.residual, row, first) : nullptr,
              row_steps(p.residual, step), count, row.channels, p.epilogue.output_scale, p.epilogue.activation});
}

void TensorIo::expect(const Operand& tensor, const void* data, const Row& row, Inside inside, LineQueue& queue) const {
  if (inside.count == 0) return;
  queue.add(static_cast<const char*>(data) + byte_offset(tensor, row, inside.first), bytes_,
            row_steps(tensor, inside.count > 1 ? row.step : 1), inside.count, row.channels);
}

void TensorIo::expect_load(const Row& row, LineQueue& queue) const {
  expect(problem_.x, args_.x, row, clip(row, &Axis::in), queue);
}

void TensorIo::expect_store(const Row& row, LineQueue& queue) const {
  const Inside inside = clip(row, &Axis::out);
  expect(problem_.y, args_.y, row, inside, queue);
  if (args_.residual != nullptr && args_.residual != args_.y)
    expect(problem_.residual, args_.residual, row, inside, queue);
}

}  // namespace tilefold::cpu
