#include "peer_memory.h"

#include <errno.h>
#include <sys/uio.h>

#include "process.h"

/* Gives 0, or an errno. */
static int read_from(const struct comm *comm, int peer, void *to, const void *from, size_t size) {
    const struct iovec local = {to, size}, remote = {(void *)from, size};
    const ssize_t got = process_vm_readv(comm_member(comm, peer)->pid, &local, 1, &remote, 1, 0);
    return got < 0 ? errno : (size_t)got < size ? EFAULT : 0;
}

/* Shows that a pid is the peer's: ranks may be in different pid namespaces. */
static uint64_t mark_of(const struct comm *comm, int rank) {
    return comm->segment->serial.words[0] + (uint64_t)rank;
}

void peer_memory_show(struct comm *comm) {
    comm->mark = mark_of(comm, comm->rank);
    comm_member(comm, comm->rank)->mark = &comm->mark;
}

void peer_memory_probe(struct comm *comm) {
    if (environment_number("NCCL_P2P_DISABLE", 0)) return;
    FOR_EACH_RANK(peer, comm_peers(comm)) {
        uint64_t mark = 0;
        if (read_from(comm, peer, &mark, comm_member(comm, peer)->mark, sizeof mark)) return;
        if (mark != mark_of(comm, peer)) return;
    }
    comm_shared(comm)->readers |= only(comm->rank);
}

enum progress peer_memory_read(struct comm *comm, int peer, void *to, const void *from,
                               size_t size) {
    const int error = size ? read_from(comm, peer, to, from, size) : 0;
    /* A rank that leaves a call early reports its failure first, and only then reuses its buffer.
     * This is a write so that it comes after the read on every processor. */
    comm->reads++;
    if (comm_failure(comm)) return FAILED;
    if (error == ESRCH) return STALLED; /* until its lifeline shows the death */
    if (!error) return MOVED;
    comm_fail(comm, ncclSystemError,
              "Rank %d could not read the buffer of rank %d: %s. If both ranks' buffers are valid, "
              "set NCCL_P2P_DISABLE=1 to pass all data through shared memory.",
              comm->rank, peer, name_errno(error).text);
    return FAILED;
}
