#include "harness.h"

#include <dirent.h>
#include <stdio.h>
#include <unistd.h>

#include "process.h"
#include "tickets.h"

enum { MAX_TESTS = 64, SECONDS_PER_TEST = 300 };

static struct {
    const char *name;
    void (*run)(void);
} tests[MAX_TESTS];
static int ntests;

void add_test(const char *name, void (*test)(void)) {
    CHECK(ntests < MAX_TESTS);
    tests[ntests].name = name;
    tests[ntests++].run = test;
}

void fail_test(const char *file, int line, const char *condition) {
    fprintf(stderr, "\n%s:%d: failed: %s\nlast error: %s\n", file, line, condition,
            ncclGetLastError(NULL));
    _exit(1);
}

bool error_says(const char *text) { return strstr(ncclGetLastError(NULL), text); }

static pthread_barrier_t barrier;
static void (*job_body)(struct rank *);
static bool job_connects;

void meet(void) { pthread_barrier_wait(&barrier); }

static void *run_rank(void *argument) {
    struct rank *self = argument;
    if (job_connects) OK(ncclCommInitRank(&self->comm, self->nranks, self->id, self->rank));
    job_body(self);
    OK(ncclCommAbort(self->comm));
    return NULL;
}

static void run_job(int nranks, void (*body)(struct rank *), bool connects) {
    pthread_t threads[MAX_RANKS];
    struct rank ranks[MAX_RANKS];
    ncclUniqueId id;
    OK(ncclGetUniqueId(&id));
    job_body = body;
    job_connects = connects;
    pthread_barrier_init(&barrier, NULL, (unsigned)nranks);
    for (int rank = 0; rank < nranks; rank++) {
        ranks[rank] = (struct rank){.rank = rank, .nranks = nranks, .id = id};
        CHECK(pthread_create(&threads[rank], NULL, run_rank, &ranks[rank]) == 0);
    }
    for (int rank = 0; rank < nranks; rank++) pthread_join(threads[rank], NULL);
    pthread_barrier_destroy(&barrier);

    struct token token; /* the body may have left the id unused */
    OK(token_from_id(&id, FOR_INIT, &token));
    ticket_spend(token);
    tickets_sweep();
}

void on_ranks(int nranks, void (*body)(struct rank *)) { run_job(nranks, body, true); }
void on_threads(int nranks, void (*body)(struct rank *)) { run_job(nranks, body, false); }

ncclResult_t add_one(ncclComm_t comm) {
    int value = 1;
    return ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL);
}

void check_all_reduce(ncclComm_t comm) {
    int rank, nranks;
    OK(ncclCommUserRank(comm, &rank));
    OK(ncclCommCount(comm, &nranks));
    int value = rank + 1;
    OK(ncclAllReduce(&value, &value, 1, ncclInt32, ncclSum, comm, NULL));
    CHECK(value == nranks * (nranks + 1) / 2);
}

ncclConfig_t non_blocking(void) {
    return (ncclConfig_t){.size = sizeof(ncclConfig_t), .magic = NCCL_CONFIG_MAGIC, .blocking = 0};
}

ncclResult_t settle(ncclComm_t comm) {
    for (ncclResult_t state;; pause_microseconds(200)) {
        OK(ncclCommGetAsyncError(comm, &state));
        if (state != ncclInProgress) return state;
    }
}

void pause_microseconds(unsigned microseconds) { usleep(microseconds); }

uint32_t next_random(uint64_t *state) {
    *state = *state * 6364136223846793005u + 1442695040888963407u;
    return (uint32_t)(*state >> 33);
}

static int count_descriptors_and_segments(void) {
    int count = 0;
    DIR *folder = opendir("/proc/self/fd");
    FILE *maps = fopen("/proc/self/maps", "r");
    CHECK(folder && maps);
    while (readdir(folder)) count++;
    for (char line[512]; fgets(line, sizeof line, maps);) count += !!strstr(line, "memfd:nccl4py");
    closedir(folder);
    fclose(maps);
    return count;
}

/* Runs every test, or those whose names contain the first argument. None may leave anything open.
 */
int main(int argc, char **argv) {
    const int held = count_descriptors_and_segments();
    int passed = 0;
    for (int i = 0; i < ntests; i++) {
        if (argc > 1 && !strstr(tests[i].name, argv[1])) continue;
        printf("  %-64s", tests[i].name);
        fflush(stdout);
        alarm(SECONDS_PER_TEST);
        const double start = seconds_now();
        tests[i].run();
        /* The thread of an aborted non-blocking call lets go a moment later. */
        for (int tries = 0; count_descriptors_and_segments() != held; tries++) {
            CHECK(tries < 1000);
            pause_microseconds(10000);
        }
        printf("%5.1f s\n", seconds_now() - start);
        passed++;
    }
    CHECK(passed > 0);
    printf("%d passed, 0 failed\n", passed);
    return 0;
}
