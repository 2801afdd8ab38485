/* One rank's attempt to form a communicator. */
#pragma once

#include "op.h"

/* A peer seen shrinking the same parent to other survivors. */
struct dispute {
    ranks_t survivors; /* none if there is no dispute */
    double since;
};

struct join {
    struct comm *comm;
    enum origin { BY_INIT, BY_SPLIT, BY_SHRINK, BY_GROW } origin;
    enum { UNPLANNED, STARTING, SEEKING, ASKING, GATHERING, OVER } stage;

    /* For a child: see children.h. */
    struct comm *parent; /* counted reference */
    ranks_t members;     /* as ranks of the parent */
    uint64_t epoch;      /* of a shrink */
    struct dispute dispute;
    uint64_t invitation; /* of a grow */

    /* The unique ids, which the host spends. The first names the communicator. */
    struct token tickets[MAX_RANKS];
    int ntickets;

    bool duplicate;  /* another process holds this rank's lifeline */
    double deadline; /* to find the host or its fate, or for a failed host to tell others */
    int host, connection;

    /* The host's. */
    int claim, listener, file;
    struct token serial;
    int guests[MAX_RANKS]; /* connections on which no request has come yet */
    int nguests, answered;
};

/* Says which communicator to join; until then the join stalls. */
static inline void join_plan(struct join *join, struct token token, int nranks, int rank) {
    if (join->stage != UNPLANNED) return;
    join->comm->token = token;
    join->comm->nranks = nranks;
    join->comm->rank = rank;
    join->stage = STARTING;
}

static inline bool join_is_complete(const struct join *join) {
    return join->stage == GATHERING &&
           comm_shared(join->comm)->joined == all_of(join->comm->nranks);
}
