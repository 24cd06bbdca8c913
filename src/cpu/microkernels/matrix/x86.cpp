// The instructions of AMX and of AVX-512 BF16. They are in assembly, so the compiler itself emits only AVX-512, and
// because GCC 12's intrinsics do not tell it which memory a tile reads.
#include "cpu/microkernels/int8/zmm.hpp"
#include "cpu/microkernels/matrix/amx.hpp"
#include "cpu/microkernels/matrix/pairs.hpp"

namespace tilefold::cpu::matrix {
namespace {

struct Tag {};
using Zmm = int8::kernels::Zmm<Tag>;

struct Tiles {
  TILEFOLD_INLINE static void configure(const kernels::TileConfiguration& configuration) {
    __asm__ volatile("ldtilecfg %0" : : "m"(configuration));
  }
  TILEFOLD_INLINE static void release() { __asm__ volatile("tilerelease"); }

  template <int kTile>
  TILEFOLD_INLINE static void zero() {
    __asm__ volatile("tilezero %%tmm%c0" : : "i"(kTile));
  }
  template <int kTile>
  TILEFOLD_INLINE static void load(const void* from, int64_t step) {
    __asm__ volatile("tileloadd (%0,%1,1), %%tmm%c2" : : "r"(from), "r"(step), "i"(kTile) : "memory");
  }
  template <int kTile>
  TILEFOLD_INLINE static void store(void* to, int64_t step) {
    __asm__ volatile("tilestored %%tmm%c2, (%0,%1,1)" : : "r"(to), "r"(step), "i"(kTile) : "memory");
  }
  template <Operands kKind, int kSums, int kInputs, int kWeights>
  TILEFOLD_INLINE static void multiply() {
    if constexpr (kKind == Operands::bfloat16) {
      __asm__ volatile("tdpbf16ps %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kWeights));
    } else {
      __asm__ volatile("tdpbusd %%tmm%c2, %%tmm%c1, %%tmm%c0" : : "i"(kSums), "i"(kInputs), "i"(kWeights));
    }
  }
};

struct DotOfPairs {
  TILEFOLD_INLINE static Zmm::Bits add(Zmm::Bits sum, Zmm::Bits x, Zmm::Bits w) {
    __asm__("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(x), "v"(w));
    return sum;
  }
};

}  // namespace

constinit const ProductKernels kAmxQuads =
    kernels::make_products<kernels::Amx<Zmm, Tiles, Operands::unsigned_by_signed>>("amx-int8");
constinit const ProductKernels kAmxBfloat16 =
    kernels::make_products<kernels::Amx<Zmm, Tiles, Operands::bfloat16>>("amx-bf16");
constinit const ProductKernels kAvx512Bfloat16 = kernels::make_products<kernels::Pairs<Zmm, DotOfPairs>>("avx512-bf16");

}  // namespace tilefold::cpu::matrix
