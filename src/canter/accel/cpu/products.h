/* The one kernel for matrix products and convolutions. `Product` in `lower/loops.py` says what it computes. */

#define AXES 3
typedef struct { int64_t size, one, other; } axis_t; /* With its strides in the two operands that have it. */
typedef struct {
    int64_t count, out_step, left_step, right_step;
    axis_t rows[AXES];  /* Of `out` and `left`. */
    axis_t terms[AXES]; /* Of `left` and `right`. */
    int64_t columns, column_step, adds, is_threaded;
    int64_t is_paired;
    void *piece_count, *multiply_pairs; /* Only if it is paired. */
} product_t;

/* A tile of the result stays in registers: ROWS x VECTORS of them, or TALL rows where it is narrower. Vectors of four
   are NEON's on ARM, where 24 of the 32 registers hold the tile, and SSE's on an x86 without AVX. */
#if defined(__AVX512F__)
#define WIDTH 16
#define LANES(f, b) QUAD(f, b, 0), QUAD(f, b, 4), QUAD(f, b, 8), QUAD(f, b, 12)
#elif defined(__AVX__)
#define WIDTH 8
#define LANES(f, b) QUAD(f, b, 0), QUAD(f, b, 4)
#else
#define WIDTH 4
#define LANES(f, b) QUAD(f, b, 0)
#endif
#if defined(__AVX512F__) || defined(__aarch64__)
#define VECTORS 4
#else
#define VECTORS 2
#endif
#define LINE (16 / WIDTH) /* Vectors in a cache line. */
#define ROWS 6
#define TALL 8
#define SHORT 4 /* For the last rows. */
#define PANEL 512   /* Vectors of `right` that are laid out at a time, for the L1 cache. */
#define MAX_DEPTH 256 /* Terms that are taken at a time, at most. */
#define TRANSPOSED_DEPTH 64  /* Likewise where `left` is transposed: each term then has its own cache lines. */
#define BLOCK_ROWS 264 /* Of `out`, finished at a time within the L2 cache. A multiple of both heights. */
#define BLOCK_COLUMNS 512
#define NOINLINE static __attribute__((noinline)) /* One copy compiles faster than several. */
#define QUAD(f, b, i) f(i, b), f(i + 1, b), f(i + 2, b), f(i + 3, b)
typedef float vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));
typedef int32_t lanes_t __attribute__((vector_size(4 * WIDTH)));

/* Builds forbid the compiler to fuse a multiplication with an addition, except here. */
#ifdef __clang__
#pragma clang fp contract(fast)
#define shuffle(x, y, f, b) __builtin_shufflevector(x, y, LANES(f, b))
#else
#pragma GCC optimize("fp-contract=fast", "no-tree-vectorize", "no-tree-loop-distribute-patterns")
#ifdef __aarch64__ /* Or it loads all the rows' terms first, for which there are too few registers. */
#pragma GCC optimize("no-schedule-insns")
#endif
#define shuffle(x, y, f, b) __builtin_shuffle(x, y, (lanes_t){LANES(f, b)})
#endif

/* For bfloat16 this file is built again with PAIRS. Words are moved about just as before, but each holds two terms. */
#define SAME(i, x) x
#define broadcast(x) ((vector){LANES(SAME, x)})
#ifndef PAIRS
#define multiply_add(total, x, y) total += (x) * (y)
#elif defined(__AVX512BF16__)
#define multiply_add(total, x, y) __asm__("vdpbf16ps %2, %1, %0" : "+v"(total) : "v"(broadcast(x)), "v"(y))
#else
#define high(words) ((vector)((lanes_t)(words) & ~0xffff))
#define low(words) ((vector)((lanes_t)(words) << 16))
#define multiply_add(total, x, y) total = total + high(broadcast(x)) * high(y) + low(broadcast(x)) * low(y)
#endif

INLINE vector load_part(const float *from, int64_t count) {
#ifdef __AVX512F__
    return __builtin_ia32_loadups512_mask((const void *)from, (vector){0}, (1 << count) - 1);
#elif defined(__AVX2__)
#define ITSELF(i, b) i
    return __builtin_ia32_maskloadps256((const void *)from, (lanes_t){LANES(ITSELF, 0)} < (int32_t)count);
#else
    if (count == WIDTH) return *(const vector *)from;
    vector part = {0};
    for (int lane = 0; lane < count; lane++) part[lane] = from[lane];
    return part;
#endif
}

