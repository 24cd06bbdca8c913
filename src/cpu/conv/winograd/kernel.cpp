// Winograd's algorithm, with its three stages fused per task so that they meet in the cache. This file has the tasks
// and the middle stage, the products.
#include <cstring>
#include <numeric>
#include <utility>

#include "cpu/conv/winograd/task.hpp"

namespace tilefold::cpu::winograd {
namespace {

// The planes of more tiles are long enough for the hardware to prefetch.
constexpr int64_t kMostFetchedTiles = 128;

// How the work is dealt to the threads that there are. None of it changes a bit of the result.
struct Cut {
  Grid grid;
  bool shared;
};

Cut cut_for(const Tiling& tiling, const Target& target) {
  const int workers = target.workers;
  const Cut own{workers == kRatedWorkers ? tiling.grid : tiling.search(workers), false};
  if (workers <= kRatedWorkers || own.grid.parts[kColumns] == 1) return own;
  // A limit on the workspace could leave out a thread whose scratch memory is to hold an input.
  if (target.workspace_limit / workers <= kMaxScratchBytes + kBufferAlignment) return own;
  const Grid shared = tiling.search(workers, true);
  const bool has_room = shared.parts[kColumns] >= tiling.stagings();
  return has_room && shared.cycles < own.grid.cycles ? Cut{shared, true} : own;
}

class WinogradKernel final : public Kernel {
 public:
  WinogradKernel(std::unique_ptr<const Arithmetic> arithmetic, Tiling tiling, const Cut& cut, const Target& target)
      : arithmetic_(std::move(arithmetic)),
        grid_(cut.grid),
        shared_(cut.shared),
        tiles_(grid_.largest()[kX] * tiling.interleaved),
        fetches_inputs_(tiles_ <= kMostFetchedTiles &&
                        (shared_ || overflow(real(tiles_ * tiling.input_floats) * sizeof(float)) == 1)),
        arrangement_(*arithmetic_, std::move(tiling), tiles_),
        schedule_(grid_.tasks(), target, arrangement_.scratch.bytes()),
        seconds_(estimated_seconds(tiling_.grid.cycles + pack_cycles(problem_, target, real(layout_.floats())), target,
                                   schedule_)) {
    for (const Unit& unit : lowering_.units) {
      const int64_t index = &unit - lowering_.units.data();
      if (index == 0 || !tiling_.same_input(unit, (&unit)[-1])) first_readers_.push_back(index);
      input_of_.push_back(std::ssize(first_readers_) - 1);
    }
  }

  [[nodiscard]] Needs needs() const override {
    std::string name;
    for (const Cover& cover : layout_.products.back().covers)
      name.append("F(")
          .append(std::to_string(cover.outputs))
          .append(",")
          .append(std::to_string(cover.taps))
          .append(")");
    const char *isa = arrangement_.dot.name, *form = lowering_.form == PhaseForm::shifted ? ", shifted phases" : "";
    return {
        .estimated_seconds = seconds_,
        .workspace_bytes = schedule_.workspace_bytes(),
        .packed_bytes = static_cast<size_t>(layout_.floats()) * sizeof(float),
        .packed_format =
            cat(isa, name, tiling_.scheme.most_taps, lowering_.format(), tiling_.late ? ":late" : ":", tiling_.depth),
        .detail = cat(isa, ", ", name, form, tiling_.late ? ", late weights" : "", shared_ ? ", shared inputs, " : ", ",
                      grid_.tasks(), " tasks of ", tiles_, " tiles by ", grid_.largest()[kColumns], " blocks of ",
                      lowering_.units[0].phases * tiling_.blocks.size, " columns")};
  }

  void pack(const PackArgs& args) const override {
    arithmetic_->pack_header(args);
    layout_.pack(*arithmetic_, lowering_, args);
    if (arithmetic_->exact) return;
    const Limits limits = find_limits(arrangement_, args);
    std::memcpy(args.packed, &limits, sizeof limits);
  }

  void run(const RunArgs& args) const override {
    if (shared_) share_inputs(args);
    schedule_.run(args, [&](int64_t task, char* scratch) { run_task(args, task, scratch); });
  }

 private:
  [[nodiscard]] Column column(int64_t index) const {
    const int64_t blocks = tiling_.blocks.count(), units = std::ssize(lowering_.units);
    return {index / blocks / units, index / blocks % units, index % blocks};
  }

