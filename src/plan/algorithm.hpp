// The interface between the operators and their algorithms, for every operator and pass.
//
// An algorithm is a name and a pure function from a problem to a kernel or a refusal. A kernel is that algorithm with
// its tiles chosen: it says what it costs and needs, and it runs. Neither has mutable state. A pass is known by the
// type of its kernels: a convolution's is here, and the others are in gradient.hpp, carafe.hpp and norm.hpp.
#pragma once

#include <functional>
#include <limits>
#include <memory>
#include <span>
#include <string>
#include <variant>

#include "core/problem.hpp"
#include "core/text.hpp"

namespace tilefold {

/// Kernels get their packed weights and their workspace aligned to this many bytes.
constexpr size_t kBufferAlignment = 128;
constexpr size_t kFingerprintBytes = 128;

/// The machine as planners see it: plain numbers, so that they are tested without a device.
struct Target {
  int workers = 1;             ///< threads, or multiprocessors
  int compute_capability = 0;  ///< CUDA: 10 * major + minor
  int shared_bytes = 0;        ///< CUDA: the most shared memory that a block can have
  /// The most `Needs::workspace_bytes` that will be accepted, for planners that can trade speed for less.
  size_t workspace_limit = std::numeric_limits<size_t>::max();
  StagedBuffers buffers{};
  bool packs_every_call = false;  ///< CPU: whether estimates should count `pack` too
  /// Another algorithm's estimate. A planner that sees that its own would be higher may decline at once.
  double seconds_to_beat = std::numeric_limits<double>::infinity();
  int card_capability = 0;  ///< CUDA: the GPU's own, if TILEFOLD_ARCH has lowered `compute_capability`
  int tiling = 1;  ///< which of an algorithm's `tilings` is wanted. One that has fewer for the problem gives its last.
  bool operator==(const Target&) const = default;
};

struct PackArgs {
  const void* w;
  const void* bias;  ///< null if the layer has none
  void* packed;
  Context context;                     ///< on the CPU, the executor is never null
  const float* w_scale = nullptr;      ///< null unless the layer has scales
  const void* w_zero_point = nullptr;  ///< in w's type; null unless `Quantized::has_w_zero_point`
  /// CUDA: `kFingerprintBytes` of device memory that belong to `packed`, or null. They start as zeros. The device then
  /// packs only if samples of these tensors differ from those that it last packed, and the host does not wait for it.
  void* fingerprint = nullptr;
};

inline PackArgs pack_args(const ConvTensors& tensors, void* packed, const Context& context) {
  const auto address = [](const std::optional<ConstTensorView>& tensor) { return tensor ? tensor->data : nullptr; };
  return {tensors.w.data,
          address(tensors.bias),
          packed,
          context,
          static_cast<const float*>(address(tensors.w_scale)),
          address(tensors.w_zero_point)};
}

/// The addresses and numbers that a kernel's tail reads.
using TailSlots = std::array<int64_t, 10>;

struct RunArgs {
  const void* x;
  const void* packed;
  const void* residual;  ///< null if the layer has none; may equal y
  void* y;
  void* workspace;
  Context context;  ///< on the CPU the executor is never null, and its concurrency may differ from the Target's
  const TailSlots* tail = nullptr;
};

struct KernelNeeds {
  double estimated_seconds = 0;  ///< 0 in a pass whose algorithms are listed from the fastest to the slowest
  size_t workspace_bytes = 0;
  size_t packed_bytes = 0;
  /// Names everything beyond the layer's weights and options that the packed bytes depend on.
  std::string packed_format{};
  std::string detail{};
};

template <class Args>
class BasicKernel {
 public:
  using Needs = KernelNeeds;

  virtual ~BasicKernel() = default;
  [[nodiscard]] virtual Needs needs() const = 0;
  /// Does ahead of time what the first call would otherwise have to.
  virtual void compile() const {}
  virtual void run(const Args& args) const = 0;
};

/// Of a convolution, transposed or not, and so of its input gradient too.
class Kernel : public BasicKernel<RunArgs> {
 public:
  virtual void pack(const PackArgs& args) const = 0;
  /// Gives the bits of `pack` and then `run`, but may leave anything in the packed buffer. y is apart from the weights.
  virtual void pack_and_run(const PackArgs& weights, const RunArgs& args) const {
    pack(weights);
    run(args);
  }
  /// A kernel for this problem that gives the same bits with the code of `other`, which is of the same layer at another
  /// size. Null if there is none.
  [[nodiscard]] virtual std::unique_ptr<const Kernel> by_code_of(const Kernel& /*other*/) const { return nullptr; }
  /// The same kernel with more work on each result, which is given as its back end's source. Null if it takes none.
  [[nodiscard]] virtual std::unique_ptr<const Kernel> with_tail(std::string_view /*source*/) const { return nullptr; }
};

/// What the chooser knows of the pass whose kernels are K.
template <class K>
struct PassOf;

template <>
struct PassOf<Kernel> {
  using Problem = tilefold::Problem;
  static constexpr const char* kSubject = "layer";  ///< for messages
  /// If not, an empty batch is planned as a batch of one, and never run. If so, only a last resort is asked about it.
  static constexpr bool kRunsEmptyBatch = false;
};

/// A kernel, or the reason in words why there is none.
template <class K>
using OfferOf = std::variant<std::unique_ptr<const K>, std::string>;

/// The convolutions that an algorithm is asked about. The others are declined for it.
enum class Numbers { floats, quantized, both, fp8 };

/// The one algorithm that takes `Problem::x_in_fp8`.
constexpr const char* kFp8Algorithm = "halo:fp8";

template <class K>
struct AlgorithmOf {
  using Kernel = K;

  std::string name;  ///< stable: users pin it
  /// Must answer quickly for any valid problem, however large.
  std::function<OfferOf<K>(const typename PassOf<K>::Problem&, const Target&)> plan;
  bool last_resort = false;  ///< chosen only if pinned, or if all others decline
  bool reproducible = true;
  Numbers numbers = Numbers::floats;
  bool takes_blocks = false;  ///< whether it heeds `Operand::block`; if not, blocked problems are declined for it
  /// The first is the one with the lowest estimate. The others are pinned or tuned, as "name#2" and so on.
  int tilings = 1;
};

inline std::string tiling_name(const std::string& algorithm, int tiling) {
  return tiling == 1 ? algorithm : cat(algorithm, '#', tiling);
}

/// The name without its tiling.
inline std::string algorithm_of(const std::string& name) { return name.substr(0, name.find('#')); }

/// A back end's algorithms for one pass, most specialised first.
template <class K>
using AlgorithmsOf = std::span<const AlgorithmOf<K>>;

using Offer = OfferOf<Kernel>;
using Algorithm = AlgorithmOf<Kernel>;
using AlgorithmList = AlgorithmsOf<Kernel>;

template <class... Parts>
Offer decline(const Parts&... reason) {
  return cat(reason...);
}

}  // namespace tilefold
