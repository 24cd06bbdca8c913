// Stand-ins for PyTorch's methods that reach a tensor's memory past its dispatcher. _capture/memory_methods.py has why.
#pragma once

#include "package.hpp"

namespace tilefold::python {

/// Whether the address of this tensor's storage has been handed out.
bool is_exposed(nb::handle tensor);

void bind_memory_methods(nb::module_& module);

}  // namespace tilefold::python
