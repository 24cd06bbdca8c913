// The host's side of slope.cu.
#include "cuda/gradient/backend.hpp"
#include "cuda/gradient/kernel.hpp"

namespace tilefold::cuda {
namespace {

constexpr int64_t kBatch = 4;  // of slope.cu

// The sums stand as the weights of a layer with one input channel.
Problem sum_problem(const Slope& slope) {
  Problem problem;
  problem.device = slope.device;
  problem.in_channels = 1;
  problem.out_channels = slope.channels;
  problem.x.dtype = problem.y.dtype = slope.gradient.dtype;
  problem.w.dtype = slope.has_sum ? slope.sum_dtype : slope.gradient.dtype;
  problem.w.out_stride = slope.sum_stride;
  problem.epilogue.activation = slope.activation;
  return problem;
}

// The three tensors' pixels, in as few axes as all allow.
struct Walk {
  explicit Walk(const Slope& slope)
      : operands{slope.gradient, slope.activation.kind != ActivationKind::none ? slope.saved : slope.gradient,
                 slope.has_result ? slope.result : slope.gradient} {
    for (int axis = kAxes - 1; axis >= -1; --axis) {
      const int64_t extent = axis < 0 ? slope.batch : slope.extent[axis];
      const auto stride = [&](size_t i) { return axis < 0 ? operands[i].batch_stride : operands[i].stride[axis]; };
      const auto continues = [&](size_t i) { return stride(i) == strides[i].pixel[axes - 1] * extents[axes - 1]; };
      pixels *= extent;
      if (extent <= 1) continue;
      if (axes > 0 && continues(0) && continues(1) && continues(2)) {
        extents[axes - 1] *= extent;
        continue;
      }
      for (size_t i = 0; i < operands.size(); ++i) strides[i].pixel[axes] = stride(i);
      extents[axes++] = extent;
    }
    axes = std::max(axes, 1);
    for (size_t i = 0; i < operands.size(); ++i) strides[i].channel = operands[i].channel_stride;
    along = pixels >= 64 && (slope.channels == 1 || !channels_are_inner(operands[2]));
    choose_vector(slope);
  }

  void choose_vector(const Slope& slope) {
    const auto size = static_cast<int64_t>(element_bytes(slope.gradient.dtype));
    int64_t bits = (size == 8 ? 1 : 16 / size) | (along ? extents[0] : slope.channels);
    for (size_t i = 0; i < operands.size(); ++i) {
      const SlopeStrides& s = strides[i];
      bits |= operands[i].alignment / size | s.pixel[1] | s.pixel[2] | s.pixel[3];
      bits |= (along ? s.pixel[0] : s.channel) != 1 ? 1 : !along ? s.pixel[0] : slope.channels > 1 ? s.channel : 0;
    }
    vector = bits & -bits;
    if (!along) return;
    extents[0] /= vector, pixels /= vector;
    for (SlopeStrides& s : strides) s.pixel[0] *= vector;
  }

  std::array<Operand, 3> operands;  // the gradient, what was saved, and the result
  std::array<SlopeStrides, 3> strides{};
  std::array<int64_t, 4> extents{1, 1, 1, 1};
  int axes = 0;
  int64_t pixels = 1, vector = 1;
  bool along = false;
};

class SlopeOnDevice final : public BackwardKernel<SlopeArgs> {
 public:
  SlopeOnDevice(const Slope& slope, const Target& target)
      : BackwardKernel(sum_problem(slope), target), slope_(slope), walk_(slope) {
    // Enough blocks to keep memory busy, and lanes enough on the channels to read whole lines.
    constexpr int64_t kBlocksEach = 4, kMostLanes = 32;
    const int64_t lanes = slope.channels / sums();
    channel_lanes_ =
        walk_.along ? 1 : ceil_div(lanes, ceil_div(lanes, walk_.pixels < 8 ? kGradientThreads : kMostLanes));
    channel_blocks_ = ceil_div(lanes, channel_lanes_);
    const int64_t wanted = ceil_div(target.workers * kBlocksEach * (slope.has_sum ? 1 : 4), channel_blocks_);
    splits_ = std::clamp<int64_t>(ceil_div(walk_.pixels, kBatch * (kGradientThreads / channel_lanes_)), 1, wanted);
    // Copies are float32.
    if (slope.has_sum)
      splits_ = std::min(splits_, slope.gradient.dtype == DType::float64 ? 1 : Copies::most_splits(problem(), target));
  }

  [[nodiscard]] Kernel::Needs needs() const override {
    return {.workspace_bytes = static_cast<size_t>(copies().bytes())};
  }

  [[nodiscard]] Program program() const override {
    Program program = new_program("cuda/gradient/slope.cu");
    program.set("VECTOR", walk_.vector);
    program.set("ALONG", walk_.along);
    program.set("AXES", walk_.axes);
    program.set("FAR", far());
    program.set("FROM_OUTPUT", slope_.saved_is_output);
    program.set("HAS_RESULT", slope_.has_result);
    program.set("HAS_SUM", slope_.has_sum);
    program.set("SUM_TYPE", static_cast<int>(problem().w.dtype));
    return program;
  }

  void run(const SlopeArgs& args) const override {
    const auto& [gradient, saved, result] = walk_.strides;
    SlopeArguments a{args.gradient,
                     args.saved,
                     args.result,
                     gradient,
                     saved,
                     result,
                     copies().destination(problem(), args.sum, args.workspace),
                     {},
                     divisor(channel_blocks_),
                     {},
                     walk_.pixels,
                     slope_.channels,
                     static_cast<int>(channel_lanes_),
                     static_cast<int>(splits_),
                     slope_.scale,
                     slope_.activation.alpha,
                     slope_.activation.beta};
    for (int i = 0; i < kAxes; ++i) {
      a.wide_extents[i] = walk_.extents[i];
      a.extents[i] = divisor(far() || walk_.pixels == 0 ? 1 : walk_.extents[i]);
    }
    launch(Entry::run, {channel_blocks_ * splits_, kGradientThreads, sums() * kGradientThreads * 8}, args.context, a);
    add_up(copies(), args.sum, args.workspace, args.context);
  }

 private:
  [[nodiscard]] int64_t sums() const { return walk_.along ? 1 : walk_.vector; }
  [[nodiscard]] bool far() const { return static_cast<double>(walk_.pixels) > kMostIndices; }
  [[nodiscard]] Copies copies() const { return {problem(), slope_.has_sum ? splits_ : 1, false}; }

  Slope slope_;
  Walk walk_;
  int64_t channel_lanes_, channel_blocks_, splits_;
};

}  // namespace

std::unique_ptr<const SlopeKernel> plan_slope(const Slope& slope, const Target& target) {
  return std::make_unique<const SlopeOnDevice>(slope, target);
}

}  // namespace tilefold::cuda
