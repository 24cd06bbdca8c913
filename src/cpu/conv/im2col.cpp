// im2col: each phase as an explicit matrix product, with the GEMM as a parameter.
//
// A task gathers the inputs of one tile of pixels, a block of the sum at a time, and multiplies them by some tiles of
// output channels. The GEMM's m, n and k depend on the layer alone, so that even a foreign one gives the same bits on
// any number of threads: more threads only split the channel tiles among more tasks.
#include <cmath>
#include <utility>

#include "cpu/conv/algorithms.hpp"
#include "cpu/runtime/cost.hpp"
#include "cpu/tile/packing.hpp"
#include "cpu/tile/tensor_io.hpp"

namespace tilefold::cpu {
namespace {

constexpr int64_t kMostRows = kIm2colTiles.back(), kMostColumns = 64, kMostDepth = 256;
// Channel tiles that share one gathering. Their sums stay within the cache.
constexpr int64_t kMostTaskTiles = 8;
constexpr size_t kMostPackedFloats = size_t{1} << 18;

class PanelGemm final : public Gemm {
 public:
  explicit PanelGemm(const Microkernels& isa) : isa_(isa), panels_{isa.lanes, isa.dot.panel_vectors} {
    for (int64_t k = 0; k < kMostDepth; ++k) steps_[k] = k;
  }

  [[nodiscard]] Packing packing() const noexcept override { return Packing::weights; }
  [[nodiscard]] size_t packed_weight_floats(int64_t k, int64_t n) const noexcept override {
    return k * panels_.padded(n);
  }

  void pack_weights(int64_t k, int64_t n, const float* b, float* packed) const noexcept override {
    panels_.for_each(n, [&](int64_t first, int64_t columns, int64_t width) {
      copy_padded(isa_, b + first, n, packed + first * k, width, k, columns, width);
    });
  }

  void multiply(int64_t m, int64_t n, int64_t k, const float* a, const float* b, float* c) const noexcept override {
    std::array<int64_t, kMostRows> rows;  // NOLINT(*-member-init): filled below as far as it is read
    for (int64_t i = 0; i < m; ++i) rows[i] = i * k;
    panels_.for_each(n, [&](int64_t first, int64_t columns, int64_t) {
      isa_.dot.multiply_panel(
          {a, rows.data(), m, steps_.data(), k, b + first * k, columns, c + first, n, c + first, n, {}});
    });
  }

 private:
  const Microkernels& isa_;
  PanelShape panels_;
  std::array<int64_t, kMostDepth> steps_{};
};

class Im2colKernel final : public Kernel {
 public:
  Im2colKernel(const Problem& problem, const Microkernels& isa, const Target& target, const NamedGemm& gemm,
               int64_t tile)
      : problem_(problem),
        isa_(isa),
        name_(gemm.name),
        gemm_(*gemm.gemm),
        lowering_(problem, PhaseForm::aligned, 1, false),
        pixels_{lowering_.axes[0].positions * lowering_.axes[1].positions * lowering_.axes[2].positions, tile},
        outs_(Pieces::even(problem.out_channels, kMostColumns, kLineFloats)),
        ins_(Pieces::even(problem.in_channels, kMostDepth, 1)),
        block_taps_(std::clamp<int64_t>(kMostDepth / ins_.size, 1, lowering_.most_taps)),
        bias_floats_(round_up(problem.groups * problem.out_channels, kLineFloats)) {
    first_block_.push_back(0);
    for (const Product& product : lowering_.products)
      first_block_.push_back(first_block_.back() + ceil_div(product.taps, block_taps_) * ins_.count());
    const int64_t depth = block_taps_ * ins_.size;
    const bool packs = gemm_.packing() != Gemm::Packing::none;
    slot_ = round_up(packs ? static_cast<int64_t>(gemm_.packed_weight_floats(depth, outs_.size)) : depth * outs_.size,
                     kLineFloats);
    // Channels are split only as far as it takes to give each thread a few tasks.
    constexpr int64_t kTasksPerWorker = 4;
    const int64_t others = problem.batch * problem.groups * std::ssize(lowering_.units) * pixels_.count();
    const int64_t splits = target.workers == 1 ? 1 : ceil_div(kTasksPerWorker * target.workers, others);
    task_tiles_ = Pieces::even(outs_.count(), std::clamp<int64_t>(outs_.count() / splits, 1, kMostTaskTiles), 1);
    tasks_ = others * task_tiles_.count();
    ScratchLayout scratch;
    gathered_ = scratch.add<float>(tile * depth);
    packed_inputs_ = scratch.add<float>(
        gemm_.packing() == Gemm::Packing::both ? static_cast<int64_t>(gemm_.packed_input_floats(tile, depth)) : 0);
    sums_ = scratch.add<float>(task_tiles_.size * tile * outs_.size);
    schedule_ = Schedule(tasks_, target, scratch.bytes());
    // Weights are read a tap at a time and then packed again, which takes several passes.
    constexpr double kPackingPasses = 3;
    seconds_ = estimated_seconds(
        cycles() / kRatedWorkers + kPackingPasses * pack_cycles(problem, target, real(packed_floats())), target,
        schedule_);
  }