INLINE void store_part(float *to, vector part, int64_t count) {
#ifdef __AVX512F__
    __builtin_ia32_storeups512_mask((void *)to, part, (1 << count) - 1);
#else
    for (int lane = 0; lane < count; lane++) to[lane] = part[lane];
#endif
}

/* Where `count` places along some axes lie in both operands, starting from the `first`. */
NOINLINE void locate(const axis_t *axes, int64_t first, int64_t count, int64_t *one, int64_t *other) {
    const axis_t outer = axes[0], middle = axes[1], inner = axes[2];
    int64_t i = 0, j = 0, k = first;
    if (k >= inner.size) j = k / inner.size, k %= inner.size, i = j / middle.size, j %= middle.size;
    for (int64_t *end = one + count; one < end; k = 0) {
        int64_t a = i * outer.one + j * middle.one + k * inner.one;
        int64_t b = i * outer.other + j * middle.other + k * inner.other;
        for (int64_t *stop = min_(one + inner.size - k, end); one < stop; a += inner.one, b += inner.other)
            *one++ = a, *other++ = b;
        if (++j == middle.size) j = 0, i++;
    }
}

/* Within each four lanes, then between them: these are single instructions on every processor. */
#define EVERY_OTHER(i, odd) (((i) & ~3) + ((i) & 1) * 2 + odd + ((i) & 2 ? WIDTH : 0))
#define LOW_BLOCKS(i, b) ((i) & b ? WIDTH + (i) - b : (i))
#define HIGH_BLOCKS(i, b) ((i) & b ? WIDTH + (i) : (i) + b)
#define swap_blocks(square, b) \
    UNROLL_FULLY for (int i = 0; i < WIDTH; i++) \
        if (!(i & b)) { \
            vector x = square[i], y = square[i + b]; \
            square[i] = shuffle(x, y, LOW_BLOCKS, b), square[i + b] = shuffle(x, y, HIGH_BLOCKS, b); \
        }

INLINE void transpose(vector *to, int64_t to_step, const float *from, int64_t from_step, int64_t columns) {
    vector square[WIDTH];
    UNROLL_FULLY for (int i = 0; i < WIDTH; i++)
        square[i] = *(const vector *)from, from += i + 1 < columns ? from_step : 0;
    UNROLL_FULLY for (int i = 0; i < 2 * WIDTH; i += 4) {
        vector *four = square + i % WIDTH, a = four[0], b = four[1], c = four[2], d = four[3];
        four[0] = shuffle(a, b, EVERY_OTHER, 0), four[1] = shuffle(c, d, EVERY_OTHER, 0);
        four[2] = shuffle(a, b, EVERY_OTHER, 1), four[3] = shuffle(c, d, EVERY_OTHER, 1);
    }
#if WIDTH > 4
    swap_blocks(square, 4)
#endif
#if WIDTH > 8
    swap_blocks(square, 8)
#endif
    UNROLL_FULLY for (int i = 0; i < WIDTH; i++) to[i * to_step] = square[i];
}

/* Lays some columns of `right` side by side, term after term. Lanes past the last column are never stored. */
NOINLINE void pack(vector *panel, int64_t vectors, const float *right, const int64_t *terms, int64_t depth,
                int64_t columns, const product_t *p) {
    const int64_t step = p->column_step;
    if (step == 1 && vectors == VECTORS) {
        for (int64_t k = 0; k < depth; k++) { /* It also prefetches the next panel. */
            const vector *from = (const vector *)(right + terms[k]);
            UNROLL_FULLY for (int v = 0; v < VECTORS; v++) panel[k * VECTORS + v] = from[v];
            UNROLL_FULLY for (int v = 0; v < VECTORS; v += LINE) __builtin_prefetch(from + VECTORS + v, 0, 2);
        }
        return;
    }
    const axis_t *axes = p->terms;
    const int is_transposed = axes[2].other == 1 && (axes[1].size == 1 || axes[1].other == axes[2].size) &&
                              (axes[0].size == 1 || axes[0].other == axes[1].size * axes[2].size);
    for (const int64_t count = min_(columns, WIDTH); columns > 0; columns -= WIDTH, right += WIDTH * step, panel++)
        if (step == 1)
            for (int64_t k = 0; k < depth; k++) panel[k * vectors] = load_part(right + terms[k], count);
        else if (is_transposed && depth >= WIDTH)
            for (int64_t k = 0; k < depth; k += WIDTH) {
                k = min_(k, depth - WIDTH);
                transpose(panel + k * vectors, vectors, right + terms[k], step, count);
            }
        else
            for (int64_t k = 0; k < depth; k++) {
                panel[k * vectors] = (vector){0};
                float *lanes = (float *)&panel[k * vectors];
                for (int lane = 0; lane < count; lane++) lanes[lane] = right[terms[k] + lane * step];
            }
}

