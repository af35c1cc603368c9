// Blocks stores one holder's blocks, and finds each by the engine's label for it.
//
// The blocks lie in a `BlockArray`, and a hash table maps each label to its place. A ghost is a
// parent that is not held, but keeps its place for as long as it has children. A ghost has no
// parent of its own, so there are never more ghosts than held blocks.
//
// Invariants:
//   - The hash table has exactly the places that are in use.
//   - A block's `children`, plus its count in `more_children_`, is the number of its children and
//     pins. That count is zero unless `children` is at its limit.
//   - Only held blocks have extras.
#pragma once

#include "block_array.hpp"

namespace kvatlas {

class Blocks {
 public:
  size_t size() const { return held_; }
  size_t bytes() const { return places_.bytes() + array_.bytes() + more_children_.bytes(); }
  // Returns whether every held block's whole prefix is sure to be held too.
  bool gapless() const { return places_.size() == held_ && !rekeyed_; }

  const Block& operator[](Place place) const { return array_[place]; }
  BlockArray& array() { return array_; }
  const BlockArray& array() const { return array_; }

  // Call these three in this order, each some time after the one before.
  void prefetch(u64 label) const { places_.prefetch(Id(label).tag); }
  void prefetch_overflow(u64 label) const { places_.prefetch_overflow(Id(label).tag); }
  Place prefetch_block(u64 label) const {
    const Place* place = places_.find(Id(label).tag, [](Place) { return true; }).value;
    if (!place) return 0;
    prefetch_line(&array_[*place]);
    return *place;
  }

  // Returns the place of a held block, or 0 if there is none. Places are valid until the next
  // `reserve` or `tidy`.
  Place find(u64 label, Place likely = 0) const {
    if (likely != 0 && array_[likely].label == label && array_[likely].copies != 0) return likely;
    const Place* place = probe(label).value;
    return place && array_[*place].copies != 0 ? *place : 0;
  }

  // Makes room for `more` calls of `find_or_add`.
  void reserve(size_t more) {
    tidy(more, more);
    array_.reserve(more);
  }

  // Returns the label's place. A new block is a ghost, which the caller must `hold` or `pin`.
  Place find_or_add(u64 label) {
    const auto found = probe(label);
    if (found.value) return *found.value;
    const Place place = array_.allocate();
    array_.edit(place) = Block{label, 0, 0, 0, 0, 0};
    places_.add(found, place);
    return place;
  }

  // Makes the block a single copy with this parent, hash and key, whatever it held before.
  void hold(Place place, Place parent, u64 hash, u64 key) {
    Block& block = array_.edit(place);
    rekeyed_ |= block.children != 0 && block.key != key;
    held_ += block.copies == 0;
    const Place former = parent_of(array_, block);
    block.hash = hash;
    block.key = key;
    block.parent = parent;
    block.copies = 1;
    pin(parent);
    unpin(former);
  }

  void add_copies(Place place, u32 more) {
    Block& block = array_.edit(place);
    block.set_copies(u64{block.copies} + more);
  }

  // Removes one copy of a held block, and returns whether that was the last.
  bool remove_copy(Place place) {
    Block& block = array_.edit(place);
    if (--block.copies != 0) return false;
    --held_;
    if (array_.has_extras()) array_.set_extras(place, {});
    const Place parent = parent_of(array_, block);
    block.parent = 0;
    // A block that a faulty engine made its own parent has a child, and is freed by `unpin`.
    if (block.children == 0) free(place);
    unpin(parent);
    return true;
  }

  // Keeps a place from being freed. A pin counts as a child.
  void pin(Place place) {
    if (place == 0) return;
    Block& block = array_.edit(place);
    if (block.children == Block::kMostChildren) {
      more_children_.increment(block.label);
    } else {
      ++block.children;
    }
  }

  void unpin(Place place) {
    if (place == 0) return;
    Block& block = array_.edit(place);
    if (block.children == Block::kMostChildren && more_children_.decrement(block.label)) return;
    // Reading `copies` after the write to its neighbouring bits would stall the CPU.
    const bool is_ghost = block.copies == 0;
    if (--block.children == 0 && is_ghost) free(place);
  }

  // Calls `visit` with the place of each held block, for as long as it returns true.
  template <class Visit>
  void scan(Visit visit) const {
    const Extent extent = array_.extent();
    for (size_t number = 0; number < extent.size(); ++number) {
      if (array_[extent[number]].copies != 0 && !visit(extent[number])) return;
    }
  }

  // FlatTable describes these two methods.
  bool tidy(size_t changes, size_t coming = 0) {
    bool busy = places_.tidy(changes, coming);
    busy |= more_children_.tidy(changes);
    busy |= array_.tidy(
        changes, [this](Place from, Place to) { *entry_of(array_[to].label, from).value = to; });
    return busy;
  }
  bool release_part() { return release_parts(places_, more_children_, array_); }

 private:
  using Found = FlatTable<Place>::Found;

  Found probe(u64 label) const {
    return places_.find(Id(label).tag, [&](Place place) { return array_[place].label == label; });
  }
  Found entry_of(u64 label, Place place) const {
    return places_.find(Id(label).tag, [place](Place other) { return other == place; });
  }

  void free(Place place) {
    places_.erase(entry_of(array_[place].label, place));
    array_.free(place);
  }

  FlatTable<Place> places_;
  BlockArray array_;
  // This maps a label to the number of its children that the block itself cannot count.
  WordMap more_children_;
  size_t held_ = 0;
  // This is set once a label with children has changed its key.
  bool rekeyed_ = false;
};

}  // namespace kvatlas
