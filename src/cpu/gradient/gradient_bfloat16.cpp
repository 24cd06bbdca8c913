// The weight gradient on bfloat16 products. Their words hold neighbouring terms of a sum, which here are pixels. So x
// is staged a channel to a plane, and y becomes panels as weights do, with pixels in place of input channels.
#include "cpu/gradient/dense.hpp"
#include "cpu/gradient/tiles.hpp"
#include "cpu/microkernels/matrix/contract.hpp"
#include "cpu/runtime/machine.hpp"
#include "cpu/tile/pair_packing.hpp"

namespace tilefold::cpu::gradient {
namespace {

constexpr int64_t kHalfBytes = 2;

class Bfloat16Kernel final : public DenseKernel {
 public:
  Bfloat16Kernel(const Problem& problem, const Microkernels& isa, const ProductKernels& dot, const Target& target,
                 BlockSize size)
      : DenseKernel(problem, isa, size.inputs, size.outputs),
        dot_(dot),
        width_(int64_t{dot.lanes} * dot.panel_vectors),
        run_(2 * int64_t{dot.long_step}),
        tiles_(problem, run_) {
    tiles_.choose([&](const Tiles::Shape& shape) { return tile_cycles(shape, part_bytes(target)); });
    taps_ = tiles_.tap_offsets(kHalfBytes);
    plane_bytes_ = odd_lines(ceil_div(tiles_.halo_pixels(), 2)) * kWordBytes;
    for (int64_t in = 0; in < inputs_; ++in) rows_.push_back(in * plane_bytes_);
    x_tile_ = scratch_.add<char>((inputs_ + dot.tile_rows) * plane_bytes_);
    y_tile_ = scratch_.add<uint32_t>(tiles_.most_depth() * dot.long_step * pitch_);
    floats_ = scratch_.add<float>(kPartPixels * std::max(inputs_, pitch_));
    steps_ = scratch_.add<int64_t>(tiles_.most_depth());
    const int64_t floats = problem.taps() * inputs_ * pitch_;
    settle({dense_blocks(problem, inputs_, outputs_), tiles_.count(), floats, floats, tiles_.mean_cycles()}, target,
           cat(dot.name, ", ", inputs_, " inputs by ", outputs_, " outputs, ", tiles_.describe()));
  }

 private:
  // Of a row, which pass through floats together.
  static constexpr int64_t kPartPixels = 64;

  [[nodiscard]] double tile_cycles(const Tiles::Shape& shape, double most_bytes) const {
    const Problem& p = problem_;
    const double words = shape.depth * dot_.long_step;
    const double bytes =
        std::max(shape.x_rows * shape.x_pixels * real(inputs_ * kHalfBytes), words * real(pitch_ * kWordBytes));
    if (shape.depth > 1 && bytes > most_bytes) return kDoesNotFit;
    const LoadCost x =
        load_cost(p, isa_, row_steps(p.x, shape.x_step), false, shape.x_rows, shape.x_pixels, real(inputs_));
    const LoadCost y = load_cost(p, isa_, row_steps(p.y), true, shape.y_rows, shape.y_pixels, real(outputs_));
    const double panels = real(ceil_div(outputs_, width_));
    const double products =
        real(p.taps()) * panels * product_cycles(dot_, real(inputs_), real(pitch_ / dot_.lanes) / panels, words);
    return rates().task + 2 * (x.moving + y.moving) + x.fetching + y.fetching + products;
  }

  // Calls `visit(part, its first pixel)`.
  template <class Visit>
  static void for_each_part(const Row& row, Visit visit) {
    for (int64_t first = 0; first < row.pixels; first += kPartPixels) {
      Row part = row;
      part.at[2] += first * row.step;
      part.pixels = std::min(kPartPixels, row.pixels - first);
      visit(part, first);
    }
  }

  [[nodiscard]] uint32_t* panel_at(int64_t column, char* scratch) const {
    return y_tile_.in(scratch) + column * tiles_.most_depth() * dot_.long_step;
  }

