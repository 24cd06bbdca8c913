// GEMM + col2im, for transposed layers with large kernels or strides.
//
// Each input pixel is multiplied by a whole row of the kernel at once, giving (x tap, channel) columns that are then
// added into the output tile. So the vectors are full even with one output channel and a small stride, and no padding
// is multiplied. A task owns a box of outputs, and each output gets its terms in the order of the kernel's rows and
// then of the input's pixels, whatever the box. Where the stride leaves most outputs to the bias alone, the boxes
// still write y in its own order, which a cut by phases cannot.
#include <numeric>

#include "cpu/conv/algorithms.hpp"
#include "cpu/runtime/cost.hpp"
#include "cpu/tile/packing.hpp"
#include "cpu/tile/tensor_io.hpp"

namespace tilefold::cpu {
namespace {

constexpr int64_t kCol2imBlockChannels = 64, kCol2imUnitColumns = 256, kCol2imSlabChannels = 512;

// The layer whose phases are this one's taps, and whose packed weights are therefore the ones wanted here.
Problem spread_out(Problem problem) {
  for (Axis& axis : problem.axes) axis = {.in = 1, .out = axis.kernel, .kernel = axis.kernel, .stride = axis.kernel};
  return problem;
}

struct Range {
  int64_t first, count;
};

// The inputs that taps [first_tap, last_tap] bring into a range of outputs.
Range inputs_for(const Axis& axis, Range outputs, int64_t first_tap, int64_t last_tap) {
  const int64_t start = outputs.first + axis.pad;
  const int64_t first = std::max<int64_t>(ceil_div(start - last_tap * axis.dilation, axis.stride), 0);
  const int64_t end = std::min(ceil_div(start + outputs.count - first_tap * axis.dilation, axis.stride), axis.in);
  return {first, std::max<int64_t>(end - first, 0)};
}

class Col2imKernel final : public Kernel {
 public:
  Col2imKernel(const Problem& problem, const Microkernels& isa)
      : problem_(problem),
        isa_(isa),
        blocks_(Pieces::even(problem.out_channels, kCol2imBlockChannels, isa.lanes)),
        taps_(spread_out(problem), PhaseForm::aligned, kCol2imUnitColumns / blocks_.size, true),
        layout_(problem, taps_, blocks_, Pieces::even(problem.in_channels, kCol2imSlabChannels, 1),
                {isa.lanes, isa.dot.panel_vectors}),
        pitch_(spread_pitch(problem.in_channels)) {}

  /// Gives the reason to decline, or null.
  const char* settle(const Target& target) {
    const auto& axes = problem_.axes;
    const Index5 extent{problem_.groups * blocks_.count(), problem_.batch, axes[0].out, axes[1].out, axes[2].out};
    const TaskCost cost = [this](const Index5& size) { return task_cycles(size); };
    grid_ = search_grid(extent, kRatedWorkers, cost);
    if (grid_.cycles == kDoesNotFit) return kNoTaskFits;
    if (is_beaten(grid_.cycles, target)) return kBeaten;
    const double cycles = grid_.cycles + pack_cycles(problem_, target, real(layout_.floats()));
    if (target.workers != kRatedWorkers) grid_ = search_grid(extent, target.workers, cost);
    const Index5 size = grid_.largest();
    const int64_t pixels = size[kImages] * most_inputs(size, 0) * most_inputs(size, 1) * most_inputs(size, 2);
    for (int64_t k = 0; k < layout_.slabs.size; ++k) steps_.push_back(k);
    line_ = size[kX] + 2 * reach(2);
    ScratchLayout scratch;
    tile_ = scratch.add<float>(pixels * pitch_);
    rows_ = scratch.add<int64_t>(pixels);
    columns_ = scratch.add<float>(pixels * unit_columns());
    sums_ = scratch.add<float>(positions_in(size) / size[kX] * line_ * blocks_.size);
    schedule_ = Schedule(grid_.tasks(), target, scratch.bytes());
    seconds_ = estimated_seconds(cycles, target, schedule_);
    return nullptr;
  }

