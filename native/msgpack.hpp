// Msgpack is a cursor over untrusted input. Every read is checked, and nothing recurses.
#pragma once

#include <algorithm>
#include <optional>
#include <stdexcept>
#include <string_view>

#include "bytes.hpp"

namespace kvatlas {

class Msgpack {
 public:
  explicit Msgpack(Bytes input) : p_(input.data), end_(input.data + input.size) {}

  const u8* position() const { return p_; }
  Bytes since(const u8* start) const { return {start, static_cast<size_t>(p_ - start)}; }
  Bytes rest() const { return {p_, static_cast<size_t>(end_ - p_)}; }
  u8 peek() const { return *need(1); }

  // The following readers consume nothing unless the input continues as they expect. No size that
  // they return exceeds the number of bytes left, so it is safe to allocate that much.
  std::optional<size_t> array() { return container(0x90, 0xdc); }
  std::optional<size_t> map() { return container(0x80, 0xde); }

  bool accept(Bytes expected) {
    if (rest().size < expected.size || std::memcmp(p_, expected.data, expected.size)) return false;
    p_ += expected.size;
    return true;
  }

  // Reads an array whose elements are all nil.
  bool nils() {
    const u8* const start = p_;
    const auto size = array();
    const bool found = size && static_cast<size_t>(std::count(p_, p_ + *size, 0xc0)) == *size;
    p_ = found ? p_ + *size : start;
    return found;
  }

  std::optional<std::string_view> text() {
    const u8 type = peek();
    if (type >> 5 != 5 && (type < 0xd9 || type > 0xdb)) return std::nullopt;
    ++p_;
    const size_t size = type >> 5 == 5 ? type & 31 : big_endian(size_t{1} << (type - 0xd9));
    return std::string_view(reinterpret_cast<const char*>(take(size)), size);
  }

  // Reads an integer. A negative integer wraps around to its two's complement.
  std::optional<u64> integer() {
    const u64 type = peek();
    if (type >= 0x80 && type < 0xe0 && (type < 0xcc || type > 0xd3)) return std::nullopt;
    ++p_;
    if (type < 0x80) return type;
    if (type >= 0xe0) return type - 0x100;
    const size_t size = size_t{1} << (type & 3);
    const u64 sign = type >= 0xd0 ? u64{1} << (8 * size - 1) : 0;
    return (big_endian(size) ^ sign) - sign;
  }

  // Reads an integer, or a binary digest as its last 8 bytes. Those bytes are the integer that vLLM
  // would have sent for the digest.
  std::optional<u64> label() {
    const u8 type = peek();
    if (type < 0xc4 || type > 0xc6) return integer();
    ++p_;
    const size_t size = big_endian(size_t{1} << (type - 0xc4));
    const size_t kept = std::min<size_t>(size, 8);
    take(size - kept);
    return big_endian(kept);
  }

  // Writes `count` token ids to `out` as u32. Returns false if any of the values is not a token id.
  bool tokens(size_t count, u8* out) {
    // Members are copied to locals, which `out` cannot alias.
    const u8 *p = p_, *const end = end_;
    for (size_t i = 0; i < count; ++i) {
      // Nearly all ids take 3 or 5 bytes, in no order that a branch predictor could learn.
      if (const size_t wide = end - p >= 5 ? *p - size_t{0xcd} : 2; wide < 2) {
        put(out + 4 * i, __builtin_bswap32(load<u32>(p + 1)) >> (16 - 16 * wide));
        p += 3 + 2 * wide;
        continue;
      }
      p_ = p;
      const auto value = integer();
      if (!value || *value > UINT32_MAX) return false;
      put(out + 4 * i, static_cast<u32>(*value));
      p = p_;
    }
    p_ = p;
    return true;
  }

  // Skips one value, with everything that it contains.
  void skip() {
    for (size_t pending = 1; pending != 0; --pending) {
      const u8 type = peek();
      if (type == 0xc0 || type == 0xc2 || type == 0xc3) {
        ++p_;
      } else if (text() || label()) {
        continue;
      } else if (const auto elements = array()) {
        pending += *elements;
      } else if (const auto pairs = map()) {
        pending += 2 * *pairs;
      } else if (type == 0xca || type == 0xcb) {
        take(type == 0xca ? 5 : 9);
      } else if (type >= 0xd4 && type <= 0xd8) {
        take(2 + (size_t{1} << (type - 0xd4)));
      } else if (type >= 0xc7 && type <= 0xc9) {
        ++p_;
        take(big_endian(size_t{1} << (type - 0xc7)) + 1);
      } else {
        throw std::invalid_argument("the payload is not msgpack");
      }
    }
  }

 private:
  const u8* need(size_t n) const {
    if (rest().size < n) throw std::invalid_argument("the payload is cut short");
    return p_;
  }

  const u8* take(size_t n) {
    p_ = need(n) + n;
    return p_ - n;
  }

  u64 big_endian(size_t n) {
    const u8* p = take(n);
    if (n == 8) return __builtin_bswap64(load<u64>(p));
    u64 value = 0;
    for (size_t i = 0; i < n; ++i) value = value << 8 | p[i];
    return value;
  }

  std::optional<size_t> container(u8 small, u8 large) {
    const u8 type = peek();
    if ((type & 0xf0) != small && type != large && type != large + 1) return std::nullopt;
    ++p_;
    const size_t size = type < large ? type & 15 : big_endian(type == large ? 2 : 4);
    need(size);
    return size;
  }

  const u8* p_;
  const u8* end_;
};

}  // namespace kvatlas
