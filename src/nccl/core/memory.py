"""Memory from the collectives library's own allocator, which suits registration."""

from __future__ import annotations

import threading
from typing import Any, SupportsIndex

from nccl import _backend, _runtime, bindings
from nccl._errors import NcclInvalid, WrongType, WrongValue
from nccl._hip_compat.cuda_core_shim import (
    Buffer,
    Device,
    DevicePointerType,
    MemoryResource,
    Stream,
    _drivers,
)
from nccl._integers import SIZE_MAX, integer
from nccl.core.cuda import CudaDeviceContext, get_device_id

__all__ = ["NcclMemoryResource", "get_memory_resource", "mem_alloc", "mem_free"]

_this_thread = threading.local()


class NcclMemoryResource(MemoryResource):
    """Allocates with ``ncclMemAlloc``: on the GPU ``device_id``, or on the host backend in RAM."""

    def __init__(self, device_id: int) -> None:
        self._device_id = get_device_id(device_id)
        self._on_host = not _backend.get().on_gpu
        if _runtime.available() and self._device_id >= (count := _runtime.device_count()):
            raise WrongValue(f"there is no GPU {self._device_id}: this process sees {count}")

    @property
    def device(self) -> Device:
        """The GPU that the memory is on."""
        if self._on_host and not _drivers.on_host():
            raise NcclInvalid(
                "the host backend has no GPU: its memory is the CPU's. With "
                "NCCL4PY_BACKEND=host, a Device stands for the CPU."
            )
        return Device(self._device_id)

    def allocate(self, size: SupportsIndex, stream: Stream | None = None) -> Buffer:
        """Allocate ``size`` bytes. They are ready for any stream at once."""
        nbytes = integer("size", size, 0, SIZE_MAX, bools=False)
        with CudaDeviceContext(self._device_id):
            ptr = bindings.mem_alloc(max(nbytes, 1))  # libraries disagree about 0 bytes
        return Buffer.from_handle(ptr, nbytes, self)

    def deallocate(self, ptr: DevicePointerType, size: int, stream: Stream | None = None) -> None:
        """Release what `allocate` gave. A Buffer calls this itself."""
        with CudaDeviceContext(self._device_id):
            bindings.mem_free(ptr or 0)

    @property
    def device_id(self) -> int:
        """The GPU's number, or -1 on the host backend."""
        return -1 if self._on_host else self._device_id

    @property
    def is_device_accessible(self) -> bool:
        """True, except on the host backend."""
        return not self._on_host

    @property
    def is_host_accessible(self) -> bool:
        """True only on the host backend."""
        return self._on_host


def get_memory_resource(device_id: int) -> NcclMemoryResource:
    """This thread's memory resource for a GPU."""
    device_id = get_device_id(device_id)
    resources: dict[int, NcclMemoryResource] = vars(_this_thread).setdefault("resources", {})
    if device_id not in resources:
        resources[device_id] = NcclMemoryResource(device_id)
    return resources[device_id]


def mem_alloc(size: SupportsIndex, device: Any = None) -> Buffer:
    """Allocate ``size`` bytes on ``device`` or the current GPU; on the host backend, in RAM.

    The memory is released when the Buffer has been freed or collected and no array made from it,
    as by ``torch.from_dlpack``, is left.
    """
    return get_memory_resource(device).allocate(size)


def mem_free(buf: Buffer) -> None:
    """Close a Buffer from `mem_alloc`. Doing so again does nothing."""
    if not isinstance(buf, Buffer):
        raise WrongType(f"buf must be a Buffer from mem_alloc, not {type(buf).__name__}")
    buf.close()
