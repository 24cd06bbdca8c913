// Holds a call to the error that it should throw.
#pragma once

#include <gtest/gtest.h>

#include <functional>

#include "tilefold/error.hpp"

namespace tilefold::testing {

inline ::testing::AssertionResult contains(const std::string& text, const std::string& part) {
  if (text.find(part) != std::string::npos) return ::testing::AssertionSuccess();
  return ::testing::AssertionFailure() << "no \"" << part << "\" in: " << text;
}

/// Whether `call` throws an Error with this code, whose message has `part` in it.
inline ::testing::AssertionResult refuses(const std::function<void()>& call, const std::string& part,
                                          ErrorCode code = ErrorCode::invalid_argument) {
  try {
    call();
  } catch (const Error& error) {
    if (error.code() == code) return contains(error.what(), part);
    return ::testing::AssertionFailure() << "error code " << static_cast<int>(error.code()) << ": " << error.what();
  }
  return ::testing::AssertionFailure() << "no error, but expected: " << part;
}

}  // namespace tilefold::testing
