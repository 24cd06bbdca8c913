// The one exception type that tilefold throws.
#pragma once

#include <stdexcept>
#include <string>

namespace tilefold {

enum class ErrorCode {
  invalid_argument,  ///< a value breaks a rule; nothing was written
  invalid_type,      ///< an element type does not fit; nothing was written
  unsupported,       ///< the call is valid, but the pinned algorithm or this device cannot run it
  out_of_memory,     ///< host or device memory ran out
  device,            ///< no usable GPU, driver or NVRTC, or one of them failed
};

/// `what()` names the argument, its value and the rule.
class Error : public std::runtime_error {
 public:
  Error(ErrorCode code, const std::string& message) : std::runtime_error(message), code_(code) {}
  [[nodiscard]] ErrorCode code() const noexcept { return code_; }

 private:
  ErrorCode code_;
};

}  // namespace tilefold
