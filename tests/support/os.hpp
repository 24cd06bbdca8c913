// What the tests need of the operating system beyond src/system.
#pragma once

#include <filesystem>
#include <string>

namespace tilefold::testing {

/// A null value removes the variable.
void set_environment(const char* name, const char* value);

/// Sets a variable while it lives.
class Variable {
 public:
  Variable(const char* name, const std::string& value);
  ~Variable();
  Variable(const Variable&) = delete;
  Variable& operator=(const Variable&) = delete;

 private:
  const char* name_;
  std::string before_;
};

size_t page_bytes();

/// Addresses that fault until `open_pages` makes them memory. Null if there is no room.
char* reserve_pages(size_t bytes);
bool open_pages(void* start, size_t bytes);
void release_pages(char* start, size_t bytes);

/// Where the stand-in for NVIDIA's driver is built: beside the tests, wherever they have been moved.
std::filesystem::path fake_driver_folder();

/// The variable that lists the folders in which libraries are sought.
extern const char* const kLibraryPath;

/// Runs a line of the shell in `folder`, with text in single quotes as one word. Returns its exit status.
int run_in_shell(const std::string& folder, const std::string& line);

}  // namespace tilefold::testing
