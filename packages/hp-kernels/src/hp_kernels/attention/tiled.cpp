// Flash attention over ranges, with sums in fp32. tiled.py makes the tables and owns all memory.
//
// Where the CPU has dot products in bf16, a call in bf16 runs "in PAIRS": a lane of each factor holds two
// numbers that are neighbours along the depth. Probabilities are then rounded to bf16, as on a GPU.
//
// A tile is a few queries of the heads that share one key head. Its rows lie along the vectors, so the
// softmax needs no sum across lanes, and a causal mask wastes only a tile's width.
#include "hp_vectors.h"

constexpr int VECTORS = 3, ROWS = VECTORS * LANES, BLOCK = 64, WIDEST = 512;
constexpr float INF = __builtin_inff(), LOWEST = -__FLT_MAX__;
// From here on, a log-sum-exp in fp32 is too coarse to give the probabilities back. reference.py has the same bound.
constexpr float LARGE_LSE = 128;

typedef Floats Line[VECTORS];  // a number for each of a tile's rows

// [tokens, heads, width] in fp32 or bf16, with a contiguous last dimension.
struct View {
  char* data;
  i64 token_bytes, head_bytes, width, is_bf16;

  char* at(i64 token, i64 head) const { return data + token * token_bytes + head * head_bytes; }

  void read(i64 token, i64 head, float* to) const {
    const char* from = at(token, head);
    for (i64 d = 0; d < width; d += LANES)
      store(to + d, is_bf16 ? load((const bf16*)from + d, width - d) : load((const float*)from + d, width - d));
  }

  void write(i64 token, i64 head, const float* from) const {
    char* to = at(token, head);
    for (i64 d = 0; d < width; d += LANES)
      is_bf16 ? store((bf16*)to + d, load(from + d), width - d) : store((float*)to + d, load(from + d), width - d);
  }
};

struct Run { i64 start, end, causal, shift; };  // of keys; query q is at the position of key q + shift
struct Tile { i64 row, rows, first_run, end_run; };  // row = query * group + the head's place in its group
struct Part { i64 thread, head, first_tile, end_tile, first_key, end_key, sums; };

struct Call {
  View query, key, value, out, d_out, d_query, d_key, d_value;
  float* lse;     // [queries, heads]
  float* packed;  // [key heads, keys, pitch]: a key, and from `value_at` on its value; in pairs, each with the next
  float* sums;    // each part's gradients of its keys, laid out alike
  const Run* runs;
  const Tile* tiles;
  const Part* parts;
  i64 part_count, threads, keys, key_heads, group, window, pitch, value_at;
};

// As assembly, so that one template serves CPUs with and without these instructions.
#ifdef HAS_AVX512
INLINE bool has_pairs() { return __builtin_cpu_supports("avx512bf16"); }
INLINE void add_pairs(Floats& sum, Floats a, Floats b) { asm("vdpbf16ps %2, %1, %0" : "+v"(sum) : "v"(a), "v"(b)); }

// Both vectors in bf16, one after the other.
INLINE Floats rounded(Floats first, Floats second) {
  Floats both;
  asm("vcvtne2ps2bf16 %1, %2, %0" : "=v"(both) : "v"(first), "v"(second));
  return both;
}

// Both vectors in bf16, lane by lane.
INLINE Floats paired(Floats first, Floats second) {
  const Ints lanes = {0, 1, 2, 3, 4, 5, 6, 7, 8, 9, 10, 11, 12, 13, 14, 15};
  return (Floats)_mm512_permutexvar_epi16((__m512i)(lanes | (lanes + LANES) << 16), (__m512i)rounded(first, second));
}

INLINE Floats rounded_up(Floats x) { return _mm512_ceil_ps(x); }
#else
INLINE Floats rounded_up(Floats x) { return x; }
INLINE bool has_pairs() { return false; }
INLINE void add_pairs(Floats&, Floats, Floats) {}
INLINE Floats rounded(Floats first, Floats) { return first; }
INLINE Floats paired(Floats first, Floats) { return first; }
#endif

