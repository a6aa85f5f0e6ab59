// Attention from one new token of each sequence to its pages, in fp32. attention_cpu.py owns all memory.
//
// Keys and values are read as they lie, once for up to four queries, and those outside the window not at all.
#include "hp_team.h"
#include "hp_vectors.h"

constexpr i64 PAGE = 16, WIDEST = 512;
constexpr i64 SPAN = 16;  // pages between two updates of the running softmax
constexpr float INF = __builtin_inff();

struct Steps { i64 row, head; };
struct Sizes {
  Steps query, key, value;
  i64 key_page, value_page, rows, heads, width, key_heads, value_width, window, chunked, is_bf16, threads;
};

// One key-value head of one row.
template <class T>
struct Cached {
  T *keys, *values;
  const int32_t* pages;
  i64 first, last;
};

template <class T, int N>
INLINE void score_page(const Sizes& s, const T* keys, const float (&queries)[N][WIDEST], const T* next, const T* values, Floats (&found)[N]) {
  Floats even[N] = {}, odd[N] = {};
  i64 d = 0;
  for (; d + 2 <= s.width; d += 2) {
    __builtin_prefetch(next + d * PAGE, 0, 2), __builtin_prefetch(values + d * PAGE, 0, 2);
    if (sizeof(T) > 2) __builtin_prefetch(next + (d + 1) * PAGE, 0, 2), __builtin_prefetch(values + (d + 1) * PAGE, 0, 2);
    Floats a = load(keys + d * PAGE), b = load(keys + (d + 1) * PAGE);
    UNROLLED for (int n = 0; n < N; n++) even[n] += a * queries[n][d], odd[n] += b * queries[n][d + 1];
  }
  UNROLLED for (int n = 0; n < N; n++) found[n] = even[n] + (d < s.width ? odd[n] + load(keys + d * PAGE) * queries[n][d] : odd[n]);
}

// Adds the weighted values of the tokens from `begin` to `end`, for V vectors of the width from `d` on.
template <class T, int N, int V>
INLINE void add_values(const Sizes& s, const Cached<T>& own, i64 begin, i64 end, i64 d, const float (&weights)[N][SPAN * PAGE],
                       Floats (&sums)[N][WIDEST / LANES]) {
  Floats added[N][V] = {};
  const i64 origin = begin / PAGE * PAGE, left = V > 1 ? V * LANES : s.value_width - d;
  for (i64 token = begin; token < end;) {
    const T* value = own.values + own.pages[token / PAGE] * s.value_page + token % PAGE * s.value_width + d;
    for (const i64 stop = least(end, (token / PAGE + 1) * PAGE); token < stop; token++, value += s.value_width)
      UNROLLED for (int v = 0; v < V; v++) {
        Floats x = load(value + v * LANES, left - v * LANES);
        UNROLLED for (int n = 0; n < N; n++) added[n][v] += x * weights[n][token - origin];
      }
  }
  UNROLLED for (int n = 0; n < N; n++) UNROLLED for (int v = 0; v < V; v++) sums[n][d / LANES + v] += added[n][v];
}

