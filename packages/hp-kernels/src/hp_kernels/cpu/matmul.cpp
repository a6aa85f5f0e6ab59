// fp32 matmul for AMD's CPUs with AVX2, where MKL loses a tenth to rearranging its operands.
//
// Each thread copies a few columns of the weight into its L2 cache, and streams the rows past them as
// they lie. One thread makes each result in one order, so the threads' number does not change it.
#include "hp_vectors.h"

#if LANES == 8 && defined(__x86_64__)

#ifdef __clang__
#define MIX(a, b, ...) __builtin_shufflevector(a, b, __VA_ARGS__)
#else
#define MIX(a, b, ...) __builtin_shuffle(a, b, Ints{__VA_ARGS__})
#endif

// A tile of 4 rows by one panel fills the 16 registers. A block of panels, DEPTH deep, takes 288 KB.
constexpr i64 VECTORS = 3, PANEL = VECTORS * LANES, BLOCK = 2 * PANEL, DEPTH = 1536;
// Longer sums in one register would round more than MKL's do.
constexpr i64 SUMMED = 384;

INLINE void transpose(const float* from, i64 pitch, float* to) {
  Floats a[8], b[8];
  UNROLLED for (int i = 0; i < 8; i++) a[i] = load(from + i * pitch);
  UNROLLED for (int i = 0; i < 8; i += 2) {
    b[i] = MIX(a[i], a[i + 1], 0, 8, 1, 9, 4, 12, 5, 13);
    b[i + 1] = MIX(a[i], a[i + 1], 2, 10, 3, 11, 6, 14, 7, 15);
  }
  UNROLLED for (int i = 0; i < 8; i += 4) UNROLLED for (int j = 0; j < 2; j++) {
    a[i + 2 * j] = MIX(b[i + j], b[i + j + 2], 0, 1, 8, 9, 4, 5, 12, 13);
    a[i + 2 * j + 1] = MIX(b[i + j], b[i + j + 2], 2, 3, 10, 11, 6, 7, 14, 15);
  }
  UNROLLED for (int i = 0; i < 4; i++) {
    store(to + i * PANEL, MIX(a[i], a[i + 4], 0, 1, 2, 3, 8, 9, 10, 11));
    store(to + (i + 4) * PANEL, MIX(a[i], a[i + 4], 4, 5, 6, 7, 12, 13, 14, 15));
  }
}

// `b`'s first `depth` rows and `columns` as panels [depth, PANEL], the last one filled up with zeros.
static void pack(const float* b, i64 row_step, i64 column_step, i64 depth, i64 columns, float* panels) {
  if (columns % PANEL) memset(panels + columns / PANEL * PANEL * depth, 0, PANEL * depth * sizeof(float));
  if (column_step != 1) {
    for (i64 n = 0; n < columns; n += LANES)
      for (i64 k = 0; k < depth; k += LANES)
        transpose(b + n * column_step + k, column_step, panels + (n / PANEL * depth + k) * PANEL + n % PANEL);
    return;
  }
  for (i64 k = 0; k < depth; k++)
    UNROLLED for (i64 n = 0; n < BLOCK; n += LANES) {
      if (n >= columns) break;
      __builtin_prefetch(b + (k + 12) * row_step + n);
      store(panels + (n / PANEL * depth + k) * PANEL + n % PANEL, load(b + k * row_step + n));
    }
}

// c = start + a @ panel. `start` may be null, and is one row for all if its pitch is 0.
static __attribute__((noinline)) void tile(const float* a, i64 a_pitch, i64 rows, const float* panel, i64 depth, i64 columns,
                                           const float* start, i64 start_pitch, float* c, i64 c_pitch) {
  const float* row[4];
  UNROLLED for (int m = 0; m < 4; m++) {
    row[m] = a + least(m, rows - 1) * a_pitch;
    __builtin_prefetch(c + m * c_pitch, 1);
    __builtin_prefetch(c + m * c_pitch + PANEL - 1, 1);
  }
  Floats sums[4][VECTORS] = {};
#pragma GCC unroll 4
  for (i64 k = 0; k < depth; k++) {
    Floats b[VECTORS];
    UNROLLED for (int n = 0; n < VECTORS; n++) b[n] = load(panel + k * PANEL + n * LANES);
    UNROLLED for (int m = 0; m < 4; m++) {
      Floats factor = all(row[m][k]);
      UNROLLED for (int n = 0; n < VECTORS; n++) sums[m][n] += factor * b[n];
    }
  }
  UNROLLED for (int m = 0; m < 4; m++) UNROLLED for (int n = 0; n < VECTORS; n++)
    if (m < rows && n * LANES < columns)
      store(c + m * c_pitch + n * LANES, start ? sums[m][n] + load(start + m * start_pitch + n * LANES) : sums[m][n]);
}

// c [rows, columns] = start + a [rows, depth] @ b. One of b's steps is 1; depth and columns are multiples of 8.
extern "C" int matmul(const float* a, const float* b, i64 row_step, i64 column_step, const float* start, i64 start_pitch, float* c,
                      i64 rows, i64 depth, i64 columns, i64 threads) {
  // Threads take turns at blocks far apart, since a core fetches the lines next to those that it writes.
  i64 stripe = (columns + BLOCK * threads - 1) / (BLOCK * threads);
#pragma omp parallel for schedule(dynamic) num_threads(threads)
  for (i64 turn = 0; turn < stripe * threads; turn++) {
    i64 j = (turn % threads * stripe + turn / threads) * BLOCK;
    if (j >= columns) continue;
    alignas(64) float panels[DEPTH * BLOCK];
    i64 width = least(BLOCK, columns - j);
    for (i64 top = 0; top < depth; top += DEPTH) {
      i64 deep = least(DEPTH, depth - top), sums = (deep + SUMMED - 1) / SUMMED, each = (deep / 8 + sums - 1) / sums * 8;
      pack(b + top * row_step + j * column_step, row_step, column_step, deep, width, panels);
      for (i64 i = 0; i < rows; i += 4)
        for (i64 k = 0; k < deep; k += each)
          for (i64 n = 0; n < width; n += PANEL) {
            float* to = c + i * columns + j + n;
            bool first = top + k == 0;
            const float* from = !first ? to : start ? start + i * start_pitch + j + n : nullptr;
            tile(a + i * depth + top + k, depth, rows - i, panels + n * deep + k * PANEL, least(each, deep - k), width - n, from,
                 first ? start_pitch : columns, to, columns);
          }
    }
  }
  return 0;
}

extern "C" int block_columns() { return __builtin_cpu_is("amd") ? BLOCK : 0; }

#else

extern "C" int block_columns() { return 0; }

#endif
