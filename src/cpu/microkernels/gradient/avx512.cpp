// The backward pass's microkernels for AVX-512.
#include <immintrin.h>

#include "cpu/microkernels/gradient/table.hpp"

namespace tilefold::cpu::gradient {
namespace {

struct Avx512 : kernels::Generic<Avx512, 16> {
  TILEFOLD_INLINE static Vec fma(Vec a, Vec b, Vec c) { return _mm512_fmadd_ps(a, b, c); }
};

}  // namespace

constinit const Microkernels kAvx512 = make_table<Avx512>(cpu::kAvx512);

}  // namespace tilefold::cpu::gradient
