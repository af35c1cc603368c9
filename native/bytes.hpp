// This header has the integer types and unaligned access that all other native code shares.
#pragma once

#include <cstddef>
#include <cstdint>
#include <cstring>

namespace kvatlas {

static_assert(__BYTE_ORDER__ == __ORDER_LITTLE_ENDIAN__, "kvatlas needs a little-endian machine");

using u8 = std::uint8_t;
using u16 = std::uint16_t;
using u32 = std::uint32_t;
using u64 = std::uint64_t;
using std::size_t;
__extension__ typedef unsigned __int128 u128;

template <class T>
inline T load(const u8* p) {
  T value;
  std::memcpy(&value, p, sizeof value);
  return value;
}

template <class T>
inline void put(u8* p, T value) {
  std::memcpy(p, &value, sizeof value);
}

inline void prefetch_line(const void* p) {
  __builtin_prefetch(p);
  // Without this line, GCC treats a function that only prefetches as pure, and drops its calls.
  asm volatile("");
}

// Bytes is a view of memory that it does not own.
struct Bytes {
  const u8* data = nullptr;
  size_t size = 0;

  template <class T>
  size_t count() const {
    return size / sizeof(T);
  }
  template <class T>
  T at(size_t i) const {
    return load<T>(data + i * sizeof(T));
  }
};

}  // namespace kvatlas
