// The quantised direct and im2col algorithms: matrix products with vectors along the output channels.
//
// The tile is channels-last. Where a pixel's channels do not fill whole words, a row of taps fills them together, so
// that a 7x7 layer of 3 channels takes 42 words rather than 49. im2col copies each position's whole window into one
// run.
#include "cpu/conv/int8/tiled.hpp"

namespace tilefold::cpu::int8 {
namespace {

class DirectKernel final : public WordKernel {
 public:
  DirectKernel(const Problem& problem, const Isa& isa, PhaseForm form, bool im2col)
      : DirectKernel(problem, isa, form, dot_for(problem, isa),
                     im2col ? Run::window : run_for(problem, dot_for(problem, isa))) {}

 private:
  DirectKernel(const Problem& problem, const Isa& isa, PhaseForm form, const ProductKernels& dot, Run run)
      : WordKernel(problem, isa, dot, form,
                   {.blocks = Pieces::even(problem.out_channels, kBlockChannels, isa.wide.lanes),
                    .panels = {isa.wide.lanes, dot.panel_vectors},
                    .fold = true,
                    .strided_window = true,
                    .in_slabs = false},
                   run, step_for(problem, dot, run)),
        operand_bytes_(kWordBytes / encoding_.per_word),
        pixel_bytes_(problem.in_channels * operand_bytes_) {
    if (pixel_bytes_ % (4 * kLineBytes) == 0) pixel_bytes_ += kLineBytes;
    for (const WordKind& kind : word_kinds_)
      matrix_pitch_ = std::max(matrix_pitch_, run == Run::window ? kind.depth * kWordBytes : 0);
  }

  static Run run_for(const Problem& problem, const ProductKernels& dot) {
    const bool fills_steps = problem.in_channels % (Encoding(problem, dot).per_word * dot.long_step) == 0;
    return !fills_steps && has_dense_rows(problem) ? Run::row : Run::tap;
  }

  // Long steps, unless padding the runs to them costs more than they save.
  static int64_t step_for(const Problem& problem, const ProductKernels& dot, Run run) {
    int64_t taps = 1;
    for (int i = run == Run::window ? 0 : run == Run::row ? 2 : kAxes; i < kAxes; ++i)
      taps *= ceil_div(problem.axes[i].kernel, problem.transposed ? problem.axes[i].stride : 1);
    const int64_t words = ceil_div(taps * problem.in_channels, Encoding(problem, dot).per_word);
    return 5 * round_up(words, dot.long_step) <= 6 * words ? dot.long_step : 1;
  }

  [[nodiscard]] Demand demand(const Index5& size) const override {
    constexpr double kPerCopiedRun = 3, kPerCopiedWord = 0.15, kPerCopy = 30;
    const double rows = real(positions_in(size)), pixels = halo_.pixels(size);
    const double filled = real(layout_.blocks.total) / real(layout_.blocks.count() * layout_.blocks.size);
    double cycles = finish_cycles(size, true);
    for (const WordKind& kind : word_kinds_) {
      const int64_t vectors = ceil_div(kind.phases * layout_.blocks.size, dot_.lanes);
      const double panels = real(ceil_div(vectors, dot_.panel_vectors));
      cycles += kind.count * panels * product_cycles(dot_, rows, real(vectors) / panels, real(kind.depth)) * filled;
      if (matrix_pitch_ > 0) cycles += kind.count * rows * real(kind.depth) * kPerCopiedWord;
    }
    if (matrix_pitch_ > 0) {
      const double runs = real(lowering_.taps) / real(std::ssize(lowering_.units));
      cycles += runs * rows * (kPerCopiedRun + kPerCopy / real(size[kX]));
    }
    cycles = cycles * real(size[kColumns]) + 2 * rows + groups_in(size) * load_cycles(size, given_.in_channels);
    const double row_bytes = encoding_.wide ? real(halo_.axis(2).extent(size[kX])) * real(pixel_bytes_) / 2 : 0;
    const double bytes =
        pixels * real(pixel_bytes_ + (encoding_.corrects ? kWordBytes : 0)) + row_bytes + rows * real(matrix_pitch_);
    return {cycles, bytes / kWordBytes, rows * real(unit_phases_ * layout_.blocks.size),
            groups_in(size) * pixels * real(given_.in_channels) / 2};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    prepare_words(size, matrix_pitch_ > 0 ? 0 : pixel_bytes_, kWordBytes, encoding_.wide ? pixel_bytes_ / 2 : 0,
                  scratch);
    tile_ = scratch.add<char>(size[kImages] * halo_.pitch()[kImages] * pixel_bytes_);
    matrix_ = scratch.add<char>(positions_in(size) * matrix_pitch_);
  }

  // One row of the matrix for each position.
  [[nodiscard]] const char* gather(const Work& work, const Product& product) const {
    const int64_t tap_bytes = given_.in_channels * operand_bytes_, count = work.box.size[kX];
    const int64_t* places = places_.data() + product.first_tap;
    const auto* tile = reinterpret_cast<const uint8_t*>(tile_.in(work.scratch));
    auto* line = reinterpret_cast<uint8_t*>(matrix_.in(work.scratch));
    Index5 lines = work.box.size;
    lines[kX] = 1;
    for_each_position(lines, position_pixels_, [&](int64_t pixel) {
      for (int64_t tap = 0, end = 1; tap < product.taps; tap = end++) {
        while (end < product.taps && tap_bytes == pixel_bytes_ && places[end] == places[end - 1] + 1) ++end;
        integers_.copy({tile + (pixel + places[tap]) * pixel_bytes_,
                        {position_pixels_[kX] * pixel_bytes_, 1},
                        line + tap * tap_bytes,
                        {matrix_pitch_, 1},
                        count,
                        (end - tap) * tap_bytes,
                        0});
      }
      line += count * matrix_pitch_;
    });
    return matrix_.in(work.scratch);
  }

  void compute(Work& work, const Column& column) const override {
    char* tile = tile_.in(work.scratch);
    if (work.staged < 0) {
      list_rows(work, pixel_bytes_);
      for (int64_t i = 0; matrix_pitch_ > 0 && i < positions_in(work.box.size); ++i)
        rows_.in(work.scratch)[i] = i * matrix_pitch_;
    }
    if (work.staged != column.group) {
      halo_.for_each_row(work.box, column.group * given_.in_channels, given_.in_channels,
                         [&](const Row& row, int64_t pixel) {
                           load_operands(work, row, pixel, tile + pixel * pixel_bytes_, pixel_bytes_ / operand_bytes_);
                         });
      work.staged = column.group;
    }
    compute_by_channels(work, column, dot_.multiply_panel, 0,
                        [&](const Product& product) { return matrix_pitch_ > 0 ? gather(work, product) : tile; });
  }

  int64_t operand_bytes_, pixel_bytes_;
  int64_t matrix_pitch_ = 0;  // bytes; 0 unless im2col
  ScratchLayout::Part<char> tile_, matrix_;
};

}  // namespace

Offer plan_direct(const Problem& problem, const Isa& isa, const Target& target) {
  return plan_words<DirectKernel>(problem, isa, target, false);
}

Offer plan_im2col(const Problem& problem, const Isa& isa, const Target& target) {
  return plan_words<DirectKernel>(problem, isa, target, true);
}

}  // namespace tilefold::cpu::int8
