// The choice of each row's next token, as choice.py describes it. A logit that is NaN makes the results NaN.
#include <math.h>

#include "hp_team.h"
#include "hp_vectors.h"

constexpr i64 BLOCK = 256;
constexpr float INF = __builtin_inff();

// Past the vocabulary's end, every logit is minus infinity.
template <class T>
INLINE Floats logits_at(const T* logits, i64 at, i64 size) {
  if (at + LANES <= size) return load(logits + at);
  return at >= size ? all(-INF) : lane_numbers() < (int32_t)(size - at) ? load(logits + at, size - at) : all(-INF);
}

// The sum of `term` over whole blocks. One sum in fp32 would lose the many small weights beside a large one.
template <class Term>
INLINE double sum_over(i64 begin, i64 end, Term term) {
  double total = 0;
  for (; begin < end; begin += BLOCK) {
    Floats sum = {};
    for (i64 at = begin; at < begin + BLOCK; at += LANES) sum += term(at);
    total += sum_of(sum);
  }
  return total;
}

// The least weight among the fewest tokens that hold `wanted`. Positive floats are ordered as their bits are.
static float least_kept(const float* weights, i64 size, double wanted) {
  uint32_t bits = 0;
  for (uint32_t bit = 1u << 29; bit; bit >>= 1) {
    const float bound = __builtin_bit_cast(float, bits | bit);
    if (sum_over(0, size, [&](i64 at) { return load(weights + at) >= bound ? load(weights + at) : all(0); }) >= wanted) bits |= bit;
  }
  return __builtin_bit_cast(float, bits);
}

template <class Weight>
INLINE i64 race(i64 count, const float* times, Weight weight) {
  i64 winner = 0;
  float fastest = 0;
  for (i64 at = 0; at < count; at++)
    if (float speed = weight(at) / (times[at] > 1e-30f ? times[at] : 1e-30f); speed > fastest) fastest = speed, winner = at;
  return winner;
}

template <class T>
static void choose_one(const T* logits, i64 size, const float* settings, float* weights, float* out) {
  const float temperature = settings[0], top_p = settings[1], *times = settings + 2;
  const i64 padded = (size + BLOCK - 1) / BLOCK * BLOCK;
  float peak = -INF;
  i64 token = 0;
  for (i64 begin = 0; begin < size; begin += BLOCK) {
    Floats top = all(-INF);
    for (i64 at = begin; at < begin + BLOCK; at += LANES) top = logits_at(logits, at, size) > top ? logits_at(logits, at, size) : top;
    if (most_of(top) > peak) peak = most_of(top), token = begin;
  }
  while (token < size - 1 && widen(logits[token]) != peak) token++;
  auto weigh = [&](float by) {
    return sum_over(0, padded, [&](i64 at) {
      Floats weight = power_of_two((logits_at(logits, at, size) - peak) * (LOG2_E / by));
      return store(weights + at, weight), weight;
    });
  };
  const double total = weigh(1);
  out[2] = out[3] = 0;
  if (temperature > 0) {
    const float by = temperature > 1e-30f ? temperature : 1e-30f;
    const double own = by == 1 ? total : weigh(by);
    const double mean = sum_over(0, padded, [&](i64 at) {
      return load(weights + at) > 0.f ? load(weights + at) * (logits_at(logits, at, size) - peak) : all(0);
    });
    const float bound = top_p < 1 ? least_kept(weights, padded, top_p * own) : 0;
    const i64 first = BLOCK * race(padded / BLOCK, times + BLOCK, [&](i64 block) {
      return sum_over(block * BLOCK, (block + 1) * BLOCK, [&](i64 at) { return load(weights + at) >= bound ? load(weights + at) : all(0); });
    });
    token = first + race(BLOCK, times, [&](i64 at) { return weights[first + at] >= bound ? weights[first + at] : 0; });
    out[2] = (widen(logits[token]) - peak) / by - log(own), out[3] = log(own) - mean / by / own;
  }
  out[0] = token, out[1] = widen(logits[token]) - peak - log(total);
}

// `scratch` has whole blocks of the vocabulary for each thread.
extern "C" int choose(const void* logits, const float* settings, float* scratch, float* out, i64 rows, i64 size, i64 is_bf16, i64 threads) {
  const i64 blocks = (size + BLOCK - 1) / BLOCK;
  return typed(is_bf16, [&](auto type) {
    each_task(rows, threads, [&](i64 row) {
      choose_one((const decltype(type)*)logits + row * size, size, settings + row * (2 + BLOCK + blocks),
                 scratch + omp_get_thread_num() * blocks * BLOCK, out + 4 * row);
    });
  });
}
