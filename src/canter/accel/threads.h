/* Shares work among threads. The caller does every share that no other thread has begun, and never waits for one to
   arrive. So on a busy machine it loses little, where OpenMP's barriers would lose a time slice at every product. */

typedef int work_t(void **operands, const void *numbers, int share, int shares);

#ifdef _WIN32
static int share_out(work_t *work, void **operands, const void *numbers, int shares) {
    return work(operands, numbers, 0, 1);
}
#else
int pthread_create(void *, void *, void *(*)(void *), void *), sched_yield(void);
int pthread_mutex_init(void *, void *), pthread_mutex_lock(void *), pthread_mutex_unlock(void *);
int pthread_cond_init(void *, void *), pthread_cond_wait(void *, void *), pthread_cond_broadcast(void *);
int pthread_atfork(void (*)(void), void (*)(void), void (*)(void)), fegetenv(void *), fesetenv(const void *);

#define MOST_SHARES 64
#define PATIENCE 2000 /* Times that an idle helper offers its core to others before it sleeps: about a millisecond. */
typedef struct { _Alignas(64) _Atomic int is_open, is_asleep; } seat_t;
typedef struct { _Alignas(64) char bytes[128]; } opaque_t; /* Room for any system's thread, mutex and the like. */

static struct {
    _Atomic int is_claimed, shares, unfinished, fault;
    work_t *work;
    void **operands;
    const void *numbers;
    int64_t helpers;
    opaque_t arithmetic; /* The caller's modes, such as flushing subnormals. Each thread has its own. */
    opaque_t mutex, alarm;
    seat_t seats[MOST_SHARES];
} team;

/* True for one of the threads that find the flag set, and clears it. */
#define claim(flag) (*(flag) && __atomic_exchange_n((int *)(flag), 0, __ATOMIC_SEQ_CST))

/* Its own share first, which is the one that its cache holds. */
static void take_shares(int own) {
    for (int i = 0, shares = team.shares; i < shares; i++) {
        int share = (own + i) % shares;
        if (claim(&team.seats[share].is_open)) {
            if (own) fesetenv(&team.arithmetic);
            team.fault |= team.work(team.operands, team.numbers, share, team.shares);
            team.unfinished--;
        }
    }
}

static void *help(void *place) {
    seat_t *seat = place;
    for (;;) {
        for (int idle = 0; idle < PATIENCE; idle++)
            if (seat->is_open) take_shares(seat - team.seats), idle = 0;
            else sched_yield();
        pthread_mutex_lock(&team.mutex);
        seat->is_asleep = 1;
        do pthread_cond_wait(&team.alarm, &team.mutex);
        while (seat - team.seats >= team.shares);
        seat->is_asleep = 0;
        pthread_mutex_unlock(&team.mutex);
    }
}

/* A fork has none of the helpers, and a broadcast there could wait for them for ever. */
static void forget_team(void) { __builtin_memset(&team, 0, sizeof team); }

static void call_helpers(int count) {
    if (!team.helpers) {
        pthread_mutex_init(&team.mutex, 0), pthread_cond_init(&team.alarm, 0);
        pthread_atfork(0, 0, forget_team);
    }
    for (opaque_t thread; team.helpers < count;) pthread_create(&thread, 0, help, &team.seats[++team.helpers]);
    for (int i = 1; i <= count; i++)
        if (team.seats[i].is_asleep) {
            pthread_cond_broadcast(&team.alarm); /* A helper that misses this hears a later one. */
            return;
        }
}

/* Which thread does a share changes no result. */
static int share_out(work_t *work, void **operands, const void *numbers, int shares) {
    int fault = 0;
    shares = min_(shares, MOST_SHARES);
    if (shares == 1 || __atomic_exchange_n((int *)&team.is_claimed, 1, __ATOMIC_SEQ_CST)) {
        for (int share = 0; share < shares; share++) fault |= work(operands, numbers, share, shares);
        return fault;
    }
    team.work = work, team.operands = operands, team.numbers = numbers;
    fegetenv(&team.arithmetic);
    team.fault = 0, team.shares = team.unfinished = shares;
    for (int share = 0; share < shares; share++) team.seats[share].is_open = 1;
    call_helpers(shares - 1);
    take_shares(0);
    while (team.unfinished) sched_yield();
    fault = team.fault;
    team.is_claimed = 0;
    return fault;
}
#endif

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
    return share_out(run_share, operands + 1, all, *(int *)operands[0]);
}
