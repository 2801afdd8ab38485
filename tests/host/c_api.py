"""The loaded library through ctypes, so that no check of ours in Python comes between."""

import ctypes
import functools
from ctypes import byref, c_float, c_int, c_size_t, c_void_p

from nccl import _library, _runtime, bindings
from nccl.bindings import Result
from support.machine import on_gpu
from support.ranks import run_threads

FLOAT32, COUNT = 7, c_size_t(4)

kept = []  # The library may write to these after a call has returned.
failures = []  # The message of each call that has failed.


class UniqueId(ctypes.Structure):
    _fields_ = [("content", ctypes.c_ubyte * 128)]


@functools.cache
def library():
    loaded = ctypes.CDLL(str(_library.load().path))
    loaded.ncclGetLastError.restype = ctypes.c_char_p
    return loaded


def call(name, *arguments):
    result = getattr(library(), f"nccl{name}")(*arguments)
    if first_failure(result):
        failures.append(library().ncclGetLastError(None).decode())
    return result


def slot():
    kept.append(c_void_p())
    return kept[-1]


def new_id():
    made = UniqueId()
    assert call("GetUniqueId", byref(made)) == Result.Success
    return made


def config(blocking=True):
    kept.append(made := bindings.Config())
    made.blocking = int(blocking)
    return c_void_p(made.ptr)


def use_device(index):
    if on_gpu():
        _runtime.set_device(index)


def init(nranks, unique_id, rank, blocking=True, comm=None):
    comm = slot() if comm is None else comm
    return call("CommInitRankConfig", byref(comm), nranks, unique_id, rank, config(blocking))


def group(*calls):
    call("GroupStart")
    results = [each() for each in calls]
    return first_failure(*results, call("GroupEnd"))


def first_failure(*results):
    return next((each for each in results if each not in (0, Result.InProgress)), Result.Success)


def on_two_threads(function):
    return first_failure(*run_threads(2, lambda index: use_device(index) or function(index)))


def settle(comm):
    state = c_int(Result.InProgress)
    while state.value == Result.InProgress:
        assert call("CommGetAsyncError", comm, byref(state)) == Result.Success
    return state.value


def world(nranks, blocking=True, unique_id=None):
    """Communicators that work."""
    unique_id = unique_id or new_id()
    comms = [slot() for _ in range(nranks)]
    call("GroupStart")
    for rank, comm in enumerate(comms):
        use_device(rank)
        init(nranks, unique_id, rank, blocking, comm)
    assert not first_failure(call("GroupEnd"), *map(settle, comms))
    use_device(0)
    return comms


@functools.cache
def buffer(_owner):
    address = c_void_p()
    assert call("MemAlloc", byref(address), c_size_t(4096)) == Result.Success
    return address


def allreduce(comm, op=0, dtype=FLOAT32):
    return call("AllReduce", buffer(comm.value), buffer(comm.value), COUNT, dtype, op, comm, None)


def transfer(name, comm, peer):
    return call(name, buffer(comm.value), COUNT, FLOAT32, peer, comm, None)


def send_and_receive(sender, receiver):
    return group(lambda: transfer("Send", sender, 1), lambda: transfer("Recv", receiver, 0))


def split(comm):
    return call("CommSplit", comm, 0, 0, byref(slot()), None)


def shrink(comm, *excluded):
    ranks = (c_int * len(excluded))(*excluded)
    return call("CommShrink", comm, ranks, len(excluded), byref(slot()), None, 0)


def init_with_ids(nranks, rank, *ids):
    listed = (UniqueId * len(ids))(*ids)
    return call("CommInitRankScalable", byref(slot()), nranks, rank, len(ids), listed, config())


def pre_mul_sum(comm):
    op = c_int()
    assert not call("RedOpCreatePreMulSum", byref(op), byref(c_float(2)), FLOAT32, 1, comm)
    return op
