"""Bytes of our own, in memory that a communicator can reach."""

from __future__ import annotations

from functools import partial
from types import SimpleNamespace
from typing import Any, Protocol

import numpy as np

from nccl import _backend, _runtime
from nccl.core._engine.freeing import free_with

_SMALLEST = 2**16
# Freeing GPU memory waits for the whole GPU, so a stage up to this size is kept for the next use.
_LARGEST_KEPT = 2**24


class HostStage:
    def __init__(self, size: int) -> None:
        self.size = size
        self._bytes = np.zeros(size, np.uint8)
        self.ptr: int = self._bytes.ctypes.data

    def part(self, start: int, stop: int, dtype: Any = np.uint8) -> Any:
        """Some of the bytes, as a buffer for a collective."""
        return self._bytes[start:stop].view(dtype)

    def write(self, start: int, data: bytes) -> None:
        self._bytes[start : start + len(data)] = np.frombuffer(data, np.uint8)

    def read(self, start: int, stop: int) -> bytes:
        return self._bytes[start:stop].tobytes()


class GpuStage:
    """Its copies wait for the null stream, beyond any timeout: see that stream finish first."""

    def __init__(self, size: int, device: int) -> None:
        self.size, self._device = size, device
        self.ptr = _backend.get().on_device(device, lambda: _runtime.malloc(size))
        free_with(self, device, partial(_runtime.free, self.ptr))

    def part(self, start: int, stop: int, dtype: Any = np.uint8) -> Any:
        data, kind = (self.ptr + start, False), np.dtype(dtype)
        shape = ((stop - start) // kind.itemsize,)
        interface = {"version": 3, "shape": shape, "typestr": kind.str, "data": data}
        return SimpleNamespace(__cuda_array_interface__=interface, stage=self)

    def write(self, start: int, data: bytes) -> None:
        source = np.frombuffer(data, np.uint8)
        self._copy(self.ptr + start, source.ctypes.data, len(data))

    def read(self, start: int, stop: int) -> bytes:
        target = np.empty(stop - start, np.uint8)
        self._copy(target.ctypes.data, self.ptr + start, stop - start)
        return target.tobytes()

    def _copy(self, target: int, source: int, size: int) -> None:
        _backend.get().on_device(self._device, lambda: _runtime.memcpy(target, source, size))


class KeepsStages(Protocol):
    @property
    def device(self) -> int: ...

    @property
    def stages(self) -> dict[str, Any]: ...


def stage(handle: KeepsStages, use: str, size: int) -> HostStage | GpuStage:
    """At least `size` bytes, which are the same at the handle's next `use` if they suffice."""
    found = handle.stages.get(use)
    if found is None or found.size < size:
        size = max(size, _SMALLEST) if size > _LARGEST_KEPT // 2 else max(2 * size, _SMALLEST)
        found = HostStage(size) if handle.device < 0 else GpuStage(size, handle.device)
        if size <= _LARGEST_KEPT:
            handle.stages[use] = found
    return found
