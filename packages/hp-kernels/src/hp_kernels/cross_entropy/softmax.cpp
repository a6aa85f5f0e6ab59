// Cross-entropy's two passes over contiguous logits [rows, columns], in fp32. A score is a logit times `scale`.
#include "hp_vectors.h"

// Below FEW numbers, waking the other threads takes longer than the work. A sum in fp32 has STRETCH terms at most.
constexpr i64 FEW = 1 << 14, STRETCH = 1 << 10;

// Lanes past the row's end get `outside`.
template <class T>
INLINE Floats scores_at(const T* from, i64 left, float scale, float outside) {
  Floats scores = load(from, left) * scale;
  if (__builtin_expect(left < LANES, 0))
    for (i64 lane = left; lane < LANES; lane++) scores[lane] = outside;
  return scores;
}

template <class T>
static void row_statistics(const T* x, i64 columns, float scale, float& largest, float& total, float& score_sum) {
  const float lowest = -__builtin_inff();
  Floats top = all(lowest);
  for (i64 at = 0; at < columns; at += LANES) {
    Floats scores = scores_at(x + at, columns - at, scale, lowest);
    top = scores > top ? scores : top;
  }
  float peak = lowest;
  for (int lane = 0; lane < LANES; lane++) peak = top[lane] > peak ? top[lane] : peak;
  // One long sum in fp32 would lose the small terms that come after the largest.
  double all_powers = 0, all_scores = 0;
  for (i64 start = 0; start < columns; start += STRETCH) {
    Floats powers = {}, scores = {};
    for (i64 at = start; at < least(start + STRETCH, columns); at += LANES) {
      powers += power_of_two((scores_at(x + at, columns - at, scale, lowest) - peak) * LOG2_E);
      scores += scores_at(x + at, columns - at, scale, 0);
    }
    all_powers += sum_of(powers), all_scores += sum_of(scores);
  }
  largest = peak, total = all_powers, score_sum = all_scores;
}

template <class T>
static void row_gradient(T* x, i64 columns, float scale, i64 target, float largest, float of_softmax, float at_target, float everywhere) {
  for (i64 at = 0; at < columns; at += LANES) {
    Floats gradient = power_of_two((load(x + at, columns - at) * scale - largest) * LOG2_E) * of_softmax - everywhere;
    if (__builtin_expect(at <= target && target < at + LANES, 0)) gradient[target - at] -= at_target;
    store(x + at, gradient, columns - at);
  }
}

// `found` is [3, rows].
extern "C" int softmax_statistics(const void* logits, float* found, i64 rows, i64 columns, double scale, i64 is_bf16, i64 threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * columns > FEW)
  for (i64 row = 0; row < rows; row++) {
    auto run = [&](auto* x) { row_statistics(x + row * columns, columns, scale, found[row], found[rows + row], found[2 * rows + row]); };
    is_bf16 ? run((const bf16*)logits) : run((const float*)logits);
  }
  return 0;
}

// `given` is [rows, 4], with the last four arguments of `row_gradient`.
extern "C" int softmax_gradient(void* logits, const i64* targets, const float* given, i64 rows, i64 columns, double scale, i64 is_bf16,
                                i64 threads) {
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * columns > FEW)
  for (i64 row = 0; row < rows; row++) {
    const float* own = given + 4 * row;
    auto run = [&](auto* x) { row_gradient(x + row * columns, columns, scale, targets[row], own[0], own[1], own[2], own[3]); };
    is_bf16 ? run((bf16*)logits) : run((float*)logits);
  }
  return 0;
}
