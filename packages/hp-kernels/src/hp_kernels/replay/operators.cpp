// Runs a table of kernels, and has those that stand in for torch's small operators. operators.py mirrors it.
//
// As in torch, floating-point numbers are computed in fp32, and rounded once.
#include <math.h>

#include <algorithm>
#include <vector>

#include "hp_team.h"
#include "hp_vectors.h"

// On x86-64 and AArch64, whole numbers and doubles each fill their own registers in order, and a function
// ignores the arguments that it lacks. So one signature calls every kernel.
struct Row {
  int (*kernel)(i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, i64, double, double, double);
  void (*lead_team)(Team*);  // of the kernel's library
  i64 w[12];
  double d[3];
};

extern "C" int run(const Row* rows, i64 count, i64 threads) {
  Team team(threads);
  int fault = 0;
#pragma omp parallel num_threads(least(threads, Team::MOST_THREADS))
  if (omp_get_thread_num()) {
    team.follow(omp_get_thread_num());
  } else {
    for (const Row* r = rows; r < rows + count && !fault; r++) {
      const i64* w = r->w;
      __builtin_prefetch(r + 2), __builtin_prefetch((const char*)(r + 2) + 64);
      r->lead_team(&team);
      fault = r->kernel(w[0], w[1], w[2], w[3], w[4], w[5], w[6], w[7], w[8], w[9], w[10], w[11], r->d[0], r->d[1], r->d[2]);
      r->lead_team(nullptr);
    }
    team.dismiss();
  }
  return fault;
}

enum Type : i64 { FP32, BF16, INT64, INT32, BOOL };
enum Function : i64 { COPY, ADD, MUL, FLOOR_DIVIDE, DIV, CLAMP, EXP, SIGMOID, SILU, TANH, GELU_TANH, RSQRT, SQRT, SOFTPLUS, COS, SIN, SUM, AMAX };

// The loops over a result and two operands.
struct Loop { i64 size, steps[3]; };
struct Walk { Function function; i64 threads; Type types[3]; i64 depth; Loop loops[]; };

// Below this many numbers, waking the other threads takes longer than the work.
constexpr i64 FEW = 1 << 14, STRETCH = 1 << 12;

INLINE i64 whole_at(const void* data, Type type, i64 at) {
  return type == INT64 ? ((const i64*)data)[at] : type == INT32 ? ((const int32_t*)data)[at] : ((const uint8_t*)data)[at];
}

INLINE float float_at(const void* data, Type type, i64 at) {
  return type == FP32 ? ((const float*)data)[at] : type == BF16 ? widen(((const bf16*)data)[at]) : whole_at(data, type, at);
}

INLINE void put_whole(void* data, Type type, i64 at, i64 x) {
  if (type == INT64) ((i64*)data)[at] = x;
  if (type == INT32) ((int32_t*)data)[at] = x;
  if (type == BOOL) ((uint8_t*)data)[at] = x != 0;
}

INLINE Floats read(const void* data, Type type, i64 at, i64 step, i64 count) {
  if (step == 1 && type == FP32) return load((const float*)data + at, count);
  if (step == 1 && type == BF16) return load((const bf16*)data + at, count);
  if (step == 0) return all(float_at(data, type, at));
  float x[LANES] = {};
  for (i64 lane = 0; lane < least(count, LANES); lane++) x[lane] = float_at(data, type, at + lane * step);
  return load(x);
}

template <class T>
INLINE void write(T* to, i64 step, Floats x, i64 count) {
  if (step == 1) return store(to, x, count);
  T rounded[LANES];
  store(rounded, x);
  for (i64 lane = 0; lane < least(count, LANES); lane++) to[lane * step] = rounded[lane];
}

INLINE void write(void* data, Type type, i64 at, i64 step, Floats x, i64 count) {
  type == FP32 ? write((float*)data + at, step, x, count) : write((bf16*)data + at, step, x, count);
}

