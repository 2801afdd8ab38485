/* Seeded random calls, with sizes on both sides of every threshold, in buffers that fit exactly. */
#include "harness.h"

enum call {
    ALL_REDUCE,
    BIAS,
    REDUCE,
    REDUCE_SCATTER,
    BROADCAST,
    ALL_GATHER,
    GATHER,
    SCATTER,
    ALL_TO_ALL,
    ALL_TO_ALL_V,
    SHIFT,
    CALLS
};

/* One call, the same on all ranks, and one rank's buffers for it. */
struct trial {
    enum call call;
    size_t count;
    int root, rank, nranks;
    bool in_place, scaled;
    uint32_t salt;
    uint32_t *send, *recv, *owned[2];
    size_t counts[2][MAX_RANKS], starts[2][MAX_RANKS];
};

static uint32_t input(const struct trial *t, int rank, size_t index) {
    return (t->salt + (uint32_t)index) * (2 * (uint32_t)rank + 3) + (uint32_t)rank;
}

static uint32_t total(const struct trial *t, size_t index) {
    uint32_t sum = 0;
    for (int rank = 0; rank < t->nranks; rank++)
        sum += input(t, rank, index) * (t->scaled ? rank + 2 : 1);
    return sum;
}

static size_t uneven_count(const struct trial *t, int from, int to) {
    return t->count * ((t->salt + (unsigned)(3 * from + to)) % 4) / 3;
}

static void lay_out(struct trial *t) {
    const size_t n = t->count, all = n * (size_t)t->nranks;
    const bool splits = t->call == REDUCE_SCATTER || t->call == SCATTER;
    const bool joins = t->call == ALL_GATHER || t->call == GATHER;
    const bool exchanges = t->call == ALL_TO_ALL || t->call == ALL_TO_ALL_V;
    const size_t sent = splits || exchanges ? all : n, received = joins || exchanges ? all : n;
    t->send = t->owned[0] = malloc(sent * sizeof(uint32_t));
    t->recv = t->owned[1] = calloc(received, sizeof(uint32_t));
    if (t->in_place && joins) t->send = t->recv + t->rank * n;
    else if (t->in_place && t->call < ALL_TO_ALL) t->recv = t->send + (splits ? t->rank * n : 0);
    for (size_t i = 0; i < sent; i++) t->send[i] = input(t, t->rank, i);
    for (int peer = 0; peer < t->nranks; peer++) {
        t->counts[0][peer] = uneven_count(t, t->rank, peer);
        t->counts[1][peer] = uneven_count(t, peer, t->rank);
        t->starts[0][peer] = t->starts[1][peer] = peer * n;
    }
}

static void plan(struct trial *t, uint64_t *seed, int rank, int nranks) {
    static const size_t scales[] = {1, 14, 300, 6000, 150000};
    *t = (struct trial){.rank = rank, .nranks = nranks};
    t->call = next_random(seed) % CALLS;
    size_t limit = scales[next_random(seed) % LENGTH(scales)];
    if (nranks > 8) limit = smaller(limit, 1500);
    if (t->call >= REDUCE_SCATTER && t->call != BROADCAST && t->call != SHIFT)
        limit = smaller(limit, 200000 / (size_t)nranks);
    t->count = next_random(seed) % (limit + 1);
    t->root = (int)(next_random(seed) % (unsigned)nranks);
    t->in_place = next_random(seed) % 2;
    t->scaled = next_random(seed) % 4 == 0;
    t->salt = next_random(seed);
    lay_out(t);
}

