// The `tilefold` command, run as a user runs it.
#include <algorithm>
#include <csignal>
#include <nlohmann/json.hpp>

#include "cuda/runtime/driver.hpp"
#include "cuda/runtime/nvrtc.hpp"
#include "support/errors.hpp"
#include "support/folder.hpp"
#include "support/os.hpp"

namespace tilefold::testing {
namespace {

using nlohmann::json;

const std::string kUp = R"({"name": "up", "op": "conv_transpose", "x": [1, 8, 5, 5], "w": [8, 4, 4, 4], "stride": 2})";
const std::string kDown = R"({"name": "down", "op": "conv", "x": [2, 4, 30], "w": [8, 4, 3], "dtype": "bf16"})";
const std::string kOnCpu = " --device cpu", kQuickly = kOnCpu + " --seconds 0.0001";

// Whether `found` has all that `released` has, where "<string>" and "<number>" stand for any such value, and a list of
// objects for any list that includes them.
bool covers(const json& found, const json& released) {
  if (released == "<string>") return found.is_string();
  if (released == "<number>") return found.is_number();
  if (released.is_object()) {
    for (const auto& [key, value] : released.items()) {
      if (!found.contains(key) || !covers(found[key], value)) return false;
    }
    return true;
  }
  if (!released.is_array() || released.empty() || !released[0].is_object()) return found == released;
  return std::all_of(released.begin(), released.end(), [&](const json& item) {
    return std::any_of(found.begin(), found.end(), [&](const json& other) { return covers(other, item); });
  });
}

class Command : public ::testing::Test {
 protected:
  /// Runs in the folder, which is the cache folder too. Returns the exit status.
  int run(const std::string& arguments) {
    const Variable cache("TILEFOLD_CACHE_DIR", ".");
    const int status = run_in_shell(folder_.path(), wrapper_ + " '" TILEFOLD_COMMAND "' " + arguments + " >out 2>err");
    out_ = folder_.read("out");
    err_ = folder_.read("err");
    return status;
  }

  json layers(const std::string& arguments, int status = 0) {
    EXPECT_EQ(run(arguments + " --json"), status) << arguments << ": " << err_;
    return json::parse(out_).at("layers");
  }

  void expect_refusal(const std::string& arguments, const std::string& message) {
    EXPECT_EQ(run(arguments), 2) << arguments;
    EXPECT_TRUE(contains(err_, message));
    EXPECT_EQ(out_, "");
  }

