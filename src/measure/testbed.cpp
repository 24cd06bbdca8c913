#include "measure/testbed.hpp"

#include <algorithm>
#include <thread>

#include "core/integer.hpp"
#include "core/side_by_side.hpp"
#include "dispatch/backends.hpp"
#include "measure/measuring.hpp"

namespace tilefold {

using namespace measuring;

void try_side_by_side(size_t count, const std::function<void(size_t)>& task) {
  side_by_side(count, std::max(std::thread::hardware_concurrency(), 1U), [&](size_t i) {
    try {
      task(i);
    } catch (const std::exception&) {
      return;
    }
  });
}

void compile_together(std::span<const Entrant> entrants) {
  try_side_by_side(entrants.size(), [&](size_t i) { entrants[i].compile(); });
}

Testbed::Testbed(Scene scene, const Context& context)
    : scene_(std::move(scene)), context_(complete({.executor = context.executor}, scene_.device)) {
  int64_t set_bytes = 0, parameter_bytes = 0;
  for (const std::optional<Slot>& slot : scene_.slots) {
    if (slot) (slot->parameter ? parameter_bytes : set_bytes) += slot_bytes(slot->desc);
  }
  if (scene_.device.kind == DeviceKind::cuda) sets_ = std::min(ceil_div(kColdBytes, set_bytes), kMostLaunches);
  held_bytes_ = set_bytes * sets_ + parameter_bytes;
  check_fits(scene_.device, held_bytes_);

  std::array<Bytes, kSlots> blocks;
  Addresses starts{};
  for (size_t i = 0; i < kSlots; ++i) {
    const std::optional<Slot>& slot = scene_.slots[i];
    if (!slot) continue;
    const int64_t copies = slot->parameter ? 1 : sets_;
    if (slot->written) {
      memory_[i] = Memory(scene_.device, slot_bytes(slot->desc) * copies);
      continue;
    }
    ConstTensorView view(nullptr, slot->desc);
    blocks[i] = randomise(view, memory_[i], copies, i + 1, slot->scale, slot->centre);
    starts[i] = blocks[i].data();
  }
  expected_ = scene_.expect(starts);
}

Addresses Testbed::addresses_of_set(int64_t set) const {
  Addresses at{};
  for (size_t i = 0; i < kSlots; ++i) {
    const std::optional<Slot>& slot = scene_.slots[i];
    if (slot) at[i] = static_cast<char*>(memory_[i].data()) + (slot->parameter ? 0 : set * slot_bytes(slot->desc));
  }
  return at;
}

Measurement Testbed::measure(const Entrant& entrant, double budget_seconds) const {
  const Device device = scene_.device;
  const size_t packed_bytes = entrant.info.packed_bytes, workspace_bytes = entrant.info.workspace_bytes;
  check_fits(device, held_bytes_ + packed_bytes + workspace_bytes);
  const Memory packed = Memory::lasting(device, packed_bytes);
  const Memory workspace =
      device.kind == DeviceKind::cpu ? Memory::scratch(device, workspace_bytes, {}) : Memory(device, workspace_bytes);
  const auto first_of = [&](size_t slot) { return TensorView(memory_[slot].data(), scene_.slots[slot].value().desc); };
  poison(device, packed.buffer());
  poison(device, workspace.buffer());
  for (const Expectation& expectation : expected_) {
    const TensorView output = first_of(expectation.slot);
    poison(device, {output.data, static_cast<size_t>(slot_bytes(output))});
  }
  std::vector<Addresses> sets(sets_);
  for (int64_t set = 0; set < sets_; ++set) sets[set] = addresses_of_set(set);
  const auto launch_of = [&](const Entrant::Step& step) -> Launch {
    return [&](int64_t set, const Context& context) { step(sets[set], packed.buffer(), workspace.buffer(), context); };
  };

  // On CUDA these go on the default stream, as do the copies before and after them.
  if (entrant.pack) launch_of(entrant.pack)(0, context_);
  launch_of(entrant.run)(0, context_);
  Measurement result;
  for (const auto& [slot, precision, samples] : expected_) {
    const ConstTensorView output = first_of(slot);
    const auto deviation = reference::compare(samples, [&](int64_t offset) { return fetch_element(output, offset); });
    deviation.require_within(precision);
    if (slot == expected_[0].slot) result.deviation = deviation;
  }
  if (budget_seconds == 0) return result;

  result.seconds = time_launches(device, launch_of(entrant.run), sets_, context_, budget_seconds);
  if (entrant.pack)
    result.pack_seconds = time_launches(device, launch_of(entrant.pack), 1, context_, budget_seconds / 20);
  return result;
}

}  // namespace tilefold