static void issue(struct trial *t, ncclComm_t comm) {
    const ncclDataType_t u32 = ncclUint32;
    const size_t n = t->count;
    uint32_t *send = t->send, *recv = t->recv, factor = (uint32_t)t->rank + 2;
    ncclRedOp_t op = ncclSum;
    if (t->scaled) OK(ncclRedOpCreatePreMulSum(&op, &factor, u32, ncclScalarHostImmediate, comm));
    switch (t->call) {
    case ALL_REDUCE: OK(ncclAllReduce(send, recv, n, u32, op, comm, NULL)); break;
    case BIAS: OK(ncclAllReduceWithBias(send, recv, n, u32, op, comm, NULL, send)); break;
    case REDUCE: OK(ncclReduce(send, recv, n, u32, op, t->root, comm, NULL)); break;
    case REDUCE_SCATTER: OK(ncclReduceScatter(send, recv, n, u32, op, comm, NULL)); break;
    case BROADCAST:
        OK(t->in_place ? ncclBcast(send, n, u32, t->root, comm, NULL)
                       : ncclBroadcast(send, recv, n, u32, t->root, comm, NULL));
        break;
    case ALL_GATHER: OK(ncclAllGather(send, recv, n, u32, comm, NULL)); break;
    case GATHER: OK(ncclGather(send, recv, n, u32, t->root, comm, NULL)); break;
    case SCATTER: OK(ncclScatter(send, recv, n, u32, t->root, comm, NULL)); break;
    case ALL_TO_ALL: OK(ncclAllToAll(send, recv, n, u32, comm, NULL)); break;
    case ALL_TO_ALL_V:
        OK(ncclAllToAllv(send, t->counts[0], t->starts[0], recv, t->counts[1], t->starts[1], u32,
                         comm, NULL));
        break;
    default:
        OK(ncclGroupStart());
        OK(ncclRecv(recv, n, u32, (t->rank + t->nranks - t->root) % t->nranks, comm, NULL));
        OK(ncclSend(send, n, u32, (t->rank + t->root) % t->nranks, comm, NULL));
        OK(ncclGroupEnd());
    }
    if (t->scaled) OK(ncclRedOpDestroy(op, comm));
}

static uint32_t expected(const struct trial *t, int block, size_t i) {
    const size_t own = t->rank * t->count + i;
    switch (t->call) {
    case ALL_REDUCE:
    case REDUCE: return total(t, i);
    case BIAS: return total(t, i) + input(t, t->rank, i);
    case REDUCE_SCATTER: return total(t, own);
    case BROADCAST: return input(t, t->root, i);
    case ALL_GATHER:
    case GATHER: return input(t, block, i);
    case SCATTER: return input(t, t->root, own);
    case ALL_TO_ALL: return input(t, block, own);
    case ALL_TO_ALL_V: return i < t->counts[1][block] ? input(t, block, own) : 0;
    default: return input(t, (t->rank + t->nranks - t->root) % t->nranks, i);
    }
}

static void verify(struct trial *t) {
    const enum call c = t->call;
    int blocks =
        c == ALL_GATHER || c == GATHER || c == ALL_TO_ALL || c == ALL_TO_ALL_V ? t->nranks : 1;
    if ((c == REDUCE || c == GATHER) && t->rank != t->root) blocks = 0;
    for (int block = 0; block < blocks; block++)
        for (size_t i = 0; i < t->count; i++)
            CHECK(t->recv[block * t->count + i] == expected(t, block, i));
    free(t->owned[0]);
    free(t->owned[1]);
}

enum { LONGEST_GROUP = 5 };

static void make_random_calls(struct rank *self) {
    uint64_t seed = (uint64_t)self->nranks;
    for (int round = 0; round < 10 + 300 / self->nranks; round++) {
        struct trial trials[LONGEST_GROUP];
        const bool grouped = next_random(&seed) % 3 == 0;
        const int length = grouped ? 1 + (int)(next_random(&seed) % LONGEST_GROUP) : 1;
        if (grouped) OK(ncclGroupStart());
        for (int i = 0; i < length; i++) {
            plan(&trials[i], &seed, self->rank, self->nranks);
            issue(&trials[i], self->comm);
        }
        if (grouped) OK(ncclGroupEnd());
        for (int i = 0; i < length; i++) verify(&trials[i]);
    }
}

