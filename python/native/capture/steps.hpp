// A record's steps as words, which find its program, and the tensors that the steps read.
#pragma once

#include <span>
#include <unordered_set>

#include "package.hpp"

namespace tilefold::python {

/// Each function that adds a step returns its number. _capture/program.py describes the three kinds.
class Steps {
 public:
  int64_t add_operation(nb::handle operation, std::span<const int64_t> inputs);
  int64_t add_view(nb::handle whole, nb::handle meta, int64_t source);
  /// `frozen` is None unless the tensor is a parameter.
  int64_t add_leaf(nb::handle tensor, const void* address, nb::handle meta, nb::handle frozen);

  /// The latest leaf is the caller's own tensor, which is read where it lies.
  void borrow(nb::handle tensor, const TensorView& view);
  /// The borrowed leaves that show a change: in their address, in PyTorch's count, or on the CPU in a few samples.
  [[nodiscard]] std::vector<size_t> changed() const;
  /// Whether a step has yet to read this tensor's storage.
  bool reads(nb::handle tensor);
  /// Lets go of the borrowed tensors, but for their place among the leaves.
  void release() { borrowed_.clear(); }

  [[nodiscard]] bool borrows() const { return !borrowed_.empty(); }
  [[nodiscard]] int64_t count() const { return count_; }
  /// Equal for equal steps, while the objects that `decode` gives are alive.
  [[nodiscard]] nb::bytes key() const;
  [[nodiscard]] nb::list decode() const;

  nb::list leaves, addresses;

 private:
  struct Borrowed {
    nb::object tensor;
    size_t leaf;
    const void* address;
    std::optional<int64_t> version;  // a tensor that was made in inference mode has none
    size_t sampled_bytes;
    uint64_t sample;
  };

  void name(nb::handle object);

  std::vector<intptr_t> words_;
  std::vector<nb::object> named_;  // whose addresses are among the words
  int64_t count_ = 0;
  std::vector<Borrowed> borrowed_;
  std::unordered_set<int64_t> storages_;  // of the first `storages_known_` that are borrowed
  size_t storages_known_ = 0;
};

}  // namespace tilefold::python
