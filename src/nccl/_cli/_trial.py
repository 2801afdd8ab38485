"""One collective at one size for ``bench``: its buffers, its call and its right answer."""

from __future__ import annotations

import functools
import time
from collections.abc import Callable
from typing import NamedTuple

import numpy as np

from nccl import _backend, _faults
from nccl._cli._data import OPS, Element, address, blank, download, upload
from nccl.bindings import nccl as bindings
from nccl.core import Communicator

ROOT = 0
# Inputs repeat, so that the answer is cheap at any size. A prime shows up misplaced blocks.
_PERIOD = 1021
_CHECKED_AT_ONCE = 256 * _PERIOD


def _sendrecv(
    rank: int, nranks: int, send: int, recv: int, count: int, code: int, comm: int, stream: int
) -> None:
    bindings.group_start()
    try:
        bindings.send(send, count, code, (rank + 1) % nranks, comm, stream)
        bindings.recv(recv, count, code, (rank - 1) % nranks, comm, stream)
    finally:
        bindings.group_end()


class Collective(NamedTuple):
    """How a collective is called. A split buffer holds one block for each rank."""

    function: Callable[..., object]
    reduces: bool = False
    rooted: bool = False
    split_send: bool = False
    split_recv: bool = False
    has_in_place: bool = True

    @property
    def splits(self) -> bool:
        return self.split_send or self.split_recv


COLLECTIVES = {
    "allreduce": Collective(bindings.all_reduce, reduces=True),
    "reduce": Collective(bindings.reduce, reduces=True, rooted=True),
    "broadcast": Collective(bindings.broadcast, rooted=True),
    "allgather": Collective(bindings.all_gather, split_recv=True),
    "reduce_scatter": Collective(bindings.reduce_scatter, reduces=True, split_send=True),
    "alltoall": Collective(
        bindings.allto_all, split_send=True, split_recv=True, has_in_place=False
    ),
    "gather": Collective(bindings.gather, rooted=True, split_recv=True),
    "scatter": Collective(bindings.scatter, rooted=True, split_send=True),
    "sendrecv": Collective(_sendrecv, has_in_place=False),
}


def bus_factor(name: str, nranks: int) -> float:
    """Bus bandwidth over algorithm bandwidth: the share of the data that one link must carry."""
    remote = (nranks - 1) / nranks
    if name == "allreduce":
        return 2 * remote
    return remote if COLLECTIVES[name].splits else 1.0


class Trial:
    """`count` is the library's own argument: one block's elements, where a buffer is split."""

    def __init__(
        self, comm: Communicator, name: str, element: Element, op: str, count: int, in_place: bool
    ) -> None:
        self._comm, self._name, self._element, self._op = comm, name, element, op
        self._count = count
        collective, rank, nranks = COLLECTIVES[name], comm.rank, comm.nranks
        self._rows = element.inputs(op or "sum", nranks, _PERIOD, seed=count % 2**32)

        length = count * (nranks if collective.split_send else 1)
        # Unlike resize, tile finds out at once that the memory is not there.
        values = np.tile(self._rows[rank], -(-length // _PERIOD))[:length]
        mine = slice(rank * count, (rank + 1) * count)
        if not in_place:
            size = count * (nranks if collective.split_recv else 1)
            self._send, self._recv = upload(values), upload(blank(size, element.storage))
        elif collective.split_recv:
            whole = blank(count * nranks, element.storage)
            whole[mine] = values
            self._recv = upload(whole)
            self._send = self._recv[mine]
        else:
            self._send = upload(values)
            self._recv = self._send[mine] if collective.split_send else self._send

        hangs = nranks == 1 and _faults.LONE_ALLTOALL_HANGS.applies(_backend.get().current_device())
        if hangs and name in ("alltoall", "gather", "scatter"):
            collective = COLLECTIVES["broadcast"]
        function = collective.function
        arguments = [address(self._send), address(self._recv), count, int(element.code)]
        if function is _sendrecv:
            arguments = [rank, nranks, *arguments]
        if collective.reduces:
            arguments.append(int(OPS[op]))
        if collective.rooted:
            arguments.append(ROOT)
        self._call = functools.partial(function, *arguments, comm.ptr, 0)

    def repeat(self, times: int) -> float:
        """Seconds for this many calls to finish."""
        call = self._call
        start = time.perf_counter()
        for _ in range(times):
            call()
        self._comm.synchronize()
        return time.perf_counter() - start

    def _expected_blocks(self) -> list[np.ndarray]:
        """One period of each block of the receive buffer."""
        name, rank, collective = self._name, self._comm.rank, COLLECTIVES[self._name]
        if name in ("reduce", "gather") and rank != ROOT:
            return []
        rows = np.roll(self._rows, -rank * self._count if collective.split_send else 0, axis=1)
        if collective.reduces:
            return [self._element.reduce(self._op, rows)]
        rows = self._element.decode(rows)
        if collective.split_recv:
            return list(rows)
        return [rows[rank - 1 if name == "sendrecv" else ROOT]]

    def count_wrong(self) -> int:
        """Make the first call, and count the wrong elements that it gave this rank."""
        self.repeat(1)
        wrong = 0
        for index, period in enumerate(self._expected_blocks()):
            block = self._recv[index * self._count : (index + 1) * self._count]
            expected = np.resize(period, min(self._count, _CHECKED_AT_ONCE))
            for start in range(0, self._count, _CHECKED_AT_ONCE):
                got = download(block[start : start + _CHECKED_AT_ONCE])
                wrong += int(self._element.mismatches(got, expected[: got.size], self._op).sum())
        return wrong
