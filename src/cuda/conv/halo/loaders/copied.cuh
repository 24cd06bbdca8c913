// The loader of halo.cu where there is no TMA: the producer warps copy each stage as the product reads it. It goes by
// cp.async, unless it is to be transformed or padded with a zero point on the way.
#pragma once

#include "cuda/conv/halo/halo_work.cuh"

// A tensor that is not RAW has been through the prologue.
template <int BLOCK, bool RAW>
struct BoxLoader {
  static constexpr int REGISTERS = LAUNCH_REGISTERS, FILLERS = INPUT_WARPS * 32;
  static constexpr bool RAW_STAGES = false, READS_MAP = true;

  static DEV void init(const Shared&) {}

  // copy_more(stage, the box's first pixel) may start further copies into each stage.
  template <class... CopyMore>
  static DEV void produce(const HaloArguments& a, const BoxMap* map, const Shared& shared, int warp,
                          CopyMore... copy_more) {
    constexpr bool CHANGES = RAW && TRANSFORMS, THROUGH_REGISTERS = CHANGES || X_ZERO_POINT || __CUDA_ARCH__ < 800;
    constexpr int BATCH = LAUNCH_REGISTERS > 128 ? 16 : 8;
    if (warp >= INPUT_WARPS) return;
    const BoxCopier<PLANE_BYTES, FILLERS, kMaxCopiedUnits> copier(*map, threadIdx.x - CONSUMERS * 128);
    const WordTransform transform(a.tensors);
    const auto change = [&](u32 word, bool inside) -> u32 {
      if constexpr (!CHANGES) return word;
      if (MASKS && !inside) return 0;
      return __CUDA_ARCH__ >= 800 ? transform(word) : transform_pair(a.tensors, word);
    };
    const auto place_pixels = [&](const Point& p) {
      const bool inner = a.inner_images.value > 1;
      return BoxPlace(*map, map->data)
          .with<1>(*map, inner ? p.n : p.x, inner ? p.x : p.y, inner ? p.y : p.z, inner ? p.z : p.n);
    };
    Ring ring = shared.input;
    const auto fill = [&](const Item& item, const Point& start, const BoxPlace& pixels, int chunk) {
#pragma unroll 1
      for (int plane = 0; plane < PLANES; ++plane) {
        const PlaneStart<BLOCK> first(a, item, start, chunk, plane);
        const BoxPlace box = (BLOCK > 0 ? place_pixels(first.p) : pixels).with(*map, first.channel / UNIT);
        const u32 to = ring.data() + plane * plane_pitch(a);
        if constexpr (THROUGH_REGISTERS) {
          copier.template pass<BATCH>(
              to, box, padding_word(a.tensors), [&] { ring.wait_empty(); }, change);
        } else {
          ring.wait_empty();
          copier.copy(to, box);
        }
      }
      (copy_more(ring.data(), start), ...);
      THROUGH_REGISTERS ? barrier_arrive_each(ring.full()) : barrier_arrive_after_copies(ring.full());
      ring.next();
    };
    for (u32 index = blockIdx.x; index < a.items; index += gridDim.x) {
      const Item item = locate(a, index);
      for_each_window(a, item, [&](const Window&, const Point& start) {
        const BoxPlace pixels = place_pixels(start);
#pragma unroll 1
        for (int chunk = item.first_chunk; chunk < item.end_chunk; ++chunk) fill(item, start, pixels, chunk);
      });
    }
  }
};
