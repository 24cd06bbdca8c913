#include "graph/tiling/tile.hpp"

#include <algorithm>
#include <utility>

namespace tilefold::graph {
namespace {

// The corner of a volume that wraps has eight.
constexpr size_t kMostBoxes = 16;

Box hull(Box a, const Box& b) {
  for (int axis = 0; axis < a.first.size(); ++axis)
    a.set(axis, std::min(a.first[axis], b.first[axis]), std::max(a.end(axis), b.end(axis)));
  return a;
}

}  // namespace

void Demand::clear() {
  for (; earliest_ < windows_.graph().size(); ++earliest_) boxes_[earliest_].clear();
}

void Demand::ask(Id id, Box box) {
  std::vector<Box>& boxes = boxes_[id];
  earliest_ = std::min(earliest_, id);
  for (auto other = boxes.begin(); other != boxes.end();) {
    if (other->contains(box)) return;
    const Box both = hull(box, *other);
    if (4 * both.elements() > 5 * (box.elements() + other->elements()) && boxes.size() < kMostBoxes) {
      ++other;
    } else {
      box = both;
      boxes.erase(other);
      other = boxes.begin();
    }
  }
  boxes.push_back(box);
}

void Demand::pass_on(Id id) {
  for (Box& box : boxes_[id]) {
    windows_.widen(id, box);
    windows_.cut(id, box, piece_);
    for (const Part& read : piece_.reads) ask(read.node, read.box);
  }
}

int64_t Demand::elements(Id id) const {
  int64_t count = 0;
  for (const Box& box : boxes_[id]) count += box.elements();
  return count;
}

size_t Tile::holder(const Part& part) const {
  const std::vector<Box>& boxes = demand_.boxes(part.node);
  return std::ranges::find_if(boxes, [&](const Box& box) { return box.contains(part.box); }) - boxes.begin();
}

void Tile::sign(const Part& part) {
  const size_t which = holder(part);
  const Box& held = demand_.boxes(part.node)[which];
  signature_.insert(signature_.end(), {part.node, static_cast<int64_t>(which)});
  for (int axis = 0; axis < held.first.size(); ++axis)
    signature_.insert(signature_.end(), {part.box.first[axis] - held.first[axis], part.box.extent[axis]});
}

void Tile::trace(std::span<const Part> results) {
  results_.assign(results.begin(), results.end());
  demand_.clear(), sources_.clear(), signature_.clear();
  last_ = 0;
  for (const Part& result : results) demand_.ask(result.node, result.box), last_ = std::max(last_, result.node);
  for (Id id = last_; id >= demand_.earliest(); --id) {
    if (!stored_[id]) demand_.pass_on(id);
  }
  Piece piece;
  for (Id id = demand_.earliest(); id <= last_; ++id) {
    for (const Box& box : demand_.boxes(id)) {
      signature_.push_back(-1 - id);
      signature_.insert(signature_.end(), box.extent.begin(), box.extent.end());
      if (stored_[id]) {
        sources_.push_back({id, box});
        continue;
      }
      windows_.cut(id, box, piece);
      signature_.insert(signature_.end(), piece.numbers.begin(), piece.numbers.end());
      for (const Part& read : piece.reads) sign(read);
    }
  }
  signature_.push_back(-1);
  for (const Part& result : results) sign(result);
}

std::vector<Id> Tile::build(Graph& graph, const Source& source) const {
  std::vector<std::vector<Id>> made(last_ + 1);
  const auto slices = [&](const std::vector<Part>& parts) {
    std::vector<Id> ids;
    for (const Part& part : parts) {
      const size_t which = holder(part);
      const Box& held = demand_.boxes(part.node)[which];
      const Dims strides = dense_strides(held.extent);
      int64_t offset = 0;
      for (int axis = 0; axis < strides.size(); ++axis)
        offset += (part.box.first[axis] - held.first[axis]) * strides[axis];
      ids.push_back(graph.view(made[part.node][which], strides, part.box.extent, strides, offset));
    }
    return ids;
  };
  Piece piece;
  for (Id id = demand_.earliest(); id <= last_; ++id) {
    for (const Box& box : demand_.boxes(id)) {
      if (!stored_[id]) windows_.cut(id, box, piece);
      made[id].push_back(stored_[id] ? source(graph, {id, box})
                                     : windows_.build(graph, id, box, piece, slices(piece.reads)));
    }
  }
  return slices(results_);
}

}  // namespace tilefold::graph
