#include "cuda/gradient/halo/halo_shapes.hpp"

#include <bit>
#include <map>

#include "cuda/conv/halo/hopper.hpp"

namespace tilefold::cuda {
namespace {

// The pixel of a box at which a tap starts, and the box's origin.
std::pair<int64_t, int64_t> place_of(const Axis& axis, int64_t tap, bool apart) {
  const int64_t offset = tap * axis.dilation;
  int64_t first = apart ? tap : 0;
  while ((offset - first * axis.dilation) % axis.stride != 0) ++first;
  return {(offset - first * axis.dilation) / axis.stride, first * axis.dilation};
}

std::vector<int64_t> lengths_for(int64_t extent, int64_t most) {
  std::vector<int64_t> lengths{24, 48, 96};
  for (int64_t length = 1; length <= most; length *= 2) lengths.push_back(length);
  for (const int64_t pieces : {1, 2, 3}) {
    lengths.push_back(ceil_div(extent, pieces));
    lengths.push_back(round_up(ceil_div(extent, pieces), 8));
  }
  std::erase_if(lengths,
                [&](int64_t length) { return length > most || length > std::max<int64_t>(round_up(extent, 32), 2); });
  std::sort(lengths.begin(), lengths.end());
  lengths.erase(std::unique(lengths.begin(), lengths.end()), lengths.end());
  return lengths;
}

// Axes from the innermost.
std::array<int, 4> order_of(const TileShape& shape) {
  return shape.images_inner ? std::array{0, 3, 2, 1} : std::array{3, 2, 1, 0};
}

bool has_octets(const TileShape& shape) {
  int64_t run = 1;
  for (const int axis : order_of(shape)) {
    run *= shape.tile[axis];
    if (shape.box[axis] != shape.tile[axis]) break;
  }
  return run % 8 == 0;
}

}  // namespace

Index3 halo_of(const Problem& problem, int apart) {
  Index3 halo{};
  for (int i = 0; i < kAxes; ++i) {
    for (int64_t tap = 0; tap < problem.axes[i].kernel; ++tap)
      halo[i] = std::max(halo[i], place_of(problem.axes[i], tap, i < apart).first);
  }
  return halo;
}

std::optional<RowBlocks> RowBlocks::make(const Problem& problem, int apart, int atom_channels, int64_t chunks) {
  if (problem.taps() * chunks > kMaxAtoms) return std::nullopt;
  const auto& [z, y, x] = problem.axes;
  std::map<Index3, std::vector<Atom>> windows;
  for (int64_t tap = 0; tap < problem.taps(); ++tap) {
    const Index3 index{tap / x.kernel / y.kernel, tap / x.kernel % y.kernel, tap % x.kernel};
    Index3 origin, pixel;
    for (int i = 0; i < kAxes; ++i) std::tie(pixel[i], origin[i]) = place_of(problem.axes[i], index[i], i < apart);
    windows[origin].push_back({0, tap, pixel});
  }
  RowBlocks rows{apart, atom_channels, atom_channels * static_cast<int>(element_bytes(problem.x.dtype)), chunks};
  for (const auto& [origin, taps] : windows) {
    for (int64_t chunk = 0; chunk < chunks; ++chunk) {
      for (const Atom& atom : taps) rows.atoms.push_back({std::ssize(rows.boxes), atom.tap, atom.pixel});
      rows.boxes.push_back({origin, chunk});
    }
  }
  // Any two atoms are evenly spaced. More are if each is the same step from the last.
  const auto step = [&](int64_t i) {
    const Atom &a = rows.atoms[i - 1], &b = rows.atoms[i];
    return std::array{b.box - a.box, b.pixel[0] - a.pixel[0], b.pixel[1] - a.pixel[1], b.pixel[2] - a.pixel[2]};
  };
  for (int64_t first = 0, count = 0; first < std::ssize(rows.atoms); first += count) {
    const int64_t most = std::min(rows.atoms_in_block(), std::ssize(rows.atoms) - first);
    for (count = 1; count < most && step(first + count) == step(first + 1);) ++count;
    rows.blocks.push_back({first, count});
  }
  if (rows.boxes.size() > kMaxBoxes || rows.blocks.size() > kMaxRowBlocks) return std::nullopt;
  return rows;
}

std::pair<int64_t, int64_t> RowBlocks::boxes_of(int64_t first_block, int64_t count) const {
  const Block& last = blocks[std::min(first_block + count, std::ssize(blocks)) - 1];
  return {atoms[blocks[first_block].first].box, atoms[last.first + last.count - 1].box + 1};
}

std::vector<TileShape> pixel_tiles(const Problem& problem, const Index3& halo) {
  const Index4 extents{problem.batch, problem.axes[0].out, problem.axes[1].out, problem.axes[2].out};
  std::array<std::vector<int64_t>, 4> lengths{lengths_for(extents[0], 32)};
  for (int i = 0; i < kAxes; ++i)
    lengths[i + 1] = lengths_for(extents[i + 1], kLargestBox / problem.axes[i].stride - halo[i]);
  // For each size, the best where products cost most, and the best where loads do.
  constexpr std::array kLoadShares{0.1, 1.0};
  std::map<std::pair<int, double>, std::pair<double, TileShape>> best;
  const auto consider = [&](TileShape shape) {
    const int64_t pixels = pixels_of(shape);
    if (pixels % 32 != 0 || !has_octets(shape)) return;
    shape.count = 1;
    for (int i = 0; i < 4; ++i) shape.count *= ceil_div(extents[i], shape.tile[i]);
    // Memory prefers long lines.
    const double scatter =
        1 + 0.1 / static_cast<double>(std::min(shape.tile[3], extents[3])) + (shape.images_inner ? 0.01 : 0);
    for (const double share : kLoadShares) {
      const double cost = static_cast<double>(shape.count) * scatter *
                          (static_cast<double>(pixels) + share * static_cast<double>(shape.rows()));
      const auto [kept, is_new] =
          best.try_emplace({static_cast<int>(std::bit_width(static_cast<uint64_t>(pixels - 1))), share}, cost, shape);
      if (cost < kept->second.first) kept->second = {cost, shape};
    }
  };
  for (const int64_t n : lengths[0]) {
    for (const int64_t z : lengths[1]) {
      for (const int64_t y : lengths[2]) {
        for (const int64_t x : lengths[3]) {
          if (n * z * y * x > kMaxPixelSteps * step_pixels(problem) || n >= 2 * extents[0] || z >= 2 * extents[1] ||
              y >= 2 * extents[2])
            break;
          TileShape shape{{n, z, y, x}, {n, z + halo[0], y + halo[1], x + halo[2]}};
          consider(shape);
          shape.images_inner = true;
          if (n > 1) consider(shape);
        }
      }
    }
  }
  std::vector<TileShape> shapes;
  for (const auto& [kind, entry] : best) {
    const TileShape& shape = entry.second;
    if (shapes.empty() || shapes.back().tile != shape.tile) shapes.push_back(shape);
  }
  return shapes;
}

int64_t row_of_pixel(const TileShape& shape, int64_t index) {
  Index4 pixel{};
  for (const int axis : order_of(shape)) pixel[axis] = index % shape.tile[axis], index /= shape.tile[axis];
  return shape.row_of(pixel);
}

}  // namespace tilefold::cuda
