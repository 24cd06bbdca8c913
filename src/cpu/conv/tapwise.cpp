// The tapwise algorithm, for thin outputs from many inputs: it sums over the channels first, and over the taps after.
//
// Each pixel of the tile is multiplied by the whole kernel, as in a 1x1 layer, giving a plane for each tap and output
// channel. So one aligned load serves a full panel of columns, where the planar algorithm needs a load for every tap.
// An output is then the sum of its taps' planes, each shifted by that tap's offset.
#include <cmath>

#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/planar.hpp"

namespace tilefold::cpu {
namespace {

// The planes of a tile share the cache, and an output's taps are one sum.
constexpr int64_t kMostPlanes = 256, kMostChannels = 8;
// Pixels that are staged and multiplied together, a slab of channels at a time, within the first-level cache.
constexpr int64_t kChunkPixels = 128, kSlabChannels = 48;

constexpr std::array<float, kMostPlanes> kZeros{};
constexpr auto kOnes = [] {
  std::array<float, kMostPlanes> ones{};
  ones.fill(1);
  return ones;
}();

// Sums start from a bias for each column or, if that is null, from what `c` holds.
ProductArgs planar_product(const float* a, int64_t vectors, const int64_t* steps, int64_t depth, const float* b,
                           int64_t columns, const float* bias, float* c, int64_t c_step, Lookahead lookahead = {}) {
  return {a, nullptr, vectors,  steps, depth, b, columns, bias != nullptr ? bias : c, bias != nullptr ? 0 : c_step,
          c, c_step,  lookahead};
}

// Packed: [group]: the bias, then [slab][panel][in][column], where the columns are (tap, output channel).
class TapwiseKernel final : public PlaneKernel {
 public:
  TapwiseKernel(const std::shared_ptr<Format>& format, PhaseForm form)
      : PlaneKernel(format, form),
        planes_(problem_.taps() * problem_.out_channels),
        slabs_(Pieces::even(problem_.in_channels, kSlabChannels, kLineFloats)),
        group_floats_(problem_.out_channels + problem_.in_channels * planes_) {
    prefetches_ = is_worth_prefetching(problem_);
  }

  [[nodiscard]] Needs needs() const override {
    Needs needs = TiledKernel::needs();
    needs.packed_bytes = problem_.groups * group_floats_ * sizeof(float);
    needs.packed_format = "tapwise:" + std::to_string(dot_.planar_columns);
    return needs;
  }

  void pack(const PackArgs& args) const override {
    const WeightReader reader(problem_, isa_, args);
    const int64_t outs = problem_.out_channels, count = slabs_.count();
    const double cycles = real(problem_.groups * group_floats_);
    run_evenly(*args.context.executor, problem_.groups * count, cycles, [&](int64_t task) {
      const int64_t group = task / count, first_in = task % count * slabs_.size, ins = slabs_.size_of(task % count);
      float* to = static_cast<float*>(args.packed) + group * group_floats_;
      if (first_in == 0) reader.read_bias(group * outs, outs, to);
      to += outs + first_in * planes_;
      std::array<float, kSlabChannels * kMostPlanes> buffer;  // NOLINT(*-member-init): filled as far as it is read
      reader.read(group * outs, outs, first_in, ins, {}, kernel_of(problem_), buffer.data());
      layout_.panels.for_each(planes_, [&](int64_t first, int64_t columns, int64_t) {
        copy_padded(isa_, buffer.data() + first, planes_, to + first * ins, columns, ins, columns, columns);
      });
    });
  }

 private:
  static constexpr int64_t kChunkPitch = kChunkPixels + kLineFloats;

  [[nodiscard]] Demand demand(const Index5& size) const override {
    const auto& own = rates().tapwise;
    const double pixels = halo_.pixels(size);
    if (pixels > kMaxScratchBytes) return {0, pixels, 0, 0};
    // Rows that lie in the padding are not multiplied.
    double live = real(size[kImages] * halo_.axis(2).extent(size[kX]));
    for (int i = 0; i < 2; ++i) live *= real(std::min(halo_.axis(i).extent(size[kZ + i]), problem_.axes[i].in));
    const double chunk = std::min<double>(live, kChunkPixels), slabs = real(slabs_.count());
    const double panels = real(ceil_div(planes_, dot_.planar_columns));
    const double products =
        live / chunk * slabs * panels *
        product_cycles(dot_, std::ceil(chunk / isa_.lanes), real(planes_) / panels, real(slabs_.total) / slabs);
    const double slices = real(size[kImages] * size[kZ]), unit_columns = real(unit_phases_ * problem_.out_channels);
    const double vectors = real(slice_vectors(size, halo_.axis(2).extent(size[kX])));
    const double shifted = real(planes_) / real(std::ssize(lowering_.units)) + unit_columns;
    const double sums =
        slices * (unit_columns * own.call + vectors * shifted * own.per_shifted_vector * vector_cycles(dot_));
    const double stage = slabs * stage_cycles(size, false, slabs_.size) * live / pixels;
    return {groups_in(size) * (products + stage) + real(size[kColumns]) * (sums + plane_store_cycles(size)),
            (pixels + 3 * kLineFloats) * real(planes_) + kChunkPitch * kSlabChannels,
            slices * vectors * isa_.lanes * unit_columns, groups_in(size) * live * real(problem_.in_channels)};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    prepare_sums(size, scratch);
    plane_ = spread_pitch(round_up(size[kImages] * halo_.pitch()[kImages], kLineFloats) + kLineFloats);
    for (int64_t in = 0; in < slabs_.size; ++in) chunk_steps_[in] = in * kChunkPitch;
    steps_ = lowering_.list_taps([&](const Tap& z, const Tap& y, const Tap& x) {
      const int64_t tap = (z.index * problem_.axes[1].kernel + y.index) * problem_.axes[2].kernel + x.index;
      return tap * problem_.out_channels * plane_ + halo_.place(z, y, x);
    });
    chunk_ = scratch.add<float>(slabs_.size * kChunkPitch);
    tile_ = scratch.add<float>(planes_ * plane_);
  }

