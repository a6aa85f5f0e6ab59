// Vectors of floats as wide as the CPU's registers, in the notation that GCC and Clang share.
#pragma once
#include <stdint.h>
#include <string.h>

#ifndef LANES
#if defined(__AVX512F__)
#define LANES 16
#elif defined(__AVX2__)
#define LANES 8
#else
#define LANES 4
#endif
#endif

#if LANES == 16 && defined(__AVX512F__)
#include <immintrin.h>
#define HAS_AVX512 1
#endif

#define INLINE static inline __attribute__((always_inline))
#define UNROLLED _Pragma("GCC unroll 8")

typedef int64_t i64;
typedef uint16_t bf16;
typedef float Floats __attribute__((vector_size(4 * LANES)));
typedef int32_t Ints __attribute__((vector_size(4 * LANES)));
typedef uint32_t Bits __attribute__((vector_size(4 * LANES)));
typedef uint16_t Halves __attribute__((vector_size(2 * LANES)));

constexpr float LOG2_E = 1.44269504088896341f;

INLINE i64 least(i64 a, i64 b) { return a < b ? a : b; }
INLINE i64 most(i64 a, i64 b) { return a > b ? a : b; }
INLINE Floats all(float x) { return x - Floats{}; }

// Only the first `count` lanes touch memory, and the others load as 0.
template <class Vector, class T>
INLINE Vector lanes_at(const T* from, i64 count) {
  if (__builtin_expect(count >= LANES, 1)) {
    Vector whole;
    memcpy(&whole, from, sizeof whole);
    return whole;
  }
  Vector part = {};
#ifdef HAS_AVX512
  if constexpr (sizeof(T) == 2) return (Vector)_mm256_maskz_loadu_epi16((1u << count) - 1, from);
  if constexpr (sizeof(T) == 4) return (Vector)_mm512_maskz_loadu_epi32((1u << count) - 1, from);
#endif
  memcpy(&part, from, count * sizeof(T));
  return part;
}

template <class Vector, class T>
INLINE void put_lanes(T* to, Vector x, i64 count) {
  if (__builtin_expect(count >= LANES, 1)) {
    memcpy(to, &x, sizeof x);
  } else {
#ifdef HAS_AVX512
    if constexpr (sizeof(T) == 2) return _mm256_mask_storeu_epi16(to, (1u << count) - 1, (__m256i)x);
    if constexpr (sizeof(T) == 4) return _mm512_mask_storeu_epi32(to, (1u << count) - 1, (__m512i)x);
#endif
    Vector part = x;
    memcpy(to, &part, count * sizeof(T));
  }
}

// GCC makes several instructions of each conversion, where AVX-512 has one.
#ifdef HAS_AVX512
INLINE Bits widened(Halves x) { return (Bits)_mm512_cvtepu16_epi32((__m256i)x); }
INLINE Halves narrowed(Bits x) { return (Halves)_mm512_cvtepi32_epi16((__m512i)x); }
#else
INLINE Bits widened(Halves x) { return __builtin_convertvector(x, Bits); }
INLINE Halves narrowed(Bits x) { return __builtin_convertvector(x, Halves); }
#endif

INLINE Floats load(const float* from, i64 count = LANES) { return lanes_at<Floats>(from, count); }
INLINE Floats load(const bf16* from, i64 count = LANES) {
  return (Floats)(widened(lanes_at<Halves>(from, count)) << 16);
}

INLINE void store(float* to, Floats x, i64 count = LANES) { put_lanes(to, x, count); }
INLINE void store(bf16* to, Floats x, i64 count = LANES) {
  Bits bits = (Bits)x, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  put_lanes(to, narrowed(x == x ? nearest_even : Bits{} + 0x7fc0), count);
}

#ifdef HAS_AVX512
INLINE void transpose(__m512i (&r)[16]) {
  __m512i t[16];
  UNROLLED for (int i = 0; i < 16; i += 2) t[i] = _mm512_unpacklo_epi32(r[i], r[i + 1]), t[i + 1] = _mm512_unpackhi_epi32(r[i], r[i + 1]);
  UNROLLED for (int i = 0; i < 16; i += 4) UNROLLED for (int j = 0; j < 2; j++) {
    r[i + 2 * j] = _mm512_unpacklo_epi64(t[i + j], t[i + j + 2]);
    r[i + 2 * j + 1] = _mm512_unpackhi_epi64(t[i + j], t[i + j + 2]);
  }
  UNROLLED for (int i = 0; i < 16; i += 8) UNROLLED for (int j = 0; j < 4; j++) {
    t[i + j] = _mm512_shuffle_i32x4(r[i + j], r[i + j + 4], 0x88);
    t[i + j + 4] = _mm512_shuffle_i32x4(r[i + j], r[i + j + 4], 0xdd);
  }
  UNROLLED for (int j = 0; j < 8; j++) {
    r[j] = _mm512_shuffle_i32x4(t[j], t[j + 8], 0x88);
    r[j + 8] = _mm512_shuffle_i32x4(t[j], t[j + 8], 0xdd);
  }
}
#endif

INLINE float sum_of(Floats x) {
#ifdef HAS_AVX512
  return _mm512_reduce_add_ps(x);
#else
  float total = 0;
  for (int lane = 0; lane < LANES; lane++) total += x[lane];
  return total;
#endif
}

// 2^x to fp32's precision. It is 0 below 2^-126.5, and NaN stays NaN.
INLINE Floats power_of_two(Floats x) {
  x = x < -127.f ? all(-127.f) : x;
  x = x > 128.f ? all(128.f) : x;
  // Adding 1.5 * 2^23 rounds, and leaves the biased exponent in the low bits.
  const float shift = 12582912.f + 127.f;
  Floats rounded = x + shift, rest = x - (rounded - shift);
  // A least-squares fit of the relative error on [-0.5, 0.5].
  Floats p = 0.000153707048f * rest + 0.00133998483f;
  p = p * rest + 0.00961837325f;
  p = p * rest + 0.0555032904f;
  p = p * rest + 0.240226485f;
  p = p * rest + 0.693147206f;
  p = p * rest + 1.f;
  return p * (Floats)((Bits)rounded << 23);
}

INLINE float most_of(Floats x) {
#ifdef HAS_AVX512
  return _mm512_reduce_max_ps(x);
#else
  float peak = x[0];
  for (int lane = 1; lane < LANES; lane++) peak = x[lane] > peak ? x[lane] : peak;
  return peak;
#endif
}

INLINE Ints lane_numbers() {
  Ints numbers;
  for (int lane = 0; lane < LANES; lane++) numbers[lane] = lane;
  return numbers;
}

INLINE float widen(float x) { return x; }
INLINE float widen(bf16 x) { return __builtin_bit_cast(float, (uint32_t)x << 16); }

// Near 0 the closed form cancels, so a series takes over.
INLINE Floats tanh_of(Floats x) {
  Floats square = x * x, series = x + x * square * (-1.f / 3 + square * (2.f / 15 + square * (-17.f / 315 + square * (62.f / 2835))));
  return square < 0.0625f ? series : 1.f - 2.f / (power_of_two(x * (2 * LOG2_E)) + 1.f);
}

// Calls `body` with a number of the tensors' type.
template <class Body>
INLINE int typed(i64 is_bf16, Body body) {
  is_bf16 ? body(bf16{}) : body(float{});
  return 0;
}