typedef struct {
    vector panel[PANEL] __attribute__((aligned(64)));
    int64_t out_rows[BLOCK_ROWS], left_rows[BLOCK_ROWS + TALL], left_terms[MAX_DEPTH], right_terms[MAX_DEPTH];
    int64_t rows, depth, columns, adds;
} block_t;

INLINE void multiply_tile(float *out, const float *left, const block_t *b, int64_t first, const int rows,
                          const int vectors) {
    vector total[TALL][VECTORS];
    const float *row[TALL];
    UNROLL_FULLY for (int r = 0; r < rows; r++) {
        row[r] = left + b->left_rows[first + r];
        __asm__("" : "+r"(row[r])); /* Or the compiler may add `left` anew for every term. */
        UNROLL_FULLY for (int v = 0; v < vectors; v++) total[r][v] = (vector){0};
    }
    UNROLL_FULLY for (int r = 0; r < rows; r++)
        UNROLL_FULLY for (int v = 0; v < vectors; v += LINE)
            __builtin_prefetch(out + b->out_rows[first + r] + v * WIDTH, 1);
    const vector *panel = b->panel;
    const int64_t *term = b->left_terms, *end = term + b->depth;
    do {
        UNROLL_FULLY for (int r = 0; r < rows; r++)
            UNROLL_FULLY for (int v = 0; v < vectors; v++) multiply_add(total[r][v], row[r][*term], panel[v]);
        panel += vectors;
    } while (++term < end);
    const int64_t adds = b->adds, columns = b->columns, remaining = b->rows - first;
    UNROLL_FULLY for (int r = 0; r < rows; r++) {
        if (r == remaining) break;
        float *to = out + b->out_rows[first + r];
        if (vectors == 1 && columns < WIDTH) {
            if (adds) total[r][0] += load_part(to, columns);
            store_part(to, total[r][0], columns);
            continue;
        }
        if (adds) UNROLL_FULLY for (int v = 0; v < vectors; v++) total[r][v] += ((vector *)to)[v];
        UNROLL_FULLY for (int v = 0; v < vectors; v++) ((vector *)to)[v] = total[r][v];
    }
}

NOINLINE void multiply_panel(float *out, const float *left, const block_t *b, int64_t vectors) {
    int64_t first = 0;
    if (vectors == VECTORS) {
        for (; b->rows - first > SHORT && b->rows - first != 2 * SHORT; first += ROWS)
            multiply_tile(out, left, b, first, ROWS, VECTORS);
        for (; first < b->rows; first += SHORT) multiply_tile(out, left, b, first, SHORT, VECTORS);
    } else if (VECTORS > 2 && vectors == 2)
        for (; first < b->rows; first += TALL) multiply_tile(out, left, b, first, TALL, 2);
    else
        for (; first < b->rows; first += TALL) multiply_tile(out, left, b, first, TALL, 1);
}

INLINE int64_t length(const axis_t *axes) { return axes[0].size * axes[1].size * axes[2].size; }
INLINE int64_t vectors_for(int64_t columns) {
    return columns >= VECTORS * WIDTH ? VECTORS : columns >= 2 * WIDTH ? 2 : 1;
}

/* The terms of a wide, transposed `left` all compete for a few of the cache's sets. This copies a block's rows, and
   points the block at the copy. */
