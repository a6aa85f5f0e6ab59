// The product of a few tokens and a large weight, as in generation, where reading the weight is the work.
//
// The weight is read once, as it lies, and its next rows are fetched while these are multiplied. Each result
// is one dot product in fp32 and in one order, so neither the other tokens nor the threads' number changes it.
#include <stdlib.h>

#include <vector>

#include "hp_team.h"
#include "hp_vectors.h"

// A tile of sums, a vector of each token and one of the weight fill the registers.
constexpr int TOKENS = LANES == 16 ? 4 : 3, OUTPUTS = 4;
// A task's part of the weight stays in the first cache while the tokens pass it.
constexpr i64 LINE = 64, AHEAD = 2048, TASK_BYTES = 32 << 10, TASK_COLUMNS = 256;

// How a tile reads its operands, and multiplies them.
template <class Number>
struct Widening {
  typedef Number T;
  static constexpr i64 STEP = LANES;
  INLINE Floats read(const T* from, i64 count) { return load(from, count); }
  INLINE void add(Floats& sum, Floats a, Floats b) { sum += a * b; }
};

#ifdef HAS_AVX512
struct InPairs {
  typedef bf16 T;
  static constexpr i64 STEP = 2 * LANES;
  INLINE Floats read(const T* from, i64 count) {
    return (Floats)(count >= STEP ? _mm512_loadu_si512(from) : _mm512_maskz_loadu_epi16((1u << count) - 1, from));
  }
  // The intrinsic would need a target of its own on every function that it is inlined into.
  INLINE void add(Floats& sum, Floats a, Floats b) { asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }
};
#endif

// The sums of each token's vectors, in OUTPUTS lanes for each token.
template <int M>
INLINE void add_up(const Floats (&sums)[M][OUTPUTS], float (&totals)[16]) {
#ifdef HAS_AVX512
  Floats rows[4];
  UNROLLED for (int m = 0; m < 4; m++) {
    const auto& x = sums[m < M ? m : 0];
    Floats a = _mm512_unpacklo_ps(x[0], x[1]) + _mm512_unpackhi_ps(x[0], x[1]);
    Floats b = _mm512_unpacklo_ps(x[2], x[3]) + _mm512_unpackhi_ps(x[2], x[3]);
    rows[m] = _mm512_shuffle_ps(a, b, 0x44) + _mm512_shuffle_ps(a, b, 0xee);
  }
  auto joined = [](Floats a, Floats b) { return _mm512_shuffle_f32x4(a, b, 0x88) + _mm512_shuffle_f32x4(a, b, 0xdd); };
  store(totals, joined(joined(rows[0], rows[1]), joined(rows[2], rows[3])));
#else
  for (int at = 0; at < M * OUTPUTS; at++) totals[at] = sum_of(sums[at / OUTPUTS][at % OUTPUTS]);
#endif
}

// A weight in bitsandbytes' blocks of 64 four-bit codes. Without `nested_scales`, the scales are floats.
struct FourBit {
  const uint8_t *codes, *scales;
  const float *values, *nested_map, *nested_scales, *offset;
  i64 rounds_to_bf16;
};

