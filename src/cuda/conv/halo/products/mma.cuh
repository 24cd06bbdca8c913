// The product of halo.cu by mma.sync, with the contract of products/wgmma.cuh.
//
// Each warp takes the 16 rows of every block that wgmma would give it, so the sums leave through the same epilogue. Its
// tile is thus BLOCKS x 16 rows by a panel, and ldmatrix reads the weights once for all blocks.
#pragma once

#include "cuda/conv/halo/halo_work.cuh"
#include "cuda/device/warp.cuh"

// Where the row that a lane names to ldmatrix lies, from a tap's first row and from the start of a block of weights.
struct MmaPlaces {
  u32 in_stage, in_block;

  DEV explicit MmaPlaces(const HaloArguments& a) {
    const u32 lane = threadIdx.x % 32, octet = threadIdx.x / 32 % 4 * 2 + lane / 8 % 2;
    in_stage = (octet * a.octet_pitch + lane % 8) * PLANE_BYTES + lane / 16 * 16;
    in_block = (lane / 8 % 2 * PANEL + lane / 16 * 8 + lane % 8) * 16;
  }
};

// Adds the first UNITS of one tap, by WarpStep's `multiply`. `tap` and `filter` are the lane's own addresses.
template <int UNITS, class... Multiply>
DEV void add_by_mma(const HaloArguments& a, Sum (&sums)[BLOCKS][SUMS], int panel, const u32 (&block_units)[BLOCKS],
                    u32 tap, u32 filter, Multiply... multiply) {
#pragma unroll
  for (int k = 0; k < UNITS; k += 2) {
    const auto rows = [&](int b, u32(&fragment)[4]) {
      const u32 row = tap + block_units[b] * 16 + k / PLANE_UNITS * plane_pitch(a);
      load_matrices(fragment, swizzled<PLANE_BYTES>(row) ^ k % PLANE_UNITS * 16);
    };
    const auto columns = [&](int column, auto& fragment) {
      load_matrices(fragment, filter + (k * PANEL + column) * 16);
    };
    WarpStep<OPERAND, BLOCKS, PANEL> step;
    step.begin(rows, columns);
    step.finish(sums, panel * PANEL / 2, rows, columns, multiply...);
  }
}

// For a warpgroup that alone leaves gaps on the tensor cores. Its turn passes on once its item's last stage has come.
class EarlyTurn {
 public:
  DEV EarlyTurn(const HaloArguments& a, const Item& item, u32 next) : next(next), stages_to_come(stages_of(a, item)) {
    if (!STREAM && stages_to_come == 0) barrier_arrive(next);
  }

  DEV void note_stage() {
    if (!STREAM && --stages_to_come == 0) barrier_arrive(next);
  }

 private:
  u32 next;
  int stages_to_come;
};

class MmaProduct {
 public:
  static DEV void multiply(const HaloArguments& a, const Item& item, Shared& shared, const u32 (&block_units)[BLOCKS],
                           u32 next_turn, Sum (&sums)[BLOCKS][SUMS]) {
    Ring &input = shared.input, &weights = shared.weights;
    const MmaPlaces places(a);
    EarlyTurn turn(a, item, next_turn);
    for_each_stage(a, item, [&](const Window& window, const Point&, int chunk) {
      const u32 pixels = input.data() + places.in_stage;
      input.wait_full();
      turn.note_stage();
#pragma unroll
      for (int panel = 0; panel < PANELS; ++panel) {
#pragma unroll 1
        for (int s = window.bounds[panel]; s < window.bounds[panel + 1]; ++s) {
          const u32 step = a.steps[s];
          const u32 block = shared.weights_of(step, chunk);
          if (STREAM) weights.wait_full();
          add_by_mma<ROW_UNITS>(a, sums, panel, block_units, pixels + (step & 0xffff) * 16, block + places.in_block);
          if (STREAM) barrier_arrive(weights.empty()), weights.next();
        }
      }
      barrier_arrive(input.empty());
      input.next();
    });
  }

  static DEV void hold(Sum (&)[SUMS]) {}
};
