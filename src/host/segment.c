#include "segment.h"

#include <errno.h>
#include <fcntl.h>
#include <limits.h>
#include <linux/futex.h>
#include <search.h>
#include <sys/mman.h>
#include <sys/stat.h>
#include <sys/syscall.h>
#include <time.h>
#include <unistd.h>

#include "process.h"

enum { KIB = 1024, MIB = 1024 * KIB };

static void *mapped; /* a search tree of this process's segments */

static int compare_segments(const void *left, const void *right) {
    const struct segment *a = left, *b = right;
    if (a->fork_generation != b->fork_generation)
        return a->fork_generation < b->fork_generation ? -1 : 1;
    return memcmp(&a->serial, &b->serial, sizeof a->serial);
}

/* Two ranks usually have a core each, and go fastest when a step stays in the level-2 cache.
 * More ranks often share cores, where each step costs a task switch. */
static size_t outbox_capacity(int nranks) {
    return nranks <= 2 || nranks > 32 ? 128 * KIB : 256 * KIB;
}

static size_t ring_capacity(int nranks) {
    size_t capacity = 256 * KIB;
    while (capacity > 4 * KIB && capacity * (size_t)(nranks * nranks) > 8 * MIB) capacity /= 2;
    return capacity;
}

static size_t outboxes_offset(int nranks) {
    return sizeof(struct shared) + (size_t)nranks * sizeof(struct member);
}

static size_t rings_offset(int nranks) {
    size_t outbox = sizeof(struct outbox) + outbox_capacity(nranks);
    return outboxes_offset(nranks) + 2 * (size_t)nranks * outbox;
}

size_t segment_size(int nranks) {
    size_t ring = sizeof(struct ring) + ring_capacity(nranks);
    return rings_offset(nranks) + (size_t)(nranks * (nranks - 1)) * ring;
}

/* Takes every page now, so that a shortage is an error here and not a SIGBUS later.
 * A signal undoes the call it interrupts; small pieces finish under a profiler's timer. */
static int reserve(int fd, size_t size) {
    for (size_t done = 0; done < size;) {
        size_t piece = smaller(size - done, MIB);
        int error = posix_fallocate(fd, (off_t)done, (off_t)piece);
        if (error == 0) done += piece;
        else if (error != EINTR) return error;
    }
    return 0;
}

int segment_create(int nranks) {
    process_lock();
    int fd = descriptor_keep(memfd_create("nccl4py", MFD_CLOEXEC));
    process_unlock();
    if (fd < 0) return -1;
    int error = fchmod(fd, S_IRUSR | S_IWUSR) != 0 ? errno : reserve(fd, segment_size(nranks));
    if (error) {
        descriptor_close(&fd);
        errno = error;
    }
    return fd;
}

static struct segment *map_anew(int fd, int nranks, struct token serial) {
    size_t size = segment_size(nranks);
    struct segment *segment = malloc(sizeof *segment);
    if (!segment) return NULL;
    char *base = mmap(NULL, size, PROT_READ | PROT_WRITE, MAP_SHARED, fd, 0);
    if (base == MAP_FAILED) {
        free(segment);
        return NULL;
    }
    /* A forked child must neither write here nor keep the pages in use. */
    madvise(base, size, MADV_DONTFORK);
    *segment = (struct segment){
        .shared = (void *)base,
        .outboxes = base + outboxes_offset(nranks),
        .rings = base + rings_offset(nranks),
        .size = size,
        .outbox_capacity = outbox_capacity(nranks),
        .ring_capacity = ring_capacity(nranks),
        .nranks = nranks,
        .serial = serial,
        .fork_generation = fork_generation,
    };
    if (tsearch(segment, &mapped, compare_segments)) return segment;
    munmap(base, size);
    free(segment);
    return NULL;
}

/* One mapping per process saves address space, and lets ThreadSanitizer see ranks share it. */
struct segment *segment_map(int fd, int nranks, struct token serial) {
    process_lock();
    const struct segment wanted = {.serial = serial, .fork_generation = fork_generation};
    struct segment **found = tfind(&wanted, &mapped, compare_segments);
    struct segment *segment = found ? *found : map_anew(fd, nranks, serial);
    if (segment) segment->users++;
    process_unlock();
    return segment;
}

void segment_unmap(struct segment *segment) {
    process_lock();
    bool last = --segment->users == 0;
    if (last) tdelete(segment, &mapped, compare_segments);
    process_unlock();
    if (!last) return;
    munmap(segment->shared, segment->size);
    free(segment);
}

uint32_t segment_watch(struct shared *shared, int rank, ranks_t awaited) {
    uint32_t ticket = shared->members[rank].bell;
    FOR_EACH_RANK(peer, awaited) shared->members[peer].watchers |= only(rank);
    return ticket;
}

void segment_sleep(struct shared *shared, int rank, uint32_t ticket, double seconds) {
    struct timespec limit = {0, (long)(seconds * 1e9)};
    syscall(SYS_futex, &shared->members[rank].bell, FUTEX_WAIT, ticket, &limit, NULL, 0);
}

void segment_wake(struct shared *shared, ranks_t ranks) {
    FOR_EACH_RANK(rank, ranks) {
        shared->members[rank].bell++;
        syscall(SYS_futex, &shared->members[rank].bell, FUTEX_WAKE, INT_MAX, NULL, NULL, 0);
    }
}