// N of one head's queries.
template <class T, int N>
static void attend_from(const Sizes& s, const Cached<T>& own, const T* query, const float* sinks, T* out, float scale, float softcap) {
  alignas(64) float queries[N][WIDEST], weights[N][SPAN * PAGE];
  Floats sums[N][WIDEST / LANES];
  float peaks[N], totals[N];
  for (int n = 0; n < N; n++) {
    for (i64 d = 0; d < s.width; d += LANES) store(queries[n] + d, load(query + n * s.query.head + d, s.width - d) * scale);
    for (i64 d = 0; d < s.value_width; d += LANES) sums[n][d / LANES] = all(0);
    peaks[n] = sinks ? sinks[n] : -INF, totals[n] = sinks ? 1 : 0;
  }
  for (i64 begin = own.first; begin <= own.last;) {
    const i64 origin = begin / PAGE * PAGE, end = least(own.last + 1, origin + SPAN * PAGE);
    Floats top[N];
    for (int n = 0; n < N; n++) top[n] = all(peaks[n]);
    for (i64 at = origin; at < end; at += LANES) {
      const i64 page = own.pages[at / PAGE], next = own.pages[least(at + PAGE, own.last) / PAGE];
      Floats found[N];
      score_page<T, N>(s, own.keys + page * s.key_page + at % PAGE, queries, own.keys + next * s.key_page, own.values + page * s.value_page, found);
      const Ints token = lane_numbers() + (int32_t)at;
      UNROLLED for (int n = 0; n < N; n++) {
        Floats score = softcap ? tanh_of(found[n] / softcap) * softcap : found[n];
        score = token >= (int32_t)begin && token < (int32_t)end ? score : all(-INF);
        top[n] = score > top[n] ? score : top[n];
        store(weights[n] + at - origin, score);
      }
    }
    for (int n = 0; n < N; n++) {
      const float peak = most_of(top[n]);
      const Floats kept = power_of_two(all((peaks[n] - peak) * LOG2_E));
      Floats total = {};
      for (i64 at = 0; at < end - origin; at += LANES) {
        Floats power = power_of_two((load(weights[n] + at) - peak) * LOG2_E);
        store(weights[n] + at, power), total += power;
      }
      for (i64 d = 0; d < s.value_width; d += LANES) sums[n][d / LANES] *= kept;
      peaks[n] = peak, totals[n] = totals[n] * kept[0] + sum_of(total);
    }
    constexpr int V = LANES == 16 ? 4 : 2;
    i64 d = 0;
    for (; d + V * LANES <= s.value_width; d += V * LANES) add_values<T, N, V>(s, own, begin, end, d, weights, sums);
    for (; d < s.value_width; d += LANES) add_values<T, N, 1>(s, own, begin, end, d, weights, sums);
    begin = end;
  }
  for (int n = 0; n < N; n++)
    for (i64 d = 0; d < s.value_width; d += LANES) store(out + n * s.value_width + d, sums[n][d / LANES] / totals[n], s.value_width - d);
}

extern "C" int attend(const Sizes* sizes, const void* query, const void* key, const void* value, void* keys, void* values,
                      const int32_t* positions, const int32_t* starts, const int32_t* pages, const float* sinks, void* out,
                      double scale, double softcap) {
  const Sizes s = *sizes;
  return typed(s.is_bf16, [&](auto type) {
    typedef decltype(type) T;
    const i64 group = s.heads / s.key_heads;
    each_task(s.rows * s.key_heads, s.threads, [&](i64 at) {
      const i64 row = at / s.key_heads, head = at % s.key_heads, last = positions[row];
      const i64 first = !s.window ? 0 : s.chunked ? last - last % s.window : most(last - s.window + 1, 0);
      const Cached<T> own = {(T*)keys + head * s.width * PAGE, (T*)values + head * s.value_width * PAGE, pages + starts[row], first, last};
      const T* new_key = (const T*)key + row * s.key.row + head * s.key.head;
      T* to = own.keys + own.pages[last / PAGE] * s.key_page + last % PAGE;
      for (i64 d = 0; d < s.width; d++) to[d * PAGE] = new_key[d];
      memcpy(own.values + own.pages[last / PAGE] * s.value_page + last % PAGE * s.value_width,
             (const T*)value + row * s.value.row + head * s.value.head, s.value_width * sizeof(T));
      for (i64 one = head * group; one < (head + 1) * group; one += 4) {
        const i64 left = (head + 1) * group - one;
        (left > 3 ? attend_from<T, 4> : left > 2 ? attend_from<T, 3> : left > 1 ? attend_from<T, 2> : attend_from<T, 1>)(
            s, own, (const T*)query + row * s.query.row + one * s.query.head, sinks ? sinks + one : nullptr,
            (T*)out + (row * s.heads + one) * s.value_width, scale, softcap);
      }
    }, true);
  });
}
