// These open-addressing hash tables grow and shrink with their contents.
//
// Probing is linear, and erasing shifts the following entries back, so churn leaves no tombstones.
// The capacity can be any number, not only a power of two, which keeps a growing table at least
// half full.
#pragma once

#include <algorithm>
#include <random>

#include "zeroed.hpp"

namespace kvatlas {

// Keys derive from prompts, which untrusted clients choose. Scrambling with a per-process secret
// keeps those clients from choosing the slots as well. The function is one-to-one, so its result
// can stand in for the key.
inline const u64 kScrambleSecret = u64{std::random_device{}()} << 32 | std::random_device{}();
inline u64 scramble(u64 x) {
  x = (x ^ kScrambleSecret) * 0x9E3779B97F4A7C15;
  return (x ^ x >> 32) * 0xD6E8FEB86659FD93;
}

// A Slot type must have `hash()`, whose high bits choose its position, and `empty()`, which must be
// true when the slot is all zeros.
template <class Slot>
class FlatTable {
 public:
  FlatTable() : slots_(kSmallest) {}

  size_t size() const { return size_; }
  size_t bytes() const { return slots_.bytes(); }

  FlatTable copy() const {
    FlatTable same;
    same.slots_ = Zeroed<Slot>(slots_.size());
    same.slots_.commit();
    std::copy(slots_.begin(), slots_.end(), same.slots_.begin());
    same.size_ = size_;
    return same;
  }

  // Prefetches two cache lines, since probing often runs on into the second.
  void prefetch(u64 hash) const {
    prefetch_line(&slots_[home(hash)]);
    prefetch_line(&slots_[std::min(home(hash) + 48 / sizeof(Slot), slots_.size() - 1)]);
  }

  // Returns the slot that `matches`, or else the empty slot where such an entry belongs.
  template <class Matches>
  Slot& probe(u64 hash, Matches matches) const {
    size_t i = home(hash);
    while (!slots_[i].empty() && !matches(slots_[i])) i = next(i);
    return slots_[i];
  }

  // Makes room for `more` calls of `fill`. Returns whether the slots moved.
  bool reserve(size_t more) {
    const bool crowded = (size_ + more) * 4 > slots_.size() * 3;
    if (crowded) rebuild((size_ + more) * 2);
    return crowded;
  }

  // Prepares for the next rebuild while many entries are being added. As the table nears its limit,
  // each call commits a little more of the next array's memory, so that the rebuild takes less than
  // half as long. Without `growing`, the call frees that array.
  void anticipate(bool growing) {
    const size_t from = slots_.size() / 100 * 72, to = slots_.size() / 100 * 74;
    if (!growing || bytes() < (1 << 20) || size_ <= from) {
      next_ = {};
      return;
    }
    if (next_.size() == 0) next_ = Zeroed<Slot>(slots_.size() / 2 * 3);
    next_.commit(next_.bytes() / (to - from) * (size_ - from));
  }

  // Replaces each entry with `change(entry)`, and drops the entries that become empty.
  template <class Change>
  void filter(Change change) {
    for (Slot& slot : slots_) {
      if (!slot.empty()) size_ -= (slot = change(slot)).empty();
    }
    rebuild(size_ * 2);
  }

  void fill(Slot& empty, Slot value) {
    empty = value;
    ++size_;
  }

  void erase(Slot& slot) {
    size_t hole = static_cast<size_t>(&slot - slots_.begin());
    for (size_t i = next(hole); !slots_[i].empty(); i = next(i)) {
      // Unsigned differences order the slots cyclically, backwards from i.
      if (i - home(slots_[i].hash()) >= i - hole) {
        slots_[hole] = slots_[i];
        hole = i;
      }
    }
    slots_[hole] = Slot{};
    --size_;
  }

  // Gives memory back once most of the table is empty. Slots may move.
  void trim() {
    if (slots_.size() > kSmallest && size_ * 8 < slots_.size()) rebuild(size_ * 2);
  }

 private:
  static constexpr size_t kSmallest = 8;

  size_t home(u64 hash) const { return static_cast<size_t>(u128{hash} * slots_.size() >> 64); }
  size_t next(size_t i) const { return i + 1 == slots_.size() ? 0 : i + 1; }

  void rebuild(size_t capacity) {
    Zeroed<Slot> old = std::exchange(next_, {});
    if (old.size() * 8 < capacity * 7 || old.size() > capacity * 2 || old.size() < kSmallest) {
      old = Zeroed<Slot>(std::max(capacity, kSmallest));
    }
    old.commit();
    std::swap(old, slots_);
    for (const Slot& slot : old) {
      if (!slot.empty()) probe(slot.hash(), [](const Slot&) { return false; }) = slot;
    }
  }

  Zeroed<Slot> slots_, next_;
  size_t size_ = 0;
};

// WordMap maps 64-bit keys to 64-bit values. An absent key reads as zero, and zero is never stored.
class WordMap {
 public:
  bool empty() const { return table_.size() == 0; }
  size_t bytes() const { return table_.bytes(); }
  void prefetch(u64 key) const { table_.prefetch(scramble(key)); }
  size_t size() const { return table_.size(); }
  void trim() { table_.trim(); }
  void anticipate(bool growing) { table_.anticipate(growing); }
  void clear_bits(u64 bits) {
    table_.filter([bits](Slot slot) { return Slot{slot.id, slot.value & ~bits}; });
  }

  WordMap copy() const {
    WordMap same;
    same.table_ = table_.copy();
    return same;
  }

  u64 get(u64 key) const { return find(scramble(key)).value; }

  // Replaces the value v by change(v), and returns v.
  template <class Change>
  u64 update(u64 key, Change change) {
    const u64 id = scramble(key);
    Slot* slot = &find(id);
    const u64 before = slot->value, after = change(before);
    if (before != 0 && after != 0) {
      slot->value = after;
    } else if (before != 0) {
      table_.erase(*slot);
    } else if (after != 0) {
      if (table_.reserve(1)) slot = &find(id);
      table_.fill(*slot, {id, after});
    }
    return before;
  }

 private:
  struct Slot {
    u64 id, value;
    u64 hash() const { return id; }
    bool empty() const { return value == 0; }
  };

  Slot& find(u64 id) const {
    return table_.probe(id, [id](const Slot& slot) { return slot.id == id; });
  }

  FlatTable<Slot> table_;
};

}  // namespace kvatlas
