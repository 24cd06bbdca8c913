// The quantised algorithm for thin layers, whose output channels would not fill a vector: vectors run along the pixels.
//
// The tile is a plane for each word of input channels. A transposed layer's phases along x are further columns that
// share each load, so a 3-channel output at stride 2 does 6 dot products per vector of input, and none on a zero.
#include "cpu/conv/int8/tiled.hpp"

namespace tilefold::cpu::int8 {
namespace {

// With more, the direct algorithm fills its vectors on every instruction set.
constexpr int64_t kMostChannels = 24;

class PlanarKernel final : public WordKernel {
 public:
  PlanarKernel(const Problem& problem, const Isa& isa, PhaseForm form)
      : WordKernel(problem, isa, dot_for(problem, isa), form,
                   {.blocks = {problem.out_channels, problem.out_channels},
                    .panels = {1, dot_for(problem, isa).planar_columns},
                    .fold = true,
                    .strided_window = false,
                    .in_slabs = false},
                   Run::tap),
        pixel_words_(problem_.in_channels) {}

 private:
  [[nodiscard]] int64_t line_vectors(const Index5& size) const { return ceil_div(size[kX], dot_.lanes); }
  [[nodiscard]] static int64_t lines_in(const Index5& size) { return positions_in(size) / size[kX]; }

  [[nodiscard]] Demand demand(const Index5& size) const override {
    constexpr double kPerCall = 80, kPerSum = 3, kPerUnalignedLoad = 1.6;
    const double vectors = real(lines_in(size)) * real(line_vectors(size)), pixels = halo_.pixels(size);
    const double columns = real(unit_phases_ * layout_.blocks.size), row = real(halo_.axis(2).extent(size[kX]));
    double cycles = finish_cycles(size, false) +
                    real(lines_in(size)) * move_cycles(isa_.lanes, {1, 2}, true, real(size[kX]), columns);
    for (const WordKind& kind : word_kinds_) {
      const double width = real(kind.phases * layout_.blocks.size);
      const double panels = real(ceil_div(kind.phases * layout_.blocks.size, dot_.planar_columns));
      const double step = (std::max(width, panels * kPerUnalignedLoad) + 0.3 * panels) * vector_cycles(dot_);
      cycles += kind.count * (panels * kPerCall + (vectors + 2) * (width * kPerSum + real(kind.depth) * step));
    }
    const double stage = load_cycles(size, given_.in_channels) +
                         pixels / row * move_cycles(isa_.lanes, {pixel_words_, 1}, false, row, real(pixel_words_));
    return {cycles * real(size[kColumns]) + groups_in(size) * stage,
            (pixels + 2 * row + 3 * kMostLanes) * real(pixel_words_) + (encoding_.corrects ? pixels : 0),
            (vectors * dot_.lanes + real(positions_in(size))) * columns,
            groups_in(size) * pixels * real(given_.in_channels) / 2};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    plane_words_ = spread_pitch(round_up(size[kImages] * halo_.pitch()[kImages], kMostLanes));
    prepare_words(size, kWordBytes, plane_words_ * kWordBytes, encoding_.wide ? 2 * pixel_words_ : 0, scratch);
    row_words_ = scratch.add<float>(halo_.pitch()[kY] * pixel_words_);
    tile_ = scratch.add<float>(plane_words_ * pixel_words_);
    planes_ =
        scratch.add<int32_t>(lines_in(size) * line_vectors(size) * dot_.lanes * unit_phases_ * layout_.blocks.size);
  }

  // The float loader moves any 32 bits unchanged.
  void transpose(const void* from, Steps from_steps, void* to, Steps to_steps, int64_t pixels, int64_t words) const {
    isa_.load({DType::float32, from, from_steps, static_cast<float*>(to), to_steps, pixels, words, {}});
  }

  void stage(Work& work, int64_t group) const {
    float *words = row_words_.in(work.scratch), *tile = tile_.in(work.scratch);
    halo_.for_each_row(work.box, group * given_.in_channels, given_.in_channels, [&](const Row& row, int64_t pixel) {
      load_operands(work, row, pixel, reinterpret_cast<char*>(words), pixel_words_ * encoding_.per_word);
      transpose(words, {pixel_words_, 1}, tile + pixel, {1, plane_words_}, row.pixels, pixel_words_);
    });
    work.staged = group;
  }

  void compute(Work& work, const Column& column) const override {
    const Index5& size = work.box.size;
    const int64_t lanes = dot_.lanes, line_words = line_vectors(size) * lanes;
    int64_t* rows = rows_.in(work.scratch);
    if (work.staged < 0) {
      Index5 vectors = size, steps = position_pixels_;
      vectors[kX] = line_vectors(size);
      steps[kX] = lanes;
      for_each_position(vectors, steps, [next = rows](int64_t pixel) mutable { *next++ = pixel * kWordBytes; });
    }
    if (work.staged != column.group) stage(work, column.group);
    int32_t* planes = planes_.in(work.scratch);
    ProductArgs call{};
    call.a = tile_.in(work.scratch);
    call.rows = rows;
    call.row_count = lines_in(size) * line_vectors(size);
    call.c_step = call.row_count * lanes;
    for (const Product& product : lowering_.products_of(column.unit)) {
      call.c = planes + (product.first_phase - column.unit.phase[2]) * column.channels * call.c_step;
      sum_product(work, column, product, dot_.multiply_planar, call, 0, call.c_step);
    }
    const int64_t columns = column.unit.phases * column.channels;
    for (int64_t line = 0; line < lines_in(size); ++line)
      transpose(planes + line * line_words, {1, call.c_step}, sums_.in(work.scratch) + line * size[kX] * columns,
                {columns, 1}, size[kX], columns);
    finish(work, column);
  }

  int64_t pixel_words_, plane_words_ = 0;
  ScratchLayout::Part<float> row_words_, tile_;
  ScratchLayout::Part<int32_t> planes_;
};

}  // namespace

Offer plan_planar(const Problem& problem, const Isa& isa, const Target& target) {
  if (problem.out_channels > kMostChannels)
    return decline("needs at most ", kMostChannels, " output channels per group");
  return plan_words<PlanarKernel>(problem, isa, target);
}

}  // namespace tilefold::cpu::int8