  Folder folder_;
  std::string suite_ = folder_.write("suite.jsonl", kUp + "\n" + kDown + "\n"), out_, err_;
  std::string wrapper_;  ///< a command that runs it
};

TEST_F(Command, BenchChecksAndTimesEachLayer) {
  json found = layers("bench suite.jsonl --threads 3" + kQuickly);
  EXPECT_EQ(err_, "");
  EXPECT_EQ(json::parse(out_)["threads"], 3);
  ASSERT_EQ(found.size(), 2U);
  EXPECT_EQ(found[0]["y"], json({1, 4, 12, 12}));
  EXPECT_EQ(found[0]["flops"], 2 * 25 * 8 * 4 * 16);
  EXPECT_EQ(found[1]["dtype"], "bfloat16");
  json result = found[0]["results"].at(0);
  EXPECT_LT(result["error"].get<double>(), 1e-5);
  EXPECT_NEAR(result["gflops"].get<double>() * result["seconds"].get<double>() * 1e9, 25600, 1e-3);

  ASSERT_EQ(run("bench suite.jsonl --all --layout channels-first" + kQuickly), 0) << out_;
  EXPECT_TRUE(contains(out_, "GFLOP/s"));
  EXPECT_TRUE(contains(out_, "2 ok, 0 skipped, 0 failed"));
}

TEST_F(Command, ReportsKeepEveryFieldOfVersion1) {
  std::filesystem::copy_file(TILEFOLD_SOURCE_DIR "/tests/fixtures/suite-v1.jsonl", folder_.file("SUITE"));
  const json reports = json::parse(std::ifstream(TILEFOLD_SOURCE_DIR "/tests/fixtures/report-v1.json"));
  ASSERT_EQ(reports.size(), 4U);
  for (const auto& [arguments, released] : reports.items()) {
    run(cat(arguments, kOnCpu, " --threads 2 --json"));
    json found = json::parse(out_);
    found["tuning_file"] = to_path(found["tuning_file"].get<std::string>()).generic_string();
    EXPECT_TRUE(covers(found, released)) << arguments << ": " << out_;
  }
}

TEST_F(Command, KeepsEveryReleasedFlag) {
  const std::string shared =
      "--op -x -w --stride --padding --dilation --groups --output-padding --output-shape --upsample --activation "
      "--input-activation --output-scale --residual --kernel-size --scale-factor --logits -f,--filter -d,--device "
      "--dtype --precision --layout --c0 -t,--threads --workspace-limit --input-buffer --accumulator-buffer "
      "--scratchpad --pass --tuning-file --json ";
  for (const auto& [command, own] : {std::pair{"bench", "--all --untuned -a,--algorithm --seconds"},
                                     {"explain", "--untuned -a,--algorithm"},
                                     {"tune", "--seconds"},
                                     {"compile", "--arch --all --untuned -a,--algorithm"}}) {
    ASSERT_EQ(run(cat(command, " --help")), 0);
    std::istringstream flags(shared + own);
    for (std::string flag; flags >> flag;) EXPECT_TRUE(contains(out_, cat("\n  ", flag, " "))) << command;
  }
}

TEST_F(Command, ServesEveryPassOfEveryOperator) {
  folder_.write("all.jsonl", kUp + "\n" + R"({"op": "carafe", "x": [1, 4, 3, 3]})" + "\n" +
                                 R"({"op": "group_norm", "x": [2, 6, 5, 3], "groups": 2})");
  for (const auto& [pass, served] :
       std::map<std::string, std::array<bool, 3>>{{"forward", {true, true, true}},
                                                  {"input_gradient", {true, true, true}},
                                                  {"weight_gradient", {true, false, false}},
                                                  {"mask_gradient", {false, true, false}}}) {
    const std::string suite = " all.jsonl --pass " + pass;
    const json tuned = layers(cat("tune", suite, kQuickly)), timed = layers(cat("bench", suite, kQuickly)),
               explained = layers(cat("explain", suite, kOnCpu));
    for (size_t i = 0; i < served.size(); ++i) {
      for (const json& found : {tuned, timed, explained})
        EXPECT_EQ(found[i]["status"], served[i] ? "ok" : "skipped") << found;
      if (!served[i]) continue;
      EXPECT_EQ(timed[i]["pass"], pass);
      EXPECT_EQ(timed[i]["results"][0]["algorithm"], tuned[i]["tuned"]);
      EXPECT_EQ(explained[i]["tuned"], tuned[i]["tuned"]);
      EXPECT_EQ(tuned[i]["tuned"].get<std::string>().starts_with("wgrad:"), pass == "weight_gradient");
    }
  }
  EXPECT_EQ(json::parse(folder_.read("tuning.json"))["entries"].size(), 8U);
}

TEST_F(Command, CompilesEveryOperatorsGradients) {
  if (!cuda::nvrtc_unavailable_reason().empty()) GTEST_SKIP() << cuda::nvrtc_unavailable_reason();
  folder_.write("some.jsonl", R"({"op": "conv", "x": [1, 2, 30], "w": [2, 2, 3], "pass": "weight_gradient"})"
                              "\n"
                              R"({"op": "group_norm", "x": [2, 8, 30], "pass": "input_gradient"})");
  const json compiled = layers("compile some.jsonl --arch sm_80");
  EXPECT_TRUE(contains(compiled[0]["algorithms"][0], "wgrad:"));
  EXPECT_EQ(compiled[1]["algorithms"], json({"rows:cuda"}));
}

TEST_F(Command, OneLayersFailureSetsTheStatusAndStopsNoOther) {
  folder_.write("mixed.jsonl", R"({"op": "conv", "x": [1, 3, 8], "w": [4, 5, 3]})"
                               "\n"
                               R"({"op": "conv", "x": [1, 8, 4], "w": [4, 8, 1], "dtype": "int8"})"
                               "\n" +
                                   kUp);
  json found = layers("bench mixed.jsonl" + kQuickly, 1);
  EXPECT_EQ(found[0]["status"], "failed");
  EXPECT_TRUE(contains(found[0]["reason"], "needs 5 input channels"));
  EXPECT_EQ(found[1]["status"], "ok");
  EXPECT_EQ(found[2]["status"], "ok");
}

TEST_F(Command, BenchesAndExplainsCarafe) {
  const std::string layer = " --op carafe -x 1,8,4,6 --kernel-size 3 --scale-factor 3 --groups 2";
  for (const std::string pass : {"forward", "input_gradient", "mask_gradient"}) {
    json found = layers(std::string("bench --logits --pass ").append(pass).append(layer).append(kQuickly))[0];
    EXPECT_EQ(found["pass"], pass);
    EXPECT_EQ(found["mask"], json({1, 162, 4, 6}));
    EXPECT_LT(found["results"][0]["error"].get<double>(), 1e-5);
  }
  ASSERT_EQ(run("explain --scratchpad 1MiB" + layer + kOnCpu), 0) << out_;
  EXPECT_TRUE(contains(out_, "block (Ho, Wo, Kh, Kw, G, Cg) (12, 18, 3, 3, 1, 4)"));
  EXPECT_TRUE(contains(layers("explain --scratchpad 64" + layer + kOnCpu, 1)[0]["reason"], "has 64 bytes"));
}

TEST_F(Command, TakesALayersEpilogue) {
  const std::string layer = " --op conv -x 1,4,30 -w 4,4,3";
  const json plain = layers("bench" + layer + kQuickly)[0];
  const json fused = layers(R"(bench --residual --output-scale 0.5 --input-activation '["leaky_relu",0.1]')" + layer +
                            " --activation TANH" + kQuickly)[0];
  EXPECT_EQ(fused["least_bytes"].get<int>() - plain["least_bytes"].get<int>(), 4 * 28 * 4);
  expect_refusal("explain --activation clamp" + layer, R"(["clamp", lo, hi])");
  expect_refusal("explain --output-scale 1e99" + layer, "output_scale has 1e+99");
}

TEST_F(Command, CompilesAheadWhatThenLoadsWithoutNvrtc) {
  if (!cuda::nvrtc_unavailable_reason().empty()) GTEST_SKIP() << cuda::nvrtc_unavailable_reason();
  expect_refusal("compile --arch sm_70", "must be sm_75, ");
  expect_refusal("compile --arch sm_90:0", "multiprocessors must be from 1");
  const json compiled = layers("compile suite.jsonl -f up --arch SM_90:132");
  EXPECT_EQ(compiled[0]["arch"], "sm_90:132");
  EXPECT_EQ(compiled[0]["algorithms"].size(), 1U);
  EXPECT_TRUE(covers(json::parse(out_), {{"version", 1}, {"command", "compile"}, {"cache", "."}})) << out_;

  // The fake driver runs no kernel, so a layer that was loaded and launched ends with a wrong result.
  const Variable nvrtc("TILEFOLD_NVRTC", "missing"), driver(kLibraryPath, to_text(fake_driver_folder()));
  const json found = layers("bench suite.jsonl --device cuda", 1);
  EXPECT_TRUE(contains(found[0]["reason"], "wrong result"));
  EXPECT_TRUE(contains(found[1]["reason"], "is not in the cache"));
}

TEST_F(Command, PinsOneOfAnAlgorithmsTilings) {
  const Variable driver(kLibraryPath, to_text(fake_driver_folder())), arch("TILEFOLD_ARCH", "sm_86");
  const std::string layer = "explain --op conv -x 1,64,32,32 -w 64,64,3,3 --device cuda --algorithm ";
  const json chosen = {{"algorithm", "halo:mma"}, {"chosen", true}};
  EXPECT_TRUE(covers(layers(layer + "'halo:mma#2'")[0]["results"], json::array({chosen}))) << out_;
  expect_refusal(layer + "'halo:mma#7'", "halo:mma#6, ");
}

#ifndef _WIN32
TEST_F(Command, StopsAtOnceOnCtrlC) {
  wrapper_ = "timeout --preserve-status --signal INT --kill-after 5 0.3";
  EXPECT_EQ(run("tune suite.jsonl --seconds 60" + kOnCpu), 128 + SIGINT);
  wrapper_.clear();
  EXPECT_EQ(run("tune suite.jsonl" + kQuickly), 0) << err_;
}
#endif

TEST_F(Command, TakesOneLayerByFlagsAndAPin) {
  json found = layers("bench --op conv -x 1,4,9,9 -w 6x2x3x3 --groups 2 --stride 2,1 --padding '[[0,2],[1,1]]'" +
                      kQuickly + " --algorithm reference --precision tf32");
  EXPECT_EQ(found[0]["y"], json({1, 6, 5, 9}));
  EXPECT_EQ(found[0]["precision"], "tf32");
  EXPECT_EQ(found[0]["results"][0]["algorithm"], "reference");
  EXPECT_EQ(layers("explain --op conv -x 1x1x4x4 -w 1,1,1,1 --padding 1x2" + kOnCpu)[0]["y"], json({1, 1, 6, 8}));
}

TEST_F(Command, TakesShapesAsItPrintsThem) {
  EXPECT_EQ(layers("explain --op conv -x '(1, 2, 4)' -w '(3, 2, 1)' --stride '(2,)'" + kOnCpu)[0]["y"],
            json({1, 3, 2}));
  expect_refusal("explain --op conv -x 1,,4 -w 1,1,1", "x has \"\", but takes whole numbers");
}

TEST_F(Command, FiltersByPartsAndByPatterns) {
  for (const auto& [filter, count] :
       std::map<std::string, size_t>{{"OW", 1}, {"*", 2}, {"d*n", 1}, {"*o*N*", 1}, {"?p", 1}, {"u*,*w?", 2}})
    EXPECT_EQ(layers(cat("explain suite.jsonl --filter '", filter, "'", kOnCpu)).size(), count) << filter;
  for (const char* filter : {"d*w", "?", "*p?"})
    expect_refusal(cat("explain suite.jsonl --filter '", filter, "'"), "matches no layer");
}

TEST_F(Command, ExplainKeepsToTheWorkspaceLimit) {
  json results = layers("explain suite.jsonl --filter 'U*' --workspace-limit 1KiB" + kOnCpu).at(0)["results"];
  int chosen = 0;
  for (json& result : results) {
    chosen += result["chosen"] == true ? 1 : 0;
    EXPECT_TRUE(result.contains("declined") || result["workspace_bytes"] <= 1024) << result;
  }
  EXPECT_EQ(chosen, 1);
}

TEST_F(Command, ExplainsTheBuiltInLayersAndEverySuiteOfTheProject) {
  EXPECT_EQ(layers("explain" + kOnCpu).size(), 15U);
  for (const auto& file : std::filesystem::directory_iterator(TILEFOLD_SOURCE_DIR "/bench/workloads")) {
    if (file.path().extension() != ".jsonl") continue;
    EXPECT_EQ(run("explain '" + file.path().string() + "'" + kOnCpu), 0) << file << out_ << err_;
  }
}

TEST_F(Command, ReadsASuiteAsPeopleSaveIt) {
  const json clean = layers("explain suite.jsonl" + kOnCpu);
  folder_.write("saved.jsonl",
                "\xef\xbb\xbf# layers\r\n\r\n  "
                R"({"Name": "up", "OP": "Conv_Transpose", "x": [1, 8.0, 5, 5], "w": [8, 4, 4, 4], "stride": [2, 2],)"
                R"( "padding": "VALID", "groups": null})"
                " \r\n// more\r\n" +
                    kDown);
  EXPECT_EQ(layers("explain saved.jsonl" + kOnCpu), clean);
  EXPECT_EQ(layers("explain - <saved.jsonl" + kOnCpu), clean);
}

TEST_F(Command, TakesNamesInAnyScript) {
  folder_.write("слои 層.jsonl", kUp);
  ASSERT_EQ(run("tune 'слои 層.jsonl' --tuning-file 'été/調整.json' --json" + kQuickly), 0) << err_;
  EXPECT_TRUE(json::parse(out_)["tuning_file"].get<std::string>().ends_with("調整.json")) << out_;
  EXPECT_EQ(json::parse(folder_.read("été/調整.json"))["entries"].size(), 1U);
  expect_refusal("bench 無.jsonl", "cannot read the suite 無.jsonl");
}

TEST_F(Command, NamesTheBadLineOfASuite) {
  for (const auto& [line, message] :
       std::map<std::string, std::string>{{kUp + ",", "not valid JSON at column"},
                                          {kUp + "\r" + kUp, "a line ends with CR alone"},
                                          {"# layers\r " + kUp, "a line ends with CR alone"},
                                          {"[1]", "found [1], but each line must be one JSON object"},
                                          {std::string(100000, '['), "the values are nested too deeply"},
                                          {R"({"op": "conv", "x": [1, 1, 4]})", "w is missing"},
                                          {R"({"op": "deconv"})", "op is \"deconv\""},
                                          {R"({"op": "conv", "strides": 2})", "the key \"strides\" is unknown"},
                                          {R"({"op": "conv", "x": 1, "X": 2})", "the key \"X\" is given twice"},
                                          {R"({"op": "conv", "x": [1, 1.5, 4], "w": [1, 1, 1]})", "x has 1.5"},
                                          {R"({"op": "conv", "x": [1e999]})", "a number is too large"},
                                          {R"({"op": "conv", "name": "\u001b[2J"})", R"(name is "\u001b[2J")"},
                                          {R"({"version": "1"})", R"(version has "1", but takes whole numbers)"},
                                          {R"({"version": 2, "op": "later"})", "version is 2"}}) {
    folder_.write("bad.jsonl", kUp + "\n" + line + "\n");
    expect_refusal("bench bad.jsonl", "bad.jsonl:2: " + message);
  }
}

TEST_F(Command, RefusesFilesPastTheirLimitsInLittleMemory) {
#ifndef _WIN32
  wrapper_ = "prlimit --as=1073741824";
#endif
  const auto repeated = [](const std::string& part, int times) {
    std::string text;
    for (int i = 0; i < times; ++i) text += part;
    return text;
  };
  folder_.write("list.jsonl", "[" + repeated(kUp + ",", 5000) + kUp + "]");
  expect_refusal("explain list.jsonl", "list.jsonl:1: the line has more than 1000 values");
  folder_.write("wide.jsonl", kUp + "\n#" + std::string(1 << 20, ' ') + "\n" + kDown);
  expect_refusal("explain wide.jsonl", "wide.jsonl:2: the line has 1048577 bytes, but may have at most 1048576");
  folder_.write("long.jsonl", kUp + std::string(100001, '\n'));
  expect_refusal("explain long.jsonl", "long.jsonl has more than 100000 lines");
  std::filesystem::resize_file(to_path(folder_.write("vast.jsonl", kUp + "\n")), size_t{4} << 30);
  expect_refusal("explain vast.jsonl", "vast.jsonl has more than 67108864 bytes");
  expect_refusal("explain - <vast.jsonl", "standard input has more than 67108864 bytes");
  expect_refusal("explain suite.jsonl --tuning-file vast.jsonl" + kOnCpu, "but may have at most 67108864");
  folder_.write("ones.json", R"({"version": 1, "entries": [)" + repeated("1,", 10'000'000) + "1]}");
  expect_refusal("explain suite.jsonl --tuning-file ones.json" + kOnCpu, "entry 1 needs \"device\"");

  folder_.write("full.jsonl", kUp + std::string(99999, '\n') + kDown + "\n");
  EXPECT_EQ(layers("explain full.jsonl --threads 1" + kOnCpu).size(), 2U);
}

TEST_F(Command, RefusesBadOptions) {
  expect_refusal("", "bench");
  expect_refusal("bench missing.jsonl", "cannot read the suite missing.jsonl");
  expect_refusal("bench .", "is a folder");
  for (const char* model : {"voice.onnx", "Voice.ONNX"}) {
    folder_.write(model, "\x08\x08\x12");
    expect_refusal(cat("bench ", model), "tilefold.onnx.report");
  }
  expect_refusal("bench suite.jsonl --stride 2", "excludes");
  expect_refusal("explain --op conv --seconds 1", "--seconds");
  expect_refusal("bench --threads 2.5", "--threads: \"2.5\" must be a whole number");
  expect_refusal("bench --seconds soon", "--seconds: \"soon\" must be a number");
  expect_refusal("bench --c0 8", "--c0 is 8, but only --layout blocked takes it");
  expect_refusal("bench --filter nothing", "matches no layer");
  expect_refusal("bench --device tpu", "--device is \"tpu\"");
  expect_refusal("bench --dtype int4", "dtype is \"int4\"");
  expect_refusal("bench --layout nhwc8", "--layout is \"nhwc8\"");
  expect_refusal("bench --algorithm fastest" + kOnCpu, "algorithm is \"fastest\"");
  expect_refusal("bench --threads 0" + kOnCpu, "thread count is 0");
  expect_refusal("bench --seconds nan", "--seconds is nan");
  for (const char* size : {"-5", "1.5MiB", "1,000", "MiB"})
    expect_refusal(cat("bench --workspace-limit ", size), cat(size, "\" must be a whole number of bytes"));
  expect_refusal("bench ''", "the argument after bench is empty");
  expect_refusal("tune --tuning-file ''", "the argument after --tuning-file is empty");
  expect_refusal("bench --tuning-file missing.json", "there is no such file");
  if (!cuda::unavailable_reason().empty()) expect_refusal("bench --device cuda", "CUDA is not available");
}

TEST_F(Command, LaterProcessesFollowWhatTuneKept) {
  json tuned = layers("tune suite.jsonl" + kQuickly);
  EXPECT_GE(json::parse(out_)["mean_untuned_over_tuned"].get<double>(), 1);
  json file = json::parse(folder_.read("tuning.json"));
  ASSERT_EQ(file["entries"].size(), 2U);
  EXPECT_EQ(layers("bench suite.jsonl" + kQuickly)[0]["results"][0]["algorithm"], tuned[0]["tuned"]);

  for (json& entry : file["entries"]) entry["algorithm"] = "reference";
  folder_.write("tuning.json", file.dump(2));
  EXPECT_EQ(layers("bench suite.jsonl" + kQuickly)[0]["results"][0]["algorithm"], "reference");
  EXPECT_EQ(layers("bench suite.jsonl --untuned" + kQuickly)[0]["results"][0]["algorithm"], tuned[0]["untuned"]);
}

TEST_F(Command, ADamagedTuningFileStopsTuneAndOnlyWarnsACall) {
  folder_.write("tuning.json", "{\"version\": 1, \"entr");
  expect_refusal("tune suite.jsonl" + kQuickly, "is left as it is");
  EXPECT_EQ(run("bench suite.jsonl" + kQuickly), 0);
  EXPECT_TRUE(contains(err_, "warning: the tuning file"));
  EXPECT_EQ(std::count(err_.begin(), err_.end(), '\n'), 1);
  EXPECT_EQ(folder_.read("tuning.json"), "{\"version\": 1, \"entr");
}

}  // namespace
}  // namespace tilefold::testing
