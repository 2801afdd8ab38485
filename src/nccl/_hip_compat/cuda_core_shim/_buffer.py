"""Blocks of memory, and where they come from."""

from __future__ import annotations

import abc
import os
import threading
import weakref
from typing import Any, SupportsIndex

from nccl._arrays import dlpack
from nccl.bindings._internal.native import export_dlpack

from . import _hip
from ._drivers import driver, on_device
from ._stream import Stream
from .typing import DevicePointerType


class MemoryResource(abc.ABC):
    """An allocator of `Buffer` objects."""

    @abc.abstractmethod
    def allocate(self, size: int, stream: Stream | None = None) -> Buffer:
        """Allocate ``size`` bytes."""

    @abc.abstractmethod
    def deallocate(self, ptr: DevicePointerType, size: int, stream: Stream | None = None) -> None:
        """Release what `allocate` gave. A Buffer calls this once, with ``stream`` by keyword."""

    @property
    @abc.abstractmethod
    def device_id(self) -> int:
        """The GPU that the memory is on, or -1 for host memory."""

    @property
    @abc.abstractmethod
    def is_device_accessible(self) -> bool:
        """Whether a GPU can use the memory."""

    @property
    @abc.abstractmethod
    def is_host_accessible(self) -> bool:
        """Whether the CPU can use the memory."""


class _PlainMemory(MemoryResource):
    """hipMalloc's memory on the current GPU, or the host backend's."""

    def __init__(self) -> None:
        self._driver = driver()
        self._device_id = self._driver.get_device()

    def allocate(self, size: SupportsIndex, stream: Stream | None = None) -> Buffer:
        size = _hip.unsigned(size, "size")
        with on_device(self._device_id):
            return Buffer.from_handle(self._driver.malloc(max(size, 1)), size, self)

    def deallocate(self, ptr: DevicePointerType, size: int, stream: Stream | None = None) -> None:
        self._driver.free(ptr or 0)

    @property
    def device_id(self) -> int:
        return self._device_id if self._driver.on_gpu else -1

    @property
    def is_device_accessible(self) -> bool:
        return self._driver.on_gpu

    @property
    def is_host_accessible(self) -> bool:
        return not self._driver.on_gpu


class _Allocation:
    """The memory behind a Buffer. Exports refer to this, so it can outlive the Buffer."""

    def __init__(self, ptr: int, size: int, resource: MemoryResource | None) -> None:
        self.ptr, self.size, self.resource = ptr, size, resource
        self.stream: Stream | None = None
        self.exports: weakref.WeakSet[_Export] = weakref.WeakSet()
        self._creator = os.getpid()

    def release(self) -> None:
        resource, self.resource = self.resource, None
        if resource is not None:
            resource.deallocate(self.ptr, self.size, stream=self.stream)

    def __del__(self, may_release: Any = _hip.may_release) -> None:
        if may_release(self._creator):
            self.release()


class _Export:
    """Held by a DLPack capsule, and then by the array made from it."""

    def __init__(self, allocation: _Allocation) -> None:
        self.allocation = allocation
        allocation.exports.add(self)


