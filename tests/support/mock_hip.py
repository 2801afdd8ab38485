"""Steer and inspect the mock HIP, from a process whose NCCL_LIBRARY links it."""

import contextlib
import ctypes
import dataclasses
import functools
import os
import sys
import weakref
from types import SimpleNamespace

import numpy as np

from support import real_rccl

BUSY = 600


@functools.cache
def controls() -> ctypes.CDLL:
    """The mock, reached without going through the code under test."""
    return ctypes.CDLL(os.environ["NCCL_LIBRARY"])


def ask(question: str, handle: int) -> int:
    """The "Device", "Flags" or "Priority" of a stream or an event."""
    return getattr(controls(), f"standIn{question}Of")(ctypes.c_void_p(handle))


def current_device() -> int:
    device = ctypes.c_int()
    assert controls().hipGetDevice(ctypes.byref(device)) == 0
    return device.value


def new_stream(*, blocking: bool = True) -> int:
    """A blocking stream and the null stream wait for each other. torch's are not blocking."""
    stream = ctypes.c_void_p()
    assert controls().hipStreamCreateWithPriority(ctypes.byref(stream), int(not blocking), 0) == 0
    return stream.value


def is_busy(stream: int) -> bool:
    return controls().hipStreamQuery(ctypes.c_void_p(stream)) == BUSY


def finish_and_destroy(stream: int) -> None:
    assert controls().hipStreamSynchronize(ctypes.c_void_p(stream)) == 0
    assert controls().hipStreamDestroy(ctypes.c_void_p(stream)) == 0


@contextlib.contextmanager
def stuck(stream: int, status: int = BUSY):
    """Inside the block, the stream has work that does not finish, or else has failed."""
    controls().standInSetStatus(ctypes.c_void_p(stream), status)
    try:
        yield
    finally:
        controls().standInSetStatus(ctypes.c_void_p(stream), 0)


@contextlib.contextmanager
def kernels_held():
    """The real RCCL's kernels that start inside the block wait, as if for a peer.

    So does whatever is ordered after them, until the block ends, or they are waited for while
    their communicator's abort flag is up.
    """
    controls().standInHoldKernels(1)
    try:
        yield
    finally:
        controls().standInHoldKernels(0)


def hold_kernels() -> None:
    """From now on, as `kernels_held`. On any other library, calls wait for their peers anyway."""
    if real_rccl.selected():
        controls().standInHoldKernels(1)


@contextlib.contextmanager
def capturing(stream: int):
    """Inside the block, the stream says that it is capturing a graph."""
    controls().standInSetCapturing(ctypes.c_void_p(stream), 1)
    try:
        yield
    finally:
        controls().standInSetCapturing(ctypes.c_void_p(stream), 0)


def kernels_launched() -> int:
    return controls().standInKernels()


def gpu_array(values, *, device: int | None = 0, allocator: str = "hipMalloc") -> np.ndarray:
    """A copy of `values` in the mock's memory, which the CPU can read. It is never freed."""
    values, ptr, previous = np.asarray(values), ctypes.c_void_p(), current_device()
    assert controls().hipSetDevice(previous if device is None else device) == 0
    size = ctypes.c_size_t(values.nbytes or 1)
    assert getattr(controls(), allocator)(ctypes.byref(ptr), size, 0) == 0
    controls().hipSetDevice(previous)
    array = bytes_at(ptr.value, values.nbytes).view(values.dtype).reshape(values.shape)
    array[...] = values
    return array


def bytes_at(ptr: int, size: int) -> np.ndarray:
    return np.frombuffer((ctypes.c_char * size).from_address(ptr), np.uint8)


class MockArray:
    """An array on a mock GPU. It has NumPy's views, and the CUDA array interface."""

    def __init__(self, values: np.ndarray, base: "MockArray | None" = None) -> None:
        self.base = base
        if base is None:
            self.values = gpu_array(values, device=None)
            self.kernels_before = kernels_launched()
            address = ctypes.c_void_p(self.values.ctypes.data)
            weakref.finalize(self, controls().standInTakeBack, address)
        else:
            self.values, self.kernels_before = values, base.kernels_before
        self.shape, self.dtype, self.size = values.shape, values.dtype, values.size

    @property
    def __cuda_array_interface__(self) -> dict:
        return {**self.values.__array_interface__, "version": 3}

    @property
    def T(self) -> "MockArray":
        return self.transpose()

    def __getitem__(self, index) -> "MockArray":
        return MockArray(self.values[index], self)

    def reshape(self, *shape) -> "MockArray":
        return MockArray(self.values.reshape(*shape), self)

    def transpose(self, *axes) -> "MockArray":
        return MockArray(self.values.transpose(*axes), self)

    def view(self, dtype) -> "MockArray":
        return MockArray(self.values.view(dtype), self)

    def as_strided(self, shape, strides) -> "MockArray":
        steps = [self.dtype.itemsize * stride for stride in strides]
        return MockArray(np.lib.stride_tricks.as_strided(self.values, shape, steps), self)


def like_cupys(count: int) -> object:
    """Ones, in a stand-in for a CuPy array. A call on a `MockArray` would always get an event.

    It takes CuPy's place for the rest of the process.
    """
    from nccl.core._engine import frameworks

    def with_fields(*names: str) -> type:
        return dataclasses.make_dataclass("StandIn", names, slots=True, eq=False)

    pointer = with_fields("mem", "ptr", "device_id")
    array = with_fields("data", "dtype", "_c_contiguous", "size")
    null = SimpleNamespace(ptr=0)
    cuda = SimpleNamespace(MemoryPointer=pointer, get_current_stream=lambda *_: null)
    cupy = sys.modules["cupy"] = SimpleNamespace(ndarray=array, cuda=cuda)
    frameworks.cupy_of = lambda each: cupy if isinstance(each, array) else None
    values = gpu_array(np.ones(count, "f4"), device=None)
    memory = pointer(with_fields("size")(values.nbytes), values.ctypes.data, current_device())
    return array(memory, values.dtype, True, count)
