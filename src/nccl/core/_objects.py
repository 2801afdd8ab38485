"""The work behind `barrier` and the calls that send Python objects.

Each is several collectives on memory of our own, and returns when they have finished.
"""

from __future__ import annotations

import pickle
import struct
import sys
from collections.abc import Callable
from itertools import accumulate, pairwise
from typing import Any, SupportsIndex, TypeVar

import numpy as np

from nccl._integers import rank_or_raise
from nccl.core._engine import differences
from nccl.core._engine.engine import CommunicatorBase, claiming, refuse_in_group
from nccl.core._engine.staging import stage
from nccl.core._handle.handle import CommHandle
from nccl.core._handle.timeouts import checked_timeout
from nccl.core.typing import MAX, SUM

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
        data, sizes = self._announce(obj, handle.rank == root)
        staged = stage(handle, "objects", sizes[root])
        staged.write(0, data)
        everyones = staged.part(0, sizes[root])
        self._comm.broadcast(everyones, everyones, root)
        self._wait()
        return pickle.loads(staged.read(0, sizes[root]))

    def allgather(self, obj: object) -> list[Any]:
        data, sizes = self._announce(obj, True)
        return _unpickled(self._allgather_bytes(data, sizes), sizes)

    def gather(self, obj: object, root: SupportsIndex) -> list[Any] | None:
        handle = self._handle
        root = rank_or_raise("root", root, handle.nranks)
        data, sizes = self._announce(obj, True)
        sent = [len(data) if peer == root else 0 for peer in range(handle.nranks)]
        received = sizes if handle.rank == root else [0] * handle.nranks
        end = len(data) + sum(received)
        staged = stage(handle, "objects", end)
        staged.write(0, data)
        self._comm.alltoallv(staged.part(0, len(data)), staged.part(len(data), end), sent, received)
        self._wait()
        return _unpickled(staged.read(len(data), end), sizes) if handle.rank == root else None

    def _wait(self) -> None:
        self._handle.synchronize(None, self._handle.timeout)

    def _compare_between_machines(self) -> bool:
        """Where the page cannot compare all ranks' calls so far, do so. That is a barrier too."""
        handle = self._handle
        if not handle.all_ours or handle.has_all_ranks_on_page:
            return False
        counted, digest = handle.seat.counted, handle.digest
        balance = (handle.unmatched, handle.balance) if counted else differences.UNKNOWN_BALANCE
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

    def _announce(self, obj: object, sends: bool) -> tuple[bytes, list[int]]:
        """This rank's pickle, and the size of each rank's. All raise if any has none."""
        self._compare_between_machines()
        cause = None
        try:
            data = pickle.dumps(obj, pickle.HIGHEST_PROTOCOL) if sends else b""
        except Exception as error:
            cause, data = error, f"{type(error).__name__}: {error}".encode(errors="replace")
        own = _SIZE.pack(-len(data) if cause else len(data))
        announced = self._allgather_bytes(own, [_SIZE.size] * self._handle.nranks)
        sizes = [size for (size,) in _SIZE.iter_unpack(announced)]
        if min(sizes) >= 0:
            return data, sizes
        first = next(rank for rank, size in enumerate(sizes) if size < 0)
        only_first = [-size if rank == first else 0 for rank, size in enumerate(sizes)]
        why = self._allgather_bytes(data if self._handle.rank == first else b"", only_first)
        raise pickle.PicklingError(
            f"rank {first} could not pickle its object ({why.decode()}), so nothing was sent: pass "
            "plain data, or objects of classes that can be imported."
        ) from cause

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


def _unpickled(joined: bytes, sizes: list[int]) -> list[Any]:
    view = memoryview(joined)
    return [pickle.loads(view[start:stop]) for start, stop in pairwise([0, *accumulate(sizes)])]
