/* Collectives, as a series of steps that all ranks take together.
 *
 * In a step each rank fills an outbox, posts it, waits for all the others' and reads them. The two
 * outboxes alternate, so none needs acknowledging: a rank refills one only after seeing everyone
 * post the step between, which they do after reading it. Every step carries the call's signature,
 * so no rank reads data from, or finishes, a call on which the ranks disagree. */
#include "op.h"

#ifdef __SSE2__
#include <emmintrin.h>
#endif

#include "children.h"
#include "direct.h"
#include "reduce.h"

/* Above this many bytes read per rank, sharing out an AllReduce repays its second step. */
enum { SHARED_REDUCTION_BYTES = 64 * 1024 };

static void copy(void *to, const void *from, size_t size) {
    if (size && to != from) memmove(to, from, size);
}

/* Whether a rank sends each peer a different block. */
static bool is_personal(enum kind kind) {
    return kind == REDUCE_SCATTER || kind == SCATTER || kind == ALL_TO_ALL || kind == ALL_TO_ALL_V;
}

/* Whether each rank reduces a share of the data and then gathers the other shares. */
static bool is_shared_out(const struct op *op) {
    size_t nranks = (size_t)op->comm->nranks;
    if (op->call.kind == ALL_REDUCE_WITH_BIAS) return true; /* the bias may be the output */
    return op->call.kind == ALL_REDUCE && nranks > 2 && op->total * nranks > SHARED_REDUCTION_BYTES;
}

/* The part of each block that the current step moves. */
struct piece {
    size_t size;
    bool small; /* it travels in the outbox's first cache line */
};

static struct piece current_piece(const struct op *op) {
    size_t blocks = is_personal(op->call.kind) ? (size_t)op->comm->nranks : 1;
    size_t size = op->total - op->done, capacity = op->comm->segment->outbox_capacity;
    if (size * blocks > capacity) size = capacity / blocks / CACHE_LINE * CACHE_LINE;
    return (struct piece){size, size * blocks <= sizeof((struct outbox *)0)->small};
}

static char *payload(const struct comm *comm, int rank, uint32_t step, struct piece piece) {
    struct outbox *outbox = segment_outbox(comm->segment, rank, step);
    return piece.small ? outbox->small : outbox->large;
}

/* How much of a block of `count` elements the current step of an AlltoAllv moves. */
static size_t span_piece(const struct op *op, size_t count, struct piece piece) {
    size_t size = count * type_size(op->call.type);
    return size > op->done ? smaller(size - op->done, piece.size) : 0;
}

/* A plain store must first take its line back from the last reader, which is slow between cores
 * that share no cache. `to` is aligned. */
static void copy_past_caches(char *to, const char *from, size_t size) {
    size_t done = 0;
#ifdef __SSE2__
    for (; done + sizeof(__m128i) <= size; done += sizeof(__m128i))
        _mm_stream_si128((void *)(to + done), _mm_loadu_si128((const void *)(from + done)));
    _mm_sfence();
#endif
    memcpy(to + done, from + done, size - done);
}

static void stage(const struct op *op, char *to, const char *from, size_t size) {
    if (op->call.op == PRE_MUL_SUM)
        scale(to, from, op->factor_address ? op->factor_address : &op->factor,
              size / type_size(op->call.type), op->call.type);
    else if (op->call.kind == REDUCE && op->total >= DIRECT_BYTES) copy_past_caches(to, from, size);
    else memcpy(to, from, size);
}

static void fill_outbox(const struct op *op, struct piece piece) {
    const struct comm *comm = op->comm;
    const enum kind kind = op->call.kind;
    const bool is_root = op->call.peer == comm->rank, scaled = op->call.op == PRE_MUL_SUM;
    char *out = payload(comm, comm->rank, comm->step, piece);

    if ((kind == BROADCAST || kind == SCATTER) && !is_root) return;
    if ((kind == GATHER || kind == REDUCE) && is_root && !scaled) return;
    if (kind == ALL_TO_ALL_V) {
        FOR_EACH_RANK(peer, comm_peers(comm)) {
            size_t size = span_piece(op, op->spans->send_counts[peer], piece);
            size_t start = op->spans->send_starts[peer] * type_size(op->call.type) + op->done;
            if (size) memcpy(out + peer * piece.size, op->send + start, size);
        }
    } else if (is_personal(kind)) {
        FOR_EACH_RANK(peer, scaled ? all_of(comm->nranks) : comm_peers(comm))
            stage(op, out + peer * piece.size, op->send + peer * op->total + op->done, piece.size);
    } else {
        stage(op, out, op->send + op->done, piece.size);
    }
}

