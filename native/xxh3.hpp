// This is the seeded, one-shot, 64-bit XXH3. The algorithm and its constants are Yann Collet's.
//
// XXH3 has one routine for each class of input lengths. Blocks of 16 or 32 tokens fall in the class
// of 17 to 128 bytes, and the chain's links in that of 9 to 16, so those two must inline well.
#pragma once

#include "bytes.hpp"

namespace kvatlas {
namespace xxh3_detail {

constexpr u64 kPrime32[] = {0x9E3779B1, 0x85EBCA77, 0xC2B2AE3D};
constexpr u64 kPrime64[] = {0x9E3779B185EBCA87, 0xC2B2AE3D27D4EB4F, 0x165667B19E3779F9,
                            0x85EBCA77C2B2AE63, 0x27D4EB2F165667C5};
constexpr u64 kMix1 = 0x165667919E3779F9;
constexpr u64 kMix2 = 0x9FB21C651E98DF25;

constexpr size_t kSecretSize = 192;
constexpr size_t kStripe = 64;
alignas(64) constexpr u8 kSecret[kSecretSize + 1] =
    "\xb8\xfe\x6c\x39\x23\xa4\x4b\xbe\x7c\x01\x81\x2c\xf7\x21\xad\x1c"
    "\xde\xd4\x6d\xe9\x83\x90\x97\xdb\x72\x40\xa4\xa4\xb7\xb3\x67\x1f"
    "\xcb\x79\xe6\x4e\xcc\xc0\xe5\x78\x82\x5a\xd0\x7d\xcc\xff\x72\x21"
    "\xb8\x08\x46\x74\xf7\x43\x24\x8e\xe0\x35\x90\xe6\x81\x3a\x26\x4c"
    "\x3c\x28\x52\xbb\x91\xc3\x00\xcb\x88\xd0\x65\x8b\x1b\x53\x2e\xa3"
    "\x71\x64\x48\x97\xa2\x0d\xf9\x4e\x38\x19\xef\x46\xa9\xde\xac\xd8"
    "\xa8\xfa\x76\x3f\xe3\x9c\x34\x3f\xf9\xdc\xbb\xc7\xc7\x0b\x4f\x1d"
    "\x8a\x51\xe0\x4b\xcd\xb4\x59\x31\xc8\x9f\x7e\xc9\xd9\x78\x73\x64"
    "\xea\xc5\xac\x83\x34\xd3\xeb\xc3\xc5\x81\xa0\xff\xfa\x13\x63\xeb"
    "\x17\x0d\xdd\x51\xb7\xf0\xda\x49\xd3\x16\x55\x26\x29\xd4\x68\x9e"
    "\x2b\x16\xbe\x58\x7d\x47\xa1\xfc\x8f\xf8\xb8\xd1\x7a\xd0\x31\xce"
    "\x45\xcb\x3a\x8f\x95\x16\x04\x28\xaf\xd7\xfb\xca\xbb\x4b\x40\x7e";

inline u64 secret64(size_t offset) { return load<u64>(kSecret + offset); }
inline u64 rotate(u64 x, int bits) { return x << bits | x >> (64 - bits); }

inline u64 fold(u64 a, u64 b) {
  const u128 product = u128{a} * b;
  return static_cast<u64>(product) ^ static_cast<u64>(product >> 64);
}

inline u64 avalanche(u64 h) {
  h = (h ^ h >> 37) * kMix1;
  return h ^ h >> 32;
}

inline u64 avalanche_xxh64(u64 h) {
  h = (h ^ h >> 33) * kPrime64[1];
  h = (h ^ h >> 29) * kPrime64[2];
  return h ^ h >> 32;
}

inline u64 mix16(const u8* in, size_t secret, u64 seed) {
  return fold(load<u64>(in) ^ (secret64(secret) + seed),
              load<u64>(in + 8) ^ (secret64(secret + 8) - seed));
}

inline u64 upto3(const u8* in, size_t n, u64 seed) {
  const u64 word = u64{in[n - 1]} | n << 8 | u64{in[0]} << 16 | u64{in[n / 2]} << 24;
  return avalanche_xxh64(word ^ ((load<u32>(kSecret) ^ load<u32>(kSecret + 4)) + seed));
}

inline u64 upto8(const u8* in, size_t n, u64 seed) {
  seed ^= u64{__builtin_bswap32(static_cast<u32>(seed))} << 32;
  const u64 word = load<u32>(in + n - 4) | u64{load<u32>(in)} << 32;
  u64 h = word ^ ((secret64(8) ^ secret64(16)) - seed);
  h = (h ^ rotate(h, 49) ^ rotate(h, 24)) * kMix2;
  h = (h ^ ((h >> 35) + n)) * kMix2;
  return h ^ h >> 28;
}

inline u64 upto16(u64 first, u64 last, size_t n, u64 seed) {
  const u64 low = first ^ ((secret64(24) ^ secret64(32)) + seed);
  const u64 high = last ^ ((secret64(40) ^ secret64(48)) - seed);
  return avalanche(n + __builtin_bswap64(low) + high + fold(low, high));
}

[[gnu::always_inline]] inline u64 upto128(const u8* in, size_t n, u64 seed) {
  u64 sum = n * kPrime64[0];
  for (size_t i = 0; i < 4 && 32 * i < n; ++i) {
    sum += mix16(in + 16 * i, 32 * i, seed) + mix16(in + n - 16 * (i + 1), 32 * i + 16, seed);
  }
  return avalanche(sum);
}

[[gnu::noinline]] inline u64 upto240(const u8* in, size_t n, u64 seed) {
  u64 sum = n * kPrime64[0];
  for (size_t i = 0; i < 8; ++i) sum += mix16(in + 16 * i, 16 * i, seed);
  sum = avalanche(sum);
  for (size_t i = 8; i < n / 16; ++i) sum += mix16(in + 16 * i, 16 * (i - 8) + 3, seed);
  return avalanche(sum + mix16(in + n - 16, 119, seed));
}

[[gnu::noinline]] inline u64 striped(const u8* in, size_t n, u64 seed) {
  u64 words[kSecretSize / 8];
  for (size_t i = 0; i < kSecretSize / 8; ++i) words[i] = secret64(8 * i) + (i % 2 ? -seed : seed);
  const u8* secret = reinterpret_cast<const u8*>(words);
  const u8* last_secret = secret + kSecretSize - kStripe;

  u64 lanes[8] = {kPrime32[2], kPrime64[0], kPrime64[1], kPrime64[2],
                  kPrime64[3], kPrime32[1], kPrime64[4], kPrime32[0]};
  const auto absorb = [&lanes](const u8* stripe, const u8* key) {
    for (size_t i = 0; i < 8; ++i) {
      const u64 keyed = load<u64>(stripe + 8 * i) ^ load<u64>(key + 8 * i);
      lanes[i] += load<u64>(stripe + 8 * (i ^ 1)) + (keyed & 0xFFFFFFFF) * (keyed >> 32);
    }
  };
  // This many stripes lie between two scrambles.
  constexpr size_t kRound = (kSecretSize - kStripe) / 8;
  for (size_t s = 0; s < (n - 1) / kStripe; ++s) {
    absorb(in + s * kStripe, secret + s % kRound * 8);
    if (s % kRound != kRound - 1) continue;
    for (size_t i = 0; i < 8; ++i) {
      lanes[i] = (lanes[i] ^ lanes[i] >> 47 ^ load<u64>(last_secret + 8 * i)) * kPrime32[0];
    }
  }
  absorb(in + n - kStripe, last_secret - 7);

  u64 sum = n * kPrime64[0];
  for (size_t i = 0; i < 8; i += 2) {
    const u8* key = secret + 11 + 8 * i;
    sum += fold(lanes[i] ^ load<u64>(key), lanes[i + 1] ^ load<u64>(key + 8));
  }
  return avalanche(sum);
}

}  // namespace xxh3_detail

[[gnu::always_inline]] inline u64 xxh3(const u8* in, size_t n, u64 seed) {
  using namespace xxh3_detail;
  if (n > 240) return striped(in, n, seed);
  if (n > 128) return upto240(in, n, seed);
  if (n > 16) return upto128(in, n, seed);
  if (n > 8) return upto16(load<u64>(in), load<u64>(in + n - 8), n, seed);
  if (n > 3) return upto8(in, n, seed);
  if (n > 0) return upto3(in, n, seed);
  return avalanche_xxh64(seed ^ secret64(56) ^ secret64(64));
}

// Returns the XXH3 of two little-endian words.
inline u64 xxh3(u64 first, u64 second, u64 seed) {
  return xxh3_detail::upto16(first, second, 16, seed);
}

}  // namespace kvatlas
