// The planar algorithm, for thin outputs: vectors run along the pixels, so every lane works however few the channels.
//
// The tile holds one plane for each word of input channels. Vectors run through a plane's rows as one line, halo and
// all: the sums at the halo's places are never stored, and no row ends in a part-filled vector. Weights are broadcast.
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
  [[nodiscard]] int64_t planes(bool all) const {
    return layout_.wording.words(all ? problem_.in_channels : layout_.slabs.size);
  }

  [[nodiscard]] bool keeps_slabs(const Index5& size) const {
    return halo_.pixels(size) * real(planes(true)) * kWordBytes <= real(this_cpu().l2_bytes) ||
           layout_.slabs.count() == 1;
  }

  [[nodiscard]] Demand demand(const Index5& size) const override {
    const auto& own = rates().planar;
    const double pixels = halo_.pixels(size);
    if (pixels > kMaxScratchBytes) return {0, pixels, 0, 0};
    const double slices = real(size[kImages] * size[kZ]), slabs = real(layout_.slabs.count());
    const double vectors = real(slice_vectors(size, halo_.axis(2).extent(size[kX])));
    const double unit_columns = real(unit_phases_ * problem_.out_channels);
    double cycles = plane_store_cycles(size), products = 0;
    for (const Kind& kind : kinds_) {
      const int64_t columns = kind.phases * problem_.out_channels, panels = ceil_div(columns, dot_.planar_columns);
      const double width = real(columns) / real(panels), depth = real(kind.depth) / slabs;
      const double call =
          std::max(product_cycles(dot_, vectors, width, depth),
                   vectors * depth * (own.unaligned_load + own.per_column * width) * vector_cycles(dot_));
      cycles += kind.count * slabs * slices * real(panels) * call;
      products += kind.depth > 0 ? kind.count : 0;
    }
    const bool keeps = keeps_slabs(size);
    const double stagings = keeps ? groups_in(size) : products * real(size[kColumns]);
    return {cycles * real(size[kColumns]) + stagings * slabs * stage_cycles(size, false, layout_.slabs.size),
            (pixels + 3 * kLineFloats) * real(planes(keeps)), slices * vectors * dot_.lanes * unit_columns,
            stagings * pixels * real(problem_.in_channels)};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    keeps_ = keeps_slabs(size);
    plane_ = spread_pitch(round_up(size[kImages] * halo_.pitch()[kImages], kLineFloats));
    list_steps(halo_.places(lowering_), {kWordBytes, plane_ * kWordBytes});
    tile_ = scratch.add<float>(plane_ * planes(keeps_));
    prepare_sums(size, scratch);
  }

  const float* input(const Work& work, int64_t group, int64_t slab) const {
    const int64_t first = slab * layout_.slabs.size;
    float* tile = tile_.in(work.scratch) + (keeps_ ? slab * planes(false) * plane_ : 0);
    if (keeps_ && work.staged == group) return tile;
    halo_.for_each_row(
        work.box, group * problem_.in_channels + first, layout_.slabs.size_of(slab),
        [&](const Row& row, int64_t pixel) {
          format_->load(work, row, pixel, reinterpret_cast<char*>(tile + pixel), {kWordBytes, plane_ * kWordBytes});
        });
    return tile;
  }

  void compute(Work& work, const Column& column) const override {
    ProductArgs call{};
    call.row_count = slice_vectors(work.box.size, halo_.pitch()[kY]);
    call.c_step = sum_plane_;
    for (const Product& product : lowering_.products_of(column.unit)) {
      call.c = sums_.in(work.scratch) + (product.first_phase - column.unit.phase[2]) * column.channels * sum_plane_;
      for (int64_t slab = 0; slab < layout_.slabs_of(product); ++slab) {
        call.a = product.taps > 0 ? input(work, column.group, slab) : tile_.in(work.scratch);
        sum_slab(work, column, product, slab, call, 0, sum_plane_, nullptr);
      }
      if (product.taps > 0) work.staged = column.group;
    }
    store(work, column);
  }

  bool keeps_ = false;
  int64_t plane_ = 0;  // words
  ScratchLayout::Part<float> tile_;
};

}  // namespace

Offer plan_planar_in(const std::shared_ptr<Format>& format, const Target& target) {
  if (format->problem.out_channels > kMostPlanarChannels)
    return decline("needs at most ", kMostPlanarChannels, " output channels per group");
  return TiledKernel::plan<PlanarKernel>(format, target);
}

Offer plan_planar(const Problem& problem, const Microkernels& isa, const Target& target) {
  return plan_planar_in(std::make_shared<Format>(problem, isa, isa.dot), target);
}

}  // namespace tilefold::cpu
