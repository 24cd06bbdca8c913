// A gradient passed back through an activation and summed for the bias, a tile of contiguous floats at a time.
//
// A tile is [pixel][channel] over a range of channels. Where every tensor is planar it is [channel][pixel]: several
// whole short rows, or part of one long row. Tensors that are float32 and lie as the tile does are read and written in
// place. A task is a range of channels and a split of the tiles. It sums in float for a few hundred terms and then in
// double, and splits are added in order.
#include <numeric>
#include <utility>

#include "core/element.hpp"
#include "cpu/gradient/reduction.hpp"

namespace tilefold::cpu::gradient {
namespace {

constexpr int64_t kTileFloats = 4096, kMostChannels = 1024;
// Where only some tensors are planar, tiles are nearer to square.
constexpr int64_t kMostTransposedChannels = 64;
// Sums are kept this wide at least, so that additions do not wait for each other.
constexpr int64_t kLeastSumWidth = 128, kMostFloatTerms = 128;
constexpr int64_t kWantedTasks = 64, kLeastTaskFloats = 32768;
constexpr double kCyclesPerFloat = 0.5;

class SlopeOnTiles final : public SlopeKernel {
 public:
  SlopeOnTiles(const Slope& slope, const Microkernels& isa) : slope_(slope), isa_(isa) {
    const bool activated = slope.activation.kind != ActivationKind::none;
    const Index3& extent = slope.extent;
    extents_ = {slope.batch, extent[0], extent[1], extent[2]};
    for (const Operand& operand :
         {slope.gradient, activated ? slope.saved : slope.gradient, slope.has_result ? slope.result : slope.gradient}) {
      const Index3& stride = operand.stride;
      tensors_.push_back({{operand.batch_stride, stride[0], stride[1], stride[2]}, operand.channel_stride});
    }
    merge_axes();
    // A tensor that repeats one value has no order of its own.
    const auto planar = [](const Tensor& t) { return std::abs(t.steps[3]) < std::abs(t.channel_step); };
    const auto planars = std::ranges::count_if(tensors_, planar);
    const bool all_planar = planars > 0 && extents_[3] > 1 && std::ranges::all_of(tensors_, [&](const Tensor& t) {
                              return planar(t) || t.channel_step == 0;
                            });
    const int64_t most = planars > 0 && extents_[3] > 1 ? kMostTransposedChannels : kMostChannels;
    channels_ = all_planar ? even_part(slope.channels, kMostChannels / extents_[3], 1)
                           : even_part(slope.channels, most, isa_.lanes);
    run_ = all_planar && channels_ > 1 ? extents_[3] : 1;
    pixels_ = kTileFloats / channels_;
    row_tiles_ = ceil_div(extents_[3], pixels_);
    tiles_ = extents_[0] * extents_[1] * extents_[2] * row_tiles_;
    blocks_ = ceil_div(slope.channels, channels_);
    const int64_t worthwhile = floats() / blocks_ / kLeastTaskFloats;
    splits_ = std::max<int64_t>(std::min({ceil_div(kWantedTasks, blocks_), worthwhile, tiles_}), 1);
  }

  [[nodiscard]] Kernel::Needs needs() const override {
    const bool partial = slope_.has_sum && splits_ > 1;
    return {.estimated_seconds = real(floats()) * kCyclesPerFloat / rates().cycles_per_second,
            .workspace_bytes = partial ? splits_ * slope_.channels * sizeof(double) : 0};
  }

  void run(const SlopeArgs& args) const override {
    run_evenly(*args.context.executor, blocks_ * splits_, real(floats()) * kCyclesPerFloat,
               [&](int64_t task) { run_task(args, task % blocks_, task / blocks_); });
    if (!slope_.has_sum || splits_ == 1) return;
    auto* partials = static_cast<double*>(args.workspace);
    for (int64_t split = 1; split < splits_; ++split) {
      for (int64_t c = 0; c < slope_.channels; ++c) partials[c] += partials[split * slope_.channels + c];
    }
    write_sums(args, {0, slope_.channels, slope_.channels}, partials);
  }

