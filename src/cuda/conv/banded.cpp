// The host's side of banded.cu.
#include <utility>

#include "cuda/conv/dense_kernel.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::cuda {
namespace {

constexpr int64_t kBlockChannels = 16, kBandedThreads = 256;
// The words of weights that a thread has room for, beside its sums.
constexpr int64_t kMostBands = 64;

int64_t pieces_of(const Problem& p) { return (p.axes[2].kernel + 2) / 4 + 1; }

// The images of a layer with no depth stand as its planes.
Problem with_images_as_planes(Problem p) {
  if (p.axes[0] != Axis{}) return p;
  p.axes[0].in = p.axes[0].out = std::exchange(p.batch, 1);
  for (Operand* operand : {&p.x, &p.y, &p.residual}) operand->stride[0] = std::exchange(operand->batch_stride, 0);
  return p;
}

struct BandedTile {
  Index3 size;

  [[nodiscard]] Index3 inputs(const Problem& p) const {
    return {size[0] + p.axes[0].kernel - 1, size[1] + p.axes[1].kernel - 1, size[2] + 4 * (pieces_of(p) - 1)};
  }
  [[nodiscard]] int64_t shared_bytes(const Problem& p) const {
    const auto words = [](const Index3& box) {
      return banded_pair_words(static_cast<int>(box[0]), static_cast<int>(box[1] * box[2]));
    };
    return kBlockChannels * 2 * (words(inputs(p)) + words(size));
  }
  [[nodiscard]] int64_t count(const Problem& p) const {
    return p.batch * ceil_div(p.axes[0].out, size[0]) * ceil_div(p.axes[1].out, size[1]) *
           ceil_div(p.axes[2].out, size[2]);
  }
  /// Whether offsets within it fit in 32 bits.
  [[nodiscard]] bool is_near(const Problem& p) const {
    double span = 0;
    for (int i = 0; i < kAxes; ++i) {
      const int64_t stride =
          std::max({std::abs(p.x.stride[i]), std::abs(p.y.stride[i]), std::abs(p.residual.stride[i])});
      span += static_cast<double>(inputs(p)[i] - 1) * static_cast<double>(stride);
    }
    return span <= kMostIndices;
  }
  /// CUDA keeps 1 KiB for each block.
  [[nodiscard]] int64_t blocks_each(const Problem& p, const Target& target) const {
    return 2 * shared_bytes(p) + 1024 <= target.shared_bytes ? 2 : 1;
  }
};

// These counts are not fitted. Shared memory and the L1 serve a line a cycle between them.
double banded_cycles(const Problem& p, const Target& target, const BandedTile& tile) {
  constexpr double kLaunch = 8000, kLatency = 2500, kPerMovedPixel = 1.25, kInefficiency = 1.3;
  const auto real = [](int64_t count) { return static_cast<double>(count); };
  const Index3 &size = tile.size, inputs = tile.inputs(p);
  const double pieces = real(kBlockChannels / 2 * (size[0] * size[2] / 64) * p.axes[0].kernel * pieces_of(p));
  const double products = pieces * real(size[1] * p.axes[1].kernel) * 1024 / chip_of(target).mma_products;
  const double moves =
      kLatency + kPerMovedPixel * real(inputs[0] * inputs[1] * inputs[2] + size[0] * size[1] * size[2]);
  const double multiply = overlapped(products, pieces * 2 * real(inputs[1]));
  const double each = tile.blocks_each(p, target) == 2 ? overlapped(multiply, moves) : multiply + moves;
  const double rounds = std::ceil(real(tile.count(p) * ceil_div(p.groups, kBlockChannels)) / target.workers);
  return kLaunch + overlapped(kInefficiency * rounds * each, memory_cycles(p, target));
}

class BandedKernel final : public DenseKernel {
 public:
  BandedKernel(const Problem& problem, const Target& target, const BandedTile& tile)
      : DenseKernel(problem, target), tile_(tile) {}

