// Attention from one new token of each sequence to its cache, in fp32. decode.py owns all memory.
//
// Keys and values are read as they lie, once for up to four queries, and masked ones not at all.
#include "hp_vectors.h"

constexpr i64 WIDEST = 512, AHEAD = 16;
constexpr float INF = __builtin_inff();

// [rows, heads, tokens, width], with a contiguous last dimension.
struct View {
  char* data;
  i64 row_step, head_step, token_step, width;

  template <class T>
  T* at(i64 row, i64 head, i64 token) const { return (T*)data + row * row_step + head * head_step + token * token_step; }
};

struct Call {
  View query, key, value, out, bias;  // The bias is [rows, 1, 1, keys].
  float* scores;                      // [rows, heads, queries, pitch]
  i64 rows, heads, queries, keys, pitch, is_bf16, threads;
};

// Turns scores into their powers, and returns the sum. `count` is whole vectors.
static float exponentiate(float* scores, i64 count) {
  Floats top = all(-INF), total = {};
  for (i64 at = 0; at < count; at += LANES) top = load(scores + at) > top ? load(scores + at) : top;
  float peak = -INF;
  for (int lane = 0; lane < LANES; lane++) peak = top[lane] > peak ? top[lane] : peak;
  for (i64 at = 0; at < count; at += LANES) {
    Floats powers = power_of_two((load(scores + at) - peak) * LOG2_E);
    store(scores + at, powers);
    total += powers;
  }
  return sum_of(total);
}

INLINE float widen(float x) { return x; }
INLINE float widen(bf16 x) { return __builtin_bit_cast(float, (uint32_t)x << 16); }

// N of one head's queries, from `first` on.
template <class T, int N>
static void attend(const Call& call, i64 row, i64 head, i64 first, float scale) {
  const i64 width = call.key.width, value_width = call.value.width, pitch = call.pitch;
  const i64 padded = (call.keys + LANES - 1) / LANES * LANES;
  const T* bias = call.bias.at<T>(row, 0, 0);
  float* scores = call.scores + ((row * call.heads + head) * call.queries + first) * pitch;
  Floats queries[N][WIDEST / LANES], sums[N][WIDEST / LANES];
  for (int n = 0; n < N; n++) {
    for (i64 d = 0; d < width; d += LANES) queries[n][d / LANES] = load(call.query.at<T>(row, head, first + n) + d, width - d);
    for (i64 d = 0; d < value_width; d += LANES) sums[n][d / LANES] = all(0);
  }
  for (i64 token = 0; token < padded; token++) {
    if (token >= call.keys || widen(bias[token]) == -INF) {
      UNROLLED for (int n = 0; n < N; n++) scores[n * pitch + token] = -INF;
      continue;
    }
    const T *key = call.key.at<T>(row, head, token), *value = call.value.at<T>(row, head, token);
    Floats dots[N] = {};
    for (i64 d = 0; d < width; d += LANES) {
      __builtin_prefetch(key + AHEAD * call.key.token_step + d);
      __builtin_prefetch(value + d);
      Floats own = load(key + d, width - d);
      UNROLLED for (int n = 0; n < N; n++) dots[n] += own * queries[n][d / LANES];
    }
    UNROLLED for (int n = 0; n < N; n++) scores[n * pitch + token] = sum_of(dots[n]) * scale + widen(bias[token]);
  }
  float totals[N];
  for (int n = 0; n < N; n++) totals[n] = exponentiate(scores + n * pitch, padded);
  for (i64 token = 0; token < call.keys; token++) {
    if (widen(bias[token]) == -INF) continue;
    const T* value = call.value.at<T>(row, head, token);
    Floats powers[N];
    UNROLLED for (int n = 0; n < N; n++) powers[n] = all(scores[n * pitch + token]);
    for (i64 d = 0; d < value_width; d += LANES) {
      Floats own = load(value + d, value_width - d);
      UNROLLED for (int n = 0; n < N; n++) sums[n][d / LANES] += own * powers[n];
    }
  }
  for (int n = 0; n < N; n++)
    for (i64 d = 0; d < value_width; d += LANES) store(call.out.at<T>(row, head, first + n) + d, sums[n][d / LANES] / totals[n], value_width - d);
}

template <class T>
static void attend_all(const Call& call, float scale) {
#pragma omp parallel for schedule(dynamic) num_threads(call.threads)
  for (i64 at = 0; at < call.rows * call.heads; at++)
    for (i64 first = 0; first < call.queries; first += 4) {
      const i64 left = call.queries - first;
      (left > 3 ? attend<T, 4> : left > 2 ? attend<T, 3> : left > 1 ? attend<T, 2> : attend<T, 1>)(call, at / call.heads, at % call.heads, first, scale);
    }
}

extern "C" int decode(const Call* call, double scale) {
  call->is_bf16 ? attend_all<bf16>(*call, scale) : attend_all<float>(*call, scale);
  return 0;
}
