#include "cpu/conv/int8/byte_io.hpp"

#include <cstring>

namespace tilefold::cpu::int8 {
namespace {

// How many of the row's channels, from the `done`th on, lie in one block of the tensor.
int64_t channels_in_block(const Operand& tensor, const Row& row, int64_t done) {
  const int64_t left = row.channels - done;
  return tensor.block == 0 ? left : std::min(left, tensor.block - (row.first_channel + done) % tensor.block);
}

}  // namespace

void ByteIo::load(const TensorIo& io, const RunArgs& args, const Row& row, uint8_t* to, int64_t pitch) const {
  const auto [first, count] = io.clip(row, &Axis::in);
  if (first > 0) std::memset(to, encoding_.x_zero_point, first * pitch);
  if (const int64_t end = first + count; end < row.pixels)
    std::memset(to + end * pitch, encoding_.x_zero_point, (row.pixels - end) * pitch);
  if (count == 0) return;
  const Operand& x = problem_.x;
  const Index3 at{row.at[0], row.at[1], row.at[2] + first * row.step};
  CopyArgs call{nullptr, row_steps(x, count > 1 ? row.step : 1), to + first * pitch, {pitch, 1}, count,
                0,       static_cast<uint8_t>(encoding_.x_shift)};
  for (int64_t done = 0; done < row.channels; done += call.channels, call.to += call.channels) {
    call.from = static_cast<const uint8_t*>(args.x) + x.offset(row.image, row.first_channel + done, at);
    call.channels = channels_in_block(x, row, done);
    integers_.copy(call);
  }
}

void ByteIo::store_integers(const TensorIo& io, const RunArgs& args, const Row& row, int32_t* sums,
                            const ChannelTables& tables) const {
  const auto [first, count] = io.clip(row, &Axis::out);
  if (count == 0) return;
  const Operand& y = problem_.y;
  const Index3 at{row.at[0], row.at[1], row.at[2] + first};
  const int64_t channels = row.channels;
  const auto start = [&](int64_t channel) { return y.offset(row.image, row.first_channel + channel, at); };
  sums += first * channels;
  if (y.dtype == DType::int32) {
    for (int64_t done = 0, part = 0; done < channels; done += part) {
      part = channels_in_block(y, row, done);
      int32_t* to = static_cast<int32_t*>(args.y) + start(done);
      for (int64_t i = 0; i < count; ++i) {
        for (int64_t j = 0; j < part; ++j) to[i * y.stride[2] + j * y.channel_stride] = sums[i * channels + done + j];
      }
    }
    return;
  }
  auto* bytes = static_cast<uint8_t*>(args.y);
  const bool dense = is_dense(y, channels),
             by_pixel = !dense && y.channel_stride == 1 && y.block == 0 && channels >= dot_.lanes;
  const ScaleArgs scaling{sums,
                          channels,
                          dense || by_pixel ? bytes + start(0) : static_cast<void*>(sums),
                          y.stride[2],
                          by_pixel ? count : 1,
                          by_pixel ? channels : count * channels,
                          tables.multipliers,
                          nullptr,
                          channels,
                          levels(),
                          problem_.quant.rounding};
  integers_.scale(scaling);
  for (int64_t done = 0, part = 0; scaling.to == sums && done < channels; done += part) {
    part = channels_in_block(y, row, done);
    integers_.copy({reinterpret_cast<const uint8_t*>(sums) + done,
                    {channels, 1},
                    bytes + start(done),
                    row_steps(y),
                    count,
                    part,
                    0});
  }
}

const float* ByteIo::to_floats(int32_t* sums, int64_t pixels, int64_t channels, const ChannelTables& tables) const {
  integers_.scale({sums, 0, sums, 0, 1, pixels * channels, tables.multipliers, tables.bias, channels, {}, {}});
  return reinterpret_cast<const float*>(sums);
}

}  // namespace tilefold::cpu::int8
