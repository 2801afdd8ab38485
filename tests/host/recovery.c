/* What a communicator can still do after a wait was ended, or a child has failed. */
#include "harness.h"

#include <sys/wait.h>
#include <unistd.h>

/* The hook ends this thread's waits with `verdict` once they are `patience` seconds old. */
static _Thread_local ncclResult_t verdict;
static _Thread_local double patience;

static ncclResult_t end_long_waits(double waited) {
    return waited >= patience ? verdict : ncclSuccess;
}

static void with_hook(int nranks, void (*body)(struct rank *)) {
    nccl4pyHostSetWaitHook(end_long_waits);
    on_ranks(nranks, body);
    nccl4pyHostSetWaitHook(NULL);
}

static void shrink_and_check(ncclComm_t comm, int excluded, int flags) {
    ncclComm_t child;
    OK(ncclCommShrink(comm, &excluded, 1, &child, NULL, flags));
    check_all_reduce(child);
    OK(ncclCommDestroy(child));
}

static void miss_a_call(struct rank *self) {
    verdict = self->rank == 0 ? ncclTimeout : ncclSuccess;
    if (self->rank == 0) FAILS(add_one(self->comm), ncclTimeout, "waiting for rank");
    if (self->rank == 1) FAILS(add_one(self->comm), ncclRemoteError, "timed out on rank 0");
    meet();
    FAILS(settle(self->comm), self->rank ? ncclRemoteError : ncclTimeout, "timed out on rank 0");
}

TEST(the_wait_hook_fails_the_communicator) { with_hook(3, miss_a_call); }

static uint64_t trial;

static void shrink_the_late_rank_away(struct rank *self) {
    uint64_t seed = 7 * trial + (uint64_t)self->rank;
    const int late = (int)(trial % 4);
    if (self->rank != late) {
        verdict = ncclTimeout;
        patience = 0.04 * (next_random(&seed) % 3);
        const ncclResult_t result = add_one(self->comm);
        CHECK((result == ncclTimeout || result == ncclRemoteError) && error_says("timed out"));
        CHECK(settle(self->comm) == result);
        verdict = ncclSuccess;
        shrink_and_check(self->comm, late, NCCL_SHRINK_ABORT);
        OK(ncclCommAbort(self->comm));
        self->comm = NULL;
    }
    meet();
    if (self->rank == late) FAILS(add_one(self->comm), ncclRemoteError, "timed out");
}

TEST(ranks_that_time_out_at_different_moments_shrink) {
    for (trial = 0; trial < 20; trial++) with_hook(4, shrink_the_late_rank_away);
}

TEST(an_ended_group_fails_only_the_unfinished) {
    const ncclResult_t endings[] = {ncclTimeout, ncclInternalError};
    nccl4pyHostSetWaitHook(end_long_waits);
    for (size_t i = 0; i < LENGTH(endings); i++) {
        ncclComm_t healthy[2], stuck[3];
        int values[4] = {1, 1, 1, 1};
        OK(ncclCommInitAll(healthy, 2, NULL));
        OK(ncclCommInitAll(stuck, 3, NULL));
        const ncclComm_t callers[] = {stuck[0], healthy[0], stuck[1], healthy[1]};
        verdict = endings[i];
        OK(ncclGroupStart());
        for (int k = 0; k < 4; k++)
            OK(ncclAllReduce(&values[k], &values[k], 1, ncclInt32, ncclSum, callers[k], NULL));
        CHECK(ncclGroupEnd() == verdict);
        for (int k = 0; k < 4; k++) CHECK(settle(callers[k]) == (k % 2 ? ncclSuccess : verdict));
        CHECK(values[1] == 2 && values[3] == 2 && settle(stuck[2]) == ncclRemoteError);
        verdict = ncclSuccess;
        for (int k = 0; k < 4; k++) OK(ncclCommAbort(callers[k]));
        OK(ncclCommAbort(stuck[2]));
    }
    nccl4pyHostSetWaitHook(NULL);
}

static _Thread_local bool holds;

/* The sender gives up and reuses its buffer while the receiver is held inside its call. */
static ncclResult_t let_the_sender_give_up(double waited UNUSED) {
    if (holds) {
        holds = false;
        meet();
        meet();
    }
    return verdict;
}

