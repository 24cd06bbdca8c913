// The AVX-VNNI microkernels with vpdpbusd in its AVX-512 encoding, so that they are tested where only that one runs.
#include "cpu/microkernels/int8/ymm.hpp"

namespace tilefold::cpu::int8 {
namespace {

struct Tag {};

}  // namespace

extern constinit const ProductKernels kEvexTwin =
    kernels::make_products<kernels::YmmQuads<Tag, false>>("avx-vnni's twin");

}  // namespace tilefold::cpu::int8
