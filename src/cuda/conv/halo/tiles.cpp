#include "cuda/conv/halo/tiles.hpp"

#include <algorithm>
#include <bit>
#include <limits>
#include <utility>

#include "cuda/conv/halo/hopper.hpp"
#include "cuda/conv/operands.hpp"

namespace tilefold::cuda {
namespace {

constexpr int64_t kBlockRows = 64;
// What the kernel's packed place of a row can hold.
constexpr Index4 kLargestTile{128, 64, 256, 1023};
// Two stages of this many of the narrowest rows about fill shared memory.
constexpr int64_t kMostStageRows = 3000;

class TileSearch {
 public:
  TileSearch(const Problem& problem, const Lowering& lowering, const Windows& windows, int blocks, bool paired)
      : problem_(problem),
        lowering_(lowering),
        windows_(windows),
        blocks_(blocks),
        paired_(paired),
        extent_{problem.batch, lowering.positions[0], lowering.positions[1], lowering.positions[2]},
        halo_{0, windows.halo[0], windows.halo[1], round_up(windows.halo[2], paired ? 2 : 1)} {
    add_whole_blocks({1, 1, 1, 64}, false);
    if (extent_[2] > 1) add_whole_blocks({1, 1, 8, 8}, false);
    if (halo_ != Index4{} && channels_are_inner(problem.y)) {
      for (int64_t images = 8; images <= std::min(kBlockRows, problem.batch); images *= 2)
        add_whole_blocks({images, 1, 1, kBlockRows / images}, true);
      if (problem.batch >= 8 && extent_[2] > 1) add_whole_blocks({8, 1, 8, 1}, true);
    }
    add_in_order({1, 1, 1, 1}, 3, 1, blocks * kBlockRows - 1);
  }

  [[nodiscard]] std::vector<TileShape> take() const {
    std::vector<TileShape> kept;
    for (const auto& pair : best_) {
      for (const Scored& one : pair) {
        const auto same = [&](const TileShape& s) { return s.tile == one.shape.tile && s.block == one.shape.block; };
        if (one.shape.count > 0 && std::none_of(kept.begin(), kept.end(), same)) kept.push_back(one.shape);
      }
    }
    return kept;
  }

 private:
  // The best two shapes are kept for each of these weights of loading a row against multiplying one.
  static constexpr std::array kLoadWeights{0.02, 0.3, 3.0};

  struct Scored {
    TileShape shape;
    double score = std::numeric_limits<double>::infinity();
  };

  void add_whole_blocks(const Index4& block, bool images_inner) {
    for (int64_t x = 1; x <= blocks_; ++x) {
      for (int64_t y = 1; x * y <= blocks_; ++y) {
        for (int64_t z = 1; x * y * z <= blocks_; ++z) {
          const int64_t n = blocks_ / (x * y * z);
          if (n * x * y * z != blocks_ || (images_inner && n > 1) || (z > 1 && extent_[1] == 1) ||
              (y > 1 && extent_[2] == 1))
            continue;
          add({.tile = {block[0] * n, block[1] * z, block[2] * y, block[3] * x},
               .block = block,
               .images_inner = images_inner});
        }
      }
    }
  }

  // Chooses the extent on `axis`, whose pixels are `pitch` rows apart, with `spare` rows left; then the next axis out.
  void add_in_order(Index4 tile, int axis, int64_t pitch, int64_t spare) {
    if (axis < 0) return add({.tile = tile});
    const int64_t most = std::min({extent_[axis], spare / pitch + 1, kLargestTile[axis]});
    int64_t previous = 0;
    for (int64_t limit = most; limit >= 1;
         limit = axis == 0 ? 0 : static_cast<int64_t>(std::bit_floor(static_cast<uint64_t>(limit - 1)))) {
      tile[axis] = ceil_div(extent_[axis], ceil_div(extent_[axis], limit));
      if (axis == 3) tile[3] = whole_sectors(tile[3], limit);
      if (axis == 3 && paired_ && tile[3] % 2 != 0) continue;
      if (tile[axis] == std::exchange(previous, tile[axis])) continue;
      // With no axis left to take up the spare rows, a shorter tile is only worse.
      const bool outermost =
          std::all_of(extent_.begin(), extent_.begin() + axis, [](int64_t extent) { return extent == 1; });
      // Nor does a tile that is thinner than its halo pay, where a thicker one fits.
      if (tile[axis] > halo_[axis] || limit == most)
        add_in_order(tile, axis - 1, pitch * (tile[axis] + halo_[axis]), spare - (tile[axis] - 1) * pitch);
      if (outermost && axis < 3) break;
    }
  }