  [[nodiscard]] Needs needs() const override {
    return {.estimated_seconds = seconds_,
            .workspace_bytes = schedule_.workspace_bytes(),
            .packed_bytes = static_cast<size_t>(packed_floats()) * sizeof(float),
            .packed_format = cat("im2col:", name_, ':', lowering_.format()),
            .detail = cat(isa_.name, ", ", tasks_, " tasks of ", std::min(pixels_.size, pixels_.total), " pixels by ",
                          task_tiles_.size, " tiles of ", outs_.size, " channels")};
  }

  void pack(const PackArgs& args) const override {
    const WeightReader reader(problem_, isa_, args);
    auto* packed = static_cast<float*>(args.packed);
    reader.read_bias(0, problem_.groups * problem_.out_channels, packed);
    const int64_t phases = std::ssize(lowering_.units), tasks = problem_.groups * phases * outs_.count();
    run_evenly(*args.context.executor, tasks, problem_.least_bytes(), [&](int64_t task) {
      const int64_t tile = task % outs_.count(), phase = task / outs_.count() % phases,
                    group = task / outs_.count() / phases;
      const int64_t outs = outs_.size_of(tile);
      std::array<float, kMostDepth * kMostColumns> buffer;  // NOLINT(*-member-init): filled as far as it is read
      for_each_block(phase, [&](const Block& block) {
        float* slot = packed + slot_offset(group, block.index, tile);
        float* b = gemm_.packing() == Gemm::Packing::none ? slot : buffer.data();
        for (int64_t t = 0; t < block.taps; ++t) {
          const auto taps = taps_at(phase, block.first_tap + t);
          reader.read(group * outs_.total + tile * outs_.size, outs, block.first_in, block.ins,
                      {taps[0].index, taps[1].index, taps[2].index}, {1, 1, 1}, b + t * block.ins * outs);
        }
        if (b != slot) gemm_.pack_weights(block.taps * block.ins, outs, b, slot);
      });
    });
  }

  void run(const RunArgs& args) const override {
    schedule_.run(args, [&](int64_t task, char* scratch) { run_task(args, task, scratch); });
  }

 private:
  // A part of the sum, ordered (tap, input channel).
  struct Block {
    int64_t index, first_tap, taps, first_in, ins;
  };

