// The whole C++ API. A later release may add fields at the end of a struct, values at the end of an enumeration, and
// arguments with defaults: docs/compatibility.md says what a program can count on.
#pragma once

#include "tilefold/backward.hpp"
#include "tilefold/carafe.hpp"
#include "tilefold/context.hpp"
#include "tilefold/conv.hpp"
#include "tilefold/error.hpp"
#include "tilefold/gemm.hpp"
#include "tilefold/layout.hpp"
#include "tilefold/options.hpp"
#include "tilefold/plan.hpp"
#include "tilefold/streamer.hpp"
#include "tilefold/tensor.hpp"
#include "tilefold/tile.hpp"
#include "tilefold/tune.hpp"
