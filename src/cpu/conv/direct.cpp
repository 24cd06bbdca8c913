// The direct algorithm: an implicit matrix product with vectors along the output channels or, for few of those, the
// input channels.
//
// Floats are broadcast one at a time, so their staged tile simply keeps x's own order, channels-last or channels-first.
// Where no tap meets the padding and x is channels-last float already, nothing is staged at all. Narrower operands fill
// words along the channels, so their tile is channels-last. If a run is a whole window, as for the quantised im2col and
// for few channels of bfloat16, each position's window is then copied into one row of a matrix.
#include <numeric>

#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/tiled.hpp"
#include "cpu/microkernels/int8/contract.hpp"

namespace tilefold::cpu {
namespace {

// Output channels in a block: the widest panel of any instruction set, and four cache lines of each pixel of y.
constexpr int64_t kDirectBlockChannels = 64;

// A matrix unit's panel of bfloat16 is one cache line of y. With long sums a block gains nothing from a second panel,
// and more blocks let more threads have weights of their own.
Pieces blocks_for(const Format& format) {
  const Problem& p = format.problem;
  const ProductKernels& dot = format.dot;
  const bool narrow =
      dot.operands == Operands::bfloat16 && has_whole_tiles(dot) && p.in_channels * p.taps() > 4 * kLongestSum;
  return Pieces::even(p.out_channels, narrow ? int64_t{dot.lanes} * dot.panel_vectors : kDirectBlockChannels,
                      dot.lanes);
}

class DirectKernel final : public TiledKernel {
 public:
  DirectKernel(const std::shared_ptr<Format>& format, PhaseForm form)
      : TiledKernel(format, form,
                    {.blocks = blocks_for(*format),
                     .panels = {format->dot.lanes, format->dot.panel_vectors},
                     .fold = true,
                     .strided_window = true,
                     .in_slabs = true}),
        in_place_(can_read_in_place()),
        planar_(layout_.wording.per_word == 1 && is_planar(problem_.x)),
        // Integers may meet anything where their weights are padding. Floats need zeros there.
        pixel_bytes_(problem_.quantized() || layout_.wording.run == Run::window
                         ? problem_.in_channels * kWordBytes / layout_.wording.per_word
                         : layout_.wording.words(layout_.slabs.size) * kWordBytes) {
    may_be_late_ = !problem_.quantized() && !problem_.transposed && layout_.wording.run == Run::tap;
    if (pixel_bytes_ % kWordBytes == 0) pixel_bytes_ = spread_pitch(pixel_bytes_ / kWordBytes) * kWordBytes;
    for (const Kind& kind : kinds_)
      matrix_pitch_ = std::max(matrix_pitch_, layout_.wording.run == Run::window ? kind.depth * kWordBytes : 0);
  }

 private:
  [[nodiscard]] bool can_read_in_place() const {
    // Pixels a whole page apart would all fall into one set of the first-level cache, and those a power of two apart
    // into few. A block of rows comes back to a line of each of its pixels for every channel.
    constexpr int64_t kPageFloats = 1024, kWays = 8;
    const Operand& x = problem_.x;
    const int64_t sets = kPageFloats / std::max(std::gcd(x.stride[2], kPageFloats), kLineFloats);
    if (lowering_.axes[2].in_step > 1 && lowering_.most_taps * dot_.panel_rows > sets * kWays) return false;
    for (int i = 0; i < kAxes; ++i) {
      const LoweredAxis& axis = lowering_.axes[i];
      if (axis.min_offset < 0 || (axis.positions - 1) * axis.in_step + axis.max_offset >= problem_.axes[i].in)
        return false;
    }
    return reads_plainly(problem_) && problem_.in_channels % layout_.wording.step_words == 0 &&
           x.stride[2] * lowering_.axes[2].in_step % kPageFloats != 0;
  }

  [[nodiscard]] double slab_words(const Index5& size) const {
    const double pixels = halo_.pixels(size);
    return planar_ ? (pixels + 2 * kLineFloats) * real(layout_.slabs.size) : pixels * real(pixel_bytes_) / kWordBytes;
  }

  // All slabs stay staged if a second product will read them and they fit in the cache. Otherwise they take turns.
  [[nodiscard]] bool keeps_slabs(const Index5& size) const {
    const bool reread = size[kColumns] > 1 || lowering_.products.size() > lowering_.units.size();
    return layout_.slabs.count() == 1 ||
           (reread && slab_words(size) * real(layout_.slabs.count()) * kWordBytes <= cache_budget());
  }

  // What a tile of the microkernel may read past the last row.
  [[nodiscard]] int64_t overhang_bytes() const {
    if (dot_.tile_rows == 1) return 0;
    const LoweredAxis& x = lowering_.axes[2];
    return dot_.tile_rows * (matrix_pitch_ > 0 ? matrix_pitch_ : pixel_bytes_ * x.in_step);
  }

