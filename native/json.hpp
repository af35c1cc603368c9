// This header reads JSON arrays of token ids or block hashes, and scans JSON text for its
// structure. The input is not trusted.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "bytes.hpp"

namespace kvatlas {

// T is u32 for token ids, or u64 for hashes, which may also be written as negative numbers.
template <class T>
class JsonArray {
 public:
  explicit JsonArray(Bytes raw) : begin_(raw.data), p_(raw.data), end_(raw.data + raw.size) {}

  // Returns how many elements `read` needs room for.
  size_t capacity() const { return static_cast<size_t>(end_ - begin_) / 2 + 3; }
  // After `read`, returns the length of the array's text. Whatever follows the array is not read.
  size_t consumed() const { return static_cast<size_t>(p_ - begin_); }

  // Writes the array's elements to `out`, and returns their number.
  size_t read(T* out) {
    if (!accept('[')) throw std::invalid_argument("expected an array of integers");
    if (accept(']')) return 0;
    size_t n = 0;
    [[maybe_unused]] size_t slow_until = 0;
    do {
      if constexpr (std::is_same_v<T, u32>) {
        if (n >= slow_until) {
          while (read_short_numbers(out, n)) continue;
          // The slow path goes well past whatever stopped the fast path, so that unusual input is
          // not read twice.
          slow_until = n + 256;
        }
      }
      const T value = number(n);
      out[n++] = value;
    } while (accept(','));
    if (!accept(']')) fail(n - 1);
    return n;
  }

 private:
  [[noreturn]] static void fail(size_t n) {
    throw std::invalid_argument("element " + std::to_string(n) + " is not an integer from " +
                                (sizeof(T) == 4 ? "0 to 4294967295" : "-2^63 to 2^64 - 1"));
  }

  void skip_space() {
    while (p_ != end_ && (*p_ == ' ' || *p_ == '\n' || *p_ == '\r' || *p_ == '\t')) ++p_;
  }

  bool accept(char c) {
    skip_space();
    const bool found = p_ != end_ && *p_ == c;
    p_ += found;
    return found;
  }

#ifdef __SSE2__
  static __m128i load16(const void* p) { return _mm_loadu_si128(static_cast<const __m128i*>(p)); }

  // Returns a bit for each comma in the 64 bytes at `p`.
  static u64 commas(const u8* p) {
    u64 found = 0;
    for (size_t i = 0; i < 64; i += 16) {
      const int bits = _mm_movemask_epi8(_mm_cmpeq_epi8(load16(p + i), _mm_set1_epi8(',')));
      found |= static_cast<u64>(bits) << i;
    }
    return found;
  }

  // Converts two words of 8 digits each to four numbers of 4 digits.
  static __m128i halves(__m128i digits) {
    const __m128i pairs = _mm_srli_epi16(_mm_mullo_epi16(digits, _mm_set1_epi16(1 + (10 << 8))), 8);
    return _mm_madd_epi16(pairs, _mm_set1_epi32(100 + (1 << 16)));
  }

