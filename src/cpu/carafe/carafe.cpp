// The three passes of CARAFE over the planner's blocks. The plan does not depend on the thread count, and no two jobs
// write one element, so results are reproducible. Taps outside the image are cut from the loops, not padded.
#include "cpu/carafe/carafe.hpp"

#include <tuple>
#include <utility>

#include "arch/cpu.hpp"
#include "cpu/carafe/carafe_tiles.hpp"
#include "cpu/runtime/tasks.hpp"

namespace tilefold::cpu {
namespace carafe {
namespace {

// The largest block, in source pixels. It is wide for long runs of memory, and low so that small images still split.
constexpr int64_t kBlockRows = 4, kBlockColumns = 32;
// With a transposed tensor each channel is a stream of its own, so a block takes few of them and more pixels.
constexpr int64_t kTransposedChannels = 64;
// The input gradient holds the weights of the halo too, which grow with the fourth power of the window's block.
constexpr int64_t kGradientWindow = 9;
// Longer sums round too badly: the side of a block of the window, and the blocks that are added one after the other.
constexpr int64_t kWindow = 17, kRunBlocks = 128;

Range block_of(int64_t index, int64_t block, int64_t extent) {
  return {index * block, std::min((index + 1) * block, extent)};
}

CarafeTiling plan_tiles(const CarafeProblem& p, const Microkernels& isa) {
  const auto even_share = [](int64_t extent, int64_t most) { return ceil_div(extent, ceil_div(extent, most)); };
  CarafeAxes block = whole_block(p);
  block.ho = even_share(p.height, kBlockRows) * p.scale;
  block.wo = even_share(p.width, kBlockColumns) * p.scale;
  block.g = 1;
  if (!p.y.channels_are_inner()) block.cg = std::min(block.cg, kTransposedChannels);
  block.kh = block.kw = even_share(p.kernel, p.pass == CarafePass::input_gradient ? kGradientWindow : kWindow);
  const size_t budget = p.scratchpad_bytes != 0 ? p.scratchpad_bytes : this_cpu().l2_bytes / 2;
  return fit_tiles(p, block, sizeof(float), {budget, kLineBytes, isa.lanes});
}

class TiledKernel final : public CarafeKernel {
 public:
  TiledKernel(const CarafeProblem& problem, const Microkernels& isa, int workers)
      : p_(problem), isa_(isa), tiling_(plan_tiles(problem, isa)), grid_(tiling_.grid) {
    const CarafeAxes& b = tiling_.block;
    const auto floats = [](const CarafeBuffer& buffer) { return static_cast<int64_t>(buffer.bytes / sizeof(float)); };
    int64_t weights = floats(tiling_.mask), gradients = 0;
    if (p_.pass == CarafePass::input_gradient) {
      // Its jobs are blocks of x, with all their phases.
      grid_.ho = ceil_div(p_.height, ceil_div(b.ho, p_.scale));
      grid_.wo = ceil_div(p_.width, ceil_div(b.wo, p_.scale));
      weights = tiling_.input.shape[0] * tiling_.input.shape[1] * b.kh * b.kw;
      if (p_.scale * p_.scale * grid_.kh * grid_.kw > kRunBlocks) gradients = floats(tiling_.output);
    } else if (p_.pass == CarafePass::mask_gradient) {
      grid_.cg = 1;
      weights = gradients = b.ho * b.wo * p_.taps();
    }
    ScratchLayout layout;
    input_ = layout.add<float>(floats(tiling_.input));
    weights_ = layout.add<float>(weights);
    output_ = layout.add<float>(floats(tiling_.output));
    gradients_ = layout.add<float>(gradients);
    line_ = layout.add<float>(p_.taps());
    schedule_ = Schedule(p_.batch * grid_.ho * grid_.wo * grid_.g * grid_.cg, workers, layout.bytes());
  }

  [[nodiscard]] Needs needs() const override {
    return {.workspace_bytes = schedule_.workspace_bytes(), .detail = cat(isa_.name, "; ", tiling_)};
  }

  void run(const CarafeArgs& args) const override {
    schedule_.run({nullptr, nullptr, nullptr, nullptr, args.workspace, args.context}, [&](int64_t task, char* scratch) {
      const auto next = [&](int64_t count) { return std::exchange(task, task / count) % count; };
      const int64_t column = next(grid_.wo), row = next(grid_.ho), channels = next(grid_.cg), group = next(grid_.g);
      Job job{args.data, scratch, task, group, {}};
      std::tie(job.box.i, job.box.u) = pixels_of(row, tiling_.block.ho, p_.height);
      std::tie(job.box.j, job.box.v) = pixels_of(column, tiling_.block.wo, p_.width);
      if (p_.pass == CarafePass::forward) return forward(job, channels_of(group, channels));
      if (p_.pass == CarafePass::input_gradient) return input_gradient(job, channels_of(group, channels));
      mask_gradient(job);
    });
  }

