/* Growing and revoking. */
#include "harness.h"

#include "comm.h"

enum { OLD = 3, ALL = 5 };
static ncclUniqueId invitation;

static ncclResult_t grow(struct rank *self, int nranks, ncclComm_t *grown) {
    const bool holds_id = !self->comm || self->rank == 1;
    return ncclCommGrow(self->comm, nranks, holds_id ? &invitation : NULL,
                        self->comm ? -1 : self->rank, grown, NULL);
}

static void invite(struct rank *self) {
    meet();
    if (self->rank == 1) OK(ncclCommGetUniqueId(self->comm, &invitation));
    meet();
}

static void grow_and_check(struct rank *self) {
    ncclComm_t grown;
    int rank, nranks;
    invite(self);
    OK(grow(self, ALL, &grown));
    OK(ncclCommUserRank(grown, &rank));
    OK(ncclCommCount(grown, &nranks));
    CHECK(rank == self->rank && nranks == ALL);
    check_all_reduce(grown);
    OK(ncclCommDestroy(grown));
    if (self->comm) check_all_reduce(self->comm);
}

static void grow_often(struct rank *self) {
    ncclComm_t grown;
    if (self->rank < OLD) OK(ncclCommInitRank(&self->comm, OLD, self->id, self->rank));
    for (int round = 0; round < 10; round++) grow_and_check(self);
    meet();
    if (self->rank == 1 || self->rank == OLD)
        FAILS(grow(self, ALL, &grown), ncclInvalidUsage, "used already");
}

TEST(a_communicator_grows_once_for_each_id) { on_threads(ALL, grow_often); }

static void grow_to_different_sizes(struct rank *self) {
    ncclComm_t grown;
    if (self->rank < OLD) OK(ncclCommInitRank(&self->comm, OLD, self->id, self->rank));
    invite(self);
    if (self->rank == 1 || self->rank == OLD)
        FAILS(grow(self, self->comm ? OLD + 1 : ALL, &grown), ncclInvalidUsage, "nranks=5");
    grow_and_check(self);
}

TEST(a_failed_grow_can_be_repeated) { on_threads(ALL, grow_to_different_sizes); }

TEST(a_member_may_call_grow_before_the_id_is_made) {
    ncclComm_t old[2], grown[3];
    ncclConfig_t config = non_blocking();
    ncclUniqueId plain;
    OK(ncclCommInitAll(old, 2, NULL));
    CHECK(ncclCommGrow(old[0], 3, NULL, -1, &grown[0], &config) == ncclInProgress);
    OK(ncclCommGetUniqueId(old[1], &invitation));
    FAILS(ncclCommGetUniqueId(old[1], &plain), ncclInvalidUsage, "already");
    FAILS(ncclCommInitRank(&grown[2], 3, invitation, 2), ncclInvalidArgument, "made for a grow");
    FAILS(ncclCommGrow(old[1], 2, NULL, -1, &grown[1], NULL), ncclInvalidArgument, "larger");
    FAILS(ncclCommGrow(old[1], 3, NULL, 1, &grown[1], NULL), ncclInvalidArgument, "rank -1");
    FAILS(ncclCommGrow(NULL, 3, NULL, 2, &grown[2], NULL), ncclInvalidArgument, "NULL");
    OK(ncclGroupStart());
    OK(ncclCommGrow(old[1], 3, &invitation, -1, &grown[1], NULL));
    OK(ncclCommGrow(NULL, 3, &invitation, 2, &grown[2], NULL));
    OK(ncclGroupEnd());
    for (int rank = 0; rank < 3; rank++) OK(settle(grown[rank]));
    for (int rank = 0; rank < 3; rank++) OK(ncclCommDestroy(grown[rank]));

    OK(ncclCommAbort(old[1]));
    FAILS(ncclCommGrow(old[0], 3, NULL, -1, &grown[0], NULL), ncclRemoteError, "has aborted");
    OK(ncclCommDestroy(old[0]));
}

static void revoke_when_idle(struct rank *self) {
    ncclComm_t child;
    FAILS(ncclCommRevoke(self->comm, 1), ncclInvalidArgument, "flag");
    OK(ncclCommRevoke(self->comm, 0));
    FAILS(ncclCommRevoke(self->comm, 0), ncclInvalidArgument, "already");
    FAILS(add_one(self->comm), ncclInvalidUsage, "revoked");
    FAILS(ncclCommFinalize(self->comm), ncclInvalidUsage, "revoked");
    OK(ncclCommSplit(self->comm, 0, 0, &child, NULL));
    check_all_reduce(child);
    OK(ncclCommDestroy(child));
}

TEST(a_revoked_communicator_only_makes_children) { on_ranks(3, revoke_when_idle); }

static void *revoke_once_in_a_call(void *handle) {
    struct comm *comm;
    OK(comm_acquire(handle, &comm));
    while (!comm->caller) pause_microseconds(100);
    comm_release(comm);
    OK(ncclCommRevoke(handle, 0));
    return NULL;
}

static void revoke_a_stuck_call(struct rank *self) {
    ncclComm_t child;
    pthread_t revoker;
    int late = 2, value;
    if (self->rank == 0) {
        CHECK(pthread_create(&revoker, NULL, revoke_once_in_a_call, self->comm) == 0);
        FAILS(ncclRecv(&value, 1, ncclInt32, late, self->comm, NULL), ncclInvalidUsage, "revoked");
        pthread_join(revoker, NULL);
        OK(settle(self->comm));
    }
    meet();
    if (self->rank == 1) FAILS(add_one(self->comm), ncclRemoteError, "revoked on rank 0");
    if (self->rank != late) {
        OK(ncclCommShrink(self->comm, &late, 1, &child, NULL, 0));
        check_all_reduce(child);
        OK(ncclCommDestroy(child));
    }
}

static void need_a_revoked_rank(struct rank *self) {
    if (self->rank) OK(ncclCommRevoke(self->comm, 0));
    else FAILS(add_one(self->comm), ncclRemoteError, "has revoked");
    meet();
}

TEST(revoking_ends_the_calls_that_wait) {
    on_ranks(3, revoke_a_stuck_call);
    on_ranks(2, need_a_revoked_rank);
}
