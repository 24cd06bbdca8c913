#include "cpu/conv/int8/tiled.hpp"

#include <cstring>
#include <numeric>

#include "core/quantization.hpp"

namespace tilefold::cpu::int8 {
WordKernel::WordKernel(const Problem& problem, const Isa& isa, const ProductKernels& dot, PhaseForm form,
                       const Shape& shape, Run run, int64_t step_words)
    : TiledKernel(in_words(problem, dot), isa.floats, form, shape),
      given_(problem),
      integers_(*dot.integers),
      dot_(dot),
      encoding_(problem, dot),
      bytes_(given_, dot, encoding_),
      words_(given_, lowering_, layout_, encoding_, run, step_words) {
  const Quantized& q = problem.quant;
  fuses_ = is_8_bit(problem.y.dtype) && problem.y.channel_stride == 1 && problem.y.block == 0 &&
           q.rounding == Rounding::half_even && !encoding_.corrects;
  // A vector of folded phases must be one run of y.
  const bool folds_well =
      shape.blocks.total % dot_.lanes == 0 || (shape.blocks.count() == 1 && is_dense(problem.y, shape.blocks.total));
  for (const Product& product : lowering_.products) {
    fuses_ = fuses_ && (product.phases == 1 || folds_well);
    const int64_t depth = words_.depth(product);
    auto kind =
        std::ranges::find_if(word_kinds_, [&](WordKind k) { return k.phases == product.phases && k.depth == depth; });
    if (kind == word_kinds_.end()) kind = word_kinds_.insert(kind, {0, product.phases, depth});
    kind->count += 1 / real(std::ssize(lowering_.units));
  }
}

const char* WordKernel::cannot_run(const Problem& problem) {
  // Bounds the table of steps.
  constexpr double kMostTerms = 0x1p24;
  return real(problem.in_channels) * real(problem.taps()) > kMostTerms
             ? "needs at most 2^24 weights for each output channel"
             : nullptr;
}

bool WordKernel::has_dense_rows(const Problem& problem) {
  const Axis& x = problem.axes[2];
  return x.dilation == 1 && (problem.transposed || x.stride <= x.kernel);
}

Kernel::Needs WordKernel::needs() const {
  Needs needs = TiledKernel::needs();
  needs.packed_bytes = words_.bytes();
  needs.packed_format = cat(needs.packed_format, ":words:", static_cast<int>(dot_.operands), ':',
                            static_cast<int>(words_.run), ':', words_.step_words, ':', encoding_.x_zero_point);
  needs.detail.replace(0, std::strlen(isa_.name), dot_.name);
  return needs;
}

std::pair<int64_t, int64_t> WordKernel::inputs_of(const Column& column) const {
  return {column.group * given_.in_channels, given_.in_channels};
}

void WordKernel::prepare_words(const Index5& size, int64_t pixel_bytes, int64_t word_bytes, int64_t row_bytes,
                               ScratchLayout& scratch) {
  position_pixels_ = halo_.pitch();
  position_pixels_[kX] = halo_.axis(2).position_step();
  for (const Unit& unit : lowering_.units) {
    for (const Product& product : lowering_.products_of(unit)) {
      lowering_.for_each_tap(unit, product, [&](auto... taps) { places_.push_back(halo_.place(taps...)); });
      first_steps_.push_back(std::ssize(steps_));
      for (int64_t tap = 0, words = words_.run_words(product); tap < product.taps; tap += words_.run_taps(product)) {
        for (int64_t word = 0; word < words; word += words_.step_words)
          steps_.push_back(places_[product.first_tap + tap] * pixel_bytes + word * word_bytes);
      }
    }
  }
  rows_ = scratch.add<int64_t>(positions_in(size));
  y_rows_ = scratch.add<int64_t>(positions_in(size));
  sums_ = scratch.add<int32_t>(positions_in(size) * unit_phases_ * layout_.blocks.size);
  row_bytes_ = scratch.add<uint8_t>(halo_.pitch()[kY] * row_bytes);
  if (encoding_.corrects) pixel_sums_ = scratch.add<uint32_t>(size[kImages] * halo_.pitch()[kImages]);
}

void WordKernel::list_rows(const Work& work, int64_t pixel_bytes) const {
  int64_t *rows = rows_.in(work.scratch), *y_rows = y_rows_.in(work.scratch);
  for_each_position(work.box.size, position_pixels_, [&](int64_t pixel) { *rows++ = pixel * pixel_bytes; });
  if (fuses_) for_each_position(work.box.size, output_steps_, [&](int64_t offset) { *y_rows++ = offset; });
}

void WordKernel::load_operands(const Work& work, const Row& row, int64_t pixel, char* to, int64_t pitch) const {
  uint8_t* bytes = encoding_.wide ? row_bytes_.in(work.scratch) : reinterpret_cast<uint8_t*>(to);
  bytes_.load(work.io, work.args, row, bytes, pitch);
  if (encoding_.wide) integers_.widen(bytes, row.pixels * pitch, encoding_.x_zero_point, to);
  if (!encoding_.corrects) return;
  const uint32_t flip = encoding_.signed_inputs ? 128 : 0;
  for (int64_t i = 0; i < row.pixels; ++i, bytes += pitch) {
    pixel_sums_.in(work.scratch)[pixel + i] =
        std::accumulate(bytes, bytes + row.channels, -flip * static_cast<uint32_t>(row.channels),
                        [=](uint32_t sum, uint8_t byte) { return sum + static_cast<uint8_t>(byte ^ flip); });
  }
}

uint8_t* WordKernel::fused_output(const Work& work, const Column& column) const {
  if (!fuses_) return nullptr;
  const std::optional<int64_t> offset = output_offset(work, column);
  return offset ? static_cast<uint8_t*>(work.args.y) + *offset : nullptr;
}

void WordKernel::sum_product(Work& work, const Column& column, const Product& product,
                             void (*multiply)(const ProductArgs&), ProductArgs call, int64_t a_step, int64_t c_step,
                             uint8_t* y) const {
  const int64_t columns = product.phases * column.channels, step_words = words_.step_words;
  const int64_t steps = words_.depth(product) / step_words;
  const int64_t piece = steps * step_words <= 2 * kDepth ? steps : Pieces::even(steps, kDepth / step_words, 1).size;
  const int32_t* bias = words_.bias(work.args.packed, column.group, column.block, product);
  const float* multipliers = words_.tables(work.args.packed, column.group, column.block).multipliers;
  const int64_t* first_step = steps_.data() + first_steps_[&product - lowering_.products.data()];
  const auto* a = static_cast<const char*>(call.a);
  auto* c = static_cast<int32_t*>(call.c);
  const int32_t* b = bias + layout_.panels.padded(columns);
  call.long_steps = step_words > 1;
  Requantization output{y, y_rows_.in(work.scratch), {}, nullptr, bytes_.levels()};
  layout_.panels.for_each(columns, [&](int64_t first, int64_t count, int64_t width) {
    call.a = product.taps > 0 ? a + first * a_step : a;
    call.c = c + first * c_step;
    call.columns = count;
    output.multipliers = multipliers + first % column.channels;
    for (int64_t j = 0, at = first; y != nullptr && at < first + count; ++j, at += dot_.lanes)
      output.y_columns[j] = at / column.channels * given_.y.stride[2] + at % column.channels;
    int64_t done = 0;
    do {
      call.steps = first_step + done;
      call.depth = std::min(piece, steps - done);
      call.addend = done == 0 ? bias + first : call.c;
      call.addend_step = done == 0 ? 0 : call.c_step;
      done += call.depth;
      call.requantization = done == steps && y != nullptr ? &output : nullptr;
      const int64_t words = call.depth * step_words * width;
      call.b = b;
      b += words;
      call.lookahead = work.queue.take(words, reinterpret_cast<const float*>(b), streams_weights_ ? words : 0);
      multiply(call);
    } while (done < steps);
  });
}

void WordKernel::correct(const Work& work, const Column& column) const {
  const int32_t* zero_points = words_.tables(work.args.packed, column.group, column.block).zero_points;
  const uint32_t* pixel_sums = pixel_sums_.in(work.scratch);
  auto* sums = reinterpret_cast<uint32_t*>(sums_.in(work.scratch));
  for_each_position(work.box.size, position_pixels_, [&](int64_t pixel) {
    for (const Product& product : lowering_.products_of(column.unit)) {
      uint32_t inputs = 0;
      for (int64_t tap = 0; tap < product.taps; ++tap) inputs += pixel_sums[pixel + places_[product.first_tap + tap]];
      for (int64_t phase = 0; phase < product.phases; ++phase, sums += column.channels) {
        for (int64_t j = 0; j < column.channels; ++j) sums[j] -= inputs * zero_points[j];
      }
    }
  });
}

void WordKernel::finish(const Work& work, const Column& column) const {
  if (encoding_.corrects) correct(work, column);
  const ChannelTables tables = words_.tables(work.args.packed, column.group, column.block);
  int32_t* sums = sums_.in(work.scratch);
  if (!is_integer(given_.y.dtype)) {
    const int64_t pixels = positions_in(work.box.size) * column.unit.phases;
    return store_sums(work, column, bytes_.to_floats(sums, pixels, column.channels, tables), column.channels);
  }
  const int64_t line_pixels = work.box.size[kX] * column.unit.phases;
  for_each_output(work.box, column, [&](const Row& row, int64_t line, int64_t pixel) {
    bytes_.store_integers(work.io, work.args, row, sums + (line * line_pixels + pixel) * column.channels, tables);
  });
}

double WordKernel::load_cycles(const Index5& size, int64_t channels) const {
  constexpr double kPerRow = 90, kPerPixel = 1.5, kPerVector = 2.5, kPerTransposedByte = 0.25, kPerScatteredByte = 1.2;
  const HaloAxis& x = halo_.axis(2);
  const double length = real(x.extent(size[kX])) / real(x.segment_count(size[kX]));
  const double vectors = real(channels) / (kWordBytes * dot_.lanes);
  double per_pixel = (is_dense(given_.x, channels) ? 0 : kPerPixel) + vectors * kPerVector;
  if (given_.x.channel_stride != 1)
    per_pixel = real(channels) * (length >= 16 && channels >= 16 && x.source_step(size[kX]) == 1 ? kPerTransposedByte
                                                                                                 : kPerScatteredByte);
  if (encoding_.wide) per_pixel += 2 * vectors * kPerVector;
  return halo_.pixels(size) * (per_pixel + kPerRow / length);
}

double WordKernel::finish_cycles(const Index5& size, bool may_fuse) const {
  constexpr double kPerFusedVector = 3, kPerVector = 7, kPerRow = 70, kPerMovedByte = 0.4;
  const double outputs = real(positions_in(size)) * real(unit_phases_ * layout_.blocks.size);
  const double vectors = outputs / dot_.lanes * (dot_.lanes >= 16 ? 1 : 0.7);
  if (may_fuse && fuses_ && lowering_.form == PhaseForm::aligned) return vectors * kPerFusedVector;
  if (!is_integer(given_.y.dtype)) return vectors * kPerFusedVector + store_cycles(size, true);
  const double rows = real(positions_in(size)) / (unit_phases_ == lowering_.axes[2].out_step ? real(size[kX]) : 1);
  return vectors * kPerVector + rows * kPerRow + (given_.y.channel_stride == 1 ? 0 : outputs * kPerMovedByte);
}

}  // namespace tilefold::cpu::int8