#define STRIP 16
#define COPY_SIZE ((BLOCK_ROWS + STRIP - 1) / STRIP * STRIP * (TRANSPOSED_DEPTH + 1))
INLINE void gather_rows(float *copy, const float *left, block_t *b) {
    const int64_t strip_step = (b->depth + 1) * STRIP;
    for (int64_t k = 0; k < b->depth; k++) {
        const float *from = left + b->left_terms[k];
        float *to = copy + k * STRIP;
        int64_t r = 0;
        for (; r + STRIP <= b->rows; r += STRIP, to += strip_step)
            UNROLL_FULLY for (int v = 0; v < STRIP / WIDTH; v++) ((vector *)to)[v] = ((const vector *)(from + r))[v];
        for (; r < b->rows; r += WIDTH, to += WIDTH) *(vector *)to = load_part(from + r, min_(b->rows - r, WIDTH));
        b->left_terms[k] = k * STRIP;
    }
    for (int64_t r = 0; r < b->rows + TALL; r++) b->left_rows[r] = r < b->rows ? r / STRIP * strip_step + r % STRIP : 0;
}

INLINE void multiply_block(float *out, const float *left, const float *right, int64_t columns, float *copy, block_t *b,
                           const product_t *p) {
    const int64_t terms = length(p->terms);
    const int64_t max_depth =
        p->rows[2].other == 1 ? TRANSPOSED_DEPTH : min_(PANEL / vectors_for(p->columns), MAX_DEPTH);
    for (int64_t k = 0; k < terms; k += max_depth) {
        b->depth = min_(terms - k, max_depth), b->adds = p->adds || k;
        locate(p->terms, k, b->depth, b->left_terms, b->right_terms);
        if (copy) gather_rows(copy, left, b);
        for (int64_t c = 0; c < columns; c += b->columns) {
            const int64_t vectors = vectors_for(columns - c);
            b->columns = min_(columns - c, vectors * WIDTH);
            pack(b->panel, vectors, right + c * p->column_step, b->right_terms, b->depth, b->columns, p);
            multiply_panel(out + c, copy ? copy : left, b, vectors);
        }
    }
}

typedef struct { int64_t start, stop; } span_t;
/* One of `shares` nearly equal parts of a range, cut at multiples of `grain`. */
INLINE span_t share_of(int64_t size, int64_t grain, int share, int shares) {
    const int64_t grains = (size + grain - 1) / grain;
    return (span_t){grains * share / shares * grain, min_(grains * (share + 1) / shares * grain, size)};
}

/* One thread's part. No element of `out` belongs to two. */
NOINLINE int multiply_share(void **operands, const void *numbers, int share, int shares) {
    const product_t *p = numbers;
    float *out = operands[0];
    const float *left = operands[1], *right = operands[2];
    span_t batch = {0, p->count}, rows = {0, length(p->rows)}, columns = {0, p->columns};
    const int is_wide = rows.stop == p->rows[2].size && p->rows[2].other == 1 && p->terms[2].one >= 256;
    if (shares > 1) {
        if (p->adds) rows = share_of(rows.stop, p->rows[1].size * p->rows[2].size, share, shares);
        else if (p->count % shares == 0) batch = share_of(p->count, 1, share, shares);
        else if (rows.stop >= p->columns) rows = share_of(rows.stop, TALL, share, shares);
        else columns = share_of(p->columns, VECTORS * WIDTH, share, shares);
    }
    block_t b;
    _Alignas(64) float storage[COPY_SIZE];
    float *copy = is_wide && p->columns >= 128 ? storage : 0;
    for (int64_t r = rows.start; r < rows.stop; r += BLOCK_ROWS) {
        b.rows = min_(rows.stop - r, BLOCK_ROWS);
        locate(p->rows, r, b.rows, b.out_rows, b.left_rows);
        for (int past = 0; past < TALL; past++) b.left_rows[b.rows + past] = b.left_rows[0]; /* Never stored. */
        for (int64_t i = batch.start; i < batch.stop; i++)
            for (int64_t c = columns.start; c < columns.stop; c += BLOCK_COLUMNS)
                multiply_block(out + i * p->out_step + c, left + i * p->left_step + (copy ? r : 0),
                               right + i * p->right_step + c * p->column_step, min_(columns.stop - c, BLOCK_COLUMNS),
                               copy, &b, p);
    }
    return 0;
}

#ifdef PAIRS
EXPORT int multiply_pairs(void **operands, const void *numbers, int share, int shares) {
    return multiply_share(operands, numbers, share, shares);
}
#else
/* The operands are the count of threads, `out`, `left` and `right`. */
EXPORT int multiply(void **operands, const product_t *p) {
    work_t *work = p->is_paired ? (work_t *)p->multiply_pairs : multiply_share;
    return run_in_parallel(work, operands + 1, p, p->is_threaded ? *(int *)operands[0] : 1);
}
#endif