  // This is the fast path, for numbers of up to 8 digits that are each followed by "," or ", ". The
  // commas are found first, so that no number waits for the length of the previous one. Each number
  // is cut out as one word, and the words are converted four at a time. Returns whether the fast
  // path should be tried again.
  bool read_short_numbers(u32* out, size_t& n) {
    constexpr size_t kBatch = 256;
    u64 words[kBatch + 64];
    size_t count = 0;
    const u8* p = p_;
    // This stays non-zero if a number is not short.
    u64 ends = 0;
    for (const u8* window = p; ends == 0 && count < kBatch && end_ - window >= 72 && window - p < 9;
         window += 64) {
      for (ends = commas(window); ends != 0; ends &= ends - 1) {
        const u8* comma = window + __builtin_ctzll(ends);
        const u8* first = *p == ' ' ? p + 1 : p;
        const size_t spare = static_cast<size_t>(first + 8 - comma);
        if (spare > 7 || (*first == '0' && spare != 7)) break;
        words[count++] = (load<u64>(first) ^ 0x3030303030303030) << 8 * spare;
        p = comma + 1;
      }
    }
    std::fill_n(words + count, 3, 0);
    __m128i largest = _mm_set1_epi8(9);
    for (size_t i = 0; i < count; i += 4) {
      const __m128i a = load16(words + i), b = load16(words + i + 2);
      largest = _mm_max_epu8(largest, _mm_max_epu8(a, b));
      const __m128i whole =
          _mm_madd_epi16(_mm_packs_epi32(halves(a), halves(b)), _mm_set1_epi32(10000 + (1 << 16)));
      std::memcpy(out + n + i, &whole, sizeof whole);
    }
    if (_mm_movemask_epi8(_mm_cmpeq_epi8(largest, _mm_set1_epi8(9))) != 0xFFFF) return false;
    n += count;
    p_ = p;
    return count != 0;
  }
#else
  bool read_short_numbers(u32*, size_t&) { return false; }
#endif

  T number(size_t n) {
    skip_space();
    const bool negative = std::is_same_v<T, u64> && accept('-');
    const u8* first = p_;
    T value = 0;
    for (; p_ != end_ && *p_ >= '0' && *p_ <= '9'; ++p_) {
      if (__builtin_mul_overflow(value, T{10}, &value) ||
          __builtin_add_overflow(value, static_cast<T>(*p_ - '0'), &value)) {
        fail(n);
      }
    }
    if (p_ == first || (*first == '0' && p_ - first > 1)) fail(n);
    if (negative && u64{value} > u64{1} << 63) fail(n);
    return negative ? T{0} - value : value;
  }

  const u8* const begin_;
  const u8* p_;
  const u8* const end_;
};

// Returns the position of the quote that closes the string at `start`, or else the text's size.
inline size_t closing_quote(Bytes text, size_t start) {
  for (size_t i = start + 1; i < text.size; ++i) {
    const void* quote = std::memchr(text.data + i, '"', text.size - i);
    if (quote == nullptr) break;
    i = static_cast<size_t>(static_cast<const u8*>(quote) - text.data);
    size_t escapes = 0;
    // The opening quote ends this loop at the latest.
    while (text.data[i - 1 - escapes] == '\\') ++escapes;
    if (escapes % 2 == 0) return i;
  }
  return text.size;
}

// Returns the deepest nesting, the total number of strings, objects and arrays, and the number of
// commas between values.
inline std::tuple<size_t, size_t, size_t> json_shape(Bytes text) {
  size_t depth = 0, deepest = 0, nodes = 0, commas = 0;
  for (size_t i = 0; i < text.size; ++i) {
    const u8 c = text.data[i];
    commas += c == ',';
    if (c == '"') {
      i = closing_quote(text, i), ++nodes;
    } else if (c == '{' || c == '[') {
      deepest = std::max(deepest, ++depth), ++nodes;
    } else if ((c == '}' || c == ']') && depth != 0) {
      --depth;
    }
  }
  return {deepest, nodes, commas};
}

// Returns the position at which the value at `start` ends, or 0 if the text ends first. The syntax
// is not checked.
inline size_t json_end(Bytes text, size_t start) {
  size_t depth = 0;
  for (size_t i = start; i < text.size; ++i) {
    const u8 c = text.data[i];
    if (c == '"') {
      i = closing_quote(text, i);
      if (depth == 0) return i < text.size ? i + 1 : 0;
    } else if (c == '{' || c == '[') {
      ++depth;
    } else if (c == '}' || c == ']') {
      if (depth <= 1) return std::max(i + depth, start + 1);
      --depth;
    } else if (depth == 0 && c == ',') {
      return std::max(i, start + 1);
    }
  }
  return 0;
}

}  // namespace kvatlas
