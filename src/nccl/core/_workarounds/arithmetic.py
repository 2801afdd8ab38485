"""Combining rows of GPU memory in their order, with the bits that the host backend would give."""

from __future__ import annotations

import contextlib
import sys
from collections.abc import Iterator
from types import SimpleNamespace
from typing import Any

import numpy as np

from nccl import _runtime
from nccl._errors import NcclInvalid
from nccl.bindings import DataType, RedOp
from nccl.core._engine import elements
from nccl.core._engine.engine import HandleBase
from nccl.core._engine.host_copies import Spares

#: By the library's type, the name of its own and the NumPy dtype that holds its bits.
FLOATS = {
    DataType.Float16: ("float16", np.dtype("f2")),
    DataType.Bfloat16: ("bfloat16", np.dtype("u2")),
    DataType.Float32: ("float32", np.dtype("f4")),
    DataType.Float64: ("float64", np.dtype("f8")),
}


class Rows:
    """GPU memory with a row of `length` elements for each rank, for use on `stream`."""

    def __init__(self, handle: HandleBase, stream: int, length: int, datatype: DataType) -> None:
        self._handle, self._stream, self._length = handle, stream, length
        self._name, self._stored = FLOATS[datatype]
        self._nbytes = handle.nranks * length * self._stored.itemsize
        torch = sys.modules.get("torch")
        self._torch: Any = torch if torch and torch.cuda.is_available() else None
        self._cupy: Any = None if self._torch else sys.modules.get("cupy")
        self._captured = _runtime.require().is_capturing(stream)
        self._memory: Any
        if self._captured and not self._torch:
            # CuPy's pool would hand out the memory of its temporaries while the graph lives.
            raise NcclInvalid(
                "a graph can capture a reproducible reduction only with torch imported."
            )
        with self._on_stream():
            if self._torch:
                self._memory = self._torch.empty(
                    self._nbytes, dtype=self._torch.uint8, device="cuda"
                )
                self.ptr: int = self._memory.data_ptr()
            elif self._cupy:
                self._memory = self._cupy.cuda.alloc(self._nbytes)
                self.ptr = self._memory.ptr
            else:
                self._memory = self._spares().take(self._nbytes)
                self.ptr = self._memory.ptr

    def _spares(self) -> Spares:
        return self._handle.stages.setdefault("rows", Spares(self._handle.device))

    @contextlib.contextmanager
    def _on_stream(self) -> Iterator[None]:
        device, stream = self._handle.device, self._stream
        if self._torch:
            cuda = self._torch.cuda
            own = cuda.ExternalStream(stream, device) if stream else cuda.default_stream(device)
            with cuda.device(device), cuda.stream(own), self._torch.no_grad():
                yield
        elif self._cupy:
            cuda = self._cupy.cuda
            with cuda.Device(device), _cupy_stream(cuda, stream):
                yield
        else:
            with np.errstate(all="ignore"):
                yield

    def combine(self, start: int, count: int, op: int, target: int) -> None:
        """Reduce `count` columns from `start`, and put the result at `target`."""
        if not count:
            return
        with self._on_stream():
            if self._torch:
                self._by_torch(start, count, op, target)
            elif self._cupy:
                self._by_cupy(start, count, op, target)
            else:
                self._by_numpy(start, count, op, target)

    def release(self) -> None:
        """Once all that uses the rows is on the stream, which their next user will follow."""
        if not (self._torch or self._cupy):
            self._spares().give_back(self._memory)
        self._memory = None

    def _by_torch(self, start: int, count: int, op: int, target: int) -> None:
        torch, dtype = self._torch, getattr(self._torch, self._name)
        first, *rest = self._memory.view(dtype).view(-1, self._length)[:, start : start + count]
        total = first.to(torch.promote_types(dtype, torch.float32))
        total = _fold(torch, total, rest, op)
        if op == RedOp.Avg:  # by a tensor: torch would multiply by a number's reciprocal
            total /= torch.full_like(total[:1], len(rest) + 1)
        place = _bytes_at(target, count * self._stored.itemsize)
        torch.as_tensor(place, device=total.device).view(dtype).copy_(total)

    def _by_cupy(self, start: int, count: int, op: int, target: int) -> None:
        cupy = self._cupy
        rows = cupy.ndarray((self._handle.nranks, self._length), self._stored, self._memory)
        result = self._reduced(cupy, rows[:, start : start + count], op)
        _runtime.require().copy_on(self._stream, target, result.data.ptr, result.nbytes)

    def _by_numpy(self, start: int, count: int, op: int, target: int) -> None:
        handle, runtime, stream = self._handle, _runtime.require(), self._stream

        def arrived() -> bool:  # a wait that a timeout, an abort or Ctrl-C can end
            return handle.closed or runtime.stream_done(stream)

        handle.wait(arrived, "the data of a reproducible reduction")
        if handle.closed:
            raise handle.closed_error()
        rows = np.empty((handle.nranks, self._length), self._stored)
        runtime.copy_on(stream, rows.ctypes.data, self.ptr, rows.nbytes)
        runtime.synchronize(stream)
        result = self._reduced(np, rows[:, start : start + count], op)
        runtime.copy_on(stream, target, result.ctypes.data, result.nbytes)
        runtime.synchronize(stream)

    def _reduced(self, xp: Any, rows: Any, op: int) -> Any:
        """For NumPy and CuPy, which have no bfloat16."""

        def widened(row: Any) -> Any:
            if self._name == "bfloat16":
                return (row.astype("u4") << 16).view("f4")
            return row.astype(np.promote_types(self._stored, "f4"))

        total = _fold(xp, widened(rows[0]), map(widened, rows[1:]), op)
        if op == RedOp.Avg:
            total /= total.dtype.type(len(rows))
        if self._name == "bfloat16":
            return elements.to_bfloat16(xp.where(total != total, np.float32("nan"), total))
        return total.astype(self._stored)


def _fold(xp: Any, total: Any, rows: Any, op: int) -> Any:
    for row in rows:
        if op == RedOp.Prod:
            total *= row
        elif op in (RedOp.Max, RedOp.Min):  # a NaN wins, and of two zeros the later
            wins = total > row if op == RedOp.Max else total < row
            total = xp.where(wins | (total != total), total, row)
        else:
            total += row
    return total


def _bytes_at(address: int, size: int) -> object:
    interface = {"version": 2, "shape": (size,), "typestr": "|u1", "data": (address, False)}
    return SimpleNamespace(__cuda_array_interface__=interface)


def _cupy_stream(cuda: Any, stream: int) -> Any:
    if not stream:
        return cuda.Stream.null
    if not hasattr(cuda.Stream, "from_external"):  # before CuPy 14
        return cuda.ExternalStream(stream)
    return cuda.Stream.from_external(SimpleNamespace(__cuda_stream__=lambda: (0, stream)))
