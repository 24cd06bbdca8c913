// Instructions on integers and bits, and moves.
#include "fake_driver/machine.hpp"

namespace emulator {
namespace {

__extension__ using Wide = __int128;
__extension__ using UnsignedWide = unsigned __int128;

Wide value_of(const Type& t, u64 bits) { return t.is_signed ? Wide{static_cast<i64>(t.extend(bits))} : t.extend(bits); }

u64 high_product(const Type& t, u64 a, u64 b) {
  return static_cast<u64>(static_cast<UnsignedWide>(value_of(t, a)) * static_cast<UnsignedWide>(value_of(t, b)) >>
                          t.bits);
}

u64 low_bits(u64 count) { return count >= 64 ? ~u64{0} : (u64{1} << count) - 1; }

// Packs or unpacks where an operand is a vector.
Step move(const Instruction& in) {
  const std::vector<int>&to = in.operands[0].slots, &from = in.operands[1].slots;
  if (to.size() == 1 && from.size() == 1)
    return lanewise(in, [offset = in.operands[1].offset](u64 a, u64, u64, u64) { return a + offset; });
  return {[to, from, width = in.types[0].bits / std::max(to.size(), from.size())](Warp& w, Mask mask) {
    for_lanes(mask, [&](int l) {
      u64 whole = from.size() == 1 ? w[from[0]][l] : 0;
      for (size_t i = 0; from.size() > 1 && i < from.size(); ++i)
        whole |= (w[from[i]][l] & low_bits(width)) << i * width;
      for (size_t i = 0; i < to.size(); ++i) w[to[i]][l] = whole >> i * width;
    });
  }};
}

Step with_carry(const Instruction& in) {
  const bool reads = in.name().ends_with('c'), writes = in.has("cc"), subtracts = in.name().starts_with("sub"),
             multiplies = in.name().starts_with("mad"), high = in.has("hi");
  return {[=, t = in.types[0], d = in.slot(0), a = in.slot(1), b = in.slot(2), c = in.slot(in.operands.size() - 1)](
              Warp& w, Mask mask) {
    for_lanes(mask, [&](int l) {
      const u64 first = !multiplies ? w[a][l] : high ? high_product(t, w[a][l], w[b][l]) : w[a][l] * w[b][l];
      const Wide second = Wide{w[c][l] & t.mask()} + (reads ? w.carry >> l & 1 : 0);
      const Wide sum = Wide{first & t.mask()} + (subtracts ? -second : second);
      w[d][l] = static_cast<u64>(sum);
      if (writes) w.carry = (w.carry & ~(Mask{1} << l)) | static_cast<Mask>(sum >> t.bits & 1) << l;
    });
  }};
}

Step comparison(const Instruction& in) {
  const std::string_view how = in.words[1];
  const bool below = how == "ne" || how == "lt" || how == "le" || how == "lo" || how == "ls",
             above = how == "ne" || how == "gt" || how == "ge" || how == "hi" || how == "hs",
             equal = how == "eq" || how == "le" || how == "ge" || how == "ls" || how == "hs";
  const Type t = in.types[0];
  return predicate_step(in, [=, spare = 64 - t.bits, flip = u64{t.is_signed} << 63](u64 a, u64 b) {
    a = (a << spare) ^ flip, b = (b << spare) ^ flip;
    return a < b ? below : a > b ? above : equal;
  });
}

u64 permute(u64 a, u64 b, u64 selector) {
  const u64 bytes = b << 32 | static_cast<u32>(a);
  u64 result = 0;
  for (int i = 0; i < 4; ++i, selector >>= 4) {
    const u64 byte = bytes >> (selector & 7) * 8 & 255;
    result |= ((selector & 8) != 0 ? (byte >> 7) * 255 : byte) << i * 8;
  }
  return result;
}

u64 field(const Type& t, u64 a, u64 start, u64 length) {
  length = std::min<u64>(length, t.bits - std::min<u64>(start, t.bits - 1));
  const u64 bits = static_cast<u64>(value_of(t, a) >> std::min<u64>(start, t.bits)) & low_bits(length);
  return t.is_signed && length > 0 && (bits >> (length - 1)) != 0 ? bits | ~low_bits(length) : bits;
}

// Of `count` parts of a, and as many bytes of b.
u64 dot(int count, const Type& ta, const Type& tb, u64 a, u64 b, u64 sum) {
  for (int i = 0; i < count; ++i)
    sum += Type{32 / count, ta.is_signed}.extend(a >> i * 32 / count) * Type{8, tb.is_signed}.extend(b >> i * 8);
  return sum;
}

u64 table(u64 a, u64 b, u64 c, u64 rows) {
  u64 result = 0;
  for (int i = 0; i < 8; ++i) {
    if ((rows >> i & 1) != 0) result |= ((i & 4) != 0 ? a : ~a) & ((i & 2) != 0 ? b : ~b) & ((i & 1) != 0 ? c : ~c);
  }
  return result;
}

u64 reversed(const Type& t, u64 a) {
  u64 result = 0;
  for (int i = 0; i < t.bits; ++i) result = result << 1 | (a >> i & 1);
  return result;
}

// The place of the `count`-th set bit from `start` up.
u64 nth_set(u64 bits, u32 start, int count) {
  if (count <= 0) throw Fault("the emulator only searches upward");
  for (u32 at = start; at < 32; ++at) {
    if ((bits >> at & 1) != 0 && --count == 0) return at;
  }
  return ~u64{0};
}

u64 clamped(const Type& t, Wide value) {
  const Wide most = t.is_signed ? t.mask() >> 1 : t.mask();
  return static_cast<u64>(std::clamp(value, t.is_signed ? -most - 1 : 0, most));
}

}  // namespace

Step integer_step(const Instruction& in) {
  if (in.types.empty()) return {};
  const std::string_view name = in.name();
  const Type t = in.types[0], from = in.types.back();
  const bool high = in.has("hi"), wide = in.has("wide"), saturates = in.has("sat"), left = in.has("l"),
             clamps = in.has("clamp");
#define WHEN(condition, ...)                                                                                           \
  if (condition)                                                                                                       \
  return lanewise(                                                                                                     \
      in, [=]([[maybe_unused]] u64 a, [[maybe_unused]] u64 b, [[maybe_unused]] u64 c, [[maybe_unused]] u64 d) -> u64 { \
        return __VA_ARGS__;                                                                                            \
      })
  if (name == "mov") return move(in);
  WHEN(name == "selp", (c & 1) != 0 ? a : b);
  if (t.is_float() || from.is_float() || t.count > 1 || in.has("relu")) return {};
  if (name == "setp") return comparison(in);
  if (name == "addc" || name == "subc" || name == "madc" || in.has("cc")) return with_carry(in);
  WHEN(name == "cvt" && in.has("pack") && t.bits == 8,
       c << 16 | (clamped(t, value_of({32, true}, a)) & 255) << 8 | (clamped(t, value_of({32, true}, b)) & 255));
  WHEN(name == "cvt" && !in.has("pack"), saturates ? clamped(t, value_of(from, a)) : t.extend(from.extend(a)));
  WHEN(name == "add" && saturates, clamped(t, value_of(t, a) + value_of(t, b)));
  if (saturates) return {};
  WHEN(name == "add", a + b);
  WHEN(name == "sub", a - b);
  WHEN(name == "mul" && high, high_product(t, a, b));
  WHEN(name == "mul", wide ? t.extend(a) * t.extend(b) : a * b);
  WHEN(name == "mad" && high, high_product(t, a, b) + c);
  WHEN(name == "mad", (wide ? t.extend(a) * t.extend(b) : a * b) + c);
  WHEN(name == "div", t.extend(b) == 0 ? ~u64{0} : static_cast<u64>(value_of(t, a) / value_of(t, b)));
  WHEN(name == "rem", t.extend(b) == 0 ? ~u64{0} : static_cast<u64>(value_of(t, a) % value_of(t, b)));
  WHEN(name == "neg", 0 - a);
  WHEN(name == "abs", value_of(t, a) < 0 ? 0 - a : a);
  WHEN(name == "min", value_of(t, a) < value_of(t, b) ? a : b);
  WHEN(name == "max", value_of(t, a) < value_of(t, b) ? b : a);
  WHEN(name == "and", a & b);
  WHEN(name == "or", a | b);
  WHEN(name == "xor", a ^ b);
  WHEN(name == "not", ~a);
  WHEN(name == "lop3", table(a, b, c, d));
  WHEN(name == "shl", static_cast<u32>(b) < 64 ? a << static_cast<u32>(b) : 0);
  WHEN(name == "shr", static_cast<u64>(value_of(t, a) >> std::min<u32>(static_cast<u32>(b), 64)));
  WHEN(name == "shf", c = clamps ? std::min<u32>(static_cast<u32>(c), 32) : c & 31,
       (b << 32 | static_cast<u32>(a)) >> (left ? 32 - c : c));
  WHEN(name == "bfe", field(t, a, b & 255, c & 255));
  WHEN(name == "bfi", c &= 255, d = c < 64 ? low_bits(d & 255) << c : 0, (b & ~d) | (a << c % 64 & d));
  WHEN(name == "prmt" && in.words.size() == 2, permute(a, b, c));
  WHEN(name == "popc", std::popcount(a & t.mask()));
  WHEN(name == "clz", t.bits - std::bit_width(a & t.mask()));
  WHEN(name == "brev", reversed(t, a));
  WHEN(name == "bfind" && !t.is_signed && in.has("shiftamt"),
       (a & t.mask()) == 0 ? ~u64{0} : t.bits - std::bit_width(a & t.mask()));
  WHEN(name == "bfind" && !t.is_signed, std::bit_width(a & t.mask()) - u64{1});
  WHEN(name == "fns", nth_set(a, static_cast<u32>(b), static_cast<int>(c)));
  WHEN(name == "dp4a", dot(4, t, from, a, b, c));
  WHEN(name == "dp2a", dot(2, t, from, a, high ? b >> 16 : b, c));
#undef WHEN
  return {};
}

}  // namespace emulator
