// The loads and stores of tilefold/tile.hpp, after its checks. The staged algorithm moves all its tiles with these, and
// has them apply its activations on the way.
#pragma once

#include "core/problem.hpp"
#include "cpu/microkernels/contract.hpp"
#include "tilefold/tile.hpp"

namespace tilefold::cpu {

using InputTile = tile::View<tile::Level::input>;
using AccumulatorTile = tile::View<tile::Level::accumulator>;

struct TileSource {
  Operand operand;
  const void* data = nullptr;
};

/// Reshapes the tile, which throws if the window exceeds its capacity.
void load_tile(const Microkernels& isa, InputTile& tile, const TileSource& from, const tile::Window& window,
               bool weights = false, const Activation& activation = {});

/// For a float accumulator and a floating-point tensor of at most 32 bits. The residual has that tensor's `block`.
struct TileEpilogue {
  TileSource residual{};
  float scale = 1;
  Activation activation{};
};

void store_tile(const Microkernels& isa, const Operand& to, void* data, const AccumulatorTile& tile,
                const tile::Placement& placement, const TileEpilogue& epilogue = {});

}  // namespace tilefold::cpu
