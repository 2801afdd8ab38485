/* The operations of one batch on one communicator.
 *
 * Collectives run in order, and so do the sends to each peer and the receives from each peer.
 * These queues advance side by side, so nothing within a group can block anything else in it. */
#pragma once

#include "faults.h"
#include "op.h"

struct track {
    struct comm *comm;
    struct track *next; /* among those still running */
    struct join *join;  /* a track that forms its communicator has nothing else */
    struct op *collectives;
    ranks_t sending, receiving; /* which of the queues below are not empty */
    bool has_turn, over, failed;
    bool moved; /* since the last inspection */
    unsigned inspections;

    /* Not cleared by track_start. */
    struct op *sends[MAX_RANKS], *recvs[MAX_RANKS];
    struct stall_watch watch;
};

void track_start(struct track *track, struct comm *comm);

/* Puts `op` ahead of those added earlier. */
void track_prepend(struct track *track, struct op *op);

/* Does what can be done without waiting, and tells whether that was anything. */
bool track_advance(struct track *track);

/* The costly checks for a wait that cannot end. */
void track_inspect(struct track *track);

/* Ends the track because the wait hook returned `code`. */
void track_interrupt(struct track *track, ncclResult_t code, double waited);

/* The peers whose next move may let the track go on. */
ranks_t track_watched(const struct track *track);
