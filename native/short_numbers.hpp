// This is the fast path for a JSON array of token ids, which is most of the work of a query.
//
// It reads numbers that are separated by "," or ", ", and that fit in 8 bytes together with the
// separator before them. The commas are found first, so that no number waits for the length of the
// previous one. The 8 bytes before each comma are cut out as one word, and the words are checked
// and converted four at a time.
#pragma once

#include <algorithm>

#ifdef __x86_64__
#include <immintrin.h>
#endif

#include "bytes.hpp"

namespace kvatlas {

#ifdef __x86_64__
#define KVATLAS_AVX2 [[gnu::target("avx2,bmi,popcnt")]]

namespace short_numbers_detail {

KVATLAS_AVX2 inline __m256i load32(const void* p) {
  return _mm256_loadu_si256(static_cast<const __m256i*>(p));
}

// Returns 0xFF for each byte that equals `c`.
KVATLAS_AVX2 inline __m256i equal(__m256i bytes, char c) {
  return _mm256_cmpeq_epi8(bytes, _mm256_set1_epi8(c));
}

// Returns a bit for each comma in the 64 bytes at `p`.
KVATLAS_AVX2 inline u64 commas(const u8* p) {
  const auto low = static_cast<u32>(_mm256_movemask_epi8(equal(load32(p), ',')));
  const auto high = static_cast<u32>(_mm256_movemask_epi8(equal(load32(p + 32), ',')));
  return u64{high} << 32 | low;
}

// Converts the number at the end of each of four words. Returns non-zero bytes if one is not short.
KVATLAS_AVX2 inline __m256i convert(__m256i words, u32* out) {
  // `before` covers the bytes up to the last comma, and then a space that follows that comma.
  __m256i before = equal(words, ',');
  before |= _mm256_srli_epi64(before, 8);
  before |= _mm256_srli_epi64(before, 16);
  before |= _mm256_srli_epi64(before, 32);
  before |= _mm256_slli_epi64(before, 8) & equal(words, ' ');
  const __m256i digits = _mm256_andnot_si256(before, words ^ _mm256_set1_epi8('0'));

  const __m256i first_byte = _mm256_set1_epi64x(0xFF);
  const __m256i last_byte = _mm256_slli_epi64(first_byte, 56);
  const __m256i too_long_or_empty = (before ^ first_byte) & (first_byte | last_byte);
  const __m256i not_digits = _mm256_subs_epu8(digits, _mm256_set1_epi8(9));
  const __m256i starts_with_zero = _mm256_slli_epi64(before, 8) & equal(words, '0');
  const __m256i leading_zero = _mm256_andnot_si256(before | last_byte, starts_with_zero);

  const __m256i pairs = _mm256_maddubs_epi16(digits, _mm256_set1_epi16(10 + (1 << 8)));
  const __m256i fours = _mm256_madd_epi16(pairs, _mm256_set1_epi32(100 + (1 << 16)));
  const __m256i packed = _mm256_packs_epi32(fours, fours);
  const __m256i whole = _mm256_madd_epi16(packed, _mm256_set1_epi32(10000 + (1 << 16)));
  const __m128i numbers = _mm256_castsi256_si128(_mm256_permute4x64_epi64(whole, 0b1000));
  std::memcpy(out, &numbers, sizeof numbers);
  return too_long_or_empty | not_digits | leading_zero;
}

KVATLAS_AVX2 inline const u8* read(const u8* p, const u8* end, u32* out, size_t& n) {
  constexpr size_t kWindows = 16, kUsualCommas = 12, kMostCommas = 32;
  u64 words[kWindows * kMostCommas + kUsualCommas];
  for (const u8* window = p; end - window >= 64;) {
    size_t count = 0;
    const u8* after_last_comma = p;
    for (size_t i = 0; i < kWindows && end - window >= 64; ++i, window += 64) {
      u64 ends = commas(window);
      const auto found = static_cast<size_t>(__builtin_popcountll(ends));
      if (found == 0 || found > kMostCommas) break;
      after_last_comma = window + 64 - __builtin_clzll(ends);
      u64* word = words + count;
      count += found;
      // A fixed number of steps needs no guess of a branch. The spare words are overwritten.
      do {
#pragma GCC unroll 12
        for (size_t step = 0; step < kUsualCommas; ++step, ends &= ends - 1) {
          *word++ = load<u64>(window + _tzcnt_u64(ends) - 8);
        }
      } while (ends != 0);
    }
    if (count == 0) break;
    std::fill_n(words + count, 3, words[0]);
    __m256i faults = _mm256_setzero_si256();
    for (size_t i = 0; i < count; i += 4) faults |= convert(load32(words + i), out + n + i);
    if (!_mm256_testz_si256(faults, faults)) break;
    n += count;
    p = after_last_comma;
  }
  return p;
}

}  // namespace short_numbers_detail

#undef KVATLAS_AVX2
#endif

// Reads short numbers from `p` on into `out`, and counts them in `n`. Returns the position after
// the last comma that was read. A comma must be the last of at least 8 readable bytes before `p`,
// and `out` must have room for a number for every two bytes, and for three more.
inline const u8* read_short_numbers(const u8* p, [[maybe_unused]] const u8* end,
                                    [[maybe_unused]] u32* out, [[maybe_unused]] size_t& n) {
#ifdef __x86_64__
  if (__builtin_cpu_supports("avx2") && __builtin_cpu_supports("bmi")) {
    return short_numbers_detail::read(p, end, out, n);
  }
#endif
  return p;
}

}  // namespace kvatlas
