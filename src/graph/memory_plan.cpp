#include "graph/memory_plan.hpp"

#include <algorithm>

#include "core/integer.hpp"

namespace tilefold::graph {
namespace {

// The steps from the first that uses some memory to the last.
struct Life {
  int64_t bytes = 0;
  int first = kNone, last = kNone;
};

class Blocks {
 public:
  Blocks(const std::vector<Life>& lives, std::span<const int64_t> released, int steps) : in_use_(steps) {
    for (const Life& life : lives) {
      if (life.first != kNone) charge(life.first, life.last + 1, life.bytes);
    }
    for (size_t input = 0; input < released.size(); ++input) {
      if (lives[input].first != kNone) charge(lives[input].last + 1, steps, -released[input]);
    }
    if (steps > 0) peak_ = *std::max_element(in_use_.begin(), in_use_.end());
  }

  int add(const Life& life) {
    lives_.push_back(life);
    return static_cast<int>(lives_.size()) - 1;
  }

  /// The smallest idle block from `first` on that can be kept for this life within the peak, or else a new one.
  int reuse(const Life& life, int first) {
    int best = kNone;
    for (int id = first; id < static_cast<int>(lives_.size()); ++id) {
      const Life& block = lives_[id];
      if (block.last >= life.first || block.bytes < life.bytes || (best != kNone && block.bytes >= lives_[best].bytes))
        continue;
      if (has_room(block.last + 1, life.first, block.bytes) &&
          has_room(life.first, life.last + 1, block.bytes - life.bytes))
        best = id;
    }
    if (best == kNone) return add(life);
    Life& block = lives_[best];
    charge(block.last + 1, life.last + 1, block.bytes);
    charge(life.first, life.last + 1, -life.bytes);
    block.last = life.last;
    return best;
  }

  [[nodiscard]] const std::vector<Life>& lives() const { return lives_; }
  [[nodiscard]] int64_t peak() const { return peak_; }

 private:
  void charge(int begin, int end, int64_t bytes) {
    for (int step = begin; step < end; ++step) in_use_[step] += bytes;
  }
  [[nodiscard]] bool has_room(int begin, int end, int64_t bytes) const {
    return std::all_of(in_use_.begin() + begin, in_use_.begin() + end,
                       [&](int64_t used) { return used + bytes <= peak_; });
  }

  std::vector<int64_t> in_use_;
  int64_t peak_ = 0;
  std::vector<Life> lives_;
};

// The largest first, each at the lowest offset that is free for all of its life. Returns the arena's size.
int64_t lay_out(const std::vector<Life>& lives, std::vector<int> buffers, std::vector<MemoryPlan::Spot>& spots) {
  constexpr int64_t kAlignment = 128;
  std::stable_sort(buffers.begin(), buffers.end(), [&](int a, int b) { return lives[a].bytes > lives[b].bytes; });
  std::vector<int> by_offset;
  int64_t size = 0;
  for (const int buffer : buffers) {
    const Life& life = lives[buffer];
    int64_t& offset = spots[buffer].offset;
    for (const int other : by_offset) {
      if (lives[other].last < life.first || lives[other].first > life.last) continue;
      if (spots[other].offset >= offset + life.bytes) break;
      offset = std::max(offset, round_up(spots[other].offset + lives[other].bytes, kAlignment));
    }
    const auto later = [&](int other) { return spots[other].offset > offset; };
    by_offset.insert(std::find_if(by_offset.begin(), by_offset.end(), later), buffer);
    size = std::max(size, offset + life.bytes);
  }
  return size;
}

}  // namespace

MemoryPlan plan_memory(const Schedule& schedule, std::span<const int64_t> scratch_bytes, Pool pool,
                       std::span<const int64_t> released) {
  const int steps = static_cast<int>(schedule.steps.size()), buffers = static_cast<int>(schedule.buffer_bytes.size());
  const int fixed = schedule.inputs + static_cast<int>(schedule.outputs.size());
  std::vector<Life> lives;
  for (const int64_t bytes : schedule.buffer_bytes) lives.push_back({bytes});
  std::vector<int> by_start;
  for (int step = 0; step < steps; ++step) {
    std::vector<int> used = buffers_of(schedule.steps[step]);
    lives.push_back({scratch_bytes[step]});
    if (scratch_bytes[step] > 0) used.push_back(buffers + step);
    for (const int buffer : used) {
      if (lives[buffer].first == kNone && buffer >= fixed) by_start.push_back(buffer);
      if (lives[buffer].first == kNone) lives[buffer].first = step;
      lives[buffer].last = buffer >= schedule.inputs && buffer < fixed ? steps - 1 : step;
    }
  }

  Blocks blocks(lives, released, steps);
  MemoryPlan plan{
      {}, std::vector<MemoryPlan::Spot>(lives.size()), std::vector<MemoryPlan::Turn>(steps), 0, blocks.peak()};
  for (int buffer = 0; buffer < fixed; ++buffer) plan.buffers[buffer].block = blocks.add(lives[buffer]);
  if (pool == Pool::arena) {
    plan.arena_bytes = lay_out(lives, by_start, plan.buffers);
  } else {
    for (const int buffer : by_start) plan.buffers[buffer].block = blocks.reuse(lives[buffer], fixed);
  }
  for (int step = 0; step < steps; ++step) plan.turns[step].scratch = plan.buffers[buffers + step];
  plan.buffers.resize(buffers);
  for (const Life& life : blocks.lives()) {
    const int block = static_cast<int>(plan.block_bytes.size());
    plan.block_bytes.push_back(life.bytes);
    if (life.first == kNone) continue;
    if (block >= schedule.inputs) plan.turns[life.first].taken.push_back(block);
    if (block < schedule.inputs || block >= fixed) plan.turns[life.last].returned.push_back(block);
  }
  return plan;
}

}  // namespace tilefold::graph
