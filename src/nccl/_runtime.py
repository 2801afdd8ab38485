"""The few calls into the GPU runtime that need no hip-python.

They go to the very HIP runtime that the loaded RCCL uses. NVIDIA's NCCL has none, and there the
CUDA runtime serves: its functions have the same signatures and status codes under another prefix.
All of them release the GIL.
"""

from __future__ import annotations

import ctypes
from collections.abc import Iterable, Iterator
from contextlib import contextmanager, suppress
from ctypes import byref, c_char_p, c_int, c_size_t, c_uint, c_void_p
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple

from nccl import _library
from nccl._errors import HIPError, NotSupportedError

MemoryKind = Literal["pageable", "pinned", "device", "managed"]

INVALID_VALUE = 1
NO_DEVICE = 100
NOT_READY = 600
EVENT_DISABLE_TIMING = 2
_NO_DRIVER = 35
_DESTROYED = 709
_MEMCPY_DEFAULT = 4
_RELAXED_CAPTURE = 2
_REPLACE = 1  # hipStreamSetCaptureDependencies
_MEMORY_KINDS: dict[int, MemoryKind] = {0: "pageable", 1: "pinned", 3: "managed"}
# hipDeviceProp_tR0600 has had this layout since ROCm 6.0: the suffix names the layout.
_PROPERTIES_SIZE = 1472
_UUID_OFFSET, _CAPABILITY_OFFSET, _ARCHITECTURE_OFFSET = 256, 360, 1160
_CUDA_RUNTIMES = ("libcudart.so.13", "libcudart.so.12", "/usr/local/cuda/lib64/libcudart.so")


@dataclass(frozen=True)
class DeviceFacts:
    name: str
    uuid: bytes
    major: int
    minor: int
    architecture: str


class Capture(NamedTuple):
    """A graph that a stream is capturing."""

    id: int
    graph: int
    last_nodes: list[int]  # which the stream's next work will follow


class _PointerAttributes(ctypes.Structure):
    _fields_ = (
        ("type", c_int),
        ("device", c_int),
        ("device_pointer", c_void_p),
        ("host_pointer", c_void_p),
        ("is_managed", c_int),  # HIP only
        ("spare", ctypes.c_char * 228),  # CUDA 13 writes reserved fields
    )


def hip_stream(handle: int) -> int:
    """A stream handle that is safe to give HIP.

    1 and 2 name CUDA's default streams, and HIP may take them for addresses. The null stream is
    ordered against both.
    """
    return 0 if handle in (1, 2) else handle


