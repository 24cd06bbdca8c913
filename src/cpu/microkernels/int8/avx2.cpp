// AVX2, and AVX-VNNI, which adds one instruction to it.
#include "cpu/microkernels/int8/ymm.hpp"

namespace tilefold::cpu::int8 {
namespace {

struct Tag {};

}  // namespace

constinit const ProductKernels kAvx2Pairs = kernels::make_products<kernels::YmmPairs<Tag>>("avx2");
constinit const ProductKernels kAvxVnniQuads = kernels::make_products<kernels::YmmQuads<Tag, true>>("avx-vnni");

}  // namespace tilefold::cpu::int8
