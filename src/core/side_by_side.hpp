// Spreads slow work of the host, such as planning and compiling, over threads of its own.
#pragma once

#include <cstddef>
#include <functional>

namespace tilefold {

/// Visits each index below `count` on at most `threads` threads, the caller's among them. Passes on one of any errors.
void side_by_side(size_t count, size_t threads, const std::function<void(size_t)>& visit);

}  // namespace tilefold
