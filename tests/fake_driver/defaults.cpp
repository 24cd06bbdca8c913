// What driver.cpp does not define succeeds and does nothing.
#include "cuda/runtime/driver.hpp"

using namespace tilefold::cuda;

#ifdef _WIN32
#define TILEFOLD_EXPORT [[gnu::dllexport]]
#else
#define TILEFOLD_EXPORT
#endif
#define TILEFOLD_SUCCEED(member, name, parameters) \
  extern "C" TILEFOLD_EXPORT [[gnu::weak]] Result name parameters { return 0; }
TILEFOLD_DRIVER_FUNCTIONS(TILEFOLD_SUCCEED)
