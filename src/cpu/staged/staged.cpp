// The staged algorithm: convolution as a matrix-unit accelerator runs it. It loads tiles into an input buffer,
// multiplies them into an accumulator buffer, and stores that. staged_tiling.hpp has the loops' order.
//
// Packed: the bias, then the weights as a blocked tensor of (group, output channel, 1, tap, input channel), whose taps
// are those of each phase in turn. So an NZ2NZ load of them gives the panels that the microkernel reads.
#include "cpu/staged/staged.hpp"

#include <utility>

#include "cpu/runtime/cost.hpp"
#include "cpu/staged/staged_tiling.hpp"
#include "cpu/staged/tile_moves.hpp"

namespace tilefold::cpu {
namespace {

using tile::kAccumulatorLanes;

class StagedKernel final : public Kernel {
 public:
  StagedKernel(const Problem& problem, const Microkernels& isa, const Target& target, Lowering lowering,
               const StagedTiling& tiling)
      : problem_(problem),
        isa_(isa),
        lowering_(std::move(lowering)),
        tiling_(tiling),
        width_(std::min<int64_t>(kAccumulatorLanes, isa.lanes)),
        bias_floats_(round_up(problem.groups * problem.out_channels, kAccumulatorLanes)),
        workers_(target.workers) {
    const int64_t block = lowering_.taps * problem.in_channels * width_;
    weights_ = {.batch_stride = ceil_div(problem.out_channels, width_) * block,
                .channel_stride = 1,
                .stride = {0, problem.in_channels * width_, width_},
                .block = width_,
                .block_stride = block};
    ScratchLayout scratch;
    input_ = scratch.add<float>(tiling.window_floats + tiling.weight_floats);
    sums_ = scratch.add<float>(tiling.sum_floats);
    rows_ = scratch.add<int64_t>(tiling.rows.size * tiling.columns.size);
    steps_ = scratch.add<int64_t>(lowering_.most_taps * tiling.ins.size);
    schedule_ = Schedule(
        problem.batch * problem.groups * lowering_.axes[0].positions * tiling.rows.count() * tiling.columns.count(),
        target, scratch.bytes());
  }

  [[nodiscard]] Needs needs() const override {
    // A panel of one vector loads once for each multiply.
    constexpr double kCyclesPerVector = 1.3, kCyclesPerByte = 0.15;
    const double cycles = problem_.flops() / 2 / real(width_) * kCyclesPerVector +
                          (tiling_.traffic.through_memory() + tiling_.traffic.sums) * kCyclesPerByte;
    return {.estimated_seconds = cycles / workers_ / rates().cycles_per_second * schedule_.slowdown(),
            .workspace_bytes = schedule_.workspace_bytes(),
            .packed_bytes = (bias_floats_ + problem_.groups * weights_.batch_stride) * sizeof(float),
            .packed_format = cat("staged:", width_, ':', lowering_.format()),
            .detail = cat(isa_.name, ", ", tiling_.describe(problem_))};
  }

  void pack(const PackArgs& args) const override {
    const WeightReader reader(problem_, isa_, args);
    auto* packed = static_cast<float*>(args.packed);
    reader.read_bias(0, problem_.groups * problem_.out_channels, packed);
    const Pieces outs{problem_.out_channels, width_}, ins{problem_.in_channels, WeightReader::kBufferFloats / width_};
    run_evenly(*args.context.executor, problem_.groups * outs.count(), problem_.least_bytes(), [&](int64_t task) {
      const int64_t group = task / outs.count(), out = task % outs.count() * width_;
      const int64_t count = outs.size_of(task % outs.count());
      std::array<float, WeightReader::kBufferFloats> buffer;  // NOLINT(*-member-init): filled as far as it is read
      float* to = packed + bias_floats_ + weights_.offset(group, out, {});
      for (const Unit& unit : lowering_.units) {
        lowering_.for_each_tap(unit, lowering_.products[unit.first_product], [&](Tap z, Tap y, Tap x) {
          for (int64_t i = 0; i < ins.count(); to += ins.size_of(i++) * width_) {
            reader.read(group * outs.total + out, count, i * ins.size, ins.size_of(i), {z.index, y.index, x.index},
                        {1, 1, 1}, buffer.data());
            copy_padded(isa_, buffer.data(), count, to, width_, ins.size_of(i), count, width_);
          }
        });
      }
    });
  }

