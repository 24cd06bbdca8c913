// How gradient_halo.cu lays out its rows and its pixels.
#pragma once

#include <optional>
#include <vector>

#include "cuda/conv/halo/tiles.hpp"
#include "cuda/gradient/kernel.hpp"

namespace tilefold::cuda {

/// The rows of the product for `chunks` chunks of x's channels. Taps of one stride residue share a box of pixels,
/// except on the first `apart` axes, where each has its own.
struct RowBlocks {
  struct Window {
    Index3 origin;
    int64_t chunk;
  };
  struct Atom {
    int64_t box, tap;
    Index3 pixel;  ///< within the box
  };
  /// Evenly spaced atoms.
  struct Block {
    int64_t first, count;
  };

  /// Nothing if the kernel's tables cannot hold them.
  static std::optional<RowBlocks> make(const Problem& problem, int apart, int atom_channels, int64_t chunks);

  /// The first box and the end of the boxes that these blocks read.
  [[nodiscard]] std::pair<int64_t, int64_t> boxes_of(int64_t first_block, int64_t count) const;
  [[nodiscard]] int64_t atoms_in_block() const { return 64 / atom_channels; }
  [[nodiscard]] int64_t channels() const { return chunks * atom_channels; }

  int apart, atom_channels, row_bytes;
  int64_t chunks;
  std::vector<Window> boxes{};
  std::vector<Atom> atoms{};
  std::vector<Block> blocks{};
};

/// The pixels that a box has beyond its tile.
Index3 halo_of(const Problem& problem, int apart);

/// The depth of one product.
inline int64_t step_pixels(const Problem& problem) { return 32 / static_cast<int64_t>(element_bytes(problem.x.dtype)); }

/// Tiles of a multiple of 32 pixels, which come in octets that are adjacent in the box too. A few of each size.
std::vector<TileShape> pixel_tiles(const Problem& problem, const Index3& halo);

inline int64_t pixels_of(const TileShape& shape) {
  return shape.tile[0] * shape.tile[1] * shape.tile[2] * shape.tile[3];
}

/// The row of the box that holds the tile's `index`-th pixel.
int64_t row_of_pixel(const TileShape& shape, int64_t index);

}  // namespace tilefold::cuda
