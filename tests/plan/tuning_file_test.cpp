#include "plan/tuning_file.hpp"

#ifndef _WIN32
#include <sys/wait.h>
#include <unistd.h>
#endif

#include <atomic>
#include <thread>

#include "support/cases.hpp"
#include "support/errors.hpp"
#include "support/folder.hpp"
#include "system/system.hpp"

namespace tilefold::testing {
namespace {

constexpr const char* kFixture = TILEFOLD_SOURCE_DIR "/tests/fixtures/tuning-v1.json";

const Case kLayer{.op = Operator::conv_transpose,
                  .x = {2, 16, 5, 6},
                  .w = {16, 4, 4, 4},
                  .options = {.stride = {2}, .padding = {1}, .groups = 2},
                  .y_layout = Layout::channels_first};

TuningKey key_of(const Case& c, int workers = 4, const char* last_algorithm = "second", Device device = {}) {
  const std::vector<Algorithm> algorithms{{"first", {}}, {last_algorithm, {}}};
  return tuning_key(device == Device() ? "Example CPU" : "Example GPU", algorithms,
                    {make_problem(c.op, describe(c, device), c.options), {workers}, "", c.options.workspace_limit});
}

TEST(TuningFile, Version1StillNamesItsLayers) {
  const TuningTable table = read_tuning_file(kFixture);
  EXPECT_EQ(table.at(key_of(kLayer)).algorithm, "second");
  EXPECT_EQ(table.at(key_of(kLayer)).seconds, 1.25e-5);
  const Case limited{
      .x = {1, 3, 100}, .w = {8, 3, 7}, .options = {.dilation = {2}, .workspace_limit = 4096}, .dtype = DType::float16};
  EXPECT_EQ(table.at(key_of(limited, 132, "second", {DeviceKind::cuda, 1})).algorithm, "first");
  const Case quantized{.x = {1, 16, 3, 4, 5},
                       .w = {16, 16, 1, 1, 1},
                       .options = {.quantization = {.x_zero_point = 9}},
                       .dtype = DType::uint8};
  EXPECT_EQ(table.at(key_of(with_blocks(quantized, 8))).algorithm, "first");
}

TEST(TuningFile, IsWrittenAsVersion1) {
  const Folder folder;
  std::filesystem::copy_file(kFixture, folder.file("released.json"));
  update_tuning_file(folder.file("written.json"), read_tuning_file(kFixture));
  EXPECT_EQ(folder.read("written.json"), folder.read("released.json"));
}

TEST(TuningFile, KeysTellApartWhatChangesTheWinner) {
  const auto same_after = [](const std::function<void(Case&)>& change) {
    Case c = kLayer;
    change(c);
    return key_of(c) == key_of(kLayer);
  };
  EXPECT_FALSE(key_of(kLayer, 8) == key_of(kLayer));
  EXPECT_FALSE(key_of(kLayer, 4, "third") == key_of(kLayer));
  EXPECT_FALSE(same_after([](Case& c) { c.x[0] = 3; }));
  EXPECT_FALSE(same_after([](Case& c) { c.x_layout = Layout::channels_first; }));
  EXPECT_FALSE(same_after([](Case& c) { c.options.precision = Precision::tf32; }));
  EXPECT_FALSE(same_after([](Case& c) { c.options.workspace_limit = 0; }));
  EXPECT_TRUE(same_after([](Case& c) { c.options.activation = {ActivationKind::silu}; }));
  EXPECT_TRUE(same_after([](Case& c) { c.bias = false; }));
}

TEST(TuningFile, AnUpdateKeepsOtherEntriesAndAnyText) {
  const Folder folder;
  const std::filesystem::path path = folder.file("tuning.json");
  std::filesystem::copy_file(kFixture, path);
  const TuningKey odd{"a \"GPU\"\\\n", "set", "layer"};
  update_tuning_file(path, {{odd, {"im2col:\"x\"", 1}}, {key_of(kLayer), {"first", 2}}});
  const TuningTable table = read_tuning_file(path);
  EXPECT_EQ(table.size(), 4U);
  EXPECT_EQ(table.at(odd).algorithm, "im2col:\"x\"");
  EXPECT_EQ(table.at(key_of(kLayer)).algorithm, "first");
}

TEST(TuningFile, ThreadsThatWriteAndReadAtOnceLoseNothing) {
  constexpr size_t kThreads = 4, kEntries = 20;
  const Folder folder;
  const std::filesystem::path path = folder.file("new/tuning.json");
  const auto write = [&](size_t thread) {
    for (size_t i = 0; i < kEntries; ++i) {
      update_tuning_file(path, {{{cat(thread), "set", cat(i)}, {"winner", 1}}});
      EXPECT_GT(read_tuning_file(path).size(), i);
    }
  };
  std::vector<std::thread> threads;
  while (threads.size() < kThreads)
    threads.emplace_back([&, thread = threads.size()] { EXPECT_NO_THROW(write(thread)); });
  for (std::thread& thread : threads) thread.join();
  EXPECT_EQ(read_tuning_file(path).size(), kThreads * kEntries);
}

#ifndef _WIN32  // which has no fork, and lets only some accounts make links
TEST(TuningFile, ALinkStaysALink) {
  const Folder folder;
  const std::filesystem::path path = folder.file("tuning.json"), link = folder.file("link.json");
  std::filesystem::copy_file(kFixture, path);
  std::filesystem::create_symlink(path, link);
  update_tuning_file(link, {{{"device", "set", "layer"}, {"first", 2}}});
  EXPECT_EQ(read_tuning_file(path).size(), 4U);
  EXPECT_TRUE(std::filesystem::is_symlink(link));
}

TEST(TuningFile, ProcessesThatWriteAtOnceLoseNothing) {
  constexpr size_t kProcesses = 4, kEntries = 20;
  const Folder folder;
  const std::filesystem::path path = folder.file("new/tuning.json");
  std::vector<pid_t> children;
  for (size_t process = 0; process < kProcesses; ++process) {
    children.push_back(fork());
    ASSERT_GE(children.back(), 0);
    if (children.back() != 0) continue;
    try {
      for (size_t i = 0; i < kEntries; ++i) {
        update_tuning_file(path, {{{cat(process), "set", cat(i)}, {"winner", 1}}});
        if (read_tuning_file(path).size() <= i) _exit(1);
      }
    } catch (const Error&) {
      _exit(2);
    }
    _exit(0);
  }
  for (const pid_t child : children) {
    int status = -1;
    waitpid(child, &status, 0);
    EXPECT_EQ(status, 0);
  }
  EXPECT_EQ(read_tuning_file(path).size(), kProcesses * kEntries);
}
#endif

TEST(TuningFile, AReaderSeesAWholeFileWhileItIsReplaced) {
  const Folder folder;
  const std::string empty = R"({"version": 1, "entries": []})";
  const std::filesystem::path path = to_path(folder.write("tuning.json", empty)), next = folder.file("next.json");
  const std::filesystem::path versions[] = {to_path(folder.write("long.json", std::string(100, ' ') + empty)),
                                            to_path(folder.write("short.json", empty))};
  std::atomic<bool> done = false;
  std::thread writer([&] {
    for (int i = 0; i < 5000; ++i) {
      std::filesystem::create_hard_link(versions[i % 2], next);
      EXPECT_TRUE(replace_file(next, path));
    }
    done = true;
  });
  while (!done && !HasFailure()) EXPECT_NO_THROW(read_tuning_file(path));
  writer.join();
}

TEST(TuningFile, ADamagedOrLaterFileIsReportedAndKept) {
  const Folder folder;
  for (const auto& [text, reason] : std::map<std::string, std::string>{
           {R"({"version": 1, "entries": [{"dev)", "line 1 ends too soon"},
           {R"({"version": 2, "tables": {}})", "its version is 2, but this tilefold reads version 1"},
           {R"({"version": 1, "entries": [{"device": 3}]})", "entry 1 needs \"device\", a string"},
           {R"({"name": "some other file"})", "needs \"version\""},
           {std::string(9, '\0'), "not valid JSON"}}) {
    const std::filesystem::path path = to_path(folder.write("tuning.json", text));
    EXPECT_TRUE(refuses([&] { read_tuning_file(path); }, reason));
    EXPECT_TRUE(refuses([&] { update_tuning_file(path, {{key_of(kLayer), {"first", 1}}}); }, to_text(path)));
    EXPECT_EQ(folder.read("tuning.json"), text);
  }
  EXPECT_TRUE(refuses([&] { read_tuning_file(folder.file()); }, "cannot be read as a file"));
  EXPECT_TRUE(refuses([&] { update_tuning_file(folder.file("tuning.json/inside"), {}); }, "cannot be locked"));
}

#ifndef TILEFOLD_EMULATED
TEST(TuningFile, NeverGrowsPastWhatCanBeRead) {
  const Folder folder;
  const std::filesystem::path path = folder.file("tuning.json");
  std::filesystem::copy_file(kFixture, path);
  const TuningKey vast{std::string(64 << 20, 'x'), "set", "layer"};
  EXPECT_TRUE(refuses([&] { update_tuning_file(path, {{vast, {"first", 1}}}); }, "is full"));
  EXPECT_EQ(read_tuning_file(path).size(), 3U);
}
#endif

TEST(TuningFile, AMissingOrEmptyFileHasNoEntries) {
  const Folder folder;
  EXPECT_TRUE(read_tuning_file(folder.file("missing.json")).empty());
  EXPECT_TRUE(read_tuning_file(to_path(folder.write("empty.json", "\r\n"))).empty());
}

}  // namespace
}  // namespace tilefold::testing
