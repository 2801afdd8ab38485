"""Collectives in which each rank has its own count."""

from __future__ import annotations

import ctypes
from collections.abc import Callable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any

from nccl import bindings
from nccl._errors import NcclInvalid
from nccl.bindings._internal import calls, symbols
from nccl.core._compiled import refusals
from nccl.core._compiled.base import (
    Described,
    check_pair,
    reduction_op,
    stream_handle,
    submit_function,
)
from nccl.core._link import Link
from nccl.core.resources import CustomRedOp
from nccl.core.typing import NcclBufferSpec, NcclRedOp, NcclStreamSpec


def _per_rank(name: str, values: Any, nranks: int) -> list[int]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Sequence) or len(listed) != nranks:
        raise NcclInvalid(f"{name} must hold one integer for each of the {nranks} ranks.")
    return [refusals.integer(name, value, 0, 2**62) for value in listed]


class _Blocks:
    """One block of a buffer for each rank. Counts are in the library's elements."""

    def __init__(
        self, link: Link, view: Described, names: tuple[str, str, str], counts: Any, displs: Any
    ) -> None:
        self.buffer_name, counts_name, self.displs_name = names
        self.sizes = _per_rank(counts_name, counts, link.nranks)
        if displs is None:
            starts = [0, *accumulate(self.sizes)][:-1]
        else:
            starts = _per_rank(self.displs_name, displs, link.nranks)
        # An empty block may be given any place.
        starts = [start if size else 0 for start, size in zip(starts, self.sizes, strict=True)]
        needed = max(map(sum, zip(starts, self.sizes, strict=True)))
        if needed > view.count:
            raise refusals.too_small(self.buffer_name, view.count, needed)
        itemsize, parts = view.element.itemsize, view.element.parts
        self.counts = [size * parts for size in self.sizes]
        self.displs = [start * parts for start in starts]
        self.ptrs = [view.ptr + start * itemsize for start in starts]
        self.spans = [
            (ptr, ptr + size * itemsize)
            for ptr, size in zip(self.ptrs, self.sizes, strict=True)
            if size
        ]

    def require_disjoint(self) -> None:
        if _overlap(self.spans):
            raise NcclInvalid(
                f"{self.displs_name} makes blocks of {self.buffer_name} overlap: space them out."
            )

    def require_apart(self, other: Described, nbytes: int, rank: int, form: str) -> None:
        """Refuse a buffer that overlaps the blocks, unless it is this rank's."""
        span = (other.ptr, other.ptr + nbytes)
        if nbytes and other.ptr != self.ptrs[rank] and _overlap([span, *self.spans]):
            raise refusals.overlap(form)


def _overlap(spans: list[tuple[int, int]]) -> bool:
    return any(start < end for (_, end), (start, _) in pairwise(sorted(spans)))


def _merged(spans: list[tuple[int, int]]) -> list[tuple[int, int]]:
    merged: list[tuple[int, int]] = []
    for start, end in sorted(spans):
        if merged and start < merged[-1][1]:
            merged[-1] = merged[-1][0], max(end, merged[-1][1])
        else:
            merged.append((start, end))
    return merged


def _describe(
    link: Link, sendbuf: object, recvbuf: object, stream: object, moving: bool
) -> tuple[Described, Described, int]:
    send = Described(link, sendbuf, "sendbuf", stream)
    recv = Described(link, recvbuf, "recvbuf", stream, written=True)
    check_pair(send, recv, moving)
    return send, recv, stream_handle(link, stream, send, recv)


def _submit_for_each_rank(link: Link, call: Callable[[int, int], None], needed: object) -> None:
    def grouped(comm: int) -> None:
        bindings.group_start()
        try:
            for rank in range(link.nranks):
                call(comm, rank)
        finally:
            bindings.group_end()

    submit_function(link, grouped, needed)