  // A product reads its inputs in runs too short for the hardware to foresee.
  void expect_plane(const Work& work, const float* plane, int64_t floats, Lookahead& lookahead) const {
    const char** lines = arrangement_.plane_lines.in(work.scratch);
    const int64_t count = std::min(floats / kLineFloats, LineQueue::kCapacity - lookahead.line_count);
    for (int64_t i = 0; i < count; ++i) lines[i] = reinterpret_cast<const char*>(plane + i * kLineFloats);
    std::copy_n(lookahead.lines, lookahead.line_count, lines + count);
    lookahead.lines = lines;
    lookahead.line_count += count;
  }

  // As `multiply_late`, from transformed weights.
  void multiply_points(Work& work, int64_t index, ProductArgs call, const float* weights, int64_t columns) const {
    const PointProducts& points = layout_.products[index];
    const Tables& tables = arrangement_.tables[index];
    const auto* inputs = static_cast<const float*>(call.a);
    auto* sums = static_cast<float*>(call.c);
    const int64_t plane = odd_lines(call.row_count * call.c_step);
    for (int64_t point = 0; point < points.point_count(); ++point) {
      const int64_t terms = (points.first_term[point + 1] - points.first_term[point]) * problem_.in_channels;
      const int64_t depth = terms <= tiling_.depth ? terms : Pieces::even(terms, tiling_.depth, 1).size;
      call.a = inputs + point * tables.plane;
      layout_.panels.for_each(columns, [&](int64_t first, int64_t, int64_t width) {
        call.columns = width;
        call.c = sums + point * plane + first;
        for (int64_t k = 0; k < terms; k += depth) {
          call.steps = tables.steps.data() + tables.first_step[point] + k;
          call.depth = std::min(depth, terms - k);
          call.b = weights;
          call.addend = k == 0 ? nullptr : call.c;
          weights += call.depth * width;
          call.lookahead = work.queue.take(call.depth * width, weights, call.depth * width);
          if (fetches_inputs_ && first == 0 && k == 0 && point + 1 < points.point_count())
            expect_plane(work, inputs + (point + 1) * tables.plane,
                         work.bundles * tiling_.interleaved * tables.tile_pitch, call.lookahead);
          arrangement_.dot.multiply_panel(call);
        }
      });
    }
  }

  // The products of every point, then the output transforms along z and y.
  void multiply(Work& work, int64_t index, const float* inputs, const float* weights, int64_t columns,
                float* sums) const {
    const PointProducts& points = layout_.products[index];
    const Tables& tables = arrangement_.tables[index];
    const auto& [z, y, x] = points.covers;
    int64_t* rows = arrangement_.rows.in(work.scratch);
    ProductArgs call{};
    call.rows = rows;
    for (int64_t bundle = 0; bundle < work.bundles; ++bundle) {
      for (int64_t i = 0; i < tiling_.interleaved && !work.plain[bundle]; ++i)
        rows[call.row_count++] = (bundle * tiling_.interleaved + i) * tables.tile_pitch * arrangement_.dot.offset_unit;
    }
    call.c_step = call.addend_step = layout_.panels.padded(columns);
    const int64_t plane = odd_lines(call.row_count * call.c_step);
    call.a = inputs;
    call.c = sums;
    tiling_.late ? multiply_late(arrangement_, work, index, call, weights, columns)
                 : multiply_points(work, index, call, weights, columns);
    const int64_t line = x.points * plane, slice = y.points * line;
    if (z.taps > 1)
      in_place(arrangement_.dot.winograd(z.outputs, z.taps).output, z.points, sums, slice, {1, 0, 0}, slice);
    if (y.taps > 1)
      in_place(arrangement_.dot.winograd(y.outputs, y.taps).output, y.points, sums, line, {z.outputs, slice, slice},
               line);
  }

  void compute(Work& work, const Column& column, bool plain) const {
    work.take_turn(plain, tiling_.interleaved);
    if (work.tiles == 0) return;
    const auto* packed = static_cast<const float*>(work.args.packed);
    const float* bias = packed + layout_.offset(column.group, column.unit, column.block);
    const Unit& unit = lowering_.units[column.unit];
    const int64_t channels = tiling_.blocks.size_of(column.block);
    const float *inputs = work.inputs, *weights = bias;
    float* sums = arrangement_.sums.in(work.scratch);
    for (int64_t index = unit.first_product; index < unit.first_product + unit.products; ++index) {
      const int64_t columns = lowering_.products[index].phases * channels, padded = layout_.panels.padded(columns);
      const int64_t points = layout_.products[index].point_count();
      const auto taps = [&] {
        return packed + layout_.taps_offset() + layout_.taps.offset(column.group, column.block, index) + padded;
      };
      if (plain) {
        multiply_plainly(arrangement_, work, index, inputs, taps(), columns, sums);
      } else {
        multiply(work, index, inputs, tiling_.late ? taps() : weights + padded, columns, sums);
      }
      inputs += points * arrangement_.tables[index].plane;
      weights += layout_.product_floats(index, columns);
      sums += points * odd_lines(work.tiles * padded);
    }
    transform_outputs(arrangement_, work, column, bias);
  }