  [[nodiscard]] Needs needs() const override {
    const Index5 size = grid_.largest();
    return {.estimated_seconds = seconds_,
            .workspace_bytes = schedule_.workspace_bytes(),
            .packed_bytes = static_cast<size_t>(layout_.floats()) * sizeof(float),
            .packed_format = "col2im:" + layout_.format(taps_),
            .detail = cat(isa_.name, ", ", grid_.tasks(), " tasks of ", size[kImages], "x", size[kZ], "x", size[kY],
                          "x", size[kX], " outputs by ", size[kColumns], " blocks of ", blocks_.size, " channels")};
  }

  void pack(const PackArgs& args) const override {
    layout_.for_each_slab(args,
                          [&](const PackedLayout::Slab& slab) { layout_.pack(problem_, taps_, isa_, args, slab); });
  }

  void run(const RunArgs& args) const override {
    schedule_.run(args, [&](int64_t task, char* scratch) {
      Work work{{problem_, isa_, args}, static_cast<const float*>(args.packed), scratch, grid_.box(task), {}};
      for (int i = 0; i < kAxes; ++i)
        work.inputs[i] = inputs_for(problem_.axes[i], outputs(work.box, i), 0, problem_.axes[i].kernel - 1);
      for (int64_t i = 0; i < work.box.size[kColumns]; ++i) {
        const int64_t column = work.box.first[kColumns] + i, group = column / blocks_.count();
        if (i == 0 || column % blocks_.count() == 0) stage(work, group);
        compute(work, group, column % blocks_.count());
      }
    });
  }

 private:
  struct Work {
    TensorIo io;
    const float* packed;
    char* scratch;
    Box box;
    std::array<Range, kAxes> inputs;
  };

  static Range outputs(const Box& box, int axis) { return {box.first[kZ + axis], box.size[kZ + axis]}; }
  [[nodiscard]] int64_t reach(int axis) const {
    return (problem_.axes[axis].kernel - 1) * problem_.axes[axis].dilation;
  }
  [[nodiscard]] int64_t unit_columns() const { return layout_.panels.padded(taps_.units[0].phases * blocks_.size); }
  [[nodiscard]] int64_t most_inputs(const Index5& size, int axis) const {
    return std::min(problem_.axes[axis].in, ceil_div(size[kZ + axis] + reach(axis), problem_.axes[axis].stride));
  }

  [[nodiscard]] double task_cycles(const Index5& size) const {
    constexpr double kFloat = sizeof(float);
    const auto& own = rates().col2im;
    const auto& axes = problem_.axes;
    const double width = real(most_inputs(size, 2)), channels = real(blocks_.size), columns = real(size[kColumns]);
    const double staged_lines = real(size[kImages]) * real(most_inputs(size, 0)) * real(most_inputs(size, 1));
    const double out_lines = real(positions_in(size)) / real(size[kX]), line = real(size[kX]) + 2 * real(reach(2));
    const double held =
        (staged_lines * width * real(pitch_ + unit_columns() + 2) + out_lines * line * channels) * kFloat;
    if (held > kMaxScratchBytes - 4096) return kDoesNotFit;
    // The lines that one unit multiplies, and the share of the boxes that any tap reaches.
    const double mean_lines = std::min(staged_lines, out_lines / real(axes[0].stride * axes[1].stride));
    const double reached = std::min(1.0, mean_lines * real(axes[0].kernel * axes[1].kernel));
    const double lines = std::max(1.0, mean_lines), units = reached * real(std::ssize(taps_.units));
    const int64_t vectors = unit_columns() / isa_.lanes, panels = ceil_div(vectors, isa_.dot.panel_vectors);
    const double slabs = real(layout_.slabs.count());
    const double products =
        real(panels) * slabs *
        product_cycles(isa_.dot, lines * width, real(vectors) / real(panels), real(layout_.slabs.size));
    const double runs =
        axes[2].dilation == 1 ? real(vectors) : real(taps_.units[0].phases * ceil_div(blocks_.size, isa_.lanes));
    const double store =
        (1 + reached) * out_lines * move_cycles(isa_.lanes, row_steps(problem_.y), true, real(size[kX]), channels);
    const double stagings = reached * std::max(1.0, columns / real(blocks_.count()));
    const double stage = stagings * staged_lines *
                         move_cycles(isa_.lanes, row_steps(problem_.x), true, width, real(problem_.in_channels));
    const double weights = columns * units * real(unit_columns() * problem_.in_channels) * kFloat;
    const double moved =
        (stagings * staged_lines * width * real(pitch_) + columns * real(positions_in(size)) * channels) * kFloat;
    const double spilled = reached * overflow(held + weights) * (weights + held * columns);
    const double cold =
        fetched_share(0, real(positions_in(size)) / real(problem_.batch) / real(problem_.out_pixels())) * weights;
    return rates().task + stage +
           columns * (units * (products + lines * width * (runs + 1) * own.per_added_vector) + store) +
           fetch_cycles(moved + spilled * own.spill + reached * cold, problem_.least_bytes());
  }