// Calls `body` with the three offsets and the length of each stretch of the innermost loop.
template <class Body>
INLINE int each_stretch(const Walk& walk, i64 cost, Body body) {
  const Loop inner = walk.loops[0];
  const i64 stretches = (inner.size + STRETCH - 1) / STRETCH;
  i64 outer = 1;
  for (i64 d = 1; d < walk.depth; d++) outer *= walk.loops[d].size;
  auto some = [&](i64 begin, i64 end) {
    for (uint32_t task = begin; task < end; task++) {
      const i64 first = stretches > 1 ? task % stretches * STRETCH : 0;
      i64 at[3] = {first * inner.steps[0], first * inner.steps[1], first * inner.steps[2]};
      for (uint32_t d = 1, rest = stretches > 1 ? task / stretches : task; d < walk.depth; rest /= (uint32_t)walk.loops[d++].size)
        UNROLLED for (int n = 0; n < 3; n++) at[n] += rest % (uint32_t)walk.loops[d].size * walk.loops[d].steps[n];
      body(at, least(STRETCH, inner.size - first));
    }
  };
  const i64 all = outer * stretches, parts = least(all, outer * inner.size * cost / FEW + 1);
  each_task(parts, walk.threads, [&](i64 part) { some(all * part / parts, all * (part + 1) / parts); });
  return 0;
}

template <class Scalar>
INLINE Floats by_lane(Floats x, Scalar function) {
  for (int lane = 0; lane < LANES; lane++) x[lane] = function(x[lane]);
  return x;
}

INLINE Floats sigmoid_of(Floats x) { return 1.f / (1.f + power_of_two(x * -LOG2_E)); }

INLINE Floats compute(Function function, Floats x, Floats y, float factor) {
  switch (function) {
    case ADD: return x + y * factor;
    case MUL: return x * y;
    case DIV: return x / y;
    case CLAMP: return x = x < y ? y : x, x > factor ? all(factor) : x;
    case EXP: return power_of_two(x * LOG2_E);
    case SIGMOID: return sigmoid_of(x);
    case SILU: return x * sigmoid_of(x);
    case TANH: return tanh_of(x);
    case GELU_TANH: return x * sigmoid_of(1.5957691216f * x * (1.f + 0.044715f * x * x));
    case RSQRT: return 1.f / by_lane(x, sqrtf);
    case SQRT: return by_lane(x, sqrtf);
    case SOFTPLUS: return by_lane(x, [](float z) { return z > 20 ? z : log1pf(expf(z)); });
    case COS: return by_lane(x, cosf);
    case SIN: return by_lane(x, sinf);
    default: return x;
  }
}

// An operand that is null is its `number`.
extern "C" int apply(const Walk* given, void* out, const void* a, const void* b, double a_number, double b_number, double factor) {
  const Walk& walk = *given;
  const Function function = walk.function;
  const Type out_type = walk.types[0], a_type = walk.types[1], b_type = walk.types[2];
  const i64 out_step = walk.loops[0].steps[0], a_step = walk.loops[0].steps[1], b_step = walk.loops[0].steps[2];
  if (out_type >= INT64)
    return each_stretch(walk, 1, [=](const i64* at, i64 count) {
      for (i64 i = 0; i < count; i++) {
        const i64 x = a ? whole_at(a, a_type, at[1] + i * a_step) : (i64)a_number, y = b ? whole_at(b, b_type, at[2] + i * b_step) : (i64)b_number;
        put_whole(out, out_type, at[0] + i * out_step,
                  function == ADD ? x + y * (i64)factor : function == MUL ? x * y : function == COPY ? x : x / y - (x % y < 0));
      }
    });
  const float first = a_number, second = b_number, third = factor;
  return each_stretch(walk, 1, [=](const i64* at, i64 count) {
    for (i64 i = 0; i < count; i += LANES) {
      Floats x = a ? read(a, a_type, at[1] + i * a_step, a_step, count - i) : all(first);
      Floats y = b ? read(b, b_type, at[2] + i * b_step, b_step, count - i) : all(second);
      write(out, out_type, at[0] + i * out_step, out_step, compute(function, x, y, third), count - i);
    }
  });
}

