#include "cuda/runtime/kernel_cache.hpp"

#include <gtest/gtest.h>

#include <fstream>
#include <thread>

namespace tilefold::cuda {
namespace {

namespace fs = std::filesystem;

class KernelCacheTest : public ::testing::Test {
 protected:
  void TearDown() override { fs::remove_all(root); }
  [[nodiscard]] fs::path only_file() const { return fs::directory_iterator(root / "kernels")->path(); }

  const fs::path root = fs::path(::testing::TempDir()) /
                        cat("kernel_cache_", ::testing::UnitTest::GetInstance()->current_test_info()->name());
  const KernelCache cache{root};
  const std::string code{"code\0with\nany bytes", 19};
};

TEST_F(KernelCacheTest, FindsOnlyWhatWasStored) {
  EXPECT_FALSE(cache.find("key"));
  cache.store("key", code);
  EXPECT_EQ(cache.find("key"), code);
  EXPECT_FALSE(cache.find("other key"));
}

TEST_F(KernelCacheTest, KeepsEachCompilersKernelsApart) {
  const KernelCache older(root, 1208), newer(root, 1300);
  older.store("key", "older");
  EXPECT_FALSE(newer.find("key"));
  newer.store("key", "newer");
  newer.store("other key", code);
  EXPECT_EQ(older.find("key"), "older");
  EXPECT_EQ(cache.find_from_others("key"), (std::vector<std::string>{"newer", "older"}));
  EXPECT_TRUE(cache.can_store());
  cache.evict(0);
  EXPECT_TRUE(fs::is_empty(root / "kernels"));
}

TEST_F(KernelCacheTest, AnyDamageIsAMissThatStoringMends) {
  cache.store("key", code);
  const auto size = static_cast<int64_t>(fs::file_size(only_file()));
  for (int64_t at = 0; at < size; ++at) {
    std::fstream(only_file(), std::ios::in | std::ios::out | std::ios::binary).seekp(at).put('\x7f');
    EXPECT_FALSE(cache.find("key")) << "byte " << at;
    cache.store("key", code);
    fs::resize_file(only_file(), at);
    EXPECT_FALSE(cache.find("key")) << "cut at " << at;
    cache.store("key", code);
    ASSERT_EQ(cache.find("key"), code);
  }
}

TEST_F(KernelCacheTest, AFolderThatCannotBeMadeIsIgnored) {
  std::ofstream(root) << "a file where the folder should be";
  EXPECT_FALSE(cache.can_store());
  cache.store("key", code);
  EXPECT_FALSE(cache.find("key"));
}

TEST_F(KernelCacheTest, EvictsWhatWasUsedLongestAgoAndNothingElse) {
  const std::string kernel(1000, 'x');
  const auto age = [&] {
    for (const auto& file : fs::directory_iterator(root / "kernels"))
      fs::last_write_time(file, file.last_write_time() - std::chrono::hours(1));
  };
  for (int i = 0; i < 10; ++i) cache.store(cat("key ", i), kernel), age();
  const uintmax_t each = fs::file_size(only_file());
  std::ofstream(root / "kernels" / "notes.bin") << std::string(20 * each, 'x');
  cache.evict(10 * each);
  EXPECT_TRUE(cache.find("key 0"));
  cache.evict(8 * each);
  for (int i = 0; i < 10; ++i) EXPECT_EQ(cache.find(cat("key ", i)).has_value(), i == 0 || i >= 5) << i;
  cache.evict(0);
  EXPECT_EQ(only_file().filename(), "notes.bin");
}

TEST_F(KernelCacheTest, WritersAtOnceNeverShowAPartialFile) {
  const std::string large(1 << 18, 'x');
  cache.store("key", large);
  std::vector<std::jthread> writers;
  for (int i = 0; i < 4; ++i) {
    writers.emplace_back([&] {
      for (int round = 0; round < 10; ++round) {
        KernelCache(root).store("key", large);
        EXPECT_TRUE(cache.find("key") == large);
      }
    });
  }
  writers.clear();
  EXPECT_EQ(std::distance(fs::directory_iterator(root / "kernels"), {}), 1);
}

}  // namespace
}  // namespace tilefold::cuda
