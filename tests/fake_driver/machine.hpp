// The emulated GPU. Blocks run one after another, a block's warps take turns, and the lanes of a warp that stand at one
// instruction run it together. Every access is checked for its bounds and its alignment.
#pragma once

#include <array>
#include <functional>
#include <memory>

#include "fake_driver/ptx.hpp"

namespace emulator {

constexpr int kLanes = 32;
using Mask = u32;
/// One register of each lane. Bits above the width of its type mean nothing.
using Lanes = std::array<u64, kLanes>;

template <class Visit>
void for_lanes(Mask mask, Visit visit) {
  for (; mask != 0; mask &= mask - 1) visit(std::countr_zero(mask));
}

/// Addresses of the device are the host's own.
struct Range {
  u64 begin = 0, end = 0;
  [[nodiscard]] bool holds(u64 address, u64 bytes) const {
    return address >= begin && address <= end - bytes && end > 0;
  }
};

void* allocate(size_t bytes);
void release(void* data);

/// What cuTensorMapEncodeTiled leaves in a map here.
struct Tiling {
  const char* data;
  u64 strides[5];
  u32 extents[5], box[5];
  uint8_t steps[5], rank, swizzle_bytes;
  bool rounds_to_tf32;
};

struct Block {
  struct Barrier {
    u32 arrived = 0, ayes = 0, phase = 0;
    bool all = false, any = false;  ///< of the last phase
  };

  /// The memory behind an address in shared memory, or a generic one.
  char* shared_at(u64 address, u64 bytes, u64 alignment) {
    address = static_cast<u32>(address);
    if (address < kSharedStart || address + bytes > shared.size()) throw Fault("an access is outside shared memory");
    return shared.data() + aligned(address, alignment);
  }
  char* generic_at(u64 address, u64 bytes, u64 alignment) {
    if (!ranges.front().holds(address, bytes)) bring_forward(address, bytes);
    return reinterpret_cast<char*>(aligned(address, alignment));
  }

  std::vector<char> shared;  ///< from address 0
  std::array<Barrier, 16> barriers;
  u32 live_threads = 0;
  u64 frames = 0;             ///< where the threads' local memory starts
  std::vector<Range> ranges;  ///< known to be valid, the last one used first

 private:
  static u64 aligned(u64 address, u64 alignment) {
    if ((address & (alignment - 1)) != 0) throw Fault("an access is misaligned");
    return address;
  }
  void bring_forward(u64 address, u64 bytes);
};

struct Warp {
  /// A cp.async lands only when something waits for it, so that a missing wait shows.
  struct Copy {
    char* to;
    std::array<char, 16> data;
    int bytes, lane;
    u32 group;
  };

  Lanes& operator[](int slot) const { return registers[slot]; }

  Block* block = nullptr;
  Lanes* registers = nullptr;
  int index = 0;
  Mask live = 0, carry = 0;
  std::optional<u32> awaited_phase;  ///< of the block's barrier that it has arrived at
  bool yields = false;               ///< it has found something not ready
  std::vector<Copy> copies;
  std::array<u32, kLanes> committed_groups{};
};

struct Step {
  std::function<void(Warp&, Mask)> run;
  /// The lanes that must have come before it runs: none, all that live, or those of a slot.
  enum : int { kAlone = -2, kWholeWarp = -1 };
  int members = kAlone;
};

/// Each gives the step of an instruction of its own kind, and an empty one for any other.
Step integer_step(const Instruction& in);
Step float_step(const Instruction& in);
Step memory_step(const Instruction& in);
Step collective_step(const Instruction& in);
Step matrix_step(const Instruction& in);

/// A step that sets the first operand to `f` of the others, lane by lane.
template <class F>
Step lanewise(const Instruction& in, F f) {
  const auto source = [&](size_t i) { return in.slot(std::min(i, in.operands.size() - 1)); };
  return {[f, d = in.slot(0), a = source(1), b = source(2), c = source(3), e = source(4)](Warp& w, Mask mask) {
    const auto lane = [&](int l) { w[d][l] = f(w[a][l], w[b][l], w[c][l], w[e][l]); };
    if (mask != ~Mask{0}) return for_lanes(mask, lane);
    for (int l = 0; l < kLanes; ++l) lane(l);
  }};
}

/// A step for setp, from its comparison of two registers.
template <class Compare>
Step predicate_step(const Instruction& in, Compare compare) {
  const int with = in.has("and") ? 0b1000 : in.has("or") ? 0b1110 : in.has("xor") ? 0b0110 : 0b1100;
  if (in.operands[0].slots.size() != 1) return {};
  return lanewise(in, [compare, with, negated = in.operands.back().negated](u64 a, u64 b, u64 c, u64) -> u64 {
    return with >> (2 * compare(a, b) + ((c & 1) ^ negated)) & 1;
  });
}

struct Launch {
  u32 blocks_x, blocks_y, threads, shared_bytes;
  std::vector<char> parameters;
};

class Kernel {
 public:
  Kernel(std::string module, std::string_view entry);
  [[nodiscard]] const Code& code() const { return code_; }
  /// Throws a `Fault` that names the instruction.
  void run(const Launch& launch) const;

 private:
  friend class BlockRun;
  std::string module_;
  Code code_;
  std::vector<Step> steps_;
};

}  // namespace emulator
