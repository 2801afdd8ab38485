/* A stand-in for RCCL on a GPU. The host backend computes, but this library hides that it is the
 * host backend, links the stand-in HIP, and binds each communicator to the current device.
 * The build defines HOST_PATH, and FORWARDED as one FORWARD(name) for each other function.
 */
#include <dlfcn.h>
#include <pthread.h>
#include <stddef.h>
#include <stdlib.h>

typedef struct { char bytes[128]; } UniqueId;

int hipGetDevice(int *device);
int hipMalloc(void **out, size_t size);
int hipFree(void *ptr);

/* Opened, not linked: dlsym would find a linked library's symbols through our handle. */
static void *host;
__attribute__((constructor)) static void open_host(void) {
    if (!(host = dlopen(HOST_PATH, RTLD_NOW | RTLD_LOCAL))) abort();
}

#define HOST(name) ((__typeof__(&name))dlsym(host, #name))
#define FORWARD(name) \
    static void (*find_##name(void))(void) { return (void (*)(void))dlsym(host, #name); } \
    void name(void) __attribute__((ifunc("find_" #name)));
FORWARDED

enum { MAX_COMMS = 1024 };
static struct { void *comm; int device; } bound[MAX_COMMS];
static int nbound;
static pthread_mutex_t lock = PTHREAD_MUTEX_INITIALIZER;

static int bind_to_current(int status, void **comm) {
    pthread_mutex_lock(&lock);
    if (nbound == MAX_COMMS) abort();
    bound[nbound].comm = *comm;
    hipGetDevice(&bound[nbound++].device);
    pthread_mutex_unlock(&lock);
    return status;
}

/* Not forwarded, because a library is known by the file that defines this function. */
int ncclGetVersion(int *version) { return HOST(ncclGetVersion)(version); }

int ncclCommInitRank(void **comm, int nranks, UniqueId id, int rank) {
    return bind_to_current(HOST(ncclCommInitRank)(comm, nranks, id, rank), comm);
}

int ncclCommInitRankConfig(void **comm, int nranks, UniqueId id, int rank, void *config) {
    return bind_to_current(HOST(ncclCommInitRankConfig)(comm, nranks, id, rank, config), comm);
}

int ncclCommCuDevice(void *comm, int *device) {
    *device = 0;
    pthread_mutex_lock(&lock);
    for (int i = 0; i < nbound; i++)
        if (bound[i].comm == comm) *device = bound[i].device;
    pthread_mutex_unlock(&lock);
    return 0;
}

int ncclMemAlloc(void **out, size_t size) { return hipMalloc(out, size) != 0; }
int ncclMemFree(void *ptr) { return hipFree(ptr) != 0; }
