#include "plan/carafe.hpp"

#include <bit>

#include "core/integer.hpp"
#include "core/views.hpp"

namespace tilefold {
namespace {

// More than any memory, and little enough that three such sizes can be added.
constexpr double kHugeBytes = 0x1p60;

CarafeBuffer lay_out(const Dims& shape, size_t offset, size_t element_size, size_t alignment) {
  auto bytes = static_cast<double>(element_size);
  for (const int64_t extent : shape) bytes *= static_cast<double>(extent);
  if (bytes >= kHugeBytes) return {shape, shape, offset, static_cast<size_t>(kHugeBytes)};
  Dims strides = shape;
  int64_t step = 1;
  for (int axis = shape.size() - 1; axis >= 0; --axis) {
    strides[axis] = step;
    step *= shape[axis];
  }
  return {shape, strides, offset, (step * element_size + alignment - 1) / alignment * alignment};
}

CarafeTiling tiling_of(const CarafeProblem& p, const CarafeAxes& b, size_t element_size, const Scratchpad& pad) {
  CarafeTiling t;
  t.block = b;
  const CarafeAxes all = whole_block(p);
  t.grid = {ceil_div(all.ho, b.ho), ceil_div(all.wo, b.wo), ceil_div(all.kh, b.kh),
            ceil_div(all.kw, b.kw), ceil_div(all.g, b.g),   ceil_div(all.cg, b.cg)};
  t.padded_cg = round_up(b.cg, pad.vector_length);
  const auto place = [&](const Dims& shape) {
    const CarafeBuffer buffer = lay_out(shape, t.bytes, element_size, pad.alignment);
    t.bytes += buffer.bytes;
    return buffer;
  };
  t.input = place({ceil_div(b.ho, p.scale) + b.kh, ceil_div(b.wo, p.scale) + b.kw, b.g, t.padded_cg});
  t.mask = place({b.ho, b.wo, b.g, b.kh, b.kw});
  t.output = place({b.ho, b.wo, b.g, t.padded_cg});
  t.jobs = p.batch * t.grid.ho * t.grid.wo * t.grid.g * t.grid.cg;
  return t;
}

// Half as many source pixels or, within one, the next divisor of the scale. So no block holds part of two of them.
int64_t split_extent(int64_t extent, int64_t scale) {
  if (extent > scale) return ceil_div(extent / scale, 2) * scale;
  for (int64_t factor = 2; factor * factor <= extent; ++factor) {
    if (extent % factor == 0) return extent / factor;
  }
  return 1;
}

// Returns false for the least block. Of two axes the longer is split, which keeps the halo small.
bool split(CarafeAxes& b, int64_t scale, int64_t vector_length) {
  if (b.ho > 1 || b.wo > 1) {
    int64_t& longer = b.ho >= b.wo ? b.ho : b.wo;
    longer = split_extent(longer, scale);
  } else if (b.kh > 1 || b.kw > 1) {
    int64_t& longer = b.kh >= b.kw ? b.kh : b.kw;
    longer = ceil_div(longer, 2);
  } else if (b.g > 1) {
    b.g = ceil_div(b.g, 2);
  } else if (b.cg > vector_length) {
    b.cg = round_up(ceil_div(b.cg, 2), vector_length);
  } else {
    return false;
  }
  return true;
}

std::ostream& operator<<(std::ostream& out, const CarafeAxes& a) {
  return tilefold::operator<<(out, Dims{a.ho, a.wo, a.kh, a.kw, a.g, a.cg});
}

}  // namespace

CarafeAxes whole_block(const CarafeProblem& p) {
  return {p.height * p.scale, p.width * p.scale, p.kernel, p.kernel, p.groups, p.channels};
}

CarafeTiling fit_tiles(const CarafeProblem& problem, CarafeAxes block, size_t element_size, const Scratchpad& pad) {
  for (;;) {
    const CarafeTiling tiling = tiling_of(problem, block, element_size, pad);
    if (tiling.bytes <= pad.bytes && static_cast<double>(tiling.bytes) < kHugeBytes) return tiling;
    require(split(block, problem.scale, pad.vector_length), "the scratchpad has ", pad.bytes,
            " bytes, but the least block, of one pixel, one tap and one vector of ", pad.vector_length,
            " channels, needs ", tiling.bytes);
  }
}

CarafeTiling plan_carafe_tiles(const TensorDesc& x, const CarafeOptions& options, const Scratchpad& scratchpad) {
  const CarafeProblem problem = carafe_geometry(x, options);
  require(std::has_single_bit(scratchpad.alignment) && scratchpad.alignment <= kMaxExtent, "alignment is ",
          scratchpad.alignment, ", but must be a power of two below 2^31");
  require(scratchpad.vector_length >= 1 && scratchpad.vector_length <= kMaxExtent, "vector_length is ",
          scratchpad.vector_length, ", but must be from 1 to ", kMaxExtent);
  return fit_tiles(problem, whole_block(problem), element_bytes(x.dtype), scratchpad);
}

std::ostream& operator<<(std::ostream& out, const CarafeTiling& t) {
  out << "block (Ho, Wo, Kh, Kw, G, Cg) " << t.block << ", grid " << t.grid << ", padded Cg " << t.padded_cg << ", "
      << t.jobs << " jobs";
  for (const auto& [name, buffer] : {std::pair{"input", &t.input}, {"mask", &t.mask}, {"output", &t.output}}) {
    out << "; " << name << " " << buffer->bytes << " B, strides " << buffer->strides;
  }
  return out;
}

}  // namespace tilefold