  // The rows that the microkernel multiplies. A tile of it goes on into the next line only where that lies on its grid.
  [[nodiscard]] double multiplied_rows(const Index5& size) const {
    const double rows = real(positions_in(size));
    if (!has_whole_tiles(dot_) || matrix_pitch_ > 0) return rows;
    const int64_t line = round_up(size[kX], dot_.tile_rows), pitch = halo_.axis(2).extent(size[kX]);
    const bool is_grid = lowering_.axes[2].in_step == 1 || pitch == size[kX];
    return rows / real(size[kX]) * real(is_grid ? std::min(line, pitch) : line);
  }

  [[nodiscard]] Demand demand(const Index5& size) const override {
    constexpr double kPerCopiedRun = 3, kPerCopiedWord = 0.15, kPerCopy = 30;
    const double rows = real(positions_in(size)), slabs = real(layout_.slabs.count());
    const double channels = real(layout_.blocks.total) / real(layout_.blocks.count());
    double cycles = store_cycles(size, true), products = 0;
    for (const Kind& kind : kinds_) {
      const int64_t vectors = ceil_div(kind.phases * layout_.blocks.size, dot_.lanes);
      const double panels = real(ceil_div(vectors, dot_.panel_vectors)), depth = real(kind.depth);
      cycles += kind.count * slabs * panels *
                product_cycles(dot_, multiplied_rows(size), real(vectors) / panels, depth / slabs) * channels /
                real(layout_.blocks.size);
      if (matrix_pitch_ > 0) cycles += kind.count * rows * depth * kPerCopiedWord;
      products += kind.depth > 0 ? kind.count : 0;
    }
    if (matrix_pitch_ > 0) {
      const double runs = real(lowering_.taps) / real(std::ssize(lowering_.units));
      cycles += runs * rows * (kPerCopiedRun + kPerCopy / real(size[kX]));
    }
    const bool keeps = keeps_slabs(size);
    const double stagings = keeps ? groups_in(size) : products * real(size[kColumns]);
    cycles = cycles * real(size[kColumns]) + 2 * rows;
    if (!in_place_) cycles += stagings * slabs * stage_cycles(size, !planar_, layout_.slabs.size);
    const double beside = (rows * real(matrix_pitch_) + real(overhang_bytes())) / kWordBytes;
    return {cycles, slab_words(size) * (keeps ? slabs : 1) + beside, rows * real(unit_phases_ * layout_.blocks.size),
            stagings * halo_.pixels(size) * real(problem_.in_channels)};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    const Operand& x = problem_.x;
    keeps_ = keeps_slabs(size);
    if (in_place_) {
      position_bytes_[kImages] = x.batch_stride * kWordBytes;
      for (int i = 0; i < kAxes; ++i) {
        const LoweredAxis& axis = lowering_.axes[i];
        position_bytes_[kZ + i] = axis.positions > 1 ? x.stride[i] * axis.in_step * kWordBytes : 0;
      }
      list_steps(lowering_.list_taps([&](auto... taps) { return x.offset(0, 0, {taps.offset...}); }),
                 {kWordBytes, kWordBytes});
      return prepare_rows(size, position_bytes_, scratch);
    }
    const int64_t pixels = size[kImages] * halo_.pitch()[kImages];
    tile_bytes_ = planar_ ? Steps{kWordBytes, spread_pitch(round_up(pixels, kLineFloats)) * kWordBytes}
                          : Steps{pixel_bytes_, kWordBytes};
    slab_bytes_ = planar_ ? layout_.slabs.size * tile_bytes_.channel : pixels * pixel_bytes_;
    position_bytes_ = halo_.position_steps(tile_bytes_.pixel);
    places_ = halo_.places(lowering_);
    list_steps(places_, matrix_pitch_ > 0 ? Steps{0, kWordBytes} : tile_bytes_);
    tile_ = scratch.add<char>(slab_bytes_ * (keeps_ ? layout_.slabs.count() : 1) +
                              (matrix_pitch_ > 0 ? 0 : overhang_bytes()));
    if (matrix_pitch_ == 0) return prepare_rows(size, position_bytes_, scratch);
    matrix_ = scratch.add<char>(positions_in(size) * matrix_pitch_ + overhang_bytes());
    matrix_bytes_[kX] = matrix_pitch_;
    for (int axis = kY; axis >= kImages; --axis) matrix_bytes_[axis] = matrix_bytes_[axis + 1] * size[axis + 1];
    prepare_rows(size, matrix_bytes_, scratch);
  }

