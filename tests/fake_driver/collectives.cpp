// What the lanes of a warp, or the warps of a block, do together.
#include "fake_driver/machine.hpp"

namespace emulator {
namespace {

Mask lanes_where(const Warp& w, Mask mask, const Operand& predicate) {
  Mask set = 0;
  for_lanes(mask, [&](int l) { set |= static_cast<Mask>((w[predicate.slots[0]][l] & 1) ^ predicate.negated) << l; });
  return set;
}

Step shuffle(const Instruction& in) {
  return {[to = in.operands[0].slots, a = in.slot(1), b = in.slot(2), c = in.slot(3), up = in.has("up"),
           down = in.has("down"), butterfly = in.has("bfly")](Warp& w, Mask mask) {
            const Lanes values = w[a];
            for_lanes(mask, [&](int l) {
              const int given = w[b][l] & 31, segment = w[c][l] >> 8 & 31, first = l & segment,
                        last = first | (w[c][l] & 31 & ~segment);
              const int from = up ? l - given : down ? l + given : butterfly ? l ^ given : first | (given & ~segment);
              const bool valid = up ? from >= last : from <= last;
              w[to[0]][l] = values[valid ? from : l];
              if (to.size() > 1) w[to[1]][l] = valid;
            });
          },
          in.slot(4)};
}

// The warp runs it again and again until the phase has ended.
Step block_barrier(const Instruction& in) {
  const bool reduces = in.has("red");
  if (in.has("arrive") || in.has("popc") || in.has("cluster")) return {};
  const int count = in.operands.size() == (reduces ? 4U : 2U) ? in.slot(reduces + 1) : -1;
  return {
      [=, d = in.slot(0), id = in.slot(reduces), vote = in.operands.back(), all = in.has("and")](Warp& w, Mask mask) {
        const int first = std::countr_zero(mask);
        Block::Barrier& barrier = w.block->barriers.at(w[id][first] & 15);
        if (!w.awaited_phase) {
          w.awaited_phase = barrier.phase;
          barrier.arrived += std::popcount(mask);
          if (reduces) barrier.ayes += std::popcount(lanes_where(w, mask, vote));
        }
        const u32 wanted = count < 0 ? w.block->live_threads : static_cast<u32>(w[count][first]);
        if (barrier.phase == *w.awaited_phase) {
          if (barrier.arrived < wanted) return;
          barrier = {0, 0, barrier.phase + 1, barrier.ayes == barrier.arrived, barrier.ayes > 0};
        }
        w.awaited_phase.reset();
        if (reduces) w[d].fill(all ? barrier.all : barrier.any);
      },
      Step::kWholeWarp};
}

}  // namespace

Step collective_step(const Instruction& in) {
  const std::string_view name = in.name();
  if (name == "shfl") return shuffle(in);
  if (name == "bar" && in.has("warp")) return {[](Warp&, Mask) {}, in.slot(0)};
  if (name == "bar" || name == "barrier") return block_barrier(in);
  if (name == "vote" && !in.has("uni")) {
    return {[d = in.slot(0), vote = in.operands[1], members = in.slot(2), all = in.has("all"), any = in.has("any")](
                Warp& w, Mask mask) {
              const Mask ayes = lanes_where(w, mask, vote);
              for_lanes(mask, [&](int l) {
                const auto own = static_cast<Mask>(mask & w[members][l]);
                w[d][l] = all ? (ayes & own) == own : any ? (ayes & own) != 0 : ayes & own;
              });
            },
            in.slot(2)};
  }
  if (name == "elect") {
    return {[to = in.operands[0].slots](Warp& w, Mask mask) {
              for_lanes(mask, [&](int l) { w[to[1]][l] = l == std::countr_zero(mask); });
            },
            in.slot(1)};
  }
  if (name == "activemask")
    return {[d = in.slot(0)](Warp& w, Mask mask) { for_lanes(mask, [&](int l) { w[d][l] = mask; }); }};
  if (name == "nanosleep") return {[](Warp& w, Mask) { w.yields = true; }};
  if (name == "trap") return {[](Warp&, Mask) { throw Fault("the kernel gave up"); }};
  if (name == "setmaxnreg" || name == "griddepcontrol") return {[](Warp&, Mask) {}};
  return {};
}

}  // namespace emulator
