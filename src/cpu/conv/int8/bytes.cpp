#include "cpu/conv/int8/bytes.hpp"

#include <array>
#include <cstring>
#include <numeric>

#include "core/quantization.hpp"

namespace tilefold::cpu::int8 {
namespace {

// How many of the row's channels, from the `done`th on, lie in one block of the tensor.
int64_t channels_in_block(const Operand& tensor, const Row& row, int64_t done) {
  const int64_t left = row.channels - done;
  return tensor.block == 0 ? left : std::min(left, tensor.block - (row.first_channel + done) % tensor.block);
}

// Whether a row of pixels with these channels is one run of the tensor.
bool is_dense(const Operand& tensor, int64_t channels) {
  return tensor.block == 0 && tensor.stride[2] == channels && (tensor.channel_stride == 1 || channels == 1);
}

}  // namespace

Bytes::Bytes(const Problem& problem, const Microkernels& isa, const ProductKernels& dot, Run run, int64_t step_words)
    : Format(problem, isa, dot,
             {Encoding(problem, dot).per_word, step_words, run, ChannelTables::kCount, 0, kLineFloats}),
      encoding(problem, dot),
      pixel_words_(ceil_div(problem.in_channels, encoding.per_word)) {}

std::string Bytes::name() const {
  return cat(":words:", static_cast<int>(dot.operands), ':', dot.column_words, ':', encoding.x_zero_point);
}

void Bytes::prepare(const PackedLayout& layout, const Lowering& lowering, const Halo& halo, const Index5& size,
                    ScratchLayout& scratch) {
  layout_ = &layout;
  lowering_ = &lowering;
  // The direct algorithm may pad each pixel by a cache line.
  if (encoding.wide) row_bytes_ = scratch.add<uint8_t>(halo.pitch()[kY] * (pixel_words_ + kLineFloats) * 2);
  row_words_ = scratch.add<char>(halo.pitch()[kY] * pixel_words_ * kWordBytes);
  if (!encoding.corrects) return;
  pixel_sums_ = scratch.add<uint32_t>(size[kImages] * halo.pitch()[kImages]);
  places_ = halo.places(lowering);
  position_pixels_ = halo.position_steps(1);
}

double Bytes::scratch_words(double pixels, double length) const {
  return length * real(pixel_words_ + (encoding.wide ? (pixel_words_ + kLineFloats + 1) / 2 : 0)) +
         (encoding.corrects ? pixels : 0);
}

void Bytes::load(const Work& work, const Row& row, int64_t pixel, char* to, Steps bytes) const {
  const bool in_planes = bytes.channel != kWordBytes;
  char* words = in_planes ? row_words_.in(work.scratch) : to;
  const int64_t pitch = (in_planes ? pixel_words_ * kWordBytes : bytes.pixel) / (encoding.wide ? 2 : 1);
  uint8_t* levels = encoding.wide ? row_bytes_.in(work.scratch) : reinterpret_cast<uint8_t*>(words);
  copy_row(work.io, work.args, row, levels, pitch);
  if (encoding.wide) dot.integers->widen(levels, row.pixels * pitch, encoding.x_zero_point, words);
  if (in_planes)
    move_words(isa, words, {pixel_words_, 1}, to, {1, bytes.channel / kWordBytes}, row.pixels, pixel_words_);
  if (!encoding.corrects) return;
  const uint32_t flip = encoding.signed_inputs ? 128 : 0;
  for (int64_t i = 0; i < row.pixels; ++i, levels += pitch) {
    pixel_sums_.in(work.scratch)[pixel + i] =
        std::accumulate(levels, levels + row.channels, -flip * static_cast<uint32_t>(row.channels),
                        [=](uint32_t sum, uint8_t byte) { return sum + static_cast<uint8_t>(byte ^ flip); });
  }
}

void Bytes::copy_row(const TensorIo& io, const RunArgs& args, const Row& row, uint8_t* to, int64_t pitch) const {
  const auto [first, count] = io.clip(row, &Axis::in);
  if (first > 0) std::memset(to, encoding.x_zero_point, first * pitch);
  if (const int64_t end = first + count; end < row.pixels)
    std::memset(to + end * pitch, encoding.x_zero_point, (row.pixels - end) * pitch);
  if (count == 0) return;
  const Operand& x = problem.x;
  const Index3 at{row.at[0], row.at[1], row.at[2] + first * row.step};
  CopyArgs call{nullptr, row_steps(x, count > 1 ? row.step : 1), to + first * pitch, {pitch, 1}, count,
                0,       static_cast<uint8_t>(encoding.x_shift)};
  for (int64_t done = 0; done < row.channels; done += call.channels, call.to += call.channels) {
    call.from = static_cast<const uint8_t*>(args.x) + x.offset(row.image, row.first_channel + done, at);
    call.channels = channels_in_block(x, row, done);
    dot.integers->copy(call);
  }
}

Levels Bytes::levels() const {
  const Quantized& q = problem.quant;
  return {static_cast<float>(q.low - q.y_zero_point), static_cast<float>(q.high - q.y_zero_point), q.y_zero_point};
}

ChannelTables Bytes::tables_of(const Work& work, const Column& column) const {
  return {static_cast<const float*>(work.args.packed) + layout_->offset(column.group, column.block), layout_->blocks};
}

bool Bytes::writes_y(Pieces blocks, const Product& product) const {
  const Operand& y = problem.y;
  // A vector of folded phases must be one run of y.
  return is_8_bit(y.dtype) && y.channel_stride == 1 && y.block == 0 && problem.quant.rounding == Rounding::half_even &&
         !encoding.corrects &&
         (product.phases == 1 || blocks.total % dot.lanes == 0 || (blocks.count() == 1 && is_dense(y, blocks.total)));
}

void Bytes::aim(const Work& work, const Column& column, int64_t first, char* y, const int64_t* y_rows,
                ProductArgs& call, Requantization& spare) const {
  spare = {reinterpret_cast<uint8_t*>(y),
           y_rows,
           {},
           tables_of(work, column).multipliers + first % column.channels,
           levels()};
  for (int64_t j = 0, at = first; at < first + call.columns; ++j, at += dot.lanes)
    spare.y_columns[j] = at / column.channels * problem.y.stride[2] + at % column.channels;
  call.requantization = &spare;
}

void Bytes::correct(const Work& work, const Column& column, const Output& output, uint32_t* sums) const {
  const int32_t* zero_points = tables_of(work, column).zero_points;
  const Index5& size = work.box.size;
  const Index3 line{output.line / size[kY] / size[kZ], output.line / size[kY] % size[kZ], output.line % size[kY]};
  const uint32_t* pixel_sums = pixel_sums_.in(work.scratch) + line_offset(line, position_pixels_) +
                               output.pixel / column.unit.phases * position_pixels_[kX];
  for (int64_t i = 0; i < output.row.pixels; i += column.unit.phases, pixel_sums += position_pixels_[kX]) {
    for (const Product& product : lowering_->products_of(column.unit)) {
      uint32_t inputs = 0;
      for (int64_t tap = 0; tap < product.taps; ++tap) inputs += pixel_sums[places_[product.first_tap + tap]];
      for (int64_t phase = 0; phase < product.phases; ++phase, sums += column.channels) {
        for (int64_t j = 0; j < column.channels; ++j) sums[j] -= inputs * zero_points[j];
      }
    }
  }
}

void Bytes::store(const Work& work, const Column& column, const Output& output, float* sums, int64_t /*pitch*/) const {
  if (encoding.corrects) correct(work, column, output, reinterpret_cast<uint32_t*>(sums));
  store_row(work.io, work.args, output.row, sums, tables_of(work, column));
}

void Bytes::store_row(const TensorIo& io, const RunArgs& args, const Row& row, float* words,
                      const ChannelTables& tables) const {
  auto* sums = reinterpret_cast<int32_t*>(words);
  if (is_integer(problem.y.dtype)) return store_integers(io, args, row, sums, tables);
  // Scaling in place writes whole vectors, and the sums of the next row must outlast that.
  const int64_t count = row.pixels * row.channels;
  std::array<char, kMostLanes * kWordBytes> after{};
  std::memcpy(after.data(), words + count, after.size());
  dot.integers->scale({sums, 0, sums, 0, 1, count, tables.multipliers, tables.bias, row.channels, {}, {}});
  io.store(row, words, {row.channels, 1});
  std::memcpy(words + count, after.data(), after.size());
}

void Bytes::store_integers(const TensorIo& io, const RunArgs& args, const Row& row, int32_t* sums,
                           const ChannelTables& tables) const {
  const auto [first, count] = io.clip(row, &Axis::out);
  if (count == 0) return;
  const Operand& y = problem.y;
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
             by_pixel = !dense && y.channel_stride == 1 && y.block == 0 && channels >= dot.lanes;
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
                          problem.quant.rounding};
  dot.integers->scale(scaling);
  for (int64_t done = 0, part = 0; scaling.to == sums && done < channels; done += part) {
    part = channels_in_block(y, row, done);
    dot.integers->copy({reinterpret_cast<const uint8_t*>(sums) + done,
                        {channels, 1},
                        bytes + start(done),
                        row_steps(y),
                        count,
                        part,
                        0});
  }
}

