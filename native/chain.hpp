// A chain computes the hashes and keys of consecutive blocks.
//
// A block's hash covers its own tokens and extras. Its key covers that hash and the previous key,
// and so the whole prefix. Both are computed on demand, so that a query stops hashing where the
// last holder stops matching.
#pragma once

#include <algorithm>
#include <memory>
#include <stdexcept>
#include <type_traits>
#include <utility>
#include <vector>

#include "xxh3.hpp"

namespace kvatlas {

inline u64 link(u64 parent_key, u64 hash) { return xxh3(parent_key, hash, 1337); }

// Every key is XORed with a `root`, which also serves as the parent key of a sequence's first
// block. So a key can be moved from one root to another without knowing the blocks before it.
class Chain {
 public:
  // An extra is a block's number, and an id to hash after that block's tokens.
  using Extra = std::pair<size_t, u64>;

  // Makes a chain from u32 `tokens`, which must outlive it. A `bigram` block also covers the token
  // after it.
  Chain(Bytes tokens, size_t block_size, bool bigram, u64 seed, std::vector<Extra> extras,
        u64 parent_key, u64 root)
      : tokens_(tokens.data),
        stride_(block_size * sizeof(u32)),
        width_((block_size + bigram) * sizeof(u32)),
        seed_(seed),
        extras_(std::move(extras)),
        root_(root),
        parent_key_(parent_key ^ root) {
    if (block_size == 0 || block_size > UINT32_MAX) {
      throw std::invalid_argument("the block size must be from 1 to 4294967295");
    }
    size_ = tokens.size < width_ ? 0 : (tokens.size - width_) / stride_ + 1;
    links_.reset(new Link[size_]);
    std::sort(extras_.begin(), extras_.end());
  }

  // Makes a chain from u64 block hashes that were computed elsewhere. `key` is the parent's key, or
  // the first block's own key if the chain is `anchored`.
  Chain(Bytes hashes, u64 key, u64 root, bool anchored)
      : root_(root), parent_key_(key ^ root), size_(hashes.count<u64>()), links_(new Link[size_]) {
    if (anchored && size_ != 0) links_[ready_++] = {hashes.at<u64>(0), parent_key_};
    while (ready_ < size_) append(hashes.at<u64>(ready_));
  }

  // Makes a chain from u64 keys that need not follow from each other. Each key also serves as its
  // block's hash.
  explicit Chain(Bytes keys) : root_(0), size_(keys.count<u64>()), links_(new Link[size_]) {
    for (; ready_ < size_; ++ready_) links_[ready_] = {keys.at<u64>(ready_), keys.at<u64>(ready_)};
  }

  size_t size() const { return size_; }

  // Makes `hash` and `key` valid for the blocks before `end`.
  void compute(size_t end) {
    end = std::min(end, size_);
    while (ready_ < end) {
      if (has_extra()) {
        append(hash_with_extras(tokens_ + ready_ * stride_));
        continue;
      }
      const size_t stop = next_extra_ < extras_.size() ? extras_[next_extra_].first : end;
      // Each usual block size gets its own loop, in which the hash is unrolled.
      if (width_ == 64) {
        hash_plain(std::min(stop, end), std::integral_constant<size_t, 64>{});
      } else if (width_ == 128) {
        hash_plain(std::min(stop, end), std::integral_constant<size_t, 128>{});
      } else {
        hash_plain(std::min(stop, end), width_);
      }
    }
  }
  u64 hash(size_t i) const { return links_[i].hash; }
  u64 key(size_t i) const { return links_[i].key ^ root_; }

  // Returns the key that the first block would have if it ended after each of its tokens. The chain
  // must be made from tokens, and nothing of it may have been computed yet.
  std::vector<u64> short_block_keys() const {
    if (size_ == 0 || ready_ != 0) throw std::invalid_argument("the chain is empty or was used");
    std::vector<u64> keys;
    for (size_t length = 1; length <= stride_ / sizeof(u32); ++length) {
      Chain one({tokens_, length * sizeof(u32)}, length, false, seed_, extras_, parent_key_ ^ root_,
                root_);
      one.compute(1);
      keys.push_back(one.key(0));
    }
    return keys;
  }

 private:
  struct Link {
    u64 hash, key;
  };

  void append(u64 hash) {
    parent_key_ = link(parent_key_, hash);
    links_[ready_++] = {hash, parent_key_};
  }

  template <class Width>
  void hash_plain(size_t end, Width width) {
    // Members are copied to locals, which the stores in the loop cannot alias.
    const u64 seed = seed_;
    const size_t stride = stride_;
    u64 key = parent_key_;
    const u8* block = tokens_ + ready_ * stride;
    for (Link *out = &links_[ready_], *stop = links_.get() + end; out != stop; block += stride) {
      const u64 hash = xxh3(block, width, seed);
      *out++ = {hash, key = link(key, hash)};
    }
    parent_key_ = key;
    ready_ = end;
  }

  bool has_extra() const {
    return next_extra_ < extras_.size() && extras_[next_extra_].first == ready_;
  }

  [[gnu::noinline]] u64 hash_with_extras(const u8* block) {
    std::vector<u8> input(block, block + width_);
    while (has_extra()) {
      input.resize(input.size() + sizeof(u64));
      std::memcpy(&input[input.size() - sizeof(u64)], &extras_[next_extra_++].second, sizeof(u64));
    }
    return xxh3(input.data(), input.size(), seed_);
  }

  const u8* tokens_ = nullptr;
  // Both are in bytes.
  size_t stride_ = 0, width_ = 0;
  u64 seed_ = 0;
  std::vector<Extra> extras_;
  size_t next_extra_ = 0;
  u64 root_;
  // This is the parent key of block `ready_`. Neither it nor the links' keys include the root.
  u64 parent_key_ = 0;
  size_t size_ = 0, ready_ = 0;
  std::unique_ptr<Link[]> links_;
};

}  // namespace kvatlas
