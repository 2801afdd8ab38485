/* The entry points that create, query and end communicators. */
#include "faults.h"

#include <errno.h>
#include <limits.h>

#include "group.h"
#include "process.h"
#include "rendezvous.h"

/* RCCL takes the number that the text starts with, so "0 " and "true" are both 0. */
static void read_environment(bool *blocking) {
    const char *text = getenv("NCCL_COMM_BLOCKING");
    if (!text || !*text) return;
    errno = 0;
    const int value = (int)strtoll(text, NULL, 0);
    if (!errno && (value == 0 || value == 1)) *blocking = value;
}

/* Sets `blocking` if the config, or NCCL_COMM_BLOCKING, says anything about it. */
static ncclResult_t read_config(const ncclConfig_t *given, bool *blocking) {
    ncclConfig_t config = {.blocking = INT_MIN};
    if (given) {
        memcpy(&config, given,
               smaller(given->size, offsetof(ncclConfig_t, blocking) + sizeof(int)));
        if (config.magic != NCCL_CONFIG_MAGIC)
            return set_error(ncclInvalidArgument, "The config is not initialised: its size or its "
                                                  "magic is wrong. Start from the initialiser.");
        if (config.blocking != INT_MIN && config.blocking != 0 && config.blocking != 1)
            return set_error(ncclInvalidArgument, "The config has blocking=%d. Pass 0 or 1.",
                             config.blocking);
        *blocking = config.blocking != 0;
    }
    read_environment(blocking);
    return ncclSuccess;
}

static ncclResult_t check_size(int nranks) {
    if (nranks >= 1 && nranks <= MAX_RANKS) return ncclSuccess;
    return set_error(ncclInvalidArgument,
                     "The host backend takes 1 to %d ranks, not %d. Use RCCL for more.", MAX_RANKS,
                     nranks);
}

/* Makes a communicator that is yet to form, and the operation that will form it. */
static ncclResult_t create(struct op *op, struct comm *parent, enum origin origin,
                           const ncclConfig_t *config) {
    bool blocking = !parent || parent->blocking;
    *op = (struct op){.call.kind = JOIN};
    ncclResult_t result = read_config(config, &blocking);
    if (result || (result = comm_create(blocking, &op->comm))) return result;
    if ((op->join = join_create(op->comm, parent, origin))) return ncclSuccess;
    comm_close(op->comm->handle, ABORTED);
    comm_release(op->comm);
    return out_of_memory();
}

/* Another thread may be reading the slot, in order to abort the call that blocks. */
static void store_handle(ncclComm_t *slot, ncclComm_t handle) {
    __atomic_store_n(slot, handle, __ATOMIC_RELEASE);
}

static void submit_join(struct op *op, ncclComm_t *slot) {
    op->comm->creator = this_thread();
    store_handle(slot, op->comm->handle);
    group_submit(op);
}

/* Every creation runs in a group of its own; this ends it, given the result of preparing it.
 * A failure leaves no handle. But once a caller's own group has taken the call, the slots may be
 * gone by its end, so those handles stay, failed, until they are aborted. */
static ncclResult_t end_creation(ncclResult_t result, ncclComm_t *slots, int count) {
    if (result) group_refuse(result);
    ncclResult_t ended = group_end();
    if (!result) result = ended;
    if (result == ncclSuccess || result == ncclInProgress) return result;
    for (int i = 0; slots && i < count; i++) {
        comm_close(slots[i], ABORTED);
        store_handle(&slots[i], NULL);
    }
    return result;
}

static void start_creation(ncclComm_t *slots, int count) {
    for (int i = 0; slots && i < count; i++) store_handle(&slots[i], NULL);
    group_start();
}

static ncclResult_t prepare_init(ncclComm_t *slot, int nranks, int rank, int nids,
                                 const ncclUniqueId *ids, const ncclConfig_t *config) {
    struct token token;
    struct op op;
    ncclResult_t result;
    if (!slot) return null_argument("The new communicator's address");
    if ((result = check_size(nranks))) return result;
    if (rank < 0 || rank >= nranks)
        return set_error(ncclInvalidArgument, "rank %d is out of range. Pass one from 0 to %d.",
                         rank, nranks - 1);
    if (!ids || nids < 1 || nids > nranks)
        return set_error(ncclInvalidArgument, "Got %d unique ids. Pass 1 to %d.", ids ? nids : 0,
                         nranks);
    /* Several ids spread a large job's start over several roots. Here the first is enough. */
    do {
        if ((result = token_from_id(&ids[--nids], &token))) return result;
    } while (nids);
    if ((result = create(&op, NULL, BY_INIT, config))) return result;
    join_plan(op.join, token, nranks, rank);
    submit_join(&op, slot);
    return ncclSuccess;
}