  // Parts of rows whose places in the tile follow each other.
  struct Chunk {
    std::array<Row, kChunkPixels / 4> rows;
    int64_t count = 0, first = 0, pixels = 0;
  };

  // Prefetches the next chunk meanwhile. May write a vector past its own in each plane.
  void multiply_chunk(Work& work, const Chunk& chunk, const Chunk& next, const float* weights) const {
    work.queue.restart(slabs_.total * planes_);
    for (int64_t i = 0; i < next.count && prefetches_; ++i) work.io.expect_load(next.rows[i], work.queue);
    float *inputs = chunk_.in(work.scratch), *planes = tile_.in(work.scratch) + chunk.first;
    for (int64_t slab = 0; slab < slabs_.count() && chunk.count > 0; ++slab) {
      const int64_t ins = slabs_.size_of(slab);
      for (int64_t i = 0, pixel = 0; i < chunk.count; pixel += chunk.rows[i++].pixels) {
        Row row = chunk.rows[i];
        row.first_channel += slab * slabs_.size;
        row.channels = ins;
        work.io.load(row, inputs + pixel, {1, kChunkPitch});
      }
      layout_.panels.for_each(planes_, [&](int64_t first, int64_t columns, int64_t) {
        dot_.multiply_planar(planar_product(inputs, ceil_div(chunk.pixels, isa_.lanes), chunk_steps_.data(), ins,
                                            weights, columns, slab == 0 ? kZeros.data() : nullptr,
                                            planes + first * plane_, plane_,
                                            work.queue.take(ins * columns, nullptr, 0)));
        weights += ins * columns;
      });
    }
  }

  [[nodiscard]] bool is_padding(const Row& row) const {
    return std::min(row.at[0], row.at[1]) < 0 || row.at[0] >= problem_.axes[0].in || row.at[1] >= problem_.axes[1].in;
  }

  void fill_planes(Work& work, int64_t group, const float* weights) const {
    std::array<Chunk, 2> chunks;
    Chunk *ready = chunks.data(), *open = ready + 1;
    const auto close = [&] {
      multiply_chunk(work, *ready, *open, weights);
      std::swap(ready, open);
      open->count = open->pixels = 0;
    };
    halo_.for_each_row(work.box, group * problem_.in_channels, problem_.in_channels, [&](Row row, int64_t place) {
      for (int64_t left = is_padding(row) ? 0 : row.pixels; left > 0; left -= row.pixels, place += row.pixels) {
        if (open->count > 0 && (place != open->first + open->pixels || open->pixels == kChunkPixels ||
                                open->count == std::ssize(open->rows)))
          close();
        if (open->count == 0) open->first = place;
        row.pixels = std::min(left, kChunkPixels - open->pixels);
        open->rows[open->count++] = row;
        open->pixels += row.pixels;
        row.at[2] += row.pixels * row.step;
      }
    });
    close();
    close();
    halo_.for_each_row(work.box, 0, 0, [&](const Row& row, int64_t place) {
      for (int64_t i = 0; i < planes_ && is_padding(row); ++i)
        std::fill_n(tile_.in(work.scratch) + i * plane_ + place, row.pixels, 0.F);
    });
  }

  void compute(Work& work, const Column& column) const override {
    const float* bias = static_cast<const float*>(work.args.packed) + column.group * group_floats_;
    if (work.staged != column.group) fill_planes(work, column.group, bias + column.channels);
    work.staged = column.group;
    const int64_t vectors = slice_vectors(work.box.size, halo_.pitch()[kY]);
    float* sums = sums_.in(work.scratch);
    for (const Product& product : lowering_.products_of(column.unit)) {
      // Each further phase of a product has the next tap along x, and so the next planes.
      for (int64_t j = 0; j < product.phases * column.channels; ++j, sums += sum_plane_) {
        const float* planes = tile_.in(work.scratch) + (product.taps > 0 ? j * plane_ : 0);
        ProductArgs call = planar_product(planes, vectors, steps_.data() + product.first_tap, product.taps,
                                          kOnes.data(), 1, bias + j % column.channels, sums, sum_plane_);
        multiply(work, call, product.taps);
      }
    }
    store(work, column);
  }

  int64_t planes_;
  Pieces slabs_;
  int64_t group_floats_, plane_ = 0;
  std::array<int64_t, kSlabChannels> chunk_steps_{};
  ScratchLayout::Part<float> chunk_, tile_;
};

}  // namespace

Offer plan_tapwise(const Problem& problem, const Microkernels& isa, const Target& target) {
  if (problem.out_channels > kMostChannels)
    return decline("needs at most ", kMostChannels, " output channels per group");
  if (problem.taps() > kMostPlanes / problem.out_channels)
    return decline("needs at most ", kMostPlanes, " weights for each input channel");
  return TiledKernel::plan<TapwiseKernel>(std::make_shared<Format>(problem, isa, isa.dot), target);
}

}  // namespace tilefold::cpu
