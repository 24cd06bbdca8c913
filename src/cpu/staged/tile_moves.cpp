#include "cpu/staged/tile_moves.hpp"

#include <algorithm>
#include <cstring>
#include <limits>

#include "core/blocked.hpp"
#include "core/element.hpp"
#include "core/quantization.hpp"
#include "cpu/tile/lowering.hpp"
#include "cpu/tile/tensor_io.hpp"
#include "layout/panel.hpp"

namespace tilefold::cpu {
namespace {

bool is_vector_type(DType dtype) {
  return dtype == DType::float32 || dtype == DType::float16 || dtype == DType::bfloat16;
}

char* address(const void* data, DType dtype, int64_t offset) {
  return static_cast<char*>(const_cast<void*>(data)) + offset * static_cast<int64_t>(element_bytes(dtype));
}

// Calls `visit(channel, count)` for runs of the tile's channels that lie within one block of it and of the tensor.
template <class Visit>
void for_each_run(const tile::Storage& tile, const Operand& tensor, int64_t first, int64_t channels, Visit visit) {
  for (int64_t channel = 0, count = 0; channel < channels; channel += count) {
    count = std::min(channels - channel, tile.c0() - channel % tile.c0());
    if (tensor.block != 0) count = std::min(count, tensor.block - (first + channel) % tensor.block);
    visit(channel, count);
  }
}

double saturate(double value, DType dtype) {
  if (!is_integer(dtype)) return value;
  if (std::isnan(value)) return 0;
  using Limits = std::numeric_limits<int32_t>;
  const bool narrow = is_8_bit(dtype);
  return std::clamp<double>(std::nearbyint(value), narrow ? lowest_of(dtype) : Limits::min(),
                            narrow ? highest_of(dtype) : Limits::max());
}

// The pairs of types that the microkernel does not serve.
void store_elements(const StoreArgs& args, DType sum_type) {
  for (int64_t pixel = 0; pixel < args.pixels; ++pixel) {
    for (int64_t channel = 0; channel < args.channels; ++channel) {
      const double sum = load_element(sum_type, args.tile, pixel * args.tile_steps.pixel + channel);
      store_element(args.dtype, args.y, pixel * args.y_steps.pixel + channel * args.y_steps.channel,
                    saturate(sum, args.dtype));
    }
  }
}

}  // namespace

void load_tile(const Microkernels& isa, InputTile& tile, const TileSource& from, const tile::Window& window,
               bool weights, const Activation& activation) {
  tile::Index shape = window.shape;
  for (int i = 0; i < kAxes; ++i) shape[2 + i] += window.before[i] + window.after[i];
  tile.reshape(shape, weights);
  if (tile.size() == 0) return;
  const size_t bytes = element_bytes(tile.dtype());
  if (shape != window.shape || shape[1] % tile.c0() != 0 || (weights && shape[0] % kFractalRows != 0))
    std::memset(tile.data(), 0, tile.size() * bytes);
  if (window.shape[4] == 0) return;

  const Operand& source = from.operand;
  const tile::Index& first = window.offset;
  const Steps source_steps = row_steps(source), tile_steps{tile.strides()[4], 1};
  const layout::CopyPanel copy = layout::panel_kernels(static_cast<int64_t>(bytes), isa.lanes).copy;
  for_each_index({window.shape[0], window.shape[2], window.shape[3]}, [&](const Index3& line) {
    for_each_run(tile, source, first[1], shape[1], [&](int64_t channel, int64_t count) {
      char* row = address(
          from.data, source.dtype,
          source.offset(first[0] + line[0], first[1] + channel, {first[2] + line[1], first[3] + line[2], first[4]}));
      char* to = address(
          tile.data(), tile.dtype(),
          tile.offset({line[0], channel, window.before[0] + line[1], window.before[1] + line[2], window.before[2]}));
      if (tile.dtype() == DType::float32) {
        isa.load({source.dtype, row, source_steps, reinterpret_cast<float*>(to), tile_steps, window.shape[4], count,
                  activation});
      } else {
        copy({row, source_steps.channel, source_steps.pixel}, {to, 1, tile_steps.pixel}, count, window.shape[4], 1);
      }
    });
  });
}

void store_tile(const Microkernels& isa, const Operand& to, void* data, const AccumulatorTile& tile,
                const tile::Placement& placement, const TileEpilogue& epilogue) {
  const tile::Index& first = placement.offset;
  const TileSource& residual = epilogue.residual;
  const bool in_vectors = tile.dtype() == DType::float32 && is_vector_type(to.dtype);
  for (int64_t m = 0, row = first[3]; m < placement.real_m; m += placement.cut_w, ++row) {
    for_each_run(tile, to, first[1], placement.real_n, [&](int64_t channel, int64_t count) {
      const auto in = [&](const Operand& tensor, const void* start) {
        return address(start, to.dtype, tensor.offset(first[0], first[1] + channel, {first[2], row, first[4]}));
      };
      const StoreArgs args{to.dtype,
                           static_cast<const float*>(tile.data()) + tile.offset({0, channel, 0, 0, m}),
                           {tile::kAccumulatorLanes, 1},
                           in(to, data),
                           row_steps(to),
                           residual.data != nullptr ? in(residual.operand, residual.data) : nullptr,
                           row_steps(residual.operand),
                           std::min(placement.cut_w, placement.real_m - m),
                           count,
                           epilogue.scale,
                           epilogue.activation};
      in_vectors ? isa.store(args) : store_elements(args, tile.dtype());
    });
  }
}

}  // namespace tilefold::cpu
