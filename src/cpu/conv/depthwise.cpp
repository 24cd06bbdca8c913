// Depthwise layers and small groups: each lane is an output channel, and a vector spans as many groups as it takes.
//
// With one channel in and out per group, the staged tile already has each lane's input in that lane. Otherwise the tile
// is spread once per vector, into a copy for each input channel of a group, and those copies are simply more taps.
#include "cpu/conv/algorithms.hpp"
#include "cpu/conv/tiled.hpp"

namespace tilefold::cpu {
namespace {

// Beyond these, a group fills vectors on its own, and spreading costs more than the direct algorithm's broadcasts.
constexpr int64_t kMostInChannels = 16, kMostOutChannels = 15;
// Output channels in a block, so that x is read in long runs: whole pixels if channels-last, and else whole rows.
constexpr int64_t kBlockChannels = 256, kPlanarBlockChannels = 32;
constexpr int kMostLanes = 16;

class DepthwiseKernel final : public TiledKernel {
 public:
  DepthwiseKernel(const std::shared_ptr<Format>& format, PhaseForm form)
      : TiledKernel(format, form,
                    {.blocks = Pieces::even(format->problem.groups * format->problem.out_channels,
                                            is_planar(format->problem.x) ? kPlanarBlockChannels : kBlockChannels,
                                            format->isa.lanes),
                     .panels = {format->isa.lanes, 1},
                     .fold = false,
                     .strided_window = true,
                     .in_slabs = false}),
        spreads_(problem_.in_channels > 1 || problem_.out_channels > 1),
        sum_pitch_(round_up(layout_.blocks.size, isa_.lanes)),
        block_inputs_(spreads_ ? (ceil_div(layout_.blocks.size, problem_.out_channels) + 1) * problem_.in_channels
                               : layout_.blocks.size),
        tile_pitch_(spread_pitch(round_up(block_inputs_, isa_.lanes))),
        spread_pitch_(spreads_ ? spread_pitch(problem_.in_channels * isa_.lanes) : 0) {
    writes_plainly_ = writes_plainly_ && lowering_.most_taps * problem_.in_channels <= kLongestSum;
  }

 private:
  // The runs of one call: at most kLongestSum taps, of one product.
  struct Stretch {
    int64_t first_run, runs, taps;
  };

  [[nodiscard]] Demand demand(const Index5& size) const override {
    const auto& own = rates().depthwise;
    const double pixels = halo_.pixels(size), lines = real(positions_in(size) / size[kX]);
    const double vectors = real(ceil_div(layout_.blocks.total, isa_.lanes)) / real(layout_.blocks.count());
    const double blocks = std::max(1.0, real(size[kColumns]) / real(std::ssize(lowering_.units)));
    double cycles = store_cycles(size, true);
    for (const Kind& kind : kinds_) {
      constexpr int64_t kBlockPixels = 14;
      const double register_blocks = real(ceil_div(size[kX], kBlockPixels)), depth = real(kind.depth);
      const double step =
          std::max(rates().fma_latency, (real(size[kX]) / register_blocks + 1) * vector_cycles(dot_) * own.per_tap);
      cycles += kind.count * real(kind.phases) * vectors * lines *
                (own.call + register_blocks * (own.block + depth * step) +
                 own.per_sum * real(size[kX]) * vector_cycles(dot_));
    }
    if (spreads_) cycles += vectors * pixels * real(problem_.in_channels) * own.per_spread_vector * vector_cycles(dot_);
    return {cycles * real(size[kColumns]) + blocks * stage_cycles(size, true, block_inputs_),
            pixels * real(tile_pitch_ + spread_pitch_), real(positions_in(size)) * real(unit_phases_ * sum_pitch_),
            blocks * pixels * real(block_inputs_)};
  }

  void prepare(const Index5& size, ScratchLayout& scratch) override {
    const int64_t pitch = spreads_ ? spread_pitch_ : tile_pitch_, pixels = size[kImages] * halo_.pitch()[kImages];
    position_steps_ = halo_.position_steps(pitch);
    list_steps(halo_.places(lowering_), {pitch * kWordBytes, isa_.lanes * kWordBytes});
    for (const Product& product : lowering_.products) {
      first_stretch_.push_back(std::ssize(stretches_));
      const auto own = std::span(steps_).subspan(first_steps_[index_of(product)], product.taps * problem_.in_channels);
      for (size_t k = 0; k == 0 || k < own.size(); k += kLongestSum)
        add_stretch(own.subspan(k, std::min<size_t>(kLongestSum, own.size() - k)));
    }
    first_stretch_.push_back(std::ssize(stretches_));
    tile_ = scratch.add<float>(pixels * tile_pitch_);
    spread_ = scratch.add<float>(pixels * spread_pitch_);
    sums_ = scratch.add<float>(positions_in(size) * unit_phases_ * sum_pitch_);
  }