static void reuse_a_buffer(struct rank *self) {
    char *buffer = calloc(1, DIRECT_BYTES);
    if (self->rank == 0) {
        meet();
        verdict = ncclTimeout;
        CHECK(ncclSend(buffer, DIRECT_BYTES, ncclInt8, 1, self->comm, NULL) == ncclTimeout);
        memset(buffer, 1, DIRECT_BYTES);
        meet();
    } else {
        holds = true;
        FAILS(ncclRecv(buffer, DIRECT_BYTES, ncclInt8, 0, self->comm, NULL), ncclRemoteError,
              "timed out on rank 0");
    }
    meet();
    free(buffer);
}

TEST(a_receive_fails_if_its_sender_has_given_up) {
    nccl4pyHostSetWaitHook(let_the_sender_give_up);
    on_ranks(2, reuse_a_buffer);
    nccl4pyHostSetWaitHook(NULL);
}

/* Each rank tries again as soon as it is told. */
static void dispute_then_agree(struct rank *self) {
    ncclComm_t child;
    if (self->rank < 3) {
        int excluded[] = {3, 2};
        const ncclResult_t result =
            ncclCommShrink(self->comm, excluded, self->rank == 1 ? 2 : 1, &child, NULL, 0);
        FAILS(result, ncclInvalidUsage, "excludes ranks 2, 3");
        shrink_and_check(self->comm, 3, 0);
        shrink_and_check(self->comm, 3, 0);
    }
    check_all_reduce(self->comm);
}

TEST(a_disputed_shrink_can_be_repeated) {
    for (int round = 0; round < 3; round++) on_ranks(4, dispute_then_agree);
}

static void give_up_on_a_shrink(struct rank *self) {
    ncclComm_t child;
    int excluded = 2;
    verdict = ncclTimeout;
    /* Rank 0 gives up twice before rank 1 comes, which is told once. */
    for (int tries = 0; self->rank == 0 && tries < 2; tries++)
        CHECK(ncclCommShrink(self->comm, &excluded, 1, &child, NULL, 0) == ncclTimeout);
    verdict = ncclSuccess;
    meet();
    if (self->rank == 1)
        FAILS(ncclCommShrink(self->comm, &excluded, 1, &child, NULL, 0), ncclRemoteError,
              "timed out on rank 0");
    meet();
    if (self->rank != excluded) shrink_and_check(self->comm, excluded, 0);
    check_all_reduce(self->comm);
}

TEST(a_shrink_that_timed_out_can_be_repeated) { with_hook(3, give_up_on_a_shrink); }

static void refuse_a_group(struct rank *self) {
    ncclComm_t child;
    int excluded = 2;
    if (self->rank == 0) {
        OK(ncclGroupStart());
        OK(ncclCommShrink(self->comm, &excluded, 1, &child, NULL, 0));
        FAILS(add_one(NULL), ncclInvalidArgument, "NULL");
        FAILS(ncclGroupEnd(), ncclInvalidArgument, "NULL");
        OK(ncclCommAbort(child));
    }
    if (self->rank != excluded) shrink_and_check(self->comm, excluded, 0);
    check_all_reduce(self->comm);
}

TEST(a_shrink_that_never_ran_does_not_count) { on_ranks(3, refuse_a_group); }

TEST(polling_in_the_creating_group_is_refused) {
    ncclComm_t comm;
    ncclResult_t state;
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    OK(ncclGroupStart());
    OK(ncclCommInitRank(&comm, 1, id, 0));
    FAILS(ncclCommGetAsyncError(comm, &state), ncclInvalidUsage, "open group");
    OK(ncclGroupEnd());
    OK(settle(comm));
    OK(ncclCommDestroy(comm));
}

TEST(a_forked_child_has_no_open_group) {
    ncclComm_t comm;
    int one = 1, result = 0, status;
    OK(ncclCommInitAll(&comm, 1, NULL));
    OK(ncclGroupStart());
    OK(ncclAllReduce(&one, &result, 1, ncclInt32, ncclSum, comm, NULL));
    const pid_t child = fork();
    if (!child) {
        OK(ncclCommInitAll(&comm, 1, NULL));
        check_all_reduce(comm);
        FAILS(ncclGroupEnd(), ncclInvalidUsage, "forked");
        FAILS(ncclGroupEnd(), ncclInvalidUsage, "No group");
        _exit(result);
    }
    CHECK(waitpid(child, &status, 0) == child && status == 0);
    OK(ncclGroupEnd());
    CHECK(result == 1);
    OK(ncclCommDestroy(comm));
}
