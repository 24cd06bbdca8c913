// Chooses the tiles of carafe.cu. What is compiled in depends on the layer and the layouts, not on the extents.
#include <algorithm>
#include <tuple>

#include "core/integer.hpp"
#include "core/views.hpp"
#include "cuda/carafe/carafe.hpp"
#include "cuda/runtime/chip.hpp"

namespace tilefold::cuda {
namespace {

// Beyond these the unrolled loops over taps and phases outgrow the registers.
constexpr int64_t kLargestKernel = 11, kLargestScale = 8;
// Registers that a thread may give to what it keeps for all the channels.
constexpr int64_t kMostKept = 128;
// Those that it needs besides, without the sums of the forward pass.
constexpr int64_t kWorkingRegisters = 44;

int64_t size_of(const CarafeProblem& p) { return static_cast<int64_t>(element_bytes(p.dtype)); }

int64_t chunks_of(const CarafeProblem& p, const CarafeVariant& v) {
  return ceil_div(p.channels * size_of(p), v.units * 16);
}

// The band of weights or, for the mask gradient, the sums.
int64_t kept_registers(const CarafeProblem& p, const CarafeVariant& v) {
  const int64_t steps = ceil_div((p.kernel + 1) * (p.kernel + 3), 16), phases = v.phase_rows * p.scale;
  if (p.pass == CarafePass::mask_gradient) return phases * (v.tensor_cores ? 4 * steps : ceil_div(p.taps(), 4) + 4);
  return v.tensor_cores ? phases * 2 * steps : 0;
}

bool has_short_offsets(const CarafeProblem& p) {
  const auto fits = [&](const CarafeOperand& t, int64_t channels, int64_t scale) {
    return std::abs(t.c) * channels + (std::abs(t.y) * p.height + std::abs(t.x) * p.width) * scale < kMaxExtent;
  };
  const int64_t taps = p.logits ? p.taps() * p.scale * p.scale : 1, mask_scale = p.logits ? 1 : p.scale;
  return fits(p.x, p.channels, 1) && fits(p.y, p.channels, p.scale) && fits(p.mask, taps, mask_scale) &&
         fits(p.dmask, taps, mask_scale) && std::max(p.height, p.width) * p.scale < kMaxExtent / 2 &&
         p.channels < kMaxExtent / 2;
}

CarafeVariant preferred_variant(const CarafeProblem& p, bool tensor_cores) {
  const bool for_input = p.pass == CarafePass::input_gradient, for_mask = p.pass == CarafePass::mask_gradient;
  CarafeVariant v{.tensor_cores = tensor_cores, .phase_rows = p.scale};
  // With all its phases in one block the mask gradient reads x once, but a large scale has too many.
  if (for_mask && (p.scale > 2 || kept_registers(p, v) > kMostKept / 2)) v.phase_rows = 1;
  if (!p.y.channels_are_inner()) {
    // Pixels are contiguous, so the tile is wide. Its loads wait in registers, so small chunks and many blocks hide
    // them.
    std::tie(v.tile_h, v.tile_w, v.units) = std::tuple(4, 16, 4);
    if (for_input) v.step_phases = p.scale;
  } else if (for_input && tensor_cores) {
    v.stages = 3;  // its steps are short, and the halo of dy is costly, so its tile is the larger one
  } else {
    v.tile_h = 4;
  }
  if (p.channels * size_of(p) <= 64) v.units = 4;
  return v;
}

// The planner cuts the tile down, with less of a budget each time, until the ring and the padding fit too.
bool fit(const CarafeProblem& p, int64_t shared_bytes, CarafeVariant& v) {
  const int64_t chunk = v.units * 16 / size_of(p);
  const CarafeAxes wanted{v.tile_h * p.scale, v.tile_w * p.scale, p.kernel, p.kernel, 1, chunk};
  const auto least_budget = static_cast<int64_t>(
      fit_tiles(p, {2 * p.scale, 2 * p.scale, p.kernel, p.kernel, 1, chunk}, size_of(p), {SIZE_MAX, 16, chunk}).bytes);
  for (int64_t budget = shared_bytes; budget >= least_budget; budget = budget * 3 / 4) {
    const CarafeAxes block = fit_tiles(p, wanted, size_of(p), {static_cast<size_t>(budget), 16, chunk}).block;
    v.tile_h = round_up(ceil_div(block.ho, p.scale), 2);
    v.tile_w = round_up(ceil_div(block.wo, p.scale), 4);
    if (shared_of(p, v).bytes <= shared_bytes) return true;
  }
  std::tie(v.tile_h, v.tile_w) = std::pair(2, 4);
  return shared_of(p, v).bytes <= shared_bytes;
}

}  // namespace

CarafeShared shared_of(const CarafeProblem& p, const CarafeVariant& v) {
  const int64_t pitch = v.units * 16 + 16, tile = v.tile_h * v.tile_w;
  const int64_t halo = (v.tile_h + p.kernel - 1) * (v.tile_w + p.kernel - 1);
  const int64_t weights = (p.pass == CarafePass::input_gradient ? halo : tile) * v.phase_rows * p.scale * p.taps();
  const int64_t mask = round_up(weights * size_of(p), 16);
  if (p.pass != CarafePass::mask_gradient) {
    const int64_t outgoing = tile * (p.pass == CarafePass::forward ? p.scale : 1) * pitch;
    const int64_t stage = halo * v.step_phases * pitch;
    return {mask, stage, mask + v.stages * stage + outgoing};
  }
  const int64_t stage = (halo + tile * v.phase_rows * p.scale) * pitch, logits = p.logits ? mask : 0;
  return {logits, stage, logits + std::max(v.stages * stage, weights * 4)};
}

int64_t parts_of(const CarafeProblem& p, const CarafeVariant& v) {
  return p.pass == CarafePass::mask_gradient ? p.scale / v.phase_rows : ceil_div(chunks_of(p, v), v.part_chunks);
}

int64_t blocks_of(const CarafeProblem& p, const CarafeVariant& v) {
  return p.batch * p.groups * ceil_div(p.height, v.tile_h) * ceil_div(p.width, v.tile_w) * parts_of(p, v);
}

std::variant<CarafeVariant, std::string> choose_carafe_variant(const CarafeProblem& p, const Target& target,
                                                               bool tensor_cores) {
  if (p.dtype == DType::float64) return "it has no float64";
  if (tensor_cores && p.dtype == DType::float32) return "it needs float16 or bfloat16";
  if (tensor_cores && p.dtype == DType::bfloat16 && !has_tensor_cores(target, kBFloat16)) return "bfloat16 needs sm_80";
  if (p.kernel > kLargestKernel || p.scale > kLargestScale) {
    return cat("it takes a kernel_size up to ", kLargestKernel, " and a scale_factor up to ", kLargestScale);
  }
  // A longer running sum of equal terms could pass float32's error bound.
  constexpr int64_t kLongestSum = 640;
  if (p.pass == CarafePass::input_gradient && p.dtype == DType::float32 && p.taps() * p.scale * p.scale > kLongestSum)
    return cat("it sums at most ", kLongestSum, " terms in float32");
  if (!has_short_offsets(p)) return "one image of one group spans 2^31 elements or more";

  CarafeVariant v = preferred_variant(p, tensor_cores);
  if (kept_registers(p, v) > kMostKept) return "the window and the scale need too many registers";
  const auto budget = static_cast<int64_t>(std::min<size_t>(p.scratchpad_bytes - 1, target.shared_bytes - 1) + 1);
  if (!fit(p, budget, v)) return cat("no tile fits in ", budget, " bytes of shared memory");

  // The system keeps 1 KiB for each block.
  const int64_t threads = v.tile_h * v.tile_w * 4,
                registers = kept_registers(p, v) + kWorkingRegisters +
                            (p.pass == CarafePass::forward ? 2 * v.units * p.scale : 0);
  v.resident = std::clamp<int64_t>(
      std::min((target.shared_bytes + 1024) / (shared_of(p, v).bytes + 1024), 65536 / (threads * registers)), 1,
      1024 / threads);
  v.part_chunks = chunks_of(p, v);
  // Each part builds the weights again, so the channels are split only while all blocks can run at once.
  while (p.pass != CarafePass::mask_gradient && v.part_chunks > 1 &&
         2 * blocks_of(p, v) <= target.workers * v.resident) {
    v.part_chunks = ceil_div(v.part_chunks, 2);
  }
  if (blocks_of(p, v) > kMaxExtent) return "it would need 2^31 blocks or more";
  return v;
}

}  // namespace tilefold::cuda