double Bytes::load_cycles(int64_t step, bool channels_last, double pixels, int64_t channels) const {
  constexpr double kPerRow = 90, kPerPixel = 1.5, kPerVector = 2.5, kPerTransposedByte = 0.25, kPerScatteredByte = 1.2;
  const double vectors = real(channels) / real(kWordBytes * dot.lanes);
  double per_pixel = (is_dense(problem.x, channels) ? 0 : kPerPixel) + vectors * kPerVector;
  if (problem.x.channel_stride != 1)
    per_pixel = real(channels) * (pixels >= 16 && channels >= 16 && step == 1 ? kPerTransposedByte : kPerScatteredByte);
  if (encoding.wide) per_pixel += 2 * vectors * kPerVector;
  return kPerRow + pixels * per_pixel +
         (channels_last ? 0 : move_cycles(isa.lanes, {pixel_words_, 1}, false, pixels, real(pixel_words_)));
}

double Bytes::store_cycles(bool /*channels_last*/, double pixels, int64_t channels) const {
  constexpr double kOverAiming = 7.0 / 3, kPerRow = 70, kPerMovedByte = 0.4;
  const double outputs = pixels * real(channels);
  if (!is_integer(problem.y.dtype)) return outputs * aim_cycles() + Format::store_cycles(true, pixels, channels);
  return kPerRow + outputs * (aim_cycles() * kOverAiming + (problem.y.channel_stride == 1 ? 0 : kPerMovedByte));
}

double Bytes::aim_cycles() const { return (dot.lanes >= 16 ? 3 : 2.1) / dot.lanes; }

}  // namespace tilefold::cpu::int8
