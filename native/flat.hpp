// FlatTable is a hash table that grows and shrinks in steps, so that no call waits for a rebuild.
//
// An entry is a 32-bit tag and a value. Entries lie in buckets of two cache lines, and one
// comparison checks all of a bucket's tags. The tag chooses the entry's home bucket, and a higher
// tag never has a lower home. The entry lies in the first bucket from there on that had room.
//
// A rebuild therefore moves the entries in the order of their tags, from the old array to the new.
// The new array takes its memory from the front while the old one gives its memory back, and a
// lookup needs to search only one of the two.
//
// Invariants:
//   - Every bucket from an entry's home up to, but not including, its own bucket is full.
//   - An array's last bucket is never full, so a search ends without wrapping around.
//   - An entry is in the new array exactly if its tag is below `boundary_`.
#pragma once

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include <algorithm>
#include <random>

#include "zeroed.hpp"

namespace kvatlas {

// Keys derive from prompts, which untrusted clients choose. Scrambling with a per-process secret
// keeps those clients from choosing the buckets as well. The function is one-to-one, so its result
// can stand in for the key.
inline const u64 kScrambleSecret = u64{std::random_device{}()} << 32 | std::random_device{}();
inline u64 scramble(u64 x) {
  x = (x ^ kScrambleSecret) * 0x9E3779B97F4A7C15;
  return (x ^ x >> 32) * 0xD6E8FEB86659FD93;
}

// This is a scrambled key in two halves. A table that keeps `rest` in its values has the whole key.
struct Id {
  explicit Id(u64 key)
      : tag(static_cast<u32>(scramble(key) >> 32)), rest(static_cast<u32>(scramble(key))) {}
  u32 tag, rest;
};

template <class Value>
class FlatTable {
  static constexpr size_t kSlots = 126 / (sizeof(u32) + sizeof(Value));

  struct alignas(64) Bucket {
    u32 tags[kSlots];
    // The entries are in the first `count` slots.
    u16 count;
    Value values[kSlots];

    bool full() const { return count == kSlots; }
    void append(u32 tag, Value value) {
      const size_t slot = count++;
      tags[slot] = tag;
      values[slot] = value;
    }

    // Returns a bit for each entry whose tag is from `lowest` to `highest`.
    u32 with_tags(u32 lowest, u32 highest) const {
      u32 bits = 0;
#ifdef __SSE2__
      // SSE2 compares only signed numbers, so both sides of the comparison get their sign flipped.
      const __m128i start = _mm_set1_epi32(static_cast<int>(lowest ^ 0x80000000));
      const __m128i width = _mm_set1_epi32(static_cast<int>((highest - lowest) ^ 0x80000000));
      const auto outside = [&](size_t quarter) {
        const __m128i four = reinterpret_cast<const __m128i*>(this)[quarter];
        return _mm_cmpgt_epi32(_mm_sub_epi32(four, start), width);
      };
      bits = ~static_cast<u32>(_mm_movemask_epi8(_mm_packs_epi16(
          _mm_packs_epi32(outside(0), outside(1)), _mm_packs_epi32(outside(2), outside(3)))));
#else
      for (size_t slot = 0; slot < kSlots; ++slot) {
        bits |= u32{tags[slot] - lowest <= highest - lowest} << slot;
      }
#endif
      return bits & ((u32{1} << count) - 1);
    }
  };
  static_assert(sizeof(Bucket) == 128 && kSlots <= 16);

  struct Array {
    Array() = default;
    // The buckets after the homes take the overflow of the last homes.
    explicit Array(size_t home_count) : buckets(home_count + home_count / 256), homes(home_count) {
      buckets.use_huge_pages();
    }

    size_t home(u32 tag) const { return static_cast<size_t>(u64{tag} * homes >> 32); }
    // Returns the highest tag whose home is this bucket or an earlier one.
    u32 last_tag(size_t bucket) const {
      return static_cast<u32>(((u64{std::min(bucket + 1, homes)} << 32) - 1) / homes);
    }

    void append(size_t bucket, u32 tag, Value value) {
      if (bucket + 1 == buckets.size() && buckets[bucket].count == kSlots - 1) {
        buckets.grow(buckets.size() + 1);
      }
      buckets[bucket].append(tag, value);
    }

