// Shapes for a tile of pixels.
//
// wgmma reads a block of 64 rows as eight octets of adjacent rows, evenly spaced. So within a box a block can be 8 x 8
// pixels, a line, or the same pixels of several images if those are innermost. Or the blocks simply cover the box's
// rows in order, halo included, which suits any shape and wastes the halo's rows.
#pragma once

#include <vector>

#include "cuda/conv/halo/windows.hpp"

namespace tilefold::cuda {

using Index4 = std::array<int64_t, 4>;  ///< n, z, y, x

struct TileShape {
  Index4 tile{}, box{};
  Index4 block{};  ///< zeros if the blocks cover the box's rows in order
  bool images_inner = false;
  int64_t copies = 1;      ///< along x, each of box[3] / copies pixels
  int64_t stage_rows = 0;  ///< the box's, or more if blocks run past its end
  int64_t count = 0;       ///< tiles in the problem
  double live = 1;         ///< the share of windows that do not lie wholly in the padding

  [[nodiscard]] int64_t rows() const { return box[0] * box[1] * box[2] * box[3]; }
  /// The row of the stage that holds this pixel of the box.
  [[nodiscard]] int64_t row_of(const Index4& pixel) const;
  [[nodiscard]] int64_t block_row(int64_t index) const;
  [[nodiscard]] int64_t octet_pitch() const;
  /// How many adjacent rows are neighbours in x.
  [[nodiscard]] int64_t adjacent() const { return images_inner ? 1 : tile[3]; }
};

/// The few shapes of `blocks` blocks that are worth a full estimate. If `paired`, rows 2i and 2i + 1 are neighbours.
std::vector<TileShape> tile_shapes(const Problem& problem, const Lowering& lowering, const Windows& windows, int blocks,
                                   bool paired);

/// Bytes fetched for each byte of input that the box needs: sectors are 32 bytes, and a short line wastes their ends.
double sector_overhead(const Problem& problem, const Lowering& lowering, const TileShape& shape);

}  // namespace tilefold::cuda
