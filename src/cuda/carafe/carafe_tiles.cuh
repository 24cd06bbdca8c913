// CARAFE's tiles in shared memory, and their moves from and to tensors of any strides.
//
// A block has TILE_H x TILE_W source pixels of one group, and takes the channels a chunk of UNITS x 16 bytes at a time.
// A tile of activations is [row][column][chunk], with 16 spare bytes after each pixel so that the same channels of
// neighbouring pixels lie in different banks. A tile of the mask is [output row][output column][tap].
// Offsets within one image have 32 bits.
#pragma once

#include "cuda/carafe/carafe_exact.cuh"
#include "cuda/device/warp.cuh"

constexpr int THREADS = TILE_H * TILE_W * 4, HALO_H = TILE_H + K - 1, HALO_W = TILE_W + K - 1;
constexpr int PER_UNIT = 16 / SIZE, CHUNK = UNITS * PER_UNIT, PITCH = UNITS * 16 + 16;

DEV constexpr int rounds(int items) { return (items + THREADS - 1) / THREADS; }

struct Block {
  DEV explicit Block(const CarafeArguments& a) {
    u32 index = blockIdx.x;
    part = peel(index, a.parts);
    group = peel(index, a.tile_groups);
    column = peel(index, a.tile_columns) * TILE_W;
    row = peel(index, a.tile_rows) * TILE_H;
    n = index;
  }
  int part, group, column, row, n;
};

// One group of one image, of x (SCALE 1) or y (SCALE S).
struct Image {
  DEV Image(const CarafeArguments& a, const CarafeTensor& t, const Block& b, int scale)
      : data(advance(t.data, offset_in(t, b.n, b.group * a.channels, 0, 0))),
        c(t.c),
        y(t.y),
        x(t.x),
        channels(a.channels),
        height(a.height * scale),
        width(a.width * scale) {}
  char* data;
  int c, y, x, channels, height, width;
};

// ROWS x COLUMNS pixels of an image, ROW_STEP and COLUMN_STEP apart. What lies outside the image is loaded as zeros.
// In shared memory the columns are dealt out to PLANES tiles, one after the other.
template <int PATH, int ROWS, int COLUMNS, int ROW_STEP = 1, int COLUMN_STEP = 1, int PLANES = 1>
class Tile {
  static constexpr int RUN = PATH == kByPairs ? 2 : 1, RUNS = ROWS * COLUMNS / RUN, ROUNDS = rounds(RUNS * UNITS);
  static constexpr int PLANE = ROWS * COLUMNS / PLANES * PITCH, NEXT = PLANES == 1 ? PITCH : PLANE;

 public:
  DEV Tile(const Image& image, int row, int column, int channel)
      : image(image), row(row), column(column), channel(channel) {}

