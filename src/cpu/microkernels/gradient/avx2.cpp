// The backward pass's microkernels for AVX2 with FMA.
#include <immintrin.h>

#include "cpu/microkernels/gradient/table.hpp"

namespace tilefold::cpu::gradient {
namespace {

struct Avx2 : kernels::Generic<Avx2, 8> {
  TILEFOLD_INLINE static Vec fma(Vec a, Vec b, Vec c) { return _mm256_fmadd_ps(a, b, c); }
};

}  // namespace

constinit const Microkernels kAvx2 = make_table<Avx2>(cpu::kAvx2);

}  // namespace tilefold::cpu::gradient
