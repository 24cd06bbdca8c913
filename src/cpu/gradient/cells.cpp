#include "cpu/gradient/cells.hpp"

#include <algorithm>
#include <bit>
#include <cmath>
#include <cstring>

#include "cpu/tile/lowering.hpp"

namespace tilefold::cpu::gradient {

// Cells that are neighbours along x.
struct Cells::Strip {
  int64_t image;
  Index3 first_pixel;
  int64_t cells;
  int64_t place;  // in the tile
};

// The rows that a strip reads of x for one piece, or of y.
struct Cells::Patch {
  Row first;
  std::array<int, 2> rows;  // along z and y
  std::array<int64_t, 2> steps;

  template <class Visit>
  void for_each_row(Visit visit) const {
    Row row = first;
    for (int z = 0; z < rows[0]; ++z) {
      for (int y = 0; y < rows[1]; ++y) {
        row.at = {first.at[0] + z * steps[0], first.at[1] + y * steps[1], first.at[2]};
        visit(row, z, y);
      }
    }
  }
};

Cells::Cells(const Problem& problem, const Microkernels& isa, const Covering& covering, int64_t pitch, int64_t panel,
             ScratchLayout& scratch)
    : piece_pitch(round_up(covering.inputs, isa.lanes)),
      cell_pitch(spread_pitch(covering.pieces() * piece_pitch)),
      x_point(odd_lines(covering.depth * cell_pitch)),
      y_point(odd_lines(covering.depth * pitch)),
      x_tile(scratch.add<float>(covering.points() * x_point)),
      y_tile(scratch.add<float>(covering.points() * y_point)),
      problem_(problem),
      isa_(isa),
      c_(covering),
      pitch_(pitch),
      panel_(panel) {
  const auto& [z, y, x] = c_.axes;
  for (int i = 0; i < kAxes; ++i) transforms[i] = isa.dot.winograd(c_.axes[i].taps, c_.axes[i].pixels);
  patch_floats_ =
      odd_lines((c_.strip_cells() * x.pixels + x.taps - 1) * std::max(piece_pitch, pitch)) * z.points * y.points;
  patches_ = scratch.add<float>(2 * patch_floats_);
}

// Returns the tile's cells.
template <class Visit>
int64_t Cells::for_each_strip(int64_t tile, Visit visit) const {
  const auto& [z, y, x] = c_.axes;
  const Range cells(tile, c_.depth, problem_.batch * c_.cells());
  for (int64_t place = 0; place < cells.count;) {
    const int64_t cell = cells.first + place, along = cell % x.cells, row = cell / x.cells;
    const int64_t count = std::min({c_.strip_cells(), x.comb_cells - along % x.comb_cells, cells.count - place});
    visit(Strip{row / y.cells / z.cells,
                {z.first_pixel(row / y.cells % z.cells), y.first_pixel(row % y.cells), x.first_pixel(along)},
                count,
                place});
    place += count;
  }
  return cells.count;
}

Cells::Patch Cells::y_patch(const Block& block, const Strip& strip) const {
  const auto& [z, y, x] = c_.axes;
  return {{strip.image, strip.first_pixel, strip.cells * x.pixels, x.gap, block.y_channel, block.out.count},
          {z.pixels, y.pixels},
          {z.gap, y.gap}};
}

Cells::Patch Cells::x_patch(const Block& block, const Strip& strip, const Index3& piece) const {
  const auto& [z, y, x] = c_.axes;
  Index3 at{}, step{};
  for (int i = 0; i < kAxes; ++i) {
    const Axis& axis = problem_.axes[i];
    at[i] = strip.first_pixel[i] * axis.stride + c_.axes[i].first_tap(piece[i]) * axis.dilation - axis.pad;
    step[i] = axis.stride * c_.axes[i].gap;
  }
  return {{strip.image, at, strip.cells * x.pixels + x.taps - 1, step[2], block.x_channel, block.in.count},
          {z.points, y.points},
          {step[0], step[1]}};
}

// As [z point][y point][pixel][channel].
Staged Cells::stage(const Source& source, const Patch& patch, int64_t pitch, float* to) const {
  const int64_t row = odd_lines(patch.first.pixels * pitch), plane = row * c_.axes[1].points;
  patch.for_each_row([&](const Row& each, int i, int j) { source.load(each, to + i * plane + j * row, {pitch, 1}); });
  return {to, patch.rows, patch.first.pixels, patch.first.channels, plane, row, pitch};
}

// Along z and y, in place.
void Cells::transform_rows(const Staged& patch, Transform Transforms::*kind) const {
  const auto& [z, y, x] = c_.axes;
  const int64_t floats = patch.pixels * patch.pixel_step, row = patch.row_step, plane = patch.plane_step;
  if (z.pixels > 1)
    apply(transforms[0].*kind, patch.data, plane, patch.data, plane, z.points, {patch.rows[1], row, row}, kOnce,
          floats);
  if (y.pixels > 1)
    apply(transforms[1].*kind, patch.data, row, patch.data, row, y.points, {z.points, plane, plane}, kOnce, floats);
}

// Into a tile: transformed along x or, with no `kind`, copied.
void Cells::deal(const Staged& patch, Transform Transforms::*kind, int64_t cells, float* to, int64_t point_step,
                 int64_t cell_step, int64_t floats) const {
  const Cover& x = c_.axes[2];
  const TransformArgs::Loop along{cells, x.pixels * patch.pixel_step, cell_step};
  if (kind != nullptr) {
    return apply(transforms[2].*kind, patch.data, patch.pixel_step, to, point_step, x.points,
                 {c_.points() / x.points, patch.row_step, x.points * point_step}, along, floats);
  }
  patch.for_each_row([&](int z, int y, const float* row) {
    apply(isa_.dot.winograd(1, 1).input, row, 0, to + (z * c_.axes[1].points + y) * x.points * point_step, 0, 1, along,
          {patch.pixels - (cells - 1) * x.pixels, patch.pixel_step, point_step}, floats);
  });
}

void Cells::load_strip(const Sources& sources, const Block& block, const Strip& strip, bool transformed,
                       char* scratch) const {
  float *patches = patches_.in(scratch), *to = x_tile.in(scratch) + strip.place * cell_pitch;
  const Staged y = stage(sources.y, y_patch(block, strip), pitch_, patches + patch_floats_);
  const Support y_support = transformed ? Support(y) : Support();
  Support y_unmet = y_support;
  bool all_met = !transformed;
  for_each_index(c_.piece_counts(), [&](const Index3& piece) {
    const Staged x = stage(sources.x, x_patch(block, strip, piece), piece_pitch, patches);
    const Index3 taps = c_.taps_of(problem_, piece);
    all_met = all_met || fills_every_window(x, taps) || !y_unmet.remove_outputs_of(x, y, taps);
    if (transformed && !y_support.is_whole()) {
      Support x_met;
      x_met.add_inputs_of(y_support, y, taps);
      x_met.clear(x, false);
    }
    if (transformed) transform_rows(x, &Transforms::input);
    deal(x, transformed ? &Transforms::input : nullptr, strip.cells, to, x_point, cell_pitch, piece_pitch);
    to += piece_pitch;
  });
  if (!all_met) y_unmet.clear(y, true);
  if (transformed) transform_rows(y, &Transforms::weights);
  Staged panel = y;
  for (int64_t first = 0; first < block.out.count; first += panel_, panel.data += panel_) {
    const int64_t width = round_up(std::min(panel_, block.out.count - first), isa_.lanes);
    deal(panel, transformed ? &Transforms::weights : nullptr, strip.cells,
         y_tile.in(scratch) + first * c_.depth + strip.place * width, y_point, width, width);
  }
}

void Cells::prepare(const Block& block, char* scratch) const {
  // Lanes that no load fills are transformed over and over, but must not start as denormals.
  if (block.in.count < piece_pitch || block.out.count < pitch_)
    std::memset(patches_.in(scratch), 0, 2 * patch_floats_ * sizeof(float));
}

int64_t Cells::load(const Sources& sources, const Block& block, int64_t tile, bool transformed, char* scratch) const {
  return for_each_strip(tile, [&](const Strip& strip) { load_strip(sources, block, strip, transformed, scratch); });
}

void Cells::expect(const Sources& sources, const Block& block, int64_t tile, LineQueue& queue) const {
  for_each_strip(tile, [&](const Strip& strip) {
    y_patch(block, strip).for_each_row([&](const Row& row, int, int) { sources.y.expect_load(row, queue); });
    for_each_index(c_.piece_counts(), [&](const Index3& piece) {
      if (piece[2] >= c_.axes[2].remainders && c_.axes[2].pixels > 1) return;  // the same lines as an earlier piece
      x_patch(block, strip, piece).for_each_row([&](const Row& row, int, int) { sources.x.expect_load(row, queue); });
    });
  });
}

bool Cells::are_finite(const Sources& sources, const Block& block, int64_t tile, char* scratch) const {
  std::array<Peak, Covering::kMostStripPixels + kLineFloats> peaks{};
  bool finite = true;
  const auto look = [&](const Source& source, const Patch& patch, int64_t pitch) {
    if (!finite) return;
    stage(source, patch, pitch, patches_.in(scratch)).for_each_row([&](int, int, const float* row) {
      isa_.row_peaks({row, pitch, patch.first.pixels, patch.first.channels, peaks.data()});
    });
    finite = std::isfinite(std::bit_cast<float>(std::ranges::max(peaks)));
  };
  for_each_strip(tile, [&](const Strip& strip) {
    look(sources.y, y_patch(block, strip), pitch_);
    for_each_index(c_.piece_counts(),
                   [&](const Index3& piece) { look(sources.x, x_patch(block, strip, piece), piece_pitch); });
  });
  return finite;
}

}  // namespace tilefold::cpu::gradient
