"""A collective called from Cython, with no vendor header and nothing to link."""

from libc.stdint cimport uintptr_t

from nccl.bindings.cynccl cimport (
    ncclAllReduce, ncclComm_t, ncclFloat32, ncclGetErrorString, ncclResult_t, ncclSuccess, ncclSum
)


def sum_in_place(uintptr_t comm, uintptr_t floats, size_t count):
    """Sum `count` float32 values over the ranks, on the null stream."""
    cdef void* data = <void*>floats
    cdef ncclResult_t status
    with nogil:
        status = ncclAllReduce(data, data, count, ncclFloat32, ncclSum, <ncclComm_t>comm, NULL)
    if status != ncclSuccess:
        raise RuntimeError(ncclGetErrorString(status).decode())