  DEV void load(u32 to) const {
    if constexpr (PATH == kByUnits) {
#pragma unroll
      for (int round = 0; round < ROUNDS; ++round) {
        const Item item = locate(round);
        if (item.exists) copy_unit(to + item.shared, address(item, 0), item.channels > 0);
      }
    } else {
      // Several rounds of loads are in flight before the first is used.
      constexpr int BATCH = least(ROUNDS, 32 / PER_UNIT);
#pragma unroll 1
      for (int first = 0; first < ROUNDS; first += BATCH) {
        u32 words[BATCH][PER_UNIT];
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const Item item = locate(first + i);
#pragma unroll
          for (int e = 0; e < PER_UNIT; ++e)
            words[i][e] = load_if<RUN * SIZE>(e < item.channels, address(item, e)).word[0];
        }
#pragma unroll
        for (int i = 0; i < BATCH; ++i) {
          const Item item = locate(first + i);
#pragma unroll
          for (int pixel = 0; pixel < RUN; ++pixel) {
            Bits<16> unit;
#pragma unroll
            for (int w = 0; w < 4; ++w) {
              unit.word[w] =
                  SIZE == 4 ? words[i][w] : halves(words[i][2 * w % PER_UNIT], words[i][(2 * w + 1) % PER_UNIT], pixel);
            }
            if (item.exists) store_shared(to + item.shared + pixel * NEXT, unit);
          }
        }
      }
    }
  }

  DEV void store(u32 from) const {
#pragma unroll
    for (int round = 0; round < ROUNDS; ++round) {
      const Item item = locate(round);
      if (!item.exists) break;
      const Bits<16> unit = load_shared(from + item.shared);
      if constexpr (PATH == kByUnits) {
        store_if<16>(item.channels > 0, address(item, 0), unit);
      } else {
        const Bits<16> next = RUN == 2 ? load_shared(from + item.shared + NEXT) : unit;
#pragma unroll
        for (int e = 0; e < PER_UNIT; ++e) {
          const u32 word = SIZE == 4 ? unit.word[e % 4] : halves(unit.word[e / 2], next.word[e / 2], e % 2);
          store_if<RUN * SIZE>(e < item.channels, address(item, e), {word});
        }
      }
    }
  }

 private:
  // One unit of one run of pixels.
  struct Item {
    bool exists;
    int channels;  // that the image has from here on; none outside it
    int shared;
    u32 offset;
  };

  DEV Item locate(int round) const {
    const u32 index = threadIdx.x + round * THREADS;
    const int unit = PATH == kByUnits ? index % UNITS : index / RUNS;
    const u32 pixel = PATH == kByUnits ? index / UNITS : index % RUNS * RUN;
    const int y = row + pixel / COLUMNS * ROW_STEP, x = column + pixel % COLUMNS * COLUMN_STEP;
    const int c = channel + unit * PER_UNIT;
    const bool exists = (round + 1) * THREADS <= RUNS * UNITS || index < RUNS * UNITS;
    return {exists, exists && within(y, image.height) && within(x, image.width) ? image.channels - c : 0,
            int(pixel % PLANES * PLANE + pixel / PLANES * PITCH + unit * 16),
            u32(y) * image.y + u32(x) * image.x + u32(c) * (PATH == kByUnits ? 1 : image.c)};
  }

  DEV char* address(const Item& item, int element) const {
    return advance(image.data, int(item.offset + u32(element) * image.c));
  }

  // The low (0) or the high (1) halves of two words.
  DEV static u32 halves(u32 a, u32 b, int which) { return __byte_perm(a, b, which ? 0x7632 : 0x5410); }

  const Image& image;
  int row, column, channel;
};

// The mask of ROWS x COLUMNS source pixels, with PHASE_ROWS rows of outputs for each. INNER says that the tensor's
// channels are its fastest axis, which the order of the threads then follows.
template <int ROWS, int COLUMNS, int PHASE_ROWS>
class MaskTile {
 public:
  static constexpr int LINES = ROWS * PHASE_ROWS, LINE = COLUMNS * S * TAPS, PIXELS = LINES * COLUMNS * S;

  DEV MaskTile(const CarafeArguments& a, const Block& block, int row, int column, int first_phase_row = 0)
      : a(a), block(block), row(row), column(column), first_phase_row(first_phase_row) {}

  DEV static int index(int row, int column, int u, int v) {
    return (row * PHASE_ROWS + u) * LINE + (column * S + v) * TAPS;
  }

  // Ends with a barrier. Logits stay as they are.
  DEV void load(char* to) const {
    // No product can start before this, so up to 32 loads are in flight.
    constexpr int BATCH = LINES <= 24 ? LINES : ROWS, STRANDS = least(most(32 / BATCH, 1), rounds(LINE));
#pragma unroll 1
    for (u32 index = threadIdx.x; index < LINE; index += STRANDS * THREADS) {
#pragma unroll 1
      for (int first = 0; first < LINES; first += BATCH) {
        u32 words[STRANDS][BATCH];
        int starts[STRANDS];
#pragma unroll
        for (int k = 0; k < STRANDS; ++k) {
          const Strand strand = strand_at<MASK_INNER>(a.mask, index + k * THREADS);
          starts[k] = first * LINE + strand.shared;
#pragma unroll
          for (int i = 0; i < BATCH; ++i)
            words[k][i] = load_if<SIZE>(has(strand, first + i), address(a.mask, strand, first + i)).word[0];
        }
#pragma unroll
        for (int i = 0; i < STRANDS * BATCH; ++i) {
          if (index + i / BATCH * THREADS >= LINE) break;
          const int at = starts[i / BATCH] + i % BATCH * LINE;
          if constexpr (SIZE == 2) reinterpret_cast<u16*>(to)[at] = words[i / BATCH][i % BATCH];
          if constexpr (SIZE == 4) reinterpret_cast<u32*>(to)[at] = words[i / BATCH][i % BATCH];
        }
      }
    }
    __syncthreads();
  }

