// The quantised depthwise algorithm: each lane is one output channel, and a word holds neighbouring pixels of its
// input.
//
// So one dot product serves up to four taps of a row, and a 3x3 filter takes 3 where float takes 9. With a channel
// multiplier, an input goes to several lanes as it is staged.
#include "cpu/conv/int8/tiled.hpp"

namespace tilefold::cpu::int8 {
namespace {

// No two lanes have the same inputs to sum, so weights with zero points are widened instead of corrected for.
const ProductKernels& lanewise_dot(const Problem& problem, const ProductKernels& usual, const Isa& isa) {
  return Encoding(problem, usual).corrects ? isa.wide : usual;
}

class DepthwiseKernel final : public WordKernel {
 public:
  DepthwiseKernel(const Problem& problem, const Isa& isa, PhaseForm form)
      : WordKernel(problem, isa, lanewise_dot(problem, dot_for(problem, isa), isa), form,
                   {.blocks = Pieces::even(problem.groups * problem.out_channels, kBlockChannels, isa.wide.lanes),
                    .panels = {isa.wide.lanes, 1},
                    .fold = false,
                    .strided_window = true,
                    .in_slabs = false},
                   has_dense_rows(problem) ? Run::row : Run::tap),
        vector_bytes_(isa.wide.lanes * kWordBytes),
        vectors_(ceil_div(layout_.blocks.size, isa.wide.lanes)) {}

 private:
  [[nodiscard]] std::pair<int64_t, int64_t> inputs_of(const Column& column) const override {
    const int64_t first = column.first_channel / given_.out_channels;
    return {first, (column.first_channel + column.channels - 1) / given_.out_channels + 1 - first};
  }

  [[nodiscard]] Demand demand(const Index5& size) const override {
    constexpr double kPerCall = 80, kPerSum = 5, kPerRolledVector = 4, kPerRoll = 20;
    const double rows = real(positions_in(size)), pixels = halo_.pixels(size), vectors = real(vectors_);
    const double row = real(halo_.axis(2).extent(size[kX]));
    const double blocks = std::max(1.0, real(size[kColumns]) / real(std::ssize(lowering_.units)));
    const int64_t inputs = ceil_div(layout_.blocks.size, given_.out_channels);
    double cycles = finish_cycles(size, true);
    for (const WordKind& kind : word_kinds_)
      cycles += kind.count * real(kind.phases) * vectors *
                (kPerCall + (rows + 3) * (kPerSum + 1.2 * real(kind.depth) * vector_cycles(dot_)));
    const double stage = load_cycles(size, inputs) + pixels * vectors * (kPerRolledVector + kPerRoll / row);
    return {cycles * real(size[kColumns]) + blocks * stage + 2 * rows,
            pixels * vectors * dot_.lanes + row * kBlockChannels / kWordBytes,
            rows * real(unit_phases_ * layout_.blocks.size), blocks * pixels * real(inputs) / 2};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    prepare_words(size, vector_bytes_, encoding_.per_word * vector_bytes_, kBlockChannels, scratch);
    plane_bytes_ = size[kImages] * halo_.pitch()[kImages] * vector_bytes_;
    tile_ = scratch.add<char>(vectors_ * plane_bytes_);
  }

  void stage(Work& work, const Column& column) const {
    const std::pair<int64_t, int64_t> inputs = inputs_of(column);
    const int64_t lanes = dot_.lanes, multiplier = given_.out_channels, pitch = inputs.second;
    // Each lane's input, counted from the block's first and from its vector's first.
    std::array<int32_t, kBlockChannels> sources{}, index{};
    for (int64_t j = 0; j < round_up(column.channels, lanes); ++j) {
      sources[j] = static_cast<int32_t>(multiplier == 1 ? j : (column.first_channel + j) / multiplier - inputs.first);
      index[j] = sources[j] - sources[j & -lanes];
    }
    uint8_t* bytes = row_bytes_.in(work.scratch);
    halo_.for_each_row(work.box, inputs.first, inputs.second, [&](const Row& row, int64_t pixel) {
      bytes_.load(work.io, work.args, row, bytes, pitch);
      char* to = tile_.in(work.scratch) + pixel * vector_bytes_;
      for (int64_t j = 0; j < column.channels; j += lanes, to += plane_bytes_)
        integers_.roll(
            {bytes + sources[j], pitch, multiplier > 1 ? &index[j] : nullptr, row.pixels, encoding_.x_zero_point, to});
    });
    work.staged = column.block;
  }

  void compute(Work& work, const Column& column) const override {
    if (work.staged < 0) list_rows(work, vector_bytes_);
    if (work.staged != column.block) stage(work, column);
    compute_by_channels(work, column, dot_.multiply_lanewise, plane_bytes_ / dot_.lanes,
                        [&](const Product&) { return tile_.in(work.scratch); });
  }

  int64_t vector_bytes_, vectors_, plane_bytes_ = 0;
  ScratchLayout::Part<char> tile_;
};

}  // namespace

Offer plan_depthwise(const Problem& problem, const Isa& isa, const Target& target) {
  if (problem.in_channels != 1) return "needs one input channel per group";
  return plan_words<DepthwiseKernel>(problem, isa, target);
}

}  // namespace tilefold::cpu::int8
