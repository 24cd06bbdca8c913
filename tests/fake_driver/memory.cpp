// Loads, stores, atomics, asynchronous copies, and the barriers in shared memory that count them.
#include <cstring>

#include "fake_driver/machine.hpp"

namespace emulator {
namespace {

// An operand in brackets. Only shared memory has addresses of its own: all others are generic, though code
// may keep only the low half of a local one.
struct Place {
  Place(const Operand& operand, bool is_shared, bool is_local = false)
      : base(operand.slots[0]), offset(operand.offset), shared(is_shared), local(is_local) {}
  [[nodiscard]] u64 address(const Warp& w, int lane) const {
    const u64 given = w[base][lane] + offset;
    return local ? w.block->frames + static_cast<u32>(given - w.block->frames) : given;
  }
  [[nodiscard]] char* at(const Warp& w, int lane, u64 bytes, u64 alignment = 0) const {
    if (alignment == 0) alignment = bytes;
    return shared ? w.block->shared_at(address(w, lane), bytes, alignment)
                  : w.block->generic_at(address(w, lane), bytes, alignment);
  }

  int base;
  i64 offset;
  bool shared, local;
};

bool is_shared(const Instruction& in) { return in.has("shared") || in.has("shared::cta"); }

template <class Visit>
Step each_lane(Visit visit) {
  return {[visit](Warp& w, Mask mask) { for_lanes(mask, [&](int l) { visit(w, l); }); }};
}

template <class Word>
Step transfer(const Instruction& in) {
  const bool stores = in.name() == "st";
  return each_lane([stores, t = Type{sizeof(Word) * 8, in.types[0].is_signed}, slots = in.operands[stores].slots,
                    place = Place(in.operands[!stores], is_shared(in), in.has("local"))](Warp& w, int l) {
    char* data = place.at(w, l, sizeof(Word) * slots.size());
    for (const int slot : slots) {
      auto word = static_cast<Word>(w[slot][l]);
      stores ? std::memcpy(data, &word, sizeof word) : std::memcpy(&word, data, sizeof word);
      if (!stores) w[slot][l] = t.extend(word);
      data += sizeof word;
    }
  });
}

Step atomic(const Instruction& in) {
  const bool returns = in.name() == "atom", adds = in.has("add"), raises = in.has("max"), ors = in.has("or");
  const Type t = in.types[0];
  if (!(adds || ors || (raises && !t.is_signed)) || t.count > 1) return {};
  return each_lane([=, d = in.slot(0), b = in.slot(returns + 1), place = Place(in.operands[returns], is_shared(in))](
                       Warp& w, int l) {
    char* data = place.at(w, l, t.bytes());
    u64 old = 0;
    std::memcpy(&old, data, t.bytes());
    const u64 given = w[b][l] & t.mask();
    const u64 result = t.is_float() ? encode(t, decode(t, old) + decode(t, given))
                       : adds       ? old + given
                       : ors        ? old | given
                                    : std::max(old, given);
    std::memcpy(data, &result, t.bytes());
    if (returns) w[d][l] = old;
  });
}

// A phase ends when all its arrivals and all the bytes that they announced have come.
struct Mbarrier {
  i64 expected : 16, pending : 16, bytes : 30, parity : 2;

