// All that a rule's answer depends on: a call's function and arguments, less the tensors' values, and PyTorch's modes.
// The package translates each signature once.
#pragma once

#include "lazy.hpp"

namespace tilefold::python {

/// An `Operation` or a `Views` of _capture/operation.py, read once.
struct Translation {
  struct Input {
    size_t tensor;  ///< among those of the call
    nb::object meta;
    bool is_weight;
  };

  nb::object found, place;
  std::vector<nb::object> metas{};  ///< of the results

  bool is_view = false;
  nb::object container{};

  std::vector<Input> inputs{};
  std::optional<size_t> first_weight{};
  std::optional<int> stream_index{};
  bool convolves = false, overwrites = false, starts = false;
};

class Signature {
 public:
  struct Tensor {
    nb::handle object;
    std::shared_ptr<Cell> cell;  ///< if it waits for its values, with its Meta
    nb::object meta;
    TensorView view;  ///< if it does not
  };

  /// False if the call has an argument that no signature can hold.
  bool sign(nb::handle function, nb::handle args, nb::handle kwargs);
  /// Null if no rule takes the call.
  std::shared_ptr<const Translation> translation(nb::handle function, nb::handle args, nb::handle kwargs);

  [[nodiscard]] const std::vector<Tensor>& tensors() const { return tensors_; }

 private:
  template <class T>
  void put(T value) {
    key_.append(reinterpret_cast<const char*>(&value), sizeof value);
  }

  void put_value(nb::handle value);
  bool ask(nb::handle questions);
  bool add(nb::handle value);
  bool add_tensor(nb::handle value);

  std::string key_;
  std::vector<Tensor> tensors_;
};

}  // namespace tilefold::python
