// One token through a stateful layer, with the state updated in place. Tensors are contiguous.
#include "hp_team.h"
#include "hp_vectors.h"

constexpr i64 WIDEST = 512, CHANNELS = 1024;

template <class T>
INLINE void read_head(const T* from, i64 width, bool normalizes, float scale, float* to) {
  Floats squares = {};
  for (i64 d = 0; d < width; d += LANES) squares += load(from + d, width - d) * load(from + d, width - d);
  scale /= normalizes ? __builtin_sqrtf(sum_of(squares) + 1e-6f) : 1;
  for (i64 d = 0; d < width; d += LANES) store(to + d, load(from + d, width - d) * scale);
}

// The gated delta rule. A head's state is [width, value_width], and comes from memory once.
extern "C" int delta_rule(const void* queries, const void* keys, const void* values, const float* log_decays, const float* betas,
                          float* states, void* out, const i64 (&sizes)[8]) {
  const i64 rows = sizes[0], key_heads = sizes[1], width = sizes[2], heads = sizes[3], value_width = sizes[4];
  return typed(sizes[6], [&](auto type) {
    typedef decltype(type) T;
    each_task(rows * heads, sizes[7], [&](i64 head) {
      alignas(64) float query[WIDEST], key[WIDEST];
      Floats change[WIDEST / LANES] = {}, result[WIDEST / LANES] = {};
      const i64 shared = head / (heads / key_heads) * width;
      read_head((const T*)queries + shared, width, sizes[5], 1 / __builtin_sqrtf(width), query);
      read_head((const T*)keys + shared, width, sizes[5], 1, key);
      const float decay = __builtin_expf(log_decays[head]);
      float* state = states + head * width * value_width;
      for (i64 k = 0; k < width; k++)
        for (i64 d = 0; d < value_width; d += LANES) change[d / LANES] += load(state + k * value_width + d, value_width - d) * key[k];
      for (i64 d = 0; d < value_width; d += LANES)
        change[d / LANES] = (load((const T*)values + head * value_width + d, value_width - d) - change[d / LANES] * decay) * betas[head];
      for (i64 k = 0; k < width; k++)
        for (i64 d = 0; d < value_width; d += LANES) {
          float* own = state + k * value_width + d;
          __builtin_prefetch(own + width * value_width, 1, 2);
          const Floats updated = load(own, value_width - d) * decay + change[d / LANES] * key[k];
          store(own, updated, value_width - d), result[d / LANES] += updated * query[k];
        }
      for (i64 d = 0; d < value_width; d += LANES) store((T*)out + head * value_width + d, result[d / LANES], value_width - d);
    });
  });
}

// A convolution of each channel by itself, whose state is its last `taps` inputs.
extern "C" int convolution(const void* xs, void* states, const void* weights, const void* bias, void* out, i64 rows, i64 channels,
                           i64 taps, i64 silu, i64 is_bf16, i64 threads) {
  const i64 parts = (channels + CHANNELS - 1) / CHANNELS;
  return typed(is_bf16, [&](auto type) {
    typedef decltype(type) T;
    each_task(rows * parts, threads, [=](i64 task) {
      const i64 first = task % parts * CHANNELS, count = least(CHANNELS, channels - first), at = task / parts * channels + first;
      T* state = (T*)states + at * taps;
      const T* weight = (const T*)weights + first * taps;
      alignas(64) float sums[CHANNELS];
      memmove(state, state + 1, (count * taps - 1) * sizeof(T));
      for (i64 c = 0; c < count; c++) state[(c + 1) * taps - 1] = ((const T*)xs)[at + c];
      for (i64 c = 0; c < count; c++) {
        float sum = bias ? widen(((const T*)bias)[first + c]) : 0;
        for (i64 tap = c * taps; tap < (c + 1) * taps; tap++) sum += widen(state[tap]) * widen(weight[tap]);
        sums[c] = sum;
      }
      for (i64 c = 0; c < count; c += LANES) {
        const Floats y = load(sums + c, count - c);
        store((T*)out + at + c, silu ? y / (1.f + power_of_two(y * -LOG2_E)) : y, count - c);
      }
    });
  });
}
