/* Stands in for the device API of the library whose version is VERSION_CODE, for ranks that are
 * threads. Windows are the CPU's memory, and no kernel exists. Where a real library would corrupt
 * its heap or read a null pointer, this aborts. It follows the text of support/profiles.py.
 *
 * LSA_SIZE is the size of an LSA team. NO_SYMMETRY makes it refuse as RCCL does without cuMem. */
#include <stdbool.h>
#include <stdint.h>

#define SHOW(format, ...) (printf(format "\n", ##__VA_ARGS__), fflush(stdout))
#define INSIST(what) ((what) ? (void)0 : (fprintf(stderr, "stand-in: not %s\n", #what), abort()))
#define HOST(name, ...) ((int (*)(__VA_ARGS__))dlsym(host, name))
#define MAGIC 0xcafebeef
enum { INVALID_ARGUMENT = 4, INVALID_USAGE = 5, MAX_RANKS = 8, MAX_WINDOWS = 16 };

typedef struct { int n_ranks, rank, stride; } Team;
typedef struct { char *base; } Multimem;
typedef struct { uint32_t first, second; } Handle;
typedef struct TeamNode {
    struct TeamNode *next;
    Team team;
    bool multimem;
    Multimem *out;
} TeamNode;
typedef struct Resource {
    struct Resource *next;
    size_t size, align;
    uint32_t *out;
#if VERSION_CODE >= 22807
    int signals, counters;
    uint32_t *out_signal, *out_counter;
#endif
} Resource;

typedef struct {
#if VERSION_CODE >= 22900
    size_t size;
    unsigned magic, version;
#endif
    Resource *resources;
    TeamNode *teams;
    bool multimem;
#if VERSION_CODE < 22807
    int lsa_barriers;
#else
    int barriers, lsa_barriers, rail_barriers, blocks, slots;
    bool force_gin;
    int contexts, signals, counters;
#endif
#if VERSION_CODE >= 22907
    int connection;
    bool exclusive;
    int queue_depth;
#endif
#if VERSION_CODE >= 23000
    int traffic_class, world_barriers;
#endif
#if VERSION_CODE >= 23007
    bool strong_signals, va_signals;
#endif
#if VERSION_CODE >= 23100
    int stride, gin_type;
    bool runtime_version;
    int cft_caps, cft_barriers;
#endif
#if VERSION_CODE >= 23206
    int *peers, n_peers;
#endif
#if VERSION_CODE > 23207
    char unknown_to_the_bindings[24];
#endif
} Requirements;

typedef struct {
#if VERSION_CODE >= 23000
    unsigned magic, version;
#endif
    int rank, n_ranks, unused, lsa_rank, lsa_size;
} DevCommStart;

static int ask(const char *name, void *comm) {
    int answer;
    INSIST(comm);
    HOST(name, void *, int *)(comm, &answer);
    return answer;
}
static int rank_of(void *comm) { return ask("ncclCommUserRank", comm); }
static int size_of(void *comm) { return ask("ncclCommCount", comm); }
static int lsa_size(void *comm) {
    return getenv("LSA_SIZE") ? atoi(getenv("LSA_SIZE")) : size_of(comm);
}

static int meet(void *comm) {
    static char bytes[MAX_RANKS];
    char *own = bytes + rank_of(comm);
    return HOST("ncclAllReduce", void *, void *, size_t, int, int, void *, void *)(
        own, own, 1, 0, 0, comm, NULL);
}

Team ncclTeamWorld(void *comm) { return (Team){size_of(comm), rank_of(comm), 1}; }
Team ncclTeamLsa(void *comm) {
    return lsa_size(comm) ? (Team){lsa_size(comm), rank_of(comm) % lsa_size(comm), 1} : (Team){0};
}
Team ncclTeamRail(void *comm) {
    return (Team){size_of(comm) / lsa_size(comm), rank_of(comm) / lsa_size(comm), lsa_size(comm)};
}
int ncclTeamRankToWorld(void *comm, Team team, int rank) {
    return rank_of(comm) + (rank - team.rank) * team.stride;
}
int ncclTeamRankToLsa(void *comm, Team team, int rank) {
    return ncclTeamLsa(comm).rank + (rank - team.rank) * team.stride;
}

int ncclLsaBarrierCreateRequirement(Team team, int count, Handle *handle, Resource *node) {
    *node = (Resource){.size = 100 * count + team.n_ranks, .out = &handle->first};
    handle->second = count;
    return 0;
}
int ncclLLA2ACalcSlots(int elements, int size) { return elements * ((size + 7) / 8); }
int ncclLLA2ACreateRequirement(int blocks, int slots, Handle *handle, Resource *node) {
    *node = (Resource){.size = 1000 * blocks, .out = &handle->first};
    handle->second = slots;
    return 0;
}
#if VERSION_CODE >= 22807
int ncclGinBarrierCreateRequirement(void *comm, Team team, int count, Handle *handle,
                                    Resource *node) {
    *node = (Resource){.size = 10 * count + rank_of(comm), .out = &handle->first};
    return 0;
}
#endif

