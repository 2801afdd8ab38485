"""A library that computes wrongly: the host backend, with one function's result spoiled.

The variable FAULT names the function. It flips a bit in the last element that the last rank
receives. If FAULT_TYPE is set, only calls with that ncclDataType_t are spoiled.
"""

from pathlib import Path

from support.compiler import compile_library
from support.profiles import host_backend

_SOURCE = r"""
#define _GNU_SOURCE
#include <dlfcn.h>
#include <stdlib.h>
#include <string.h>

int ncclCommCount(void *comm, int *count), ncclCommUserRank(void *comm, int *rank);

static void spoil(const char *name, void *recv, size_t count, int type, void *comm) {
    static const size_t sizes[] = {1, 1, 4, 4, 8, 8, 2, 4, 8, 2, 1, 1};
    const char *only = getenv("FAULT_TYPE");
    int rank, nranks;
    ncclCommCount(comm, &nranks);
    ncclCommUserRank(comm, &rank);
    if (strcmp(name, getenv("FAULT")) || (only && atoi(only) != type)) return;
    if (recv && count && rank == nranks - 1) ((char *)recv)[(count - 1) * sizes[type]] ^= 1;
}

#define WRAP(name, parameters, ...)                                                        \
    int name parameters {                                                                  \
        int status = ((__typeof__(&name))dlsym(RTLD_NEXT, #name))(__VA_ARGS__);            \
        spoil(#name, recv, n, type, comm);                                                 \
        return status;                                                                     \
    }
#define PLAIN(name)                                                                        \
    WRAP(name, (void *send, void *recv, size_t n, int type, void *comm, void *stream),     \
         send, recv, n, type, comm, stream)
#define ONE_MORE(name)                                                                     \
    WRAP(name, (void *send, void *recv, size_t n, int type, int a, void *comm, void *s),   \
         send, recv, n, type, a, comm, s)

PLAIN(ncclAllGather) PLAIN(ncclAlltoAll)
ONE_MORE(ncclAllReduce) ONE_MORE(ncclReduceScatter) ONE_MORE(ncclBroadcast)
ONE_MORE(ncclGather) ONE_MORE(ncclScatter)
WRAP(ncclReduce, (void *send, void *recv, size_t n, int type, int op, int root, void *comm,
                  void *stream), send, recv, n, type, op, root, comm, stream)

/* Inside a group nothing has arrived yet, so this one spoils what is about to be sent. */
int ncclSend(void *send, size_t n, int type, int peer, void *comm, void *stream) {
    spoil("ncclSend", send, n, type, comm);
    return ((__typeof__(&ncclSend))dlsym(RTLD_NEXT, "ncclSend"))(send, n, type, peer, comm, stream);
}
"""


def build(folder: Path) -> Path:
    """Compile the library, to be given as NCCL_LIBRARY."""
    host = host_backend()
    flags = str(host), f"-Wl,-rpath,{host.parent}", "-ldl"
    return compile_library(_SOURCE, folder / "libfaulty.so", *flags)
