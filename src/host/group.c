#include "group.h"

#include <signal.h>
#include <stdio.h>

#include "engine.h"
#include "rendezvous.h"

struct claimed {
    struct comm *comm; /* counted reference */
    enum claim claim;
    bool blocking;
    struct claimed *next;
};

struct group {
    struct claimed *claims;
    struct op *ops;
    size_t count, capacity;
    ncclResult_t refusal;
    char refusal_text[MESSAGE_SIZE];
};

static _Thread_local unsigned depth;
/* The groups that were open when this process was forked, and whether they held calls. */
static _Thread_local unsigned inherited_depth;
static _Thread_local bool inherited_calls;
/* The open group's calls, from the first one on. A key, so that a thread's end discards them. */
static pthread_key_t group_key;

static void release_op(struct op *op) {
    if (op->call.kind == ALL_TO_ALL_V) free(op->spans);
    if (op->call.kind == SPLIT) free(op->split);
    if (op->call.kind == JOIN) join_free(op->join);
    comm_release(op->comm);
}

static void free_group(struct group *group) {
    for (size_t i = 0; i < group->count; i++) release_op(&group->ops[i]);
    free(group->ops);
    free(group);
}

static void drop_claims(struct group *group) {
    for (struct claimed *claimed; (claimed = group->claims); free(claimed)) {
        group->claims = claimed->next;
        claimed->comm->claimed_by[claimed->claim] = NULL;
        comm_release(claimed->comm);
    }
}

/* Drops the calls unrun. The communicators that they would have formed stay failed. */
static void discard(void *argument) {
    struct group *group = argument;
    drop_claims(group);
    for (size_t i = 0; i < group->count; i++)
        if (group->ops[i].call.kind == JOIN)
            comm_fail(group->ops[i].comm, ncclInvalidUsage,
                      "The group that was to create this communicator failed. Abort it.");
    free_group(group);
}

/* The calls stay behind with the parent, like the communicators that they are on. */
static void leave_group_in_child(void) {
    inherited_depth += depth;
    inherited_calls |= pthread_getspecific(group_key) != NULL;
    depth = 0;
    pthread_setspecific(group_key, NULL);
}

__attribute__((constructor)) static void prepare_groups(void) {
    pthread_key_create(&group_key, discard);
    pthread_atfork(NULL, NULL, leave_group_in_child);
}

static struct group *open_group(void) {
    struct group *group = pthread_getspecific(group_key);
    if (!group && (group = calloc(1, sizeof *group)) && pthread_setspecific(group_key, group)) {
        free(group);
        return NULL;
    }
    return group;
}

bool group_is_open(void) { return depth > 0; }

ncclResult_t group_refuse(ncclResult_t result) {
    struct group *group = depth ? open_group() : NULL;
    if (group && !group->refusal) {
        group->refusal = result;
        snprintf(group->refusal_text, MESSAGE_SIZE, "%s", last_error());
    }
    return result;
}

ncclResult_t group_claim(struct comm *comm, enum claim claim, bool blocking) {
    if (!depth) return ncclSuccess;
    struct group *group = open_group();
    if (group && group->claims && group->claims->blocking != blocking)
        return set_error(ncclInvalidArgument,
                         "One group cannot create or finalize both blocking and non-blocking "
                         "communicators. Give each kind its own group.");
    struct claimed *claimed = group ? malloc(sizeof *claimed) : NULL;
    if (!claimed) return out_of_memory();
    *claimed = (struct claimed){comm, claim, blocking, group->claims};
    group->claims = claimed;
    comm_retain(comm);
    comm->claimed_by[claim] = this_thread();
    return ncclSuccess;
}

/* Whether RCCL would have had to connect to a peer for this call. */
static bool needs_new_peers(const struct op *op) {
    struct comm *comm = op->comm;
    const enum kind kind = op->call.kind;
    const ranks_t peer = only(op->call.peer) & comm_peers(comm);
    const ranks_t all_at_root = peer ? 0 : comm_peers(comm);
    ranks_t to = 0, from = 0;
    if (kind == SEND || kind == GATHER) to = peer;
    if (kind == RECV || kind == SCATTER) from = peer;
    if (kind == SCATTER) to = all_at_root;
    if (kind == GATHER) from = all_at_root;
    if (kind == ALL_TO_ALL || kind == ALL_TO_ALL_V) to = from = comm_peers(comm);
    return (to & ~atomic_fetch_or(&comm->sent_to, to)) |
           (from & ~atomic_fetch_or(&comm->received_from, from));
}