static ncclResult_t init(ncclComm_t *slot, int nranks, int rank, int nids, const ncclUniqueId *ids,
                         const ncclConfig_t *config) {
    start_creation(slot, 1);
    return end_creation(prepare_init(slot, nranks, rank, nids, ids, config), slot, 1);
}

ncclResult_t ncclCommInitRank(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank) {
    return init(comm, nranks, rank, 1, &id, NULL);
}

ncclResult_t ncclCommInitRankConfig(ncclComm_t *comm, int nranks, ncclUniqueId id, int rank,
                                    ncclConfig_t *config) {
    return init(comm, nranks, rank, 1, &id, config);
}

ncclResult_t ncclCommInitRankScalable(ncclComm_t *comm, int nranks, int rank, int nids,
                                      ncclUniqueId *ids, ncclConfig_t *config) {
    return init(comm, nranks, rank, nids, ids, config);
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int nranks, const int *devices UNUSED) {
    ncclUniqueId id;
    ncclResult_t result = comms ? check_size(nranks) : null_argument("The array of communicators");
    if (result || (result = id_create(&id))) return group_refuse(result);
    start_creation(comms, nranks);
    for (int rank = 0; rank < nranks && !result; rank++)
        result = prepare_init(&comms[rank], nranks, rank, 1, &id, NULL);
    return end_creation(result, comms, nranks);
}

static ncclResult_t acquire_parent(ncclComm_t handle, const ncclComm_t *slot,
                                   struct comm **parent) {
    if (!slot) return null_argument("The new communicator's address");
    ncclResult_t result = comm_acquire_formed(handle, parent);
    if (result || !(*parent)->finalized) return result;
    comm_release(*parent);
    return set_error(ncclInvalidUsage, "The communicator was finalized. Create a new one.");
}

static ncclResult_t prepare_split(struct comm *parent, int color, int key, ncclComm_t *slot,
                                  const ncclConfig_t *config) {
    struct op forming = {0};
    struct split *split = malloc(sizeof *split);
    if (!split) return out_of_memory();
    split->vote = (struct split_vote){.color = color, .key = key};
    ncclResult_t result = token_create(&split->vote.token);
    if (!result && color != NCCL_SPLIT_NOCOLOR) result = create(&forming, parent, BY_SPLIT, config);
    if (result) {
        free(split);
        return result;
    }
    split->join = forming.join;
    comm_retain(parent);
    group_submit(&(struct op){.comm = parent, .call.kind = SPLIT, .split = split});
    if (forming.join) submit_join(&forming, slot);
    return ncclSuccess;
}

ncclResult_t ncclCommSplit(ncclComm_t comm, int color, int key, ncclComm_t *child,
                           ncclConfig_t *config) {
    struct comm *parent = NULL;
    start_creation(child, 1);
    ncclResult_t result = acquire_parent(comm, child, &parent);
    if (!result) {
        result = prepare_split(parent, color, key, child, config);
        comm_release(parent);
    }
    return end_creation(result, child, 1);
}

static ncclResult_t find_survivors(const struct comm *parent, const int *excluded, int nexcluded,
                                   ranks_t *survivors) {
    if (!excluded || nexcluded < 1)
        return set_error(ncclInvalidArgument, "No rank is excluded. Name at least one, or split.");
    *survivors = all_of(parent->nranks);
    for (int i = 0; i < nexcluded; i++) {
        if (excluded[i] < 0 || excluded[i] >= parent->nranks)
            return set_error(ncclInvalidArgument,
                             "The excluded rank %d is out of range. Pass ranks from 0 to %d.",
                             excluded[i], parent->nranks - 1);
        if (excluded[i] == parent->rank)
            return set_error(ncclInvalidArgument,
                             "rank %d excludes itself. Only the ranks that remain call shrink.",
                             parent->rank);
        *survivors &= ~only(excluded[i]);
    }
    return ncclSuccess;
}

