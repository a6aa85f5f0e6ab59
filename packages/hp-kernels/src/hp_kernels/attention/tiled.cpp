// Flash attention over ranges, in fp32. tiled.py makes the tables and owns all memory.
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
  float* packed;  // [key heads, keys + 3, pitch]: a key, and from `value_at` on its value
  float* sums;    // each part's gradients of its keys, laid out alike
  const Run* runs;
  const Tile* tiles;
  const Part* parts;
  i64 part_count, threads, keys, key_heads, group, window, pitch, value_at;
};

// c[m][n] += the sum over k of a[m * across + k * along] * b[k * step + n * LANES ...]
template <int N>
INLINE void multiply(const float* a, i64 across, i64 along, const float* b, i64 step, i64 depth, Floats (&c)[4][N]) {
#pragma GCC unroll 2
  for (i64 k = 0; k < depth; k++, a += along, b += step) {
    Floats row[N];
    UNROLLED for (int n = 0; n < N; n++) row[n] = load(b + n * LANES);
    UNROLLED for (int m = 0; m < 4; m++) {
      Floats factor = all(a[m * across]);
      UNROLLED for (int n = 0; n < N; n++) c[m][n] += factor * row[n];
    }
  }
}

// scores[key] = the sum over d of keys[key, d] * columns[d], for `count` rounded up to 4.
static void score(const float* keys, i64 pitch, i64 count, const Line* columns, i64 width, Line* scores) {
  for (i64 key = 0; key < count; key += 4) {
    Floats c[4][VECTORS] = {};
    multiply(keys + key * pitch, pitch, 1, (const float*)columns, ROWS, width, c);
    UNROLLED for (int m = 0; m < 4; m++) UNROLLED for (int n = 0; n < VECTORS; n++) scores[key + m][n] = c[m][n];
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

#ifdef HAS_AVX512
INLINE bool scores_in_pairs(const View& rows, const View& keys) {
  return rows.is_bf16 && keys.is_bf16 && rows.width % (2 * LANES) == 0 && __builtin_cpu_supports("avx512bf16");
}

// `score` times `factor`, on keys as they lie in bf16. A lane of `columns` holds two numbers, which is twice as fast.
__attribute__((target("avx512bf16"))) static void score_in_pairs(const View& keys, i64 start, i64 head, i64 count, const Line* columns,
                                                                 float factor, Line* scores) {
  for (i64 key = 0; key < count; key += 4) {
    Floats c[4][VECTORS] = {};
    const int32_t* pairs[4];
    UNROLLED for (int m = 0; m < 4; m++) pairs[m] = (const int32_t*)keys.at(start + least(key + m, count - 1), head);
    for (i64 d = 0; d < keys.width / 2; d++)
      UNROLLED for (int m = 0; m < 4; m++) UNROLLED for (int n = 0; n < VECTORS; n++)
        c[m][n] = _mm512_dpbf16_ps(c[m][n], (__m512bh)_mm512_set1_epi32(pairs[m][d]), (__m512bh)columns[d][n]);
    UNROLLED for (int m = 0; m < 4; m++) UNROLLED for (int n = 0; n < VECTORS; n++) scores[key + m][n] = c[m][n] * factor;
  }
}
#else
INLINE bool scores_in_pairs(const View&, const View&) { return false; }
INLINE void score_in_pairs(const View&, i64, i64, i64, const Line*, float, Line*) {}
#endif

// A tile's queries, or its outputs' gradients, laid out for their products with keys or values.
struct Columns {
  Line lines[WIDEST];
  bool in_pairs;
  float factor;  // on the products; without pairs it is in `lines` already
};

// columns[d] = columns[d] * kept + the sum over keys of values[key, d] * weights[key]
static void gather(const float* values, i64 pitch, i64 count, const Line* weights, const Line kept, i64 width, Line* columns) {
  for (i64 d = 0; d < width; d += 4) {
    Floats c[4][VECTORS] = {};
    multiply(values + d, 1, pitch, (const float*)weights, ROWS, count, c);
    UNROLLED for (int m = 0; m < 4; m++) UNROLLED for (int n = 0; n < VECTORS; n++)
      columns[d + m][n] = columns[d + m][n] * kept[n] + c[m][n];
  }
}

template <int N>
INLINE void scatter_vectors(const Line* weights, i64 count, const float* rows, i64 used, i64 step, float* sums, i64 pitch) {
  for (i64 key = 0; key < count; key += 4) {
    Floats c[4][N] = {};
    multiply((const float*)(weights + key), ROWS, 1, rows, step, used, c);
    UNROLLED for (int m = 0; m < 4; m++) UNROLLED for (int n = 0; n < N; n++) {
      float* to = sums + (key + m) * pitch + n * LANES;
      if (key + m < count) store(to, load(to) + c[m][n]);
    }
  }
}

// sums[key, d] += the sum over the `used` rows of weights[key][row] * rows[row, d]
static void scatter(const Line* weights, i64 count, const float* rows, i64 used, i64 step, float* sums, i64 pitch) {
  i64 d = 0, left = step / LANES;
  for (; left == 3 || left > 4; left -= 3, d += 3 * LANES) scatter_vectors<3>(weights, count, rows + d, used, step, sums + d, pitch);
  for (; left >= 2; left -= 2, d += 2 * LANES) scatter_vectors<2>(weights, count, rows + d, used, step, sums + d, pitch);
  if (left) scatter_vectors<1>(weights, count, rows + d, used, step, sums + d, pitch);
}

INLINE i64 whole_vectors(i64 width) { return (width + LANES - 1) / LANES * LANES; }

// One tile of one key head.
struct Place {
  const Call& call;
  const Tile& tile;
  i64 key_head;

  i64 query(i64 row) const { return (tile.row + row) / call.group; }
  i64 head(i64 row) const { return key_head * call.group + (tile.row + row) % call.group; }
  float& lse(i64 row) const { return call.lse[query(row) * call.key_heads * call.group + head(row)]; }
  const float* packed(i64 key) const { return call.packed + (key_head * (call.keys + 3) + key) * call.pitch; }

  // As rows [ROWS, whole vectors], and as columns for products with `keys`.
  void read(const View& view, const View& keys, float* rows, float factor, Columns& columns) const {
    i64 width = view.width, step = whole_vectors(width);
    columns.factor = factor;
    if ((columns.in_pairs = scores_in_pairs(view, keys))) {
      memset(rows, 0, ROWS * width * sizeof(bf16));
      for (i64 row = 0; row < tile.rows; row++) memcpy((bf16*)rows + row * width, view.at(query(row), head(row)), width * sizeof(bf16));
      transpose(rows, ROWS, width / 2, (float*)columns.lines);
    }
    for (i64 row = 0; row < tile.rows; row++) view.read(query(row), head(row), rows + row * step);
    memset(rows + tile.rows * step, 0, (ROWS - tile.rows) * step * sizeof(float));
    if (columns.in_pairs) return;
    transpose(rows, ROWS, step, (float*)columns.lines);
    for (i64 d = 0; d < width; d++) UNROLLED for (int n = 0; n < VECTORS; n++) columns.lines[d][n] *= factor;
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
    if (columns.in_pairs) return score_in_pairs(keys, start, key_head, count, columns.lines, columns.factor, scores);
    score(packed(start) + offset, call.pitch, count, columns.lines, keys.width, scores);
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

static void forward_tile(const Place& at, float scale) {
  const Call& call = at.call;
  float rows[ROWS * WIDEST];
  Line out[WIDEST], inverse;
  Columns queries;
  Softmax softmax;
  at.read(call.query, call.key, rows, scale * LOG2_E, queries);
  memset(out, 0, whole_vectors(call.value.width) * sizeof(Line));
  at.each_block(queries, [&](i64 start, i64 count, Line* scores) {
    softmax.add(count, scores);
    gather(at.packed(start) + call.value_at, call.pitch, count, scores, softmax.kept, call.value.width, out);
  });
  for (i64 row = 0; row < at.tile.rows; row++) at.lse(row) = softmax.lse(row);
  // A query that sees no key gives zeros.
  for (int n = 0; n < VECTORS; n++) inverse[n] = softmax.total[n] == 0.f ? all(0) : 1.f / softmax.total[n];
  at.write(call.out, out, inverse, rows);
}

// Finds the rows' peaks and totals again, so that a probability is 2^(score - peak - rest) without a large term's rounding.
static void renormalize(const Place& at, const Columns& queries, Line peak, Line rest) {
  Softmax softmax;
  at.each_block(queries, [&](i64, i64 count, Line* scores) { softmax.add(count, scores); });
  for (i64 row = 0; row < at.tile.rows; row++) {
    i64 n = row / LANES, lane = row % LANES;
    if (softmax.total[n][lane] == 0) continue;
    peak[n][lane] = softmax.peak[n][lane];
    // The two log-sum-exps differ only by a sink's share.
    rest[n][lane] = __builtin_log2f(softmax.total[n][lane]) + (at.lse(row) - softmax.lse(row)) * LOG2_E;
  }
}

static void backward_tile(const Place& at, const Part& part, float scale) {
  const Call& call = at.call;
  float query_rows[ROWS * WIDEST], d_out_rows[ROWS * WIDEST], out_row[WIDEST];
  Columns queries, d_outs;
  Line d_queries[WIDEST], d_scores[BLOCK], lse = {}, rest = {}, baseline = {}, ones;
  bool large = false;
  i64 used = at.tile.rows, key_step = whole_vectors(call.key.width), value_step = whole_vectors(call.value.width);
  at.read(call.query, call.key, query_rows, scale * LOG2_E, queries);
  at.read(call.d_out, call.value, d_out_rows, 1, d_outs);
  memset(d_queries, 0, key_step * sizeof(Line));
  for (i64 row = 0; row < used; row++) {
    Floats dot = {};
    call.out.read(at.query(row), at.head(row), out_row);
    for (i64 d = 0; d < value_step; d += LANES) dot += load(out_row + d) * load(d_out_rows + row * value_step + d);
    baseline[row / LANES][row % LANES] = sum_of(dot);
    lse[row / LANES][row % LANES] = at.lse(row) == -INF ? 0 : at.lse(row) * LOG2_E;
    large |= __builtin_fabsf(lse[row / LANES][row % LANES]) > LARGE_LSE * LOG2_E;
  }
  if (large) renormalize(at, queries, lse, rest);
  for (int n = 0; n < VECTORS; n++) ones[n] = all(1);
  at.each_block(queries, [&](i64 start, i64 count, Line* scores) {
    at.products(d_outs, call.value, call.value_at, start, count, d_scores);
    for (i64 key = 0; key < count; key++) UNROLLED for (int n = 0; n < VECTORS; n++) {
      Floats p = scores[key][n] = power_of_two(scores[key][n] - lse[n] - rest[n]);
      d_scores[key][n] = (d_scores[key][n] - baseline[n]) * scale * p;
    }
    float* sums = call.sums + (part.sums + start - part.first_key) * call.pitch;
    gather(at.packed(start), call.pitch, count, d_scores, ones, call.key.width, d_queries);
    scatter(d_scores, count, query_rows, used, key_step, sums, call.pitch);
    scatter(scores, count, d_out_rows, used, value_step, sums + call.value_at, call.pitch);
  });
  at.write(call.d_query, d_queries, ones, query_rows);
}

// For every thread of a parallel region. Keys are scored four at a time, so three spare ones follow.
static void pack(const Call& call) {
#pragma omp for schedule(static)
  for (i64 key = 0; key < call.keys + 3; key++)
    for (i64 head = 0; head < call.key_heads; head++) {
      float* to = call.packed + (head * (call.keys + 3) + key) * call.pitch;
      if (key >= call.keys) {
        memset(to, 0, call.pitch * sizeof(float));
        continue;
      }
      call.key.read(key, head, to);
      call.value.read(key, head, to + call.value_at);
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

extern "C" int tile_rows() { return ROWS; }

// The backward, if the call has sums.
extern "C" int attend(const Call* given, double scale) {
  const Call call = *given;
#pragma omp parallel num_threads(call.threads)
  {
    pack(call);
#pragma omp for schedule(dynamic)
    for (i64 thread = 0; thread < call.threads; thread++)
      for (const Part* part = call.parts; part < call.parts + call.part_count; part++) {
        if (part->thread != thread) continue;
        if (call.sums) memset(call.sums + part->sums * call.pitch, 0, (part->end_key - part->first_key) * call.pitch * sizeof(float));
        for (i64 tile = part->first_tile; tile < part->end_tile; tile++) {
          Place at{call, call.tiles[tile], part->head};
          call.sums ? backward_tile(at, *part, scale) : forward_tile(at, scale);
        }
      }
    if (call.sums) add_parts(call);
  }
  return 0;
}