  [[nodiscard]] Needs needs() const override {
    return dense_needs(banded_cycles(problem(), target(), tile_), cat("tile ", Dims(tile_.size)));
  }

  [[nodiscard]] Program program() const override {
    Program program("cuda/conv/banded.cu", problem(), target());
    program.set_window(problem());
    program.set_axes("TILE", tile_.size);
    program.set("CHANNELS", problem().groups);
    program.set("RESIDUAL", problem().epilogue.has_residual);
    return program;
  }

  void run(const RunArgs& args) const override {
    const Problem& p = problem();
    BandedArguments a{tensors_of(p), {}, static_cast<u32>(tile_.count(p))};
    bind(a.tensors, args);
    for (int i = 0; i < kAxes; ++i) {
      const Axis& axis = p.axes[i];
      a.tiles[i] = divisor(ceil_div(axis.out, tile_.size[i]));
      a.tensors.shift[i] = static_cast<int>(p.transposed ? axis.kernel - 1 - axis.pad : axis.pad);
    }
    const int64_t slices = ceil_div(p.groups, kBlockChannels);
    const int64_t each =
        std::clamp<int64_t>(target().workers * tile_.blocks_each(p, target()) / slices, 1, a.tile_count);
    launch(Entry::run, {slices * each, kBandedThreads, tile_.shared_bytes(p)}, args.context, a);
  }

 private:
  BandedTile tile_;
};

const char* beyond_bands(const Problem& p, const Target& target) {
  if (p.in_channels != 1 || p.out_channels != 1 || element_bytes(p.x.dtype) != 2 ||
      !has_tensor_cores(target, static_cast<Type>(p.x.dtype)))
    return "is for depthwise layers in a 16-bit type that this GPU's tensor cores take";
  if (std::ranges::any_of(p.axes,
                          [](const Axis& axis) { return axis.stride > 1 || (axis.kernel > 1 && axis.dilation > 1); }))
    return "needs a stride and a dilation of 1";
  if (p.axes[2].kernel < 2 || std::max(p.axes[1].kernel, p.axes[2].kernel) > 9 || p.axes[1].kernel < 2 ||
      p.axes[0].kernel * p.axes[1].kernel * pieces_of(p) > kMostBands)
    return "needs a kernel of 2 to 9 along y and x, and at most 5x5x5 in 3D";
  if (p.groups % 8 != 0 || !has_channel_runs(p.x, 8) || !has_channel_runs(p.y, 8) ||
      (p.epilogue.has_residual && !has_channel_runs(p.residual, 8)))
    return "needs channels-last tensors whose pixels are multiples of 16 bytes";
  return nullptr;
}

}  // namespace

std::vector<Variant> banded_variants(const Problem& given, const Problem& /*standing*/, const Target& target) {
  if (beyond_bands(given, target) != nullptr) return {};
  const Problem problem = with_images_as_planes(given);
  std::vector<Variant> variants;
  for (const int64_t width : {16, 32, 64}) {
    for (const int64_t quads : {16, 32}) {
      for (const int64_t height : {4, 7, 8, 12, 14, 16, 28}) {
        const BandedTile tile{{quads * 4 / width, height, width}};
        if (tile.shared_bytes(problem) > target.shared_bytes || !tile.is_near(problem) ||
            static_cast<double>(tile.count(problem)) > kMostIndices)
          continue;
        variants.push_back({banded_cycles(problem, target, tile),
                            [=] { return std::make_unique<const BandedKernel>(problem, target, tile); }});
      }
    }
  }
  return variants;
}

Algorithm banded_algorithm() {
  return {.name = "banded:mma", .plan = [](const Problem& problem, const Target& target) -> Offer {
            if (const char* reason = beyond_bands(problem, target)) return decline(reason);
            return cheapest_variant(banded_variants, problem, target,
                                    "no tile fits its shared memory and 32-bit offsets");
          }};
}

}  // namespace tilefold::cuda