  [[nodiscard]] Work work_on(const RunArgs& args, int64_t first_bundle, int64_t bundles, char* scratch) const {
    Work work{args,
              {arithmetic_->given, arithmetic_->isa, args},
              scratch,
              LineQueue(arrangement_.lines.in(scratch)),
              first_bundle,
              bundles,
              {},
              arrangement_.inputs.in(scratch),
              arrangement_.plain.in(scratch)};
    if (!arithmetic_->exact) std::memcpy(&work.limits, args.packed, sizeof work.limits);
    return work;
  }

  // Each shared input, of one part of the tiles, lies in the scratch memory of one thread.
  void find_shared(Work& work, const Column& column, int64_t part) const {
    const int64_t input = column.group * std::ssize(first_readers_) + input_of_[column.unit];
    char* scratch = schedule_.scratch(work.args, input * grid_.parts[kX] + part);
    work.inputs = arrangement_.inputs.in(scratch);
    work.plain = arrangement_.plain.in(scratch);
  }

  void share_inputs(const RunArgs& args) const {
    const int64_t parts = grid_.parts[kX], inputs = std::ssize(first_readers_),
                  count = parts * inputs * problem_.groups;
    const int64_t pieces = schedule_.parts() / std::gcd<int64_t>(count, schedule_.parts());
    schedule_.run(args, count * pieces, [&](int64_t task, char* scratch) {
      const int64_t part = task / pieces % parts, input = task / pieces / parts;
      const Box box = grid_.box(part);
      const int64_t first = share_start(box.size[kX], pieces, task % pieces),
                    end = share_start(box.size[kX], pieces, task % pieces + 1);
      if (first == end) return;
      const Column column{input / inputs, first_readers_[input % inputs], 0};
      Work work = work_on(args, box.first[kX] + first, end - first, scratch);
      find_shared(work, column, part);
      work.plain += first;
      work.first_tile = first * tiling_.interleaved;
      transform_inputs(arrangement_, work, column);
    });
  }

  void run_task(const RunArgs& args, int64_t task, char* scratch) const {
    const Box box = grid_.box(task);
    Work work = work_on(args, box.first[kX], box.size[kX], scratch);
    const int64_t end = box.first[kColumns] + box.size[kColumns];
    for (int64_t index = box.first[kColumns]; index < end; ++index) {
      const Column current = column(index);
      if (shared_) {
        find_shared(work, current, task % grid_.parts[kX]);
        work.plain_bundles = std::count(work.plain, work.plain + work.bundles, true);
      } else if (index == box.first[kColumns] ||
                 (current.block == 0 && first_readers_[input_of_[current.unit]] == current.unit)) {
        transform_inputs(arrangement_, work, current);
      }
      work.queue.restart(layout_.block_floats(current.unit));
      if (!tiling_.late && is_worth_prefetching(arithmetic_->given)) {
        expect_outputs(arrangement_, work, current);
        if (!shared_ && index == end - 1 && task + 1 < grid_.tasks()) {
          const Box next = grid_.box(task + 1);
          expect_inputs(arrangement_, work, column(next.first[kColumns]), next);
        }
      }
      compute(work, current, false);
      compute(work, current, true);
    }
  }

  std::unique_ptr<const Arithmetic> arithmetic_;
  Grid grid_;
  bool shared_;
  int64_t tiles_;
  bool fetches_inputs_;  // whether the transformed ones come from beyond the core's own cache
  Arrangement arrangement_;
  const Problem& problem_ = arrangement_.problem;
  const Tiling& tiling_ = arrangement_.tiling;
  const Lowering& lowering_ = arrangement_.lowering;
  const WeightLayout& layout_ = arrangement_.layout;
  Schedule schedule_;
  double seconds_;
  std::vector<int64_t> input_of_, first_readers_;  // of each unit, which of a group's inputs it reads; and the reverse
};

}  // namespace

Offer make_kernel(std::unique_ptr<const Arithmetic> arithmetic, Tiling tiling, const Target& target) {
  const Cut cut = cut_for(tiling, target);
  return std::make_unique<const WinogradKernel>(std::move(arithmetic), std::move(tiling), cut, target);
}

}  // namespace tilefold::cpu::winograd
