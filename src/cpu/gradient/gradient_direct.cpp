// The weight gradient as a matrix product over a halo tile, on the forward pass's panel microkernel: a row is an input
// channel at one tap, the columns are output channels, and the sum runs over the tile's pixels.
//
// "mirrored" is the same with x and y exchanged, so that the vectors run along the inputs where the outputs are few.
#include <cstring>

#include "cpu/gradient/dense.hpp"
#include "cpu/gradient/tiles.hpp"

namespace tilefold::cpu::gradient {
namespace {

class DirectKernel : public DenseKernel {
 public:
  DirectKernel(const Problem& problem, const Microkernels& isa, const Target& target, BlockSize size)
      : DenseKernel(problem, isa, size.inputs, size.outputs),
        x_pitch_(spread_pitch(inputs_)),
        by_tap_(inputs_ >= kLeastInputsForOneTap),
        tiles_(problem, 1) {
    tiles_.choose([&](const Tiles::Shape& shape) { return tile_cycles(shape, part_bytes(target)); });
    taps_ = tiles_.tap_offsets(x_pitch_);
    rows_.resize(by_tap_ ? inputs_ : inputs_ * problem.taps());
    for (int64_t in = 0; in < inputs_; ++in) {
      if (by_tap_) rows_[in] = in;
      for (int64_t t = 0; t < problem.taps() && !by_tap_; ++t)
        rows_[(in * input_step_ + t * tap_step_) / pitch_] = taps_[t] + in;
    }
    x_tile_ = scratch_.add<float>(tiles_.halo_pixels() * x_pitch_);
    y_tile_ = scratch_.add<float>(tiles_.most_depth() * pitch_);
    steps_ = scratch_.add<int64_t>(tiles_.most_depth());
    lines_ = scratch_.add<const char*>(LineQueue::kCapacity);
    const int64_t floats = problem.taps() * inputs_ * pitch_;
    settle({dense_blocks(problem, inputs_, outputs_), tiles_.count(), floats, floats, tiles_.mean_cycles()}, target,
           cat(inputs_, " inputs by ", outputs_, " outputs, ", tiles_.describe()));
  }

 private:
  // The terms [first, end) of a tile.
  struct Terms {
    int64_t first, end;
  };

  [[nodiscard]] double tile_cycles(const Tiles::Shape& shape, double most_bytes) const {
    const Problem& p = problem_;
    const double floats = std::max(shape.x_rows * shape.x_pixels * real(x_pitch_), shape.depth * real(pitch_));
    if (shape.depth > 1 && floats * sizeof(float) > most_bytes) return kDoesNotFit;
    const LoadCost x =
        load_cost(p, isa_, row_steps(p.x, shape.x_step), true, shape.x_rows, shape.x_pixels, real(inputs_));
    const LoadCost y = load_cost(p, isa_, row_steps(p.y), true, shape.y_rows * real(ceil_div(outputs_, panel_)),
                                 shape.y_pixels, real(std::min(outputs_, panel_)));
    const double products = by_tap_ ? real(p.taps()) * panels_cycles(isa_, inputs_, outputs_, shape.depth)
                                    : panels_cycles(isa_, inputs_ * p.taps(), outputs_, shape.depth);
    return rates().task + x.moving + y.moving + overlapped(products, x.fetching + y.fetching);
  }

  // From the first term at which the tap lies inside x to the last.
  [[nodiscard]] Terms terms_inside(const Box& box, const Index3& tap) const {
    Terms terms{0, box.size[kImages] - 1};
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = problem_.axes[i];
      const int64_t size = box.size[kZ + i],
                    start = box.first[kZ + i] * axis.stride + tap[i] * axis.dilation - axis.pad;
      const int64_t first = start >= 0 ? 0 : ceil_div(-start, axis.stride);
      const int64_t last =
          start + (size - 1) * axis.stride < axis.in ? size - 1 : floor_div(axis.in - 1 - start, axis.stride);
      if (first > last) return {0, 0};
      terms = {terms.first * size + first, terms.end * size + last};
    }
    return {terms.first, terms.end + 1};
  }

  // y lies in panels, each with whole vectors for a pixel.
  void load(const Sources& sources, const Block& block, const Box& box, char* scratch) const {
    tiles_.halo().for_each_row(box, block.x_channel, block.in.count, [&](const Row& row, int64_t pixel) {
      sources.x.load(row, x_tile_.in(scratch) + pixel * x_pitch_, {x_pitch_, 1});
    });
    Tiles::for_each_y_row(box, block.y_channel, block.out.count, [&](Row row, int64_t position) {
      for (int64_t first = 0; first < block.out.count; first += panel_) {
        row.first_channel = block.y_channel + first;
        row.channels = std::min(panel_, block.out.count - first);
        const int64_t width = round_up(row.channels, isa_.lanes);
        sources.y.load(row, y_tile_.in(scratch) + first * tiles_.most_depth() + position * width, {width, 1});
      }
    });
  }