 private:
  struct Job {
    const CarafeData& data;
    char* scratch;
    int64_t n, group;
    Box box;
  };

  // The source pixels and the phases of a block along one axis.
  [[nodiscard]] std::pair<Range, Range> pixels_of(int64_t index, int64_t block, int64_t extent) const {
    if (p_.pass == CarafePass::input_gradient) return {block_of(index, ceil_div(block, p_.scale), extent), {}};
    if (block >= p_.scale) return {block_of(index, block / p_.scale, extent), {0, p_.scale}};
    const int64_t parts = p_.scale / block;
    return {block_of(index / parts, 1, extent), block_of(index % parts, block, p_.scale)};
  }

  [[nodiscard]] Range channels_of(int64_t group, int64_t index) const {
    const Range own = block_of(index, tiling_.block.cg, p_.channels);
    return {group * p_.channels + own.begin, group * p_.channels + own.end};
  }

  template <class Visit>
  void for_each_window_block(Visit visit) const {
    for (int64_t index = 0; index < grid_.kh * grid_.kw; ++index) {
      visit(Taps{block_of(index / grid_.kw, tiling_.block.kh, p_.kernel),
                 block_of(index % grid_.kw, tiling_.block.kw, p_.kernel)},
            index);
    }
  }

  // The pixels of the image that the box's windows reach with these taps.
  [[nodiscard]] Box halo_of(const Box& box, const Taps& taps) const {
    const auto reach = [&](Range pixels, Range along, int64_t extent) {
      return Range{std::max<int64_t>(pixels.begin + along.begin - p_.radius(), 0),
                   std::min(pixels.end + along.end - 1 - p_.radius(), extent)};
    };
    return {reach(box.i, taps.a, p_.height), reach(box.j, taps.b, p_.width)};
  }

  // Runs a microkernel over the box. Neighbours whose windows the image does not cut share a call.
  void sweep(void (*microkernel)(const WindowArgs&), const Box& box, const Taps& taps, const View& window,
             const View& weights, const View& outputs, int64_t channels, bool accumulate) const {
    const int64_t r = p_.radius(), u = box.u.begin, v = box.v.begin;
    const auto inside = [&](Range along, int64_t pixel, int64_t extent) {
      return Range{std::max(along.begin, r - pixel), std::min(along.end, extent + r - pixel)};
    };
    for (int64_t i = box.i.begin; i < box.i.end; ++i) {
      const Range a = inside(taps.a, i, p_.height);
      for (int64_t j = box.j.begin, pixels = 0; j < box.j.end; j += pixels) {
        const Range b = inside(taps.b, j, p_.width);
        pixels = b.size() < taps.b.size() ? 1 : std::min(box.j.end, p_.width + r - taps.b.end + 1) - j;
        const bool any = a.size() > 0 && b.size() > 0;
        microkernel({any ? window.at(i + a.begin - r, j + b.begin - r, 0, 0) : window.data,
                     window.i,
                     window.j,
                     any ? weights.at(i, j, u, v, a.begin, b.begin) : weights.data,
                     weights.j,
                     weights.u,
                     weights.v,
                     weights.a,
                     weights.b,
                     outputs.at(i, j, u, v),
                     outputs.j,
                     outputs.u,
                     outputs.v,
                     pixels,
                     box.u.size(),
                     box.v.size(),
                     any ? a.size() : 0,
                     b.size(),
                     channels,
                     accumulate});
      }
    }
  }

  void add(const View& from, const View& to, const Box& box, int64_t channels) const {
    for (int64_t i = box.i.begin; i < box.i.end; ++i)
      isa_.accumulate(
          {from.at(i, box.j.begin, 0, 0), from.j, to.at(i, box.j.begin, 0, 0), to.j, box.j.size(), channels});
  }

  void forward(const Job& job, Range channels) const {
    const Activations x(p_, isa_, p_.x, job.data.x, 1, job.n, channels),
        y(p_, isa_, p_.y, job.data.y, p_.scale, job.n, channels);
    const Mask mask(p_, isa_, p_.mask, job.data.mask, job.n, job.group);
    const View sums = y.view(job.box, output_.in(job.scratch));
    for_each_window_block([&](const Taps& taps, int64_t index) {
      sweep(isa_.blend, job.box, taps, x.load(halo_of(job.box, taps), input_.in(job.scratch)),
            mask.load(job.box, taps, weights_.in(job.scratch), line_.in(job.scratch)), sums, channels.size(),
            index > 0);
    });
    y.store(job.box, sums);
  }