  // Calls `visit(image, z, y)` for each line of two ranges, with the image counted within the box.
  template <class Visit>
  static void for_each_line(const Box& box, Range along_z, Range along_y, Visit visit) {
    for (int64_t n = 0; n < box.size[kImages]; ++n) {
      for (int64_t z = along_z.first; z < along_z.first + along_z.count; ++z) {
        for (int64_t y = along_y.first; y < along_y.first + along_y.count; ++y) visit(n, z, y);
      }
    }
  }

  static int64_t line_index(Range along_z, Range along_y, int64_t n, int64_t z, int64_t y) {
    return (n * along_z.count + z - along_z.first) * along_y.count + y - along_y.first;
  }

  void stage(const Work& work, int64_t group) const {
    const Range along_z = work.inputs[0], along_y = work.inputs[1], along_x = work.inputs[2];
    for_each_line(work.box, along_z, along_y, [&](int64_t n, int64_t z, int64_t y) {
      work.io.load({work.box.first[kImages] + n,
                    {z, y, along_x.first},
                    along_x.count,
                    1,
                    group * problem_.in_channels,
                    problem_.in_channels},
                   tile_.in(work.scratch) + line_index(along_z, along_y, n, z, y) * along_x.count * pitch_,
                   {pitch_, 1});
    });
  }

  // The place of output x = `box.first[kX] - reach` in a line of sums.
  [[nodiscard]] float* sums_at(const Work& work, int64_t n, int64_t z, int64_t y, int64_t channels) const {
    return sums_.in(work.scratch) + line_index(outputs(work.box, 0), outputs(work.box, 1), n, z, y) * line_ * channels;
  }

