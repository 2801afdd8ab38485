"""The work of the calls that return a tensor: making room for the result, and filling it.

Each result is new, in C order, and no view, since torch's compiler and autograd count on that.
"""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import Any

from nccl._errors import NcclInvalid, WrongValue
from nccl.bindings._internal.native import group_depth
from nccl.core.communicator import Communicator
from nccl.core.constants import CURRENT_STREAM
from nccl.core.typing import NcclRedOp

torch: Any = None  # until the ops are loaded

_OPS = {op.name: op for op in NcclRedOp}


def resized(x: Any, dim: int, length: Any) -> Any:
    """An empty tensor like `x`, but for its length along `dim`."""
    shape = list(x.shape)
    shape[dim] = length
    return x.new_empty(shape)


def _sendable(x: Any) -> Any:
    if group_depth():
        raise NcclInvalid(
            "a call that returns a tensor cannot be in a group, whose calls start only when it "
            "ends: make it after the group, or use the Communicator method of the same name."
        )
    if x.layout is not torch.strided or x.is_nested:
        raise NcclInvalid("x is sparse or nested: pass a dense tensor, as from x.to_dense().")
    if x.is_conj() or x.is_neg():
        x = x.resolve_conj().resolve_neg()
    if x.requires_grad:  # or the method would make backward() refuse the result
        x = x.detach()
    return x.contiguous()


def _check_divisible(x: Any, dim: int, nranks: int) -> None:
    if x.shape[dim] % nranks:
        raise WrongValue(
            f"x has length {x.shape[dim]} along dim {dim}, which {nranks} ranks cannot share "
            "equally: pad it or, in alltoall, pass the splits."
        )


def _blocks(whole: Any, dim: int, nranks: int) -> Any:
    """A view of `whole` whose first axis runs over the ranks' blocks along `dim`."""
    return whole.unflatten(dim, (nranks, whole.shape[dim] // nranks)).movedim(dim, 0)


def allreduce(comm: Communicator, x: Any, op: str = "SUM") -> Any:
    x = _sendable(x)
    result = torch.empty_like(x)
    comm.allreduce(x, result, _OPS[op], CURRENT_STREAM)
    return result


def copy(comm: Communicator, x: Any) -> Any:
    return x.clone(memory_format=torch.contiguous_format)


def allgather(comm: Communicator, x: Any, dim: int) -> Any:
    x, nranks = _sendable(x), comm.nranks
    result = resized(x, dim, x.shape[dim] * nranks)
    if math.prod(x.shape[:dim]) == 1:  # the blocks lie one after another
        comm.allgather(x, result, CURRENT_STREAM)
    else:
        stacked = x.new_empty((nranks, *x.shape))
        comm.allgather(x, stacked, CURRENT_STREAM)
        _blocks(result, dim, nranks).copy_(stacked)
    return result


def reduce_scatter(comm: Communicator, x: Any, op: str, dim: int) -> Any:
    nranks = comm.nranks
    _check_divisible(x, dim, nranks)
    sent = _sendable(_blocks(x, dim, nranks) if dim else x)
    result = resized(x, dim, x.shape[dim] // nranks)
    comm.reduce_scatter(sent, result, _OPS[op], stream=CURRENT_STREAM)
    return result


def alltoall(
    comm: Communicator, x: Any, send_splits: Sequence[int] | None, recv_splits: Sequence[int] | None
) -> Any:
    x, nranks = _sendable(x), comm.nranks
    if send_splits is None or recv_splits is None:
        _check_divisible(x, 0, nranks)
        result = torch.empty_like(x)
        comm.alltoall(x, result, stream=CURRENT_STREAM)
        return result
    for name, splits in ("send_splits", send_splits), ("recv_splits", recv_splits):
        if len(splits) != nranks or min(splits) < 0:
            raise WrongValue(
                f"{name} is {splits}: give a number of rows for each of the {nranks} ranks."
            )
    if sum(send_splits) != x.shape[0]:
        raise WrongValue(
            f"send_splits adds up to {sum(send_splits)}, but x has {x.shape[0]} rows: "
            "count rows, and leave none out."
        )
    result, row = resized(x, 0, sum(recv_splits)), math.prod(x.shape[1:])
    counts = ([row * rows for rows in splits] for splits in (send_splits, recv_splits))
    comm.alltoallv(x.view(-1), result.view(-1), *counts, stream=CURRENT_STREAM)
    return result


def broadcast(comm: Communicator, x: Any, root: int) -> Any:
    x = _sendable(x)
    result = torch.empty_like(x)
    comm.broadcast(x, result, root, stream=CURRENT_STREAM)
    return result


def sum_to_root(comm: Communicator, x: Any, root: int) -> Any:
    """The gradient of `broadcast`, which is zero on the other ranks."""
    x = _sendable(x)
    result = torch.zeros_like(x)
    comm.reduce(x, result, NcclRedOp.SUM, root, stream=CURRENT_STREAM)
    return result
