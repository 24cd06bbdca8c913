#include "cpu/gradient/tiles.hpp"

namespace tilefold::cpu::gradient {

Tiles::Tiles(const Problem& problem, int64_t run)
    : run_(run), lowering_(problem, PhaseForm::aligned, 1, false), halo_(lowering_, run == 1) {
  const auto& [z, y, x] = problem.axes;
  grid_.extent = {1, problem.batch, z.out, y.out, ceil_div(x.out, run)};
}

void Tiles::choose(const std::function<double(const Shape&)>& cycles) {
  const HaloAxis& along_x = halo_.axis(2);
  grid_ = search_grid(grid_.extent, 1, [&](const Index5& runs) {
    const double depth = real(runs[kImages]) * real(runs[kZ]) * real(runs[kY]) * real(runs[kX]);
    if (depth > kMostDepth) return kDoesNotFit;
    const Index5 size = in_positions(runs);
    const double x_pixels = real(along_x.extent(size[kX])) / real(along_x.segment_count(size[kX]));
    return cycles({depth, depth / real(runs[kX]), real(size[kX]), halo_.pixels(size) / x_pixels, x_pixels,
                   along_x.source_step(size[kX])});
  });
  const Index5 size = in_positions(grid_.largest());
  halo_.settle(size);
  halo_pixels_ = static_cast<int64_t>(halo_.pixels(size));
}

std::string Tiles::describe() const {
  const Index5 size = in_positions(grid_.largest());
  return cat("tile ", size[kImages], "x", size[kZ], "x", size[kY], "x", size[kX]);
}

Box Tiles::box(int64_t tile) const {
  const Box runs = grid_.box(tile);
  return {in_positions(runs.first), in_positions(runs.size)};
}

std::vector<int64_t> Tiles::tap_offsets(int64_t pitch) const {
  std::vector<int64_t> offsets;
  lowering_.for_each_tap(lowering_.units[0], lowering_.products[0], [&](const Tap& z, const Tap& y, const Tap& x) {
    offsets.push_back(halo_.place(z, y, x) * pitch);
  });
  return offsets;
}

int64_t Tiles::list_steps(const Box& box, int64_t pitch, int64_t* steps) const {
  const Index5& rows = halo_.pitch();
  const int64_t x_step = halo_.axis(2).position_step() * run_ * pitch, runs = box.size[kX] / run_;
  int64_t depth = 0;
  for_each_index({box.size[kImages], box.size[kZ], box.size[kY]}, [&](const Index3& at) {
    const int64_t start = (at[0] * rows[kImages] + at[1] * rows[kZ] + at[2] * rows[kY]) * pitch;
    for (int64_t x = 0; x < runs; ++x) steps[depth++] = start + x * x_step;
  });
  return depth;
}

}  // namespace tilefold::cpu::gradient
