"""Collectives in which each rank has its own count."""

from __future__ import annotations

from array import array
from collections.abc import Iterable, Sequence
from itertools import accumulate, pairwise
from typing import TYPE_CHECKING, Any, SupportsIndex

from nccl._errors import NcclInvalid
from nccl._integers import integer
from nccl._waiting import warn
from nccl.core._calls import refusals
from nccl.core._calls.engine import Described, submit_uneven
from nccl.core._lifecycle.link import Link
from nccl.core._methods.linked import Linked
from nccl.core.resources import CustomRedOp
from nccl.core.typing import NcclRedOp

if TYPE_CHECKING:
    from nccl.core.typing import NcclBufferSpec, NcclStreamSpec


def _per_rank(name: str, values: Any, nranks: int) -> list[int]:
    listed = values.tolist() if hasattr(values, "tolist") else values
    if not isinstance(listed, Sequence) or len(listed) != nranks:
        raise NcclInvalid(f"{name} must hold one integer for each of the {nranks} ranks.")
    return [integer(name, value, 0, 2**62) for value in listed]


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
    link: Link, sendbuf: object, recvbuf: object, stream: object
) -> tuple[Described, Described]:
    send = Described(link, sendbuf, "sendbuf", stream)
    return send, Described(link, recvbuf, "recvbuf", stream, written=True)


def _table(*rows: list[int]) -> array[int]:
    return array("Q", [number for row in rows for number in row])


def _warn_of_rows(name: str, buffer: object, view: Described, sizes: list[int]) -> None:
    """Counts may leave part of a buffer out, so those that look like rows are only doubted."""
    shape, total = getattr(buffer, "shape", ()), sum(sizes)
    if len(shape) > 1 and 0 < total <= shape[0] < view.count:
        row = view.count // shape[0]
        if total == shape[0] or any(size % row for size in sizes):
            warn(
                f"{name} covers {total} of {view.count} elements, in an array of the shape "
                f"{tuple(shape)}. Counts are in elements: if these are rows, multiply them by "
                f"{row}; if not, pass a flat array."
            )


class Uneven(Linked):
    """The methods of `Communicator` that take counts. Counts and displacements are in elements."""

    def alltoallv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        sendcounts: Iterable[SupportsIndex],
        recvcounts: Iterable[SupportsIndex],
        sdispls: Iterable[SupportsIndex] | None = None,
        rdispls: Iterable[SupportsIndex] | None = None,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Send `sendcounts[i]` elements to rank i, and receive `recvcounts[i]` from it.

        The displacements, in elements, say where each block starts; by default they lie end to
        end. It has no in-place form.
        """
        link = self._ready()
        send, recv = _describe(link, sendbuf, recvbuf, stream)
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
        if sdispls is None and rdispls is None:
            _warn_of_rows("sendcounts", sendbuf, send, out.sizes)
            _warn_of_rows("recvcounts", recvbuf, recv, into.sizes)
        table = _table(out.counts, out.displs, into.counts, into.displs)
        submit_uneven(link, "alltoallv", send, recv, table, None, stream)

    def allgatherv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        counts: Iterable[SupportsIndex],
        displs: Iterable[SupportsIndex] | None = None,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Put rank i's `sendbuf`, of `counts[i]` elements, into every rank's `recvbuf`.

        `displs`, in elements, says where each block starts; by default they lie end to end. In
        place, `sendbuf` is this rank's block of `recvbuf`.
        """
        link = self._ready()
        send, recv = _describe(link, sendbuf, recvbuf, stream)
        into = _Blocks(link, recv, ("recvbuf", "counts", "displs"), counts, displs)
        into.require_disjoint()
        if send.count != into.sizes[link.rank]:
            raise refusals.wrong_size("sendbuf", send.count, into.sizes[link.rank])
        into.require_apart(send, send.nbytes, link.rank, "gather")
        table = _table([0] * 2 * link.nranks, into.counts, into.displs)
        submit_uneven(link, "allgatherv", send, recv, table, None, stream)

    def reduce_scatterv(
        self,
        sendbuf: NcclBufferSpec,
        recvbuf: NcclBufferSpec,
        counts: Iterable[SupportsIndex],
        op: NcclRedOp | CustomRedOp,
        *,
        stream: NcclStreamSpec | None = None,
    ) -> None:
        """Reduce `sendbuf` across all ranks, and give rank i the next `counts[i]` elements.

        In place, `recvbuf` is this rank's block of `sendbuf`.
        """
        link = self._ready()
        send, recv = _describe(link, sendbuf, recvbuf, stream)
        out = _Blocks(link, send, ("sendbuf", "counts", ""), counts, None)
        if send.count != sum(out.sizes):
            raise refusals.wrong_size("sendbuf", send.count, sum(out.sizes))
        if recv.count < (own := out.sizes[link.rank]):
            raise refusals.too_small("recvbuf", recv.count, own)
        out.require_apart(recv, own * send.element.itemsize, link.rank, "scatter")
        table = _table(out.counts, out.displs, [0] * 2 * link.nranks)
        submit_uneven(link, "reduce_scatterv", send, recv, table, op, stream)
