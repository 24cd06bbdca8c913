// The public tile moves: the checks that stand between a caller's window and a copy.
#include <algorithm>

#include "core/blocked.hpp"
#include "core/element.hpp"
#include "core/integer.hpp"
#include "core/text.hpp"
#include "core/views.hpp"
#include "cpu/backend.hpp"
#include "cpu/staged/tile_moves.hpp"

namespace tilefold::tile {
namespace {

// A tensor on five axes.
struct Resolved {
  Operand operand;
  Index shape;
};

Operand fractal_operand(const ConstTensorView& view, const Index& shape) {
  const int64_t row = view.shape[0] > 1 ? view.strides[0] : 0, plane = shape[3] * shape[4] * row, c0 = c0_of(view);
  return {.dtype = view.dtype,
          .batch_stride = view.strides[2],
          .channel_stride = c0 > 1 ? view.strides[3] : 1,
          .stride = {ceil_div(shape[1], c0) * plane, shape[4] * row, row},
          .block = c0,
          .block_stride = plane};
}

Resolved resolve(const ConstTensorView& view, BlockedLayout layout, const Dims& given, bool weights,
                 const Storage& tile) {
  check_desc(view, "the tensor");
  check_address(view, "the tensor");
  require(view.device.kind == DeviceKind::cpu, "the tensor is on ", view.device, ", but tiles move in host memory");
  require(!may_overlap(view, {tile.data(), {tile.dtype(), {tile.capacity()}}}), "the tensor at address ", view.data,
          " must not overlap the tile");
  const bool plain = layout == BlockedLayout::none;
  require(plain || (weights ? holds_weights(layout) : holds_activations(layout)), "layout is ", layout,
          ", but must be ", weights ? "FRACTAL_Z or FRACTAL_Z_3D" : "NC1HWC0 or NDC1HWC0");
  const Dims& shape = plain ? view.shape : given;
  check_shape(shape, "the tensor");
  require(shape.size() >= 3 && shape.size() <= 5, "the tensor's plain shape is ", shape, ", but needs 3 to 5 axes");
  if (!plain) check_blocked(view, "the tensor", shape, layout);
  Index five{shape[0], shape[1], 1, 1, 1};
  std::copy_backward(shape.begin() + 2, shape.end(), five.end());
  return {holds_weights(layout) ? fractal_operand(view, five) : make_operand(view, layout, shape[1]), five};
}

void check_within(const Index& offset, const Index& extents, const Index& shape) {
  for (size_t i = 0; i < shape.size(); ++i) {
    require(offset[i] >= 0 && extents[i] >= 0 && extents[i] <= shape[i] - offset[i], "a window of shape ",
            Dims(extents), " at ", Dims(offset), " must lie within the tensor's shape, ", Dims(shape));
  }
}

void load(View<Level::input>& tile, const Tensor<ConstTensorView>& from, const Window& window, bool weights) {
  const Resolved source = resolve(from.view, from.layout, from.shape, weights, tile);
  const DType dtype = from.view.dtype;
  const bool widens = dtype == DType::float16 || dtype == DType::bfloat16;
  if (tile.dtype() != dtype && !(widens && tile.dtype() == DType::float32)) {
    fail(ErrorCode::invalid_type, "the tile is ", tile.dtype(), ", but must be ", dtype, " as the tensor is",
         widens ? ", or float32" : "");
  }
  check_within(window.offset, window.shape, source.shape);
  check_shape(Dims(window.before), "the window's padding");
  check_shape(Dims(window.after), "the window's padding");
  cpu::load_tile(cpu::active_isa(), tile, {source.operand, from.view.data}, window, weights);
}

void clear_padding(const TensorView& view, const Resolved& target, const Placement& placement) {
  const Index& first = placement.offset;
  const int64_t last = target.shape[1] - 1, padding = c0_of(view) - 1 - last % c0_of(view);
  for (int64_t m = 0; m < placement.real_m; ++m) {
    const Index3 at{first[2], first[3] + m / placement.cut_w, first[4] + m % placement.cut_w};
    const int64_t offset = target.operand.offset(first[0], last, at);
    for (int64_t lane = 1; lane <= padding; ++lane)
      store_element(view.dtype, view.data, offset + lane * view.strides[view.strides.size() - 1], 0);
  }
}

}  // namespace

void load_activations(View<Level::input>& tile, const Tensor<ConstTensorView>& from, const Window& window) {
  load(tile, from, window, false);
}

void load_weights(View<Level::input>& tile, const Tensor<ConstTensorView>& from, const Window& window) {
  load(tile, from, window, true);
}

void store(const Tensor<TensorView>& to, const View<Level::accumulator>& tile, const Placement& placement) {
  const Resolved target = resolve(to.view, to.layout, to.shape, false, tile);
  check_distinct(to.view, "the tensor");
  const auto& [offset, real_m, real_n, cut_w] = placement;
  require(real_m >= 0 && real_m <= tile.shape()[4] && real_n >= 0 && real_n <= tile.shape()[1], "real_m is ", real_m,
          " and real_n ", real_n, ", but the tile has ", tile.shape()[4], " pixels by ", tile.shape()[1], " channels");
  require(cut_w >= 1 && cut_w <= kMaxExtent, "cut_w is ", cut_w, ", but must be from 1 to ", kMaxExtent);
  check_within(offset, {1, real_n, 1, ceil_div(real_m, cut_w), std::min(real_m, cut_w)}, target.shape);
  cpu::store_tile(cpu::active_isa(), target.operand, to.view.data, tile, placement);
  if (to.layout != BlockedLayout::none && real_n > 0 && offset[1] + real_n == target.shape[1])
    clear_padding(to.view, target, placement);
}

}  // namespace tilefold::tile