  void add_stretch(std::span<const int64_t> steps) {
    const int64_t first_run = std::ssize(runs_);
    for (int64_t k = 0; k < std::ssize(steps);) {
      int64_t length = 1;
      while (k + length < std::ssize(steps) && steps[k + length] == steps[k] + length * position_steps_[kX]) ++length;
      for (int64_t pieces = ceil_div(length, kLongestRun); pieces > 0; --pieces) {
        runs_.push_back({steps[k], length / pieces});
        k += runs_.back().taps;
        length -= runs_.back().taps;
      }
    }
    stretches_.push_back({first_run, std::ssize(runs_) - first_run, std::ssize(steps)});
  }

  // The tile as the vector that starts `first` channels into the block reads it.
  [[nodiscard]] const float* input(const Work& work, const Column& column, int64_t first) const {
    const float* tile = tile_.in(work.scratch);
    if (!spreads_) return tile + first;
    std::array<int32_t, kMostLanes> index{};
    for (int lane = 0; lane < isa_.lanes; ++lane) {
      const int64_t channel = column.first_channel + std::min(first + lane, column.channels - 1);
      index[lane] =
          static_cast<int32_t>(channel / problem_.out_channels * problem_.in_channels - inputs_of(column).first);
    }
    isa_.spread({tile, tile_pitch_, index.data(), problem_.in_channels, work.box.size[kImages] * halo_.pitch()[kImages],
                 spread_.in(work.scratch), spread_pitch_});
    return spread_.in(work.scratch);
  }

  // Some vectors of one phase, along one line. `call` has the line's input and output.
  void multiply_line(const Work& work, const Column& column, const Product& product, int64_t first,
                     LanewiseArgs call) const {
    const int64_t index = index_of(product);
    const float* bias = weights_of(work, column, product);
    call.b_step = product.taps * problem_.in_channels * isa_.lanes;
    call.b = bias + layout_.panels.padded(column.channels) + first * product.taps * problem_.in_channels;
    call.addend = bias + first;
    for (int64_t i = first_stretch_[index]; i < first_stretch_[index + 1]; ++i) {
      call.runs = runs_.data() + stretches_[i].first_run;
      call.run_count = stretches_[i].runs;
      isa_.multiply_lanewise(call);
      call.b += stretches_[i].taps * isa_.lanes;
      call.addend = call.c;
      call.addend_step = call.c_step;
    }
  }

  void compute(Work& work, const Column& column) const override {
    if (work.staged != column.block) {
      const auto [first, count] = inputs_of(column);
      halo_.for_each_row(work.box, first, count, [&](const Row& row, int64_t pixel) {
        work.io.load(row, tile_.in(work.scratch) + pixel * tile_pitch_, {tile_pitch_, 1});
      });
      work.staged = column.block;
    }
    const Index5& size = work.box.size;
    auto* const plain = reinterpret_cast<float*>(plain_output(work, column));
    float* const output = plain != nullptr ? plain : sums_.in(work.scratch);
    const int64_t phase_step = plain != nullptr ? problem_.y.stride[2] : sum_pitch_;
    Index5 steps = output_steps_;
    if (plain == nullptr) {
      steps[kX] = column.unit.phases * sum_pitch_;
      for (int axis = kY; axis >= kImages; --axis) steps[axis] = steps[axis + 1] * size[axis + 1];
    }
    LanewiseArgs call{};
    call.a_step = position_steps_[kX];
    call.pixels = size[kX];
    call.c_step = steps[kX];
    call.bounds = plain != nullptr ? output_bounds(problem_) : kUnbounded;
    for (int64_t first = 0; first < column.channels; first += call.channels) {
      call.channels = std::min(spreads_ ? isa_.lanes : column.channels, column.channels - first);
      const float* tile = input(work, column, first);
      for_each_index({size[kImages], size[kZ], size[kY]}, [&](const Index3& at) {
        call.a = tile + line_offset(at, position_steps_);
        call.c = output + line_offset(at, steps) + first;
        for (const Product& product : lowering_.products_of(column.unit)) {
          for (int64_t phase = 0; phase < product.phases; ++phase, call.c += phase_step)
            multiply_line(work, column, product, first, call);
        }
      });
    }
    if (plain == nullptr) store_sums(work, column, output, sum_pitch_);
  }

  bool spreads_;
  int64_t sum_pitch_, block_inputs_, tile_pitch_, spread_pitch_;
  Index5 position_steps_{};
  std::vector<TapRun> runs_;
  std::vector<Stretch> stretches_;
  std::vector<int64_t> first_stretch_;  // of each product, and the end
  ScratchLayout::Part<float> tile_, spread_;
};

}  // namespace

Offer plan_depthwise(const Problem& problem, const Microkernels& isa, const Target& target) {
  if (problem.groups == 1 || problem.in_channels > kMostInChannels || problem.out_channels > kMostOutChannels) {
    return decline("needs several groups, each of at most ", kMostInChannels, " input and ", kMostOutChannels,
                   " output channels");
  }
  return TiledKernel::plan<DepthwiseKernel>(std::make_shared<Format>(problem, isa, isa.dot), target);
}

}  // namespace tilefold::cpu
