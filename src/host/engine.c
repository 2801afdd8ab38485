#include "engine.h"

#include <sched.h>
#include <time.h>

#include "process.h"
#include "rendezvous.h"
#include "track.h"

/* How often a wait consults the hook and looks for dead peers. */
static const double TICK_SECONDS = 0.05;
/* How long a rank polls before it sleeps, and how long while a peer reads a large buffer. */
static const double POLL_SECONDS = 200e-6, DIRECT_POLL_SECONDS = 2e-3;
/* Yields this long go to other programs, which a sleeper would pre-empt. Once about one in
 * SLOW_YIELD_WEIGHT is so, the thread only sleeps for a while. */
static const double SLOW_YIELD_SECONDS = 1e-3, NO_YIELD_SECONDS = 0.1;
enum { SLOW_YIELD_WEIGHT = 64, MOST_YIELD_DEBT = 2 * SLOW_YIELD_WEIGHT };
/* A thread can sleep on one futex only. When it awaits more, it takes naps within these bounds. */
static const double SHORTEST_NAP = 20e-6, LONGEST_NAP = 2e-3;
/* Looks between readings of the clock, while data moves or while polling. */
enum { LOOKS_PER_READING = 32 };

static _Atomic wait_hook_t wait_hook;

void nccl4pyHostSetWaitHook(wait_hook_t hook) { wait_hook = hook; }

struct batch {
    struct track *tracks;
    size_t count;
    struct track *running; /* a list */
    bool interruptible;
    ncclResult_t interruption;

    double idle_since; /* 0 until the clock is read after the last move */
    double next_tick;  /* 0 until the clock is first read */
    bool watching;     /* `ticket` was taken before the last look */
    uint32_t ticket;
};

static void relax(void) {
#if defined(__x86_64__)
    __builtin_ia32_pause();
#elif defined(__aarch64__)
    __asm__ volatile("yield");
#endif
}

static bool advance_all(struct batch *batch) {
    bool moved = false;
    for (struct track **link = &batch->running, *track; (track = *link);) {
        if (!track->over) moved |= track_advance(track);
        if (track->over) *link = track->next;
        else link = &track->next;
    }
    return moved;
}

/* Asking where the peers last were, and not how many cores there are, is right under pinning and
 * beside other programs too. */
static ranks_t peers_on_this_core(const struct comm *comm) {
    _Atomic int16_t *cpus = comm_shared(comm)->cpus;
    const int16_t cpu = (int16_t)(sched_getcpu() + 1);
    ranks_t found = 0;
    if (cpus[comm->rank] != cpu) cpus[comm->rank] = cpu;
    FOR_EACH_RANK(peer, comm_peers(comm) & ~comm_shared(comm)->departed)
        if (cpus[peer] == cpu) found |= only(peer);
    return found;
}

/* Lets a moment pass between two looks. False if it is better to sleep. */
static bool poll_once(const struct track *track, unsigned idle_looks) {
    static _Thread_local double no_yield_before;
    static _Thread_local unsigned debt;
    if (!track->has_turn) return false;
    const ranks_t neighbours = peers_on_this_core(track->comm);
    const double before = neighbours ? seconds_now() : 0;
    if (neighbours && before < no_yield_before) return false;
    /* Those who have posted a collective's step are waiting too, and the rest may be about to. */
    const bool brief = track->collectives && idle_looks < LOOKS_PER_READING;
    if (!(brief ? neighbours & track->collectives->missing : neighbours)) {
        relax();
        return true;
    }
    sched_yield();
    if (seconds_now() - before < SLOW_YIELD_SECONDS) {
        debt -= debt > 0;
    } else if ((debt += SLOW_YIELD_WEIGHT) > MOST_YIELD_DEBT) {
        debt = MOST_YIELD_DEBT;
        no_yield_before = before + NO_YIELD_SECONDS;
    }
    return true;
}

static double poll_seconds(const struct track *track) {
    const struct op *op =
        track->sending ? track->sends[lowest(track->sending)] : track->collectives;
    return op && op->route == DIRECT ? DIRECT_POLL_SECONDS : POLL_SECONDS;
}

static void sleep_for_news(struct batch *batch, double now) {
    const struct track *track = batch->running;
    const struct comm *comm = track->comm;
    const ranks_t watched = track_watched(track);
    double seconds = batch->next_tick - now;
    if (track->next || !watched || track->join) {
        double nap = SHORTEST_NAP + (now - batch->idle_since) / 4;
        double longest = track->join ? 5 * LONGEST_NAP : LONGEST_NAP;
        if (nap > longest) nap = longest;
        if (nap < seconds) seconds = nap;
    }
    if (!track->next && track->join && join_sleep(track->join, seconds)) return;
    if (!watched) {
        nanosleep(&(struct timespec){0, (long)(seconds * 1e9)}, NULL);
        return;
    }
    if (batch->watching) segment_sleep(comm_shared(comm), comm->rank, batch->ticket, seconds);
    else batch->ticket = segment_watch(comm_shared(comm), comm->rank, watched);
    batch->watching = !batch->watching;
}

