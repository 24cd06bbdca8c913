#include "cpu/tile/tensor_io.hpp"

#include <cstring>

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

// Calls `visit(part, channel)` for each part of the row that lies in one block of the tensor, from channel `done` on.
template <class Visit>
void for_each_block(const Operand& tensor, const Row& row, int64_t done, Visit visit) {
  if (tensor.block == 0) return visit(row, 0);
  for (Row part = row; done < row.channels; done += part.channels) {
    part.first_channel = row.first_channel + done;
    part.channels = std::min(tensor.block - part.first_channel % tensor.block, row.channels - done);
    visit(part, done);
  }
}

// The row's leading channels that `load_blocks` or `store_blocks` can move.
int64_t block_vector_channels(const Operand& tensor, const Row& row, Steps tile, int64_t lanes) {
  const bool fits = tensor.block != 0 && tensor.channel_stride == 1 && tile.channel == 1 &&
                    ((tensor.block | row.first_channel) & (lanes / 2 - 1)) == 0;
  return fits ? row.channels & -lanes : 0;
}

Blocks blocks_from(const Operand& tensor, const Row& row) {
  return tensor.block == 0 ? Blocks{} : Blocks{tensor.block, row.first_channel % tensor.block, tensor.block_stride};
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
  return bytes_of(tensor) *
         tensor.offset(row.image, row.first_channel, {row.at[0], row.at[1], row.at[2] + pixel * row.step});
}

void TensorIo::load(const Row& row, float* tile, Steps steps) const {
  const Inside inside = clip(row, &Axis::in);
  const int64_t first = inside.first, count = inside.count;
  clear(tile, steps, first, row.channels);
  clear(tile + (first + count) * steps.pixel, steps, row.pixels - first - count, row.channels);
  if (count == 0) return;
  const Operand& x = problem_.x;
  const auto move = [&](const Row& part, int64_t channel, int64_t channels) -> LoadArgs {
    return {x.dtype,
            static_cast<const char*>(args_.x) + byte_offset(x, part, first),
            row_steps(x, count > 1 ? row.step : 1),
            tile + first * steps.pixel + channel * steps.channel,
            steps,
            count,
            channels,
            problem_.prologue.activation};
  };
  const int64_t whole = block_vector_channels(x, row, steps, isa_.lanes);
  if (whole > 0) isa_.load_blocks(move(row, 0, whole), blocks_from(x, row));
  for_each_block(x, row, whole,
                 [&](const Row& part, int64_t channel) { isa_.load(move(part, channel, part.channels)); });
}

void TensorIo::store(const Row& row, const float* tile, Steps steps) const {
  const Inside inside = clip(row, &Axis::out);
  const int64_t first = inside.first, count = inside.count;
  if (count == 0) return;
  const Problem& p = problem_;
  const int64_t step = count > 1 ? row.step : 1;
  const auto* residual = static_cast<const char*>(args_.residual);
  const auto move = [&](const Row& part, int64_t channel, int64_t channels) -> StoreArgs {
    return {p.y.dtype,
            tile + first * steps.pixel + channel * steps.channel,
            steps,
            static_cast<char*>(args_.y) + byte_offset(p.y, part, first),
            row_steps(p.y, step),
            residual != nullptr ? residual + byte_offset(p.residual, part, first) : nullptr,
            row_steps(p.residual, step),
            count,
            channels,
            p.epilogue.output_scale,
            p.epilogue.activation};
  };
  const bool residual_fits = residual == nullptr || p.residual.channel_stride == 1;
  const int64_t whole = residual_fits ? block_vector_channels(p.y, row, steps, isa_.lanes) : 0;
  if (whole > 0) isa_.store_blocks(move(row, 0, whole), blocks_from(p.y, row), blocks_from(p.residual, row));
  for_each_block(p.y, row, whole,
                 [&](const Row& part, int64_t channel) { isa_.store(move(part, channel, part.channels)); });
}

void TensorIo::expect(const Operand& tensor, const void* data, const Row& row, Inside inside, LineQueue& queue) const {
  if (inside.count == 0) return;
  for_each_block(tensor, row, 0, [&](const Row& part, int64_t) {
    queue.add(static_cast<const char*>(data) + byte_offset(tensor, part, inside.first), bytes_of(tensor),
              row_steps(tensor, inside.count > 1 ? row.step : 1), inside.count, part.channels);
  });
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