  [[nodiscard]] double cycles() const {
    const double rows = real(std::min(pixels_.size, pixels_.total)),
                 run = std::min(rows, real(lowering_.axes[2].positions));
    const double lines = rows / run + 1, tiles = real(outs_.count()), blocks = real(first_block_.back());
    const int64_t vectors = ceil_div(outs_.size, isa_.lanes), panels = ceil_div(vectors, isa_.dot.panel_vectors);
    const double depth = real(lowering_.taps * ins_.total) / blocks;
    const double products =
        blocks * tiles * real(panels) * product_cycles(isa_.dot, rows, real(vectors) / real(panels), depth);
    const double gather =
        real(lowering_.taps * ins_.count()) * std::ceil(tiles / kMostTaskTiles) * lines *
        move_cycles(isa_.lanes, row_steps(problem_.x, lowering_.axes[2].in_step), true, run, real(ins_.size));
    const double store =
        real(std::ssize(lowering_.units)) * tiles * lines * 2 *
        move_cycles(isa_.lanes, row_steps(problem_.y, lowering_.axes[2].out_step), true, run, real(outs_.size));
    const double weights = real(problem_.groups) * blocks * tiles * real(slot_) * sizeof(float);
    const double pixel_tiles = real(problem_.batch) * real(pixels_.total) / rows;
    const double moved = problem_.least_bytes() + (weights > cache_budget() ? pixel_tiles * weights : 0);
    return pixel_tiles * real(problem_.groups) * (rates().task + products + gather + store) +
           fetch_cycles(moved, problem_.least_bytes());
  }

  [[nodiscard]] int64_t packed_floats() const { return slot_offset(problem_.groups, 0, 0); }

  [[nodiscard]] int64_t slot_offset(int64_t group, int64_t block, int64_t tile) const {
    return bias_floats_ + ((group * first_block_.back() + block) * outs_.count() + tile) * slot_;
  }

  template <class Visit>
  void for_each_block(int64_t phase, Visit visit) const {
    const Pieces taps{lowering_.products[phase].taps, block_taps_};
    for (int64_t i = 0; i < taps.count() * ins_.count(); ++i) {
      const int64_t tap = i / ins_.count(), in = i % ins_.count();
      visit(Block{first_block_[phase] + i, tap * taps.size, taps.size_of(tap), in * ins_.size, ins_.size_of(in)});
    }
  }

  [[nodiscard]] std::array<Tap, kAxes> taps_at(int64_t phase, int64_t index) const {
    std::array<Tap, kAxes> taps{};
    for (int axis = kAxes - 1; axis >= 0; --axis) {
      const std::vector<Tap>& own = lowering_.taps_of(lowering_.units[phase], lowering_.products[phase], axis);
      taps[axis] = own[index % std::ssize(own)];
      index /= std::ssize(own);
    }
    return taps;
  }

  // Calls `visit(position, pixels, pixels before)` for each part of a pixel tile that lies in one row.
  template <class Visit>
  void for_each_line(int64_t tile, Visit visit) const {
    const int64_t width = lowering_.axes[2].positions, height = lowering_.axes[1].positions;
    for (int64_t done = 0; done < pixels_.size_of(tile);) {
      const int64_t at = tile * pixels_.size + done, count = std::min(pixels_.size_of(tile) - done, width - at % width);
      visit(Index3{at / width / height, at / width % height, at % width}, count, done);
      done += count;
    }
  }

  // Returns the GEMM's a for one block. `row` gives the image and the group's first channel.
  const float* gather(const TensorIo& io, Row row, int64_t phase, int64_t tile, const Block& block,
                      char* scratch) const {
    float* a = gathered_.in(scratch);
    const int64_t depth = block.taps * block.ins;
    row.first_channel += block.first_in;
    row.channels = block.ins;
    for (int64_t t = 0; t < block.taps; ++t) {
      const auto taps = taps_at(phase, block.first_tap + t);
      for_each_line(tile, [&](const Index3& position, int64_t count, int64_t done) {
        for (int i = 0; i < kAxes; ++i) row.at[i] = position[i] * lowering_.axes[i].in_step + taps[i].offset;
        row.pixels = count;
        io.load(row, a + done * depth + t * block.ins, {depth, 1});
      });
    }
    if (gemm_.packing() != Gemm::Packing::both) return a;
    gemm_.pack_inputs(pixels_.size_of(tile), depth, a, packed_inputs_.in(scratch));
    return packed_inputs_.in(scratch);
  }

