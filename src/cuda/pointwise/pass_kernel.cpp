// Deals a pass's rows and lanes to threads, and launches pass.cu.
#include "cuda/pointwise/pass_kernel.hpp"

#include <algorithm>
#include <bit>
#include <cstdlib>
#include <numeric>

#include "core/integer.hpp"
#include "cuda/conv/operands.hpp"
#include "cuda/pointwise/pass_arguments.hpp"
#include "cuda/pointwise/source.hpp"
#include "cuda/runtime/module.hpp"

namespace tilefold::cuda {
namespace {

constexpr int64_t kWarp = 32;
// The elements that a thread loads before it computes: enough to hide the latency, and few enough for its registers.
constexpr int64_t kElementsInFlight = 32, kMostUnroll = 4;
// A row with a mean is spread over more threads before each takes more vectors than this.
constexpr int64_t kUsualParts = 3;
// A block is worth starting for this many rounds, and the last blocks should end together.
constexpr int64_t kUsualRounds = 4, kBlocksPerWorker = 8;
// With moments a block ends in a sum, so it runs longer: for at most so many terms of a thread's float32 sums.
constexpr int64_t kMomentBlocksPerWorker = 4, kMostTerms = 256;
// Where lanes lie apart in memory, this many threads take neighbouring rows, so that they share sectors.
constexpr int64_t kTurnedRows = 32;
// That spreads each of the other accesses over as many lines of the cache. From so many of those on, fewer rows pay.
constexpr int64_t kManyStraight = 4, kFewTurnedRows = 8;

struct Arguments {
  PassGrid grid;
  i64 slots[kMostPassSlots];
};

// The accesses that move a tensor as large as the pass.
std::vector<graph::Access> large_accesses(const graph::Pass& pass) {
  std::vector<graph::Access> large;
  for (const graph::Value& value : pass.values) {
    if (value.op == graph::Value::Op::load && value.varies == (graph::kWithRow | graph::kWithLane))
      large.push_back(pass.loads[value.source]);
  }
  for (const graph::Store& store : pass.stores) large.push_back(store.access);
  return large;
}

class GeneratedPass final : public WithProgram<graph::PassKernel> {
 public:
  GeneratedPass(const graph::Pass& pass, int device, const Target& target)
      : device_(device), moments_(pass.moments), program_("cuda/pointwise/pass.cu", finest_type(pass), target) {
    const std::vector<graph::Access> large = large_accesses(pass);
    int64_t widest = 4;
    int64_t turned = 0;
    for (const graph::Access& access : large) {
      widest = std::max<int64_t>(widest, 16 / static_cast<int64_t>(element_bytes(access.dtype)));
      turned += std::abs(access.lane_stride) >= kWarp ? 1 : 0;
    }
    const int64_t vector = std::gcd(widest, pass.lanes()), vectors = pass.lanes() / vector;
    int64_t parts = 1, row_run = 1, lane_threads = 1;
    const bool has_teams = pass.has_row_means() || std::ranges::any_of(pass.stores, &graph::Store::in_fp8);
    if (has_teams) {
      lane_threads = std::min<int64_t>(
          kWarp,
          static_cast<int64_t>(std::bit_ceil<uint64_t>(ceil_div(vectors, pass.has_row_means() ? kUsualParts : 1))));
      parts = ceil_div(vectors, lane_threads);
    } else {
      if (turned > 0 && pass.rows() >= kTurnedRows)
        row_run = std::ssize(large) - turned >= kManyStraight * turned ? kFewTurnedRows : kTurnedRows;
      lane_threads = ceil_div(vectors, ceil_div(vectors, kPassThreads / row_run));
    }
    const auto loads = std::max<int64_t>(1, std::ssize(large) - std::ssize(pass.stores));
    const int64_t unroll =
        pass.rows() == 1 ? 1 : std::clamp<int64_t>(kElementsInFlight / (loads * vector * parts), 1, kMostUnroll);

    grid_.rows = pass.rows(), grid_.lanes = static_cast<int>(pass.lanes());
    grid_.row_threads = static_cast<int>(kPassThreads / (lane_threads * row_run) * row_run);
    grid_.lane_threads = divisor(lane_threads), grid_.row_run = divisor(row_run);
    grid_.lane_blocks = divisor(ceil_div(vectors, lane_threads * parts));
    deal_rows(pass, unroll, target);

    program_.set("VECTOR", vector);
    program_.set("PARTS", parts);
    program_.set("UNROLL", unroll);
    program_.set("ROW_TEAM", has_teams ? lane_threads : 1);
    program_.set("QUICK", finest_type(pass) != DType::float32 ? 1 : 0);
    program_.define("MOMENTS", moments_ ? "1" : "0");
    if (moments_) program_.entries.push_back(Entry::finish);
    if (moments_) shared_bytes_ = kPassThreads * vector * parts * 2 * int64_t{sizeof(float)};
    slots_ = write_pass(pass, vector, program_);
  }

