// The device sources, which the build embeds as text. Each is named by its path below src/.
#pragma once

#include <span>

namespace tilefold::cuda {

struct Source {
  const char* name;
  const char* text;
};

std::span<const Source> embedded_sources();
const char* sources_digest();

}  // namespace tilefold::cuda
