// The C API of the blocked layouts.
#include "c/bridge.hpp"

using namespace tilefold;
using namespace tilefold::c;

tilefold_status tilefold_blocked_desc(const tilefold_tensor* plain, int32_t layout, int64_t c0, int64_t groups,
                                      tilefold_tensor* blocked) {
  return guarded([&] {
    write_desc(blocked_desc(view_of(plain, "plain"), static_cast<BlockedLayout>(layout), c0, groups), blocked,
               "blocked");
  });
}

tilefold_status tilefold_to_layout(const tilefold_tensor* plain, const tilefold_tensor* blocked, int32_t layout,
                                   int64_t groups, const tilefold_context* context) {
  return guarded([&] {
    to_layout(view_of(plain, "plain"), view_of(blocked, "blocked"), static_cast<BlockedLayout>(layout), groups,
              CallerContext(context));
  });
}

tilefold_status tilefold_from_layout(const tilefold_tensor* blocked, const tilefold_tensor* plain, int32_t layout,
                                     int64_t groups, const tilefold_context* context) {
  return guarded([&] {
    from_layout(view_of(blocked, "blocked"), view_of(plain, "plain"), static_cast<BlockedLayout>(layout), groups,
                CallerContext(context));
  });
}
