"""The work behind `barrier`, `allreduce_scalar` and the calls that send Python objects.

Each is several calls on memory of our own, and returns when they have finished.
"""

from __future__ import annotations

import pickle
import struct
import sys
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from nccl._errors import RanksDiffer, WrongValue
from nccl._integers import rank_or_raise
from nccl.core import _scalars
from nccl.core._engine import differences
from nccl.core._engine.engine import CommunicatorBase, claiming, refuse_in_group
from nccl.core._engine.staging import stage
from nccl.core._handle.handle import CommHandle
from nccl.core._handle.timeouts import checked_timeout
from nccl.core.typing import MAX, SUM, NcclRedOp

T = TypeVar("T")

# A pickle's size or, if there is none, minus the size of the words on why.
_SIZE = struct.Struct("<q")
_STANDING = struct.Struct("4Q")


def run(comm: CommunicatorBase, name: str, calls: Callable[[Exchange], T]) -> T:
    """Make the `calls` of the method `name`. No group and no other thread may come between."""
    refuse_in_group(name)
    handle: CommHandle = comm._handle
    handle.require("call")

    def make_calls() -> T:
        return handle.as_steps_of(name, lambda: calls(Exchange(comm, handle)))

    # torch.compile would try to trace the NumPy code that stages the bytes.
    dynamo = sys.modules.get("torch._dynamo")
    return claiming([handle], dynamo.disable(make_calls) if dynamo else make_calls)


