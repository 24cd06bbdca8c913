// The planar algorithm, for thin outputs: vectors run along the pixels, so every lane works however few the channels.
//
// The tile holds one plane per input channel. Vectors run through a plane's rows as one line, halo and all: the sums at
// the halo's places are never stored, and no row ends in a part-filled vector. Weights are broadcast.
#include "cpu/conv/planar.hpp"

#include "cpu/conv/algorithms.hpp"

namespace tilefold::cpu {
namespace {

// With more output channels than this, the direct algorithm fills its vectors and needs no transposition.
constexpr int64_t kMostPlanarChannels = 24;

class PlanarKernel final : public PlaneKernel {
 public:
  using PlaneKernel::PlaneKernel;

 private:
  [[nodiscard]] bool keeps_slabs(const Index5& size) const {
    return halo_.pixels(size) * real(problem_.in_channels) * sizeof(float) <= real(this_cpu().l2_bytes) ||
           layout_.slabs.count() == 1;
  }

  [[nodiscard]] Demand demand(const Index5& size) const override {
    constexpr double kUnalignedLoad = 1.5;
    const double pixels = halo_.pixels(size);
    if (pixels > kMaxScratchBytes) return {0, pixels, 0, 0};
    const double slices = real(size[kImages] * size[kZ]), slabs = real(layout_.slabs.count());
    const double vectors = real(slice_vectors(size, halo_.axis(2).extent(size[kX])));
    const double unit_columns = real(unit_phases_ * problem_.out_channels);
    double cycles = plane_store_cycles(size), products = 0;
    for (const Kind& kind : kinds_) {
      const int64_t columns = kind.phases * problem_.out_channels, panels = ceil_div(columns, isa_.dot.planar_columns);
      const double width = real(columns) / real(panels), depth = real(kind.taps * problem_.in_channels) / slabs;
      const double call = std::max(product_cycles(isa_.dot, vectors, width, depth),
                                   vectors * depth * (kUnalignedLoad + 0.25 * width) * vector_cycles(isa_.dot));
      cycles += kind.count * slabs * slices * real(panels) * call;
      products += kind.taps > 0 ? kind.count : 0;
    }
    const bool keeps = keeps_slabs(size);
    const double stagings = keeps ? groups_in(size) : products * real(size[kColumns]);
    return {cycles * real(size[kColumns]) + stagings * slabs * stage_cycles(size, false, layout_.slabs.size),
            (pixels + 3 * kLineFloats) * real(keeps ? problem_.in_channels : layout_.slabs.size),
            slices * vectors * isa_.lanes * unit_columns, stagings * pixels * real(problem_.in_channels)};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    keeps_ = keeps_slabs(size);
    plane_ = spread_pitch(round_up(size[kImages] * halo_.pitch()[kImages], kLineFloats));
    steps_ = step_table(plane_, [&](auto... taps) { return halo_.place(taps...); });
    tile_ = scratch.add<float>(plane_ * (keeps_ ? problem_.in_channels : layout_.slabs.size));
    prepare_sums(size, scratch);
  }

  const float* input(const Work& work, int64_t group, int64_t slab) const {
    const int64_t first = slab * layout_.slabs.size;
    float* tile = tile_.in(work.scratch) + (keeps_ ? first * plane_ : 0);
    if (keeps_ && work.staged == group) return tile;
    halo_.for_each_row(work.box, group * problem_.in_channels + first, layout_.slabs.size_of(slab),
                       [&](const Row& row, int64_t pixel) {
                         work.io.load(row, tile + pixel, {1, plane_});
                       });
    return tile;
  }

  void compute(Work& work, const Column& column) const override {
    const int64_t vectors = slice_vectors(work.box.size, halo_.pitch()[kY]);
    for (const Product& product : lowering_.products_of(column.unit)) {
      const int64_t columns = product.phases * column.channels;
      float* sums =
          sums_.in(work.scratch) + (product.first_phase - column.unit.phase[2]) * column.channels * sum_plane_;
      const float *bias = weights_of(work, column, product), *weights = bias + columns;
      if (product.taps == 0) {
        for (int64_t j = 0; j < columns; ++j) std::fill_n(sums + j * sum_plane_, sum_plane_, bias[j]);
        continue;
      }
      const int64_t* steps = steps_.data() + product.first_tap * layout_.slabs.size;
      for (int64_t slab = 0; slab < layout_.slabs.count(); ++slab) {
        const float* tile = input(work, column.group, slab);
        const int64_t depth = layout_.slabs.size_of(slab) * product.taps;
        layout_.panels.for_each(columns, [&](int64_t first, int64_t count, int64_t) {
          for (int64_t k = 0; k < depth; k += kLongestSum) {
            multiply_slices(
                work,
                planar_product(tile, vectors, steps + k, std::min(kLongestSum, depth - k), weights + k * count, count,
                               slab == 0 && k == 0 ? bias + first : nullptr, sums + first * sum_plane_, sum_plane_));
          }
          weights += depth * count;
        });
      }
      work.staged = column.group;
    }
    store(work, column);
  }

  bool keeps_ = false;
  int64_t plane_ = 0;  // floats of one input channel
  std::vector<int64_t> steps_;
  ScratchLayout::Part<float> tile_;
};

}  // namespace

Offer plan_planar(const Problem& problem, const Microkernels& isa, const Target& target) {
  if (problem.out_channels > kMostPlanarChannels)
    return decline("needs at most ", kMostPlanarChannels, " output channels per group");
  return TiledKernel::plan<PlanarKernel>(problem, isa, target);
}

}  // namespace tilefold::cpu
