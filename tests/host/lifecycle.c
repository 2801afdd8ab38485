/* Creation, failure and teardown, with the races that a second thread can bring. */
#include "harness.h"

static void leave_at_once(struct rank *self) { check_all_reduce(self->comm); }

TEST(a_rank_that_leaves_after_its_call_fails_nobody) {
    for (int round = 0; round < 60; round++) on_ranks(2 + round % 4, leave_at_once);
}

static void split_and_shrink(struct rank *self) {
    ncclComm_t child;
    int rank, excluded = 1;
    OK(ncclCommSplit(self->comm, self->rank ? self->rank % 2 : NCCL_SPLIT_NOCOLOR, -self->rank,
                     &child, NULL));
    CHECK(!child == !self->rank);
    if (child) {
        OK(ncclCommUserRank(child, &rank));
        CHECK(rank == (self->rank < 3));
        check_all_reduce(child);
        OK(ncclCommDestroy(child));
    }
    if (self->rank == excluded) return;
    FAILS(add_one(self->comm), ncclRemoteError, "rank 1 ");
    for (int flags = 0; flags <= NCCL_SHRINK_ABORT; flags++) {
        OK(ncclCommShrink(self->comm, &excluded, 1, &child, NULL, flags));
        check_all_reduce(child);
        OK(ncclCommDestroy(child));
    }
}

TEST(split_then_shrink_a_failed_parent) {
    for (int round = 0; round < 10; round++) on_ranks(5, split_and_shrink);
}

TEST(one_thread_creates_without_blocking) {
    enum { RANKS = 3 };
    ncclComm_t comms[RANKS], children[RANKS];
    ncclConfig_t config = non_blocking();
    ncclUniqueId id;
    int size;
    OK(ncclGetUniqueId(&id));
    for (int rank = 0; rank < RANKS; rank++) {
        if (rank) FAILS(ncclCommCount(comms[0], &size), ncclInvalidArgument, "not ready");
        CHECK(ncclCommInitRankConfig(&comms[rank], RANKS, id, rank, &config) == ncclInProgress);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        OK(settle(comms[rank]));
        CHECK(ncclCommSplit(comms[rank], rank / 2, 0, &children[rank], NULL) == ncclInProgress);
    }
    for (int rank = 0; rank < RANKS; rank++) {
        OK(settle(comms[rank]));
        OK(ncclCommCount(children[rank], &size));
        CHECK(size == 2 - rank / 2);
        OK(ncclCommFinalize(children[rank]));
        OK(ncclCommDestroy(children[rank]));
        OK(ncclCommDestroy(comms[rank]));
    }
}

static ncclComm_t victim;
static unsigned abort_delay;

static void *abort_victim(void *unused) {
    ncclComm_t comm;
    while (!(comm = __atomic_load_n(&victim, __ATOMIC_ACQUIRE))) pause_microseconds(20);
    pause_microseconds(abort_delay);
    OK(ncclGroupStart());
    OK(ncclCommAbort(comm));
    OK(ncclGroupEnd());
    return unused;
}

/* Rank 0's communicator is aborted at some point of a life that would go on for ever. */
static void live_until_aborted(struct rank *self) {
    ncclComm_t own = NULL, child, *slot = self->rank ? &own : &victim;
    int outsider = self->nranks - 1;
    pthread_t aborter;
    ncclConfig_t config = non_blocking();
    if (self->rank) {
        CHECK(ncclCommInitRankConfig(slot, self->nranks, self->id, self->rank, &config) ==
              ncclInProgress);
        settle(own);
    } else {
        OK(ncclCommInitRank(slot, self->nranks, self->id, 0));
        CHECK(pthread_create(&aborter, NULL, abort_victim, NULL) == 0);
    }
    for (bool alive = true; alive;) {
        ncclResult_t result = ncclCommSplit(*slot, 0, 0, &child, NULL);
        alive = result == ncclInProgress ? !settle(child) : !result;
        OK(ncclCommAbort(child));
        if (alive && self->rank != outsider) {
            result = ncclCommShrink(*slot, &outsider, 1, &child, NULL, 0);
            alive = result == ncclInProgress ? !settle(child) : !result;
            OK(ncclCommAbort(child));
        }
        for (int i = 0; alive && i < 20; i++) alive = !add_one(*slot);
    }
    if (self->rank) self->comm = own;
    else pthread_join(aborter, NULL);
}