    Zeroed<Bucket> buckets;
    size_t homes = 0;
  };

 public:
  // This is the result of a search, which is valid until the table changes.
  struct Found {
    // This is null if no entry matched. `bucket` is then where such an entry belongs.
    Value* value;
    u32 tag;
    size_t bucket;
  };

  size_t size() const { return size_; }
  size_t bytes() const { return old_.buckets.bytes() + new_.buckets.bytes(); }

  void prefetch(u32 tag) const {
    const Array& array = array_of(tag);
    prefetch_bucket(&array.buckets[array.home(tag)]);
  }

  // Prefetches the next bucket if the home is full. Call this some time after `prefetch`.
  void prefetch_overflow(u32 tag) const {
    const Array& array = array_of(tag);
    const Bucket* home = &array.buckets[array.home(tag)];
    const size_t step = home->full();
    prefetch_bucket(home + step);
    prefetch_bucket(home + 2 * step);
  }

  // Searches for the entry that has this tag, and whose value `matches`.
  template <class Matches>
  Found find(u32 tag, Matches matches) const {
    const Array& array = array_of(tag);
    for (size_t at = array.home(tag);; ++at) {
      Bucket& bucket = array.buckets[at];
      for (u32 bits = bucket.with_tags(tag, tag); bits != 0; bits &= bits - 1) {
        Value& value = bucket.values[__builtin_ctz(bits)];
        if (matches(value)) return {&value, tag, at};
      }
      if (!bucket.full()) return {nullptr, tag, at};
    }
  }

  // Adds the entry that a search has not found. Unless `tidy` was told of it, searches slow down.
  void add(const Found& missing, Value value) {
    array_of(missing.tag).append(missing.bucket, missing.tag, value);
    ++size_;
  }

  void erase(const Found& found) {
    const Array& array = array_of(found.tag);
    Bucket& bucket = array.buckets[found.bucket];
    const bool was_full = bucket.full();
    take(bucket, static_cast<size_t>(found.value - bucket.values));
    if (was_full) refill(array, found.bucket);
    --size_;
  }

  // Starts or continues a rebuild, if the table needs one, and returns whether it does. The work is
  // in proportion to `changes`. Call this before adding up to `coming` entries, and after erasing.
  bool tidy(size_t changes, size_t coming = 0) {
    if (!rebuilding() && fits(size_ + coming)) return false;
    rebuild(changes, coming);
    return true;
  }

  // Frees the next part of a table that is no longer needed, and returns whether more is left.
  bool release_part() { return release_parts(old_.buckets, new_.buckets); }

 private:
  // A rebuild leaves the table `kRebuilt` full, and starts above `kFullest` or below `kEmptiest`.
  // All three are percentages.
  static constexpr size_t kRebuilt = 65, kFullest = 85, kEmptiest = 25;
  // A table with this many buckets does not shrink, so that short-lived entries cause no rebuilds.
  static constexpr size_t kSmall = 32;
  // A rebuild moves this many buckets for each change, so the table fills by at most 5% meanwhile.
  static constexpr size_t kBucketsPerChange = 3;

  static void prefetch_bucket(const Bucket* bucket) {
    prefetch_line(bucket);
    prefetch_line(reinterpret_cast<const u8*>(bucket) + 64);
  }

  static void take(Bucket& bucket, size_t slot) {
    const size_t last = --bucket.count;
    bucket.tags[slot] = bucket.tags[last];
    bucket.values[slot] = bucket.values[last];
  }

  // Restores the first invariant after a full bucket has lost an entry, by moving entries back.
  static void refill(const Array& array, size_t hole) {
    for (size_t at = hole + 1;; ++at) {
      Bucket& bucket = array.buckets[at];
      const bool was_full = bucket.full();
      if (const u32 displaced = bucket.with_tags(0, array.last_tag(hole))) {
        const auto slot = static_cast<size_t>(__builtin_ctz(displaced));
        array.buckets[hole].append(bucket.tags[slot], bucket.values[slot]);
        take(bucket, slot);
        hole = at;
      }
      if (!was_full) return;
    }
  }

