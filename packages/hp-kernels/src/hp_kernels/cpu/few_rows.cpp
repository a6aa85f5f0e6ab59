// fp32 product of a few tokens and a large weight, as in generation, where reading the weight is the work.
//
// The weight is read once, as it lies, and its next rows are fetched while these are multiplied. Each result
// is one dot product in one order, so neither the other tokens nor the threads' number changes it.
#include "hp_vectors.h"

// A tile of sums, a vector of each token and one of the weight fill the registers.
constexpr i64 TOKENS = LANES == 16 ? 4 : 3, OUTPUTS = LANES == 16 ? 6 : 4;

template <int WIDTH> INLINE float halving_sum(const float* from) {
  if constexpr (WIDTH == 1) {
    return from[0];
  } else {
    typedef float Half __attribute__((vector_size(WIDTH * 2), aligned(4)));
    Half sum = *(const Half*)from + *(const Half*)(from + WIDTH / 2);
    return halving_sum<WIDTH / 2>((const float*)&sum);
  }
}

// c [rows, columns] = start + a [rows, depth] @ weight [columns, depth]^T. depth is a multiple of 16.
// `start` may be null, and is one row for all if its pitch is 0.
extern "C" int few_rows(const float* a, const float* weight, const float* start, i64 start_pitch, float* c, i64 rows, i64 depth,
                        i64 columns, i64 threads) {
  i64 tiles = (rows + TOKENS - 1) / TOKENS, lines = (OUTPUTS + tiles - 1) / tiles;
#pragma omp parallel for schedule(static) num_threads(threads)
  for (i64 j = 0; j < columns; j += OUTPUTS) {
    const float *w[OUTPUTS], *ahead = weight + (j + OUTPUTS) * depth, *end = ahead + OUTPUTS * depth;
    UNROLLED for (int n = 0; n < OUTPUTS; n++) w[n] = weight + least(j + n, columns - 1) * depth;
    for (i64 i = 0; i < rows; i += TOKENS) {
      const float* x[TOKENS];
      UNROLLED for (int m = 0; m < TOKENS; m++) x[m] = a + least(i + m, rows - 1) * depth;
      Floats sums[TOKENS][OUTPUTS] = {};
      for (i64 k = 0; k < depth; k += LANES) {
        for (i64 line = 0; line < lines && ahead < end; line++, ahead += LANES) __builtin_prefetch(ahead, 0, 2);
        Floats own[TOKENS];
        UNROLLED for (int m = 0; m < TOKENS; m++) own[m] = load(x[m] + k);
        UNROLLED for (int n = 0; n < OUTPUTS; n++) {
          Floats factor = load(w[n] + k);
          UNROLLED for (int m = 0; m < TOKENS; m++) sums[m][n] += own[m] * factor;
        }
      }
      UNROLLED for (int m = 0; m < TOKENS; m++) UNROLLED for (int n = 0; n < OUTPUTS; n++)
        if (i + m < rows && j + n < columns) {
          Floats sum = sums[m][n];
          c[(i + m) * columns + j + n] = halving_sum<LANES>((const float*)&sum) + (start ? start[(i + m) * start_pitch + j + n] : 0);
        }
    }
  }
  return 0;
}
