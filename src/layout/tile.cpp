// The arrangement of a tile within its memory.
#include "tilefold/tile.hpp"

#include <algorithm>

#include "core/blocked.hpp"
#include "core/integer.hpp"
#include "core/text.hpp"
#include "core/views.hpp"

namespace tilefold::tile {

Storage::Storage(Level level, DType dtype, void* data, int64_t capacity, int64_t c0)
    : dtype_(dtype), data_(data), capacity_(capacity), c0_(resolve_c0(c0, dtype)) {
  require(capacity >= 0 && capacity <= kMaxExtent, "capacity is ", capacity, ", but must be from 0 to ", kMaxExtent);
  check_address({data, {dtype, {capacity}}}, "the tile");
  if (level == Level::accumulator && dtype != DType::float32 && dtype != DType::int32)
    fail(ErrorCode::invalid_type, "the accumulator is ", dtype, ", but must be float32 or int32");
}

void Storage::arrange(const Index& shape, bool weights) {
  check_shape(Dims(shape), "the tile");
  Index extents = shape, strides{};
  extents[1] = ceil_div(shape[1], c0_);
  if (weights) extents[0] = round_up(shape[0], kFractalRows);
  double size = static_cast<double>(c0_);
  for (const int axis : weights ? std::array{0, 4, 3, 1, 2} : std::array{4, 3, 1, 2, 0}) {
    strides[axis] = static_cast<int64_t>(std::min<double>(size, kMaxExtent));
    size *= static_cast<double>(extents[axis]);
  }
  require(size <= static_cast<double>(capacity_), "a tile of shape ", Dims(shape), " with C0 = ", c0_, " needs ", size,
          " elements, but its capacity is ", capacity_);
  shape_ = shape;
  strides_ = strides;
  size_ = static_cast<int64_t>(size);
}

}  // namespace tilefold::tile
