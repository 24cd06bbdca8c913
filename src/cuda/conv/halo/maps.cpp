#include "cuda/conv/halo/maps.hpp"

#include "cuda/conv/operands.hpp"

namespace tilefold::cuda {

MapShape input_map(const Problem& problem, const HaloPlan& plan, const Tensors& tensors) {
  const Lowering& lowering = *plan.folding.lowering;
  const Reduction& reduction = plan.reduction;
  const bool copied = plan.copy_bytes(problem) > 0, turned = plan.input == InputPath::turned,
             lengthwise = plan.input == InputPath::lengthwise;
  const int64_t size = turned ? reduction.x_bytes : reduction.row_bytes / reduction.chunk;
  MapShape map(turned ? static_cast<Type>(problem.x.dtype) : reduction.operand, turned       ? 0
                                                                                : lengthwise ? 128
                                                                                             : plan.plane_bytes);
  // Where the map has the channels, x, y, z and n.
  const std::array places = turned || lengthwise      ? std::array{1, 0, 2, 3, 4}
                            : plan.shape.images_inner ? std::array{0, 2, 3, 4, 1}
                                                      : std::array{0, 1, 2, 3, 4};
  int64_t dense = 1;
  const auto set = [&](int place, int64_t extent, int64_t stride, int64_t box, int64_t step) {
    map.set(place, extent, copied ? dense * size : stride * reduction.x_bytes, box, step);
    dense *= extent;
  };
  const Index4 box = lengthwise ? plan.shape.block : plan.shape.box;
  set(places[0],
      lowering.groups * (plan.input == InputPath::relayout ? reduction.chunks * reduction.chunk : lowering.in_channels),
      problem.x.channel_stride, reduction.chunk, 1);
  set(places[1], tensors.in[2], problem.x.stride[2],
      turned ? plan.raw_units() * 16 / size : box[3] / (plan.wgmma && !lengthwise ? plan.shape.copies : 1),
      turned ? 1 : lowering.in_step[2]);
  set(places[2], tensors.in[1], problem.x.stride[1], box[2], lowering.in_step[1]);
  set(places[3], tensors.in[0], problem.x.stride[0], box[1], lowering.in_step[0]);
  set(places[4], tensors.batch, problem.x.batch_stride, box[0], 1);
  if (copied || problem.x.block == 0) return map;
  const int64_t blocks = lowering.groups * lowering.in_channels / problem.x.block;
  set(places[0], problem.x.block, 1, plan.plane_bytes / size, 1);
  if (blocks_replace_z(problem)) {
    set(places[3], blocks, problem.x.block_stride, 1, 1);
  } else {
    set(places[4], (problem.batch - 1) * blocks_between_images(problem) + blocks, problem.x.block_stride, 1, 1);
  }
  return map;
}

bool may_read_given_weights(const Problem& problem, const HaloPlan& plan) {
  const Folding& f = plan.folding;
  const Lowering& l = *f.lowering;
  const bool is_plain = problem.groups == 1 && l.columns == l.out_channels && l.choice.folded_axes == 0 && !f.holes &&
                        f.choice.panels == 1 && f.most_slots == static_cast<size_t>(problem.taps());
  return plan.wgmma && is_plain && !problem.transposed && !problem.w.has_scale && plan.reduction.x_bytes == 2 &&
         plan.input != InputPath::fp8 && l.columns % (4 * std::max(f.run, 2)) == 0 &&
         (problem.taps() == 1 || l.depth % plan.reduction.chunk == 0);
}

std::optional<GivenWeights> given_weights(const Problem& problem, const HaloPlan& plan) {
  const Weights& w = problem.w;
  if (!may_read_given_weights(problem, plan) || w.dtype != problem.x.dtype || w.in_stride != 1) return std::nullopt;
  int64_t filter = problem.in_channels;
  for (int i = kAxes - 1; i >= 0; filter *= problem.axes[i--].kernel) {
    if (problem.axes[i].kernel > 1 && w.stride[i] != filter) return std::nullopt;
  }
  if (w.out_stride < filter || w.out_stride % 8 != 0 || w.out_stride >= kLargestTmaStride / 32) return std::nullopt;
  const int64_t run = plan.folding.run, pairs = std::max<int64_t>(run / 2, 1), pitch = w.out_stride * 2;
  MapShape map(plan.reduction.operand, plan.reduction.row_bytes);
  map.set(0, filter, 2, plan.reduction.chunk, 1);
  map.set(1, 2, (run == 1 ? 4 : 1) * pitch, 2, 1);
  map.set(2, 4, run * pitch, 4, 1);
  map.set(3, pairs, 2 * pitch, pairs, 1);
  map.set(4, problem.out_channels / (8 * pairs), 8 * pairs * pitch, plan.folding.choice.panel / (8 * pairs), 1);
  return GivenWeights{map, static_cast<int>(problem.in_channels)};
}

}  // namespace tilefold::cuda
