/* Matrix products: out[i] = left[i] @ right[i], where each out[i] is contiguous. */

typedef struct { int64_t batch, row, column; } strides_t;
typedef struct { int64_t count, m, n, k; strides_t out, left, right; } product_t;

typedef void sgemm_t(char *, char *, int *, int *, int *, float *, float *, int *, float *, int *, float *, float *,
                     int *);

/* BLAS is column-major, so it is asked for the transpose: right' left'. */
INLINE void multiply_by_blas(sgemm_t *sgemm, float *out, float *left, float *right, const product_t *p) {
    int m = p->m, n = p->n, k = p->k;
    int left_by_rows = p->left.column == 1 && p->left.row >= k;
    int right_by_rows = p->right.column == 1 && p->right.row >= n;
    int left_stride = left_by_rows ? p->left.row : p->left.column;
    int right_stride = right_by_rows ? p->right.row : p->right.column;
    float one = 1, zero = 0;
    for (int64_t i = 0; i < p->count; i++)
        sgemm(right_by_rows ? "N" : "T", left_by_rows ? "N" : "T", &n, &m, &k, &one, right + i * p->right.batch,
              &right_stride, left + i * p->left.batch, &left_stride, &zero, out + i * p->out.batch, &n);
}

/* For small layers, BLAS spends half its time getting ready. This keeps a tile of ROWS x 2 vectors in registers. */
#if defined(__AVX512F__)
#define WIDTH 16
#elif defined(__AVX__)
#define WIDTH 8
#else
#define WIDTH 4
#endif
#define ROWS 6
#define DEPTH 256 /* Rows of `right` taken at a time, so that they stay in the first cache. */
#define UNROLLED _Pragma("GCC unroll 16")
typedef float vector __attribute__((vector_size(4 * WIDTH), aligned(4), may_alias));

/* Builds forbid the compiler to fuse a multiplication with an addition, except here. */
#ifdef __clang__
#pragma clang fp contract(fast)
#define FUSING
#else
#define FUSING __attribute__((optimize("fp-contract=fast", "no-tree-vectorize")))
#endif

FUSING INLINE void multiply_tile(float *out, const float *left, const vector *panel, const product_t *p, int64_t rows,
                          int64_t columns, int64_t depth, int adds, const int vectors) {
    vector total[ROWS][2];
    int64_t start[ROWS], step = p->left.column, n = p->n;
    UNROLLED for (int r = 0; r < ROWS; r++) {
        start[r] = (r < rows ? r : 0) * p->left.row; /* Rows past the edge repeat the first, and are dropped. */
        total[r][0] = total[r][1] = (vector){0};
    }
    for (int64_t k = 0; k < depth; k++, left += step, panel += 2)
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < vectors; v++) total[r][v] += left[start[r]] * panel[v];
    if (rows >= ROWS && columns >= vectors * WIDTH && !adds) {
        UNROLLED for (int r = 0; r < ROWS; r++)
            UNROLLED for (int v = 0; v < vectors; v++) ((vector *)(out + r * n))[v] = total[r][v];
        return;
    }
    vector tile[ROWS][2];
    UNROLLED for (int r = 0; r < ROWS; r++)
        UNROLLED for (int v = 0; v < vectors; v++) tile[r][v] = total[r][v];
    for (int r = 0; r < ROWS && r < rows; r++, out += n) {
        int c = 0;
        for (; c + WIDTH <= columns; c += WIDTH)
            if (adds) *(vector *)(out + c) += tile[r][c / WIDTH];
            else *(vector *)(out + c) = tile[r][c / WIDTH];
        for (; c < columns; c++) out[c] = ((float *)tile[r])[c] + (adds ? out[c] : 0);
    }
}

/* Lays some columns of `right` side by side, padded with zeros. */
FUSING INLINE void pack(vector *panel, const float *right, strides_t strides, int64_t columns, int64_t depth) {
    if (columns == 2 * WIDTH && strides.column == 1) {
        for (int64_t k = 0; k < depth; k++, right += strides.row)
            panel[2 * k] = ((const vector *)right)[0], panel[2 * k + 1] = ((const vector *)right)[1];
        return;
    }
    if (columns < 2 * WIDTH) __builtin_memset(panel, 0, depth * 2 * sizeof(vector));
    int64_t c = 0;
    for (; c + WIDTH <= columns; c += WIDTH)
        for (int64_t k = 0; k < depth; k++) {
            vector row;
            UNROLLED for (int lane = 0; lane < WIDTH; lane++)
                row[lane] = right[k * strides.row + (c + lane) * strides.column];
            panel[2 * k + c / WIDTH] = row;
        }
    for (; c < columns; c++)
        for (int64_t k = 0; k < depth; k++)
            ((float *)panel)[2 * WIDTH * k + c] = right[k * strides.row + c * strides.column];
}

FUSING static void multiply(float *out, const float *left, const float *right, const product_t *p) {
    vector panel[2 * DEPTH] __attribute__((aligned(64)));
    for (int64_t i = 0; i < p->count; i++, out += p->out.batch, left += p->left.batch, right += p->right.batch)
        for (int64_t k = 0; k < p->k; k += DEPTH)
            for (int64_t c = 0; c < p->n; c += 2 * WIDTH) {
                int64_t depth = min_(p->k - k, DEPTH), columns = min_(p->n - c, 2 * WIDTH);
                pack(panel, right + k * p->right.row + c * p->right.column, p->right, columns, depth);
                for (int64_t r = 0; r < p->m; r += ROWS) {
                    const float *rows = left + r * p->left.row + k * p->left.column;
                    float *corner = out + r * p->n + c;
                    if (columns > WIDTH) multiply_tile(corner, rows, panel, p, p->m - r, columns, depth, k > 0, 2);
                    else multiply_tile(corner, rows, panel, p, p->m - r, columns, depth, k > 0, 1);
                }
            }
}

#ifdef __clang__
#pragma clang fp contract(off)
#endif