TEST(random_calls_on_1_to_8_ranks) {
    static const int sizes[] = {1, 2, 3, 5, 8};
    for (size_t i = 0; i < LENGTH(sizes); i++) on_ranks(sizes[i], make_random_calls);
}

TEST(random_calls_on_64_ranks) { on_ranks(MAX_RANKS, make_random_calls); }

static void make_large_calls(struct rank *self) {
    check_all_reduce(self->comm);
    for (enum call call = 0; call < CALLS; call++) {
        const bool has_blocks = call >= REDUCE_SCATTER && call != BROADCAST && call != SHIFT;
        const bool is_shared = (call == GATHER || call == ALL_GATHER) && self->nranks > 2;
        const size_t size = is_shared ? DIRECT_SHARED_BYTES : DIRECT_BYTES;
        for (int in_place = 0; in_place < 2; in_place++) {
            struct trial t = {.call = call, .rank = self->rank, .nranks = self->nranks, .root = 1};
            t.count = size / sizeof *t.send / (has_blocks ? (size_t)t.nranks : 1) + 1001;
            t.in_place = in_place;
            t.salt = (uint32_t)in_place;
            lay_out(&t);
            issue(&t, self->comm);
            verify(&t);
        }
    }
}

TEST(large_calls_with_and_without_reading_peers) {
    on_ranks(2, make_large_calls);
    on_ranks(3, make_large_calls);
    setenv("NCCL_P2P_DISABLE", "1", true);
    on_ranks(3, make_large_calls);
    unsetenv("NCCL_P2P_DISABLE");
}

static void exchange_in_place(struct rank *self) {
    const size_t count = DIRECT_BYTES / sizeof(int), half = count / 2;
    int *values = malloc(DIRECT_BYTES);
    check_all_reduce(self->comm);
    for (size_t i = 0; i < count; i++) values[i] = 2 * (int)i + self->rank;
    OK(ncclAlltoAll(values, values, half, ncclInt32, self->comm, NULL));
    for (size_t i = 0; i < count; i++)
        CHECK(values[i] == (int)(2 * (i % half + half * (size_t)self->rank) + i / half));
    free(values);
}

TEST(no_peer_reads_a_buffer_that_is_being_overwritten) { on_ranks(2, exchange_in_place); }

TEST(one_thread_drives_several_ranks) {
    enum { RANKS = 6 };
    ncclComm_t comms[RANKS];
    OK(ncclCommInitAll(comms, RANKS, NULL));
    for (uint64_t round = 0; round < 60; round++) {
        struct trial trials[RANKS];
        OK(ncclGroupStart());
        for (int rank = 0; rank < RANKS; rank++) {
            plan(&trials[rank], &(uint64_t){round}, rank, RANKS);
            issue(&trials[rank], comms[rank]);
        }
        OK(ncclGroupEnd());
        for (int rank = 0; rank < RANKS; rank++) verify(&trials[rank]);
    }
    for (int rank = 0; rank < RANKS; rank++) OK(ncclCommDestroy(comms[rank]));
}

static void exchange_many_messages(struct rank *self) {
    enum { MESSAGES = 6000 }; /* more than a ring holds */
    int *sent = malloc(MESSAGES * sizeof(int)), *received = malloc(MESSAGES * sizeof(int));
    OK(ncclGroupStart());
    for (int i = 0; i < MESSAGES; i++) {
        sent[i] = 2 * i + self->rank;
        OK(ncclSend(&sent[i], 1, ncclInt32, !self->rank, self->comm, NULL));
    }
    for (int i = 0; i < MESSAGES; i++)
        OK(ncclRecv(&received[i], 1, ncclInt32, !self->rank, self->comm, NULL));
    OK(ncclGroupEnd());
    for (int i = 0; i < MESSAGES; i++) CHECK(received[i] == 2 * i + !self->rank);
    free(sent);
    free(received);
}

TEST(messages_keep_their_order) { on_ranks(2, exchange_many_messages); }
