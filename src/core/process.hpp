// What the whole process shares: a lock, and the cache folder with the way to write in it.
#pragma once

#include <filesystem>
#include <mutex>
#include <string_view>

#include "system/system.hpp"

namespace tilefold {

/// Guards short updates of shared tables. It is held across fork(), so a child never finds it taken or a table torn.
std::mutex& brief_lock();

/// TILEFOLD_CACHE_DIR, else tilefold's part of the user's cache folder; empty if there is neither.
std::filesystem::path cache_directory();

/// Writes the file so that readers see all of it or none. Returns false if it could not.
bool write_atomically(const std::filesystem::path& path, std::string_view bytes);

}  // namespace tilefold
