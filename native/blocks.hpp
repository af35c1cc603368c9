// Blocks stores one holder's blocks, and finds each by the engine's label for it.
//
// The blocks lie in one array, and a hash table of 8-byte slots points into that array. A ghost is
// a parent that is not held, but keeps its place in the array for as long as it has children. A
// ghost has no parent of its own, so there are never more ghosts than held blocks.
#pragma once

#include <stdexcept>

#include "flat.hpp"

namespace kvatlas {

// A place is an index into the array, counted from 1. Place 0 means no block.
using Place = u32;

#pragma pack(push, 4)
struct Block {
  u64 label, hash, key;
  // In a free place, this is the next free place.
  Place parent;
  u32 children;
  // This is 0 in a ghost and in a free place.
  u32 copies;
};
#pragma pack(pop)

class Blocks {
 public:
  size_t size() const { return held_; }
  size_t bytes() const { return slots_.bytes() + used_ * sizeof(Block); }
  // Returns whether every held block's whole prefix is sure to be held too.
  bool gapless() const { return slots_.size() == held_ && !rekeyed_; }

  Block& operator[](Place place) const { return blocks_[place - 1]; }

  void prefetch(u64 label) const { slots_.prefetch(scramble(label)); }

  // Prefetches the block itself. Call this some time after `prefetch`, which fetches only its slot.
  void prefetch_block(u64 label) const {
    const Slot wanted{tag(label), 0};
    const Slot& slot = slots_.probe(wanted.hash(), [&](Slot s) { return s.tag == wanted.tag; });
    if (slot.empty()) return;
    prefetch_line(&(*this)[slot.place].label);
    prefetch_line(&(*this)[slot.place].copies);
  }

  // Returns the place of a held block, or 0 if there is none. Places are valid until the next
  // `trim`.
  Place find(u64 label) const {
    const Place place = probe(label).place;
    return place != 0 && (*this)[place].copies != 0 ? place : 0;
  }

  // Makes room for `more` calls of `find_or_add`.
  void reserve(size_t more) {
    const size_t needed = slots_.size() + more;
    if (needed > INT32_MAX) throw std::length_error("too many blocks for one holder");
    slots_.reserve(more);
    // The extra room takes no memory until it is touched.
    if (needed > blocks_.size()) blocks_.grow(2 * needed);
  }

  // Returns the label's place. A new block is a ghost, which the caller must `hold` or `pin`.
  Place find_or_add(u64 label) {
    Slot& slot = probe(label);
    if (slot.empty()) {
      const Place place = free_ != 0 ? free_ : ++used_;
      if (free_ != 0) free_ = (*this)[place].parent;
      (*this)[place] = Block{label, 0, 0, 0, 0, 0};
      slots_.fill(slot, {tag(label), place});
    }
    return slot.place;
  }

  // Makes the block a single copy with this parent, hash and key, whatever it held before.
  void hold(Place place, Place parent, u64 hash, u64 key) {
    Block& block = (*this)[place];
    rekeyed_ |= block.children != 0 && block.key != key;
    held_ += block.copies == 0;
    const Place former = block.parent;
    block = Block{block.label, hash, key, parent, block.children, 1};
    pin(parent);
    unpin(former);
  }

  void release(Place place) {
    Block& block = (*this)[place];
    --held_;
    block.copies = 0;
    // The pin is needed because a faulty engine may have made the block its own parent.
    pin(place);
    unpin(std::exchange(block.parent, 0));
    unpin(place);
  }

  // Keeps a place from being freed. A pin counts as a child.
  void pin(Place place) {
    if (place != 0) ++(*this)[place].children;
  }

  void unpin(Place place) {
    if (place == 0 || --(*this)[place].children != 0 || (*this)[place].copies != 0) return;
    slots_.erase(probe((*this)[place].label));
    (*this)[place].parent = std::exchange(free_, place);
  }

  // Gives memory back once most places are free.
  void trim() {
    if (used_ < 64 || slots_.size() * 4 > used_) return;
    Blocks compact;
    compact.reserve(slots_.size());
    for (Place place = 1; place <= used_; ++place) {
      Block block = (*this)[place];
      if (block.copies == 0 && block.children == 0) continue;
      if (block.parent != 0) block.parent = compact.find_or_add((*this)[block.parent].label);
      compact[compact.find_or_add(block.label)] = block;
    }
    compact.held_ = held_;
    compact.rekeyed_ = rekeyed_;
    *this = std::move(compact);
  }

  template <class Visit>
  void for_each(Visit visit) const {
    for (Place place = 1; place <= used_; ++place) {
      if ((*this)[place].copies != 0) visit(place);
    }
  }

  // Returns the whole array. Free places in it have no copies, like ghosts.
  const Block* begin() const { return blocks_.begin(); }
  size_t places() const { return used_; }

  void anticipate(bool growing) { slots_.anticipate(growing); }

 private:
  struct Slot {
    // This is the high half of the scrambled label.
    u32 tag;
    Place place;
    u64 hash() const { return u64{tag} << 32; }
    bool empty() const { return place == 0; }
  };

  static u32 tag(u64 label) { return static_cast<u32>(scramble(label) >> 32); }

  Slot& probe(u64 label) const {
    const Slot wanted{tag(label), 0};
    return slots_.probe(wanted.hash(), [&](const Slot& slot) {
      return slot.tag == wanted.tag && (*this)[slot.place].label == label;
    });
  }

  FlatTable<Slot> slots_;
  Zeroed<Block> blocks_;
  size_t held_ = 0;
  // This is the highest place handed out so far.
  Place used_ = 0;
  // This is the place that was freed last.
  Place free_ = 0;
  // This is set once a label with children has changed its key.
  bool rekeyed_ = false;
};

}  // namespace kvatlas