class Runtime:
    """One copy of the HIP runtime or, with the prefix ``cuda``, of the CUDA runtime."""

    def __init__(self, path: str, prefix: str = "hip") -> None:
        self._handle = ctypes.CDLL(path)
        self._prefix = prefix
        self.path = _library.path_of(ctypes.cast(self._function("GetDevice"), c_void_p).value or 0)
        # Also true of a HIP library that is layered on CUDA.
        self.nvidia = hasattr(self._handle, "cudaGetDevice")
        self._function("GetErrorString").restype = c_char_p

    def _function(self, name: str) -> Any:
        return getattr(self._handle, self._prefix + name)

    def address(self, name: str) -> int:
        """Where a function is, for compiled callers; 0 if the runtime lacks it."""
        function = getattr(self._handle, self._prefix + name, None)
        return ctypes.cast(function, c_void_p).value or 0  # pyright: ignore[reportArgumentType]

    def _call(self, name: str, *args: Any, accept: tuple[int, ...] = ()) -> int:
        return self.check(self._prefix + name, self._function(name)(*args), accept)

    def check(self, function: str, status: int, accept: tuple[int, ...] = ()) -> int:
        """Return ``status`` if it is success or in ``accept``, and otherwise raise HIPError."""
        if status:
            # The runtime keeps a failure until asked, and torch would blame its next kernel.
            self._function("GetLastError")()
            if status not in accept:
                text = self._function("GetErrorString")(status).decode(errors="replace")
                raise HIPError(status, f"{function} failed with error {status}: {text}")
        return status

    def _stream(self, handle: int) -> int:
        return hip_stream(handle) if self._prefix == "hip" else handle

    def device_count(self) -> int:
        count = c_int()
        failed = self._call("GetDeviceCount", byref(count), accept=(NO_DEVICE, _NO_DRIVER))
        return 0 if failed else count.value

    def get_device(self) -> int:
        device = c_int()
        self._call("GetDevice", byref(device))
        return device.value

    def set_device(self, device: int) -> None:
        if c_int(device).value != device:  # ctypes would wrap it round to a valid one
            raise HIPError(INVALID_VALUE, f"there is no GPU {device}")
        self._call("SetDevice", c_int(device))

    def synchronize_device(self) -> None:
        self._call("DeviceSynchronize")

    def stream_done(self, stream: int) -> bool:
        return not self._call("StreamQuery", c_void_p(self._stream(stream)), accept=(NOT_READY,))

    def create_stream(self) -> int:
        """A stream that does not wait for the null stream. It lasts as long as the process."""
        stream = c_void_p()
        self._call("StreamCreateWithPriority", byref(stream), c_uint(1), c_int(0))
        return stream.value or 0

    def device_of(self, stream: int) -> int | None:
        """A stream's GPU, or None if it has been destroyed. Few of HIP's calls check that."""
        device = c_int()
        gone = self._call("StreamGetDevice", c_void_p(stream), byref(device), accept=(_DESTROYED,))
        return None if gone else device.value

    def order_streams(self, producer: int, consumer: int) -> None:
        producer, consumer = self._stream(producer), self._stream(consumer)
        if producer == consumer:
            return
        event = self.create_event()
        try:
            self.record_event(event, producer)
            self.wait_event(consumer, event)
        finally:
            self.destroy_event(event)

    def create_event(self) -> int:
        event = c_void_p()
        self._call("EventCreateWithFlags", byref(event), c_uint(EVENT_DISABLE_TIMING))
        return event.value or 0

    def record_event(self, event: int, stream: int) -> None:
        self._call("EventRecord", c_void_p(event), c_void_p(stream))

    def wait_event(self, stream: int, event: int) -> None:
        self._call("StreamWaitEvent", c_void_p(stream), c_void_p(event), c_uint(0))

    def destroy_event(self, event: int) -> None:
        self._call("EventDestroy", c_void_p(event))

    def synchronize(self, stream: int) -> None:
        self._call("StreamSynchronize", c_void_p(stream))

    def copy_on(self, stream: int, dst: int, src: int, size: int) -> None:
        """Queue a copy of bytes in any direction."""
        places = c_void_p(dst), c_void_p(src), c_size_t(size)
        self._call("MemcpyAsync", *places, c_int(_MEMCPY_DEFAULT), c_void_p(stream))

    def is_capturing(self, stream: int) -> bool:
        capturing = c_int()
        if stream:
            self._call("StreamIsCapturing", c_void_p(stream), byref(capturing))
        return bool(capturing.value)

    def fill_on(self, stream: int, dst: int, byte: int, size: int) -> None:
        self._call("MemsetAsync", c_void_p(dst), c_int(byte), c_size_t(size), c_void_p(stream))

    @property
    def _edge_data(self) -> tuple[None, ...]:
        """The argument that CUDA 13 has added to the functions on a graph's edges."""
        return () if self.address("StreamGetCaptureInfo_v2") else (None,)

    def capture_on(self, stream: int) -> Capture:
        status, number, graph, count = c_int(), ctypes.c_uint64(), c_void_p(), c_size_t()
        nodes = ctypes.POINTER(c_void_p)()
        answers = *map(byref, (status, number, graph, nodes)), *self._edge_data, byref(count)
        suffix = "" if self._edge_data else "_v2"
        self._call(f"StreamGetCaptureInfo{suffix}", c_void_p(stream), *answers)
        return Capture(number.value, graph.value or 0, nodes[: count.value] if count.value else [])

    def set_last_nodes(self, stream: int, nodes: list[int]) -> None:
        listed = (c_void_p * len(nodes))(*nodes), *self._edge_data, c_size_t(len(nodes))
        self._call("StreamUpdateCaptureDependencies", c_void_p(stream), *listed, _REPLACE)

    def add_edge(self, graph: int, earlier: int, later: int) -> None:
        self._change_edge("GraphAddDependencies", graph, earlier, later)

    def remove_edge(self, graph: int, earlier: int, later: int) -> None:
        self._change_edge("GraphRemoveDependencies", graph, earlier, later)

    def _change_edge(self, function: str, graph: int, *ends: int) -> None:
        nodes = (byref(c_void_p(end)) for end in ends)
        self._call(function, c_void_p(graph), *nodes, *self._edge_data, c_size_t(1))

    @contextmanager
    def relaxed_capture(self) -> Iterator[None]:
        """Let this thread allocate without spoiling a graph that is being captured."""
        mode = c_int(_RELAXED_CAPTURE)
        self._call("ThreadExchangeStreamCaptureMode", byref(mode))
        try:
            yield
        finally:
            self._call("ThreadExchangeStreamCaptureMode", byref(mode))

    def pointer_info(self, ptr: int) -> tuple[MemoryKind, int]:
        found = _PointerAttributes()
        # Some releases answer "invalid value" for memory that they do not know.
        if self._call("PointerGetAttributes", byref(found), c_void_p(ptr), accept=(INVALID_VALUE,)):
            return "pageable", -1
        if found.is_managed and self._prefix == "hip":
            return "managed", found.device
        kind = _MEMORY_KINDS.get(found.type, "device")
        return kind, -1 if kind == "pageable" else found.device

    def facts(self, device: int) -> DeviceFacts:
        properties = ctypes.create_string_buffer(_PROPERTIES_SIZE)
        self._call("GetDevicePropertiesR0600", properties, c_int(device))
        name, architecture = (
            properties.raw[start:].partition(b"\0")[0].decode(errors="replace")
            for start in (0, _ARCHITECTURE_OFFSET)
        )
        uuid = properties.raw[_UUID_OFFSET : _UUID_OFFSET + 16]
        major, minor = (c_int * 2).from_buffer(properties, _CAPABILITY_OFFSET)
        # The architecture comes with its features: "gfx942:sramecc+:xnack-".
        return DeviceFacts(name, uuid, major, minor, architecture.partition(":")[0])

    def architecture(self, device: int) -> str:
        if self.nvidia or not hasattr(self._handle, "hipGetDevicePropertiesR0600"):
            return ""
        return self.facts(device).architecture

    def memory(self) -> tuple[int, int]:
        """The current GPU's free and total bytes."""
        free, total = c_size_t(), c_size_t()
        self._call("MemGetInfo", byref(free), byref(total))
        return free.value, total.value

    def bus_id(self, device: int) -> str:
        """A GPU's PCI address, which is the same in every process; empty if unknown."""
        text = ctypes.create_string_buffer(32)
        with suppress(AttributeError, HIPError):
            self._call("DeviceGetPCIBusId", text, c_int(len(text)), c_int(device))
        return text.value.decode().lower()

    def malloc(self, size: int) -> int:
        ptr = c_void_p()
        self._call("Malloc", byref(ptr), c_size_t(size))
        return ptr.value or 0

    def malloc_pinned(self, size: int) -> int:
        ptr, name = c_void_p(), "HostMalloc" if self._prefix == "hip" else "HostAlloc"
        self._call(name, byref(ptr), c_size_t(size), c_uint(0))
        return ptr.value or 0

    def free(self, ptr: int) -> None:
        self._call("Free", c_void_p(ptr))

    def memcpy(self, dst: int, src: int, size: int) -> None:
        self._call("Memcpy", c_void_p(dst), c_void_p(src), c_size_t(size), c_int(_MEMCPY_DEFAULT))
        # A copy to the GPU may still be in flight, and non-blocking streams would not wait for it.
        self._call("StreamSynchronize", None)