/* The calls finish here. But where RCCL's would still be in progress, the caller has to poll. */
static ncclResult_t run_now(struct op *ops, size_t count) {
    ncclResult_t result = engine_run(ops, count, true);
    if (result) return result;
    for (const struct op *op = ops; op < ops + count; op++) {
        if (op->comm->blocking || op->call.kind == JOIN || !needs_new_peers(op)) continue;
        op->comm->unpolled = true;
        result = ncclInProgress;
    }
    return result;
}

static bool make_room(struct group *group) {
    if (group->count < group->capacity) return true;
    size_t capacity = 2 * group->capacity + 8;
    struct op *grown = realloc(group->ops, capacity * sizeof *grown);
    if (!grown) return false;
    group->ops = grown;
    group->capacity = capacity;
    return true;
}

ncclResult_t group_submit(struct op *op) {
    if (!depth) {
        ncclResult_t result = run_now(op, 1);
        release_op(op);
        return result;
    }
    struct group *group = open_group();
    if (!group || !make_room(group)) {
        release_op(op);
        return group_refuse(out_of_memory());
    }
    group->ops[group->count++] = *op;
    return ncclSuccess;
}

/* Whether the group does nothing but create communicators for callers that asked not to block. */
static bool runs_in_background(const struct group *group, bool blocking) {
    for (const struct op *op = group->ops; op < group->ops + group->count; op++)
        if (op->call.kind != JOIN && op->call.kind != SPLIT) return false;
    return group->count > 0 && !blocking;
}

static void count_background_job(const struct group *group, int change) {
    process_lock();
    for (const struct op *op = group->ops; op < group->ops + group->count; op++) {
        op->comm->background_jobs += change;
        if (op->call.kind == JOIN && op->join->parent) op->join->parent->background_jobs += change;
    }
    process_unlock();
}

static void *run_background_job(void *argument) {
    struct group *group = argument;
    engine_run(group->ops, group->count, false);
    count_background_job(group, -1);
    free_group(group);
    return NULL;
}

static ncclResult_t start_background_job(struct group *group) {
    sigset_t all, previous;
    pthread_t thread;
    count_background_job(group, +1);
    /* The program's signals are for its own threads. */
    sigfillset(&all);
    pthread_sigmask(SIG_SETMASK, &all, &previous);
    int error = pthread_create(&thread, NULL, run_background_job, group);
    pthread_sigmask(SIG_SETMASK, &previous, NULL);
    if (!error) {
        pthread_detach(thread);
        return ncclInProgress;
    }
    count_background_job(group, -1);
    discard(group);
    return set_error(ncclSystemError,
                     "Could not start a thread for a non-blocking call: %s. Raise the limit on "
                     "threads (ulimit -u), or use a blocking communicator.",
                     name_errno(error).text);
}

void group_start(void) { depth++; }

static ncclResult_t end_unopened_group(void) {
    if (!inherited_depth)
        return set_error(ncclInvalidUsage, "No group is open on this thread. Start a group on the "
                                           "thread that ends it.");
    if (--inherited_depth || !inherited_calls) return ncclSuccess;
    inherited_calls = false;
    return set_error(ncclInvalidUsage,
                     "The process forked inside this group, which runs in the parent only.");
}

ncclResult_t group_end(void) {
    if (!depth) return end_unopened_group();
    struct group *group = --depth ? NULL : pthread_getspecific(group_key);
    if (!group) return ncclSuccess;
    /* The wait hook may run code that opens a group of its own. */
    pthread_setspecific(group_key, NULL);
    const bool blocking = !group->claims || group->claims->blocking;
    drop_claims(group);

    ncclResult_t result;
    if (group->refusal) {
        result = set_error(group->refusal, "%s", group->refusal_text);
        discard(group);
    } else if (runs_in_background(group, blocking)) {
        result = start_background_job(group);
    } else {
        result = run_now(group->ops, group->count);
        free_group(group);
    }
    return result;
}

ncclResult_t ncclGroupStart(void) {
    group_start();
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) { return group_end(); }
