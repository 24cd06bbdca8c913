// The three passes of CARAFE over tiles in shared memory. No block depends on another, so results are reproducible.
//
// Shared memory holds the mask's tile, then a ring of STAGES tiles that are fetched ahead, then the outgoing tile.
// Constants: PASS; X_PATH and Y_PATH (TilePath); MASK_BYTES and STAGE_BYTES; RESIDENT, the blocks of a multiprocessor.
// PRODUCTS names the file that multiplies.
#include "cuda/carafe/carafe_tiles.cuh"
#include PRODUCTS

extern __shared__ __align__(16) char shared[];

constexpr int OUT_OFFSET = MASK_BYTES + STAGES * STAGE_BYTES, HALO_BYTES = HALO_H * HALO_W * PITCH;

// `fetch(step, address)` loads the tiles of one step.
template <class Fetch>
class Ring {
 public:
  DEV Ring(int steps, Fetch fetch) : steps(steps), fetch(fetch) {
#pragma unroll 1
    for (int step = 0; step < STAGES - 1; ++step) start(step);
  }

  // Has a barrier, which frees the stage of the step before.
  DEV u32 take(int step) const {
    wait_for_copies<STAGES - 2>();
    __syncthreads();
    start(step + STAGES - 1);
    return stage(step);
  }

 private:
  DEV static u32 stage(u32 step) { return shared_address(shared) + MASK_BYTES + step % STAGES * STAGE_BYTES; }

  DEV void start(int step) const {
    if (step < steps) fetch(step, stage(step));
    commit_copies();
  }

  int steps;
  Fetch fetch;
};

DEV int chunks_from(const CarafeArguments& a, int channel) {
  return least(a.part_chunks, (a.channels - channel + CHUNK - 1) / CHUNK);
}

// Writes the sums to the outgoing tile, and ends with a barrier. A zero of the band or of the padding, times an
// infinity or a NaN, makes a NaN that the definition does not have. So each NaN is computed again by the definition.
template <int COUNT>
DEV void deliver(const CarafeArguments& a, const Block& block, const Sums<COUNT>& sums, int channel, int u) {
  if (__any_sync(~0u, sums.put(shared_address(shared) + OUT_OFFSET))) {
    __syncwarp();
#pragma unroll 1
    for (int i = Patch::lane(); i < 8 * COUNT * CHUNK; i += 32) {
      const int pixel = i % 8, v = i / 8 % COUNT, e = i / (8 * COUNT);
      const int row = block.row + Patch::row(pixel), column = block.column + Patch::column(pixel);
      char* at = shared + OUT_OFFSET + Patch::place<COUNT>(pixel, v);
      if (!isnan(read(at, e)) || row >= a.height || column >= a.width || channel + e >= a.channels) continue;
      const int c = block.group * a.channels + channel + e;
      write(at, e,
            PASS == kForward ? exact_output(a, block.n, c, row * S + u, column * S + v)
                             : exact_input_gradient(a, block.n, c, row, column));
    }
  }
  __syncthreads();
}

// A step is a chunk of x with its halo. It serves all S x S phases, which leave a row of phases at a time.
template <class Weights>
DEV void forward(const CarafeArguments& a, const Block& block, const Image& x, const Image& y) {
  const int first = block.part * a.part_chunks * CHUNK, chunks = chunks_from(a, first);
  const Ring ring(chunks, [&](int chunk, u32 to) {
    Tile<X_PATH, HALO_H, HALO_W>(x, block.row - RADIUS, block.column - RADIUS, first + chunk * CHUNK).load(to);
  });
  Mask(a, block, block.row, block.column).load_weights(shared);
  const Weights weights(shared);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const u32 halo = ring.take(chunk);
    const int channel = first + chunk * CHUNK;
    static_for<S>([&](auto phase_row) {
      constexpr int U = decltype(phase_row)::value;
      Sums<S> sums;
      weights.template apply<U * S>(halo, sums);
      if (U > 0) __syncthreads();
      deliver(a, block, sums, channel, U);
      Tile<Y_PATH, TILE_H, TILE_W * S, S>(y, block.row * S + U, block.column * S, channel)
          .store(shared_address(shared) + OUT_OFFSET);
    });
  }
}

