// What fake_driver.cpp does not define succeeds and does nothing.
#include "cuda/runtime/driver.hpp"

using namespace tilefold::cuda;

#define TILEFOLD_SUCCEED(member, name, parameters) \
  extern "C" [[gnu::weak]] Result name parameters { return 0; }
TILEFOLD_DRIVER_FUNCTIONS(TILEFOLD_SUCCEED)
