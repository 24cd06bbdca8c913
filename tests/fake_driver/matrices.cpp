// Tensor cores, and the moves of their fragments. A product ends at once, so a missing wait for wgmma does not show.
#include <charconv>
#include <cstring>

#include "fake_driver/machine.hpp"

namespace emulator {
namespace {

constexpr int kMostDepth = 32, kMostColumns = 256;

// One warp's product: a[row][k], b[column][k], and sums in registers.
class Product {
 public:
  explicit Product(const Instruction& in) : sum_(in.types[0]), a_(in.types[1]), b_(in.types[2]) {
    const std::string_view shape = *std::ranges::find_if(
        in.words, [](auto word) { return word.size() > 1 && word[0] == 'm' && word[1] >= '1' && word[1] <= '9'; });
    const char *at = shape.data(), *end = at + shape.size();
    for (int* extent : {&rows_, &columns_, &depth_}) at = std::from_chars(at + 1, end, *extent).ptr;
    rows_ = std::min(rows_, 16);
  }

  // A register holds adjacent steps of the depth. A lane's quad picks the row or column, and its place in the quad the
  // steps.
  void from_registers(const Warp& w, const std::vector<int>& slots, bool is_a) const {
    const Type& t = is_a ? a_ : b_;
    const int each = 32 / t.bits, halves = is_a ? rows_ / 8 : 1;
    for (int r = 0; r < std::ssize(slots); ++r) {
      for (int l = 0; l < kLanes; ++l) {
        for (int i = 0; i < each; ++i) {
          operand(is_a)[r % halves * 8 + l / 4][(r / halves * 4 + l % 4) * each + i] =
              value(t, w[slots[r]][l] >> i * t.bits);
        }
      }
    }
  }

  // Groups of 8 rows of 16 bytes, laid out as the descriptor says, and swizzled by their address.
  void from_shared(const Warp& w, u64 descriptor, bool transposed, bool is_a) const {
    const Type& t = is_a ? a_ : b_;
    const u64 start = (descriptor & 0x3fff) * 16, leading = (descriptor >> 16 & 0x3fff) * 16,
              stride = (descriptor >> 32 & 0x3fff) * 16, size = t.bytes();
    const u64 mode = descriptor >> 62, width = mode == 0 ? 16 : 256 >> mode;
    for (int i = 0; i < (is_a ? rows_ : columns_); ++i) {
      const u64 row = is_a ? w.index % 4 * 16 + i : i;
      for (int k = 0; k < depth_; ++k) {
        const u64 along = (transposed ? row : k) * size, across = transposed ? k : row;
        const bool swaps = transposed && mode == 0;
        const u64 address = start + across / 8 * (swaps ? leading : stride) + across % 8 * width +
                            along / width * (swaps ? stride : leading) + along % width;
        u64 bits = 0;
        const u64 swizzled = address ^ (address >> 3 & (width - 16));
        // Rows of a halo may lie past the end; their sums are never stored.
        if (swizzled + 4 <= w.block->shared.size()) {
          std::memcpy(&bits, &w.block->shared[swizzled], 4);
        } else {
          std::memcpy(&bits, w.block->shared_at(swizzled, size, size), size);
        }
        operand(is_a)[i][k] = value(t, bits);
      }
    }
  }

  void add(const Warp& w, const std::vector<int>& to, const std::vector<int>* from) const {
    const int halves = rows_ / 8;
    for (int r = 0; r < std::ssize(to); ++r) {
      for (int l = 0; l < kLanes; ++l) {
        const double *a = operand(true)[r / 2 % halves * 8 + l / 4],
                     *b = operand(false)[r / 2 / halves * 8 + l % 4 * 2 + r % 2];
        const u64 old = from != nullptr ? w[(*from)[r]][l] : 0;
        w[to[r]][l] = a_ == kE4m3 ? short_sum(a, b, to_float(old)) : sum(a, b, old);
      }
    }
  }

 private:
  using Matrix = double[kMostColumns][kMostDepth];

  static Matrix& operand(bool is_a) {
    thread_local std::unique_ptr<Matrix[]> both(new Matrix[2]);
    return both[is_a];
  }

  static double value(const Type& t, u64 bits) {
    return t.is_float() ? decode(t, bits) : static_cast<double>(static_cast<i64>(t.extend(bits)));
  }

  // Products are exact, and a float sum is rounded toward zero.
  [[nodiscard]] u64 sum(const double* a, const double* b, u64 old) const {
    double parts[4] = {};
    for (int k = 0; k < depth_; k += 4) {
      for (int i = 0; i < 4; ++i) parts[i] += a[k + i] * b[k + i];
    }
    const double total = (parts[0] + parts[1]) + (parts[2] + parts[3]);
    if (!sum_.is_float()) return old + static_cast<u64>(static_cast<i64>(total));
    const double exact = total + to_float(old);
    const auto nearest = static_cast<float>(exact);
    return bits_of(nearest) - (std::isfinite(nearest) && std::abs(nearest) > std::abs(exact));
  }