/* False in a child forked from inside the hook, which must not touch the batch again. */
static bool tick(struct batch *batch, double waited) {
    const unsigned generation = fork_generation;
    const wait_hook_t hook = batch->interruptible ? wait_hook : NULL;
    batch->interruption = hook ? hook(waited) : ncclSuccess;
    if (generation != fork_generation) return false;
    for (struct track *track = batch->running; track; track = track->next) {
        if (batch->interruption) track_interrupt(track, batch->interruption, waited);
        else track_inspect(track);
    }
    return true;
}

static ncclResult_t outcome(const struct batch *batch) {
    const struct track *culprit = NULL;
    for (const struct track *track = batch->tracks; track < batch->tracks + batch->count; track++) {
        if (!track->failed) continue;
        if (!culprit || (track->comm->failure == batch->interruption &&
                         culprit->comm->failure != batch->interruption))
            culprit = track;
    }
    ncclResult_t result = culprit ? comm_report(culprit->comm) : ncclSuccess;
    return batch->interruption ? batch->interruption : result;
}

static ncclResult_t run(struct batch *batch) {
    bool polling = false;
    for (unsigned looks = 1, idle_looks = 0;; looks++) {
        const bool moved = advance_all(batch);
        if (!batch->running) return outcome(batch);
        if (moved) {
            idle_looks = 0;
            batch->idle_since = 0;
            batch->watching = false;
        } else {
            polling = (idle_looks++ == 0 || polling) && poll_once(batch->running, idle_looks);
        }
        if ((moved || polling) && looks % LOOKS_PER_READING) continue;

        const double now = seconds_now();
        if (!batch->idle_since) batch->idle_since = now;
        if (!batch->next_tick) batch->next_tick = now + TICK_SECONDS;
        if (now >= batch->next_tick) {
            if (!tick(batch, now - batch->idle_since))
                return set_error(ncclInvalidUsage, "The process forked during this call, which "
                                                   "goes on in the parent only.");
            batch->next_tick = seconds_now() + TICK_SECONDS;
        } else if (polling) {
            polling = now - batch->idle_since < poll_seconds(batch->running);
        } else if (!moved) {
            sleep_for_news(batch, now);
        }
    }
}

static bool has_one_communicator(const struct op *ops, size_t count) {
    for (size_t i = 1; i < count; i++)
        if (ops[i].comm != ops[0].comm) return false;
    return true;
}

/* Gives each communicator a track on the heap, in the order of their first calls. */
static bool lay_tracks(struct batch *batch, struct op *ops, size_t count) {
    struct entry {
        struct comm *comm;
        size_t track;
    };
    /* A hash table, at most half full. */
    const size_t size = 2 * count + 1;
    struct entry *table = calloc(size, sizeof *table);
    if (!table) return false;
    for (size_t i = 0; i < count; i++) {
        size_t at = ((uintptr_t)ops[i].comm * 0x9e3779b97f4a7c15u >> 32) % size;
        while (table[at].comm && table[at].comm != ops[i].comm) at = (at + 1) % size;
        if (!table[at].comm) table[at] = (struct entry){ops[i].comm, batch->count++};
        ops[i].track = table[at].track;
    }
    if ((batch->tracks = malloc(batch->count * sizeof *batch->tracks)))
        for (size_t at = 0; at < size; at++)
            if (table[at].comm) track_start(&batch->tracks[table[at].track], table[at].comm);
    free(table);
    return batch->tracks;
}

static ncclResult_t fail_for_memory(const struct op *ops, size_t count) {
    for (size_t i = 0; i < count; i++)
        comm_fail(ops[i].comm, ncclSystemError, "Memory ran out on rank %d.", ops[i].comm->rank);
    return out_of_memory();
}

ncclResult_t engine_run(struct op *ops, size_t count, bool interruptible) {
    struct track only_track;
    struct batch batch = {.tracks = &only_track, .interruptible = interruptible};
    if (!count) return ncclSuccess;
    if (has_one_communicator(ops, count)) track_start(&batch.tracks[batch.count++], ops[0].comm);
    else if (!lay_tracks(&batch, ops, count)) return fail_for_memory(ops, count);

    for (size_t i = count; i-- > 0;) track_prepend(&batch.tracks[ops[i].track], &ops[i]);
    for (size_t i = 1; i < batch.count; i++) batch.tracks[i - 1].next = &batch.tracks[i];
    batch.running = batch.tracks;
    const ncclResult_t result = run(&batch);
    if (batch.tracks != &only_track) free(batch.tracks);
    return result;
}