TEST(abort_from_another_thread_at_any_moment) {
    uint64_t seed = 5;
    for (int round = 0; round < 60; round++) {
        victim = NULL;
        abort_delay = next_random(&seed) % 20000;
        on_threads(3, live_until_aborted);
    }
}

TEST(abort_ends_an_init) {
    for (abort_delay = 0; abort_delay < 4000; abort_delay += 200) {
        ncclComm_t comm;
        ncclConfig_t config = non_blocking();
        ncclUniqueId id;
        pthread_t aborter;
        victim = NULL;
        OK(ncclGetUniqueId(&id));
        CHECK(pthread_create(&aborter, NULL, abort_victim, NULL) == 0);
        FAILS(ncclCommInitRank(&victim, 2, id, 0), ncclInvalidUsage, "aborted");
        pthread_join(aborter, NULL);
        CHECK(victim == NULL);

        OK(ncclGetUniqueId(&id));
        CHECK(ncclCommInitRankConfig(&comm, 2, id, 0, &config) == ncclInProgress);
        pause_microseconds(abort_delay);
        OK(ncclCommAbort(comm));
    }
}

static void disagree(struct rank *self) {
    int values[5] = {0};
    FAILS(ncclAllReduce(values, values, self->rank == 2 ? 5 : 4, ncclInt32, ncclSum, self->comm,
                        NULL),
          ncclInvalidUsage, "count=5");
    CHECK(error_says("count=4"));
    FAILS(add_one(self->comm), ncclInvalidUsage, "disagree");
}

static void wait_in_a_circle(struct rank *self) {
    int value;
    FAILS(ncclRecv(&value, 1, ncclInt32, (self->rank + 1) % self->nranks, self->comm, NULL),
          ncclInvalidUsage, "deadlock");
}

TEST(disagreement_fails_every_rank) {
    for (int round = 0; round < 20; round++) on_ranks(4, disagree);
    on_ranks(3, wait_in_a_circle);
}

static _Atomic unsigned inspections;

static ncclResult_t count_inspection(double waited UNUSED) {
    inspections++;
    return ncclSuccess;
}

/* Long enough for each of three waiting ranks to look for a deadlock several times. */
static void dawdle(void) {
    for (const unsigned start = inspections; inspections - start < 18;) pause_microseconds(1000);
}

static void pass_on_slowly(struct rank *self) {
    int value = 7;
    if (self->rank) OK(ncclRecv(&value, 1, ncclInt32, self->rank - 1, self->comm, NULL));
    if (self->rank % 2 == 0) dawdle();
    if (self->rank < 3) OK(ncclSend(&value, 1, ncclInt32, self->rank + 1, self->comm, NULL));
    check_all_reduce(self->comm);
}

TEST(a_slow_rank_is_no_deadlock) {
    nccl4pyHostSetWaitHook(count_inspection);
    on_ranks(4, pass_on_slowly);
    nccl4pyHostSetWaitHook(NULL);
}

static ncclComm_t pair[2];

static void share_a_communicator(struct rank *self) {
    for (int i = 0; i < 300; i++) {
        int value = 1;
        OK(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, pair[self->rank % 2], NULL));
        CHECK(value == 2);
    }
}

TEST(threads_take_turns_on_a_communicator) {
    OK(ncclCommInitAll(pair, 2, NULL));
    on_threads(6, share_a_communicator);
    OK(ncclCommDestroy(pair[0]));
    OK(ncclCommDestroy(pair[1]));
}

static void end_inside_a_group(struct rank *self) {
    static int value;
    OK(ncclGroupStart());
    OK(ncclSend(&value, 1, ncclInt32, 0, self->comm, NULL));
}

TEST(a_thread_that_ends_inside_a_group_leaks_nothing) { on_ranks(1, end_inside_a_group); }