  // For fp8, Hopper and Ada cut each term, and the result, to 13 bits below the leading one of the largest.
  [[nodiscard]] u64 short_sum(const double* a, const double* b, double old) const {
    const auto cut = [](double x, double beside) {
      const double quantum = std::bit_cast<double>(std::bit_cast<u64>(beside) >> 52 << 52) * 0x1p-13;
      return static_cast<double>(static_cast<i64>(x / quantum)) * quantum;
    };
    double largest = std::abs(old), exact = old;
    for (int k = 0; k < depth_; ++k) largest = std::max(largest, std::abs(a[k] * b[k])), exact += a[k] * b[k];
    if (largest == 0 || !std::isfinite(exact)) return bits_of(static_cast<float>(exact));
    double total = cut(old, largest);
    for (int k = 0; k < depth_; ++k) total += cut(a[k] * b[k], largest);
    return bits_of(static_cast<float>(total == 0 ? 0 : cut(total, std::abs(total))));
  }

  Type sum_, a_, b_;
  int rows_ = 0, columns_ = 0, depth_ = 0;
};

// 8 x 8 matrices of 16 bits. Lane l names row l % 8 of matrix l / 8, and holds two elements of row l / 4 of each.
Step move_matrices(const Instruction& in) {
  const bool stores = in.name() == "stmatrix";
  return {[stores, transposed = in.has("trans"), slots = in.operands[stores].slots, place = in.operands[!stores]](
              Warp& w, Mask) {
            const Lanes addresses = w[place.slots[0]];
            for (size_t m = 0; m < slots.size(); ++m) {
              char* rows[8];
              for (int r = 0; r < 8; ++r) rows[r] = w.block->shared_at(addresses[m * 8 + r] + place.offset, 16, 16);
              for (int l = 0; l < kLanes; ++l) {
                for (int i = 0; i < 2; ++i) {
                  const int own = l / 4, other = l % 4 * 2 + i;
                  char *element = transposed ? rows[other] + own * 2 : rows[own] + other * 2,
                       *half = reinterpret_cast<char*>(&w[slots[m]][l]) + 2 * i;
                  std::memcpy(stores ? element : half, stores ? half : element, 2);
                }
              }
            }
          },
          Step::kWholeWarp};
}

Step warpgroup_product(const Instruction& in) {
  if (!in.has("mma_async")) return {[](Warp&, Mask) {}, Step::kWholeWarp};
  // After the operands: whether to add; then, where the types have them, two signs and the transpositions.
  const bool a_is_shared = in.operands[1].slots.size() == 1;
  const int a_flag = a_is_shared && in.operands.size() > 6 ? in.slot(6) : -1,
            b_flag = in.operands.size() > 6 ? in.slot(in.operands.size() - 1) : -1;
  return {[=, product = Product(in), d = in.operands[0].slots, a = in.operands[1].slots, b = in.slot(2),
           adds = in.slot(3)](Warp& w, Mask) {
            const auto is_set = [&](int slot) { return slot >= 0 && (w[slot][0] & 1) != 0; };
            a_is_shared ? product.from_shared(w, w[a[0]][0], is_set(a_flag), true) : product.from_registers(w, a, true);
            product.from_shared(w, w[b][0], is_set(b_flag), false);
            product.add(w, d, is_set(adds) ? &d : nullptr);
          },
          Step::kWholeWarp};
}

}  // namespace

Step matrix_step(const Instruction& in) {
  const std::string_view name = in.name();
  if (name == "ldmatrix" || name == "stmatrix") return move_matrices(in);
  if (name == "wgmma") return warpgroup_product(in);
  if (name == "movmatrix") {
    return {[d = in.slot(0), a = in.slot(1)](Warp& w, Mask) {
              const Lanes from = w[a];
              const auto element = [&](int row, int column) {
                return from[row * 4 + column / 2] >> column % 2 * 16 & 0xffff;
              };
              for (int l = 0; l < kLanes; ++l)
                w[d][l] = element(l % 4 * 2, l / 4) | element(l % 4 * 2 + 1, l / 4) << 16;
            },
            Step::kWholeWarp};
  }
  if (name != "mma" || in.types[0].bits != 32 || in.has("satfinite")) return {};
  return {[product = Product(in), operands = in.operands](Warp& w, Mask) {
            product.from_registers(w, operands[1].slots, true);
            product.from_registers(w, operands[2].slots, false);
            product.add(w, operands[0].slots, &operands[3].slots);
          },
          Step::kWholeWarp};
}

}  // namespace emulator