  void multiply(const Block& block, const Box& box, float* sums, LineQueue& queue, char* scratch) const {
    const int64_t depth = tiles_.list_steps(box, x_pitch_, steps_.in(scratch));
    for (int64_t first = 0; first < block.out.count; first += panel_) {
      const int64_t width = round_up(std::min(panel_, block.out.count - first), isa_.lanes);
      const auto product = [&](int64_t x_offset, int64_t rows, Terms terms, float* to, int64_t step) {
        const Lookahead lookahead = queue.take(1, nullptr, 0);
        if (terms.first == terms.end) return;
        isa_.dot.multiply_panel({x_tile_.in(scratch) + x_offset, rows_.data(), rows, steps_.in(scratch) + terms.first,
                                 terms.end - terms.first,
                                 y_tile_.in(scratch) + first * tiles_.most_depth() + terms.first * width, width,
                                 to + first, step, to + first, step, lookahead});
      };
      if (!by_tap_) {
        product(0, std::ssize(rows_), {0, depth}, sums, pitch_);
        continue;
      }
      int64_t t = 0;
      for_each_index(kernel_of(problem_), [&](const Index3& tap) {
        product(taps_[t], block.in.count, terms_inside(box, tap), sums + t * tap_step_, input_step_);
        ++t;
      });
    }
  }

  const float* sum_tiles(const Sources& sources, int64_t index, int64_t first, int64_t end, float* sums,
                         char* scratch) const final {
    const Block block = block_at(index);
    // What is multiplied but never loaded must not hold denormals, which some processors are slow on.
    if (block.out.count % isa_.lanes != 0)
      std::memset(y_tile_.in(scratch), 0, tiles_.most_depth() * pitch_ * sizeof(float));
    if (!by_tap_ && block.in.count < inputs_)
      std::memset(x_tile_.in(scratch), 0, tiles_.halo_pixels() * x_pitch_ * sizeof(float));
    LineQueue queue(lines_.in(scratch));
    for (int64_t tile = first; tile < end; ++tile) {
      const Box box = tiles_.box(tile);
      load(sources, block, box, scratch);
      queue.restart(ceil_div(block.out.count, panel_) * (by_tap_ ? problem_.taps() : 1));
      if (tile + 1 < end && is_worth_prefetching(problem_)) {
        const Box next = tiles_.box(tile + 1);
        tiles_.halo().for_each_row(next, block.x_channel, block.in.count,
                                   [&](const Row& row, int64_t) { sources.x.expect_load(row, queue); });
        Tiles::for_each_y_row(next, block.y_channel, block.out.count,
                              [&](const Row& row, int64_t) { sources.y.expect_load(row, queue); });
      }
      multiply(block, box, sums, queue, scratch);
    }
    return sums;
  }

  int64_t x_pitch_;
  bool by_tap_;
  Tiles tiles_;
  std::vector<int64_t> taps_, rows_;
  ScratchLayout::Part<float> x_tile_, y_tile_;
  ScratchLayout::Part<int64_t> steps_;
  ScratchLayout::Part<const char*> lines_;
};

// At stride 1, tap j pairs y[o] with x[o + j*dilation - pad]. Seen from x, the flipped tap pairs x with y likewise.
Problem mirror(Problem problem) {
  std::swap(problem.x, problem.y);
  std::swap(problem.in_channels, problem.out_channels);
  std::swap(problem.w.in_stride, problem.w.out_stride);
  for (int i = 0; i < kAxes; ++i) {
    Axis& axis = problem.axes[i];
    std::swap(axis.in, axis.out);
    axis.pad = (axis.kernel - 1) * axis.dilation - axis.pad;
    problem.w.stride[i] = -problem.w.stride[i];
  }
  return problem;
}

class MirroredKernel final : public DirectKernel {
 public:
  using DirectKernel::DirectKernel;

  void run(const WeightGradientArgs& args) const override {
    const auto& [z, y, x] = problem_.axes;
    const int64_t last_tap = -problem_.w.offset(0, 0, 0, {z.kernel - 1, y.kernel - 1, x.kernel - 1});
    char* w = static_cast<char*>(args.w) + last_tap * static_cast<int64_t>(element_bytes(problem_.w.dtype));
    DirectKernel::run({args.y, args.x, w, args.workspace, args.context});
  }
};

template <class Kind>
WeightGradientOffer offer(const Problem& problem, const Microkernels& isa, const Target& target) {
  // One input's sums and their total must fit in the scratch memory.
  constexpr int64_t kMostTaps = 32768;
  if (problem.taps() > kMostTaps) return cat("needs at most ", kMostTaps, " taps");
  return std::make_unique<const Kind>(problem, isa, target, block_size(problem, isa, target));
}

}  // namespace

WeightGradientOffer plan_direct(const Problem& problem, const Microkernels& isa, const Target& target) {
  return offer<DirectKernel>(problem, isa, target);
}

WeightGradientOffer plan_mirrored(const Problem& problem, const Microkernels& isa, const Target& target) {
  if (std::ranges::any_of(problem.axes, [](const Axis& axis) { return axis.stride != 1; })) return "needs stride 1";
  if (problem.out_channels >= problem.in_channels) return "needs fewer output channels than input channels";
  return offer<MirroredKernel>(mirror(problem), isa, target);
}

}  // namespace tilefold::cpu::gradient