  void run(const RunArgs& args) const override {
    schedule_.run(args, [&](int64_t task, char* scratch) { run_task(args, task, scratch); });
  }

 private:
  struct Task {
    const RunArgs& args;
    char* scratch;
    InputTile window, weights;
    AccumulatorTile sums;
    int64_t image = 0, group = 0;
    Index3 first{}, size{};  // of its positions
  };

  void load_window(Task& task, int64_t in_tile) const {
    tile::Window window{{task.image, task.group * problem_.in_channels + in_tile * tiling_.ins.size},
                        {1, tiling_.ins.size_of(in_tile)}};
    for (int i = 0; i < kAxes; ++i) {
      const LoweredAxis& axis = lowering_.axes[i];
      const int64_t begin = task.first[i] * axis.in_step + axis.min_offset, extent = window_extent(axis, task.size[i]);
      window.offset[2 + i] = std::clamp<int64_t>(begin, 0, problem_.axes[i].in);
      window.shape[2 + i] = std::clamp<int64_t>(begin + extent, 0, problem_.axes[i].in) - window.offset[2 + i];
      window.before[i] = std::clamp<int64_t>(-begin, 0, extent);
      window.after[i] = extent - window.before[i] - window.shape[2 + i];
    }
    load_tile(isa_, task.window, {problem_.x, task.args.x}, window, false, problem_.prologue.activation);
  }

  // Adds the product of the two input tiles to the accumulator, whose pixels are rows of `cut_w`.
  void multiply(const Task& task, const Unit& unit, int64_t cut_w) const {
    const auto& axes = lowering_.axes;
    const InputTile& window = task.window;
    const int64_t pixels = task.sums.shape()[4], outs = task.sums.shape()[1];
    int64_t *rows = rows_.in(task.scratch), *steps = steps_.in(task.scratch), depth = 0;
    for (int64_t y = 0; y < pixels / cut_w; ++y) {
      for (int64_t x = 0; x < cut_w; ++x)
        rows[y * cut_w + x] = window.offset({0, 0, 0, y * axes[1].in_step, x * axes[2].in_step});
    }
    lowering_.for_each_tap(unit, lowering_.products[unit.first_product], [&](Tap z, Tap y, Tap x) {
      for (int64_t in = 0; in < window.shape()[1]; ++in, ++depth) {
        steps[depth] = in % kAccumulatorLanes != 0
                           ? steps[depth - 1] + 1
                           : window.offset({0, in, z.offset - axes[0].min_offset, y.offset - axes[1].min_offset,
                                            x.offset - axes[2].min_offset});
      }
    });
    ProductArgs call{};
    call.a = static_cast<const float*>(window.data());
    call.rows = rows;
    call.row_count = pixels;
    call.addend_step = call.c_step = kAccumulatorLanes;
    for (int64_t out = 0; out < outs; out += width_) {
      call.columns = std::min(width_, outs - out);
      call.addend = call.c = static_cast<float*>(task.sums.data()) + task.sums.offset({0, out});
      for (int64_t k = 0; k < depth; k += kLongestSum) {
        call.steps = steps + k;
        call.depth = std::min(kLongestSum, depth - k);
        call.b = static_cast<const float*>(task.weights.data()) + task.weights.offset({0, out}) + k * width_;
        isa_.dot.multiply_panel(call);
      }
    }
  }

  // One phase's outputs are a strided view of y, or of the residual.
  [[nodiscard]] TileSource phase_view(Operand tensor, const void* data, const Unit& unit) const {
    if (data == nullptr) return {};
    int64_t offset = 0;
    for (int i = 0; i < kAxes; ++i) {
      offset += lowering_.axes[i].phases[unit.phase[i]].first_output * tensor.stride[i];
      tensor.stride[i] *= lowering_.axes[i].positions > 1 ? lowering_.axes[i].out_step : 0;
    }
    return {tensor, static_cast<const char*>(data) + offset * static_cast<int64_t>(element_bytes(tensor.dtype))};
  }

