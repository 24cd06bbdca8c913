// The kernels of AMX and AVX-512 BF16 on a plain model of those instructions, so that any AVX-512 processor tests them.
//
// It follows the operations in Intel's manual: bfloat16 denormals are read as zeros, denormal sums are flushed, and a
// tile is used only between LDTILECFG and TILERELEASE on its own thread. What would fault there traps here.
#include "cpu/microkernels/int8/zmm.hpp"
#include "cpu/microkernels/matrix/amx.hpp"
#include "cpu/microkernels/matrix/pairs.hpp"

namespace tilefold::cpu::matrix {
namespace {

struct Tag {};
using Zmm = int8::kernels::Zmm<Tag>;
using Bits = Zmm::Bits;

constexpr int kTiles = 8, kMostRows = 16, kMostRowBytes = 64;

void insist(bool holds) {
  if (!holds) __builtin_trap();
}

Bits flushed(Bits value) { return (value & 0x7f800000U) == 0 ? value & 0x80000000U : value; }

// sum + x * w for one half of each word, rounded once.
Bits add_half(Bits sum, Bits x, Bits w, int half) {
  const auto operand = [&](Bits words) { return Zmm::as<__m512>(flushed(words >> 16 * half << 16)); };
  return flushed(
      Zmm::as<Bits>(_mm512_maskz_fmadd_ps(Zmm::kAll, operand(x), operand(w), Zmm::as<__m512>(flushed(sum)))));
}

Bits add_floats(Bits a, Bits b) {
  return flushed(Zmm::as<Bits>(Zmm::as<Zmm::Vec>(flushed(a)) + Zmm::as<Zmm::Vec>(flushed(b))));
}

struct DotOfPairs {
  [[gnu::noinline]] static Bits add(Bits sum, Bits x, Bits w) { return add_half(add_half(sum, x, w, 1), x, w, 0); }
};

struct TileState {
  kernels::TileConfiguration configuration;
  uint32_t words[kTiles][kMostRows][kMostRowBytes / kWordBytes];
};
// On the heap, since Wine aligns a thread's own variables to 16 bytes at most.
thread_local struct Owner {
  ~Owner() { delete tiles; }
  TileState* tiles = new TileState{};
} owner;
thread_local TileState& state = *owner.tiles;

int rows_of(int tile) {
  insist(state.configuration.palette == 1 && state.configuration.rows[tile] > 0);
  return state.configuration.rows[tile];
}

void multiply_tiles(Operands kind, int sums, int inputs, int weights) {
  const uint16_t* row_bytes = state.configuration.row_bytes;
  insist(sums != inputs && sums != weights && inputs != weights && rows_of(sums) == rows_of(inputs));
  insist(row_bytes[inputs] == kWordBytes * rows_of(weights) && row_bytes[sums] == row_bytes[weights]);
  for (int m = 0; m < rows_of(sums); ++m) {
    Bits sum = Zmm::fetch<Bits>(state.words[sums][m]), even{}, odd{};
    for (int k = 0; k < rows_of(weights); ++k) {
      const Bits x = Zmm::repeat_word(&state.words[inputs][m][k]), w = Zmm::fetch<Bits>(state.words[weights][k]);
      if (kind == Operands::bfloat16) {
        even = add_half(even, x, w, 0);
        odd = add_half(odd, x, w, 1);
        continue;
      }
      for (int byte = 0; byte < 4; ++byte)
        sum += (x >> 8 * byte & 255) * Zmm::as<Bits>(Zmm::as<Zmm::Ints>(w << (24 - 8 * byte)) >> 24);
    }
    Zmm::put(state.words[sums][m], kind == Operands::bfloat16 ? add_floats(sum, add_floats(even, odd)) : sum);
  }
}

struct Tiles {
  // A call that did not release the tiles would be legal, but is not what the kernels promise.
  static void configure(const kernels::TileConfiguration& given) {
    insist(state.configuration.palette == 0 && given.palette == 1 && given.start_row == 0);
    for (const uint8_t byte : given.reserved) insist(byte == 0);
    for (int tile = 0; tile < 16; ++tile) {
      insist(given.rows[tile] <= (tile < kTiles ? kMostRows : 0) && given.row_bytes[tile] <= kMostRowBytes);
      insist((given.rows[tile] == 0) == (given.row_bytes[tile] == 0));
    }
    state = {given, {}};
  }
  static void release() { state.configuration = {}; }

  template <int kTile>
  static void zero() {
    insist(rows_of(kTile) > 0);
    __builtin_memset(state.words[kTile], 0, sizeof state.words[kTile]);
  }
  template <int kTile>
  static void load(const void* from, int64_t step) {
    zero<kTile>();
    for (int row = 0; row < rows_of(kTile); ++row)
      __builtin_memcpy(state.words[kTile][row], static_cast<const char*>(from) + row * step,
                       state.configuration.row_bytes[kTile]);
  }
  template <int kTile>
  static void store(void* to, int64_t step) {
    for (int row = 0; row < rows_of(kTile); ++row)
      __builtin_memcpy(static_cast<char*>(to) + row * step, state.words[kTile][row],
                       state.configuration.row_bytes[kTile]);
  }
  template <Operands kKind, int kSums, int kInputs, int kWeights>
  static void multiply() {
    multiply_tiles(kKind, kSums, kInputs, kWeights);
  }
};

}  // namespace

extern constinit const ProductKernels kModelledAmxQuads =
    kernels::make_products<kernels::Amx<Zmm, Tiles, Operands::unsigned_by_signed>>("amx-int8's model");
extern constinit const ProductKernels kModelledAmxBfloat16 =
    kernels::make_products<kernels::Amx<Zmm, Tiles, Operands::bfloat16>>("amx-bf16's model");
extern constinit const ProductKernels kModelledAvx512Bfloat16 =
    kernels::make_products<kernels::Pairs<Zmm, DotOfPairs>>("avx512-bf16's model");

}  // namespace tilefold::cpu::matrix
