// Long sums on the CUDA cores.
//
// A running sum of equal terms rounds the same way each time, so its error grows with their number and passes 1e-5
// after a few hundred. So a kernel moves its sums into totals every RUNNING_TERMS terms. What that addition rounds off
// stays in the running sum, so the totals add no error however often it is done.
#pragma once

#include "cuda/device/common.cuh"

// An addition loses at most 2^-24 of its sum. So PLAIN_TERMS terms added to a bias lose less than 1e-5 of the result,
// and so do RUNNING_TERMS equal ones added to 0. The other types' bounds are a hundred times as wide, less a rounding.
constexpr int PLAIN_TERMS = TYPE == kFloat32 ? 160 : 4096, RUNNING_TERMS = TYPE == kFloat32 ? 256 : 4096;

template <class Real>
DEV void carry(Real& total, Real& running) {
  const Real sum = total + running;
  running = isfinite(sum) ? running - (sum - total) : 0;
  total = sum;
}

// They are needed so rarely that they lie in local memory, and leave the registers to the running sums. With COUNT = 0
// there are none, and nothing is done. `sums` is an array of COUNT floats, of any rank.
template <int COUNT>
class Totals {
  static constexpr int QUADS = (COUNT + 3) / 4, BATCH = 4;  // loads in flight, which the L1 cache seldom serves

 public:
  // Apart from the class, whose other members would follow it into local memory.
  struct alignas(16) Room {
    float values[4 * most(QUADS, 1)];
  };

  DEV explicit Totals(Room& room) : start(__cvta_generic_to_local(&room)) {}

  template <class Sums>
  DEV void take_from(Sums& sums) {
    float* const running = reinterpret_cast<float*>(&sums);
    for_each_quad([&](int first, float(&totals)[4]) {
#pragma unroll
      for (int i = 0; i < least(4, COUNT - first); ++i) carry(totals[i], running[first + i]);
      asm volatile("st.local.v4.f32 [%0], {%1,%2,%3,%4};" ::"r"(address(first)), "f"(totals[0]), "f"(totals[1]),
                   "f"(totals[2]), "f"(totals[3])
                   : "memory");
    });
    used = true;
  }

  template <class Sums>
  DEV void add_to(Sums& sums) const {
    if (!used) return;
    for_each_quad([&](int first, const float(&totals)[4]) {
#pragma unroll
      for (int i = 0; i < least(4, COUNT - first); ++i) reinterpret_cast<float*>(&sums)[first + i] += totals[i];
    });
  }

 private:
  // tid.z is 0. It keeps ptxas from seeing that batches lie apart, and so from loading them all at once into registers
  // that the kernel does not have.
  DEV u32 address(int i) const {
    u32 zero;
    asm("mov.u32 %0, %%tid.z;" : "=r"(zero));
    return start + zero * (i / (4 * BATCH) * 16) + 4 * i;
  }

  template <class Visit>
  DEV void for_each_quad(Visit visit) const {
#pragma unroll
    for (int quad = 0; quad < QUADS; quad += BATCH) {
      float totals[BATCH][4] = {};
#pragma unroll
      for (int i = 0; i < least(BATCH, QUADS - quad); ++i) {
        asm volatile("{.reg .pred p; setp.ne.u32 p, %5, 0; @p ld.local.v4.f32 {%0,%1,%2,%3}, [%4];}"
                     : "+f"(totals[i][0]), "+f"(totals[i][1]), "+f"(totals[i][2]), "+f"(totals[i][3])
                     : "r"(address(4 * (quad + i))), "r"(u32(used))
                     : "memory");
      }
#pragma unroll
      for (int i = 0; i < least(BATCH, QUADS - quad); ++i) visit(4 * (quad + i), totals[i]);
    }
  }

  u32 start;
  bool used = false;
};
