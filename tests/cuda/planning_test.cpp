// What the planners promise, checked with no device.
#include <map>
#include <set>

#include "cuda/backend.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/support.hpp"
#include "plan/choice.hpp"

namespace tilefold::testing {
namespace {

Candidate chosen(const Case& c, const Target& target = kH100, size_t limit = std::numeric_limits<size_t>::max()) {
  return choose(cuda::algorithms(), {.problem = problem_of(c), .target = target, .workspace_limit = limit});
}

TEST(CudaPlanning, DivisorsDivide) {
  std::mt19937 random(1);
  for (int i = 0; i < 20000; ++i) {
    const uint64_t d = std::max<uint32_t>(1, random() >> (1 + i % 31)), n = i % 7 == 0 ? (1U << 31) - 1 : random() >> 1;
    const cuda::Divisor magic = cuda::divisor(static_cast<int64_t>(d));
    ASSERT_EQ(static_cast<uint32_t>((n * magic.multiplier >> 32) + n) >> magic.shift, n / d) << n << " / " << d;
  }
}

// Each pixel of the tile is one row of one block, and every row that a tap reads lies within the stage.
void expect_blocks_cover_tile(const cuda::HaloPlan& plan) {
  const cuda::TileShape& s = plan.shape;
  std::multiset<int64_t> rows;
  for (int row = 0; row < plan.item_blocks() * 64; ++row)
    rows.insert(s.block_row(row / 64) + row % 64 / 8 * s.octet_pitch() + row % 8);
  for (int64_t i = 0; i < s.tile[0] * s.tile[1] * s.tile[2] * s.tile[3]; ++i) {
    const int64_t line = i / s.tile[3], plane = line / s.tile[2];
    ASSERT_EQ(rows.count(s.row_of({plane / s.tile[1], plane % s.tile[1], line % s.tile[2], i % s.tile[3]})), 1);
  }
  const Index3& halo = plan.windows.halo;
  EXPECT_LT(*rows.rbegin() + s.row_of({0, halo[0], halo[1], halo[2]}), s.stage_rows);
}

TEST(CudaPlanning, HaloPlansFitTheChipAndCoverTheirTiles) {
  int seen = 0;
  for (uint64_t seed = 0; seed < 120; ++seed) {
    const Case c = random_case(seed, halo_kinds()[seed % halo_kinds().size()].space);
    SCOPED_TRACE(cat(c));
    const Target target = std::array{kH100, kA10, kH100, kA100, kH100, kRtx5090, kT4}[seed % 7];
    const auto plan = any_halo_plan(problem_of(c), target, seed, [&](const cuda::HaloPlan& p) {
      EXPECT_LE(p.shared_bytes(), target.shared_bytes);
      return true;
    });
    if (plan) expect_blocks_cover_tile(*plan);
    seen += plan ? 1 : 0;
  }
  EXPECT_GT(seen, 100);
}

TEST(CudaPlanning, WorkspaceIsBoundedAtAnySize) {
  for (const int64_t side : {7, 33, 225, 1025, 4097, 30001}) {
    for (const Layout layout : {Layout::channels_first, Layout::channels_last}) {
      const Case c{.x = {1, 516, side, side},
                   .w = {512, 516, 3, 3},
                   .dtype = DType::float16,
                   .x_layout = layout,
                   .y_layout = layout};
      EXPECT_LE(chosen(c).info.workspace_bytes, size_t{64} << 20) << c;
      const Candidate frugal = chosen(c, kH100, 0);
      EXPECT_EQ(frugal.info.name, "halo:wgmma") << c;
      EXPECT_EQ(frugal.info.workspace_bytes, 0) << c;
    }
  }
}

TEST(CudaPlanning, AVocoderLayerNeedsThreeProgramsForAllLengths) {
  const std::array<Case, 5> layers{{
      {.op = Operator::conv_transpose, .w = {512, 256, 16}, .options = {.stride = {8}, .padding = {4}}},
      {.op = Operator::conv_transpose, .w = {64, 32, 4}, .options = {.stride = {2}, .padding = {1}}},
      {.w = {128, 128, 7},
       .options = {.padding = {9}, .dilation = {3}, .input_activation = {ActivationKind::leaky_relu, 0.1F}}},
      {.w = {1, 32, 7}, .options = {.padding = {3}}},
      {.op = Operator::conv_transpose, .w = {192, 1, 12}, .options = {.stride = {2}, .groups = 192}},
  }};
  for (Case c : layers) {
    for (const Layout layout : {Layout::channels_first, Layout::channels_last}) {
      c.dtype = DType::float16;
      c.x_layout = c.y_layout = layout;
      std::map<std::string, std::string> programs;
      for (int64_t i = 0; i < 200; ++i) {
        c.x = {1, c.w[c.op == Operator::conv ? 1 : 0], 20 + i * i * 7 + i};
        const Candidate choice = chosen(c);
        programs.emplace(static_cast<const cuda::DeviceKernel&>(*choice.kernel).program().constants,
                         cat(c.x, choice.info.name, choice.info.detail));
      }
      std::string firsts;
      for (const auto& [constants, first] : programs) firsts.append("\n").append(first);
      EXPECT_LE(programs.size(), 3) << c << firsts;
    }
  }
}

TEST(CudaPlanning, AMiddlingLengthTakesTheLongOnesProgramWhereThatIsFaster) {
  const auto program = [](int64_t length) {
    const Case c{.x = {1, 512, length},
                 .w = {2, 512, 5},
                 .options = {.padding = {2}},
                 .dtype = DType::float16,
                 .x_layout = Layout::channels_first};
    return kernel_of("halo:wgmma", problem_of(c), kH100)->program().constants;
  };
  EXPECT_EQ(program(32000), program(320000));
  EXPECT_NE(program(32001), program(320000));  // which needs whole units of 16 bytes
}

// Whichever kernel that is, it is no last resort, and it uses the tensor cores that the chip has for the type.
TEST(CudaPlanning, EachGenerationGetsATunedKernel) {
  for (const cuda::GpuArch& arch : cuda::kGpuArchs) {
    const Target target{arch.usual_multiprocessors[0], arch.capability, arch.shared_kib << 10};
    for (const DType dtype : {DType::float16, DType::bfloat16, DType::float32}) {
      SCOPED_TRACE(cat("sm_", arch.capability, ' ', dtype));
      const Case dense{.x = {8, 64, 56, 56}, .w = {64, 64, 3, 3}, .dtype = dtype};
      const Case depthwise{.x = {8, 64, 56, 56}, .w = {64, 1, 3, 3}, .options = {.groups = 64}, .dtype = dtype};
      for (const Case& c : {dense, depthwise}) {
        const std::string name = chosen(c, target).info.name;
        EXPECT_FALSE(std::ranges::find(cuda::algorithms(), name, &Algorithm::name)->last_resort) << c;
      }
      const double cuda_cores = 2 * arch.fma_products * target.workers * arch.cycles_per_second;
      EXPECT_EQ(problem_of(dense).flops() / chosen(dense, target).kernel->needs().estimated_seconds > cuda_cores,
                cuda::has_tensor_cores(target, static_cast<cuda::Type>(dtype)));
    }
  }
}

TEST(CudaPlanning, AChipWithNoEntryStandsAsTheOneBeforeIt) {
  for (const auto& [capability, entry] : {std::pair{88, 87}, {90, 90}, {101, 100}, {130, 121}})
    EXPECT_EQ(cuda::gpu_arch(capability).capability, entry);
}

TEST(CudaPlanning, ACapLowersFeaturesAndLimitsButNotSpeed) {
  const Target target = cuda::capped_target(kH100, "SM_86");
  EXPECT_EQ(target.compute_capability, 86);
  EXPECT_EQ(target.shared_bytes, kA10.shared_bytes);
  EXPECT_EQ(cuda::chip_of(target).features, cuda::chip_of(kA10).features);
  EXPECT_EQ(cuda::chip_of(target).mma_products, cuda::chip_of(kH100).mma_products);
  EXPECT_EQ(cuda::capped_target(kRtx5090, "sm_80").shared_bytes, kRtx5090.shared_bytes);
  EXPECT_FALSE(has_wgmma(cuda::capped_target(kH100, "sm_120")));
  for (const char* idle : {"", "sm_86", "sm_90", "sm_120"}) EXPECT_EQ(cuda::capped_target(kA10, idle), kA10) << idle;
  for (const char* wrong : {"sm_70", "ampere", "sm_86:4", "sm_90"})
    EXPECT_THROW(cuda::capped_target(kB200, wrong), Error) << wrong;
}

TEST(CudaPlanning, OtherTilingsCanBePinnedOrTuned) {
  Request request{problem_of({.x = {8, 128, 56, 56}, .w = {128, 128, 3, 3}, .dtype = DType::float16}), kA10};
  std::set<std::string> details{choose(cuda::algorithms(), request, "halo:mma").info.detail};
  for (const char* name : {"halo:mma#2", "halo:mma#6"}) {
    request.pinned = "";
    const AlgorithmInfo tuned = choose(cuda::algorithms(), request, name).info;
    request.pinned = name;
    EXPECT_EQ(tuned.name, name);
    EXPECT_EQ(choose(cuda::algorithms(), request).info.detail, tuned.detail);
    EXPECT_TRUE(details.insert(tuned.detail).second);
  }
  for (const char* name : {"halo:mma#", "halo:mma#1", "halo:mma#7", "tiled:mma#2"}) {
    request.pinned = name;
    EXPECT_THROW(choose(cuda::algorithms(), request), Error) << name;
    request.pinned = "";
    EXPECT_EQ(choose(cuda::algorithms(), request, name).info.name, choose(cuda::algorithms(), request).info.name);
  }
}

TEST(CudaPlanning, OnlyChipsWithProductsThatNoKernelUsesCanBeOutrun) {
  for (const Target& target : {kT4, kA100, kA10, kL4, kH100, kRtx5090, cuda::capped_target(kB200, "sm_86")})
    EXPECT_TRUE(std::isinf(cuda::outrun_intensity(target)));
  // A 3x3 layer of 64 channels has 288 FLOPs to a byte, and a 1x1 layer of 128 has 64.
  EXPECT_LT(cuda::outrun_intensity(kB200), 288);
  EXPECT_GT(cuda::outrun_intensity(kB200), 64);
}

TEST(CudaPlanning, ExtremeLayersAreAnsweredInLittleMemory) {
  const std::array<Case, 4> layers{{
      {.op = Operator::conv_transpose, .x = {1, 256, 10, 10}, .w = {256, 64, 5, 5}, .options = {.stride = {256}}},
      {.op = Operator::conv_transpose, .x = {1, 8, 2}, .w = {8, 8, 3}, .options = {.stride = {1 << 29}}},
      {.x = {1, 8, 2'100'000'000}, .w = {8, 8, 3}, .options = {.dilation = {1 << 28}}},
      {.x = {70000, 2, 30, 30}, .w = {70000, 2, 3, 3}},
  }};
  for (Case c : layers) {
    c.dtype = DType::float16;
    EXPECT_LE(chosen(c).info.packed_bytes, size_t{128} << 20) << c;
  }
}

}  // namespace
}  // namespace tilefold::testing