  // Multiplies the inputs by some x taps of one row of the kernel, and adds the columns to the sums.
  void add_unit(const Work& work, const Unit& unit, const float* weights, int64_t channels) const {
    const auto& axes = problem_.axes;
    const Range along_z = inputs_for(axes[0], outputs(work.box, 0), unit.phase[0], unit.phase[0]);
    const Range along_y = inputs_for(axes[1], outputs(work.box, 1), unit.phase[1], unit.phase[1]);
    const Range along_x = inputs_for(axes[2], outputs(work.box, 2), unit.phase[2], unit.phase[2] + unit.phases - 1);
    int64_t *rows = rows_.in(work.scratch), count = 0;
    for_each_line(work.box, along_z, along_y, [&](int64_t n, int64_t z, int64_t y) {
      const int64_t start =
          line_index(work.inputs[0], work.inputs[1], n, z, y) * work.inputs[2].count - work.inputs[2].first;
      for (int64_t x = along_x.first; x < along_x.first + along_x.count; ++x) rows[count++] = (start + x) * pitch_;
    });
    if (count == 0) return;
    const int64_t step = layout_.panels.padded(unit.phases * channels);
    float* columns = columns_.in(work.scratch);
    weights += step;
    for (int64_t slab = 0; slab < layout_.slabs.count(); ++slab) {
      const int64_t depth = layout_.slabs.size_of(slab);
      layout_.panels.for_each(step, [&](int64_t first, int64_t, int64_t width) {
        const float* next = weights + depth * width;
        isa_.dot.multiply_panel(
            {tile_.in(work.scratch) + slab * layout_.slabs.size,
             rows,
             count,
             steps_.data(),
             depth,
             weights,
             width,
             slab == 0 ? nullptr : columns + first,
             step,
             columns + first,
             step,
             {reinterpret_cast<const char*>(next), depth * width * int64_t{sizeof(float)}, nullptr, 0}});
        weights = next;
      });
    }
    const auto landing = [&](int axis, int64_t input) {
      return input * axes[axis].stride + unit.phase[axis] * axes[axis].dilation - axes[axis].pad;
    };
    const int64_t run = axes[2].dilation == 1 ? unit.phases : 1;
    for_each_line(work.box, along_z, along_y, [&](int64_t n, int64_t z, int64_t y) {
      float* to = sums_at(work, n, landing(0, z), landing(1, y), channels) +
                  (landing(2, along_x.first) - work.box.first[kX] + reach(2)) * channels;
      for (int64_t tap = 0; tap < unit.phases; tap += run) {
        isa_.accumulate({columns + tap * channels, step, to + tap * axes[2].dilation * channels,
                         axes[2].stride * channels, along_x.count, run * channels});
      }
      columns += along_x.count * step;
    });
  }

  void compute(const Work& work, int64_t group, int64_t block) const {
    const Box& box = work.box;
    const int64_t channels = blocks_.size_of(block);
    const float* bias = work.packed + layout_.offset(group, block, 0);
    const bool reached = std::ranges::all_of(work.inputs, [](Range inputs) { return inputs.count > 0; });
    if (reached) {
      copy_padded(isa_, bias, 0, sums_.in(work.scratch), channels, positions_in(box.size) / box.size[kX] * line_,
                  channels, channels);
      for (const Unit& unit : taps_.units)
        add_unit(work, unit, work.packed + layout_.offset(group, block, unit.first_product), channels);
    }
    for_each_line(box, outputs(box, 0), outputs(box, 1), [&](int64_t n, int64_t z, int64_t y) {
      work.io.store({box.first[kImages] + n,
                     {z, y, box.first[kX]},
                     box.size[kX],
                     1,
                     group * blocks_.total + block * blocks_.size,
                     channels},
                    reached ? sums_at(work, n, z, y, channels) + reach(2) * channels : bias,
                    {reached ? channels : 0, 1});
    });
  }

  Problem problem_;
  const Microkernels& isa_;
  Pieces blocks_;
  Lowering taps_;
  PackedLayout layout_;
  int64_t pitch_, line_ = 0;  // floats of a staged pixel; pixels in a line of sums, with its margins
  Grid grid_;
  double seconds_ = 0;
  std::vector<int64_t> steps_;
  Schedule schedule_;
  ScratchLayout::Part<float> tile_, columns_, sums_;
  ScratchLayout::Part<int64_t> rows_;
};

}  // namespace

Offer plan_col2im(const Problem& problem, const Microkernels& isa, const Target& target) {
  if (!problem.transposed) return "needs a transposed convolution";
  if (const char* reason = cannot_tile(spread_out(problem))) return reason;
  int64_t terms = 1;
  for (const Axis& axis : problem.axes)
    terms *= ceil_div(axis.kernel, axis.stride / std::gcd(axis.stride, axis.dilation));
  // They are added one by one.
  if (terms > kLongestSum) return decline("needs at most ", kLongestSum, " taps to meet in an output");
  if (terms == 1 && std::ranges::all_of(problem.axes, [](const Axis& axis) { return axis.kernel == axis.stride; }))
    return "needs a kernel that differs from its stride";
  auto kernel = std::make_unique<Col2imKernel>(problem, isa);
  if (const char* reason = kernel->settle(target)) return reason;
  return kernel;
}

}  // namespace tilefold::cpu
