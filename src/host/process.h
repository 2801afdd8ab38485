/* State of the whole process: one lock, the descriptors a fork must close, and the clock. */
#pragma once

#include "base.h"

#include <pthread.h>

/* Guards every slow-path structure. Never held while waiting, and taken across fork. */
void process_lock(void);
void process_unlock(void);

/* Rises in a forked child, which tells inherited objects from its own. */
extern unsigned fork_generation;

/* Has forked children close `fd`, and returns it; -1 passes through, with errno.
 * Hold the lock from before the descriptor is opened, so that no fork comes between. */
int descriptor_keep(int fd);

/* Closes a kept descriptor and sets it to -1; does nothing if it is -1 already. */
void descriptor_close(int *fd);
void descriptor_close_locked(int *fd);

static inline void *this_thread(void) { return (void *)pthread_self(); }

/* A variable as RCCL reads it: the number that it starts with, so "0 " and "true" are both 0. */
int environment_number(const char *name, int otherwise);

double seconds_now(void);