// c[m][n] += the sum over k of a[m][k * along] * b[k * step + n * LANES ...]. `kept` masks the bits of a.
template <bool PAIRS, int M, int N>
INLINE void multiply(const float* const (&a)[M], i64 along, const float* b, i64 step, i64 depth, Floats (&c)[M][N], uint32_t kept = ~0u) {
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; k++, b += step) {
    Floats row[N];
    UNROLLED for (int n = 0; n < N; n++) row[n] = load(b + n * LANES);
    UNROLLED for (int m = 0; m < M; m++) {
      Floats factor = (Floats)((Bits{} + *(const uint32_t*)(a[m] + k * along)) & kept);
      UNROLLED for (int n = 0; n < N; n++)
        if constexpr (PAIRS) add_pairs(c[m][n], factor, row[n]);
        else c[m][n] += factor * row[n];
    }
  }
}

// A dot product takes longer than a multiply-add, so more of them must be under way.
template <bool PAIRS>
constexpr int AT_ONCE = PAIRS ? 8 : 4;

// scores[key] = factor * the sum over d of keys[key, d] * columns[d]. `pitch` and `depth` count lanes.
template <bool PAIRS>
static void score(const float* keys, i64 pitch, i64 count, const Line* columns, i64 depth, float factor, Line* scores) {
  constexpr int M = AT_ONCE<PAIRS>;
  for (i64 key = 0; key < count; key += M) {
    Floats c[M][VECTORS] = {};
    const float* a[M];
    UNROLLED for (int m = 0; m < M; m++) a[m] = keys + least(key + m, count - 1) * pitch;
    multiply<PAIRS>(a, 1, (const float*)columns, ROWS, depth, c);
    UNROLLED for (int m = 0; m < M; m++) UNROLLED for (int n = 0; n < VECTORS; n++) scores[key + m][n] = c[m][n] * factor;
  }
}

// to[column, row] = from[row, column], for whole vectors of both.
static void transpose(const float* from, i64 rows, i64 columns, float* to) {
#ifdef HAS_AVX512
  for (i64 row = 0; row < rows; row += LANES)
    for (i64 column = 0; column < columns; column += LANES) {
      __m512i block[LANES];
      _Pragma("GCC unroll 16") for (i64 i = 0; i < LANES; i++) block[i] = _mm512_loadu_si512(from + (row + i) * columns + column);
      transpose(block);
      _Pragma("GCC unroll 16") for (i64 i = 0; i < LANES; i++) _mm512_storeu_si512(to + (column + i) * rows + row, block[i]);
    }
#else
  for (i64 column = 0; column < columns; column++)
    UNROLLED for (i64 row = 0; row < rows; row++) to[column * rows + row] = from[row * columns + column];
#endif
}

// columns[d] = columns[d] * kept + the sum over keys of values[key, d] * weights[key]
// In pairs, `weights` has a line for every two keys.
template <bool PAIRS>
static void gather(const float* values, i64 pitch, i64 count, const Line* weights, const Line kept, i64 width, Line* columns) {
  constexpr int M = AT_ONCE<PAIRS>;
  const i64 depth = count >> PAIRS, along = pitch << PAIRS;
  for (i64 d = 0; d < width; d += M) {
    Floats c[M][VECTORS] = {};
    const float* a[M];
    UNROLLED for (int m = 0; m < M; m++) a[m] = values + d + m;
    multiply<PAIRS>(a, along, (const float*)weights, ROWS, depth, c);
    if (PAIRS && count % 2) {  // The next key may be another document's, and NaN.
      UNROLLED for (int m = 0; m < M; m++) a[m] += depth * along;
      multiply<PAIRS>(a, 0, (const float*)(weights + depth), 0, 1, c, 0xffff);
    }
    UNROLLED for (int m = 0; m < M; m++) UNROLLED for (int n = 0; n < VECTORS; n++)
      columns[d + m][n] = columns[d + m][n] * kept[n] + c[m][n];
  }
}

// Lays weights out as `gather` takes them in pairs. `to` may be `weights`.
INLINE void pair_keys(const Line* weights, i64 count, Line* to) {
  for (i64 key = 0; key < count; key += 2)
    UNROLLED for (int n = 0; n < VECTORS; n++) to[key / 2][n] = paired(weights[key][n], key + 1 < count ? weights[key + 1][n] : Floats{});
}

