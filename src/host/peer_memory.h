/* Reading a peer's buffer where it lies, which spares a large transfer one of its two copies.
 *
 * The system may forbid it, so each rank tries once, when it joins. Nothing writes to a peer. */
#pragma once

#include "op.h"

/* The most that one look reads from a peer, so that a long call still answers to the wait hook. */
static inline size_t direct_stride(const struct comm *comm) {
    return 4 * DIRECT_BYTES / (size_t)comm->nranks / CACHE_LINE * CACHE_LINE;
}

/* The first comes before this rank counts as joined, the second once all have. */
void peer_memory_show(struct comm *comm);
void peer_memory_probe(struct comm *comm);

/* MOVED if the bytes were read while the peer was still in its call. */
enum progress peer_memory_read(struct comm *comm, int peer, void *to, const void *from,
                               size_t size);

static inline bool overlap(const char *a, size_t a_size, const char *b, size_t b_size) {
    return (uintptr_t)a < (uintptr_t)b + b_size && (uintptr_t)b < (uintptr_t)a + a_size;
}
