// The tensors that wait for their values. They are of PyTorch's own class, so only this table knows them.
//
// The table holds each one, and finds by its count of references when nothing else does. Making a tensor would be half
// of the cost of a call, so such a one serves again, for the same Meta. All of this is guarded by the GIL.
#pragma once

#include <nanobind/stl/shared_ptr.h>

#include <memory>

#include "package.hpp"

namespace tilefold::python {

/// The memory that a recorded tensor and its views would share.
struct Cell {
  nb::object meta, owner;
  std::optional<int64_t> value;    ///< the step of the record that gives its contents
  nb::object stored = nb::none();  ///< the contents once that has run, laid out as the graph liked them best
};

struct Lazy {
  nb::object tensor;
  nb::object methods;  ///< a tuple of those among the tensor's attributes that are bound to it
  nb::object meta;
  std::shared_ptr<Cell> cell;
};

/// Null for any other object.
Lazy* find_lazy(nb::handle object);

nb::object make_lazy(std::shared_ptr<Cell> cell, nb::handle meta, bool in_inference_mode);

void forget_lazy(nb::handle tensor);

/// Takes the tensor out of the table, and says so, if nothing else holds it.
bool retire_if_unheld(nb::handle tensor, bool in_inference_mode);

void bind_lazy(nb::module_& module);

}  // namespace tilefold::python
