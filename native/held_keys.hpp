// HeldKeys says which keys of one chain each holder has.
//
// The table has a word for each key, with a bit for each holder of a shard. The hit rule needs the
// opposite: a word for each holder, with a bit for each key. So 64 keys are probed at a time, and
// their words are transposed for the whole shard. Nothing is probed until some holder needs it.
#pragma once

#include <array>

#include "mask.hpp"
#include "table.hpp"

namespace kvatlas {

// The table must not change while this object is in use.
class HeldKeys {
 public:
  HeldKeys(const Table& table, Chain& chain) : table_(table), chain_(chain) {}

  size_t size() const { return chain_.size(); }

  // Makes `mask` say which of the chain's first `count` keys the holder has.
  void read(ShardBit holder, size_t count, Mask& mask) {
    mask.assign(std::min(count, size()), [&](size_t number) { return word(holder, number); });
  }

  // Returns the position of the first key from `start` on that the holder lacks.
  size_t reach(ShardBit holder, size_t start) {
    for (; start < size(); start += kBits - start % kBits) {
      const u64 lacking = ~word(holder, start / kBits) >> start % kBits;
      if (lacking != 0) return start + static_cast<size_t>(__builtin_ctzll(lacking));
    }
    return size();
  }

  // Returns how many leading keys a holder has. The first call answers for all holders, and skips
  // most probes.
  size_t leading(size_t holder) {
    if (leading_.empty()) leading_ = table_.leading(chain_);
    return leading_.at(holder);
  }

 private:
  static constexpr size_t kBits = Mask::kWordBits;
  using Square = std::array<u64, kBits>;

  u64 word(ShardBit holder, size_t number) {
    if (holder.shard >= shards_.size() || number >= shards_[holder.shard].size()) {
      probe_up_to(holder.shard, number);
    }
    return shards_[holder.shard][number][holder.bit];
  }

  [[gnu::noinline]] void probe_up_to(size_t shard, size_t number) {
    if (shard >= shards_.size()) shards_.resize(shard + 1);
    std::vector<Square>& squares = shards_[shard];
    while (squares.size() <= number) squares.push_back(probe(shard, squares.size() * kBits));
  }

  // Returns each holder's bits for the 64 keys from `start` on. Holders have long runs of keys, so
  // only the ends of the runs are visited.
  Square probe(size_t shard, size_t start) const {
    Square by_key{}, by_holder{};
    table_.read_words(shard, chain_, start, std::min(start + kBits, size()), by_key.data());
    u64 previous = 0;
    for (size_t i = 0; i < kBits; previous = by_key[i++]) {
      for (u64 changed = by_key[i] ^ previous; changed != 0; changed &= changed - 1) {
        by_holder[static_cast<size_t>(__builtin_ctzll(changed))] ^= ~u64{0} << i;
      }
    }
    return by_holder;
  }

  const Table& table_;
  Chain& chain_;
  std::vector<std::vector<Square>> shards_;
  std::vector<size_t> leading_;
};

}  // namespace kvatlas