static ncclResult_t prepare_shrink(struct comm *parent, const int *excluded, int nexcluded,
                                   ncclComm_t *slot, const ncclConfig_t *config, int flags) {
    ranks_t survivors = 0;
    struct op op;
    if (flags & ~NCCL_SHRINK_ABORT)
        return set_error(ncclInvalidArgument, "%d is not a shrink flag. Pass 0 or 1.", flags);
    ncclResult_t result = find_survivors(parent, excluded, nexcluded, &survivors);
    if (result || (result = create(&op, parent, BY_SHRINK, config))) return result;
    if ((flags & NCCL_SHRINK_ABORT) && parent->caller)
        comm_fail(parent, ncclInvalidUsage,
                  "A shrink on rank %d aborted the calls in progress. Use the new communicator.",
                  parent->rank);
    op.join->members = survivors;
    submit_join(&op, slot);
    return ncclSuccess;
}

ncclResult_t ncclCommShrink(ncclComm_t comm, int *excluded, int nexcluded, ncclComm_t *child,
                            ncclConfig_t *config, int flags) {
    struct comm *parent = NULL;
    start_creation(child, 1);
    ncclResult_t result = acquire_parent(comm, child, &parent);
    if (!result) {
        result = prepare_shrink(parent, excluded, nexcluded, child, config, flags);
        comm_release(parent);
    }
    return end_creation(result, child, 1);
}

/* Calls finish before they return, so there is nothing to flush. */
ncclResult_t ncclCommFinalize(ncclComm_t handle) {
    struct comm *comm;
    ncclResult_t result = comm_acquire_formed(handle, &comm);
    if (result) return result;
    if (atomic_exchange(&comm->finalized, true))
        result =
            set_error(ncclInvalidArgument, "The communicator is finalized already. Destroy it.");
    else if (!group_is_open()) /* the group may hold calls that peers are waiting for */
        comm_depart(comm, DESTROYED);
    comm_release(comm);
    return result;
}

static ncclResult_t end_communicator(ncclComm_t handle, enum departure departure) {
    if (!handle || comm_close(handle, departure)) return ncclSuccess;
    return comm_refuse_handle(handle);
}

ncclResult_t ncclCommDestroy(ncclComm_t comm) { return end_communicator(comm, DESTROYED); }
ncclResult_t ncclCommAbort(ncclComm_t comm) { return end_communicator(comm, ABORTED); }

enum question { SIZE, RANK, DEVICE };

static ncclResult_t query(ncclComm_t handle, enum question question, int *answer) {
    struct comm *comm;
    if (!answer) return null_argument("The result's address");
    ncclResult_t result = comm_acquire_formed(handle, &comm);
    if (result) return result;
    *answer = question == SIZE ? comm->nranks : question == RANK ? comm->rank : -1;
    comm_release(comm);
    return ncclSuccess;
}

ncclResult_t ncclCommCount(ncclComm_t comm, int *count) { return query(comm, SIZE, count); }
ncclResult_t ncclCommUserRank(ncclComm_t comm, int *rank) { return query(comm, RANK, rank); }
ncclResult_t ncclCommCuDevice(ncclComm_t comm, int *device) { return query(comm, DEVICE, device); }

static ncclResult_t current_state(struct comm *comm) {
    if (comm->background_jobs) return ncclInProgress;
    if (!comm->formed) return comm->failure ? comm_report(comm) : ncclInProgress;
    if (comm_failure(comm)) return comm_report(comm);
    /* Reported, but not made the communicator's failure: peers may yet finish their calls. */
    if (!comm->finalized) probe_peers(comm, comm_peers(comm));
    if (!comm->dead) return ncclSuccess;
    return set_error(ncclRemoteError, "A peer is lost: %s.", name_loss(comm, comm->dead).text);
}

ncclResult_t ncclCommGetAsyncError(ncclComm_t handle, ncclResult_t *state) {
    struct comm *comm;
    if (!state) return null_argument("The result's address");
    ncclResult_t result = comm_acquire(handle, &comm);
    if (result) return result;
    /* To answer "in progress" would have the caller poll for ever. */
    if (comm->creator == this_thread())
        result = set_error(
            ncclInvalidUsage,
            "The communicator is made when this thread's open group ends. Use it after that.");
    else *state = current_state(comm);
    comm_release(comm);
    return result;
}