/* Each resource's handle is its size, by which a test sees what arrived. */
int ncclDevCommCreate(void *comm, const Requirements *given, DevCommStart *out) {
    Requirements r = {0};
#if VERSION_CODE >= 22900
    if (given->magic != MAGIC || given->version > VERSION_CODE) return INVALID_USAGE;
    INSIST(given->size <= sizeof r);
    memcpy(&r, given, given->size);
    SHOW("size=%zu version=%u", r.size, r.version);
#else
    r = *given;
#endif
    if (getenv("NO_SYMMETRY")) return INVALID_USAGE;
    SHOW("multimem=%d lsa_barriers=%d", r.multimem, r.lsa_barriers);
#if VERSION_CODE >= 22807
    SHOW("barriers=%d contexts=%d counters=%d", r.barriers, r.contexts, r.counters);
#endif
#if VERSION_CODE >= 23000
    SHOW("traffic_class=%d world_barriers=%d", r.traffic_class, r.world_barriers);
#endif
#if VERSION_CODE >= 23206
    for (int i = 0; i < r.n_peers; i++) SHOW("peer=%d", r.peers[i]);
#endif
    int status = meet(comm);
    if (status) return status;
    for (Resource *node = r.resources; node; node = node->next) *node->out = node->size;
    for (TeamNode *node = r.teams; node; node = node->next) {
        Team team = node->team;
        SHOW("team=%d,%d,%d,%d", team.n_ranks, team.rank, team.stride, node->multimem);
        if (node->multimem) node->out->base = (char *)0x7000;
    }
    memset(out, 0, VERSION_CODE > 23207 ? 512 : 80);
    out->rank = rank_of(comm), out->n_ranks = size_of(comm);
    out->lsa_rank = ncclTeamLsa(comm).rank, out->lsa_size = lsa_size(comm);
    return 0;
}

int ncclDevCommDestroy(void *comm, const DevCommStart *made) {
    INSIST(made->n_ranks == size_of(comm));
    SHOW("destroyed");
    return 0;
}

typedef struct { void *comm; char *base; size_t size; int index; } Window;
static Window windows[MAX_WINDOWS][MAX_RANKS];

int ncclCommWindowRegister(void *comm, void *base, size_t size, Window **out, int flags) {
    static int counts[MAX_RANKS];
    int rank = rank_of(comm), index = counts[rank]++;
    INSIST(index < MAX_WINDOWS);
    windows[index][rank] = (Window){comm, base, size, index};
    *out = getenv("NO_WINDOW") ? NULL : &windows[index][rank];
    return meet(comm);
}
int ncclCommWindowDeregister(void *comm, Window *window) {
    INSIST(window->comm == comm);
    window->comm = NULL;
    SHOW("deregistered=%d", window->index);
    return 0;
}

#if VERSION_CODE >= 22900
/* A rank's own window has a second mapping, which here is an address with nothing behind it. */
int ncclGetLsaDevicePointer(Window *window, size_t offset, int member, char **out) {
    if (getenv("NO_SYMMETRY")) return INVALID_ARGUMENT;
    Team lsa = ncclTeamLsa(window->comm);
    INSIST(offset < window->size && member >= 0 && member < lsa.n_ranks);
    int peer = ncclTeamRankToWorld(window->comm, lsa, member);
    *out = (member == lsa.rank ? (char *)0x1000 : windows[window->index][peer].base) + offset;
    return 0;
}
int ncclGetPeerDevicePointer(Window *window, size_t offset, int peer, char **out) {
    INSIST(peer >= 0 && peer < size_of(window->comm));
    int member = ncclTeamRankToLsa(window->comm, ncclTeamWorld(window->comm), peer);
    *out = NULL;
    if (member < 0 || member >= lsa_size(window->comm)) return 0;
    return ncclGetLsaDevicePointer(window, offset, member, out);
}
int ncclGetLsaMultimemDevicePointer(Window *window, size_t offset, char **out) {
    *out = offset ? (char *)0x6000 + offset : NULL;
    return 0;
}
int ncclGetMultimemDevicePointer(Window *window, size_t offset, Multimem multimem, char **out) {
    *out = multimem.base + offset;
    return 0;
}
#endif

#if VERSION_CODE >= 23100
Team ncclTeamCft(void *comm, int mode) { return (Team){1, 0, 1 + mode}; }
Team ncclTeamCftMultimem(void *comm) { return (Team){1, 0, 9}; }
int ncclGetPeerDeviceLeInfo(Window *window, size_t offset, int peer, uint32_t *id, size_t *at) {
    *id = 10 + peer, *at = offset + (1ull << 40);
    return 0;
}
int ncclGetCftDeviceLeInfo(Window *window, size_t offset, int peer, Team team, uint32_t *id,
                           size_t *at) {
    *id = 20 + peer + team.stride, *at = offset;
    return 0;
}
int ncclGetMultimemDeviceLeInfo(Window *window, size_t offset, uint32_t *id, size_t *at) {
    *id = 30, *at = offset;
    return 0;
}
#endif
