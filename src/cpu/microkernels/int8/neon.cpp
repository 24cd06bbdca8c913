// NEON without the dot product: int16 operands and smlal.
#include "cpu/microkernels/int8/neon.hpp"

namespace tilefold::cpu::int8 {
namespace {

struct Tag {};

}  // namespace

constinit const ProductKernels kNeonPairs = kernels::make_products<kernels::NeonPairs<Tag>>("neon");

}  // namespace tilefold::cpu::int8
