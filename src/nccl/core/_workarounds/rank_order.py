"""Reductions that repeat: the library only moves the data, and it is combined in rank order.

The library's own order depends on a call's size and on the algorithm that it picks. Here the
arithmetic is the host backend's, done by torch or CuPy, or else on the CPU.
"""

from __future__ import annotations

import itertools
from collections.abc import Callable

from nccl import _backend
from nccl._errors import NcclInvalid
from nccl.bindings import DataType, RedOp
from nccl.bindings._internal import calls
from nccl.core._engine.engine import Request, TwoPartCall
from nccl.core._workarounds import arithmetic

_KINDS = ("allreduce", "reduce", "reduce_scatter", "reduce_scatterv")
_FP8 = (DataType.Float8e4m3, DataType.Float8e5m2)
# Up to this many bytes from all ranks together, one exchange is quicker than two.
_LARGEST_GATHERED = 2**20


def reroute(call: Request, at_once: bool) -> TwoPartCall | None:
    """How to make a reduction, or None if the library's own result repeats.

    `at_once` says that the call cannot have a second exchange, as in a group.
    """
    floating = call.datatype in (*arithmetic.FLOATS, *_FP8)
    if not floating or call.handle.nranks == 1 or not (call.count or any(call.send_counts)):
        return None
    for unfit, what, remedy in [
        (call.datatype in _FP8, "fp8", "reduce it as bfloat16"),
        (call.op > RedOp.Avg, "a pre-multiplied sum", "scale sendbuf yourself, and use SUM"),
        (call.bias, "allreduce_with_bias", "call allreduce, and add the bias yourself"),
        (call.record.kind not in _KINDS, call.record.kind, "use another call"),
    ]:
        if unfit:
            raise NcclInvalid(f"on a GPU, {what} cannot be made reproducible: {remedy}.")
    return _Reduction(call, at_once)


class _Reduction(TwoPartCall):
    """Each rank combines a block of all ranks' inputs, and then sends it to those that need it."""

    def __init__(self, call: Request, at_once: bool) -> None:
        handle, kind = call.handle, call.record.kind
        self._call, self._size, self._ranks = call, call.element.part_size, range(handle.nranks)
        self._scatters = kind.startswith("reduce_scatter")
        self._receivers = self._ranks if call.record.root is None else [call.record.root]
        counts = call.send_counts or [call.count] * (handle.nranks if self._scatters else 1)
        self._total = sum(counts)
        self._gathers = at_once or self._total * self._size * handle.nranks <= _LARGEST_GATHERED
        self.by_sends = not self._gathers
        if not self._scatters:
            share = -(-self._total // (16 * handle.nranks)) * 16  # which keeps blocks aligned
            counts = [max(0, min(share, self._total - rank * share)) for rank in self._ranks]
        self._blocks = list(zip(itertools.accumulate(counts, initial=0), counts, strict=False))
        self._row = self._total if self._gathers else counts[handle.rank]
        self._rows = arithmetic.Rows(handle, call.stream, self._row, DataType(call.datatype))

    def __call__(self, comm: int, stream: int) -> None:
        call, rows, step = self._call, self._rows.ptr, self._row * self._size
        if self._gathers:
            return calls.all_gather(call.send, rows, self._total, call.datatype, comm, stream)

        def exchange() -> None:
            for peer, (start, count) in enumerate(self._blocks):
                self._move(calls.send, call.send + start * self._size, count, peer, comm)
                self._move(calls.recv, rows + peer * step, self._row, peer, comm)

        _grouped(exchange)

    def after_launch(self) -> None:
        handle = self._call.handle
        _backend.get().on_device(handle.device, self._finish)

    def _finish(self) -> None:
        call, handle, rows = self._call, self._call.handle, self._rows
        start, count = self._blocks[handle.rank] if self._scatters else (0, self._row)
        if self._scatters or self._gathers:
            if handle.rank in self._receivers:
                rows.combine(start if self._gathers else 0, count, call.op, call.recv)
        else:
            rows.combine(0, count, call.op, rows.ptr)
            _grouped(self._share)
        rows.release()

    def _share(self) -> None:
        call, comm = self._call, self._call.handle.ptr
        for peer in self._receivers:
            self._move(calls.send, self._rows.ptr, self._row, peer, comm)
        if call.handle.rank in self._receivers:
            for peer, (start, count) in enumerate(self._blocks):
                self._move(calls.recv, call.recv + start * self._size, count, peer, comm)

    def _move(
        self, way: Callable[..., None], address: int, count: int, peer: int, comm: int
    ) -> None:
        if count:
            way(address, count, self._call.datatype, peer, comm, self._call.stream)


def _grouped(function: Callable[[], None]) -> None:
    calls.group_start()
    try:
        function()
    finally:
        calls.group_end()