  // Where the first position finds a slab of the group's inputs.
  const char* input(Work& work, int64_t group, int64_t slab) const {
    const int64_t channel = group * problem_.in_channels + slab * layout_.slabs.size;
    const bool is_staged = keeps_ && work.staged == group;
    if (channel + layout_.slabs.size >= (group + 1) * problem_.in_channels) work.staged = group;
    if (in_place_) {
      int64_t offset = channel * kWordBytes;
      for (int axis = kImages; axis <= kX; ++axis) offset += work.box.first[axis] * position_bytes_[axis];
      return static_cast<const char*>(work.args.x) + offset;
    }
    char* tile = tile_.in(work.scratch) + (keeps_ ? slab * slab_bytes_ : 0);
    if (is_staged) return tile;
    halo_.for_each_row(work.box, channel, layout_.slabs.size_of(slab), [&](const Row& row, int64_t pixel) {
      format_->load(work, row, pixel, tile + pixel * tile_bytes_.pixel, tile_bytes_);
    });
    return tile;
  }

  // One row of the matrix for each position.
  [[nodiscard]] const char* gather(const Work& work, const Product& product, const char* tile) const {
    const int64_t tap_bytes = problem_.in_channels * kWordBytes / layout_.wording.per_word;
    const int64_t* places = places_.data() + product.first_tap;
    const Index5& size = work.box.size;
    const int64_t used = product.taps * tap_bytes, padding = layout_.depth(index_of(product)) * kWordBytes - used;
    for_each_index({size[kImages], size[kZ], size[kY]}, [&](const Index3& at) {
      const auto* from = reinterpret_cast<const uint8_t*>(tile) + line_offset(at, position_bytes_);
      auto* to = reinterpret_cast<uint8_t*>(matrix_.in(work.scratch)) + line_offset(at, matrix_bytes_);
      for (int64_t tap = 0, end = 1; tap < product.taps; tap = end++) {
        while (end < product.taps && tap_bytes == pixel_bytes_ && places[end] == places[end - 1] + 1) ++end;
        dot_.integers->copy({from + places[tap] * pixel_bytes_,
                             {position_bytes_[kX], 1},
                             to + tap * tap_bytes,
                             {matrix_pitch_, 1},
                             size[kX],
                             (end - tap) * tap_bytes,
                             0});
      }
      static constexpr std::array<uint8_t, kLineBytes> kZeros{};
      if (!problem_.quantized() && padding > 0)
        dot_.integers->copy({kZeros.data(), {0, 1}, to + used, {matrix_pitch_, 1}, size[kX], padding, 0});
    });
    return matrix_.in(work.scratch);
  }

  void compute(Work& work, const Column& column) const override {
    compute_by_channels(work, column, 0, [&](const Product& product, int64_t slab) {
      const char* tile = input(work, column.group, slab);
      return matrix_pitch_ > 0 ? gather(work, product, tile) : tile;
    });
  }

  bool in_place_, planar_, keeps_ = false;
  int64_t pixel_bytes_, slab_bytes_ = 0;
  int64_t matrix_pitch_ = 0;  // bytes; 0 unless windows are copied
  Steps tile_bytes_{};
  Index5 position_bytes_{}, matrix_bytes_{};
  std::vector<int64_t> places_;
  ScratchLayout::Part<char> tile_, matrix_;
};

bool is_pointwise(const Axis& axis) {
  return axis.kernel == 1 && axis.stride == 1 && axis.pad == 0 && axis.in == axis.out;
}

}  // namespace

Offer plan_direct_in(const std::shared_ptr<Format>& format, const Target& target) {
  return TiledKernel::plan<DirectKernel>(format, target);
}

Offer plan_direct(const Problem& problem, const Microkernels& isa, const Target& target) {
  Offer wide = plan_direct_in(std::make_shared<Format>(problem, isa, isa.dot), target),
        thin = plan_dots(problem, isa, target);
  const auto seconds = [](const Offer& offer) {
    return offer.index() == 0 ? std::get<0>(offer)->needs().estimated_seconds : std::numeric_limits<double>::infinity();
  };
  return std::move(seconds(thin) < seconds(wide) ? thin : wide);
}

// A 1x1 layer has no geometry: its pixels are one long row, which makes it a plain matrix product.
Offer plan_pointwise(const Problem& problem, const Microkernels& isa, const Target& target) {
  if (!std::ranges::all_of(problem.axes, is_pointwise)) return "needs a kernel of 1, a stride of 1 and no padding";
  Problem flat = problem;
  for (Operand* tensor : {&flat.x, &flat.y, &flat.residual}) {
    int64_t step = 0, pixels = 1;
    for (int i = kAxes - 1; i >= 0; --i) {
      if (pixels == 1) step = tensor->stride[i];
      if (problem.axes[i].in > 1 && tensor->stride[i] != step * pixels)
        return "needs evenly spaced pixels in each image";
      pixels *= problem.axes[i].in;
    }
    tensor->stride = {0, 0, step};
  }
  flat.axes = {Axis{}, Axis{}, Axis{.in = problem.in_pixels(), .out = problem.in_pixels()}};
  return plan_direct(flat, isa, target);
}

}  // namespace tilefold::cpu