// Decodes `count` numbers from `first` on. Both are whole blocks.
template <class T>
static void decode(const FourBit& weight, i64 first, i64 count, T* to) {
  for (i64 block = first / 64; block < (first + count) / 64; block++, to += 64) {
    const uint8_t* codes = weight.codes + block * 32;
    __builtin_prefetch(codes + AHEAD, 0, 2);
    float scale = weight.nested_scales ? weight.nested_map[weight.scales[block]] * weight.nested_scales[block / 256] : 0;
    asm("" : "+g"(scale));  // As in bitsandbytes, the product is rounded before the sum.
    scale = weight.nested_scales ? scale + *weight.offset : ((const float*)weight.scales)[block];
    T table[16];
    for (int at = 0; at < 16; at += LANES) {
      Floats own = load(weight.values + at) * scale;
      bf16 rounded[LANES];
      if (sizeof(T) > 2 && weight.rounds_to_bf16) store(rounded, own), own = load(rounded);
      store(table + at, own);
    }
#ifdef HAS_AVX512
    // Each byte goes to two lanes, of which the first takes its high half. A permutation reads few bits.
    if constexpr (sizeof(T) == 2) {
      const __m512i values = _mm512_broadcast_i64x4(_mm256_loadu_si256((const __m256i*)table));
      UNROLLED for (int at = 0; at < 2; at++) {
        const Bits bytes = (Bits)_mm512_cvtepu8_epi32(_mm_loadu_si128((const __m128i*)codes + at));
        _mm512_storeu_si512(to + 32 * at, _mm512_permutexvar_epi16((__m512i)(bytes >> 4 | bytes << 16), values));
      }
    } else {
      UNROLLED for (int at = 0; at < 4; at++) {
        const __m512i bytes = _mm512_cvtepu8_epi64(_mm_loadl_epi64((const __m128i*)(codes + 8 * at)));
        store(to + 16 * at, _mm512_permutexvar_ps(bytes >> 4 | bytes << 32, load(table)));
      }
    }
#else
    for (int at = 0; at < 32; at++) to[2 * at] = table[codes[at] >> 4], to[2 * at + 1] = table[codes[at] & 15];
#endif
  }
}

// c [rows, columns] = start + a [rows, depth] @ weight [columns, depth]^T.
// `start` may be null, and is one row for all if its pitch is 0.
template <class T>
struct Product {
  const T *a, *weight, *start;
  T* c;
  i64 start_pitch, rows, depth, columns;
  const FourBit* packed = nullptr;  // in place of `weight`
};

// The lines of the weight that a tile asks for, so many at each step.
struct Stream { const char *next, *end; i64 lines; };

// M tokens by up to OUTPUTS of the weight's `width` rows. `to` has TASK_COLUMNS for each token.
template <class Way, int M>
static void tile(const typename Way::T* x, const typename Way::T* weight, i64 depth, i64 width, float* to, Stream& given) {
  const typename Way::T* w[OUTPUTS];
  Stream stream = given;
  UNROLLED for (int n = 0; n < OUTPUTS; n++) w[n] = weight + least(n, width - 1) * depth;
  Floats sums[M][OUTPUTS] = {};
  auto step = [&](i64 k, i64 count) __attribute__((always_inline)) {
    Floats own[M];
    UNROLLED for (int m = 0; m < M; m++) own[m] = Way::read(x + m * depth + k, count);
    UNROLLED for (int n = 0; n < OUTPUTS; n++) {
      Floats factor = Way::read(w[n] + k, count);
      UNROLLED for (int m = 0; m < M; m++) Way::add(sums[m][n], own[m], factor);
    }
  };
  i64 k = 0;
  for (; k + Way::STEP <= depth && stream.next < stream.end; k += Way::STEP) {
    __builtin_prefetch(stream.next);
    if (stream.lines > 1) __builtin_prefetch(stream.next + LINE);
    if (stream.lines > 2) __builtin_prefetch(stream.next + 2 * LINE), __builtin_prefetch(stream.next + 3 * LINE);
    stream.next += stream.lines * LINE;
    step(k, Way::STEP);
  }
#pragma GCC unroll 2
  for (; k + Way::STEP <= depth; k += Way::STEP) step(k, Way::STEP);
  if (k < depth) step(k, depth - k);
  given.next = stream.next;
  float totals[16] = {};
  add_up(sums, totals);
  UNROLLED for (int m = 0; m < M; m++) memcpy(to + m * TASK_COLUMNS, totals + m * OUTPUTS, OUTPUTS * sizeof(float));
}

