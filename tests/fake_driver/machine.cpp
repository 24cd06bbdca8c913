#include "fake_driver/machine.hpp"

#include <cfenv>
#include <cstring>
#include <mutex>
#include <new>

namespace emulator {
namespace {

constexpr std::align_val_t kAlignment{256};
// Memory that nothing has written reads as NaNs.
constexpr char kPoison = static_cast<char>(0xff);
// Past this, fresh device memory is left untouched.
constexpr size_t kMostPoisonedBytes = size_t{16} << 20;

std::mutex allocating;
auto& allocations = *new std::map<u64, u64>;

u64 address_of(const void* data) { return reinterpret_cast<u64>(data); }

template <class T>
Range range_of(const std::vector<T>& v) {
  return {address_of(v.data()), address_of(v.data() + v.size())};
}

// Host memory with the alignment that device code expects of its own.
class Aligned {
 public:
  explicit Aligned(size_t bytes) : storage_(bytes + 1024, kPoison), bytes_(bytes) {}
  char* data() { return storage_.data() + (0 - address_of(storage_.data())) % 1024; }
  Range range() { return {address_of(data()), address_of(data()) + bytes_}; }

 private:
  std::vector<char> storage_;
  size_t bytes_;
};

}  // namespace

void* allocate(size_t bytes) {
  void* data = operator new(bytes, kAlignment, std::nothrow);
  if (data == nullptr) return nullptr;
  std::memset(data, kPoison, std::min(bytes, kMostPoisonedBytes));
  const std::lock_guard lock(allocating);
  allocations[address_of(data)] = address_of(data) + bytes;
  return data;
}

void release(void* data) {
  const std::lock_guard lock(allocating);
  allocations.erase(address_of(data));
  operator delete(data, kAlignment);
}

void Block::bring_forward(u64 address, u64 bytes) {
  auto known = std::ranges::find_if(ranges, [&](const Range& range) { return range.holds(address, bytes); });
  if (known == ranges.end()) {
    const std::lock_guard lock(allocating);
    auto found = allocations.upper_bound(address);
    if (found == allocations.begin() || !Range{(--found)->first, found->second}.holds(address, bytes))
      throw Fault("an access is outside every allocation");
    known = ranges.insert(known, {found->first, found->second});
  }
  std::iter_swap(known, ranges.begin());
}

Kernel::Kernel(std::string module, std::string_view entry)
    : module_(std::move(module)), code_(parse_entry(module_, entry)) {
  for (const Instruction& in : code_.instructions) {
    Step& step = steps_.emplace_back();
    if (in.target >= 0 || in.name() == "exit") continue;
    for (const auto kind : {memory_step, collective_step, matrix_step, float_step, integer_step}) {
      if (!step.run) step = kind(in);
    }
    if (!step.run) throw Fault("the emulator does not know " + std::string(in.text));
  }
}

// The state of a launch, which serves each of its blocks in turn.
class BlockRun {
 public:
  BlockRun(const Kernel& kernel, const Launch& launch)
      : kernel_(kernel),
        code_(kernel.code_),
        launch_(launch),
        dynamic_start_(kSharedStart + (code_.static_shared_bytes + 1023) / 1024 * 1024),
        frame_pitch_((code_.frame_bytes + 63) / 64 * 64),
        frames_(size_t{frame_pitch_} * launch.threads),
        parameters_(launch.parameters.size()),
        warps_((launch.threads + kLanes - 1) / kLanes),
        paths_(warps_.size()) {
    std::ranges::copy(launch.parameters, parameters_.data());
    block_.shared.resize(dynamic_start_ + launch.shared_bytes);
    block_.frames = frames_.range().begin;
    block_.ranges = {range_of(block_.shared), frames_.range(), parameters_.range()};
    for (const std::vector<u64>& global : code_.globals) block_.ranges.push_back(range_of(global));
  }

  void run(u32 x, u32 y) {
    thread_local std::vector<Lanes> registers;
    registers.resize(std::max(registers.size(), warps_.size() * code_.slots));
    std::ranges::fill(block_.shared, kPoison);
    block_.barriers = {};
    block_.live_threads = launch_.threads;
    for (size_t i = 0; i < warps_.size(); ++i) {
      Warp& warp = warps_[i] = {};
      warp.block = &block_, warp.registers = &registers[i * code_.slots], warp.index = static_cast<int>(i);
      warp.live = ~Mask{0} >> (kLanes - std::min<size_t>(kLanes, launch_.threads - i * kLanes));
      paths_[i] = {{0, warp.live}};
      start(warp, x, y);
    }
    // A wait that fails costs a few instructions, so rounds that all stay that short mean a deadlock.
    constexpr size_t kWaitInstructions = 16, kMostIdleRounds = 10000;
    for (size_t idle = 0; block_.live_threads > 0; ++idle) {
      for (size_t i = 0; i < warps_.size(); ++i) {
        if (take_turn(warps_[i], paths_[i]) > kWaitInstructions) idle = 0;
      }
      if (idle > kMostIdleRounds) throw Fault("the warps of a block wait for each other");
    }
  }

