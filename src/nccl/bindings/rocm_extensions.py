"""The collectives that RCCL has and NCCL lacks. Pointers and streams are ints."""

from __future__ import annotations

from typing import SupportsIndex

from nccl.bindings._internal import calls, symbols
from nccl.bindings._internal.declarations import Result
from nccl.bindings._internal.native import address

__all__ = ["all_reduce_with_bias", "all_to_all_v"]


def all_reduce_with_bias(
    sendbuff: int,
    recvbuff: int,
    count: int,
    datatype: int,
    op: int,
    comm: SupportsIndex,
    stream: int,
    acc: int,
) -> None:
    """All-reduce, then join the `count` elements at `acc` to the result: for a sum, add them."""
    calls.all_reduce_with_bias(sendbuff, recvbuff, count, datatype, op, comm, stream, acc)


def all_to_all_v(
    sendbuff: int,
    sendcounts: object,
    sdispls: object,
    recvbuff: int,
    recvcounts: object,
    rdispls: object,
    datatype: int,
    comm: SupportsIndex,
    stream: int,
) -> None:
    """All-to-all with a size for each peer.

    The counts and displacements are addresses of `size_t` arrays in host memory, with one entry
    for each rank, in elements.
    """
    # RCCL reads the arrays before it checks anything.
    pointers = (sendbuff, sendcounts, sdispls, recvbuff, recvcounts, rdispls)
    if symbols.find("ncclAlltoAllv") and not all(map(address, pointers)):
        raise symbols.error(Result.InvalidArgument, "ncclAlltoAllv", "a pointer is null")
    calls.allto_allv(*pointers, datatype, comm, stream)
