/* Shares work among threads. The caller does every share that no other thread has begun, and never waits for one to
   arrive. So on a busy machine it loses little, where OpenMP's barriers would lose a time slice at every product. */

typedef int work_t(void **operands, const void *numbers, int share, int shares);

/* What the pool asks of the system. Windows gets POSIX's names for its own calls. */
#ifdef _WIN32
#define IMPORT __declspec(dllimport)
IMPORT void *CreateThread(void *, int64_t, void *(*)(void *), void *, int, void *);
IMPORT int SwitchToThread(void), SleepConditionVariableSRW(void *, void *, int, int);
IMPORT void AcquireSRWLockExclusive(void *), ReleaseSRWLockExclusive(void *), WakeAllConditionVariable(void *);
#define pthread_create(thread, attributes, run, argument) CreateThread(0, 0, run, argument, 0, 0)
#define sched_yield SwitchToThread
#define pthread_mutex_lock AcquireSRWLockExclusive
#define pthread_mutex_unlock ReleaseSRWLockExclusive
#define pthread_cond_wait(condition, mutex) SleepConditionVariableSRW(condition, mutex, -1, 0)
#define pthread_cond_broadcast WakeAllConditionVariable
#else
int pthread_create(void *, void *, void *(*)(void *), void *), sched_yield(void);
int pthread_mutex_init(void *, void *), pthread_mutex_lock(void *), pthread_mutex_unlock(void *);
int pthread_cond_init(void *, void *), pthread_cond_wait(void *, void *), pthread_cond_broadcast(void *);
int pthread_atfork(void (*)(void), void (*)(void), void (*)(void));
#endif

/* Each thread has its own modes, such as flushing subnormals. PyTorch sets them on these two processors. */
#if defined(__x86_64__)
#define get_float_modes(modes) modes = __builtin_ia32_stmxcsr()
#define set_float_modes(modes) __builtin_ia32_ldmxcsr(modes)
#elif defined(__aarch64__)
#define get_float_modes(modes) __asm__ volatile("mrs %0, fpcr" : "=r"(modes))
#define set_float_modes(modes) __asm__ volatile("msr fpcr, %0" : : "r"(modes))
#else
#define get_float_modes(modes)
#define set_float_modes(modes)
#endif

#define MAX_SHARES 64
#define IDLE_SPINS 6000 /* Times that an idle helper yields its core before it sleeps: a few milliseconds. */
typedef struct { _Alignas(128) _Atomic int has_work; _Atomic int is_asleep; } helper_t; /* Apple's cache line. */
typedef struct { _Alignas(64) char bytes[128]; } opaque_t; /* Room for any system's thread, mutex and the like. */

static struct {
    _Atomic int is_claimed, shares, unfinished, fault;
    work_t *work;
    void **operands;
    const void *numbers;
    int64_t helper_count;
    int64_t float_modes; /* The caller's. */
    opaque_t mutex, wake_up;
    helper_t helpers[MAX_SHARES];
} pool;

/* True for one of the threads that find the flag set, and clears it. */
#define claim(flag) (*(flag) && __atomic_exchange_n((int *)(flag), 0, __ATOMIC_SEQ_CST))

/* Does every share that is still free: this thread's own first, since its cache holds that one. */
static void take_shares(int own) {
    for (int i = 0, shares = pool.shares; i < shares; i++) {
        int share = (own + i) % shares;
        if (claim(&pool.helpers[share].has_work)) {
            if (own) { set_float_modes(pool.float_modes); }
            pool.fault |= pool.work(pool.operands, pool.numbers, share, pool.shares);
            pool.unfinished--;
        }
    }
}

static void *run_helper(void *place) {
    helper_t *helper = place;
    for (;;) {
        for (int idle = 0; idle < IDLE_SPINS; idle++)
            if (helper->has_work) take_shares(helper - pool.helpers), idle = 0;
            else sched_yield();
        pthread_mutex_lock(&pool.mutex);
        helper->is_asleep = 1;
        do pthread_cond_wait(&pool.wake_up, &pool.mutex);
        while (helper - pool.helpers >= pool.shares);
        helper->is_asleep = 0;
        pthread_mutex_unlock(&pool.mutex);
    }
}

/* A forked child has none of the helpers, and a broadcast there could wait for them for ever. */
static void forget_pool(void) { __builtin_memset(&pool, 0, sizeof pool); }

/* Starts those that do not exist yet. */
static void wake_helpers(int count) {
#ifndef _WIN32 /* It has no fork, and its locks start as zeros. */
    if (!pool.helper_count) {
        pthread_mutex_init(&pool.mutex, 0), pthread_cond_init(&pool.wake_up, 0);
        pthread_atfork(0, 0, forget_pool);
    }
#endif
    for (opaque_t thread; pool.helper_count < count;)
        pthread_create(&thread, 0, run_helper, &pool.helpers[++pool.helper_count]);
    for (int i = 1; i <= count; i++)
        if (pool.helpers[i].is_asleep) {
            pthread_cond_broadcast(&pool.wake_up); /* A helper that misses this hears a later one. */
            return;
        }
}

/* Which thread does a share changes no result. */
static int run_in_parallel(work_t *work, void **operands, const void *numbers, int shares) {
    int fault = 0;
    shares = min_(shares, MAX_SHARES);
    if (shares == 1 || __atomic_exchange_n((int *)&pool.is_claimed, 1, __ATOMIC_SEQ_CST)) {
        for (int share = 0; share < shares; share++) fault |= work(operands, numbers, share, shares);
        return fault;
    }
    pool.work = work, pool.operands = operands, pool.numbers = numbers;
    get_float_modes(pool.float_modes);
    pool.fault = 0, pool.shares = pool.unfinished = shares;
    for (int share = 0; share < shares; share++) pool.helpers[share].has_work = 1;
    wake_helpers(shares - 1);
    take_shares(0);
    while (pool.unfinished) sched_yield();
    fault = pool.fault;
    pool.is_claimed = 0;
    return fault;
}

typedef struct { int (*kernel)(void **, const void *); int64_t first_operand; } piece_t;
typedef struct { int64_t count; piece_t pieces[]; } pieces_t;

static int run_share(void **operands, const void *numbers, int share, int shares) {
    const pieces_t *all = numbers;
    int fault = 0;
    for (int64_t i = all->count * share / shares; i < all->count * (share + 1) / shares; i++)
        fault |= all->pieces[i].kernel(operands + all->pieces[i].first_operand, 0);
    return fault;
}

/* The operands are the count of threads, and then those of each piece. */
EXPORT int run_pieces(void **operands, const pieces_t *all) {
    return run_in_parallel(run_share, operands + 1, all, *(int *)operands[0]);
}

static int run_branch(void **bases, const void *numbers, int share, int shares) {
    const int64_t *first = (const int64_t *)numbers + 1, *second = first + first[-1];
    int fault = share ? 0 : run_schedule(first, (char **)bases);
    return fault | (share == shares - 1 ? run_schedule(second, (char **)bases) : 0);
}

/* The operand is the count of threads. The numbers are the length of a schedule, that schedule, and another. */
EXPORT int run_branches(void **operands, const void *numbers) {
    return run_in_parallel(run_branch, operands[1], numbers, min_(*(int *)operands[0], 2));
}