 private:
  // The lanes that stand at one instruction.
  struct Path {
    int next;
    Mask lanes;
  };

  void start(const Warp& warp, u32 x, u32 y) {
    const u64 first = u64{kLanes} * warp.index;
    // In the order of Preset::Base: the first lane's value, and the step to the next lane.
    const std::pair<u64, u64> bases[] = {{0, 0},
                                         {address_of(frames_.data()) + first * frame_pitch_, frame_pitch_},
                                         {address_of(parameters_.data()), 0},
                                         {dynamic_start_, 0},
                                         {first, 1},
                                         {0, 1},
                                         {x, 0},
                                         {y, 0},
                                         {launch_.threads, 0},
                                         {launch_.blocks_x, 0},
                                         {launch_.blocks_y, 0}};
    for (const Preset& preset : code_.presets) {
      const auto [base, step] = bases[preset.base];
      for (int l = 0; l < kLanes; ++l) warp[preset.slot][l] = preset.value + base + l * step;
    }
  }

  [[nodiscard]] bool is_complete(const Warp& warp, const Path& path) const {
    const int members = kernel_.steps_[path.next].members;
    if (members == Step::kAlone) return true;
    const Mask wanted = members < 0 ? ~Mask{0} : static_cast<Mask>(warp[members][std::countr_zero(path.lanes)]);
    return (wanted & warp.live & ~path.lanes) == 0;
  }

  static void join(std::vector<Path>& paths, Path path) {
    if (path.lanes == 0) return;
    const auto place = std::ranges::lower_bound(paths, path.next, {}, &Path::next);
    if (place != paths.end() && place->next == path.next) {
      place->lanes |= path.lanes;
    } else {
      paths.insert(place, path);
    }
  }

  // Runs a warp until it must wait, and counts its instructions. The earliest path goes first, so that paths meet.
  size_t take_turn(Warp& warp, std::vector<Path>& paths) {
    size_t count = 0;
    for (warp.yields = false; !warp.yields && !paths.empty(); ++count) {
      const auto place = std::ranges::find_if(paths, [&](const Path& path) { return is_complete(warp, path); });
      if (place == paths.end()) throw Fault("lanes wait for others that never come to " + text_at(paths[0].next));
      const auto [at, lanes] = *place;
      const Instruction& in = code_.instructions[at];
      Mask active = lanes;
      if (in.guard >= 0) {
        Mask set = 0;
        for (int l = 0; l < kLanes; ++l) set |= static_cast<Mask>(warp[in.guard][l] & 1) << l;
        active &= in.guard_negated ? ~set : set;
      }
      const Step& step = kernel_.steps_[at];
      try {
        if (step.run && active != 0) step.run(warp, active);
      } catch (const Fault& fault) {
        throw Fault(std::string(fault.what()) + " in " + text_at(at));
      }
      if (warp.awaited_phase) break;
      if (step.run && paths.size() == 1) {
        ++place->next;
        continue;
      }
      paths.erase(place);
      join(paths, {at + 1, step.run ? lanes : lanes & ~active});
      if (in.target >= 0) {
        join(paths, {in.target, active});
      } else if (!step.run) {
        warp.live &= ~active;
        block_.live_threads -= std::popcount(active);
      }
    }
    return count;
  }

  [[nodiscard]] std::string text_at(int at) const { return std::string(code_.instructions[at].text); }

  const Kernel& kernel_;
  const Code& code_;
  const Launch& launch_;
  u32 dynamic_start_, frame_pitch_;
  Aligned frames_, parameters_;
  Block block_;
  std::vector<Warp> warps_;
  std::vector<std::vector<Path>> paths_;
};

void Kernel::run(const Launch& launch) const {
  // The caller's thread may flush small numbers to zero, which a GPU's would not.
  std::fenv_t callers;
  std::fegetenv(&callers);
  std::fesetenv(FE_DFL_ENV);
  const std::unique_ptr<std::fenv_t, void (*)(std::fenv_t*)> restore(&callers,
                                                                     [](std::fenv_t* e) { std::fesetenv(e); });
  BlockRun block(*this, launch);
  for (u32 y = 0; y < launch.blocks_y; ++y) {
    for (u32 x = 0; x < launch.blocks_x; ++x) block.run(x, y);
  }
}

}  // namespace emulator
