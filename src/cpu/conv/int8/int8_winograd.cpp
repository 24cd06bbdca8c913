// Winograd's algorithm in integers, for instruction sets that multiply int16 anyway: the drivers of ../winograd, on
// words of two input channels.
//
// Every step is exact modulo 2^32, but each transformed axis may double the sums, which costs one of their bits. So it
// takes only layers whose sums cannot need those bits, whatever x and w hold.
#include <cstring>

#include "core/geometry.hpp"
#include "core/quantization.hpp"
#include "cpu/conv/int8/algorithms.hpp"
#include "cpu/conv/int8/bytes.hpp"
#include "cpu/conv/winograd/arithmetic.hpp"
#include "cpu/conv/winograd/scheme.hpp"

namespace tilefold::cpu::int8 {
namespace {

class Words final : public winograd::Arithmetic {
 public:
  Words(const Problem& layer, const Isa& both)
      : Arithmetic(layer, both.floats, dot_for(layer, both)),
        integers_(*dot.integers),
        bytes_(layer, isa, dot),
        blocks_(winograd::output_blocks(layer, dot.lanes)) {
    problem.in_channels = ceil_div(layer.in_channels, 2);
    exact = true;
    most_points = kMostIntegerPoints;
  }

  [[nodiscard]] Row in_channels(const Row& words) const override {
    Row row = words;
    const int64_t group = words.first_channel / problem.in_channels,
                  first = words.first_channel % problem.in_channels * 2;
    row.first_channel = group * given.in_channels + first;
    row.channels = std::min(2 * words.channels, given.in_channels - first);
    return row;
  }

  // The bytes go to the second half of their own place, and are widened from there. What lies past the last channel
  // meets a weight of zero.
  void load(const TensorIo& io, const RunArgs& args, const Row& row, float* tile, int64_t pitch) const override {
    const int64_t count = row.pixels * pitch * 2;
    uint8_t* bytes = reinterpret_cast<uint8_t*>(tile) + count;
    bytes_.copy_row(io, args, in_channels(row), bytes, pitch * 2);
    integers_.widen(bytes, count, bytes_.encoding.x_zero_point, reinterpret_cast<char*>(tile));
  }

  void store(const TensorIo& io, const RunArgs& args, const Row& row, float* line) const override {
    const int64_t group = row.first_channel / blocks_.total, block = row.first_channel % blocks_.total / blocks_.size;
    const ChannelTables tables(static_cast<const float*>(args.packed) + table_offset(group, block), blocks_);
    bytes_.store_row(io, args, row, line, tables);
  }

  void read_weights(const PackArgs& args, int64_t first_out, int64_t outs, int64_t first_in, int64_t ins,
                    float* to) const override {
    const int32_t lowest = lowest_of(given.w.dtype);
    const Index3 kernel = kernel_of(given);
    for (int64_t out = 0; out < outs; ++out) {
      const int64_t channel = first_out + out;
      const int32_t shift = lowest - zero_point_of(given, args, channel);
      const uint8_t* w =
          static_cast<const uint8_t*>(args.w) + given.w.offset(channel / blocks_.total, channel % blocks_.total, 0, {});
      float* next = to + out;
      for (int64_t in = 2 * first_in; in < 2 * (first_in + ins); in += 2) {
        for_each_index(kernel, [&](const Index3& tap) {
          const auto level = [&](int64_t i) {
            return static_cast<int16_t>(i < given.in_channels ? (w[given.w.offset(0, 0, i, tap)] ^ -lowest) + shift
                                                              : 0);
          };
          const std::array word{level(in), level(in + 1)};
          std::memcpy(next, word.data(), kWordBytes);
          next += outs;
        });
      }
    }
  }

  void read_bias(const PackArgs& args, int64_t first_out, int64_t outs, float* to) const override {
    const bool in_sums = given.w.has_bias && given.w.bias_dtype == DType::int32;
    for (int64_t i = 0; i < outs; ++i) {
      const int32_t bias = in_sums ? static_cast<const int32_t*>(args.bias)[(first_out + i) * given.w.bias_stride] : 0;
      std::memcpy(to + i, &bias, kWordBytes);
    }
  }

  [[nodiscard]] int64_t header_floats() const override { return table_offset(given.groups, 0); }

  void pack_header(const PackArgs& args) const override {
    for (int64_t group = 0; group < given.groups; ++group) {
      for (int64_t block = 0; block < blocks_.count(); ++block)
        ChannelTables::pack(given, bytes_.encoding, args, blocks_, group, block,
                            static_cast<float*>(args.packed) + table_offset(group, block));
    }
  }

 private:
  [[nodiscard]] int64_t table_offset(int64_t group, int64_t block) const {
    return (group * blocks_.count() + block) * ChannelTables::kCount * table_words(blocks_);
  }

  const IntegerKernels& integers_;
  Bytes bytes_;
  Pieces blocks_;
};

// The most terms that a sum may have, if it is to stay within int32 when every transformed axis doubles it.
int64_t most_terms(const Problem& problem) {
  const int32_t zero = problem.quant.x_zero_point;
  int64_t term = std::max(zero - lowest_of(problem.x.dtype), highest_of(problem.x.dtype) - zero);
  term *= problem.w.dtype == DType::int8 && !problem.quant.has_w_zero_point ? 128 : 255;
  for (int axis = 0; axis < kAxes; ++axis) term *= winograd::can_transform(problem, axis) ? 2 : 1;
  return std::numeric_limits<int32_t>::max() / term;
}

}  // namespace

Offer plan_winograd(const Problem& problem, const Isa& isa, const Target& target, int outputs) {
  if (dot_for(problem, isa).winograd == nullptr) return "is for instruction sets without a dot product of bytes";
  if (std::string reason = winograd::reason_to_decline(problem); !reason.empty()) return reason;
  if (terms_per_sum(problem) > most_terms(problem))
    return decline("needs at most ", most_terms(problem), " terms in a sum, to be exact");
  return winograd::plan(std::make_unique<const Words>(problem, isa), target, outputs);
}

}  // namespace tilefold::cpu::int8