// Lays weights out in place as `scatter` takes them in pairs.
INLINE void pair_rows(Line* weights, i64 count) {
  for (i64 key = 0; key < count; key++)
    UNROLLED for (int n = 0; n < VECTORS; n += 2) weights[key][n / 2] = rounded(weights[key][n], weights[key][least(n + 1, VECTORS - 1)]);
}

template <bool PAIRS, int N>
INLINE void scatter_vectors(const Line* weights, i64 count, const float* rows, i64 depth, i64 step, float* sums, i64 pitch) {
  for (i64 key = 0; key < count; key += 4) {
    Floats c[4][N] = {};
    const float* a[4];
    UNROLLED for (int m = 0; m < 4; m++) a[m] = (const float*)(weights + key + m);
    multiply<PAIRS>(a, 1, rows, step, depth, c);
    UNROLLED for (int m = 0; m < 4; m++) UNROLLED for (int n = 0; n < N; n++) {
      float* to = sums + (key + m) * pitch + n * LANES;
      if (key + m < count) store(to, load(to) + c[m][n]);
    }
  }
}

// sums[key, d] += the sum over the `used` rows of weights[key][row] * rows[row, d]
template <bool PAIRS>
static void scatter(const Line* weights, i64 count, const float* rows, i64 used, i64 step, float* sums, i64 pitch) {
  i64 d = 0, left = step / LANES, depth = (used + PAIRS) >> PAIRS;
  for (; LANES == 16 && left % 4 == 0 && left; left -= 4, d += 4 * LANES) scatter_vectors<PAIRS, 4>(weights, count, rows + d, depth, step, sums + d, pitch);
  for (; left == 3 || left > 4; left -= 3, d += 3 * LANES) scatter_vectors<PAIRS, 3>(weights, count, rows + d, depth, step, sums + d, pitch);
  for (; left >= 2; left -= 2, d += 2 * LANES) scatter_vectors<PAIRS, 2>(weights, count, rows + d, depth, step, sums + d, pitch);
  if (left) scatter_vectors<PAIRS, 1>(weights, count, rows + d, depth, step, sums + d, pitch);
}

// A tile's queries, or its outputs' gradients, laid out for their products with keys or values.
struct Columns {
  Line lines[WIDEST];
  float factor;  // on the products
};

INLINE i64 whole_vectors(i64 width) { return (width + LANES - 1) / LANES * LANES; }

// One tile of one key head.
template <bool PAIRS>
struct Place {
  const Call& call;
  const Tile& tile;
  i64 key_head;

  i64 query(i64 row) const { return (tile.row + row) / call.group; }
  i64 head(i64 row) const { return key_head * call.group + (tile.row + row) % call.group; }
  float& lse(i64 row) const { return call.lse[query(row) * call.key_heads * call.group + head(row)]; }
  const float* packed(i64 key) const { return call.packed + (key_head * call.keys + key) * call.pitch; }

  // As rows [ROWS, whole vectors] in fp32.
  void read_rows(const View& view, float* rows) const {
    i64 step = whole_vectors(view.width);
    for (i64 row = 0; row < tile.rows; row++) view.read(query(row), head(row), rows + row * step);
    memset(rows + tile.rows * step, 0, (ROWS - tile.rows) * step * sizeof(float));
  }

  // `rows` is room for [ROWS, whole vectors].
  void read_columns(const View& view, float* rows, float factor, Columns& columns) const {
    i64 width = view.width;
    columns.factor = factor;
    if (PAIRS) {
      memset(rows, 0, ROWS * width * sizeof(bf16));
      for (i64 row = 0; row < tile.rows; row++) memcpy((bf16*)rows + row * width, view.at(query(row), head(row)), width * sizeof(bf16));
    } else {
      read_rows(view, rows);
    }
    transpose(rows, ROWS, whole_vectors(width) >> PAIRS, (float*)columns.lines);
  }

  // `rows` is room for [ROWS, whole vectors].
  void write(const View& view, Line* columns, const Line factor, float* rows) const {
    i64 step = whole_vectors(view.width);
    for (i64 d = 0; d < view.width; d++) UNROLLED for (int n = 0; n < VECTORS; n++) columns[d][n] *= factor[n];
    transpose((const float*)columns, step, ROWS, rows);
    for (i64 row = 0; row < tile.rows; row++) view.write(query(row), head(row), rows + row * step);
  }

