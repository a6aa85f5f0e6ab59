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
  memcpy(&part, from, count * sizeof(T));
  return part;
}

template <class Vector, class T>
INLINE void put_lanes(T* to, Vector x, i64 count) {
  if (__builtin_expect(count >= LANES, 1)) {
    memcpy(to, &x, sizeof x);
  } else {
    Vector part = x;
    memcpy(to, &part, count * sizeof(T));
  }
}

INLINE Floats load(const float* from, i64 count = LANES) { return lanes_at<Floats>(from, count); }
INLINE Floats load(const bf16* from, i64 count = LANES) {
  return (Floats)(__builtin_convertvector(lanes_at<Halves>(from, count), Bits) << 16);
}

INLINE void store(float* to, Floats x, i64 count = LANES) { put_lanes(to, x, count); }
INLINE void store(bf16* to, Floats x, i64 count = LANES) {
  Bits bits = (Bits)x, nearest_even = (bits + 0x7fff + ((bits >> 16) & 1)) >> 16;
  put_lanes(to, __builtin_convertvector(x == x ? nearest_even : Bits{} + 0x7fc0, Halves), count);
}

INLINE float sum_of(Floats x) {
  float total = 0;
  for (int lane = 0; lane < LANES; lane++) total += x[lane];
  return total;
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
