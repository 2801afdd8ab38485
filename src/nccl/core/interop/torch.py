"""Collectives that return a torch tensor, and tensors in the collectives library's own memory.

The annotations do not name torch, or mypy would read all of it for every user of `nccl.core`.
"""

from __future__ import annotations

import functools
import math
from collections.abc import Sequence
from typing import Any, Literal, SupportsIndex

from nccl import _backend
from nccl._errors import NcclInvalid, WrongType
from nccl._integers import integer
from nccl.core._engine.engine import pool_functions
from nccl.core.communicator import Communicator
from nccl.core.cuda import get_device_id
from nccl.core.interop import _common, _dynamo, _names, _ops
from nccl.core.memory import mem_alloc
from nccl.core.typing import SUM, NcclDataType, NcclRedOp

__all__ = [
    "allgather",
    "allreduce",
    "allreduce_backward",
    "allreduce_forward",
    "alltoall",
    "bind",
    "broadcast",
    "empty",
    "mem_pool",
    "reduce_scatter",
    "resolve_tensor",
]

_dynamo.advise()

_OP_NAMES = {op: op.name for op in NcclRedOp}


def _op_name(op: NcclRedOp) -> str:
    if not isinstance(op, NcclRedOp):
        raise WrongType(
            f"op must be SUM, PROD, MAX, MIN or AVG of nccl.core, not {type(op).__name__}. For a "
            "pre-multiplied sum, scale x first."
        )
    return _OP_NAMES[op]


def allreduce(comm: Communicator, x: Any, op: NcclRedOp = SUM) -> Any:
    """The reduction of all ranks' `x`. With SUM or AVG, the gradient is reduced likewise."""
    return _ops.call("allreduce", comm, x, _op_name(op))


def allreduce_forward(comm: Communicator, x: Any) -> Any:
    """The sum of all ranks' `x`, whose gradient passes through: it ends a tensor-parallel block."""
    return _ops.call("allreduce_forward", comm, x)


def allreduce_backward(comm: Communicator, x: Any) -> Any:
    """`x`, whose gradient is summed over the ranks: it begins a tensor-parallel block.

    The result is `x` itself if that needs no gradient, and otherwise a copy.
    """
    return _ops.call("allreduce_backward", comm, x)


def allgather(comm: Communicator, x: Any, dim: SupportsIndex = 0) -> Any:
    """All ranks' `x`, joined along `dim` in rank order. The gradient is a `reduce_scatter`."""
    return _ops.call("allgather", comm, x, _ops.axis(x, dim))


def reduce_scatter(comm: Communicator, x: Any, op: NcclRedOp = SUM, dim: SupportsIndex = 0) -> Any:
    """This rank's block, along `dim`, of the reduction of all ranks' `x`.

    With SUM or AVG, the gradient is an `allgather`.
    """
    return _ops.call("reduce_scatter", comm, x, _op_name(op), _ops.axis(x, dim))


def alltoall(
    comm: Communicator,
    x: Any,
    send_splits: Sequence[SupportsIndex] | None = None,
    recv_splits: Sequence[SupportsIndex] | None = None,
) -> Any:
    """Send the i-th block of the rows of `x` to rank i, and join the blocks that arrive.

    The blocks are equal, unless `send_splits[i]` rows go to rank i and `recv_splits[i]` come from
    it. The gradient goes back the same way.
    """
    _ops.axis(x, 0)
    if send_splits is None and recv_splits is None:
        return _ops.call("alltoall", comm, x, None, None)
    sent, received = _ops.rows("send_splits", send_splits), _ops.rows("recv_splits", recv_splits)
    return _ops.call("alltoall", comm, x, sent, received)


def broadcast(comm: Communicator, x: Any, root: SupportsIndex = 0) -> Any:
    """A copy of the root's `x`. The other ranks' `x` gives the shape, dtype and device.

    The root's gradient is the sum of all ranks', and the others' is zero.
    """
    return _ops.call("broadcast", comm, x, root if type(root) is int else integer("root", root, 0))


def bind(comm: Communicator, name: str) -> None:
    """Have graphs know `comm` as `name`, so that a saved program finds it in another process.

    Call it before ``torch.export.export``, and before ``torch.export.load``.
    """
    _ops.load()
    _names.bind(comm, name)


def _device_id(torch: Any, device: Any) -> int:
    backend = _backend.get()
    if isinstance(device, str):
        device = torch.device(device)
    if backend.on_gpu:
        if not torch.cuda.is_available():
            raise NcclInvalid("this torch cannot use a GPU: install a ROCm build of it")
        torch.cuda.init()  # from_dlpack does not, in every release
    elif isinstance(device, torch.device):
        if device.type != "cpu":
            backend.require_gpu(
                f"device is {device}, but the host backend has only CPU memory: leave device out."
            )
        device = None
    return get_device_id(device)


def empty(
    *size: Any,
    dtype: Any = None,
    device: Any = None,
    morder: Literal["C", "F"] = "C",
) -> Any:
    """An uninitialised tensor in memory from `mem_alloc`, which is released with the tensor.

    Args:
        size: The length of each axis, or one sequence of them.
        dtype: A torch.dtype; by default, torch's default dtype.
        device: A torch.device, its name or a number; by default, the current GPU. On the host
            backend the tensor is on the CPU.
        morder: "C" for row-major or "F" for column-major.
    """
    framework = _common.require("torch", "PyTorch")
    shape = _common.check_layout(size[0] if len(size) == 1 else size, morder)
    if dtype is not None and not isinstance(dtype, framework.dtype):
        raise NcclInvalid(f"dtype must be a torch.dtype, not {dtype!r}")
    element = framework.empty(0, dtype=dtype, device="cpu")
    count = math.prod(shape)
    memory = mem_alloc(max(count, 1) * element.element_size(), _device_id(framework, device))
    flat = framework.from_dlpack(memory).view(element.dtype)[:count]
    if morder == "C":
        return flat.view(shape)
    return flat.view(shape[::-1]).permute(tuple(reversed(range(len(shape)))))


def mem_pool(**options: Any) -> Any:
    """A ``torch.cuda.MemPool`` for the current GPU, whose memory comes from ``ncclMemAlloc``.

    Tensors made under ``torch.cuda.use_mem_pool(pool)`` can be registered. `options` go to MemPool.
    """
    framework = _common.require("torch", "PyTorch")
    _backend.get().require_gpu("a MemPool holds GPU memory: use nccl.core.torch.empty here.")
    _device_id(framework, None)
    return framework.cuda.MemPool(_allocator(framework), **options)


@functools.cache  # some releases of torch leave it to us to keep it alive
def _allocator(torch: Any) -> Any:
    return torch._C._cuda_customAllocator(*pool_functions())


def resolve_tensor(tensor: Any) -> tuple[int, int, NcclDataType, int]:
    """A tensor's ``(ptr, count, dtype, device_id)``, if the collectives would accept it."""
    if not isinstance(tensor, _common.require("torch", "PyTorch").Tensor):
        raise NcclInvalid(f"tensor must be a torch.Tensor, not {type(tensor).__name__}")
    return _common.resolve(tensor)