  // Ends with a barrier. Logits become weights.
  DEV void load_weights(char* to) const {
    load(to);
    if constexpr (LOGITS) {
      for (int pixel = threadIdx.x; pixel < PIXELS; pixel += THREADS) {
        float weights[TAPS];
        softmax(to, pixel, weights);
#pragma unroll
        for (int tap = 0; tap < TAPS; ++tap) write(to, pixel * TAPS + tap, weights[tap]);
      }
      __syncthreads();
    }
  }

  DEV static void softmax(const char* logits, int pixel, float (&weights)[TAPS]) {
    float largest = read(logits, pixel * TAPS), total = 0;
#pragma unroll
    for (int tap = 0; tap < TAPS; ++tap) largest = max(largest, weights[tap] = read(logits, pixel * TAPS + tap));
#pragma unroll
    for (float& weight : weights) total += weight = SIZE == 2 ? __expf(weight - largest) : expf(weight - largest);
    const float scale = 1 / total;
#pragma unroll
    for (float& weight : weights) weight *= scale;
  }

  DEV void store_gradient(const float* from) const {
#pragma unroll(LINE <= 2 * THREADS ? 2 : 1)
    for (u32 index = threadIdx.x; index < LINE; index += THREADS) {
      const Strand strand = strand_at<DMASK_INNER>(a.dmask, index);
#pragma unroll
      for (int line = 0; line < LINES; ++line) {
        const float value[1] = {from[line * LINE + strand.shared]};
        store_if<SIZE>(has(strand, line), address(a.dmask, strand, line), narrow<TYPE>(value));
      }
    }
  }

 private:
  // One tap of one output column, down all the lines.
  struct Strand {
    bool inside;
    int shared;
    char* top;
  };

  template <bool INNER>
  DEV Strand strand_at(const CarafeTensor& t, u32 i) const {
    const int tap = !INNER ? i / (COLUMNS * S) : LOGITS ? i / S % TAPS : i % TAPS;
    const u32 q = !INNER ? i % (COLUMNS * S) : LOGITS ? i / (S * TAPS) * S + i % S : i / TAPS;
    const int channel = block.group * TAPS + tap, j = column + q / S;
    const i64 top = LOGITS ? offset_in(t, block.n, (channel * S + first_phase_row) * S + q % S, row, j)
                           : offset_in(t, block.n, channel, row * S + first_phase_row, column * S + int(q));
    return {i < LINE && within(j, a.width), int(q * TAPS + tap), advance(t.data, top)};
  }

  DEV bool has(const Strand& strand, int line) const {
    return strand.inside && within(row + line / PHASE_ROWS, a.height);
  }

  DEV static char* address(const CarafeTensor& t, const Strand& strand, u32 line) {
    const u32 i = line / PHASE_ROWS, u = line % PHASE_ROWS;
    return advance(strand.top, int(LOGITS ? i * u32(t.y) + u * S * u32(t.c) : (i * S + u) * u32(t.y)));
  }

  const CarafeArguments& a;
  const Block& block;
  int row, column, first_phase_row;
};

// The input gradient needs the weights of the halo too.
constexpr int MASK_H = PASS == kInputGradient ? HALO_H : TILE_H, MASK_W = PASS == kInputGradient ? HALO_W : TILE_W;
using Mask = MaskTile<MASK_H, MASK_W, PHASE_ROWS>;

// A warp has a patch of 2 x 4 source pixels, numbered along its rows.
struct Patch {
  DEV static int lane() { return threadIdx.x % 32; }
  DEV static int row(int pixel) { return threadIdx.x / 32 / (TILE_W / 4) * 2 + pixel / 4; }
  DEV static int column(int pixel) { return threadIdx.x / 32 % (TILE_W / 4) * 4 + pixel % 4; }
  // Bytes into a tile that has SCALE pixels for each source pixel of a row.
  template <int SCALE>
  DEV static int place(int pixel, int v) {
    return ((row(pixel) * TILE_W + column(pixel)) * SCALE + v) * PITCH;
  }
};