// Reduces `a`, or `a * b`, along a dimension of `size`, in which they have these steps.
extern "C" int reduce(const Walk* given, void* out, const void* a, const void* b, i64 size, i64 a_along, i64 b_along, double factor) {
  const Walk& walk = *given;
  const bool sums = walk.function == SUM;
  const Type out_type = walk.types[0], a_type = walk.types[1], b_type = walk.types[2];
  const i64 out_step = walk.loops[0].steps[0], a_step = walk.loops[0].steps[1], b_step = walk.loops[0].steps[2];
  const Floats nothing = all(sums ? 0 : -__builtin_inff());
  auto term = [=](i64 a_at, i64 a_by, i64 b_at, i64 b_by, i64 count) __attribute__((always_inline)) {
    Floats x = read(a, a_type, a_at, a_by, count);
    return b ? x * read(b, b_type, b_at, b_by, count) : x;
  };
  auto joined = [=](Floats total, Floats x) __attribute__((always_inline)) { return sums ? total + x : x > total ? x : total; };
  return each_stretch(walk, size, [=](const i64* at, i64 count) {
    if (a_along == 1 && size >= LANES / 2) {
      for (i64 i = 0; i < count; i++) {
        Floats total = nothing;
        for (i64 k = 0; k < size; k += LANES) {
          Floats x = term(at[1] + i * a_step + k, 1, at[2] + i * b_step + k * b_along, b_along, size - k);
          total = joined(total, lane_numbers() < (int32_t)least(size - k, LANES) ? x : nothing);
        }
        write(out, out_type, at[0] + i * out_step, 1, all((sums ? sum_of(total) : most_of(total)) * (float)factor), 1);
      }
      return;
    }
    for (i64 i = 0; i < count; i += LANES) {
      Floats total = nothing;
      for (i64 k = 0; k < size; k++)
        total = joined(total, term(at[1] + i * a_step + k * a_along, a_step, at[2] + i * b_step + k * b_along, b_step, count - i));
      write(out, out_type, at[0] + i * out_step, out_step, total * (float)factor, count - i);
    }
  });
}

// Gathers rows of `bytes` from a table that has `rows` of them, or scatters them to it.
extern "C" int move_rows(char* out, const char* source, const i64* index, i64 count, i64 rows, i64 bytes, i64 scatters) {
  for (i64 at = 0; at < count; at++) {
    const i64 row = index[at] < 0 ? index[at] + rows : index[at];
    if (row < 0 || row >= rows) return 1;
    memcpy(out + (scatters ? row : at) * bytes, source + (scatters ? at : row) * bytes, bytes);
  }
  return 0;
}

// The places of the first `kept` of each row's numbers, in their order. Equal ones keep theirs, and NaN is largest.
extern "C" int order(const void* numbers, i64 type, i64* places, char* values, i64 rows, i64 size, i64 kept, i64 descending, i64 bytes) {
  std::vector<std::pair<double, i64>> own(size);
  for (i64 row = 0; row < rows; row++) {
    for (i64 at = 0; at < size; at++) {
      double x = type >= INT64 ? (double)whole_at(numbers, (Type)type, row * size + at) : float_at(numbers, (Type)type, row * size + at);
      x = x == x ? x : __builtin_inf();
      own[at] = {descending ? -x : x, at};
    }
    kept < size ? std::partial_sort(own.begin(), own.begin() + kept, own.end()) : std::sort(own.begin(), own.end());
    for (i64 at = 0; at < kept; at++) {
      places[row * kept + at] = own[at].second;
      memcpy(values + (row * kept + at) * bytes, (const char*)numbers + (row * size + own[at].second) * bytes, bytes);
    }
  }
  return 0;
}

extern "C" int histogram(const float* numbers, float* counts, i64 size, i64 bins, double low, double high) {
  std::fill(counts, counts + bins, 0);
  for (i64 at = 0; at < size; at++)
    if (numbers[at] >= low && numbers[at] <= high) counts[least((numbers[at] - low) * bins / (high - low), bins - 1)]++;
  return 0;
}

extern "C" int running_sum(const void* numbers, i64 type, void* out, i64 out_type, i64 size) {
  for (i64 at = 0, total = 0; at < size; at++) {
    total += type >= INT64 ? whole_at(numbers, (Type)type, at) : (i64)float_at(numbers, (Type)type, at);
    put_whole(out, (Type)out_type, at, total);
  }
  return 0;
}
