/* The entry points that create communicators. */
#include "group.h"

#include <limits.h>

#include "children.h"
#include "rendezvous.h"
#include "tickets.h"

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
    const int forced = environment_number("NCCL_COMM_BLOCKING", -1);
    if (forced == 0 || forced == 1) *blocking = forced;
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
    /* As in RCCL, the parent's mode decides for a split or a shrink. */
    result =
        group_claim(op->comm, CREATING, parent && origin != BY_GROW ? parent->blocking : blocking);
    if (!result && (op->join = join_create(op->comm, parent, origin))) return ncclSuccess;
    comm_close(op->comm->handle, ABORTED);
    comm_release(op->comm);
    return result ? result : out_of_memory();
}

/* Another thread may be reading the slot, in order to abort the call that blocks. */
static void store_handle(ncclComm_t *slot, ncclComm_t handle) {
    __atomic_store_n(slot, handle, __ATOMIC_RELEASE);
}

static void submit_join(struct op *op, ncclComm_t *slot) {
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

ncclResult_t ncclGetUniqueId(ncclUniqueId *id) {
    struct token token;
    ncclResult_t result = id ? token_create(&token) : null_argument("The unique id's address");
    if (!result && !(result = ticket_issue(token))) *id = id_from_token(token, FOR_INIT);
    return result;
}

static ncclResult_t read_ids(const ncclUniqueId *ids, int nids, enum id_purpose purpose,
                             struct token *tokens) {
    for (int i = 0; i < nids; i++) {
        ncclResult_t result = token_from_id(&ids[i], purpose, &tokens[i]);
        if (result) return result;
        for (int earlier = 0; earlier < i; earlier++)
            if (token_equals(tokens[earlier], tokens[i]))
                return set_error(ncclInvalidArgument,
                                 "The list holds one unique id twice. Pass each once.");
    }
    return ncclSuccess;
}

static ncclResult_t prepare_init(ncclComm_t *slot, int nranks, int rank, int nids,
                                 const ncclUniqueId *ids, enum id_purpose purpose,
                                 const ncclConfig_t *config) {
    struct token tokens[MAX_RANKS];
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
    if ((result = read_ids(ids, nids, purpose, tokens))) return result;
    if ((result = create(&op, NULL, BY_INIT, config))) return result;
    memcpy(op.join->tickets, tokens, (size_t)nids * sizeof *tokens);
    op.join->ntickets = nids;
    join_plan(op.join, tokens[0], nranks, rank);
    submit_join(&op, slot);
    return ncclSuccess;
}

static ncclResult_t init(ncclComm_t *slot, int nranks, int rank, int nids, const ncclUniqueId *ids,
                         const ncclConfig_t *config) {
    start_creation(slot, 1);
    return end_creation(prepare_init(slot, nranks, rank, nids, ids, FOR_INIT, config), slot, 1);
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

/* The numbers mean nothing here, but no machine with GPUs would take these. */
static ncclResult_t check_devices(const int *devices, int count) {
    for (int i = 0; devices && i < count; i++) {
        if (devices[i] < 0)
            return set_error(ncclInvalidArgument, "%d is not a device. Pass numbers from 0 up.",
                             devices[i]);
        for (int earlier = 0; earlier < i; earlier++)
            if (devices[earlier] == devices[i])
                return set_error(ncclInvalidUsage,
                                 "The list names device %d twice. Give each rank its own.",
                                 devices[i]);
    }
    return ncclSuccess;
}

ncclResult_t ncclCommInitAll(ncclComm_t *comms, int nranks, const int *devices) {
    struct token token;
    struct op op;
    ncclResult_t result = comms ? check_size(nranks) : null_argument("The array of communicators");
    if (result || (result = check_devices(devices, nranks)) || (result = token_create(&token)))
        return group_refuse(result);
    start_creation(comms, nranks);
    for (int rank = 0; rank < nranks && !(result = create(&op, NULL, BY_INIT, NULL)); rank++) {
        join_plan(op.join, token, nranks, rank);
        submit_join(&op, &comms[rank]);
    }
    return end_creation(result, comms, nranks);
}

static ncclResult_t acquire_parent(ncclComm_t handle, const void *output, struct comm **parent) {
    if (!output) return null_argument("The result's address");
    ncclResult_t result = comm_acquire_formed(handle, parent);
    if (result) return result;
    if ((*parent)->finalized)
        result = set_error(ncclInvalidUsage, "The communicator was finalized. Create a new one.");
    else if ((*parent)->misused) result = comm_report(*parent);
    if (result) comm_release(*parent);
    return result;
}

static ncclResult_t prepare_split(struct comm *parent, int color, int key, ncclComm_t *slot,
                                  const ncclConfig_t *config) {
    struct op forming = {0};
    if (parent->nranks > 1 && group_has_claimed(parent, SPLITTING))
        return set_error(ncclInvalidUsage, "One group cannot split a communicator twice: RCCL "
                                           "would hang. Split it in one group after another.");
    ncclResult_t result = group_claim(parent, SPLITTING, parent->blocking);
    if (result) return result;
    struct split *split = malloc(sizeof *split);
    if (!split) return out_of_memory();
    split->vote = (struct split_vote){.color = color, .key = key};
    result = token_create(&split->vote.token);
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

/* A failure that a revoke has cleared does not stand in the way of a grow, which starts afresh. */
static ncclResult_t check_health(struct comm *parent) {
    return comm_is_revoked(parent) ? ncclSuccess : comm_report(parent);
}

ncclResult_t ncclCommGetUniqueId(ncclComm_t handle, ncclUniqueId *id) {
    struct comm *comm = NULL;
    struct token token;
    ncclResult_t result = acquire_parent(handle, id, &comm);
    if (result) return result;
    if (!(result = check_health(comm)) && !(result = child_invite(comm, &token)))
        *id = id_from_token(token, FOR_GROW);
    comm_release(comm);
    return result;
}

static ncclResult_t prepare_grow(struct comm *parent, int nranks, const ncclUniqueId *id, int rank,
                                 ncclComm_t *slot, const ncclConfig_t *config) {
    struct token token;
    struct op op;
    ncclResult_t result;
    if (nranks <= parent->nranks || rank != -1)
        return set_error(ncclInvalidArgument,
                         "A member of %d ranks passed nranks=%d and rank=%d to grow. Members pass "
                         "a larger nranks, and rank -1.",
                         parent->nranks, nranks, rank);
    if ((result = check_size(nranks)) || (result = check_health(parent))) return result;
    if (id && (result = token_from_id(id, FOR_GROW, &token))) return result;
    if (id && !child_is_invited(parent, token))
        return set_error(ncclInvalidUsage, "The unique id has been used already, or is another "
                                           "communicator's. Get a new one from this communicator.");
    if ((result = create(&op, parent, BY_GROW, config))) return result;
    op.comm->nranks = nranks;
    op.comm->rank = parent->rank;
    op.join->members = all_of(parent->nranks);
    submit_join(&op, slot);
    return ncclSuccess;
}

ncclResult_t ncclCommGrow(ncclComm_t comm, int nranks, const ncclUniqueId *id, int rank,
                          ncclComm_t *child, ncclConfig_t *config) {
    struct comm *parent = NULL;
    ncclResult_t result;
    start_creation(child, 1);
    if (!comm) {
        result = id ? prepare_init(child, nranks, rank, 1, id, FOR_GROW, config)
                    : null_argument("A newcomer's unique id");
    } else if (!(result = acquire_parent(comm, child, &parent))) {
        result = prepare_grow(parent, nranks, id, rank, child, config);
        comm_release(parent);
    }
    return end_creation(result, child, 1);
}
