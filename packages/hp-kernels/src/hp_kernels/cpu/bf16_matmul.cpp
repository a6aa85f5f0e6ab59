// bf16 matmul for CPUs with AVX-512's bf16 dot products and no AMX. bf16_matmul.py owns all memory.
//
// c = start + the sum of one or two products, added up in fp32 and rounded once. A thread copies 64 columns
// of b into its L2 cache, and streams a's rows past them. One thread makes each result in one order, so the
// threads' number does not change it.
#include "hp_vectors.h"

#ifdef HAS_AVX512
#include <omp.h>

#define BF16 __attribute__((target("avx512bf16")))

typedef uint32_t Pair;  // two numbers that are neighbours along the depth, as the instruction takes them

// A tile of 6 rows by 4 vectors fills the registers. A panel of DEPTH takes 256 KB.
constexpr i64 ROWS = 6, VECTORS = 4, PANEL = VECTORS * LANES, DEPTH = 2048, PACKED_ROWS = 48, MOST_THREADS = 512;

struct Matrix { const bf16* data; i64 row_step, column_step; };  // One of the steps is 1.
struct Product { Matrix a, b; i64 depth; Pair* packed_a; };  // `packed_a` is null where a's rows are read as they lie

struct Call {
  Product products[2];
  i64 count, rows, columns, threads;
  void* c;           // bf16, or fp32 if `in_fp32`
  const bf16* bias;  // or null
  i64 in_fp32, adds_to_c;
  float* partial;  // [threads, rows, PANEL] if the depth takes several panels
};

INLINE __mmask32 first(i64 count) { return count >= 32 ? ~0u : count <= 0 ? 0 : (1u << count) - 1; }

// Pairs `count` numbers with those `step` further on, or with zeros, and fills up to WIDTH with zeros.
template <int WIDTH>
INLINE void pack_pairs(const bf16* from, i64 step, bool both, i64 count, Pair* to) {
  UNROLLED for (i64 line = 0; line < 4; line++) __builtin_prefetch(from + (24 + line / 2) * step + line % 2 * 32);
  UNROLLED for (i64 n = 0; n < WIDTH; n += LANES) {
    __mmask16 own = first(count - n);
    Bits low = widened((Halves)_mm256_maskz_loadu_epi16(own, from + n));
    Bits high = widened((Halves)_mm256_maskz_loadu_epi16(both ? own : 0, from + step + n));
    _mm512_storeu_si512(to + n, (__m512i)(low | high << 16));
  }
}

// `depth` rows of b from `top`, and `width` columns from `left`, as [pairs, PANEL]. The rest is zeros.
static void pack_b(const Matrix& b, i64 top, i64 depth, i64 left, i64 width, Pair* panel) {
  const bf16* from = b.data + top * b.row_step + left * b.column_step;
  if (b.column_step == 1) {
    for (i64 k = 0; k < depth; k += 2) pack_pairs<PANEL>(from + k * b.row_step, b.row_step, k + 1 < depth, width, panel + k / 2 * PANEL);
    return;
  }
  for (i64 n = 0; n < width; n += LANES)
    for (i64 k = 0; k < depth; k += 2 * LANES) {
      __m512i block[16];
#pragma GCC unroll 16
      for (i64 i = 0; i < 16; i++) block[i] = _mm512_maskz_loadu_epi16(n + i < width ? first(depth - k) : 0, from + (n + i) * b.column_step + k);
      // These rows are too short for the CPU to see a stream in them, so the next sixteen are asked for.
#pragma GCC unroll 16
      for (i64 i = 0; i < 16; i++) __builtin_prefetch(from + (n + LANES + i) * b.column_step + k);
      transpose(block);
#pragma GCC unroll 16
      for (i64 i = 0; i < 16; i++) _mm512_store_si512(panel + (k / 2 + i) * PANEL + n, block[i]);
    }
}