/* Reduces `size` bytes, found at `offset` in every outbox and at `own` in this rank's input. */
static void reduce_outboxes(const struct op *op, struct piece piece, char *to, const char *own,
                            size_t offset, size_t size) {
    const struct comm *comm = op->comm;
    const void *inputs[MAX_RANKS];
    for (int rank = 0; rank < comm->nranks; rank++)
        inputs[rank] = payload(comm, rank, comm->step, piece) + offset;
    if (op->call.op != PRE_MUL_SUM) inputs[comm->rank] = own;
    reduce(to, inputs, comm->nranks, size / type_size(op->call.type), op->call.type,
           op->call.op == PRE_MUL_SUM ? ncclSum : op->call.op);
}

/* Where `rank`'s share of a piece starts; it ends where the next rank's starts. */
static size_t share_start(const struct op *op, struct piece piece, int rank) {
    size_t nranks = (size_t)op->comm->nranks;
    size_t share = round_up((piece.size + nranks - 1) / nranks, CACHE_LINE);
    return smaller((size_t)rank * share, piece.size);
}

static void reduce_own_share(const struct op *op, struct piece piece) {
    const struct comm *comm = op->comm;
    size_t start = share_start(op, piece, comm->rank);
    reduce_outboxes(op, piece, payload(comm, comm->rank, comm->step + 1, piece),
                    op->send + op->done + start, start,
                    share_start(op, piece, comm->rank + 1) - start);
}

static void gather_shares(const struct op *op, struct piece piece) {
    const struct comm *comm = op->comm;
    /* RCCL joins the bias to the finished result with the reduction's own operator. */
    const ncclRedOp_t bias_op = op->call.op < ncclAvg ? op->call.op : ncclSum;
    for (int rank = 0; rank < comm->nranks; rank++) {
        size_t start = share_start(op, piece, rank);
        size_t size = share_start(op, piece, rank + 1) - start;
        const char *share = payload(comm, rank, comm->step, piece);
        char *to = op->recv + op->done + start;
        if (op->call.kind == ALL_REDUCE) memcpy(to, share, size);
        else
            reduce(to, (const void *[]){share, op->bias + op->done + start}, 2,
                   size / type_size(op->call.type), op->call.type, bias_op);
    }
}

static void read_spans(const struct op *op, struct piece piece) {
    const struct comm *comm = op->comm;
    const size_t unit = type_size(op->call.type);
    for (int rank = 0; rank < comm->nranks; rank++) {
        size_t size = span_piece(op, op->spans->recv_counts[rank], piece);
        if (!size) continue;
        const char *from = rank == comm->rank
                               ? op->send + op->spans->send_starts[rank] * unit + op->done
                               : payload(comm, rank, comm->step, piece) + comm->rank * piece.size;
        copy(op->recv + op->spans->recv_starts[rank] * unit + op->done, from, size);
    }
}

/* Copies this rank's piece of what `sender` sends into block `block` of the output. */
static void read_block(const struct op *op, struct piece piece, int sender, int block) {
    const struct comm *comm = op->comm;
    const size_t index = is_personal(op->call.kind) ? (size_t)comm->rank : 0;
    const char *from = sender == comm->rank
                           ? op->send + index * op->total + op->done
                           : payload(comm, sender, comm->step, piece) + index * piece.size;
    copy(op->recv + block * op->total + op->done, from, piece.size);
}

static void read_outboxes(const struct op *op, struct piece piece) {
    const struct comm *comm = op->comm;
    const enum kind kind = op->call.kind;
    if ((kind == REDUCE || kind == GATHER) && op->call.peer != comm->rank) return;

    if (is_shared_out(op)) {
        (op->second_phase ? gather_shares : reduce_own_share)(op, piece);
    } else if (kind_reduces(kind)) {
        size_t index = kind == REDUCE_SCATTER ? (size_t)comm->rank : 0;
        reduce_outboxes(op, piece, op->recv + op->done, op->send + index * op->total + op->done,
                        index * piece.size, piece.size);
    } else if (kind == BROADCAST || kind == SCATTER) {
        read_block(op, piece, op->call.peer, 0);
    } else if (kind == ALL_TO_ALL_V) {
        read_spans(op, piece);
    } else {
        for (int rank = 0; rank < comm->nranks; rank++) read_block(op, piece, rank, rank);
    }
}

/* Split and AlltoAllv open with a step that carries their arguments. */
static bool is_preamble(const struct op *op) {
    return op->call.kind == SPLIT || (op->call.kind == ALL_TO_ALL_V && !op->second_phase);
}

static void *preamble(const struct comm *comm, int rank) {
    return segment_outbox(comm->segment, rank, comm->step)->large;
}

