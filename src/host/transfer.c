/* Send and Recv, through the ring of their pair of ranks.
 *
 * A message is a cache line that holds its header, then its bytes, padded to a whole line. A large
 * one is the header alone, and the receiver reads the bytes from the sender. */
#include <math.h>

#include "peer_memory.h"
#include "process.h"

struct header {
    struct signature call;
    const char *address; /* of the bytes in the sender, if they are not in the ring */
};

/* The most to copy before publishing, so that the two ends work at the same time. */
enum { STRIDE = 32 * 1024 };
/* A receive that has waited for longer must answer for itself: its rank may have died. */
static const double FRESH_SECONDS = 1e-3;

static bool agree(struct comm *comm, int sender, struct signature send, int receiver,
                  struct signature recv) {
    if (send.count == recv.count && send.type == recv.type) return true;
    comm_fail_usage(comm,
                    "Ranks disagree: rank %d called %s, but rank %d called %s. A send and its "
                    "receive must have the same count and dtype.",
                    sender, name_call(send).text, receiver, name_call(recv).text);
    return false;
}

static uint64_t count_and_type(const struct op *op) { return op->call.count << 8 | op->call.type; }

/* Whether the receive of the message whose bytes start at `body` has been called, and agrees.
 * One that waits has said what it expects, so it need not run again before the sender may go. */
static bool is_accepted(const struct op *op, const struct ring *ring, uint64_t body) {
    return ring->read >= body ||
           (ring->wanted_at == body - CACHE_LINE + 1 && ring->wanted == count_and_type(op) &&
            fabs(seconds_now() - ring->wanted_since) < FRESH_SECONDS);
}

/* How much of the message can move at once at `position`, given `available` bytes of ring. */
static size_t next_size(const struct op *op, uint64_t position, size_t available) {
    size_t capacity = op->comm->segment->ring_capacity;
    size_t before_wrap = capacity - (position & (capacity - 1));
    return smaller(smaller(op->total - op->done, STRIDE), smaller(available, before_wrap));
}

enum progress send_advance(struct op *op) {
    struct comm *comm = op->comm;
    struct ring *ring = segment_ring(comm->segment, comm->rank, op->call.peer);
    const size_t capacity = comm->segment->ring_capacity;
    const uint64_t start = ring->written, limit = ring->read + capacity;
    uint64_t position = start;

    if (!op->posted && position < limit) {
        const struct header header = {op->call, op->route == DIRECT ? op->send : NULL};
        memcpy(ring->data + (position & (capacity - 1)), &header, sizeof header);
        if (header.address) op->total = 0;
        position += CACHE_LINE;
        op->posted = true;
    }
    size_t size = next_size(op, position, limit - position);
    if (size) memcpy(ring->data + (position & (capacity - 1)), op->send + op->done, size);
    op->done += size;
    position += round_up(size, CACHE_LINE);
    if (position != start) {
        ring->written = position;
        segment_notify(comm_shared(comm), comm->rank, only(op->call.peer));
    }

    /* A send ends only once its receive has accepted it, so that a mismatch fails both. Messages
     * are accepted in order, so the last send of a queue waits on behalf of the others. */
    if (op->posted && op->done == op->total &&
        (op->next || is_accepted(op, ring, position - round_up(op->total, CACHE_LINE))))
        return FINISHED;
    return position != start ? MOVED : STALLED;
}

enum progress recv_advance(struct op *op) {
    struct comm *comm = op->comm;
    struct ring *ring = segment_ring(comm->segment, op->call.peer, comm->rank);
    const size_t capacity = comm->segment->ring_capacity;
    const uint64_t limit = ring->written;
    uint64_t position = ring->read;
    if (position == limit) {
        /* A large message may be read from its sender, who must then stay until that is done. */
        if (!op->posted && op->total < DIRECT_BYTES && ring->wanted_at != position + 1) {
            atomic_store_explicit(&ring->wanted, count_and_type(op), memory_order_release);
            atomic_store_explicit(&ring->wanted_since, seconds_now(), memory_order_release);
            atomic_store_explicit(&ring->wanted_at, position + 1, memory_order_release);
        }
        return STALLED;
    }

    if (!op->posted) {
        struct header header;
        memcpy(&header, ring->data + (position & (capacity - 1)), sizeof header);
        if (!agree(comm, op->call.peer, header.call, comm->rank, op->call)) return FAILED;
        if (header.address) {
            /* The header stays in the ring meanwhile, which keeps the sender waiting. */
            const size_t size = smaller(op->total - op->done, direct_stride(comm));
            const enum progress progress = peer_memory_read(
                comm, op->call.peer, op->recv + op->done, header.address + op->done, size);
            if (progress != MOVED || (op->done += size) < op->total) return progress;
        }
        position += CACHE_LINE;
        op->posted = true;
    }
    size_t size = next_size(op, position, limit - position);
    if (size) memcpy(op->recv + op->done, ring->data + (position & (capacity - 1)), size);
    op->done += size;
    ring->read = position + round_up(size, CACHE_LINE);
    segment_notify(comm_shared(comm), comm->rank, only(op->call.peer));
    return op->done == op->total ? FINISHED : MOVED;
}

bool copy_to_self(const struct op *send, const struct op *recv) {
    struct comm *comm = send->comm;
    if (!agree(comm, comm->rank, send->call, comm->rank, recv->call)) return false;
    if (send->total) memmove(recv->recv, send->send, send->total);
    return true;
}
