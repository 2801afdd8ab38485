#include "engine.h"

#include <sched.h>
#include <time.h>

#include "process.h"
#include "rendezvous.h"
#include "track.h"

/* How often a wait consults the hook and looks for dead peers. */
static const double TICK_SECONDS = 0.05;
/* How long a rank that has a core to itself polls before it sleeps. */
static const double SPIN_SECONDS = 200e-6;
/* A thread can sleep on one futex only. When it awaits more, it takes naps within these bounds. */
static const double SHORTEST_NAP = 20e-6, LONGEST_NAP = 2e-3;
/* Looks between readings of the clock, while data moves or while polling. */
enum { LOOKS_PER_READING = 32 };

static _Atomic wait_hook_t wait_hook;

void nccl4pyHostSetWaitHook(wait_hook_t hook) { wait_hook = hook; }

struct batch {
    struct track *tracks;
    size_t count, running;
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
    batch->running = 0;
    for (struct track *track = batch->tracks; track < batch->tracks + batch->count; track++) {
        if (!track->over) moved |= track_advance(track);
        batch->running += !track->over;
    }
    return moved;
}

static struct track *first_running(const struct batch *batch) {
    struct track *track = batch->tracks;
    while (track->over) track++;
    return track;
}

/* Polling helps only while the peers can run. Asking where they last were, and not how many
 * cores there are, is right under pinning and beside other programs too. */
static bool is_worth_polling(const struct track *track) {
    const struct comm *comm = track->comm;
    if (!track->has_turn) return false;
    _Atomic int16_t *cpus = comm_shared(comm)->cpus;
    const int16_t cpu = (int16_t)(sched_getcpu() + 1);
    if (cpus[comm->rank] != cpu) cpus[comm->rank] = cpu;
    FOR_EACH_RANK(peer, comm_peers(comm) & ~comm_shared(comm)->departed)
        if (cpus[peer] == cpu) return false;
    return true;
}

static void sleep_for_news(struct batch *batch, double now) {
    const struct track *track = first_running(batch);
    const struct comm *comm = track->comm;
    const ranks_t watched = track_watched(track);
    double seconds = batch->next_tick - now;
    if (batch->running > 1 || !watched || track->join) {
        double nap = SHORTEST_NAP + (now - batch->idle_since) / 4;
        double longest = track->join ? 5 * LONGEST_NAP : LONGEST_NAP;
        if (nap > longest) nap = longest;
        if (nap < seconds) seconds = nap;
    }
    if (batch->running == 1 && track->join && join_sleep(track->join, seconds)) return;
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
    for (struct track *track = batch->tracks; track < batch->tracks + batch->count; track++) {
        if (track->over) continue;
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
            if (idle_looks++ == 0) polling = is_worth_polling(first_running(batch));
            if (polling) relax();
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
            polling = now - batch->idle_since < SPIN_SECONDS;
        } else if (!moved) {
            sleep_for_news(batch, now);
        }
    }
}

static struct track *find_track(const struct batch *batch, const struct comm *comm) {
    for (size_t i = batch->count; i-- > 0;)
        if (batch->tracks[i].comm == comm) return &batch->tracks[i];
    return NULL;
}

/* Gives each communicator a track, moving them from `batch->tracks` to the heap if one is too few.
 */
static bool lay_tracks(struct batch *batch, const struct op *ops, size_t count) {
    for (size_t i = 0, capacity = 1; i < count; i++) {
        if (find_track(batch, ops[i].comm)) continue;
        if (batch->count == capacity) {
            struct track *grown = malloc(4 * capacity * sizeof *grown);
            if (!grown) return false;
            for (size_t k = 0; k < capacity; k++) track_start(&grown[k], batch->tracks[k].comm);
            if (capacity > 1) free(batch->tracks);
            batch->tracks = grown;
            capacity *= 4;
        }
        track_start(&batch->tracks[batch->count++], ops[i].comm);
    }
    return true;
}

ncclResult_t engine_run(struct op *ops, size_t count, bool interruptible) {
    struct track only_track;
    struct batch batch = {.tracks = &only_track, .interruptible = interruptible};
    ncclResult_t result;
    if (lay_tracks(&batch, ops, count)) {
        for (size_t i = count; i-- > 0;) track_prepend(find_track(&batch, ops[i].comm), &ops[i]);
        result = run(&batch);
    } else {
        for (size_t i = 0; i < count; i++)
            comm_fail(ops[i].comm, ncclSystemError, "Memory ran out on rank %d.",
                      ops[i].comm->rank);
        result = out_of_memory();
    }
    if (batch.tracks != &only_track) free(batch.tracks);
    return result;
}