  // The products of `columns` with `count` keys or values, which lie `offset` into the packed ones.
  void products(const Columns& columns, const View& keys, i64 offset, i64 start, i64 count, Line* scores) const {
    // A key in bf16 is in pairs as it lies.
    const float* first = PAIRS ? (const float*)keys.at(start, key_head) : packed(start) + offset;
    score<PAIRS>(first, PAIRS ? keys.token_bytes / 4 : call.pitch, count, columns.lines, keys.width >> PAIRS, columns.factor, scores);
  }

  // Gives `visit` each block of keys that some row sees: its first key, its size and its masked scores.
  template <class Visit>
  void each_block(const Columns& queries, Visit visit) const {
    Line scores[BLOCK];
    Ints ahead[VECTORS];
    i64 first = query(0), last = query(tile.rows - 1), window = call.window;
    for (i64 row = 0; row < ROWS; row++) ahead[row / LANES][row % LANES] = query(least(row, tile.rows - 1)) - first;
    for (const Run* run = call.runs + tile.first_run; run < call.runs + tile.end_run; run++) {
      i64 start = window ? most(run->start, first + run->shift - window + 1) : run->start;
      i64 end = run->causal ? least(run->end, last + run->shift + 1) : run->end;
      for (; start < end; start += BLOCK) {
        i64 count = least(BLOCK, end - start);
        products(queries, call.key, 0, start, count, scores);
        for (i64 key = 0; key < count; key++) {
          i64 level = start + key - run->shift - first;  // how far ahead the query at this key's position is
          if (run->causal && level > 0)
            UNROLLED for (int n = 0; n < VECTORS; n++) scores[key][n] = ahead[n] < (int32_t)level ? all(-INF) : scores[key][n];
          if (window && level + window <= last - first)
            UNROLLED for (int n = 0; n < VECTORS; n++)
              scores[key][n] = ahead[n] >= (int32_t)(level + window) ? all(-INF) : scores[key][n];
        }
        visit(start, count, scores);
      }
    }
  }
};

// The online softmax: each row's largest score so far, and its sum of 2^(score - peak).
template <bool PAIRS>
struct Softmax {
  Line peak, total, kept;  // `kept` is the factor by which the last block has shrunk the earlier ones

  Softmax() {
    for (int n = 0; n < VECTORS; n++) peak[n] = all(LOWEST), total[n] = all(0);
  }

  // Turns a block's scores into their powers.
  __attribute__((always_inline)) void add(i64 count, Line* scores) {
    Line top, sum = {};
    UNROLLED for (int n = 0; n < VECTORS; n++) top[n] = peak[n];
    for (i64 key = 0; key < count; key++)
      UNROLLED for (int n = 0; n < VECTORS; n++) top[n] = scores[key][n] > top[n] ? scores[key][n] : top[n];
    // Under a whole peak, a power rounds to the same digits in bf16, however the keys fall into blocks.
    if (PAIRS) UNROLLED for (int n = 0; n < VECTORS; n++) top[n] = rounded_up(top[n]);
    for (i64 key = 0; key < count; key++)
      UNROLLED for (int n = 0; n < VECTORS; n++) sum[n] += scores[key][n] = power_of_two(scores[key][n] - top[n]);
    UNROLLED for (int n = 0; n < VECTORS; n++) {
      kept[n] = power_of_two(peak[n] - top[n]);
      total[n] = total[n] * kept[n] + sum[n];
      peak[n] = top[n];
    }
  }

  float lse(i64 row) const { return peak[row / LANES][row % LANES] / LOG2_E + __builtin_logf(total[row / LANES][row % LANES]); }
};

