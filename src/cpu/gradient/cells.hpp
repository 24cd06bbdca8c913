// Cells of x and y on their way into the tiles of Winograd's weight gradient.
//
// A tile is a range of cells. Strip by strip, its x and y are loaded and transformed into
//   x: [point][cell][piece][input]        y: [point][panel][cell][output]
#pragma once

#include "cpu/gradient/dense.hpp"
#include "cpu/gradient/support.hpp"

namespace tilefold::cpu::gradient {

constexpr TransformArgs::Loop kOnce{1, 0, 0};

inline void apply(Transform transform, const float* from, int64_t from_step, float* to, int64_t to_step, int points,
                  TransformArgs::Loop outer, TransformArgs::Loop inner, int64_t floats) {
  TransformArgs args{{}, {}, outer, inner, floats};
  for (int p = 0; p < points; ++p) args.from[p] = from + p * from_step, args.to[p] = to + p * to_step;
  transform(args);
}

class Cells {
 public:
  /// `pitch` and `panel` are those of the DenseKernel.
  Cells(const Problem& problem, const Microkernels& isa, const Covering& covering, int64_t pitch, int64_t panel,
        ScratchLayout& scratch);

  /// Before a block's first tile.
  void prepare(const Block& block, char* scratch) const;
  /// Fills the tiles and returns their cells. Unless `transformed`, a point is simply that pixel of the cell's patch.
  int64_t load(const Sources& sources, const Block& block, int64_t tile, bool transformed, char* scratch) const;
  void expect(const Sources& sources, const Block& block, int64_t tile, LineQueue& queue) const;
  [[nodiscard]] bool are_finite(const Sources& sources, const Block& block, int64_t tile, char* scratch) const;

  const int64_t piece_pitch, cell_pitch, x_point, y_point;
  ScratchLayout::Part<float> x_tile, y_tile;
  std::array<Transforms, kAxes> transforms{};

 private:
  struct Strip;
  struct Patch;

  template <class Visit>
  int64_t for_each_strip(int64_t tile, Visit visit) const;
  [[nodiscard]] Patch y_patch(const Block& block, const Strip& strip) const;
  [[nodiscard]] Patch x_patch(const Block& block, const Strip& strip, const Index3& piece) const;
  [[nodiscard]] Staged stage(const Source& source, const Patch& patch, int64_t pitch, float* to) const;
  void transform_rows(const Staged& patch, Transform Transforms::*kind) const;
  void deal(const Staged& patch, Transform Transforms::*kind, int64_t cells, float* to, int64_t point_step,
            int64_t cell_step, int64_t floats) const;
  void load_strip(const Sources& sources, const Block& block, const Strip& strip, bool transformed,
                  char* scratch) const;

  const Problem& problem_;
  const Microkernels& isa_;
  const Covering& c_;
  int64_t pitch_, panel_, patch_floats_;
  ScratchLayout::Part<float> patches_;  // one of x, then one of y
};

}  // namespace tilefold::cpu::gradient
