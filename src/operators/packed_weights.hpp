// The packed copies of one layer's weights: one for each format that its calls have needed, within a budget.
#pragma once

#include <memory>
#include <string>
#include <vector>

#include "dispatch/memory.hpp"
#include "operators/plan_steps.hpp"

namespace tilefold {

/// Safe to use from many threads and on many streams. The least recently used copies go once all together would be more
/// than `kMostCopies` times the weights. One that a call still holds lives until that call lets go, and one that a CUDA
/// graph has captured lives as long as this object.
class PackedWeights {
 public:
  static constexpr size_t kMostCopies = 10;  // with the workspace and the allocator's slack, about 12

  enum class Source {
    /// The weights never change, and are ready for every stream. Packing a new format on CUDA waits for it.
    fixed,
    /// The weights are the caller's. They are packed again when their address, their description, `Use::version` or a
    /// sample of their values has changed. On CUDA the device takes the sample, each stream has its own copies, and
    /// nothing waits. A captured graph takes the sample at each replay.
    watched,
  };

  struct Use {
    std::string variant{};  ///< names the plan's options, if calls differ in them: a format holds within one set only
    uint64_t version = 0;   ///< differs from the last call's if the caller knows of a change
    Allocator allocator{};  ///< for a new copy; by default the library's memory
  };

  explicit PackedWeights(Source source) : source_(source) {}

  /// What `plan.run` needs, in the order of the context's stream. Hold it until the run has ended or been enqueued.
  std::shared_ptr<const Buffer> get(const Plan& plan, const ConvTensors& tensors, const Context& context,
                                    const Use& use);

  /// `get`, and the run. Without a `workspace`, allocates what it needs for the length of the call.
  void run(const Plan& plan, const ConvTensors& tensors, const Context& context, const Use& use, Buffer workspace = {},
           const TailSlots* tail = nullptr);

  /// Frees all copies but those that graphs have captured, and returns whether any is left.
  bool release();

  [[nodiscard]] size_t bytes() const;

 private:
  struct Copy;
  struct Key;
  using Copies = std::vector<std::shared_ptr<Copy>>;

  std::shared_ptr<Copy> find(const Key& key, uint64_t stamp);
  void forget_older_than(uint64_t stamp, Device device, const Context& context);
  void make_room(size_t bytes, const TensorDesc& w);
  void keep(const std::shared_ptr<Copy>& copy, const Key& key, uint64_t stamp);

  const Source source_;
  // Guarded by brief_lock(), under which no copy is freed.
  Copies copies_;  // the most recently used is last
  uint64_t stamp_ = 0;
};

/// A hash of a tensor's address and description and, on the CPU, of a sample of its values. It tells a change to most
/// of them, in less time than the smallest call takes.
uint64_t stamp_of(const ConstTensorView& tensor, uint64_t seed);

/// Packs for this call alone, into the start of `scratch`, and runs with the rest as the workspace. Without it,
/// allocates what it needs for the length of the call.
void pack_and_run(const Plan& plan, const ConvTensors& tensors, const Context& context, Buffer scratch = {},
                  const TailSlots* tail = nullptr);

}  // namespace tilefold