class Uneven:
    """The methods of `Communicator` that take counts. Counts and displacements are in elements."""

    __slots__ = ()

    if TYPE_CHECKING:
        _link: Any

    def alltoallv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        sendcounts: Sequence[int],
        recvcounts: Sequence[int],
        sdispls: Sequence[int] | None = None,
        rdispls: Sequence[int] | None = None,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Send `sendcounts[i]` elements to rank i, and receive `recvcounts[i]` from it.

        The displacements, in elements, say where each block starts; by default they lie end to
        end. It has no in-place form.
        """
        link: Link = self._link.prepare()
        send, recv, on = _describe(link, sendbuf, recvbuf, stream, moving=True)
        out = _Blocks(link, send, ("sendbuf", "sendcounts", "sdispls"), sendcounts, sdispls)
        into = _Blocks(link, recv, ("recvbuf", "recvcounts", "rdispls"), recvcounts, rdispls)
        into.require_disjoint()
        if _overlap(_merged(out.spans) + into.spans):
            raise refusals.overlap("never")
        if (own := out.sizes[link.rank]) != into.sizes[link.rank]:
            raise NcclInvalid(
                f"sendcounts gives this rank {own} elements from itself, and recvcounts "
                f"{into.sizes[link.rank]}: make them equal."
            )
        datatype, needed = send.element.moved_as, (send, recv, stream)

        def exchange(comm: int, rank: int) -> None:
            if link.nranks == 1:  # a plain copy, as some releases hang on anything else
                calls.broadcast(out.ptrs[0], into.ptrs[0], out.counts[0], datatype, 0, comm, on)
                return
            calls.send(out.ptrs[rank], out.counts[rank], datatype, rank, comm, on)
            calls.recv(into.ptrs[rank], into.counts[rank], datatype, rank, comm, on)

        if link.nranks == 1 or not symbols.find("ncclAlltoAllv"):
            return _submit_for_each_rank(link, exchange, needed)
        a, b, c, d = (
            (ctypes.c_size_t * link.nranks)(*values)
            for values in (out.counts, out.displs, into.counts, into.displs)
        )
        submit_function(
            link,
            lambda comm: calls.allto_allv(send.ptr, a, b, recv.ptr, c, d, datatype, comm, on),
            needed,
        )

    def allgatherv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        counts: Sequence[int],
        displs: Sequence[int] | None = None,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Put rank i's `sendbuf`, of `counts[i]` elements, into every rank's `recvbuf`.

        `displs`, in elements, says where each block starts; by default they lie end to end. In
        place, `sendbuf` is this rank's block of `recvbuf`.
        """
        link: Link = self._link.prepare()
        send, recv, on = _describe(link, sendbuf, recvbuf, stream, moving=True)
        into = _Blocks(link, recv, ("recvbuf", "counts", "displs"), counts, displs)
        into.require_disjoint()
        if send.count != into.sizes[link.rank]:
            raise refusals.wrong_size("sendbuf", send.count, into.sizes[link.rank])
        into.require_apart(send, send.nbytes, link.rank, "gather")
        datatype = send.element.moved_as

        def spread(comm: int, root: int) -> None:
            source = send.ptr if root == link.rank else into.ptrs[root]
            calls.broadcast(source, into.ptrs[root], into.counts[root], datatype, root, comm, on)

        _submit_for_each_rank(link, spread, (send, recv, stream))

    def reduce_scatterv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        counts: Sequence[int],
        op: NcclRedOp | CustomRedOp,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Reduce `sendbuf` across all ranks, and give rank i the next `counts[i]` elements.

        In place, `recvbuf` is this rank's block of `sendbuf`.
        """
        link: Link = self._link.prepare()
        send, recv, on = _describe(link, sendbuf, recvbuf, stream, moving=False)
        out = _Blocks(link, send, ("sendbuf", "counts", ""), counts, None)
        if send.count != sum(out.sizes):
            raise refusals.wrong_size("sendbuf", send.count, sum(out.sizes))
        if recv.count < (own := out.sizes[link.rank]):
            raise refusals.too_small("recvbuf", recv.count, own)
        out.require_apart(recv, own * send.element.itemsize, link.rank, "scatter")
        code, datatype = reduction_op(link, send, recv, op), send.element.datatype

        def collect(comm: int, root: int) -> None:
            target = recv.ptr if root == link.rank else 0
            calls.reduce(out.ptrs[root], target, out.counts[root], datatype, code, root, comm, on)

        _submit_for_each_rank(link, collect, (send, recv, stream))