  const Array& array_of(u32 tag) const { return tag < boundary_ ? new_ : old_; }
  Array& array_of(u32 tag) { return tag < boundary_ ? new_ : old_; }
  bool rebuilding() const { return new_.homes != 0; }

  bool fits(size_t entries) const {
    const size_t slots = old_.homes * kSlots;
    if (entries * 100 > slots * kFullest) return false;
    return entries * 100 >= slots * kEmptiest || old_.homes <= kSmall;
  }

  [[gnu::noinline]] void rebuild(size_t changes, size_t coming) {
    const size_t buckets = changes * kBucketsPerChange;
    if (rebuilding()) move_buckets(buckets);
    if (rebuilding() || fits(size_ + coming)) return;
    new_ = Array((size_ + coming) * 100 / (kSlots * kRebuilt) + 1);
    move_buckets(buckets);
  }

  // Moves at least `count` buckets to the new array, or all that are left.
  void move_buckets(size_t count) {
    const size_t stop = std::min(moved_ + count, old_.homes);
    new_.buckets.commit_before(stop * new_.homes / old_.homes);
    // After a full bucket, the next one may have more entries from the homes that have been moved.
    for (bool overflows = false; moved_ < stop || overflows; ++moved_) {
      const Bucket& bucket = old_.buckets[moved_];
      overflows = bucket.full();
      for (size_t slot = 0, used = bucket.count; slot < used; ++slot) {
        size_t at = new_.home(bucket.tags[slot]);
        while (new_.buckets[at].full()) ++at;
        new_.append(at, bucket.tags[slot], bucket.values[slot]);
      }
    }
    if (moved_ < old_.homes) {
      boundary_ = moved_ == 0 ? 0 : u64{old_.last_tag(moved_ - 1)} + 1;
      old_.buckets.release_before(moved_);
    } else {
      old_ = std::exchange(new_, {});
      boundary_ = moved_ = 0;
    }
  }

  // Between rebuilds, `old_` has all entries and `new_` has no buckets.
  Array old_{1}, new_;
  u64 boundary_ = 0;
  // This many leading buckets of the old array have been moved.
  size_t moved_ = 0;
  size_t size_ = 0;
};

// WordMap maps 64-bit keys to 64-bit values. An absent key reads as zero, and zero is never stored.
class WordMap {
 public:
  bool empty() const { return table_.size() == 0; }
  size_t size() const { return table_.size(); }
  size_t bytes() const { return table_.bytes(); }
  void prefetch(u64 key) const { table_.prefetch(Id(key).tag); }

  u64 get(u64 key) const {
    const Entry* entry = find(key).value;
    return entry ? entry->word : 0;
  }

  // Replaces the value v by change(v), and returns v.
  template <class Change>
  [[gnu::noinline]] u64 update(u64 key, Change change) {
    auto found = find(key);
    const u64 before = found.value ? found.value->word : 0, after = change(before);
    if (before != 0 && after != 0) {
      found.value->word = after;
    } else if (before != 0) {
      table_.erase(found);
    } else if (after != 0) {
      if (table_.tidy(1, 1)) found = find(key);
      table_.add(found, {Id(key).rest, after});
    }
    return before;
  }

  void increment(u64 key) {
    update(key, [](u64 count) { return count + 1; });
  }
  // Lowers the key's value unless it is zero, and returns whether it did.
  bool decrement(u64 key) {
    return !empty() && update(key, [](u64 count) { return count ? count - 1 : 0; }) != 0;
  }

  // The map grows by itself, but shrinks only in `tidy`. FlatTable describes both methods.
  bool tidy(size_t changes) { return table_.tidy(changes); }
  bool release_part() { return table_.release_part(); }

 private:
#pragma pack(push, 4)
  struct Entry {
    u32 rest;
    u64 word;
  };
#pragma pack(pop)

  FlatTable<Entry>::Found find(u64 key) const {
    const Id id(key);
    return table_.find(id.tag, [id](const Entry& entry) { return entry.rest == id.rest; });
  }

  FlatTable<Entry> table_;
};

}  // namespace kvatlas
