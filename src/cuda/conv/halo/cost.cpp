#include "cuda/conv/halo/cost.hpp"

#include <utility>

#include "cuda/conv/halo/hopper.hpp"
#include "cuda/conv/operands.hpp"

namespace tilefold::cuda {
namespace {

double real(int64_t count) { return static_cast<double>(count); }

// Of one block, on the mean.
double products_in_step(const HaloPlan& plan) {
  if (plan.input != InputPath::fp8) return plan.reduction.row_bytes / 32.0;
  return real(ceil_div(plan.folding.lowering->depth, 32)) / real(plan.reduction.chunks);
}

}  // namespace

Demands demands_of(const Problem& problem, const Target& target, const HaloPlan& plan) {
  const Folding& folding = plan.folding;
  const Lowering& lowering = *folding.lowering;
  const Reduction& reduction = plan.reduction;
  const double grid = real(plan.grid(target));
  Demands d{};
  d.stream = plan.stream;
  d.gather = plan.input == InputPath::gather;
  d.consumers = plan.consumers;
  d.rounds = std::ceil(real(plan.items()) / grid);
  d.busy = grid / target.workers;
  d.splits = real(plan.splits), d.slabs = real(plan.slabs.count);

  // Unequal items even out over the rounds, but a block with resident weights keeps its class.
  const double mean_slots = real(folding.slots) / real(folding.tiles),
               most_slots = static_cast<double>(folding.most_slots);
  const double evenness = plan.stream ? 1 - 1 / d.rounds : 0;
  const double slots = evenness * mean_slots * plan.shape.live +
                       (1 - evenness) * most_slots * (plan.stream ? std::sqrt(plan.shape.live) : 1);
  d.steps = slots * real(ceil_div(reduction.chunks, plan.splits));
  d.stages = d.steps * plan.windows.mean_count / mean_slots;
  d.rows = d.stages * real(plan.shape.rows());
  d.input_bytes = d.rows * reduction.row_bytes;
  d.weight_bytes = plan.stream ? d.steps * real(plan.block_bytes()) : 0;
  const double products = d.steps * plan.item_blocks() * products_in_step(plan);
  if (plan.input == InputPath::fp8 && plan.wgmma) {
    d.drains = d.steps * plan.blocks;
    d.promoted_sums = d.drains * folding.choice.panel / 2;
  }
  d.tensor_cycles = products * tensor_cycles_of(chip_of(target), folding.choice.panel);
  d.shared_cycles = products * shared_cycles_of(chip_of(target), folding.choice.panel, plan.blocks) +
                    (d.input_bytes + d.weight_bytes) / 128;
  if (d.gather) {
    const double elements = d.rows * real(std::min(reduction.chunk, lowering.depth));
    // Lanes that take one group's channels of adjacent pixels each touch a line of their own.
    const bool scattered = reduction.along_rows && lowering.groups > 1 && channels_are_inner(problem.x);
    d.gather_loads = elements / reduction.x_run / (scattered ? 4 : 32);
    if (reduction.strips.run > 0) d.gather_loads = d.rows * real(reduction.strips.loads) / 32;
    if (lowering.fold[2] > 1) {
      // Each line of the L1 cache that a load touches takes cycles from shared memory.
      constexpr double kCyclesPerLine = 2;
      const double pitch = real(lowering.in_step[2] * std::abs(problem.x.stride[2]) * reduction.x_bytes);
      const double lines = std::min(32 / std::min(real(plan.shape.box[3]), 32.0) + pitch / 4, 32.0);
      d.shared_cycles += d.gather_loads * lines * kCyclesPerLine;
    }
    if (reduction.strips.run > 0) d.gather_loads *= 2;  // with the shifts
    d.gather_pieces =
        d.rows * (reduction.along_rows ? real(ceil_div(reduction.chunk, 32)) : reduction.row_bytes / 16.0) / 32;
    d.input_bytes = elements * static_cast<double>(element_bytes(problem.x.dtype)) *
                    sector_overhead(problem, lowering, plan.shape) / real(lowering.fold[2]);
    // Loads in flight each hold a line of the L1 cache, which has what shared memory leaves.
    const double line_bytes = reduction.along_rows
                                  ? std::min(real(plan.shape.box[3] * lowering.in_step[2]), 32.0) * reduction.x_bytes
                                  : real(reduction.chunk) * reduction.x_bytes;
    const double least_l1 = (chip_of(target).l1_kib - 1) * 1024 - target.shared_bytes;  // CUDA keeps 1 KiB for a block
    d.gather_lines = d.input_bytes / std::min(line_bytes, 128.0) *
                     std::sqrt(least_l1 / (least_l1 + real(target.shared_bytes - plan.shared_bytes())));
  }
  if (plan.input == InputPath::copied && problem.x.block != 0) d.plane_rows = std::exchange(d.rows, 0) * plan.planes();
  if (plan.input == InputPath::copied && !problem.prologue.empty()) {
    d.activated_bytes = d.input_bytes * (plan.stream ? 1.5 : 1);
    if (plan.wgmma) d.shared_cycles += d.input_bytes / 64;
  }
  if (plan.input == InputPath::lengthwise) d.rows *= reduction.row_bytes / 128.0;
  if (d.gather && !reduction.along_rows) d.gather_units = d.gather_pieces;
  d.input_ahead = plan.stages - 1;
  if (!plan.wgmma && !d.gather) {
    // What goes through registers is in flight only a part of a stage at a time.
    const bool changed =
        (plan.input == InputPath::copied && !problem.prologue.empty()) || problem.quant.x_zero_point != 0;
    if (changed || !chip_of(target).has(kAsyncCopy)) d.input_ahead = 1;
    d.boxes = d.stages * plan.planes();
  }
  // The rates are those of two warpgroups.
  if (d.gather && plan.producers() == 1) d.gather_loads *= 2, d.gather_pieces *= 2, d.gather_units *= 2;
  if (plan.input == InputPath::turned) {
    d.raw_bytes = d.stages * real(plan.raw_bytes());
    const double lines = d.rows / real(plan.shape.box[3]);
    const double turns = reduction.x_bytes == 2
                             ? lines * real(plan.turns_in_line()) * (0.5 + real(reduction.chunk) / 64)
                             : d.rows * real(reduction.chunk) / 512;
    d.turns = turns / (plan.input_warps() - (plan.wgmma ? 1 : 0));
    d.raw_lines = lines * real(reduction.chunk);
    d.rows = 0;
    d.input_bytes = d.raw_bytes + 16 * d.raw_lines;
    d.shared_cycles += d.raw_bytes / 64;
    d.input_ahead = plan.raw_stages - 0.4;
  }
  d.weights_ahead = chip_of(target).has(kAsyncCopy) ? std::max(plan.weight_stages - 1, 1) : 1;
  if (!plan.wgmma && !d.gather)
    d.copied_units = (d.raw_bytes > 0 ? d.raw_bytes : d.input_bytes) / 512 / plan.input_warps();

  const double passes = problem.epilogue.has_residual ? 2 : 1;
  d.sums = plan.sums_per_thread();
  d.requantized = problem.quantized() && !plan.split ? d.sums : 0;
  d.stores = plan.split ? d.sums / 4 : passes * d.sums / (folding.choice.paired ? 2 : folding.run);
  if (plan.split) {
    d.store_sectors = d.sums * plan.consumers * 16;
  } else {
    const Sectors sectors = store_sectors(problem, folding, plan.shape.adjacent());
    const Index4& tile = plan.shape.tile;
    const double warps = real(tile[0] * tile[1] * tile[2] * tile[3]) / 16;
    d.store_sectors = passes * sectors.touched * warps;
    d.partial_sectors = sectors.partial * warps;
    const double columns = real(std::min<int64_t>(lowering.columns, folding.choice.panel * folding.choice.panels));
    const double in_line =
        channels_are_inner(problem.y) ? columns : real(folding.choice.phase_inner ? lowering.out_step[2] : 1);
    d.store_lines = real(tile[0] * tile[1] * tile[2]) * columns / in_line;
  }
  d.first_bytes = real(plan.stage_bytes() + (plan.stream ? plan.block_bytes() : plan.weight_bytes()));
  d.memory_cycles = memory_cycles(problem, target) / d.slabs;
  // A small L2 loses streamed weights from one round to the next.
  const double all_weights = real(lowering.groups * folding.slots * reduction.chunks * plan.block_bytes());
  if (!plan.wgmma && plan.stream && all_weights > chip_of(target).l2_bytes / 2)
    d.memory_cycles +=
        (d.rounds - 1) * std::min(all_weights, grid * d.weight_bytes) / chip_of(target).memory_bytes_per_cycle;
  // The rate is that of a copy as large as x.
  d.relayout_bytes =
      real(plan.copy_bytes(problem)) * (plan.input == InputPath::fp8 ? 1.5 : 1) * memory_slowness(target);
  d.partial_bytes = real(plan.partial_bytes());
  return d;
}

double cycles(const Demands& d, const Rates& r) {
  double products = std::max(d.tensor_cycles * r.tensor, d.shared_cycles * r.shared);
  // A warpgroup that moves its sums starts no product.
  const double moving = d.drains * r.drain + d.promoted_sums * r.promoted_sum;
  if (d.drains > 0) products = overlapped(products, products / d.consumers + moving);
  const double multiply = products + d.steps * (d.stream ? r.streamed_step : r.resident_step) + d.stages * r.stage;
  const double transfer = (d.input_bytes + d.weight_bytes) * (r.byte_when_idle + r.byte_when_busy * d.busy);
  const double produce = d.gather ? d.gather_loads * r.gather_load + d.gather_pieces * r.gather_piece +
                                        d.gather_lines * r.gather_line + d.gather_units * r.gather_unit
                                  : overlapped(d.rows * r.row + d.plane_rows * r.plane_row + d.raw_lines * r.raw_line +
                                                   d.raw_bytes * r.raw_byte,
                                               d.turns * r.turn + d.activated_bytes * r.activated_byte +
                                                   d.boxes * r.box + d.copied_units * r.copied_unit);
  const double latency =
      std::max(d.stages * r.input_latency / d.input_ahead, d.stream ? d.steps * r.weight_latency / d.weights_ahead : 0);
  const double store =
      d.store_sectors * r.store_sector + d.partial_sectors * r.partial_sector + d.store_lines * r.store_line;
  const double epilogue = r.item + d.sums * r.sum + d.requantized * r.requantize + d.stores * r.store + store;
  const double main = overlapped(multiply, transfer, produce, latency);
  const double item =
      d.stream ? main + r.exposed * epilogue : overlapped(main, (multiply + epilogue) / d.consumers, store);
  const double ends = d.first_bytes * r.first_byte + epilogue * (d.stream ? std::max(1 - r.exposed, 0.0) : 1);
  double total = r.launch + overlapped(ends + d.rounds * item, d.memory_cycles * r.memory);
  if (d.relayout_bytes > 0) total += r.relayout_launch + d.relayout_bytes * r.relayout_byte;
  if (d.partial_bytes > 0) total += r.reduce_launch + d.partial_bytes * r.partial_byte + d.splits * r.split;
  return total * d.slabs;
}

double least_cycles(const Problem& problem, const Target& target, const HaloPlan& plan) {
  // Windows in the padding can be skipped; more than half of them rarely are.
  const double live = plan.stream && plan.windows.apart_axes > 0 ? 0.5 : 1;
  const Lowering& l = *plan.folding.lowering;
  const double blocks = real(problem.batch * l.positions[0] * l.positions[1] * l.positions[2]) / 64;
  const double steps = real(l.groups * plan.folding.slots * plan.reduction.chunks) * live;
  const Rates& rates = chip_of(target).halo;
  const double products = blocks * steps * products_in_step(plan);
  const double issue = blocks / plan.item_blocks() * steps * (plan.stream ? rates.streamed_step : rates.resident_step);
  const double multiply =
      products * tensor_cycles_of(chip_of(target), plan.folding.choice.panel) * rates.tensor + issue;
  return rates.launch + overlapped(multiply / target.workers, memory_cycles(problem, target) * rates.memory);
}

}  // namespace tilefold::cuda
