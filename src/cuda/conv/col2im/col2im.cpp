#include "cuda/conv/col2im/col2im.hpp"

#include <numeric>

#include "core/geometry.hpp"
#include "core/integer.hpp"
#include "cuda/conv/col2im/arguments.hpp"
#include "cuda/conv/gate.hpp"
#include "cuda/conv/halo/kernel.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/runtime/module.hpp"
#include "cuda/runtime/variants.hpp"

namespace tilefold::cuda {
namespace {

// For the products, and again for their kernel. A slab that stays in the L2 is never written to memory.
constexpr int64_t kMostSlabBytes = (int64_t{32} << 20) - 256;
// Beyond this many terms, a running float32 sum could pass its bound.
constexpr int64_t kMostShortTerms = 64;
constexpr int kGatherThreads = 256;

struct Slabs {
  int axis;              ///< the outermost that has more than one input
  int64_t images, rows;  ///< of inputs, in each slab
  int64_t shared_rows;   ///< before its own, that an output may read
  int64_t bytes;
};

std::optional<Slabs> slabs_of(const Problem& p, int64_t most_bytes) {
  const int axis = p.axes[0].in > 1 ? 0 : p.axes[1].in > 1 ? 1 : 2;
  const Axis& cut = p.axes[axis];
  const double row_bytes = 4.0 * static_cast<double>(p.groups * p.out_channels) * static_cast<double>(p.taps()) *
                           static_cast<double>(p.in_pixels() / cut.in);
  const auto fitting = static_cast<int64_t>(static_cast<double>(most_bytes) / row_bytes);
  const int64_t shared = (cut.kernel - 1) * cut.dilation / cut.stride, rows = std::min(fitting, cut.in);
  if (rows < cut.in && rows <= 2 * shared) return std::nullopt;
  const int64_t images = ceil_div(p.batch, ceil_div(p.batch, std::max<int64_t>(1, fitting / cut.in)));
  return Slabs{axis, images, rows, shared, images * rows * static_cast<int64_t>(row_bytes)};
}

// Of one slab.
Problem product_of(const Problem& p, const Slabs& slabs) {
  Problem product = p;
  product.batch = slabs.images;
  product.axes[slabs.axis].in = slabs.rows;
  for (Axis& axis : product.axes) axis = {axis.in, axis.in * axis.kernel, axis.kernel, axis.kernel};
  product.w.has_bias = false;
  product.epilogue = {};
  product.residual = {};
  const int64_t starts = (slabs.images < p.batch ? p.x.batch_stride : 0) |
                         (slabs.rows < p.axes[slabs.axis].in ? p.x.stride[slabs.axis] : 0);
  product.x.alignment =
      static_cast<int>(std::gcd(p.x.alignment, starts * static_cast<int64_t>(element_bytes(p.x.dtype))));
  if (slabs.images == 1) product.x.batch_stride = 0;
  if (slabs.rows == 1) product.x.stride[slabs.axis] = 0;

  const int64_t channels = p.groups * p.out_channels;
  const bool channels_inner = channels == 1 || channels_are_inner(p.y);
  Operand& y = product.y = {.dtype = DType::float32, .alignment = 16};
  y.channel_stride = channels_inner ? 1 : product.out_pixels();
  int64_t stride = channels_inner ? channels : 1;
  for (int i = kAxes - 1; i >= 0; stride *= product.axes[i--].out) y.stride[i] = product.axes[i].out > 1 ? stride : 0;
  y.batch_stride = slabs.images > 1 ? channels * product.out_pixels() : 0;
  return product;
}

class Col2imKernel final : public LoadedKernel {
 public:
  Col2imKernel(const Problem& problem, const Target& target, const Slabs& slabs, const Operand& products,
               std::string name, std::unique_ptr<const Kernel> product)
      : LoadedKernel(problem, target),
        slabs_(slabs),
        products_(products),
        name_(std::move(name)),
        product_(std::move(product)) {}