def first_loadable(paths: Iterable[str], prefix: str) -> Runtime | None:
    """The first of these files that loads and is a runtime."""
    for path in paths:
        with suppress(OSError, AttributeError):
            return Runtime(path, prefix)
    return None


def hip_in_process() -> Runtime | None:
    """The HIP runtime that the loaded RCCL uses, or else one that the process already has."""
    library = _library.loaded()
    linked = library.address("hipGetDevice") if library else 0
    paths = [_library.path_of(linked)] if linked else _library.mapped("libamdhip64")
    return first_loadable(paths, "hip")


_found: Runtime | None = None


def find() -> Runtime | None:
    """The runtime that goes with the collectives library; None on the host backend."""
    global _found
    if _found is None and _library.load().backend != "host":
        _found = hip_in_process()
        # Only RCCL has an all-to-all with counts, and it must never be paired with CUDA.
        if _found is None and not any(
            map(_library.load().address, ("ncclAllToAllv", "ncclAlltoAllv"))
        ):
            _found = first_loadable([*_library.mapped("libcudart"), *_CUDA_RUNTIMES], "cuda")
    return _found


def require() -> Runtime:
    """The runtime that goes with the collectives library, or an error."""
    runtime = find()
    if runtime is None:
        raise NotSupportedError(
            f"no GPU runtime goes with {_library.load().path}; run `python -m nccl doctor`"
        )
    return runtime


def available() -> bool:
    """Whether the calls below can be made."""
    return find() is not None


def device_count() -> int:
    """The number of visible GPUs: 0 without a runtime, a driver or a GPU."""
    runtime = find()
    return runtime.device_count() if runtime else 0


def get_device() -> int:
    """This thread's current GPU."""
    return require().get_device()


def set_device(device: int) -> None:
    """Make a GPU current in this thread."""
    require().set_device(device)


def stream_done(stream: int) -> bool:
    """Whether all work on a stream has finished."""
    return require().stream_done(stream)


def order_streams(producer: int, consumer: int) -> None:
    """Make later work on ``consumer`` wait for the work now on ``producer``."""
    require().order_streams(producer, consumer)


def pointer_info(ptr: int) -> tuple[MemoryKind, int]:
    """The kind of memory at an address, and its GPU (-1 for pageable memory)."""
    return require().pointer_info(ptr)


def architecture(device: int) -> str:
    """A GPU's architecture, such as ``gfx942``; empty when unknown, and for NVIDIA's."""
    runtime = find()
    return runtime.architecture(device) if runtime else ""


def malloc(size: int) -> int:
    """Allocate bytes on the current GPU."""
    return require().malloc(size)


def free(ptr: int) -> None:
    """Release what `malloc` gave."""
    require().free(ptr)


def memcpy(dst: int, src: int, size: int) -> None:
    """Copy bytes in any direction, and wait until they have arrived."""
    require().memcpy(dst, src, size)
