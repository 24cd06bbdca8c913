// What tilefold.torch._capture lends to its hot path.
#pragma once

#include "../bindings.hpp"

namespace tilefold::python {

/// _capture/mode.py says what each of these is.
struct Package {
  nb::object tensor, blank, describe, translate, covers, stream, storage_id, storage, data_ptr, without_modes;
  nb::dict kinds, conditions_of;
  nb::tuple plain_types, conditions, under_autocast;
};

/// Never released: the interpreter may have ended by then.
inline const Package* package = nullptr;

}  // namespace tilefold::python