class Buffer:
    """A block of bytes. It exports itself through DLPack as a flat int8 array.

    Memory that has a memory resource is released when the Buffer has been closed or collected
    and no array made from it is left.
    """

    _allocation: _Allocation | None
    _size: int
    _resource: MemoryResource | None
    _lock: Any

    def __new__(cls, *args: object, **kwargs: object) -> Any:
        raise RuntimeError(
            "Buffer has no constructor: use nccl.core.mem_alloc(), Buffer.allocate() "
            "or Buffer.from_handle()"
        )

    @classmethod
    def from_handle(
        cls, ptr: DevicePointerType, size: int, mr: MemoryResource | None = None
    ) -> Buffer:
        """Wrap ``size`` bytes at ``ptr``. With ``mr`` the Buffer owns them; without, it borrows."""
        address = 0 if ptr is None else _hip.address(ptr, "ptr")
        size = _hip.unsigned(size, "size")
        if size and not address:
            raise ValueError(f"ptr is null, but size is {size}")
        self = object.__new__(cls)
        self._allocation = _Allocation(address, size, mr)
        self._size, self._resource = size, mr
        self._lock = threading.RLock()
        return self

    @classmethod
    def allocate(cls, size: SupportsIndex, stream: Stream | None = None) -> Buffer:
        """Allocate ``size`` bytes on the current GPU. They are ready for any stream at once."""
        return _PlainMemory().allocate(size)

    @property
    def handle(self) -> int:
        """The address; 0 once closed."""
        allocation = self._allocation
        return allocation.ptr if allocation else 0

    @property
    def size(self) -> int:
        """The length in bytes."""
        return self._size

    @property
    def memory_resource(self) -> MemoryResource | None:
        """What releases the memory; None if it is borrowed."""
        return self._resource

    @property
    def device_id(self) -> int:
        """The GPU that the memory is on, or -1 for host memory."""
        if self._resource is not None:
            return self._resource.device_id
        kind, device_id = self._ask_runtime()
        return -1 if kind == "pinned" else device_id

    @property
    def is_device_accessible(self) -> bool:
        """Whether a GPU can use the memory."""
        if self._resource is not None:
            return self._resource.is_device_accessible
        return self._ask_runtime()[0] != "pageable"

    @property
    def is_host_accessible(self) -> bool:
        """Whether the CPU can use the memory."""
        if self._resource is not None:
            return self._resource.is_host_accessible
        return self._ask_runtime()[0] != "device"

    def _ask_runtime(self) -> tuple[str, int]:
        return _hip.pointer_info(self._open().ptr)

    def _open(self) -> _Allocation:
        allocation = self._allocation
        if allocation is None:
            raise BufferError("this Buffer has been closed; allocate a new one")
        return allocation

    def copy_from(self, src: Buffer, *, stream: Stream) -> None:
        """Wait for ``stream``, then copy ``src``, which has this size, and wait for that too."""
        if src.size != self._size:
            raise ValueError(f"the sizes differ: {src.size} bytes cannot fill {self._size}")
        target, source, chosen = self._open(), src._open(), driver()
        if not (chosen.on_gpu or (self.is_host_accessible and src.is_host_accessible)):
            raise BufferError("with NCCL4PY_BACKEND=host, GPU memory cannot be copied")
        stream.sync()
        chosen.copy(target.ptr, source.ptr, self._size)

    def copy_to(self, dst: Buffer | None = None, *, stream: Stream) -> Buffer:
        """`copy_from` the other way, into ``dst`` or a new Buffer of the same memory resource."""
        if dst is None:
            if self._resource is None:
                raise ValueError("this Buffer has no memory resource to allocate from: pass dst")
            dst = self._resource.allocate(self._size, stream=stream)
        dst.copy_from(self, stream=stream)
        return dst

    def close(self, stream: Stream | None = None) -> None:
        """Release the memory: now, or when the last array made from it goes. May be repeated."""
        with self._lock:
            allocation, self._allocation = self._allocation, None
        if allocation is not None:
            allocation.stream = stream
            if not allocation.exports:
                allocation.release()

    def __dlpack_device__(self) -> tuple[int, int]:
        if not self.is_device_accessible:
            return dlpack.CPU, 0
        nvidia, device_id = _hip.on_nvidia(), self.device_id
        if device_id < 0:
            return dlpack.CUDA_HOST if nvidia else dlpack.ROCM_HOST, 0
        return dlpack.CUDA if nvidia else dlpack.ROCM, device_id

    def __dlpack__(
        self,
        *,
        stream: object = None,
        max_version: tuple[int, int] | None = None,
        dl_device: tuple[int, int] | None = None,
        copy: bool | None = None,
    ) -> object:
        # A Buffer does not know what work uses it, so there is nothing to order `stream` after.
        device = self.__dlpack_device__()
        dlpack.check_export("a Buffer", device, dl_device, copy)
        with self._lock:
            export = _Export(self._open())
        versioned = max_version is not None and max_version[0] >= 1
        return export_dlpack(export, export.allocation.ptr, self._size, *device, versioned)

    def __reduce__(self) -> Any:
        raise TypeError("a Buffer cannot be pickled or copied: its address belongs to one owner")

    def __repr__(self) -> str:
        state = f"handle={self.handle:#x}" if self._allocation else "closed"
        return f"<Buffer {state} size={self._size}>"