  [[nodiscard]] Program program() const override { return program_; }
  [[nodiscard]] size_t workspace_bytes() const override { return workspace_bytes_; }
  void compile() const override { module(); }

  void run(std::span<void* const> buffers, void* workspace, const Context& context) const override {
    Arguments a;  // NOLINT(cppcoreguidelines-pro-type-member-init): the kernel's own has only the slots in use
    a.grid = grid_;
    std::copy(slots_.values.begin(), slots_.values.end(), a.slots);
    for (const auto& [slot, buffer] : slots_.addresses) a.slots[slot] = reinterpret_cast<i64>(buffers[buffer]);
    a.grid.parts = static_cast<float*>(workspace);
    module().launch(Entry::run, {blocks_, kPassThreads, shared_bytes_}, context, a);
    if (!moments_) return;
    a.grid.means = static_cast<float*>(buffers[moments_->mean_buffer]);
    a.grid.variances = static_cast<float*>(buffers[moments_->variance_buffer]);
    const int threads = std::max(grid_.team, kPassThreads);
    module().launch(Entry::finish, {ceil_div(grid_.all_groups * grid_.team, threads), threads}, context, a.grid);
  }

 private:
  static DType finest_type(const graph::Pass& pass) {
    const auto is_half = [](const graph::Store& store) { return store.access.dtype != DType::float32; };
    return !pass.stores.empty() && std::all_of(pass.stores.begin(), pass.stores.end(), is_half) ? DType::float16
                                                                                                : DType::float32;
  }

  void deal_rows(const graph::Pass& pass, int64_t unroll, const Target& target) {
    const int64_t round = unroll * grid_.row_threads, others = pass.outer() * grid_.lane_blocks.value;
    const int64_t wanted = ceil_div(target.workers * (moments_ ? kMomentBlocksPerWorker : kBlocksPerWorker), others);
    grid_.block_rows =
        round * std::min(ceil_div(ceil_div(pass.rows(), round), wanted), moments_ ? kMostTerms / unroll : kUsualRounds);
    const int64_t splits = ceil_div(pass.rows(), grid_.block_rows);
    blocks_ = others * splits;
    require(blocks_ < int64_t{1} << 31, "a pass over ", pass.extents, " needs ", blocks_,
            " blocks, but may have 2^31 - 1");
    grid_.splits = divisor(splits);
    if (!moments_) return;
    grid_.group = static_cast<int>(moments_->group), grid_.copies = moments_->pooled ? 1 : grid_.group;
    grid_.all_groups = pass.outer() * (pass.lanes() / moments_->group);
    grid_.team = static_cast<int>(
        std::min<uint64_t>(kFinishThreads, std::bit_ceil<uint64_t>(ceil_div(splits * moments_->group, kFinishLoads))));
    workspace_bytes_ = pass.outer() * splits * pass.lanes() * 2 * sizeof(float);
  }

  const Module& module() const {  // NOLINT(modernize-use-nodiscard)
    return module_.get(device_, [&] { return program_; });
  }

  int device_;
  std::optional<graph::Moments> moments_;
  Program program_;
  PassGrid grid_{};
  PassSlots slots_;
  int64_t blocks_ = 0, shared_bytes_ = 0;
  size_t workspace_bytes_ = 0;
  LazyModule module_;
};

}  // namespace

std::unique_ptr<const WithProgram<graph::PassKernel>> make_pass_kernel(const graph::Pass& pass, int device,
                                                                       const Target& target) {
  return std::make_unique<const GeneratedPass>(pass, device, target);
}

}  // namespace tilefold::cuda
