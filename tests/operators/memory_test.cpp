// The CPU's lasting memory, and the block that a thread lends to its calls.
#include "dispatch/memory.hpp"

#include <gtest/gtest.h>

#include <cstring>
#include <thread>

#include "plan/algorithm.hpp"

namespace tilefold::testing {
namespace {

constexpr size_t kMebibyte = 1 << 20;

bool is_usable(const Memory& memory, size_t bytes) {
  std::memset(memory.data(), 1, bytes);
  return memory.buffer().bytes == bytes && reinterpret_cast<uintptr_t>(memory.data()) % kBufferAlignment == 0;
}

TEST(Memory, HasTheSizeAskedFor) {
  for (const size_t bytes : {size_t{100}, kMebibyte, 2 * kMebibyte + 1, 5 * kMebibyte - 1, 3 * kMebibyte}) {
    EXPECT_TRUE(is_usable(Memory::lasting({}, bytes), bytes));
    EXPECT_TRUE(is_usable(Memory::scratch({}, bytes, {}), bytes));
  }
}

TEST(Memory, ScratchIsLentAgainButToOneCallAtATime) {
  const auto lent = [] { return Memory::scratch({}, kMebibyte, {}).data(); };
  void* block = lent();
  EXPECT_EQ(lent(), block);
  std::thread([&] { EXPECT_NE(lent(), block); }).join();
  const Memory outer = Memory::scratch({}, kMebibyte, {});
  EXPECT_EQ(outer.data(), block);
  EXPECT_NE(lent(), block);
}

}  // namespace
}  // namespace tilefold::testing
