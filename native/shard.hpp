// A shard maps a key to one word, which has a bit for each of up to 64 holders.
//
// Most keys have a single holder, so a key's entry has only the number of that holder's bit. The
// words of the other keys are in a second map.
//
// A bit is free, live or retired. A retired bit belonged to a holder that was cleared or dropped.
// It is left out of every word at once, and becomes free when it has been removed from all keys.
//
// Invariants:
//   - A key is in `shared_` exactly while it has several bits. Its entry then says `kSeveral`.
//   - No key has a free bit.
#pragma once

#include "flat.hpp"

namespace kvatlas {

class Shard {
 public:
  static constexpr size_t kBits = 64;

  // Returns the live bits that the key has.
  u64 get(u64 key) const {
    const Entry* entry = find(key).value;
    if (!entry) return 0;
    return (entry->bit == kSeveral ? shared_.get(key) : word(entry->bit)) & live_;
  }
  bool has(u64 key, size_t bit) const { return (get(key) & word(bit)) != 0; }

  // Gives the key a bit, and returns whether it lacked that bit.
  bool add(u64 key, size_t bit) {
    const auto found = find(key);
    if (!found.value) {
      keys_.add(found, {Id(key).rest, static_cast<u8>(bit)});
      return true;
    }
    const u8 former = found.value->bit;
    if (former == bit) return false;
    const u64 added = word(bit) | (former == kSeveral ? 0 : word(former));
    const u64 before = shared_.update(key, [added](u64 bits) { return bits | added; });
    found.value->bit = kSeveral;
    return (before & word(bit)) == 0;
  }

  // Takes a bit from the key, if the key has it.
  void remove(u64 key, size_t bit) {
    const auto found = find(key);
    if (!found.value) return;
    if (found.value->bit == bit) {
      keys_.erase(found);
    } else if (found.value->bit == kSeveral) {
      shared_.update(key, [&](u64 bits) {
        bits &= ~word(bit);
        if ((bits & (bits - 1)) != 0) return bits;
        found.value->bit = static_cast<u8>(__builtin_ctzll(bits));
        return u64{0};
      });
    }
  }

  bool has_live_bit() const { return live_ != 0; }
  bool has_free_bit() const { return ~(live_ | retired_) != 0; }
  // Makes the lowest free bit live, and returns its number.
  size_t take_bit() {
    const auto bit = static_cast<size_t>(__builtin_ctzll(~(live_ | retired_)));
    live_ |= word(bit);
    return bit;
  }
  void retire_bit(size_t bit) {
    live_ &= ~word(bit);
    retired_ |= word(bit);
  }
  void free_bit(size_t bit) { retired_ &= ~word(bit); }

  // FlatTable describes the following methods.
  void prefetch(u64 key) const {
    keys_.prefetch(Id(key).tag);
    if (shared_.size() > kCached) shared_.prefetch(key);
  }
  void prefetch_overflow(u64 key) const { keys_.prefetch_overflow(Id(key).tag); }
  bool tidy(size_t changes, size_t coming = 0) {
    const bool busy = keys_.tidy(changes, coming);
    return shared_.tidy(changes) || busy;
  }
  size_t bytes() const { return keys_.bytes() + shared_.bytes(); }

 private:
  static constexpr u8 kSeveral = kBits;
  // A map with so few keys is likely to be in the CPU's caches already.
  static constexpr size_t kCached = 4096;

#pragma pack(push, 1)
  struct Entry {
    u32 rest;
    u8 bit;
  };
#pragma pack(pop)

  static u64 word(size_t bit) { return u64{1} << bit; }

  FlatTable<Entry>::Found find(u64 key) const {
    const Id id(key);
    return keys_.find(id.tag, [id](const Entry& entry) { return entry.rest == id.rest; });
  }

  FlatTable<Entry> keys_;
  WordMap shared_;
  u64 live_ = 0, retired_ = 0;
};

}  // namespace kvatlas