template <bool PAIRS>
static void forward_tile(const Place<PAIRS>& at, float scale) {
  const Call& call = at.call;
  float rows[ROWS * WIDEST];
  Line out[WIDEST], total = {}, inverse;  // `total` is the sum of the weights as they were rounded
  Columns queries;
  Softmax<PAIRS> softmax;
  at.read_columns(call.query, rows, scale * LOG2_E, queries);
  memset(out, 0, whole_vectors(call.value.width) * sizeof(Line));
  at.each_block(queries, [&](i64 start, i64 count, Line* scores) {
    softmax.add(count, scores);
    if (PAIRS) {
      Line sum = {};
      pair_keys(scores, count, scores);
      for (i64 key = 0; key < count; key += 2) UNROLLED for (int n = 0; n < VECTORS; n++) add_pairs(sum[n], paired(all(1), all(1)), scores[key / 2][n]);
      UNROLLED for (int n = 0; n < VECTORS; n++) total[n] = total[n] * softmax.kept[n] + sum[n];
    }
    gather<PAIRS>(at.packed(start) + call.value_at, call.pitch, count, scores, softmax.kept, call.value.width, out);
  });
  for (i64 row = 0; row < at.tile.rows; row++) at.lse(row) = softmax.lse(row);
  // A query that sees no key gives zeros.
  for (int n = 0; n < VECTORS; n++) inverse[n] = softmax.total[n] == 0.f ? all(0) : 1.f / (PAIRS ? total : softmax.total)[n];
  at.write(call.out, out, inverse, rows);
}

// Finds the rows' peaks and totals again, so that a probability is 2^(score - peak - rest) without a large term's rounding.
template <bool PAIRS>
static void renormalize(const Place<PAIRS>& at, const Columns& queries, Line peak, Line rest) {
  Softmax<PAIRS> softmax;
  at.each_block(queries, [&](i64, i64 count, Line* scores) { softmax.add(count, scores); });
  for (i64 row = 0; row < at.tile.rows; row++) {
    i64 n = row / LANES, lane = row % LANES;
    if (softmax.total[n][lane] == 0) continue;
    peak[n][lane] = softmax.peak[n][lane];
    // The two log-sum-exps differ only by a sink's share.
    rest[n][lane] = __builtin_log2f(softmax.total[n][lane]) + (at.lse(row) - softmax.lse(row)) * LOG2_E;
  }
}

// Lays rows [ROWS, step] out in place as `scatter` takes them in pairs.
static void interleave(float* rows, i64 step) {
  for (i64 row = 0; row < ROWS; row += 2)
    for (i64 d = 0; d < step; d += LANES) store(rows + row / 2 * step + d, paired(load(rows + row * step + d), load(rows + (row + 1) * step + d)));
}

template <bool PAIRS>
static void backward_tile(const Place<PAIRS>& at, const Part& part, float scale) {
  const Call& call = at.call;
  float query_rows[ROWS * WIDEST], d_out_rows[ROWS * WIDEST], out_row[WIDEST];
  Columns queries, d_outs;
  Line d_queries[WIDEST], d_scores[BLOCK], by_keys[BLOCK / 2], lse = {}, rest = {}, baseline = {}, ones;
  bool large = false;
  i64 used = at.tile.rows, key_step = whole_vectors(call.key.width), value_step = whole_vectors(call.value.width);
  at.read_columns(call.query, query_rows, scale * LOG2_E, queries);
  at.read_columns(call.d_out, d_out_rows, 1, d_outs);
  if (PAIRS) at.read_rows(call.query, query_rows), at.read_rows(call.d_out, d_out_rows);
  memset(d_queries, 0, key_step * sizeof(Line));
  for (i64 row = 0; row < used; row++) {
    Floats dot = {};
    call.out.read(at.query(row), at.head(row), out_row);
    for (i64 d = 0; d < value_step; d += LANES) dot += load(out_row + d) * load(d_out_rows + row * value_step + d);
    baseline[row / LANES][row % LANES] = sum_of(dot);
    lse[row / LANES][row % LANES] = at.lse(row) == -INF ? 0 : at.lse(row) * LOG2_E;
    large |= __builtin_fabsf(lse[row / LANES][row % LANES]) > LARGE_LSE * LOG2_E;
  }
  if (PAIRS) interleave(query_rows, key_step), interleave(d_out_rows, value_step);
  if (large) renormalize(at, queries, lse, rest);
  for (int n = 0; n < VECTORS; n++) ones[n] = all(1);
  at.each_block(queries, [&](i64 start, i64 count, Line* scores) {
    at.products(d_outs, call.value, call.value_at, start, count, d_scores);
    for (i64 key = 0; key < count; key++) UNROLLED for (int n = 0; n < VECTORS; n++) {
      Floats p = scores[key][n] = power_of_two(scores[key][n] - lse[n] - rest[n]);
      d_scores[key][n] = (d_scores[key][n] - baseline[n]) * scale * p;
    }
    float* sums = call.sums + (part.sums + start - part.first_key) * call.pitch;
    if (PAIRS) pair_keys(d_scores, count, by_keys), pair_rows(d_scores, count), pair_rows(scores, count);
    gather<PAIRS>(at.packed(start), call.pitch, count, PAIRS ? by_keys : d_scores, ones, call.key.width, d_queries);
    scatter<PAIRS>(d_scores, count, query_rows, used, key_step, sums, call.pitch);
    scatter<PAIRS>(scores, count, d_out_rows, used, value_step, sums + call.value_at, call.pitch);
  });
  at.write(call.d_query, d_queries, ones, query_rows);
}