// A step is a chunk of dy with its halo, for STEP_PHASES phases: one, or a row of them.
template <class Weights>
DEV void input_gradient(const CarafeArguments& a, const Block& block, const Image& dx, const Image& dy) {
  const int first = block.part * a.part_chunks * CHUNK, chunks = chunks_from(a, first);
  const int top = block.row - RADIUS, left = block.column - RADIUS;
  constexpr int CHUNK_STEPS = S * S / STEP_PHASES;
  const Ring ring(chunks * CHUNK_STEPS, [&](u32 step, u32 to) {
    const int phase = step % CHUNK_STEPS * STEP_PHASES;
    Tile<Y_PATH, HALO_H, HALO_W * STEP_PHASES, S, S / STEP_PHASES, STEP_PHASES>(
        dy, top * S + phase / S, left * S + phase % S, first + step / CHUNK_STEPS * CHUNK)
        .load(to);
  });
  Mask(a, block, top, left).load_weights(shared);
  const Weights weights(shared);
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    Sums<1> sums;
    u32 stage = 0;
    static_for<S * S>([&](auto phase) {
      constexpr int PHASE = decltype(phase)::value;
      if (PHASE % STEP_PHASES == 0) stage = ring.take(chunk * CHUNK_STEPS + PHASE / STEP_PHASES);
      weights.template apply<PHASE>(stage + PHASE % STEP_PHASES * HALO_BYTES, sums);
    });
    const int channel = first + chunk * CHUNK;
    deliver(a, block, sums, channel, 0);
    Tile<X_PATH, TILE_H, TILE_W>(dx, block.row, block.column, channel).store(shared_address(shared) + OUT_OFFSET);
  }
}

// A step is a chunk of x with its halo, and PHASE_ROWS rows of phases of dy. At the end the ring holds the sums.
DEV void mask_gradient(const CarafeArguments& a, const Block& block, const Image& x, const Image& dy) {
  const int chunks = chunks_from(a, 0), first_phase_row = block.part * PHASE_ROWS;
  const Ring ring(chunks, [&](int chunk, u32 to) {
    Tile<X_PATH, HALO_H, HALO_W>(x, block.row - RADIUS, block.column - RADIUS, chunk * CHUNK).load(to);
#pragma unroll
    for (int u = 0; u < PHASE_ROWS; ++u) {
      Tile<Y_PATH, TILE_H, TILE_W * S, S>(dy, block.row * S + first_phase_row + u, block.column * S, chunk * CHUNK)
          .load(to + HALO_BYTES + u * TILE_H * TILE_W * S * PITCH);
    }
  });
  const Mask mask(a, block, block.row, block.column, first_phase_row);
  if constexpr (LOGITS) mask.load(shared);
  MaskSums sums;
#pragma unroll 1
  for (int chunk = 0; chunk < chunks; ++chunk) {
    const u32 halo = ring.take(chunk);
    sums.add(halo, halo + HALO_BYTES);
  }
  __syncthreads();
  float* gradients = reinterpret_cast<float*>(shared + MASK_BYTES);
  sums.for_each([&](int pixel, int tap, int phase, float sum) {
    const int row = Patch::row(pixel), column = Patch::column(pixel);
    const bool inside = within(block.row + row + tap / K - RADIUS, a.height) &&
                        within(block.column + column + tap % K - RADIUS, a.width);
    gradients[Mask::index(row, column, phase / S, phase % S) + tap] = inside ? sum : 0;
  });
  __syncthreads();
  if constexpr (LOGITS) {
    for (int pixel = threadIdx.x; pixel < Mask::PIXELS; pixel += THREADS) {
      float weights[TAPS], mean = 0;
      Mask::softmax(shared, pixel, weights);
      float* own = gradients + pixel * TAPS;
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) mean += weights[tap] * own[tap];
#pragma unroll
      for (int tap = 0; tap < TAPS; ++tap) own[tap] = weights[tap] * (own[tap] - mean);
    }
    __syncthreads();
  }
  mask.store_gradient(gradients);
}

// A template, so that only one pass is compiled.
template <int WHICH>
DEV void run_pass(const CarafeArguments& a, const Block& block, const Image& x, const Image& y) {
  if constexpr (WHICH == kForward) forward<Weights>(a, block, x, y);
  if constexpr (WHICH == kInputGradient) input_gradient<Weights>(a, block, x, y);
  if constexpr (WHICH == kMaskGradient) mask_gradient(a, block, x, y);
}

KERNEL __launch_bounds__(THREADS, RESIDENT) ENTRY(run)(const __grid_constant__ CarafeArguments a) {
  const Block block(a);
  const Image x(a, a.x, block, 1), y(a, a.y, block, S);
  follow_previous_kernel();
  run_pass<PASS>(a, block, x, y);
}
