// More pointwise work on a convolution's results, which the host writes as macros. The channels are innermost in y, and
// RUN divides their number, so a run is RUN channels of one pixel.
#pragma once

#include "cuda/device/element.cuh"

#ifdef TAIL
constexpr bool QUICK = Y_SIZE == 2;
#include "cuda/pointwise/functions.cuh"

// A run's elements of a vector, whose STRIDE is 1 or 0.
template <int T, int STRIDE>
struct ChannelValues {
  static constexpr int COUNT = STRIDE == 0 ? 1 : RUN, WIDTH = least(COUNT, 16 / bytes_of(T));
  Bits<WIDTH * bytes_of(T)> piece[COUNT / WIDTH];

  DEV void load(i64 base, int channel) {
#pragma unroll
    for (int e = 0; e < COUNT; e += WIDTH) {
      piece[e / WIDTH] =
          load_if<WIDTH * bytes_of(T)>(true, advance<bytes_of(T)>(reinterpret_cast<void*>(base), channel * STRIDE + e));
    }
  }
  DEV float operator[](int e) const { return widen<T>(piece[e % COUNT / WIDTH], e % WIDTH); }
};

// For the run that starts at one channel, in any row.
struct Tail {
  static constexpr int N = RUN;
  TAIL_MEMBERS

  DEV void load(const Tensors& t, int channel){TAIL_LOADS}

  // Takes sums as `finish` does. `y` is where the run lies in y.
  DEV void store(const Tensors& t, bool ok, char* y, float (&run)[N]) const {
    EACH run[e] = scale_and_activate(t, run[e]);
    if constexpr (TAIL_BESIDE) store_if(ok, y, narrow<Y_TYPE>(run));
    TAIL;
    store_if(ok, TAIL_BESIDE ? y + t.tail[0] : y, narrow<Y_TYPE>(run));
  }
};
#endif