  static Mbarrier& at(const Place& place, const Warp& w, int l) {
    return *reinterpret_cast<Mbarrier*>(place.at(w, l, sizeof(Mbarrier)));
  }
  void count(int arrivals, i64 more_bytes) {
    if (expected <= 0 || pending < arrivals) throw Fault("a barrier is not set up for this arrival");
    pending -= arrivals, bytes += more_bytes;
    if (pending == 0 && bytes == 0) pending = expected, parity ^= 1;
  }
};

Step mbarrier(const Instruction& in) {
  const Place place(in.operands[in.has("init") ? 0 : 1], true);
  const int last = in.slot(in.operands.size() - 1);
  if (in.has("init")) {
    return each_lane([=](Warp& w, int l) {
      const auto count = static_cast<int16_t>(w[last][l]);
      Mbarrier::at(place, w, l) = {count, count, 0, 0};
    });
  }
  if (in.has("arrive") && in.operands.size() == 2u + in.has("expect_tx")) {
    return each_lane([=, announces = in.has("expect_tx")](Warp& w, int l) {
      Mbarrier::at(place, w, l).count(1, announces ? static_cast<u32>(w[last][l]) : 0);
    });
  }
  if (!in.has("parity")) return {};
  return each_lane([=, d = in.slot(0)](Warp& w, int l) {
    w[d][l] = (Mbarrier::at(place, w, l).parity ^ w[last][l]) & 1;
    w.yields = w.yields || w[d][l] == 0;
  });
}

// Lands the copies of these lanes, but for their `pending` newest groups.
void land_copies(Warp& w, Mask mask, i64 pending) {
  std::erase_if(w.copies, [&](const Warp::Copy& copy) {
    const bool lands = (mask >> copy.lane & 1) != 0 && copy.group + pending < w.committed_groups[copy.lane];
    if (lands) std::memcpy(copy.to, copy.data.data(), copy.bytes);
    return lands;
  });
}

// TMA's load of a box, whose swizzle goes by the address in shared memory. Gives the bytes that it wrote.
u32 load_box(Block& block, u32 to, const Tiling& map, const std::array<int, 5>& corner) {
  const u64 size = map.strides[0];
  std::array<u32, 5> counts{1, 1, 1, 1, 1};
  u32 total = 1;
  for (int i = 0; i < map.rank; ++i) total *= counts[i] = (map.box[i] + map.steps[i] - 1) / map.steps[i];
  block.shared_at(to, total * size, 128);
  if (corner[0] * size % 16 != 0) throw Fault("a box does not start at a multiple of 16 bytes");
  if (map.swizzle_bytes > 16 && counts[0] * size != map.swizzle_bytes)
    throw Fault("a row is narrower than its swizzle");
  for (u32 element = 0; element < total; ++element) {
    u64 offset = 0, value = 0;
    bool inside = true;
    for (u32 i = 0, rest = element; i < map.rank; rest /= counts[i++]) {
      const i64 at = corner[i] + i64{rest % counts[i]} * map.steps[i];
      inside = inside && at >= 0 && at < map.extents[i];
      offset += at * map.strides[i];
    }
    if (inside) std::memcpy(&value, block.generic_at(reinterpret_cast<u64>(map.data) + offset, size, size), size);
    if (map.rounds_to_tf32) value = encode(kTf32, to_float(value));
    const u64 address = to + element * size;
    std::memcpy(block.shared_at(address ^ (address >> 3 & (map.swizzle_bytes - 16)), size, size), &value, size);
  }
  return static_cast<u32>(total * size);
}

// These land at once, so that one shows if it overwrites a stage that is still to be read.
Step bulk_copy(const Instruction& in) {
  if (!in.has("mbarrier::complete_tx::bytes")) return {};
  const Place to(in.operands[0], true), from(in.operands[1], false), barrier(in.operands.back(), true);
  if (!in.has("tensor")) {
    return each_lane([=, size = in.slot(2)](Warp& w, int l) {
      const auto bytes = static_cast<u32>(w[size][l]);
      if (bytes % 16 != 0) throw Fault("a bulk copy is not a multiple of 16 bytes");
      std::memcpy(to.at(w, l, bytes, 16), from.at(w, l, bytes, 16), bytes);
      Mbarrier::at(barrier, w, l).count(0, -i64{bytes});
    });
  }
  return each_lane([=, slots = in.operands[1].slots](Warp& w, int l) {
    Tiling map;
    std::memcpy(&map, from.at(w, l, sizeof map, 64), sizeof map);
    std::array<int, 5> corner{};
    for (size_t i = 1; i < slots.size(); ++i) corner[i - 1] = static_cast<int>(w[slots[i]][l]);
    const u32 bytes = load_box(*w.block, static_cast<u32>(to.address(w, l)), map, corner);
    Mbarrier::at(barrier, w, l).count(0, -i64{bytes});
  });
}

Step async_copy(const Instruction& in) {
  if (in.has("bulk")) return bulk_copy(in);
  if (in.has("commit_group")) return each_lane([](Warp& w, int l) { ++w.committed_groups[l]; });
  if (in.has("wait_all")) return {[](Warp& w, Mask mask) { land_copies(w, mask, -1); }};
  if (in.has("wait_group"))
    return {[n = in.slot(0)](Warp& w, Mask mask) { land_copies(w, mask, static_cast<i64>(w[n][0])); }};
  const Place to(in.operands[0], true);
  if (in.has("mbarrier")) {
    return {[to, arrivals = in.has("noinc") ? 1 : 0](Warp& w, Mask mask) {
      land_copies(w, mask, -1);
      for_lanes(mask, [&](int l) { Mbarrier::at(to, w, l).count(arrivals, 0); });
    }};
  }
  return each_lane([to, from = Place(in.operands[1], false), size = in.slot(2),
                    given = in.slot(in.operands.size() - 1)](Warp& w, int l) {
    const auto bytes = static_cast<int>(w[size][l]), read = static_cast<int>(w[given][l]);
    Warp::Copy copy{to.at(w, l, bytes), {}, bytes, l, w.committed_groups[l]};
    if (read > 0) std::memcpy(copy.data.data(), from.at(w, l, read, bytes), read);
    std::memset(copy.to, 0xff, bytes);
    w.copies.push_back(copy);
  });
}

}  // namespace

Step memory_step(const Instruction& in) {
  const std::string_view name = in.name();
  if (name == "ld" || name == "st") {
    const int bytes = in.types.at(0).bytes();
    return bytes == 1   ? transfer<uint8_t>(in)
           : bytes == 2 ? transfer<uint16_t>(in)
           : bytes == 4 ? transfer<u32>(in)
                        : transfer<u64>(in);
  }
  if (name == "cvta") {
    return each_lane([d = in.slot(0), place = Place(in.operands[1], is_shared(in), in.has("local")), to = in.has("to")](
                         Warp& w, int l) {
      const u64 window = place.shared ? reinterpret_cast<u64>(w.block->shared.data()) : 0;
      w[d][l] = to ? place.address(w, l) - window : place.address(w, l) + window;
    });
  }
  if (name == "atom" || name == "red") return atomic(in);
  if (name == "mbarrier") return mbarrier(in);
  if (name == "cp") return async_copy(in);
  if (name == "fence" || name == "membar" || name == "prefetch") return {[](Warp&, Mask) {}};
  return {};
}

}  // namespace emulator
