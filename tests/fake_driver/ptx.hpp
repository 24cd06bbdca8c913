// A kernel's PTX as a list of instructions. Every operand is a slot of a warp's registers: constants, special
// registers and the addresses of variables get slots too, which are set when a block starts.
#pragma once

#include <deque>
#include <map>
#include <stdexcept>
#include <string>
#include <vector>

#include "fake_driver/numbers.hpp"

namespace emulator {

/// Code that the emulator does not know, or that would fault on a GPU.
struct Fault : std::runtime_error {
  using std::runtime_error::runtime_error;
};

struct Operand {
  std::vector<int> slots;  ///< one; a vector's; both of `a|b`; or an address's base, and then any coordinates
  i64 offset = 0;          ///< of an address
  bool negated = false;
};

struct Instruction {
  std::string_view text;
  std::vector<std::string_view> words;  ///< the opcode and its modifiers
  std::vector<Type> types;              ///< those words that name one
  std::vector<Operand> operands;
  int guard = -1, target = -1;  ///< the slot of `@p`, and where a branch leads
  bool guard_negated = false;

  [[nodiscard]] std::string_view name() const { return words[0]; }
  [[nodiscard]] bool has(std::string_view word) const { return std::ranges::count(words, word) > 0; }
  [[nodiscard]] int slot(size_t operand) const { return operands.at(operand).slots.at(0); }
  [[nodiscard]] Rounding rounding() const;
};

/// What a slot starts as: `value`, plus what `base` names.
struct Preset {
  enum Base { none, frame, parameters, dynamic_shared, thread, lane, block_x, block_y, threads, grid_x, grid_y };
  int slot;
  Base base;
  u64 value;
};

/// Hardware keeps the first kibibyte of shared memory for itself.
constexpr u32 kSharedStart = 1024;

struct Code {
  std::vector<Instruction> instructions;
  std::vector<Preset> presets;
  std::vector<std::pair<u32, u32>> parameters;  ///< the offset and the size of each
  std::deque<std::vector<u64>> globals;         ///< the memory of the module's variables
  int slots = 0;
  u32 frame_bytes = 0, static_shared_bytes = 0, most_threads = 1024;
};

/// The functions that the entry calls are inlined. The result refers to `module`, from which it strips the comments.
Code parse_entry(std::string& module, std::string_view entry);

}  // namespace emulator