// All rows of `count` columns.
template <class Way, class T>
static void multiply_columns(const Product<T>& p, i64 column, i64 count) {
  const i64 tiles = (p.rows + TOKENS - 1) / TOKENS, bytes = count * p.depth * sizeof(T);
  T* decoded = p.packed ? (T*)aligned_alloc(LINE, bytes) : nullptr;
  if (decoded) decode(*p.packed, column * p.depth, count * p.depth, decoded);
  const T* weight = decoded ? decoded : p.weight + column * p.depth;
  // The first rows of tokens read all of these columns, and a tile reads several of them side by side.
  const char* ahead = (const char*)weight + AHEAD + (tiles > 1 ? bytes : OUTPUTS * p.depth * sizeof(T));
  Stream stream = {ahead, decoded ? ahead : ahead + bytes, (i64)(OUTPUTS * Way::STEP * sizeof(T) + tiles * LINE - 1) / (tiles * LINE)};
  for (i64 row = 0; row < p.rows; row += TOKENS) {
    const i64 rows = least(TOKENS, p.rows - row);
    const T* x = p.a + row * p.depth;
    alignas(64) float totals[TOKENS * TASK_COLUMNS];
    for (i64 at = 0; at < count; at += OUTPUTS)
      (rows == TOKENS ? tile<Way, TOKENS> : rows == 3 ? tile<Way, 3> : rows == 2 ? tile<Way, 2> : tile<Way, 1>)(
          x, weight + at * p.depth, p.depth, count - at, totals + at, stream);
    for (i64 m = 0; m < rows; m++)
      for (i64 at = 0; at < count; at += LANES) {
        Floats sum = load(totals + m * TASK_COLUMNS + at, count - at);
        if (p.start) sum += load(p.start + (row + m) * p.start_pitch + column + at, count - at);
        store(p.c + (row + m) * p.columns + column + at, sum, count - at);
      }
  }
  free(decoded);
}

// `product` gives each group's. All have the same depth and columns.
template <class T, class Products>
static void multiply(i64 groups, i64 depth, i64 columns, i64 threads, Products product) {
  auto run = multiply_columns<Widening<T>, T>;
#ifdef HAS_AVX512
  if constexpr (sizeof(T) == 2) run = __builtin_cpu_supports("avx512bf16") ? multiply_columns<InPairs, T> : run;
#endif
  const i64 some = least(most(TASK_BYTES / (depth * sizeof(T) * OUTPUTS), 1) * OUTPUTS, TASK_COLUMNS), tasks = (columns + some - 1) / some;
  each_task(groups * tasks, depth * columns * (i64)sizeof(T) > TASK_BYTES ? threads : 1, [&](i64 task) {
    const i64 column = task % tasks * some;
    run(product(task / tasks), column, least(some, columns - column));
  });
}

extern "C" int few_rows(const void* a, const void* weight, const void* start, i64 start_pitch, void* c, i64 rows, i64 depth,
                        i64 columns, i64 is_bf16, i64 threads) {
  return typed(is_bf16, [&](auto type) {
    typedef decltype(type) T;
    const Product<T> product = {(const T*)a, (const T*)weight, (const T*)start, (T*)c, start_pitch, rows, depth, columns};
    multiply<T>(1, depth, columns, threads, [=](i64) { return product; });
  });
}

// The rows up to each of `ends` take the next of the weights [groups, columns, depth]. Unused ones are not read.
extern "C" int grouped(const void* a, const void* weights, const int32_t* ends, i64 groups, void* c, i64 rows, i64 depth,
                       i64 columns, i64 is_bf16, i64 threads) {
  return typed(is_bf16, [&](auto type) {
    typedef decltype(type) T;
    std::vector<Product<T>> used;
    for (i64 group = 0, first = 0; group < groups; group++)
      if (const i64 count = least(ends[group], rows) - first; count > 0) {
        used.push_back({(const T*)a + first * depth, (const T*)weights + group * columns * depth, nullptr, (T*)c + first * columns, 0, count, depth, columns});
        first += count;
      }
    multiply<T>(used.size(), depth, columns, threads, [&](i64 at) { return used[at]; });
  });
}

extern "C" int four_bit(const void* a, const uint8_t* codes, const uint8_t* scales, const float* values, const float* nested_map,
                        const float* nested_scales, const float* offset, void* c, const i64 (&sizes)[6]) {
  const i64 rows = sizes[0], columns = sizes[1], depth = sizes[2], is_bf16 = sizes[4], threads = sizes[5];
  const FourBit weight = {codes, scales, values, nested_map, nested_scales, offset, sizes[3]};
  return typed(is_bf16, [&](auto type) {
    typedef decltype(type) T;
    const Product<T> product = {(const T*)a, nullptr, nullptr, (T*)c, 0, rows, depth, columns, &weight};
    multiply<T>(1, depth, columns, threads, [=](i64) { return product; });
  });
}
