#include "cuda/conv/halo/slabs.hpp"

#include <algorithm>

#include "cuda/conv/operands.hpp"

namespace tilefold::cuda {
namespace {

// The inputs on a spatial axis that so many adjacent positions read.
int64_t reach_of(const Lowering& l, int axis, int64_t positions) {
  return (positions - 1) * l.in_step[axis] + l.offsets[axis].back() - l.offsets[axis].front() + 1;
}

template <class Byte>
Byte* moved(Byte* data, const Operand& operand, int64_t image, int axis, int64_t pixel) {
  if (data == nullptr) return data;
  const int64_t elements = image * operand.batch_stride + (axis > 0 ? pixel * operand.stride[axis - 1] : 0);
  return const_cast<char*>(static_cast<const char*>(data)) +
         elements * static_cast<int64_t>(element_bytes(operand.dtype));
}

}  // namespace

std::vector<InputSlabs> input_slabs(const Problem& p, const Lowering& l, const TileShape& shape, int64_t most_pixels) {
  // Some counts leave the last round of each slab nearly empty.
  constexpr size_t kCountsTried = 3;
  int axis = 0;
  int64_t tiles = ceil_div(p.batch, shape.tile[0]), most = most_pixels / p.in_pixels() / shape.tile[0];
  int64_t layer = p.in_pixels();
  if (most == 0) {
    for (axis = 1; axis < kAxes && p.axes[axis - 1].in == 1 && l.positions[axis - 1] == 1;) ++axis;
    const int i = axis - 1;
    // A slab that began far into the padding would have windows out of the tables' range.
    if (shape.tile[0] > 1 || (l.positions[i] - 1) * l.in_step[i] + l.offsets[i].front() >= p.axes[i].in) return {};
    layer /= p.axes[i].in;
    tiles = ceil_div(l.positions[i], shape.tile[axis]);
    most = (most_pixels / layer - reach_of(l, i, 0)) / (shape.tile[axis] * l.in_step[i]);
  }
  std::vector<InputSlabs> cuts;
  for (most = std::min(most, tiles); most > 0 && cuts.size() < kCountsTried;) {
    const int64_t pieces = ceil_div(tiles, most), each = ceil_div(tiles, pieces), length = each * shape.tile[axis];
    cuts.push_back({axis, each, axis == 0 ? pieces : pieces * p.batch,
                    layer * (axis == 0 ? length : reach_of(l, axis - 1, length))});
    most = each - 1;
  }
  return cuts;
}

void narrow_to_slab(HaloArguments& a, const Problem& p, const Lowering& l, const InputSlabs& slabs, int64_t index) {
  Tensors& t = a.tensors;
  const int axis = slabs.axis, i = axis - 1;
  const int64_t all_tiles = axis == 0 ? ceil_div(p.batch, a.tile[0]) : a.tiles[i].value;
  const int64_t pieces = ceil_div(all_tiles, slabs.tiles), first_tile = index % pieces * slabs.tiles;
  const int64_t tiles = std::min(slabs.tiles, all_tiles - first_tile), first = first_tile * a.tile[axis];
  const int64_t image = axis == 0 ? first : index / pieces;
  a.items = static_cast<int>(a.items / slabs.tiles * tiles);
  t.batch = static_cast<int>(axis == 0 ? std::min(tiles * a.tile[0], p.batch - first) : 1);
  int64_t begin = 0, output = 0;
  if (axis > 0) {
    const int64_t start = first * l.in_step[i] + l.offsets[i].front();
    begin = std::max<int64_t>(start, 0), output = std::max<int64_t>(first * l.out_step[i] - l.shift[i], 0);
    t.in[i] =
        static_cast<int>(std::clamp(start + reach_of(l, i, tiles * a.tile[axis]), begin + 1, p.axes[i].in) - begin);
    t.out[i] = static_cast<int>(std::max<int64_t>(t.out[i] - output, 0));
    t.shift[i] = static_cast<int>(output + l.shift[i] - first * l.out_step[i]);
    a.tiles[i] = divisor(tiles);
    for (Window& window : a.windows)
      window.origin[i] = static_cast<short>(window.origin[i] + first * l.in_step[i] - begin);
  }
  t.x = moved(t.x, p.x, image, axis, begin);
  t.y = moved(t.y, p.y, image, axis, output);
  t.residual = moved(t.residual, p.residual, image, axis, output);
}

}  // namespace tilefold::cuda