  // Lines of a channels-first output are best cut between sectors.
  [[nodiscard]] int64_t whole_sectors(int64_t length, int64_t limit) const {
    for (const int64_t multiple : {16, 8, 2}) {
      if (!channels_are_inner(problem_.y) && round_up(length, multiple) <= limit) return round_up(length, multiple);
    }
    return length;
  }

  [[nodiscard]] double live_share(int axis, int64_t tile) const {
    const int64_t step = lowering_.in_step[axis], tiles = ceil_div(extent_[axis + 1], tile);
    int64_t live = 0;
    for (const int64_t offset : lowering_.offsets[axis]) {
      const int64_t first = std::max<int64_t>(0, ceil_div(-offset - (tile - 1) * step, tile * step));
      live += std::max<int64_t>(0, std::min(tiles, ceil_div(problem_.axes[axis].in - offset, tile * step)) - first);
    }
    return static_cast<double>(live) / static_cast<double>(tiles * std::ssize(lowering_.offsets[axis]));
  }

  void add(TileShape s) {
    s.count = 1;
    for (int i = 0; i < 4; ++i) {
      s.box[i] = s.tile[i] + halo_[i];
      s.count *= ceil_div(extent_[i], s.tile[i]);
      if (s.tile[i] > kLargestTile[i]) return;
    }
    // Only a box that is one line can be put together from several copies, each a whole number of octets.
    const int64_t longest = kLargestBox / lowering_.in_step[2] / 8 * 8;
    if (s.rows() == s.box[3] && s.box[3] > longest && longest > 0) {
      s.copies = ceil_div(s.box[3], longest);
      s.box[3] = round_up(s.box[3], 8 * s.copies);
    }
    s.stage_rows = s.row_of(halo_) + s.block_row(blocks_ - 1) + 7 * s.octet_pitch() + 8;
    s.stage_rows = std::max(s.stage_rows, s.rows());
    if (s.stage_rows > kMostStageRows) return;
    for (int axis = 0; axis < windows_.apart_axes; ++axis) {
      if (lowering_.offsets[axis].size() > 1) s.live *= live_share(axis, s.tile[axis + 1]);
    }
    const double loaded = static_cast<double>(s.rows()) * sector_overhead(problem_, lowering_, s);
    for (size_t i = 0; i < best_.size(); ++i) {
      const double score = static_cast<double>(s.count) * s.live *
                           (static_cast<double>(blocks_ * kBlockRows) + kLoadWeights[i] * loaded);
      auto& [first, second] = best_[i];
      if (score < first.score) {
        second = first;
        first = {s, score};
      } else if (score < second.score) {
        second = {s, score};
      }
    }
  }

  const Problem& problem_;
  const Lowering& lowering_;
  const Windows& windows_;
  int64_t blocks_;
  bool paired_;
  Index4 extent_, halo_;
  std::vector<std::array<Scored, 2>> best_{kLoadWeights.size()};
};

}  // namespace

int64_t TileShape::row_of(const Index4& p) const {
  const int64_t within_image = (p[1] * box[2] + p[2]) * box[3] + p[3];
  return images_inner ? within_image * box[0] + p[0] : p[0] * box[1] * box[2] * box[3] + within_image;
}

int64_t TileShape::block_row(int64_t index) const {
  if (block == Index4{}) return index * kBlockRows;
  Index4 pixel{};
  for (int i = 3; i >= 0; --i) {
    pixel[i] = index % (tile[i] / block[i]) * block[i];
    index /= tile[i] / block[i];
  }
  return row_of(pixel);
}

int64_t TileShape::octet_pitch() const { return block[2] > 1 ? row_of({0, 0, 1, 0}) : 8; }

std::vector<TileShape> tile_shapes(const Problem& problem, const Lowering& lowering, const Windows& windows, int blocks,
                                   bool paired) {
  return TileSearch(problem, lowering, windows, blocks, paired).take();
}

double sector_overhead(const Problem& problem, const Lowering& lowering, const TileShape& shape) {
  const auto size = static_cast<double>(element_bytes(problem.x.dtype));
  // Where the channels are inner, short lines still cost a little: they open more pages of memory.
  const double share = lowering.groups > 1 ? std::max(1.0, 64 / (static_cast<double>(lowering.in_channels) * size)) : 1;
  if (channels_are_inner(problem.x)) return share + 1 / static_cast<double>(16 * shape.adjacent());
  const double line = static_cast<double>(shape.images_inner ? 1 : shape.box[3]) * size;
  return static_cast<double>(lowering.in_step[2]) + (32 - size) / line;
}

}  // namespace tilefold::cuda
