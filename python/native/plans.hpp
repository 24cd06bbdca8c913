// Finds what was planned for a call by all that the plan depends on, in less time than the library's own cache takes.
#pragma once

#include <array>
#include <memory>
#include <string_view>
#include <unordered_map>

#include "bindings.hpp"
#include "tilefold/error.hpp"

namespace tilefold::python {

class Key {
 public:
  void add(int64_t value) { values_[size_++] = value; }

  /// The address counts only for its alignment.
  void add(const ConstTensorView& tensor) {
    const auto misalignment = static_cast<int64_t>(reinterpret_cast<Address>(tensor.data) % 16);
    add(((index_of(tensor.device) + 1) * 256 + static_cast<int64_t>(tensor.dtype)) * 256 + misalignment * 16 +
        tensor.shape.size());
    for (int i = 0; i < tensor.shape.size(); ++i) {
      add(tensor.shape[i]);
      add(tensor.strides[i]);
    }
  }

  void add(const std::optional<ConstTensorView>& tensor) { tensor ? add(*tensor) : add(-1); }

  [[nodiscard]] std::string_view text() const {
    return {reinterpret_cast<const char*>(values_.data()), size_ * sizeof(int64_t)};
  }

 private:
  std::array<int64_t, 3 + 7 * (1 + 2 * Dims::kCapacity)> values_;  // NOLINT(*-member-init): read as far as it is filled
  size_t size_ = 0;
};

/// One table for each kind of plan, which is guarded by the GIL and never released.
template <class Planned>
class Plans {
 public:
  /// `make` gives a shared pointer, which may be null.
  template <class Make>
  static std::shared_ptr<Planned> find(const Key& key, const Make& make) {
    if (const auto found = all().find(key.text()); found != all().end()) return found->second;
    std::shared_ptr<Planned> made = make();
    if (all().size() >= kMost) clear();
    all().emplace(key.text(), made);
    return made;
  }

  static void clear() { all().clear(); }

 private:
  // Room for a large model at several input sizes, in a few megabytes.
  static constexpr size_t kMost = 2048;

  struct Hash : std::hash<std::string_view> {
    using is_transparent = void;
  };

  static auto& all() {
    static auto& table = *new std::unordered_map<std::string, std::shared_ptr<Planned>, Hash, std::equal_to<>>;
    return table;
  }
};

/// For a call that stands in for PyTorch's, null leaves it to PyTorch. That runs what is past our limits, is faster
/// than the reference, and has its own words for a bad call.
template <class Make>
auto plan_or_leave(const Options& layer, const Make& make) -> decltype(make()) {
  if (!layer.stands_in) return make();
  try {
    auto planned = make();
    return planned->is_on_reference() ? nullptr : planned;
  } catch (const Error& error) {
    if (error.code() == ErrorCode::device || error.code() == ErrorCode::out_of_memory) throw;
    return nullptr;
  }
}

}  // namespace tilefold::python
