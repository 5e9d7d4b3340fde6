/* What generated kernels may call. It includes no header: builds are quicker, and need no SDK. */

typedef __INT64_TYPE__ int64_t;
typedef __INT32_TYPE__ int32_t;
typedef __INT16_TYPE__ int16_t;
typedef __INT8_TYPE__ int8_t;
typedef __UINT8_TYPE__ uint8_t;

#define INFINITY __builtin_inff()
#define NAN __builtin_nanf("")
#define INLINE static inline __attribute__((always_inline))
#ifdef _WIN32
#define EXPORT __declspec(dllexport)
#else
#define EXPORT
#endif
/* A small factor keeps a short loop from being unrolled whole before the vectoriser sees it, and left scalar. */
#define UNROLL_4 _Pragma("GCC unroll 4")
#define UNROLL_2 _Pragma("GCC unroll 2")
#ifdef __clang__ /* It would apply a factor before inlining tells it the length, and keep a tile in memory. */
#define UNROLL_FULLY _Pragma("clang loop unroll(full)")
#else
#define UNROLL_FULLY _Pragma("GCC unroll 16")
#endif

/* Each takes any number type. Unlike fmaxf, max_ and min_ keep NaN, so a diverged run shows. */
#define libm(name, x, ...) \
    _Generic((x), float: __builtin_##name##f(x, ##__VA_ARGS__), default: __builtin_##name(x, ##__VA_ARGS__))
#define rounded(name, x) _Generic((x), float: libm(name, x), double: libm(name, x), default: (x))
#define abs_(x) _Generic((x), float: __builtin_fabsf(x), double: __builtin_fabs(x), default: (x) < 0 ? -(x) : (x))
#define max_(a, b) (((a) > (b)) | ((a) != (a)) ? (a) : (b))
#define min_(a, b) (((a) < (b)) | ((a) != (a)) ? (a) : (b))

/* The C library's functions stay scalar, so float has its own: no branches, and good to the last few bits. */
#define exp_(x) _Generic((x), float: exp_float(x), default: __builtin_exp(x))
#define expm1_(x) _Generic((x), float: expm1_float(x), default: __builtin_expm1(x))
#define log_(x) _Generic((x), float: log_float(x), default: __builtin_log(x))
#define log1p_(x) _Generic((x), float: log1p_float(x), default: __builtin_log1p(x))
#define tanh_(x) _Generic((x), float: tanh_float(x), default: __builtin_tanh(x))
#define normal_cdf(x) _Generic((x), float: normal_cdf_float(x), default: __builtin_erfc((x) * -0.7071067811865476) / 2)
#define sigmoid_(x) (1 / (1 + exp_(-(x))))

#if defined(__FMA__) || defined(__aarch64__)
#define mad __builtin_fmaf
#else
#define mad(a, b, c) ((a) * (b) + (c))
#endif

#define LN2_HIGH 0.693359375f /* Few enough bits that its product with an exponent is exact. */
#define LN2_LOW -2.12194440e-4f

typedef union { float value; int32_t bits; } float_bits;
INLINE int32_t bits_of(float x) { return (float_bits){.value = x}.bits; }
INLINE float from_bits(int32_t bits) { return (float_bits){.bits = bits}.value; }
INLINE float power_of_two(int32_t n) { return from_bits((n + 127) * (1 << 23)); }

/* Splits x into n ln 2 + r, and returns exp(r) - 1 by its Taylor series. */
INLINE float exp_remainder(float x, int32_t *n) {
    const float rounder = 0x1.8p23f; /* Adding it leaves the nearest integer in the lowest bits. */
    float shifted = mad(x, 1.44269504f, rounder), whole = shifted - rounder;
    float r = mad(whole, -LN2_LOW, mad(whole, -LN2_HIGH, x));
    float series = mad(mad(mad(r, 1 / 5040.f, 1 / 720.f), r, 1 / 120.f), r, 1 / 24.f);
    *n = bits_of(shifted) - bits_of(rounder);
    return mad(mad(mad(series, r, 1 / 6.f), r, 0.5f), r * r, r);
}

INLINE float exp_float(float x) {
    int32_t n;
    int vanishes = x < -104; /* Masked logits: do not take them through subnormals, which are slow. */
    float y = 1 + exp_remainder(vanishes ? 0 : x > 89 ? 89 : x, &n);
    y = y * power_of_two(n >> 1) * power_of_two(n - (n >> 1)); /* Two steps reach infinity and the subnormals. */
    return vanishes ? 0 : y;
}

/* For |x| < 87. */
INLINE float expm1_moderate(float x) {
    int32_t n;
    float y = exp_remainder(x, &n), scale = power_of_two(n);
    return mad(scale, y, scale - 1);
}

INLINE float expm1_float(float x) {
    float moderate = expm1_moderate(x < -20 ? -20 : x), large = exp_float(x);
    return x > 20 ? large : moderate;
}

/* A ratio of polynomials, fitted on [0, 9] to within 3e-8. Beyond that, tanh rounds to one. */
INLINE float tanh_float(float x) {
    float size = __builtin_fabsf(x), q = x * x;
    float above = mad(mad(mad(1.3419825e-8f, q, 2.06612647e-5f), q, 3.4989962e-3f), q, 0.133839804f);
    float below = mad(mad(mad(7.8047306e-7f, q, 3.29103858e-4f), q, 2.58902068e-2f), q, 0.467173019f);
    float y = mad(above * q, size, size) / mad(below, q, 1);
    return __builtin_copysignf((size > 9) | (y > 1) ? 1 : y, x);
}

/* Splits x into 2^n m with m near one, where log m = 2 atanh((m - 1) / (m + 1)) converges quickly. */
INLINE float log_float(float x) {
    int is_subnormal = x < 0x1p-126f;
    int32_t bits = bits_of(x * (is_subnormal ? 0x1p23f : 1)), n = (bits - bits_of(0.70710678f)) >> 23;
    float m = from_bits(bits - n * (1 << 23)), exponent = (float)n - (is_subnormal ? 23.f : 0.f);
    float s = (m - 1) / (m + 1), q = s * s;
    float series = mad(mad(mad(q, 2 / 9.f, 2 / 7.f), q, 2 / 5.f), q, 2 / 3.f);
    float y = mad(exponent, LN2_HIGH, mad(exponent, LN2_LOW, mad(series * q, s, 2 * s)));
    float special = x == 0 ? -INFINITY : x < 0 ? NAN : x;
    return (x > 0) & (x < INFINITY) ? y : special;
}

INLINE float log1p_float(float x) {
    float u = 1 + x, y = log_float(u) * (x / (u - 1)); /* The ratio undoes the rounding of 1 + x. */
    return (u == 1) | (u == INFINITY) ? x : y;
}

/* Abramowitz and Stegun 7.1.26: within 2e-7, absolutely. */
INLINE float normal_cdf_float(float x) {
    float z = __builtin_fabsf(x) * 0.70710678f, t = 1 / mad(0.3275911f, z, 1);
    float series = mad(mad(mad(t, 1.061405429f, -1.453152027f), t, 1.421413741f), t, -0.284496736f);
    float tail = 0.5f * t * mad(series, t, 0.254829592f) * exp_float(-z * z);
    return x < 0 ? tail : 1 - tail;
}

/* The nearest bfloat16, ties to even; and two of them in one word, which is then no longer a number. */
INLINE float bfloat16_(float x) {
    int32_t bits = bits_of(x), nearest = (bits + 0x7fff + ((bits >> 16) & 1)) & ~0xffff;
    return from_bits(x != x ? 0x7fc00000 : nearest);
}
INLINE float bfloat16_pair(float low, float high) {
    return from_bits(((bits_of(bfloat16_(low)) >> 16) & 0xffff) | bits_of(bfloat16_(high)));
}

/* Division as Python does it. The processor would trap on the lowest integer over -1. */
INLINE int64_t quotient(int64_t a, int64_t b) { return b == -1 ? -a : a / b; }
INLINE int64_t floor_quotient(int64_t a, int64_t b) {
    int64_t q = quotient(a, b);
    return q - ((q * b != a) & ((a < 0) != (b < 0)));
}
INLINE double real_modulo(double a, double b) {
    double r = __builtin_fmod(a, b);
    return r != 0 && (r < 0) != (b < 0) ? r + b : r;
}
INLINE double real_floor_quotient(double a, double b) {
    if (b == 0) return a / b;
    double r = __builtin_fmod(a, b);
    return __builtin_rint((a - r) / b) - (r != 0 && (r < 0) != (b < 0));
}

/* Each reports a bad value and returns a harmless one. The program stops when the kernel ends. */
enum { BAD_INDEX = 1, ZERO_DIVISOR = 2, BAD_PARAMETER = 4 };
INLINE int64_t in_range(int64_t index, int64_t size, int *fault) {
    int is_bad = (index < 0) | (index >= size);
    *fault |= is_bad * BAD_INDEX;
    return is_bad ? 0 : index;
}
INLINE int64_t nonzero(int64_t divisor, int *fault) {
    *fault |= (divisor == 0) * ZERO_DIVISOR;
    return divisor == 0 ? 1 : divisor;
}
INLINE int valid(int is_valid, int *fault) {
    *fault |= !is_valid * BAD_PARAMETER;
    return is_valid;
}

/* For each step, a schedule lists its kernel, the counts of its operands and of its numbers, a base and an offset
   for each operand, and the numbers. It ends with a zero. */
static int run_schedule(const int64_t *schedule, char **bases) {
    while (*schedule) {
        int (*kernel)(void **, const void *) = (int (*)(void **, const void *))*schedule++;
        int64_t operand_count = *schedule++, number_count = *schedule++;
        void *operands[operand_count + 1];
        operands[operand_count] = bases; /* For a kernel that has schedules of its own. */
        for (int64_t i = 0; i < operand_count; i++, schedule += 2) operands[i] = bases[schedule[0]] + schedule[1];
        int fault = kernel(operands, schedule);
        if (fault) return fault;
        schedule += number_count;
    }
    return 0;
}

/* Only Python calls this. A call from C could be bound to another library's function of the same name. */
EXPORT int run(const int64_t *schedule, char **bases) { return run_schedule(schedule, bases); }

/* `sequence.py` lays these out. Addresses move on by their strides at each repetition. */
enum { CALL, COPY, CONDITION };
typedef struct { int64_t kind; char *to, *from; int64_t bytes, to_stride, from_stride; } command_t;
typedef struct { int64_t times, done, stopped_at, count; command_t commands[]; } sequence_t;

/* Returns a kernel's fault, or -1 for a condition that did not hold. */
EXPORT int run_sequence(sequence_t *sequence) {
    for (int64_t t = sequence->done = 0; t < sequence->times; sequence->done = ++t)
        for (const command_t *c = sequence->commands; c < sequence->commands + sequence->count; c++) {
            int fault = c->kind == CALL ? run_schedule((const int64_t *)c->to, (char **)c->from)
                                        : -(c->kind == CONDITION && !*c->from);
            if (fault) return sequence->stopped_at = c - sequence->commands, fault;
            if (c->kind == COPY) __builtin_memcpy(c->to + t * c->to_stride, c->from + t * c->from_stride, c->bytes);
        }
    return 0;
}

/* `guards/quick_check.py` lays these out. A group begins with the address of a word that changes whenever its answers
   may have, the value that the word last had, and a count. Then come that many calls of Python's C API: a function, its
   two arguments, and what it must give. A group with no calls only requires its word. The table ends with a zero. */
EXPORT int unchanged(int64_t *group) {
    for (; group[0]; group += 3 + 4 * group[2]) {
        int64_t word = *(const int64_t *)group[0];
        if (word == group[1]) continue;
        if (!group[2]) return 0;
        for (const int64_t *call = group + 3; call < group + 3 + 4 * group[2]; call += 4)
            if (((int64_t (*)(int64_t, int64_t))call[0])(call[1], call[2]) != call[3]) return 0;
        if (word) group[1] = word;
    }
    return 1;
}