class Exchange:
    def __init__(self, comm: CommunicatorBase, handle: CommHandle) -> None:
        self._comm, self._handle = comm, handle

    def barrier(self, timeout: float | None) -> None:
        timekeeper = self._handle.timekeeper
        usual = timekeeper.own_timeout
        try:
            if timeout is not None:  # the call itself may block
                timekeeper.set_timeout(checked_timeout("timeout", timeout))
            if not self._compare_between_machines():
                token = stage(self._handle, "objects", 1).part(0, 1)
                self._comm.allreduce(token, token, MAX)
                self._wait()
        finally:
            timekeeper.set_timeout(usual)

    def broadcast(self, obj: object, root: SupportsIndex) -> Any:
        handle = self._handle
        root = rank_or_raise("root", root, handle.nranks)
        data, sizes = self._announce(lambda: _pickled(obj) if handle.rank == root else b"")
        staged = stage(handle, "objects", sizes[root])
        staged.write(0, data)
        everyones = staged.part(0, sizes[root])
        self._comm.broadcast(everyones, everyones, root)
        self._wait()
        return pickle.loads(staged.read(0, sizes[root]))

    def allgather(self, obj: object) -> list[Any]:
        data, sizes = self._announce(lambda: _pickled(obj))
        return _unpickled(self._allgather_bytes(data, sizes), sizes)

    def gather(self, obj: object, root: SupportsIndex) -> list[Any] | None:
        handle = self._handle
        root = rank_or_raise("root", root, handle.nranks)
        data, sizes = self._announce(lambda: _pickled(obj))
        end = len(data) + (sum(sizes) if handle.rank == root else 0)
        staged = stage(handle, "objects", end)
        staged.write(0, data)
        self._comm.gatherv(staged.part(0, len(data)), staged.part(len(data), end), sizes, root)
        self._wait()
        return _unpickled(staged.read(len(data), end), sizes) if handle.rank == root else None

    def scatter(self, objs: Sequence[object] | None, root: SupportsIndex) -> Any:
        handle, pickles = self._handle, []
        root = rank_or_raise("root", root, handle.nranks)

        def list_sizes() -> bytes:
            if not isinstance(objs, (Sequence, np.ndarray)) or len(objs) != handle.nranks:
                raise ValueError(
                    f"objs must be a list of {handle.nranks} objects, one for each rank"
                )
            pickles.extend(map(_pickled, objs))
            return b"".join(_SIZE.pack(len(each)) for each in pickles)

        listed = self._allgather_bytes(
            *self._announce(list_sizes if handle.rank == root else bytes)
        )
        sizes = [size for (size,) in _SIZE.iter_unpack(listed)]
        if len(sizes) != handle.nranks:  # no rank, or several, took itself for the root
            raise RanksDiffer("the ranks differ on the root of scatter_object: pass the same one.")
        own, data = sizes[handle.rank], b"".join(pickles)
        staged = stage(handle, "objects", own + len(data))
        staged.write(own, data)
        self._comm.scatterv(staged.part(own, own + len(data)), staged.part(0, own), sizes, root)
        self._wait()
        return pickle.loads(staged.read(0, own))

    def send(self, obj: object, peer: SupportsIndex) -> None:
        peer = self._other_rank(peer)
        data, cause = _attempt(lambda: _pickled(obj))
        for part in (_SIZE.pack(-len(data) if cause else len(data)), data):
            staged = stage(self._handle, "objects", len(part))
            self._wait()
            staged.write(0, part)
            self._comm.send(staged.part(0, len(part)), peer)
            self._wait()
        if cause:
            raise _unpicklable(self._handle.rank, data) from cause

    def recv(self, peer: SupportsIndex) -> Any:
        peer = self._other_rank(peer)

        def receive(size: int) -> bytes:
            staged = stage(self._handle, "objects", size)
            self._comm.recv(staged.part(0, size), peer)
            self._wait()
            return staged.read(0, size)

        (size,) = _SIZE.unpack(receive(_SIZE.size))
        if size < 0:
            raise _unpicklable(peer, receive(-size))
        return pickle.loads(receive(size))

    def reduce_scalar(self, value: object, op: NcclRedOp) -> Any:
        own = _scalars.packed(value, op)
        self._compare_between_machines()
        return _scalars.combined(self._allgather_bytes(own, [len(own)] * self._handle.nranks))

    def _other_rank(self, peer: SupportsIndex) -> int:
        if (peer := rank_or_raise("peer", peer, self._handle.nranks)) == self._handle.rank:
            raise WrongValue("peer is this rank, which would wait for itself: pass another.")
        return peer

    def _wait(self) -> None:
        self._handle.synchronize(None, self._handle.timeout)

    def _compare_between_machines(self) -> bool:
        """Where the page cannot compare all ranks' calls so far, do so. That is a barrier too."""
        handle = self._handle
        if not handle.all_ours or handle.has_all_ranks_on_page:
            return False
        counted, digest, balance = handle.seat.counted, handle.digest, handle.part_in_balance()
        staged = stage(handle, "objects", _STANDING.size)
        self._wait()
        staged.write(0, _STANDING.pack(not counted, digest, *balance))
        words = staged.part(0, _STANDING.size, np.uint64)
        self._comm.allreduce(words, words, SUM)
        self._wait()
        uncounted, digests, *balance = _STANDING.unpack(staged.read(0, _STANDING.size))
        if not uncounted and digests != digest * handle.nranks % 2**64:
            handle.seat.page.post_difference(differences.somewhere(handle.name, handle.seat.turns))
        elif not differences.is_balanced([balance]):
            handle.seat.page.post_difference(differences.unbalanced(handle.name))
        handle.timekeeper.note_difference()
        return handle.require("call")

    def _announce(self, make: Callable[[], bytes]) -> tuple[bytes, list[int]]:
        """This rank's bytes, and the size of each rank's. All raise if any has none."""
        self._compare_between_machines()
        data, cause = _attempt(make)
        own = _SIZE.pack(-len(data) if cause else len(data))
        announced = self._allgather_bytes(own, [_SIZE.size] * self._handle.nranks)
        sizes = [size for (size,) in _SIZE.iter_unpack(announced)]
        if min(sizes) >= 0:
            return data, sizes
        first = next(rank for rank, size in enumerate(sizes) if size < 0)
        only_first = [-size if rank == first else 0 for rank, size in enumerate(sizes)]
        why = self._allgather_bytes(data if self._handle.rank == first else b"", only_first)
        raise _unpicklable(first, why) from cause

    def _allgather_bytes(self, data: bytes, sizes: list[int]) -> bytes:
        handle = self._handle
        staged, start = stage(handle, "objects", sum(sizes)), sum(sizes[: handle.rank])
        self._wait()
        staged.write(start, data)
        own, everyones = staged.part(start, start + len(data)), staged.part(0, sum(sizes))
        if len(set(sizes)) == 1:
            self._comm.allgather(own, everyones)
        else:
            self._comm.allgatherv(own, everyones, sizes)
        self._wait()
        return staged.read(0, sum(sizes))


def _pickled(obj: object) -> bytes:
    return pickle.dumps(obj, pickle.HIGHEST_PROTOCOL)


def _attempt(make: Callable[[], bytes]) -> tuple[bytes, Exception | None]:
    """The bytes, or else the words on why there are none, which the other ranks are to hear."""
    try:
        return make(), None
    except Exception as error:
        return f"{type(error).__name__}: {error}".encode(errors="replace"), error


def _unpicklable(rank: int, why: bytes) -> pickle.PicklingError:
    return pickle.PicklingError(
        f"rank {rank} could not pickle its object ({why.decode()}), so nothing was sent: pass "
        "plain data, or objects of classes that can be imported."
    )


def _unpickled(joined: bytes, sizes: list[int]) -> list[Any]:
    view = memoryview(joined)
    return [pickle.loads(view[start:stop]) for start, stop in pairwise([0, *accumulate(sizes)])]
