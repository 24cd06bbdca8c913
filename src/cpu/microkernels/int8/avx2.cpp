// AVX2, and AVX-VNNI, which adds one instruction to it.
#include "cpu/microkernels/int8/ymm.hpp"

namespace tilefold::cpu::int8 {
namespace {

struct Tag {};

}  // namespace

constinit const IntegerKernels kAvx2 = kernels::make_table<kernels::YmmPairs<Tag>>("avx2");
constinit const IntegerKernels kAvxVnni =
    kernels::make_table<kernels::YmmPairs<Tag>, kernels::YmmQuads<Tag, true>>("avx-vnni");

}  // namespace tilefold::cpu::int8