/* Every rank checks every pair, so that all of them fail together. */
static enum progress agree_on_spans(struct op *op) {
    struct comm *comm = op->comm;
    size_t longest = 0;
    for (int from = 0; from < comm->nranks; from++)
        for (int to = 0; to < comm->nranks; to++) {
            size_t sent = ((const struct spans *)preamble(comm, from))->send_counts[to];
            size_t expected = ((const struct spans *)preamble(comm, to))->recv_counts[from];
            if (sent != expected) {
                comm_fail_usage(comm,
                                "Ranks disagree in %s: rank %d sends %zu elements to rank %d, but "
                                "rank %d expects %zu from rank %d. Make the counts match.",
                                name_call(op->call).text, from, sent, to, to, expected, from);
                return FAILED;
            }
            if (sent > longest) longest = sent;
        }
    op->total = longest * type_size(op->call.type);
    op->second_phase = true;
    return longest ? MOVED : FINISHED;
}

static enum progress finish_split(const struct op *op) {
    struct split_vote votes[MAX_RANKS];
    for (int rank = 0; rank < op->comm->nranks; rank++)
        memcpy(&votes[rank], preamble(op->comm, rank), sizeof *votes);
    if (op->split->join) child_plan_split(op->split->join, votes);
    return FINISHED;
}

static void post(struct op *op, struct piece piece) {
    struct comm *comm = op->comm;
    struct outbox *outbox = segment_outbox(comm->segment, comm->rank, ++comm->step);
    if (op->call.kind == SPLIT) memcpy(outbox->large, &op->split->vote, sizeof op->split->vote);
    else if (is_preamble(op)) memcpy(outbox->large, op->spans, offsetof(struct spans, send_starts));
    else if (op->route == DIRECT) direct_offer(op, outbox);
    else if (piece.size && !(is_shared_out(op) && op->second_phase)) fill_outbox(op, piece);
    outbox->call = op->call;
    outbox->step = comm->step;
    segment_notify(comm_shared(comm), comm->rank, comm_peers(comm));
    op->posted = true;
    op->missing = comm_peers(comm);
}

/* Notes who has posted since the last look. False if one of them made another call. */
static bool collect(struct op *op) {
    struct comm *comm = op->comm;
    FOR_EACH_RANK(peer, op->missing) {
        const struct outbox *outbox = segment_outbox(comm->segment, peer, comm->step);
        if (outbox->step != comm->step) continue;
        if (memcmp(&outbox->call, &op->call, sizeof op->call) != 0) {
            comm_fail_usage(comm,
                            "Ranks disagree: rank %d called %s, but rank %d called %s. All ranks "
                            "must make the same collective calls in the same order.",
                            comm->rank, name_call(op->call).text, peer,
                            name_call(outbox->call).text);
            return false;
        }
        op->missing &= ~only(peer);
    }
    return true;
}

static bool is_plain_copy(const struct op *op) {
    return op->comm->nranks == 1 && op->call.op != PRE_MUL_SUM &&
           op->call.kind != ALL_REDUCE_WITH_BIAS && op->call.kind < ALL_TO_ALL_V;
}

/* FINISHED once all ranks have posted the step. */
static enum progress take_step(struct op *op, struct piece piece) {
    const ranks_t missing_before = op->missing;
    if (!op->posted) post(op, piece);
    if (!collect(op)) return FAILED;
    if (op->missing) return op->missing == missing_before ? STALLED : MOVED;
    op->posted = false;
    return FINISHED;
}

static enum progress advance_directly(struct op *op) {
    enum progress progress = op->reading ? direct_read(op) : take_step(op, (struct piece){0});
    if (progress != FINISHED) return progress;
    if (op->reading) {
        op->round++;
        op->done = 0;
    } else if (op->round == op->rounds) {
        return FINISHED;
    } else if (!direct_is_agreed(op)) {
        op->route = STAGED;
    }
    op->reading = !op->reading;
    return MOVED;
}

enum progress collective_advance(struct op *op) {
    if (is_plain_copy(op)) {
        copy(op->recv, op->send, op->total);
        return FINISHED;
    }
    if (op->route == UNDECIDED && !is_preamble(op))
        op->route = (op->rounds = (uint8_t)direct_rounds(op)) ? DIRECT : STAGED;
    if (op->route == DIRECT) return advance_directly(op);

    const struct piece piece = current_piece(op);
    const enum progress progress = take_step(op, piece);
    if (progress != FINISHED) return progress;
    if (is_preamble(op)) return op->call.kind == SPLIT ? finish_split(op) : agree_on_spans(op);
    if (!piece.size) return FINISHED;
    read_outboxes(op, piece);
    if (is_shared_out(op)) {
        op->second_phase = !op->second_phase;
        if (op->second_phase) return MOVED;
    }
    op->done += piece.size;
    return op->done == op->total ? FINISHED : MOVED;
}