  void compute(Task& task, const Unit& unit, int64_t out_tile, const Index3& size) const {
    const Product& product = lowering_.products[unit.first_product];
    const int64_t out = out_tile * tiling_.outs.size, outs = tiling_.outs.size_of(out_tile), pixels = size[1] * size[2];
    const int64_t channel = task.group * problem_.out_channels + out;
    const auto* packed = static_cast<const float*>(task.args.packed);
    task.sums.reshape(pixels, outs);
    for (int64_t n = 0; n < outs; n += kAccumulatorLanes) {
      copy_padded(isa_, packed + channel + n, 0, static_cast<float*>(task.sums.data()) + task.sums.offset({0, n}),
                  kAccumulatorLanes, pixels, std::min(kAccumulatorLanes, outs - n), kAccumulatorLanes);
    }
    for (int64_t in_tile = 0; product.taps > 0 && in_tile < tiling_.ins.count(); ++in_tile) {
      if (tiling_.ins.count() > 1) load_window(task, in_tile);
      load_tile(isa_, task.weights, {weights_, packed + bias_floats_},
                {{task.group, out, 0, product.first_tap, in_tile * tiling_.ins.size},
                 {1, outs, 1, product.taps, tiling_.ins.size_of(in_tile)}});
      multiply(task, unit, size[2]);
    }
    const TileSource y = phase_view(problem_.y, task.args.y, unit);
    store_tile(isa_, y.operand, const_cast<void*>(y.data), task.sums,
               {{task.image, channel, task.first[0], task.first[1], task.first[2]}, pixels, outs, size[2]},
               {phase_view(problem_.residual, task.args.residual, unit), problem_.epilogue.output_scale,
                problem_.epilogue.activation});
  }

  // Tasks run over (image, group, depth, rows, columns).
  void run_task(const RunArgs& args, int64_t index, char* scratch) const {
    float* input = input_.in(scratch);
    Task task{args,
              scratch,
              {DType::float32, input + tiling_.weight_floats, tiling_.window_floats, tiling_.input_c0()},
              {DType::float32, input, tiling_.weight_floats, width_},
              {DType::float32, sums_.in(scratch), tiling_.sum_floats}};
    const auto next = [&](int64_t count) { return std::exchange(index, index / count) % count; };
    const int64_t column = next(tiling_.columns.count()), row = next(tiling_.rows.count());
    task.first = {next(lowering_.axes[0].positions), row * tiling_.rows.size, column * tiling_.columns.size};
    task.size = {1, tiling_.rows.size_of(row), tiling_.columns.size_of(column)};
    task.group = next(problem_.groups);
    task.image = index;
    if (tiling_.ins.count() == 1) load_window(task, 0);
    for (const Unit& unit : lowering_.units) {
      Index3 size{};
      for (int i = 0; i < kAxes; ++i) {
        size[i] =
            std::min(task.size[i], phase_positions(problem_.axes[i], lowering_.axes[i], unit.phase[i]) - task.first[i]);
      }
      if (std::ranges::min(size) <= 0) continue;
      for (int64_t out_tile = 0; out_tile < tiling_.outs.count(); ++out_tile) compute(task, unit, out_tile, size);
    }
  }

  Problem problem_;
  const Microkernels& isa_;
  Lowering lowering_;
  StagedTiling tiling_;
  int64_t width_, bias_floats_;  // a panel is one vector wide
  int workers_;
  Operand weights_;
  Schedule schedule_;
  ScratchLayout::Part<float> input_, sums_;
  ScratchLayout::Part<int64_t> rows_, steps_;
};

}  // namespace

Offer plan_staged(const Problem& problem, const Microkernels& isa, const Target& target) {
  if (const char* reason = cannot_tile(problem)) return reason;
  Lowering lowering(problem, PhaseForm::aligned, 1, false);
  const auto tiling = fit_tiles(problem, lowering, target.buffers);
  if (const auto* reason = std::get_if<std::string>(&tiling)) return *reason;
  return std::make_unique<const StagedKernel>(problem, isa, target, std::move(lowering),
                                              std::get<StagedTiling>(tiling));
}

}  // namespace tilefold::cpu
