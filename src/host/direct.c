#include "direct.h"

#include "peer_memory.h"
#include "reduce.h"

struct offer {
    const char *address;
    bool withheld;
};

int direct_rounds(const struct op *op) {
    const struct comm *comm = op->comm;
    const enum kind kind = op->call.kind;
    if (kind == REDUCE) return 0; /* its root would do all the work */
    const bool has_blocks = kind != ALL_REDUCE && kind != BROADCAST;
    const bool is_shared = (kind == GATHER || kind == ALL_GATHER) && comm->nranks > 2;
    const size_t size = op->total * (has_blocks ? (size_t)comm->nranks : 1);
    if (size < (is_shared ? DIRECT_SHARED_BYTES : DIRECT_BYTES)) return 0;
    if (op->call.op == PRE_MUL_SUM || kind == ALL_REDUCE_WITH_BIAS) return 0;
    /* A rank probes before it posts anything, so after one step all see the same readers. */
    if (comm->nranks == 1 || !comm->step || comm_shared(comm)->readers != all_of(comm->nranks))
        return 0;
    return kind == ALL_REDUCE ? 2 : 1;
}

static size_t extent(const struct op *op, const size_t *starts, const size_t *counts) {
    size_t end = 0;
    for (int rank = 0; rank < op->comm->nranks; rank++)
        if (counts[rank] && starts[rank] + counts[rank] > end) end = starts[rank] + counts[rank];
    return end * type_size(op->call.type);
}

/* Other calls in place write only what no peer reads. */
static bool overwrites_its_input(const struct op *op) {
    const size_t all = op->total * (size_t)op->comm->nranks;
    switch (op->call.kind) {
    case ALL_TO_ALL_V:
        return overlap(op->send, extent(op, op->spans->send_starts, op->spans->send_counts),
                       op->recv, extent(op, op->spans->recv_starts, op->spans->recv_counts));
    case ALL_TO_ALL: return overlap(op->send, all, op->recv, all);
    case REDUCE_SCATTER:
        return op->recv != op->send + op->total * (size_t)op->comm->rank &&
               overlap(op->send, all, op->recv, op->total);
    default: return false;
    }
}

void direct_offer(const struct op *op, struct outbox *outbox) {
    const struct offer offer = {op->round ? op->recv : op->send, overwrites_its_input(op)};
    memcpy(outbox->small, &offer, sizeof offer);
    if (op->call.kind == ALL_TO_ALL_V)
        memcpy(outbox->large, op->spans->send_starts, (size_t)op->comm->nranks * sizeof(size_t));
}

static struct offer offer_of(const struct comm *comm, int rank) {
    struct offer offer;
    memcpy(&offer, segment_outbox(comm->segment, rank, comm->step)->small, sizeof offer);
    return offer;
}

bool direct_is_agreed(const struct op *op) {
    for (int rank = 0; rank < op->comm->nranks; rank++)
        if (offer_of(op->comm, rank).withheld) return false;
    return true;
}

/* Bytes that this rank needs: where they are in an offer, and where they go in the output. */
struct part {
    size_t from, to, size;
};

static struct part share_of(const struct op *op, int rank) {
    const size_t share = round_up(op->total / (size_t)op->comm->nranks + 1, CACHE_LINE);
    const size_t start = smaller((size_t)rank * share, op->total);
    return (struct part){start, start, smaller(share, op->total - start)};
}

static struct part part_from(const struct op *op, int sender) {
    const struct comm *comm = op->comm;
    const size_t size = op->total, own = size * (size_t)comm->rank, theirs = size * (size_t)sender;
    const bool is_root = op->call.peer == comm->rank, from_root = op->call.peer == sender;
    switch (op->call.kind) {
    case ALL_REDUCE: return share_of(op, op->round ? sender : comm->rank);
    case REDUCE_SCATTER: return (struct part){own, 0, size};
    case BROADCAST: return (struct part){0, 0, from_root ? size : 0};
    case SCATTER: return (struct part){own, 0, from_root ? size : 0};
    case GATHER: return (struct part){0, theirs, is_root ? size : 0};
    case ALL_GATHER: return (struct part){0, theirs, size};
    case ALL_TO_ALL: return (struct part){own, theirs, size};
    default: break;
    }
    const size_t unit = type_size(op->call.type);
    const size_t *starts = (void *)segment_outbox(comm->segment, sender, comm->step)->large;
    return (struct part){starts[comm->rank] * unit, op->spans->recv_starts[sender] * unit,
                         op->spans->recv_counts[sender] * unit};
}

static enum progress copy_parts(struct op *op) {
    struct comm *comm = op->comm;
    bool more = false;
    /* Each rank starts with itself, so that they do not all read one peer at once. */
    for (int turn = 0; turn < comm->nranks; turn++) {
        const int sender = (comm->rank + turn) % comm->nranks;
        const struct part part = part_from(op, sender);
        if (part.size <= op->done) continue;
        const size_t size = smaller(part.size - op->done, direct_stride(comm));
        const char *from = offer_of(comm, sender).address + part.from + op->done;
        char *to = op->recv + part.to + op->done;
        if (turn) {
            const enum progress progress = peer_memory_read(comm, sender, to, from, size);
            if (progress != MOVED) return progress;
        } else if (to != from) {
            memmove(to, from, size);
        }
        more |= op->done + size < part.size;
    }
    op->done += direct_stride(comm);
    return more ? MOVED : FINISHED;
}

/* The peers' inputs pass through this rank's idle outbox, which stays in its cache. */
static enum progress reduce_parts(struct op *op) {
    struct comm *comm = op->comm;
    const struct part part = part_from(op, comm->rank);
    const size_t room = comm->segment->outbox_capacity / (size_t)(comm->nranks - 1);
    const size_t size = smaller(part.size - op->done, (room / CACHE_LINE - 1) * CACHE_LINE);
    char *scratch = segment_outbox(comm->segment, comm->rank, comm->step + 1)->large;
    const void *inputs[MAX_RANKS];
    inputs[comm->rank] = op->send + part.from + op->done;
    FOR_EACH_RANK(peer, comm_peers(comm)) {
        const char *from = offer_of(comm, peer).address + part.from + op->done;
        /* The system copies up to twice as fast between equal offsets in a cache line. */
        char *copy = scratch + (uintptr_t)from % CACHE_LINE;
        const enum progress progress = peer_memory_read(comm, peer, copy, from, size);
        if (progress != MOVED) return progress;
        inputs[peer] = copy;
        scratch += round_up(size, CACHE_LINE) + CACHE_LINE;
    }
    reduce(op->recv + part.to + op->done, inputs, comm->nranks, size / type_size(op->call.type),
           op->call.type, op->call.op);
    op->done += size;
    return op->done < part.size ? MOVED : FINISHED;
}

enum progress direct_read(struct op *op) {
    return kind_reduces(op->call.kind) && !op->round ? reduce_parts(op) : copy_parts(op);
}
