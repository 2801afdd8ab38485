/* One call, from when its arguments were checked until it is complete. */
#pragma once

#include "comm.h"

/* What a look at an operation achieved. No such look ever blocks. */
enum progress { STALLED, MOVED, FINISHED, FAILED };

/* The counts and displacements of an AlltoAllv, in elements. */
struct spans {
    size_t send_counts[MAX_RANKS], recv_counts[MAX_RANKS];
    size_t send_starts[MAX_RANKS], recv_starts[MAX_RANKS];
};

/* What each rank tells the others in a split. */
struct split_vote {
    int color, key;
    struct token token;
};

struct op {
    struct comm *comm; /* counted reference */
    struct signature call;
    const char *send;
    char *recv;
    union {
        const char *bias;    /* ALL_REDUCE_WITH_BIAS */
        struct spans *spans; /* ALL_TO_ALL_V; owned */
        struct split *split; /* SPLIT; owned */
        struct join *join;   /* JOIN; owned */
    };
    const void *factor_address; /* a pre-multiplied sum's factor is there, or else in `factor` */
    uint64_t factor;

    size_t total, done; /* bytes per rank */
    ranks_t missing;    /* who has yet to post the current step */
    bool posted;        /* the current step, or a message's header, is out (for Recv: is in) */
    bool second_phase;
    enum route { UNDECIDED, STAGED, DIRECT } route; /* through the segment, or read from the peer */
    bool reading;                                   /* in a direct collective's round */
    uint8_t round, rounds;
    size_t track;    /* its communicator's, in the batch */
    struct op *next; /* in its queue */
};

struct split {
    struct split_vote vote;
    struct join *join; /* NULL for a rank with no colour */
};

enum progress collective_advance(struct op *op);
enum progress send_advance(struct op *op);
enum progress recv_advance(struct op *op);

/* Pairs a rank's send to itself with its receive. Fails the communicator if they disagree. */
bool copy_to_self(const struct op *send, const struct op *recv);
