#include "process.h"

#include <errno.h>
#include <time.h>
#include <unistd.h>

unsigned fork_generation;

static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;
static bool *kept; /* indexed by descriptor */
static size_t kept_size;

void process_lock(void) { pthread_mutex_lock(&lock); }
void process_unlock(void) { pthread_mutex_unlock(&lock); }

/* A child that kept its parent's sockets would make a dead parent look alive. */
static void enter_child(void) {
    for (size_t fd = 0; fd < kept_size; fd++) {
        if (kept[fd]) close((int)fd);
        kept[fd] = false;
    }
    fork_generation++;
    process_unlock();
}

__attribute__((constructor)) static void watch_forks(void) {
    pthread_atfork(process_lock, process_unlock, enter_child);
}

int descriptor_keep(int fd) {
    if (fd < 0) return -1;
    if ((size_t)fd >= kept_size) {
        size_t size = 2 * (size_t)fd + 64;
        bool *grown = realloc(kept, size * sizeof *kept);
        if (!grown) {
            close(fd);
            errno = ENOMEM;
            return -1;
        }
        memset(grown + kept_size, 0, (size - kept_size) * sizeof *kept);
        kept = grown;
        kept_size = size;
    }
    kept[fd] = true;
    return fd;
}

void descriptor_close_locked(int *fd) {
    if (*fd < 0) return;
    int saved_errno = errno;
    kept[*fd] = false;
    close(*fd);
    *fd = -1;
    errno = saved_errno;
}

void descriptor_close(int *fd) {
    if (*fd < 0) return;
    process_lock();
    descriptor_close_locked(fd);
    process_unlock();
}

int environment_number(const char *name, int otherwise) {
    const char *text = getenv(name);
    if (!text || !*text) return otherwise;
    errno = 0;
    const int value = (int)strtoll(text, NULL, 0);
    return errno ? otherwise : value;
}

double seconds_now(void) {
    struct timespec now;
    clock_gettime(CLOCK_MONOTONIC, &now);
    return (double)now.tv_sec + 1e-9 * (double)now.tv_nsec;
}