template <bool PAIRS>
INLINE void pack_one(const View& view, i64 key, i64 next, i64 head, float* to) {
  if (!PAIRS) return view.read(key, head, to);
  for (i64 d = 0; d < view.width; d += LANES)
    store(to + d, paired(load((const bf16*)view.at(key, head) + d), load((const bf16*)view.at(next, head) + d)));
}

// For every thread of a parallel region. In pairs, only `gather` reads these: values forward, and keys backward.
template <bool PAIRS>
static void pack(const Call& call) {
#pragma omp for schedule(static)
  for (i64 key = 0; key < call.keys; key++)
    for (i64 head = 0, next = least(key + 1, call.keys - 1); head < call.key_heads; head++) {
      float* to = call.packed + (head * call.keys + key) * call.pitch;
      if (!PAIRS || call.sums) pack_one<PAIRS>(call.key, key, next, head, to);
      if (!PAIRS || !call.sums) pack_one<PAIRS>(call.value, key, next, head, to + call.value_at);
    }
}

// The parts are added in their order, so the result does not depend on which thread was first.
static void add_parts(const Call& call) {
#pragma omp for schedule(static)
  for (i64 key = 0; key < call.keys; key++) {
    const Part* part = call.parts;
    for (i64 head = 0; head < call.key_heads; head++) {
      float total[2 * WIDEST];
      i64 width = call.value_at + whole_vectors(call.value.width);
      memset(total, 0, width * sizeof(float));
      for (; part < call.parts + call.part_count && part->head == head; part++) {
        if (key < part->first_key || key >= part->end_key) continue;
        const float* own = call.sums + (part->sums + key - part->first_key) * call.pitch;
        for (i64 d = 0; d < width; d += LANES) store(total + d, load(total + d) + load(own + d));
      }
      call.d_key.write(key, head, total);
      call.d_value.write(key, head, total + call.value_at);
    }
  }
}

template <bool PAIRS>
static void attend_to(const Call call, float scale) {
#pragma omp parallel num_threads(call.threads)
  {
    pack<PAIRS>(call);
#pragma omp for schedule(dynamic)
    for (i64 thread = 0; thread < call.threads; thread++)
      for (const Part* part = call.parts; part < call.parts + call.part_count; part++) {
        if (part->thread != thread) continue;
        if (call.sums) memset(call.sums + part->sums * call.pitch, 0, (part->end_key - part->first_key) * call.pitch * sizeof(float));
        for (i64 tile = part->first_tile; tile < part->end_tile; tile++) {
          Place<PAIRS> at{call, call.tiles[tile], part->head};
          call.sums ? backward_tile(at, *part, scale) : forward_tile(at, scale);
        }
      }
    if (call.sums) add_parts(call);
  }
}

INLINE bool is_in_pairs(const View& view) { return view.is_bf16 && view.width % (2 * LANES) == 0 && view.token_bytes % 4 == 0; }

extern "C" int tile_rows() { return ROWS; }

// The backward, if the call has sums.
extern "C" int attend(const Call* call, double scale) {
  const bool pairs = has_pairs() && is_in_pairs(call->query) && is_in_pairs(call->key) && is_in_pairs(call->value) && (!call->sums || call->d_out.is_bf16);
  pairs ? attend_to<true>(*call, scale) : attend_to<false>(*call, scale);
  return 0;
}
