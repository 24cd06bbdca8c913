// The quantised depthwise algorithm: each lane is one output channel, and a word holds neighbouring pixels of its
// input.
//
// So one dot product serves up to four taps of a row, and a 3x3 filter takes 3 where float takes 9. With a channel
// multiplier, an input goes to several lanes as it is staged.
#include "cpu/conv/int8/algorithms.hpp"
#include "cpu/conv/int8/bytes.hpp"
#include "cpu/conv/tiled.hpp"

namespace tilefold::cpu::int8 {
namespace {

// Output channels in a block: a cache line of each pixel of y.
constexpr int64_t kBlockChannels = 64;

class DepthwiseKernel final : public TiledKernel {
 public:
  DepthwiseKernel(const std::shared_ptr<Bytes>& bytes, PhaseForm form)
      : TiledKernel(bytes, form,
                    {.blocks = Pieces::even(bytes->problem.groups * bytes->problem.out_channels, kBlockChannels,
                                            bytes->dot.lanes),
                     .panels = {bytes->dot.lanes, 1},
                     .fold = false,
                     .strided_window = true,
                     .in_slabs = false}),
        bytes_(*bytes),
        vector_bytes_(dot_.lanes * kWordBytes),
        vectors_(ceil_div(layout_.blocks.size, dot_.lanes)) {}

 private:
  [[nodiscard]] Demand demand(const Index5& size) const override {
    constexpr double kPerCall = 80, kPerSum = 5, kPerRolledVector = 4, kPerRoll = 20;
    const double rows = real(positions_in(size)), pixels = halo_.pixels(size), vectors = real(vectors_);
    const double row = real(halo_.axis(2).extent(size[kX]));
    const double blocks = std::max(1.0, real(size[kColumns]) / real(std::ssize(lowering_.units)));
    const int64_t inputs = ceil_div(layout_.blocks.size, problem_.out_channels);
    double cycles = store_cycles(size, true);
    for (const Kind& kind : kinds_)
      cycles += kind.count * real(kind.phases) * vectors *
                (kPerCall + (rows + 3) * (kPerSum + 1.2 * real(kind.depth) * vector_cycles(dot_)));
    const double stage = stage_cycles(size, true, inputs) + pixels * vectors * (kPerRolledVector + kPerRoll / row);
    return {cycles * real(size[kColumns]) + blocks * stage + 2 * rows,
            pixels * vectors * dot_.lanes + row * kBlockChannels / kWordBytes,
            rows * real(unit_phases_ * layout_.blocks.size), blocks * pixels * real(inputs)};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    list_steps(halo_.places(lowering_), {vector_bytes_, bytes_.encoding.per_word * vector_bytes_});
    prepare_rows(size, halo_.position_steps(vector_bytes_), scratch);
    row_bytes_ = scratch.add<uint8_t>(halo_.pitch()[kY] * kBlockChannels);
    plane_bytes_ = size[kImages] * halo_.pitch()[kImages] * vector_bytes_;
    tile_ = scratch.add<char>(vectors_ * plane_bytes_);
  }

  void stage(Work& work, const Column& column) const {
    const std::pair<int64_t, int64_t> inputs = inputs_of(column);
    const int64_t lanes = dot_.lanes, multiplier = problem_.out_channels, pitch = inputs.second;
    // Each lane's input, counted from the block's first and from its vector's first.
    std::array<int32_t, kBlockChannels> sources{}, index{};
    for (int64_t j = 0; j < round_up(column.channels, lanes); ++j) {
      sources[j] = static_cast<int32_t>(multiplier == 1 ? j : (column.first_channel + j) / multiplier - inputs.first);
      index[j] = sources[j] - sources[j & -lanes];
    }
    uint8_t* bytes = row_bytes_.in(work.scratch);
    halo_.for_each_row(work.box, inputs.first, inputs.second, [&](const Row& row, int64_t pixel) {
      bytes_.copy_row(work.io, work.args, row, bytes, pitch);
      char* to = tile_.in(work.scratch) + pixel * vector_bytes_;
      for (int64_t j = 0; j < column.channels; j += lanes, to += plane_bytes_)
        dot_.integers->roll({bytes + sources[j], pitch, multiplier > 1 ? &index[j] : nullptr, row.pixels,
                             bytes_.encoding.x_zero_point, to});
    });
    work.staged = column.block;
  }

  void multiply(Work& /*work*/, ProductArgs& call, int64_t /*words*/) const override { dot_.multiply_lanewise(call); }

  void compute(Work& work, const Column& column) const override {
    compute_by_channels(work, column, plane_bytes_ / dot_.lanes, [&](const Product&, int64_t) {
      if (work.staged != column.block) stage(work, column);
      return tile_.in(work.scratch);
    });
  }

  const Bytes& bytes_;
  int64_t vector_bytes_, vectors_, plane_bytes_ = 0;
  ScratchLayout::Part<char> tile_;
  ScratchLayout::Part<uint8_t> row_bytes_;
};

}  // namespace

Offer plan_depthwise(const Problem& problem, const Isa& isa, const Target& target) {
  if (problem.in_channels != 1) return "needs one input channel per group";
  // No two lanes have the same inputs to sum, so weights with zero points are widened instead of corrected for.
  const ProductKernels& dot = Encoding(problem, dot_for(problem, isa)).corrects ? isa.wide : dot_for(problem, isa);
  const Run run = has_dense_rows(problem) ? Run::row : Run::tap;
  return TiledKernel::plan<DepthwiseKernel>(std::make_shared<Bytes>(problem, isa.floats, dot, run), target);
}

}  // namespace tilefold::cpu::int8
