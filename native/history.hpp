// The router's history of sent prefixes. src/kvatlas/routing/prefix_history.py describes its use.
#pragma once

#include <algorithm>
#include <tuple>
#include <utility>
#include <vector>

#include "xxh3.hpp"
#include "zeroed.hpp"

namespace kvatlas {

// The keys of a prompt's prefixes, at lengths that are at most a quarter apart.
class SampledPrefixes {
 public:
  struct Prefix {
    size_t length;
    u64 key;
    u64 scoped_key;  // This key also covers the scope, and the media that start in the prefix.
  };
  using MediaHash = std::pair<size_t, u64>;  // An item's offset, and its hash.

  SampledPrefixes(const u8* tokens, size_t count, u64 scope, const std::vector<MediaHash>& media) {
    const size_t end = count / kStep * kStep;
    u64 key = 0;
    for (size_t start = 0, step = kStep; start < end;) {
      if (start >= 8 * step) step *= 2;
      const size_t length = std::min(start + step, end);
      key = xxh3(tokens + start * sizeof(u32), (length - start) * sizeof(u32), key);
      u64 scoped_key = key ^ (scope | 1);
      for (const auto& [offset, hash] : media) {
        if (offset < length) scoped_key ^= hash;
      }
      prefixes_.push_back({length, key, scoped_key});
      start = length;
    }
  }

  const std::vector<Prefix>& prefixes() const { return prefixes_; }
  size_t longest() const { return prefixes_.empty() ? 0 : prefixes_.back().length; }

 private:
  static constexpr size_t kStep = 16;
  std::vector<Prefix> prefixes_;
};

// A table of fixed size, in which a new key overwrites whichever key has its place.
class PrefixHistory {
 public:
  PrefixHistory() : places_(kPlaces) {
    // A page's first use costs more than the rest of a request's lookups, so it happens now.
    for (size_t i = 0; i < kPlaces; ++i) places_[i] = {};
  }

  // Returns the length of the longest prefix that was recorded under the same scope, the stamp
  // that was recorded with it, and the length of the longest prefix under any scope.
  std::tuple<size_t, u64, size_t> find(const SampledPrefixes& prompt) {
    size_t same_scope = 0, any_scope = 0;
    u64 stamp = 0;
    for (const auto& prefix : prompt.prefixes()) {
      if (place_of(prefix.key).key == prefix.key) any_scope = prefix.length;
      const Place& place = place_of(prefix.scoped_key);
      if (place.key == prefix.scoped_key) {
        same_scope = prefix.length;
        stamp = place.stamp;
      }
    }
    return {same_scope, stamp, any_scope};
  }

  void record(const SampledPrefixes& prompt, u64 stamp) {
    for (const auto& prefix : prompt.prefixes()) place_of(prefix.key).key = prefix.key;
    for (const auto& prefix : prompt.prefixes()) {
      place_of(prefix.scoped_key) = {prefix.scoped_key, stamp};
    }
  }

 private:
  struct Place {
    u64 key;
    u64 stamp;
  };
  static constexpr size_t kPlaces = 1 << 20;

  Place& place_of(u64 key) { return places_[(key >> 1) % kPlaces]; }

  Zeroed<Place> places_;
};

}  // namespace kvatlas
