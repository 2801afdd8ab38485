/* C tests of the host backend, which ci/sanitize builds together with its sources. */
#pragma once

#include "base.h"

#include <pthread.h>

#define CHECK(condition) ((condition) ? (void)0 : fail_test(__FILE__, __LINE__, #condition))
#define OK(call) CHECK((call) == ncclSuccess)
#define FAILS(call, code, text) CHECK((call) == (code) && error_says(text))
#define LENGTH(array) (sizeof(array) / sizeof *(array))

/* Defines a test and adds it to those that main runs. */
#define TEST(name)                                                                                 \
    static void name(void);                                                                        \
    __attribute__((constructor)) static void add_##name(void) { add_test(#name, name); }           \
    static void name(void)

void add_test(const char *name, void (*test)(void));
_Noreturn void fail_test(const char *file, int line, const char *condition);
bool error_says(const char *text);

struct rank {
    int rank, nranks;
    ncclUniqueId id;
    ncclComm_t comm; /* aborted afterwards, unless the body clears it */
};

/* Both run `body` on a thread per rank. Only the first gives it a communicator. */
void on_ranks(int nranks, void (*body)(struct rank *));
void on_threads(int nranks, void (*body)(struct rank *));

/* Waits for all the threads of the current job. */
void meet(void);

ncclResult_t add_one(ncclComm_t comm);
void check_all_reduce(ncclComm_t comm);
ncclConfig_t non_blocking(void);
ncclResult_t settle(ncclComm_t comm);
void pause_microseconds(unsigned microseconds);
uint32_t next_random(uint64_t *state);