 private:
  enum Role { kGradient, kSaved, kResult };

  struct Tensor {
    std::array<int64_t, 4> steps;
    int64_t channel_step;
  };

  struct Tile {
    std::array<int64_t, 4> at;
    int64_t pixels;
    Range channels;
  };

  // Sums of a task's channels. Each has `run` neighbouring lanes, and all repeat along `width` lanes.
  class Sums {
   public:
    Sums(const Microkernels& isa, int64_t channels, int64_t run)
        : isa_(isa), channels_(channels), run_(run), width_(round_up(kLeastSumWidth, channels * run)) {
      if (const int64_t whole = std::lcm(channels, isa.lanes); run == 1 && whole <= kMostChannels)
        width_ = round_up(kLeastSumWidth, whole);
      std::fill_n(lanes_.begin(), width_, 0);
      std::fill_n(totals_.begin(), channels, 0);
    }

    void add(const float* tile, int64_t floats) {
      const int64_t rows = floats / width_;
      isa_.accumulate({tile, width_, lanes_.data(), 0, rows, width_});
      isa_.accumulate({tile + rows * width_, 0, lanes_.data(), 0, 1, floats - rows * width_});
      terms_ += ceil_div(floats, width_);
      if (terms_ >= kMostFloatTerms) totals();
    }

    const double* totals() {
      for (int64_t first = 0; first < width_; first += channels_ * run_) {
        for (int64_t i = first; i < first + run_; ++i) {
          for (int64_t c = 0; c < channels_; ++c) totals_[c] += lanes_[i + c * run_];
        }
      }
      std::fill_n(lanes_.begin(), width_, 0);
      terms_ = 0;
      return totals_.data();
    }

   private:
    const Microkernels& isa_;
    int64_t channels_, run_, width_, terms_ = 0;
    alignas(kLineBytes) std::array<float, kMostChannels> lanes_;
    std::array<double, kMostChannels> totals_;
  };

  [[nodiscard]] int64_t floats() const {
    return extents_[0] * extents_[1] * extents_[2] * extents_[3] * slope_.channels;
  }

  // Joins to the last axis those that continue it in every tensor.
  void merge_axes() {
    for (int i = 2; i >= 0; --i) {
      const auto continues = [&](const Tensor& t) { return t.steps[i] == t.steps[3] * extents_[3]; };
      if (extents_[i] == 0) return;
      if (extents_[3] == 1) {
        for (Tensor& tensor : tensors_) tensor.steps[3] = tensor.steps[i];
      } else if (!std::ranges::all_of(tensors_, continues)) {
        continue;
      }
      extents_[3] *= std::exchange(extents_[i], 1);
    }
  }

  [[nodiscard]] char* address(Role role, const void* data, const Tile& tile) const {
    const Tensor& tensor = tensors_[role];
    const int64_t offset = std::inner_product(tile.at.begin(), tile.at.end(), tensor.steps.begin(),
                                              tile.channels.first * tensor.channel_step);
    return static_cast<char*>(const_cast<void*>(data)) +
           offset * static_cast<int64_t>(element_bytes(slope_.gradient.dtype));
  }

  [[nodiscard]] Steps steps(Role role) const { return {tensors_[role].steps[3], tensors_[role].channel_step}; }

  [[nodiscard]] Steps steps_in(const Tile& tile) const {
    return run_ > 1 ? Steps{1, run_} : Steps{tile.channels.count, 1};
  }

  [[nodiscard]] bool lies_as_tile(Role role, const Tile& tile) const {
    return slope_.gradient.dtype == DType::float32 && (tile.pixels == 1 || steps(role).pixel == steps_in(tile).pixel) &&
           (tile.channels.count == 1 || steps(role).channel == steps_in(tile).channel);
  }

