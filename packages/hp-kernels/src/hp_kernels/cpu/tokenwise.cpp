// These kernels work on each token by itself, in one pass and in fp32. Tensors are contiguous, and in bf16 if `is_bf16`.
#include "hp_team.h"
#include "hp_vectors.h"

// Below this many numbers, waking the other threads takes longer than the work.
constexpr i64 FEW = 1 << 13;

// Calls `body` with the start of each vector, and with how many numbers are left from there.
template <class Body>
INLINE void each_vector(i64 start, i64 end, Body body) {
  for (; start + LANES <= end; start += LANES) body(start, LANES);
  if (start < end) body(start, end - start);
}

// Calls `body` with the number of each row, in tasks of about FEW numbers.
template <class Body>
INLINE void each_row(i64 rows, i64 width, i64 threads, Body body) {
  const i64 some = most(FEW / most(width, 1), 1);
  each_task((rows + some - 1) / some, threads, [&](i64 task) {
    for (i64 row = task * some; row < least(rows, (task + 1) * some); row++) body(row);
  });
}

template <class Body>
INLINE void in_parallel(i64 count, i64 threads, Body body) {
  each_task((count + FEW - 1) / FEW, threads, [&](i64 task) { each_vector(task * FEW, least((task + 1) * FEW, count), body); });
}

#define EACH [&](i64 at, i64 left) __attribute__((always_inline))

template <class T>
INLINE float inverse_rms(const T* x, i64 width, float eps) {
  Floats squares = {};
  each_vector(0, width, EACH { squares += load(x + at, left) * load(x + at, left); });
  return 1 / __builtin_sqrtf(sum_of(squares) / width + eps);
}

extern "C" int rms_norm(const void* xs, const float* weight, void* outs, i64 rows, i64 width, double eps, i64 is_bf16, i64 threads) {
  return typed(is_bf16, [&](auto type) {
    typedef decltype(type) T;
    each_row(rows, width, threads, [=](i64 row) {
      const T* x = (const T*)xs + row * width;
      T* out = (T*)outs + row * width;
      float scale = inverse_rms(x, width, eps);
      each_vector(0, width, EACH { store(out + at, load(x + at, left) * scale * load(weight + at, left), left); });
    });
  });
}

// The rows are cut into `parts`, and each adds to its own line of `d_weights`.
extern "C" int rms_norm_backward(const void* d_outs, const void* xs, const float* weight, void* d_xs, float* d_weights, i64 parts,
                                 i64 rows, i64 width, double eps, i64 is_bf16, i64 threads) {
  return typed(is_bf16, [&](auto type) {
    typedef decltype(type) T;
#pragma omp parallel for schedule(static) num_threads(threads) if (rows * width > FEW)
    for (i64 part = 0; part < parts; part++)
      for (i64 row = rows * part / parts; row < rows * (part + 1) / parts; row++) {
        const T *x = (const T*)xs + row * width, *d_out = (const T*)d_outs + row * width;
        T* d_x = (T*)d_xs + row * width;
        float *d_weight = d_weights + part * width, scale = inverse_rms(x, width, eps);
        Floats dot = {};
        each_vector(0, width, EACH {
          Floats product = load(d_out + at, left) * (load(x + at, left) * scale);
          store(d_weight + at, load(d_weight + at, left) + product, left);
          dot += product * load(weight + at, left);
        });
        float along = sum_of(dot) / width * scale;
        each_vector(0, width, EACH {
          store(d_x + at, (load(d_out + at, left) * load(weight + at, left) - load(x + at, left) * along) * scale, left);
        });
      }
  });
}

// SiLU and the tanh form of GELU are both x * sigmoid(linear * x + cubic * x^3).
INLINE Floats sigmoid_of(Floats x, float linear, float cubic) {
  return 1.f / (1.f + power_of_two(x * (-LOG2_E * cubic * x * x - LOG2_E * linear)));
}

// Without `up`, this is the activation alone.
extern "C" int gated(const void* gate, const void* up, void* out, i64 count, double linear, double cubic, i64 is_bf16, i64 threads) {
  float a = linear, b = cubic;
  return typed(is_bf16, [=](auto type) {
    typedef decltype(type) T;
    in_parallel(count, threads, [=](i64 at, i64 left) __attribute__((always_inline)) {
      Floats x = load((const T*)gate + at, left), y = x * sigmoid_of(x, a, b);
      store((T*)out + at, up ? y * load((const T*)up + at, left) : y, left);
    });
  });
}

extern "C" int gated_backward(const void* d_out, const void* gate, const void* up, void* d_gate, void* d_up, i64 count,
                              double linear, double cubic, i64 is_bf16, i64 threads) {
  float a = linear, b = cubic;
  return typed(is_bf16, [=](auto type) {
    typedef decltype(type) T;
    in_parallel(count, threads, [=](i64 at, i64 left) __attribute__((always_inline)) {
      Floats x = load((const T*)gate + at, left), s = sigmoid_of(x, a, b), d = load((const T*)d_out + at, left);
      Floats d_x = d * s * (1.f + x * (1.f - s) * (a + 3 * b * x * x));
      store((T*)d_gate + at, up ? d_x * load((const T*)up + at, left) : d_x, left);
      if (up) store((T*)d_up + at, d * x * s, left);
    });
  });
}

// RoPE on [tokens, heads, width] pairs each number with the one half a width on. `backward` transposes it.
extern "C" int rope(const void* xs, const void* cosines, const void* sines, void* outs, i64 tokens, i64 heads, i64 width,
                    i64 backward, i64 is_bf16, i64 threads) {
  return typed(is_bf16, [&](auto type) {
    typedef decltype(type) T;
    each_row(tokens * heads, width, threads, [=](i64 row) {
      const T *x = (const T*)xs + row * width, *cos = (const T*)cosines + row / heads * width;
      const T* sin = (const T*)sines + row / heads * width;
      T* out = (T*)outs + row * width;
      i64 half = width / 2;
      each_vector(0, half, EACH {
        Floats low = load(x + at, left), high = load(x + half + at, left);
        Floats down = -load(sin + at, left), up = load(sin + half + at, left);
        store(out + at, low * load(cos + at, left) + high * (backward ? up : down), left);
        store(out + half + at, high * load(cos + half + at, left) + low * (backward ? down : up), left);
      });
    });
  });
}
