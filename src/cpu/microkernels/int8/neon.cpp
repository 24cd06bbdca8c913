// NEON without the dot product: int16 operands and smlal.
#include "cpu/microkernels/int8/neon.hpp"

namespace tilefold::cpu::int8 {
namespace {

struct Tag {};

}  // namespace

constinit const IntegerKernels kNeon = kernels::make_table<kernels::NeonPairs<Tag>>("neon");

}  // namespace tilefold::cpu::int8
