/* How ranks that share a token come to share a segment.
 *
 * Whichever rank claims the token first is the host. It makes the segment and passes its
 * descriptor to each of the others. The communicator is formed once all have mapped it. */
#pragma once

#include "op.h"

/* A peer seen shrinking the same parent to other survivors. */
struct dispute {
    int peer;
    ranks_t survivors; /* none if there is no dispute */
    uint64_t abandoned_child;
    double since;
};

struct join {
    struct comm *comm;
    enum { UNPLANNED, STARTING, SEEKING, ASKING, GATHERING, OVER } stage;

    /* For a split or a shrink. */
    struct comm *parent; /* counted reference */
    ranks_t members;     /* as ranks of the parent */
    bool shrinks;
    struct dispute dispute;

    bool duplicate;  /* another process holds this rank's lifeline */
    double deadline; /* for a duplicate to find the host, or for a failed host to tell others */
    int host, connection;

    /* The host's. */
    int claim, listener, file;
    struct token serial;
    int guests[MAX_RANKS]; /* connections on which no request has come yet */
    int nguests, answered;
};

/* Takes a reference to `parent`, which may be NULL. */
struct join *join_create(struct comm *comm, struct comm *parent);
void join_free(struct join *join);

/* Say which communicator to join; until then the join stalls. */
void join_plan(struct join *join, struct token token, int nranks, int rank);
void join_plan_split(struct join *join, const struct split_vote *votes);
ncclResult_t join_plan_shrink(struct join *join, ranks_t survivors);

enum progress join_advance(struct join *join);

/* Looks for ranks that will never come. It makes system calls, so call it now and then. */
void join_inspect(struct join *join);

/* Sleeps until a socket has news. False, at once, if the join is not waiting on one. */
bool join_sleep(const struct join *join, double seconds);

/* Closes the sockets of a join that is over, and tells the parent's ranks if it failed. */
void join_finish(struct join *join);

ranks_t join_awaited(const struct join *join);
