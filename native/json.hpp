// This header reads JSON arrays of token ids or block hashes, and scans JSON text for its
// structure. The input is not trusted.
#pragma once

#include <algorithm>
#include <stdexcept>
#include <string>
#include <tuple>
#include <type_traits>

#include "bytes.hpp"
#include "short_numbers.hpp"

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
    // The fast path looks 8 bytes back, and four numbers take at least that many.
    [[maybe_unused]] size_t slow_until = 4;
    do {
      if constexpr (std::is_same_v<T, u32>) {
        if (n >= slow_until) {
          p_ = read_short_numbers(p_, end_, out, n);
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
