#include "cuda/halo/cost.hpp"

#include "cuda/operands.hpp"

namespace tilefold::cuda {
namespace {

// One wgmma of 64 rows and 32 bytes of depth, with both operands in shared memory.
double shared_cycles_of(int panel) { return 16 + panel / 4.0; }
double tensor_cycles_of(int panel) { return std::max(panel / 2.0, shared_cycles_of(panel)); }

double real(int64_t count) { return static_cast<double>(count); }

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
  d.splits = real(plan.splits);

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
  const double products = d.steps * plan.item_blocks() * reduction.row_bytes / 32;
  d.tensor_cycles = products * tensor_cycles_of(folding.choice.panel);
  d.shared_cycles = products * shared_cycles_of(folding.choice.panel) + (d.input_bytes + d.weight_bytes) / 128;
  if (d.gather) {
    const double elements = d.rows * real(std::min(reduction.chunk, lowering.depth));
    // Lanes that take one group's channels of adjacent pixels each touch a line of their own.
    const bool scattered = reduction.along_rows && lowering.groups > 1 && channels_are_inner(problem.x);
    d.gather_loads = elements / reduction.x_run / (scattered ? 4 : 32);
    d.gather_pieces =
        d.rows * (reduction.along_rows ? real(ceil_div(reduction.chunk, 32)) : reduction.row_bytes / 16.0) / 32;
    d.input_bytes = elements * static_cast<double>(element_bytes(problem.x.dtype)) *
                    sector_overhead(problem, lowering, plan.shape) / real(lowering.fold[2]);
  }
  d.input_ahead = plan.stages - 1;
  d.weights_ahead = std::max(plan.weight_stages - 1, 1);

  const double passes = problem.epilogue.has_residual ? 2 : 1;
  d.sums = plan.sums_per_thread();
  d.stores = plan.split ? d.sums / 4 : passes * d.sums / folding.run;
  d.store_sectors = plan.split
                        ? d.sums * plan.consumers * 16
                        : passes * store_sectors(problem, folding, plan.shape.adjacent()) * 4 * plan.item_blocks();
  d.first_bytes = real(plan.stage_bytes() + (plan.stream ? plan.block_bytes() : plan.weight_bytes()));
  d.memory_bytes = problem.least_bytes();
  d.relayout_bytes = real(plan.copy_bytes(problem));
  d.partial_bytes = real(plan.partial_bytes());
  return d;
}

double cycles(const Demands& d, const Rates& r) {
  const double multiply = std::max(d.tensor_cycles * r.tensor, d.shared_cycles * r.shared) +
                          d.steps * (d.stream ? r.streamed_step : r.resident_step) + d.stages * r.stage;
  const double transfer = (d.input_bytes + d.weight_bytes) * (r.byte_when_idle + r.byte_when_busy * d.busy);
  const double produce =
      d.gather ? d.gather_loads * r.gather_load + d.gather_pieces * r.gather_piece + d.input_bytes * r.gather_byte
               : d.rows * r.row;
  const double latency =
      std::max(d.stages * r.input_latency / d.input_ahead, d.stream ? d.steps * r.weight_latency / d.weights_ahead : 0);
  const double store = d.store_sectors * r.store_sector;
  const double epilogue = r.item + d.sums * r.sum + d.stores * r.store + store;
  const double main = overlapped(multiply, transfer, produce, latency);
  const double item =
      d.stream ? main + r.exposed * epilogue : overlapped(main, (multiply + epilogue) / d.consumers, store);
  const double ends = d.first_bytes * r.first_byte + epilogue * (d.stream ? std::max(1 - r.exposed, 0.0) : 1);
  double total = r.launch + overlapped(ends + d.rounds * item, d.memory_bytes / kMemoryBytesPerCycle * r.memory);
  if (d.relayout_bytes > 0) total += r.relayout_launch + d.relayout_bytes * r.relayout_byte;
  if (d.partial_bytes > 0) total += r.reduce_launch + d.partial_bytes * r.partial_byte + d.splits * r.split;
  return total;
}

double least_cycles(const Problem& problem, const Target& target, const HaloPlan& plan) {
  // Windows in the padding can be skipped; more than half of them rarely are.
  const double live = plan.stream && plan.windows.apart_axes > 0 ? 0.5 : 1;
  const Lowering& l = *plan.folding.lowering;
  const double blocks = real(problem.batch * l.positions[0] * l.positions[1] * l.positions[2]) / 64;
  const double steps = real(l.groups * plan.folding.slots * plan.reduction.chunks) * live;
  return Rates().launch +
         blocks * steps * plan.reduction.row_bytes / 32 * tensor_cycles_of(plan.folding.choice.panel) / target.workers;
}

}  // namespace tilefold::cuda
