"""The bias of a one-rank all-reduce, applied on the CPU for a library that drops it."""

from __future__ import annotations

from collections.abc import Callable
from typing import Any

import numpy as np

from nccl import _backend, _runtime
from nccl._errors import NcclInvalid
from nccl._waiting import expiry, wait_until
from nccl.bindings import DataType, RedOp
from nccl.core.typing import NcclDataType

_JOINS = {RedOp.Prod: np.multiply, RedOp.Max: np.fmax, RedOp.Min: np.fmin}


def applied_after(reduce: Callable[[int, int], None], call: Any) -> Callable[[int, int], None]:
    """`reduce`, which leaves its result in the call's receive buffer, and then the bias."""
    backend, link = _backend.get(), call.link
    runtime = _runtime.require()
    if runtime.is_capturing(call.stream):
        raise NcclInvalid(
            "this RCCL drops the bias on one rank, and a graph cannot capture the way round that: "
            "add the bias yourself."
        )
    bfloat16 = call.datatype == DataType.Bfloat16
    dtype = np.uint16 if bfloat16 else NcclDataType(call.datatype).numpy_dtype

    def download(address: int, stream: int) -> np.ndarray[Any, Any]:
        values = np.empty(call.count, dtype)
        runtime.copy_on(stream, values.ctypes.data, address, values.nbytes)
        runtime.synchronize(stream)
        return (values.astype(np.uint32) << 16).view(np.float32) if bfloat16 else values

    def apply(comm: int, stream: int) -> None:
        # First a wait that a timeout, an abort or Ctrl-C can end.
        if not wait_until(lambda: link.closed or runtime.stream_done(stream), link.limit):
            link.expire()
            raise expiry(link.limit, "the stream of a one-rank allreduce_with_bias")
        if link.closed:
            raise link.closed_error()
        reduce(comm, stream)
        with np.errstate(all="ignore"):
            join = _JOINS.get(call.op, np.add)
            result = join(download(call.recv, stream), download(call.extra, stream))
        if bfloat16:
            result = _to_bfloat16(result)
        runtime.copy_on(stream, call.recv, result.ctypes.data, result.nbytes)
        runtime.synchronize(stream)

    return lambda comm, stream: backend.on_device(link.device, lambda: apply(comm, stream))


def _to_bfloat16(values: np.ndarray[Any, Any]) -> np.ndarray[Any, Any]:
    """Rounded to nearest, ties to even. A NaN made from bfloat16 has no low bits to carry."""
    bits = values.view(np.uint32)
    return ((bits + 0x7FFF + (bits >> 16 & 1)) >> 16).astype(np.uint16)
