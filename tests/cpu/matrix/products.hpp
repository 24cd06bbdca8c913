// The products of bfloat16 that this processor has, and the models of those of x86.
#pragma once

#include "arch/cpu.hpp"
#include "cpu/runtime/machine.hpp"

namespace tilefold::cpu::matrix {
extern const ProductKernels kModelledAmxBfloat16, kModelledAvx512Bfloat16;
}

namespace tilefold::testing {

inline std::vector<const cpu::ProductKernels*> bfloat16_products() {
  std::vector<const cpu::ProductKernels*> products = cpu::supported_products(*cpu::supported_isas()[0]);
#if defined(__x86_64__)
  if (cpu::this_cpu().has(cpu::kHasAvx512))
    products.insert(products.end(), {&cpu::matrix::kModelledAmxBfloat16, &cpu::matrix::kModelledAvx512Bfloat16});
#endif
  std::erase_if(products, [](const cpu::ProductKernels* dot) {
    return dot->operands != cpu::Operands::bfloat16 || !cpu::is_granted(*dot);
  });
  return products;
}

}  // namespace tilefold::testing