  // Each phase of dy is blended as x is, at scale 1. Its pixel at window position (a, b) has the weight, which is that
  // of the mirrored tap.
  void input_gradient(const Job& job, Range channels) const {
    const Activations dx(p_, isa_, p_.x, job.data.x, 1, job.n, channels),
        dy(p_, isa_, p_.y, job.data.y, p_.scale, job.n, channels);
    const Mask mask(p_, isa_, p_.mask, job.data.mask, job.n, job.group);
    const View sums = dx.view(job.box, output_.in(job.scratch));
    const View run = tile_view(gradients_.in(job.scratch), job.box, channels.size());
    const int64_t k = p_.kernel, blocks = p_.scale * p_.scale * grid_.kh * grid_.kw;
    for (int64_t phase = 0, done = 0; phase < p_.scale * p_.scale; ++phase) {
      const int64_t u = phase / p_.scale, v = phase % p_.scale;
      for_each_window_block([&](const Taps& taps, int64_t) {
        Box halo = halo_of(job.box, taps);
        halo.u = {u, u + 1};
        halo.v = {v, v + 1};
        View window = dy.load(halo, input_.in(job.scratch));
        window.origin += u * window.u + v * window.v;
        const Taps mirrored{{k - taps.a.end, k - taps.a.begin}, {k - taps.b.end, k - taps.b.begin}};
        View w = mask.load(halo, mirrored, weights_.in(job.scratch), line_.in(job.scratch));
        w.origin += u * w.u + v * w.v + (k - 1) * (w.a + w.b) - p_.radius() * (w.i + w.j);
        w.a = w.i - w.a;
        w.b = w.j - w.b;
        sweep(isa_.blend, job.box, taps, window, w, done < kRunBlocks ? sums : run, channels.size(),
              done % kRunBlocks > 0);
        if (++done > kRunBlocks && (done % kRunBlocks == 0 || done == blocks)) add(run, sums, job.box, channels.size());
      });
    }
    dx.store(job.box, sums);
  }

  void mask_gradient(const Job& job) const {
    const Taps all{{0, p_.kernel}, {0, p_.kernel}};
    const View sums = weights_view(gradients_.in(job.scratch), job.box, all);
    const int64_t count = job.box.i.size() * sums.i;
    std::fill_n(sums.data, count, 0.F);
    for (int64_t block = 0; block < tiling_.grid.cg; ++block) {
      const Range channels = channels_of(job.group, block);
      const Activations x(p_, isa_, p_.x, job.data.x, 1, job.n, channels);
      const View dy =
          Activations(p_, isa_, p_.y, job.data.y, p_.scale, job.n, channels).load(job.box, output_.in(job.scratch));
      for_each_window_block([&](const Taps& taps, int64_t) {
        sweep(isa_.correlate, job.box, taps, x.load(halo_of(job.box, taps), input_.in(job.scratch)), sums, dy,
              channels.size(), true);
      });
    }
    if (p_.logits) {
      const Mask mask(p_, isa_, p_.mask, job.data.mask, job.n, job.group);
      through_softmax(mask.load(job.box, all, weights_.in(job.scratch), nullptr).data, sums.data, count);
    }
    Mask(p_, isa_, p_.dmask, job.data.dmask, job.n, job.group).store(job.box, sums);
  }

  // Turns the gradients of the weights into those of the logits.
  void through_softmax(const float* weights, float* gradients, int64_t count) const {
    for (int64_t first = 0; first < count; first += p_.taps()) {
      float mean = 0;
      for (int64_t i = first; i < first + p_.taps(); ++i) mean += weights[i] * gradients[i];
      for (int64_t i = first; i < first + p_.taps(); ++i) gradients[i] = weights[i] * (gradients[i] - mean);
    }
  }

  CarafeProblem p_;
  const Microkernels& isa_;
  CarafeTiling tiling_;
  CarafeAxes grid_;  // of the jobs
  ScratchLayout::Part<float> input_, weights_, output_, gradients_, line_;
  Schedule schedule_;
};

}  // namespace
}  // namespace carafe

CarafeAlgorithm carafe_algorithm(const Microkernels& isa) {
  return {"tiled", [&isa](const CarafeProblem& problem, const Target& target) -> CarafeOffer {
            if (problem.dtype == DType::float64) return "it has no float64";
            return std::make_unique<const carafe::TiledKernel>(problem, isa, target.workers);
          }};
}

}  // namespace tilefold::cpu