  [[nodiscard]] Needs needs() const override {
    const Problem& p = problem();
    const Needs inner = product_->needs();
    const Rates& rates = chip_of(target()).halo;
    const auto count = static_cast<double>(ceil_div(p.batch, slabs_.images) * slabs_in_image());
    // The gather is estimated as the reduction of a split sum is.
    const double bytes =
        count * static_cast<double>(slabs_.bytes) +
        static_cast<double>(p.batch * channels()) * static_cast<double>(p.out_pixels() * element_bytes(p.y.dtype));
    const double gather = count * rates.reduce_launch + bytes * rates.partial_byte * memory_slowness(target());
    return {count * inner.estimated_seconds + seconds_of(gather, target()), slab_room() + inner.workspace_bytes,
            bias_room() + inner.packed_bytes, cat("biases, then for ", name_, ": ", inner.packed_format),
            cat(count, " slabs of ", slabs_.images, " x ", slabs_.rows, " rows, by ", name_, ": ", inner.detail)};
  }

  [[nodiscard]] Program program() const override {
    const Problem& p = problem();
    Program program("cuda/conv/col2im/col2im.cu", p, target());
    program.set_window(p);
    program.set("CHANNELS", channels());
    program.set("RUN", run_length());
    program.set("CHANNELS_FASTEST", products_.channel_stride == 1);
    program.set("RESIDUAL", p.epilogue.has_residual);
    program.set("LONG_SUMS", terms_per_sum(p) / p.in_channels > kMostShortTerms);
    return program;
  }

  void compile() const override {
    product_->compile();
    LoadedKernel::compile();
  }

  void pack(const PackArgs& args) const override {
    WeightSource source = weight_source(problem(), args);
    source.gate.seen = records_of(args.fingerprint, GatedStep::bias);
    launch(Entry::pack, gated_grid(source.gate, channels()), args.context, source);
    PackArgs inner = args;
    inner.bias = nullptr;
    inner.packed = static_cast<char*>(args.packed) + bias_room();
    product_->pack(inner);
  }

  // The last slab of images, and of rows, starts early enough to be as large as the others.
  void run(const RunArgs& args) const override {
    const Problem& p = problem();
    const Axis& cut = p.axes[slabs_.axis];
    const int64_t own_rows = slabs_.rows - slabs_.shared_rows, count = slabs_in_image();
    for (int64_t done = 0; done < p.batch; done += slabs_.images) {
      for (int64_t slab = 0; slab < count; ++slab) {
        const auto output_at = [&](int64_t at) {
          return at == count ? cut.out : std::clamp<int64_t>(at * own_rows * cut.stride - cut.pad, 0, cut.out);
        };
        const int64_t image = std::min(done, p.batch - slabs_.images),
                      row = std::clamp<int64_t>(slab * own_rows - slabs_.shared_rows, 0, cut.in - slabs_.rows);
        if (output_at(slab) == output_at(slab + 1)) continue;
        product_->run({moved(args.x, p.x, image * p.x.batch_stride + row * p.x.stride[slabs_.axis]),
                       static_cast<const char*>(args.packed) + bias_room(), nullptr, args.workspace,
                       static_cast<char*>(args.workspace) + slab_room(), args.context});
        gather(args, done, done - image, row, output_at(slab), output_at(slab + 1));
      }
    }
  }

 private:
  static void* moved(const void* data, const Operand& operand, int64_t elements) {
    return const_cast<char*>(static_cast<const char*>(data)) +
           elements * static_cast<int64_t>(element_bytes(operand.dtype));
  }

  // The outputs [begin, end) of the images from `image` on. The slab starts `skipped` images before it, at input `row`.
  void gather(const RunArgs& args, int64_t image, int64_t skipped, int64_t row, int64_t begin, int64_t end) const {
    const Problem& p = problem();
    Col2imArguments a{};
    a.tensors = tensors_of(p);
    a.tensors.x_strides = strides_of(products_);
    bind(a.tensors, {moved(args.workspace, products_, skipped * products_.batch_stride), args.packed,
                     moved(args.residual, p.residual, image * p.residual.batch_stride),
                     moved(args.y, p.y, image * p.y.batch_stride), nullptr, args.context});
    a.first_input[slabs_.axis] = static_cast<int>(row);
    a.first_output[slabs_.axis] = static_cast<int>(begin);
    int64_t pixels = 1;
    for (int i = 0; i < kAxes; ++i) {
      a.pad[i] = static_cast<int>(p.axes[i].pad);
      a.extents[i] = divisor(i == slabs_.axis ? end - begin : p.axes[i].out);
      pixels *= a.extents[i].value;
    }
    a.runs = divisor(channels() / run_length());
    a.pixels = divisor(pixels);
    a.threads = static_cast<u32>((slabs_.images - skipped) * pixels * a.runs.value);
    launch(Entry::run, {ceil_div(a.threads, kGatherThreads), kGatherThreads}, args.context, a);
  }

