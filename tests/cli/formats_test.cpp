// Version 1 of the files that the command reads and fills. The fixtures never change: a new version gets new ones.
#include <gtest/gtest.h>

#include "cuda/runtime/kernel_cache.hpp"
#include "cuda/runtime/sources.hpp"
#include "suite.hpp"
#include "support/folder.hpp"

namespace tilefold::testing {
namespace {

const std::filesystem::path kFixtures = TILEFOLD_SOURCE_DIR "/tests/fixtures";

std::string meaning(const cli::SuiteLayer& layer) {
  const std::string head = cat(layer.name, ' ', layer.dtype ? cat(*layer.dtype) : "any", " x", layer.x, ' ');
  if (const CarafeOptions& c = layer.carafe; layer.family == cli::Family::carafe) {
    return cat(head, "carafe ", layer.pass, " K", c.kernel_size, " G", c.groups, " S", c.scale_factor,
               c.logits ? " logits" : "");
  }
  const ConvOptions& o = layer.options;
  std::string text = cat(head, layer.op, " w", layer.w, " G", o.groups);
  for (const auto& [name, dims] : {std::pair{"stride", o.stride},
                                   {"dilation", o.dilation},
                                   {"begin", o.padding},
                                   {"end", o.padding_end},
                                   {"extra", o.output_padding},
                                   {"shape", o.output_shape},
                                   {"upsample", o.upsample}}) {
    if (!dims.empty()) text += cat(' ', name, dims);
  }
  const auto activation = [](const Activation& a) { return cat(a.kind, '(', a.alpha, ", ", a.beta, ')'); };
  return cat(text, " auto_pad ", static_cast<int>(o.auto_pad), ' ', activation(o.input_activation),
             layer.residual ? " +" : "", " *", o.output_scale, ' ', activation(o.activation));
}

TEST(StoredFormats, ASuiteOfVersion1KeepsItsMeaning) {
  std::string found;
  for (const cli::SuiteLayer& layer : cli::read_suite((kFixtures / "suite-v1.jsonl").string()))
    found += '\n' + meaning(layer);
  EXPECT_EQ(found, R"(
block any x(1, 4, 9) conv w(4, 2, 3) G2 dilation(2) begin(1) end(3) auto_pad 0 leaky_relu(0.1, 0) + *0.5 clamp(-1, 1)
shaped bfloat16 x(1, 4, 3, 3) conv_transpose w(4, 2, 3, 3) G1 stride(2) extra(1) shape(6, 7) auto_pad 0 none(0, 0) *1 none(0, 0)
nearest any x(1, 4, 3, 3) conv w(2, 4, 3, 3) G1 upsample(2) auto_pad 1 none(0, 0) *1 relu(0, 0)
reassemble any x(1, 4, 3, 3) carafe mask_gradient K3 G2 S2 logits
line6 any x(2, 3, 4, 5, 6) conv w(4, 3, 1, 2, 3) G1 auto_pad 0 none(0, 0) *1 relu(0, 0)
line7 any x(1, 4, 3, 3) carafe forward K5 G1 S2
eight uint8 x(1, 4, 5) conv_transpose w(4, 2, 3) G1 stride(2) auto_pad 2 none(0, 0) *1 relu6(0, 0))");
}

TEST(SuiteFlags, TakeActivationsAndNumbersAsTyped) {
  const cli::SuiteLayer layer = cli::layer_from_flags({{"op", "conv"},
                                                       {"x", "1,2,4"},
                                                       {"w", "3x2x1"},
                                                       {"input_activation", "leaky_relu"},
                                                       {"output_scale", ".5"},
                                                       {"activation", "clamp,-.25,6"}});
  EXPECT_EQ(meaning(layer),
            "layer any x(1, 2, 4) conv w(3, 2, 1) G1 auto_pad 0 leaky_relu(0.01, 0) *0.5 clamp(-0.25, 6)");
}

TEST(StoredFormats, AKernelOfVersion1IsReadAndWrittenAlike) {
  using namespace std::string_literals;
  const std::string rest = " general.cu sm_90a\nconstexpr int TYPE = 1;\n\0"s, key = "DIGEST" + rest;
  const std::string cubin = "\177ELF\0code\n"s, file = "kernels/020ca4ce55e6e0d0.bin";
  const cuda::KernelCache released(kFixtures / "cache-v1");
  EXPECT_EQ(released.find(key), cubin);

  const Folder folder;
  std::filesystem::copy_file(kFixtures / "cache-v1" / file, folder.file("released"));
  ASSERT_TRUE(cuda::KernelCache(folder.file()).store(key, cubin));
  EXPECT_EQ(folder.read(file), folder.read("released"));

  // The key begins with this release's device sources, so another's kernel is never run with these arguments.
  cuda::Program program("cuda/conv/general.cu", DType::float16, {.compute_capability = 90});
  program.constants = "constexpr int TYPE = 1;\n";
  EXPECT_EQ(cuda::key_of(program), cuda::sources_digest() + " cuda/conv/"s + rest.substr(1));
}

}  // namespace
}  // namespace tilefold::testing