  const float* read(Role role, const void* data, const Tile& tile, float* room) const {
    const char* from = address(role, data, tile);
    if (lies_as_tile(role, tile)) return reinterpret_cast<const float*>(from);
    const int64_t channels = tile.channels.count;
    if (steps(role).pixel == 0 && steps(role).channel == 0) {
      std::fill_n(room, tile.pixels * channels, static_cast<float>(load_element(slope_.gradient.dtype, from, 0)));
    } else {
      isa_.load({slope_.gradient.dtype, from, steps(role), room, steps_in(tile), tile.pixels, channels, {}});
    }
    return room;
  }

  // Gives the unrounded results.
  const float* pass(const SlopeArgs& args, const Tile& tile, float* room, float* saved_room) const {
    const Slope& s = slope_;
    const bool activated = s.activation.kind != ActivationKind::none;
    const float* gradient = read(kGradient, args.gradient, tile, room);
    if (!activated && s.scale == 1 && !s.has_result) return gradient;
    const int64_t channels = tile.channels.count;
    char* to = s.has_result ? address(kResult, args.result, tile) : nullptr;
    float* result = s.has_result && lies_as_tile(kResult, tile) ? reinterpret_cast<float*>(to) : room;
    isa_.slope({gradient, activated ? read(kSaved, args.saved, tile, saved_room) : gradient, result,
                tile.pixels * channels, s.activation, s.saved_is_output, s.scale});
    if (s.has_result && result == room)
      isa_.store(
          {s.gradient.dtype, room, steps_in(tile), to, steps(kResult), nullptr, {}, tile.pixels, channels, 1, {}});
    return result;
  }

  void write_sums(const SlopeArgs& args, Range channels, const double* sums) const {
    for (int64_t c = 0; c < channels.count; ++c)
      store_element(slope_.sum_dtype, args.sum, (channels.first + c) * slope_.sum_stride, sums[c]);
  }

  void run_task(const SlopeArgs& args, int64_t block, int64_t split) const {
    // With a vector's slack, since stores read whole ones.
    alignas(kLineBytes) std::array<float, kTileFloats + 16> room, saved_room;
    const Range channels(block, channels_, slope_.channels);
    Sums sums(isa_, channels.count, run_);
    const int64_t end = share_start(tiles_, splits_, split + 1);
    for (int64_t index = share_start(tiles_, splits_, split); index < end; ++index) {
      const int64_t row = index / row_tiles_;
      const Range pixels(index % row_tiles_, pixels_, extents_[3]);
      const Tile tile{
          {row / extents_[2] / extents_[1], row / extents_[2] % extents_[1], row % extents_[2], pixels.first},
          pixels.count,
          channels};
      const float* result = pass(args, tile, room.data(), saved_room.data());
      if (slope_.has_sum) sums.add(result, pixels.count * channels.count);
    }
    if (!slope_.has_sum) return;
    if (splits_ == 1) return write_sums(args, channels, sums.totals());
    std::copy_n(sums.totals(), channels.count,
                static_cast<double*>(args.workspace) + split * slope_.channels + channels.first);
  }

  Slope slope_;
  const Microkernels& isa_;
  std::array<int64_t, 4> extents_{};   // images, z, y and x, or their merged product last
  std::vector<Tensor> tensors_;        // by Role
  int64_t channels_ = 0, pixels_ = 0;  // of a whole tile
  int64_t run_ = 1;                    // the length of a row, where a planar tile has several
  int64_t row_tiles_ = 0, tiles_ = 0, blocks_ = 0, splits_ = 0;
};

}  // namespace

std::unique_ptr<const SlopeKernel> plan_slope(const Slope& slope, const Microkernels& isa) {
  return std::make_unique<const SlopeOnTiles>(slope, isa);
}

}  // namespace tilefold::cpu::gradient
