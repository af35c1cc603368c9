// A mask has one bit for each block or match unit of a prompt, which says whether it is held.
#pragma once

#include <algorithm>
#include <string>
#include <vector>

#include "bytes.hpp"

namespace kvatlas {

// Invariant: the bits beyond the mask's size are zero.
class Mask {
 public:
  static constexpr size_t kWordBits = 64;

  size_t size() const { return size_; }
  bool operator[](size_t i) const { return words_[i / kWordBits] >> i % kWordBits & 1; }

  // Makes the mask `size` bits long, and takes each word from `word_at(number)`.
  template <class WordAt>
  void assign(size_t size, WordAt word_at) {
    size_ = size;
    words_.resize((size + kWordBits - 1) / kWordBits);
    for (size_t i = 0; i < words_.size(); ++i) words_[i] = word_at(i);
    if (size % kWordBits != 0) words_.back() &= low_bits(size % kWordBits);
  }

  void clear(size_t size) {
    assign(size, [](size_t) { return u64{0}; });
  }

  void set(size_t i, bool held) {
    u64& word = words_[i / kWordBits];
    word = (word & ~(u64{1} << i % kWordBits)) | u64{held} << i % kWordBits;
  }

  // Sets the first `count` bits, and lengthens the mask if it is shorter.
  void set_first(size_t count) {
    size_ = std::max(size_, count);
    words_.resize((size_ + kWordBits - 1) / kWordBits);
    std::fill_n(words_.begin(), count / kWordBits, ~u64{0});
    if (count % kWordBits != 0) words_[count / kWordBits] |= low_bits(count % kWordBits);
  }

  // Adds the bits of a mask of the same size.
  void merge(const Mask& other) {
    for (size_t i = 0; i < words_.size(); ++i) words_[i] |= other.words_[i];
  }

  // Returns how many bits are set before the first that is not.
  size_t leading() const {
    for (size_t i = 0; i < words_.size(); ++i) {
      if (~words_[i] != 0) return i * kWordBits + static_cast<size_t>(__builtin_ctzll(~words_[i]));
    }
    return size_;
  }

  // Returns the position after the last bit before `end` that equals `held`, or 0 if none does.
  size_t after_last(bool held, size_t end) const {
    while (end != 0) {
      const size_t start = (end - 1) / kWordBits * kWordBits;
      const u64 word = words_[start / kWordBits];
      const u64 found = (held ? word : ~word) & low_bits(end - start);
      if (found != 0) return start + kWordBits - static_cast<size_t>(__builtin_clzll(found));
      end = start;
    }
    return 0;
  }

  // Returns a byte for each bit.
  std::string as_bytes() const {
    std::string bytes(size_, 0);
    for (size_t i = 0; i < size_; ++i) bytes[i] = (*this)[i];
    return bytes;
  }

  // These two compare masks of one size.
  bool operator==(const Mask& other) const { return words_ == other.words_; }
  bool operator<(const Mask& other) const { return words_ < other.words_; }

 private:
  // `count` is from 1 to 64.
  static u64 low_bits(size_t count) { return ~u64{0} >> (kWordBits - count); }

  std::vector<u64> words_;
  size_t size_ = 0;
};

}  // namespace kvatlas