  [[nodiscard]] int64_t slabs_in_image() const {
    const int64_t rows = problem().axes[slabs_.axis].in;
    return slabs_.rows == rows ? 1 : ceil_div(rows, slabs_.rows - slabs_.shared_rows);
  }
  [[nodiscard]] int64_t channels() const { return problem().groups * problem().out_channels; }
  [[nodiscard]] int run_length() const {
    const Problem& p = problem();
    const bool has_runs = has_channel_runs(p.y, 4) && (!p.epilogue.has_residual || has_channel_runs(p.residual, 4));
    return channels() % 4 == 0 && products_.channel_stride == 1 && has_runs ? 4 : 1;
  }
  [[nodiscard]] size_t slab_room() const { return round_up(slabs_.bytes, kBufferAlignment); }
  [[nodiscard]] size_t bias_room() const { return round_up(channels() * 4, kBufferAlignment); }

  Slabs slabs_;
  Operand products_;
  std::string name_;  // of the product's algorithm
  std::unique_ptr<const Kernel> product_;
};

Offer plan_col2im(const Problem& problem, const Target& target, bool tensor_cores) {
  if (!problem.transposed) return decline("is for transposed layers");
  if (const char* reason = beyond_tuned_kernels(problem)) return decline(reason);
  const auto room = static_cast<int64_t>(std::min<size_t>(target.workspace_limit, 2 * kMostSlabBytes) / 128 * 128);
  const std::optional<Slabs> slabs = slabs_of(problem, std::min(room, kMostSlabBytes));
  if (!slabs) return decline("the products of a few rows do not fit its workspace");
  const Axis& cut = problem.axes[slabs->axis];
  // The last slab also has the outputs past the last input.
  const int64_t most_rows =
      std::min(cut.out, slabs->rows * cut.stride + std::max<int64_t>(0, cut.out + cut.pad - cut.in * cut.stride));
  if (static_cast<double>(slabs->images * problem.groups * problem.out_channels) *
          static_cast<double>(problem.out_pixels() / cut.out) * static_cast<double>(most_rows) >
      kMostIndices)
    return decline("needs at most 2e9 outputs for a slab");

  const Problem product = product_of(problem, *slabs);
  Target inner = target;
  inner.workspace_limit =
      static_cast<size_t>(std::min(room - round_up(slabs->bytes, kBufferAlignment), kMostSlabBytes));
  std::unique_ptr<const Kernel> best;
  std::string name, reason;
  for (const Algorithm& algorithm :
       tensor_cores ? std::vector{halo_algorithm(true), mma_algorithm()} : std::vector{fma_algorithm()}) {
    Offer offer = algorithm.plan(product, inner);
    if (auto* declined = std::get_if<std::string>(&offer)) {
      reason = std::move(*declined);
    } else if (!best || std::get<0>(offer)->needs().estimated_seconds < best->needs().estimated_seconds) {
      best = std::move(std::get<0>(offer)), name = algorithm.name;
    }
  }
  if (!best) return reason;
  return std::make_unique<const Col2imKernel>(problem, target, *slabs, product.y, name, std::move(best));
}

}  // namespace

Algorithm col2im_algorithm(bool tensor_cores) {
  return {
      .name = tensor_cores ? "col2im:mma" : "col2im:fma",
      .plan = [=](const Problem& problem, const Target& target) { return plan_col2im(problem, target, tensor_cores); }};
}

}  // namespace tilefold::cuda
