#include "cpu/tile/live_taps.hpp"

#include <algorithm>

#include "core/integer.hpp"

namespace tilefold::cpu {
namespace {

class CroppedKernel final : public Kernel {
 public:
  CroppedKernel(std::unique_ptr<const Kernel> kernel, int64_t offset_bytes, std::string taps)
      : kernel_(std::move(kernel)), offset_bytes_(offset_bytes), taps_(std::move(taps)) {}

  [[nodiscard]] Needs needs() const override {
    Needs needs = kernel_->needs();
    needs.packed_format += taps_;
    needs.detail += taps_;
    return needs;
  }

  void pack(const PackArgs& args) const override { kernel_->pack(cropped(args)); }
  void run(const RunArgs& args) const override { kernel_->run(args); }
  void pack_and_run(const PackArgs& weights, const RunArgs& args) const override {
    kernel_->pack_and_run(cropped(weights), args);
  }

 private:
  [[nodiscard]] PackArgs cropped(PackArgs args) const {
    args.w = static_cast<const char*>(args.w) + offset_bytes_;
    return args;
  }

  std::unique_ptr<const Kernel> kernel_;
  int64_t offset_bytes_;
  std::string taps_;
};

}  // namespace

LiveTaps::LiveTaps(const Problem& given) : problem(given) {
  for (int i = 0; i < kAxes; ++i) {
    // Tap j joins position p of the strided side to position p * stride + j * dilation - pad of the other.
    Axis& axis = problem.axes[i];
    const int64_t strided = given.transposed ? axis.in : axis.out, other = given.transposed ? axis.out : axis.in;
    const int64_t last = std::min(floor_div(other - 1 + axis.pad, axis.dilation), axis.kernel - 1);
    // No further than leaves a padding of 0.
    const int64_t start =
        std::min(ceil_div(axis.pad - (strided - 1) * axis.stride, axis.dilation), floor_div(axis.pad, axis.dilation));
    if (std::max<int64_t>(start, 0) > last) continue;
    first[i] = std::max<int64_t>(start, 0);
    axis.pad -= first[i] * axis.dilation;
    axis.kernel = last + 1 - first[i];
  }
  crops = problem.axes != given.axes;
}

Offer LiveTaps::adapt(Offer offer) const {
  auto* kernel = std::get_if<std::unique_ptr<const Kernel>>(&offer);
  if (!crops || kernel == nullptr) return offer;
  const auto& [z, y, x] = problem.axes;
  return std::make_unique<const CroppedKernel>(
      std::move(*kernel), problem.w.offset(0, 0, 0, first) * static_cast<int64_t>(element_bytes(problem.w.dtype)),
      cat(", ", z.kernel, 'x', y.kernel, 'x', x.kernel, " live taps from ", first[0], ',', first[1], ',', first[2]));
}

}  // namespace tilefold::cpu