  void load(const Sources& sources, const Block& block, const Box& box, char* scratch) const {
    float* floats = floats_.in(scratch);
    tiles_.halo().for_each_row(box, block.x_channel, block.in.count, [&](const Row& row, int64_t pixel) {
      for_each_part(row, [&](const Row& part, int64_t first) {
        sources.x.load(part, floats, {1, kPartPixels});
        isa_.store({DType::bfloat16,
                    floats,
                    {1, kPartPixels},
                    x_tile_.in(scratch) + (pixel + first) * kHalfBytes,
                    {1, plane_bytes_ / kHalfBytes},
                    nullptr,
                    {},
                    part.pixels,
                    part.channels,
                    1,
                    {}});
      });
    });
    Tiles::for_each_y_row(box, block.y_channel, block.out.count, [&](const Row& row, int64_t position) {
      for_each_part(row, [&](const Row& part, int64_t first) {
        sources.y.load(part, floats, {pitch_, 1});
        for (int64_t column = 0; column < part.channels; column += width_) {
          const int64_t count = std::min(width_, part.channels - column);
          dot_.pairs->pair({floats + column, pitch_, 0, part.pixels, 1, count, panel_at(column, scratch), 1,
                            round_up(count, dot_.lanes), (position + first) / 2, 0, 0});
        }
      });
    });
  }

  const float* sum_tiles(const Sources& sources, int64_t index, int64_t first, int64_t end, float* sums,
                         char* scratch) const final {
    const Block block = block_at(index);
    std::array<float, kWidestPanel> scales{};
    ProductArgs call{};
    call.rows = rows_.data();
    call.row_count = block.in.count;
    call.row_step = plane_bytes_;
    call.steps = steps_.in(scratch);
    call.c_step = call.addend_step = input_step_;
    call.long_steps = true;
    call.scales = scales.data();
    for (int64_t tile = first; tile < end; ++tile) {
      const Box box = tiles_.box(tile);
      load(sources, block, box, scratch);
      call.depth = tiles_.list_steps(box, kHalfBytes, steps_.in(scratch));
      for (int64_t column = 0; column < block.out.count; column += width_) {
        call.columns = round_up(std::min(width_, block.out.count - column), dot_.lanes);
        call.b = panel_at(column, scratch);
        scales.fill(1);
        scale_pairs(dot_, panel_at(column, scratch), call.depth * dot_.long_step, call.columns, scales.data());
        for (int64_t tap = 0; tap < problem_.taps(); ++tap) {
          call.a = x_tile_.in(scratch) + taps_[tap];
          call.addend = call.c = sums + tap * tap_step_ + column;
          dot_.multiply_panel(call);
        }
      }
    }
    return sums;
  }

  const ProductKernels& dot_;
  int64_t width_, run_;  // of a whole panel, and the pixels of a step
  int64_t plane_bytes_ = 0;
  Tiles tiles_;
  std::vector<int64_t> taps_, rows_;
  ScratchLayout::Part<char> x_tile_;
  ScratchLayout::Part<uint32_t> y_tile_;
  ScratchLayout::Part<float> floats_;
  ScratchLayout::Part<int64_t> steps_;
};

}  // namespace

WeightGradientOffer plan_bfloat16(const Problem& problem, const Microkernels& isa, const Target& target,
                                  const std::vector<const ProductKernels*>& products) {
  // The halo of a single step must fit in the scratch memory.
  constexpr int64_t kMostTaps = 1024;
  if (problem.x.dtype != DType::bfloat16 || problem.y.dtype != DType::bfloat16) return "needs bfloat16 x and dy";
  if (!problem.prologue.empty()) return "needs no input activation";
  if (problem.taps() > kMostTaps) return cat("needs at most ", kMostTaps, " taps");
  const auto dot = std::ranges::find_if(products, [](const ProductKernels* each) { return is_granted(*each); });
  if (dot == products.end()) return kNotGranted;
  return std::make_unique<const Bfloat16Kernel>(problem, isa, **dot, target, block_size(problem, isa, target));
}

}  // namespace tilefold::cpu::gradient