TEST(the_blocking_variable_is_read_as_a_leading_number) {
    const struct {
        const char *text;
        int asked, blocks;
    } cases[] = {{"0 ", 1, 0}, {" 0x1", 0, 1}, {"true", 1, 0},
                 {"2", 0, 0},  {"2", 1, 1},    {"", 1, 1}};
    for (size_t i = 0; i < LENGTH(cases); i++) {
        ncclComm_t comm;
        ncclUniqueId id;
        ncclConfig_t config = non_blocking();
        config.blocking = cases[i].asked;
        setenv("NCCL_COMM_BLOCKING", cases[i].text, true);
        OK(ncclGetUniqueId(&id));
        CHECK(ncclCommInitRankConfig(&comm, 1, id, 0, &config) ==
              (cases[i].blocks ? ncclSuccess : ncclInProgress));
        OK(settle(comm));
        OK(ncclCommDestroy(comm));
    }
    unsetenv("NCCL_COMM_BLOCKING");
}

TEST(bad_handles_and_arguments_are_refused) {
    ncclComm_t comm, reborn;
    ncclUniqueId id;
    ncclRedOp_t op;
    void *memory, *handle, *address;
    int value = 1;
    OK(ncclCommInitAll(&comm, 1, NULL));
    FAILS(ncclAllReduce(NULL, &value, 1, ncclInt32, ncclSum, comm, NULL), ncclInvalidArgument,
          "NULL");
    FAILS(ncclBcast(&value, 1, ncclNumTypes, 0, comm, NULL), ncclInvalidArgument, "data type");
    FAILS(ncclBcast(&value, 1, ncclInt32, 1, comm, NULL), ncclInvalidArgument, "root 1");
    FAILS(ncclSend(&value, (size_t)-1, ncclInt32, 0, comm, NULL), ncclInvalidArgument, "negative");
    FAILS(ncclGroupEnd(), ncclInvalidUsage, "No group");
    OK(ncclGroupStart());
    FAILS(add_one(NULL), ncclInvalidArgument, "NULL");
    FAILS(ncclGroupEnd(), ncclInvalidArgument, "NULL");

    int factor = 2;
    OK(ncclRedOpCreatePreMulSum(&op, &factor, ncclInt32, ncclScalarDevice, comm));
    factor = 3;
    OK(ncclAllReduce(&value, &value, 1, ncclInt32, op, comm, NULL));
    CHECK(value == 3);
    FAILS(ncclAllReduce(&value, &value, 1, ncclFloat32, op, comm, NULL), ncclInvalidArgument,
          "int32");

    OK(ncclMemAlloc(&memory, 100));
    OK(ncclCommWindowRegister(comm, memory, 100, &handle, 0));
    OK(ncclWinGetUserPtr(comm, handle, &address));
    CHECK(address == memory);
    FAILS(ncclCommDeregister(comm, handle), ncclInvalidArgument, "no such registration");
    OK(ncclCommWindowDeregister(comm, handle));
    FAILS(ncclCommWindowDeregister(comm, handle), ncclInvalidArgument, "no such window");
    OK(ncclMemFree(memory));
    FAILS(ncclMemFree(memory), ncclInvalidArgument, "not a live allocation");

    OK(ncclCommDestroy(comm));
    OK(ncclCommInitAll(&reborn, 1, NULL));
    FAILS(add_one(comm), ncclInvalidArgument, "destroyed");
    FAILS(ncclCommAbort(comm), ncclInvalidArgument, "destroyed");
    FAILS(add_one(&value), ncclInvalidArgument, "never existed");
    FAILS(ncclAllReduce(&value, &value, 1, ncclInt32, op, reborn, NULL), ncclInvalidArgument,
          "not a reduction");
    OK(ncclCommDestroy(reborn));

    ncclConfig_t config = non_blocking();
    OK(ncclGetUniqueId(&id));
    config.size = offsetof(ncclConfig_t, blocking);
    OK(ncclCommInitRankConfig(&comm, 1, id, 0, &config)); /* too short to ask for anything */
    OK(ncclCommDestroy(comm));
    config.magic = 0;
    FAILS(ncclCommInitRankConfig(&comm, 1, id, 0, &config), ncclInvalidArgument, "magic");
    CHECK(comm == NULL);
}