  // Tasks run over (image, group, pixel tile, phase, channel tiles).
  void run_task(const RunArgs& args, int64_t task, char* scratch) const {
    const auto next = [&](int64_t count) { return std::exchange(task, task / count) % count; };
    const int64_t part = next(task_tiles_.count()), phase = next(std::ssize(lowering_.units));
    const int64_t pixel_tile = next(pixels_.count()), group = next(problem_.groups), image = task;
    const int64_t rows = pixels_.size_of(pixel_tile);
    const auto* packed = static_cast<const float*>(args.packed);
    const TensorIo io(problem_, isa_, args);
    const auto for_each_tile = [&](auto visit) {
      for (int64_t i = 0; i < task_tiles_.size_of(part); ++i) {
        const int64_t tile = part * task_tiles_.size + i;
        visit(tile, group * outs_.total + tile * outs_.size, outs_.size_of(tile),
              sums_.in(scratch) + i * rows * outs_.size);
      }
    };
    for_each_tile([&](int64_t, int64_t channel, int64_t outs, float* sums) {
      copy_padded(isa_, packed + channel, 0, sums, outs, rows, outs, outs);
    });
    for_each_block(phase, [&](const Block& block) {
      const float* a = gather(io, {image, {}, 0, lowering_.axes[2].in_step, group * ins_.total, 0}, phase, pixel_tile,
                              block, scratch);
      for_each_tile([&](int64_t tile, int64_t, int64_t outs, float* sums) {
        gemm_.multiply(rows, outs, block.taps * block.ins, a, packed + slot_offset(group, block.index, tile), sums);
      });
    });
    for_each_tile([&](int64_t, int64_t channel, int64_t outs, float* sums) {
      for_each_line(pixel_tile, [&](Index3 at, int64_t count, int64_t done) {
        for (int i = 0; i < kAxes; ++i) {
          const LoweredAxis& axis = lowering_.axes[i];
          at[i] = at[i] * axis.out_step + axis.phases[lowering_.units[phase].phase[i]].first_output;
        }
        io.store({image, at, count, lowering_.axes[2].out_step, channel, outs}, sums + done * outs, {outs, 1});
      });
    });
  }

  Problem problem_;
  const Microkernels& isa_;
  std::string name_;
  const Gemm& gemm_;
  Lowering lowering_;
  Pieces pixels_, outs_, ins_, task_tiles_;
  int64_t block_taps_, bias_floats_, slot_ = 0, tasks_ = 0;
  std::vector<int64_t> first_block_;  // of each phase, and the end
  double seconds_ = 0;
  Schedule schedule_;
  ScratchLayout::Part<float> gathered_, packed_inputs_, sums_;
};

}  // namespace

NamedGemm built_in_gemm(const Microkernels& isa) { return {"panel", std::make_shared<const PanelGemm>(isa)}; }

void check_gemm(const NamedGemm& named) {
  require(named.gemm != nullptr, "gemm is null, but must be an object");
  const Gemm& gemm = *named.gemm;
  const size_t floats =
      std::max(gemm.packed_weight_floats(kMostDepth, kMostColumns), gemm.packed_input_floats(kMostRows, kMostDepth));
  require(floats <= kMostPackedFloats, "gemm packs an operand into ", floats, " floats, but may take at most ",
          kMostPackedFloats);
}

Offer plan_im2col(const Problem& problem, const Microkernels& isa, const Target& target, const NamedGemm& gemm,
                  int64_t tile) {
  if (const char* reason = cannot_tile(problem)) return reason;
  if (is_beaten(least_product_cycles(problem, isa), target)) return kBeaten;
  return std::make_unique<const Im2colKernel>(problem, isa, target, gemm, tile);
}

}  // namespace tilefold::cpu