// For every thread of a parallel region: all of a as [groups, pairs, PACKED_ROWS], if its rows cannot be read in pairs.
static void pack_a(const Product& product, i64 rows) {
  const Matrix& a = product.a;
  const i64 pairs = (product.depth + 1) / 2;
#pragma omp for schedule(dynamic)
  for (i64 top = 0; top < rows; top += PACKED_ROWS)
    for (i64 k = 0; k < product.depth; k += 2) {
      const bf16* from = a.data + top * a.row_step + k * a.column_step;
      Pair* to = product.packed_a + top * pairs + k / 2 * PACKED_ROWS;
      if (a.row_step == 1) {
        pack_pairs<PACKED_ROWS>(from, a.column_step, k + 1 < product.depth, rows - top, to);
        continue;
      }
      for (i64 m = 0; m < least(PACKED_ROWS, rows - top); m++)
        to[m] = from[m * a.row_step] | (k + 1 < product.depth ? (Pair)from[m * a.row_step + 1] << 16 : 0);
    }
}

struct Slab { const Product* product; i64 top, depth; const Pair* panel; };  // a panel's share of one product

template <int V, int STEP>
BF16 INLINE void multiply(const Pair* (&a)[ROWS], const Pair* panel, i64 pairs, __m512 (&sums)[ROWS][V]) {
#pragma GCC unroll 2
  for (i64 k = 0; k < pairs; k++) {
    __m512i b[V];
    if (STEP > 1) __builtin_prefetch(a[0] + (k + 12) * STEP + ROWS);
    UNROLLED for (int n = 0; n < V; n++) b[n] = _mm512_load_si512(panel + k * PANEL + n * LANES);
    UNROLLED for (int m = 0; m < ROWS; m++) {
      __m512i factor = _mm512_set1_epi32(a[m][k * STEP]);
      UNROLLED for (int n = 0; n < V; n++) sums[m][n] = _mm512_dpbf16_ps(sums[m][n], (__m512bh)factor, (__m512bh)b[n]);
    }
  }
}

INLINE __m512 load_first(__mmask16 own, const bf16* from) { return (__m512)(widened((Halves)_mm256_maskz_loadu_epi16(own, from)) << 16); }

// One tile over these slabs. Its sums begin from `partial` unless it `opens`, and end there unless it `closes`.
template <int V>
BF16 static void tile(const Call& call, const Slab* slabs, i64 count, i64 row, i64 left, float* partial, bool opens, bool closes) {
  const i64 rows = least(ROWS, call.rows - row), at = row * call.columns + left;
  __m512 sums[ROWS][V] = {};
  if (closes) UNROLLED for (int m = 0; m < ROWS; m++) UNROLLED for (int n = 0; n < V; n++)
    __builtin_prefetch((char*)call.c + (at + m * call.columns + n * LANES) * (call.in_fp32 ? 4 : 2), 1);
  for (const Slab* slab = slabs; slab < slabs + count; slab++) {
    const Product& product = *slab->product;
    const Pair* a[ROWS];
    if (product.packed_a) {
      const Pair* from = product.packed_a + (row / PACKED_ROWS * ((product.depth + 1) / 2) + slab->top / 2) * PACKED_ROWS + row % PACKED_ROWS;
      UNROLLED for (int m = 0; m < ROWS; m++) a[m] = from + m;
      multiply<V, PACKED_ROWS>(a, slab->panel, (slab->depth + 1) / 2, sums);
    } else {
      UNROLLED for (int m = 0; m < ROWS; m++) {
        a[m] = (const Pair*)(product.a.data + (row + least(m, rows - 1)) * product.a.row_step + slab->top);
        __builtin_prefetch((const bf16*)a[m] + ROWS * product.a.row_step);
      }
      multiply<V, 1>(a, slab->panel, slab->depth / 2, sums);
    }
  }
  UNROLLED for (int m = 0; m < ROWS; m++) UNROLLED for (int n = 0; n < V; n++) {
    if (m >= rows) continue;
    __mmask16 own = first(call.columns - left - n * LANES);
    i64 in_c = at + m * call.columns + n * LANES, in_partial = (row + m) * PANEL + n * LANES;
    __m512 sum = opens ? sums[m][n] : sums[m][n] + _mm512_loadu_ps(partial + in_partial);
    if (!closes) {
      _mm512_storeu_ps(partial + in_partial, sum);
    } else if (call.in_fp32) {
      float* c = (float*)call.c + in_c;
      _mm512_mask_storeu_ps(c, own, call.adds_to_c ? sum + _mm512_maskz_loadu_ps(own, c) : sum);
    } else {
      bf16* c = (bf16*)call.c + in_c;
      if (call.adds_to_c) sum += load_first(own, c);
      if (call.bias) sum += load_first(own, call.bias + left + n * LANES);
      _mm256_mask_storeu_epi16(c, own, (__m256i)_mm512_cvtneps_pbh(sum));
    }
  }
}

