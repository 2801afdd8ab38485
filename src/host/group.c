#include "group.h"

#include <signal.h>
#include <stdio.h>

#include "engine.h"
#include "process.h"
#include "rendezvous.h"

struct group {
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

static void leave_creator(const struct group *group) {
    for (size_t i = 0; i < group->count; i++)
        if (group->ops[i].call.kind == JOIN) group->ops[i].comm->creator = NULL;
}

/* Drops the calls unrun. The communicators that they would have formed stay failed. */
static void discard(void *argument) {
    struct group *group = argument;
    leave_creator(group);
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
        ncclResult_t result = engine_run(op, 1, true);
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

/* Whether the group does nothing but create communicators for callers that asked not to block.
 * As in RCCL, the parent's mode decides for a split or a shrink. */
static bool runs_in_background(const struct group *group) {
    for (const struct op *op = group->ops; op < group->ops + group->count; op++) {
        if (op->call.kind != JOIN && op->call.kind != SPLIT) return false;
        const bool has_parent = op->call.kind == JOIN && op->join->parent;
        if ((has_parent ? op->join->parent : op->comm)->blocking) return false;
    }
    return group->count > 0;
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
    leave_creator(group);

    ncclResult_t result;
    if (group->refusal) {
        result = set_error(group->refusal, "%s", group->refusal_text);
        discard(group);
    } else if (runs_in_background(group)) {
        result = start_background_job(group);
    } else {
        result = engine_run(group->ops, group->count, true);
        free_group(group);
    }
    return result;
}

ncclResult_t ncclGroupStart(void) {
    group_start();
    return ncclSuccess;
}

ncclResult_t ncclGroupEnd(void) { return group_end(); }
