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
  void read(size_t holder, size_t count, Mask& mask) {
    const ShardBit where = table_.shard_bit(holder);
    mask.assign(std::min(count, size()), [&](size_t number) { return word(where, number); });
  }

  // Returns the position of the first key from `start` on that the holder lacks.
  size_t reach(size_t holder, size_t start) {
    const ShardBit where = table_.shard_bit(holder);
    for (; start < size(); start += kBits - start % kBits) {
      const u64 lacking = ~word(where, start / kBits) >> start % kBits;
      if (lacking != 0) return start + static_cast<size_t>(__builtin_ctzll(lacking));
    }
    return size();
  }

  // Returns `reach(holder, 0)`. The first call answers for all holders, and skips most probes.
  size_t leading(size_t holder) {
    if (leading_.empty()) leading_ = table_.leading(chain_);
    return leading_.at(holder);
  }

 private:
  static constexpr size_t kBits = Mask::kWordBits;
  using Square = std::array<u64, kBits>;

  u64 word(ShardBit where, size_t number) {
    if (where.shard >= shards_.size()) shards_.resize(where.shard + 1);
    std::vector<Square>& squares = shards_[where.shard];
    while (squares.size() <= number) squares.push_back(probe(where.shard, squares.size() * kBits));
    return squares[number][where.bit];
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