// A thread's copy of some of b's columns, which it keeps while it works on them.
struct Packed {
  // A transposed block may write up to a vector of pairs beyond its slab.
  alignas(64) Pair panel[(DEPTH / 2 + 2 * LANES) * PANEL];
  i64 left = -1;  // the first column, if the panel holds the whole depth
};

// Some of the rows of one panel of c.
static void sweep(const Call& call, Packed& packed, i64 left, i64 first_tile, i64 end_tile, float* partial) {
  const i64 width = least(PANEL, call.columns - left);
  const auto run = width > 48 ? tile<4> : width > 32 ? tile<3> : width > 16 ? tile<2> : tile<1>;
  const Product *product = call.products, *end = product + call.count;
  for (i64 top = 0, opens = true; product < end; opens = false) {
    Slab slabs[2];
    i64 count = 0;
    for (i64 used = 0; product < end && used < DEPTH / 2; count++) {
      i64 depth = least(DEPTH - 2 * used, product->depth - top);
      if (packed.left != left) pack_b(product->b, top, depth, left, width, packed.panel + used * PANEL);
      slabs[count] = {product, top, depth, packed.panel + used * PANEL};
      used += (depth + 1) / 2, top += depth;
      if (top == product->depth) product++, top = 0;
    }
    packed.left = call.partial ? -1 : left;
    for (i64 at = first_tile; at < end_tile; at++) run(call, slabs, count, at * ROWS, left, partial, opens, product == end);
  }
}

// Each thread begins with its own share of the work, and then helps the others, which a busy core may slow.
extern "C" int matmul(const Call* given) {
  const Call call = *given;
  const i64 tiles = (call.rows + ROWS - 1) / ROWS, threads = least(call.threads, MOST_THREADS);
  // A deep panel is packed anew for each run of tiles, so its runs are longer.
  const i64 longest = call.partial ? 64 : 16, runs = (tiles + longest - 1) / longest;
  const i64 all = (call.columns + PANEL - 1) / PANEL * runs;
  struct alignas(64) { i64 next, end; } shares[MOST_THREADS];
  for (i64 thread = 0; thread < threads; thread++) shares[thread] = {all * thread / threads, all * (thread + 1) / threads};
#pragma omp parallel num_threads(threads)
  {
    for (const Product* product = call.products; product < call.products + call.count; product++)
      if (product->packed_a) pack_a(*product, call.rows);
    Packed packed;
    const i64 thread = omp_get_thread_num();
    for (i64 turn = 0; turn < threads; turn++) {
      auto& share = shares[(thread + turn) % threads];
      for (i64 at; (at = __atomic_fetch_add(&share.next, 1, __ATOMIC_RELAXED)) < share.end;)
        sweep(call, packed, at / runs * PANEL, tiles * (at % runs) / runs, tiles * (at % runs + 1) / runs,
              call.partial + thread * call.rows * PANEL);
    }
  }
  return 0;
}

extern "C" int is_for_this_cpu() { return __builtin_cpu_supports("avx512bf16") != 0; }

#else

extern "C" int is_for_this_cpu() { return 0; }

#endif
