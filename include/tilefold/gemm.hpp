// A matrix product of your own, as the engine of the CPU's im2col algorithms.
#pragma once

#include <cstddef>
#include <cstdint>
#include <memory>
#include <string>

namespace tilefold {

/// c += a * b in float, where a is m by k (inputs), b is k by n (weights) and c is m by n. Unless packed, matrices are
/// dense and row-major. m is at most 192, k at most 256 and n at most 64.
///
/// tilefold calls these from many threads at once, so they must not start threads of their own.
class Gemm {
 public:
  /// Which operands `multiply` wants in a form of its own.
  enum class Packing { none, weights, both };

  virtual ~Gemm() = default;
  virtual void multiply(int64_t m, int64_t n, int64_t k, const float* a, const float* b, float* c) const noexcept = 0;
  [[nodiscard]] virtual Packing packing() const noexcept { return Packing::none; }
  /// Whether equal arguments always give equal bits.
  [[nodiscard]] virtual bool reproducible() const noexcept { return true; }

  /// Unless packing is `none`. Sizes must not shrink as the extents grow, nor exceed 2^18 floats. `packed` is aligned
  /// to 64 bytes.
  [[nodiscard]] virtual size_t packed_weight_floats(int64_t k, int64_t n) const noexcept {
    return static_cast<size_t>(k * n);
  }
  virtual void pack_weights(int64_t /*k*/, int64_t /*n*/, const float* /*b*/, float* /*packed*/) const noexcept {}

  /// If packing is `both`, under the same rules.
  [[nodiscard]] virtual size_t packed_input_floats(int64_t m, int64_t k) const noexcept {
    return static_cast<size_t>(m * k);
  }
  virtual void pack_inputs(int64_t /*m*/, int64_t /*k*/, const float* /*a*/, float* /*packed*/) const noexcept {}
};

/// Adds the algorithms "im2col:<name>:48" and "im2col:<name>:192", whose tiles have that many pixels, for the rest of
/// the process. They run where they are pinned or tuned. The name must be new, and have 1 to 32 letters, digits, '-' or
/// '_'.
void register_gemm(const std::string& name, std::shared_ptr<const Gemm> gemm);

}  // namespace tilefold
