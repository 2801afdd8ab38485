"""What the shim's objects stand on: HIP or, with NCCL4PY_BACKEND=host, the CPU."""

from __future__ import annotations

import ctypes
import functools
import itertools
import os
import threading
from collections.abc import Generator
from contextlib import contextmanager

from nccl import _backend, _runtime, _settings, bindings
from nccl._runtime import DeviceFacts

from . import _hip


class Hip:
    """GPUs. What `_runtime` has is not written again, and the rest is hip-python's."""

    on_gpu = True

    def __init__(self) -> None:
        _hip.hip_python()
        runtime = _hip.runtime()
        self.get_device, self.set_device = runtime.get_device, runtime.set_device
        self.facts, self.memory = runtime.facts, runtime.memory
        self.synchronize, self.stream_done = runtime.synchronize_device, runtime.stream_done
        self.malloc, self.free = runtime.malloc, runtime.free

    def device_count(self) -> int:
        return _hip.call("hipGetDeviceCount")  # which, unlike the runtime's, raises for none

    device_limit = device_count

    def create_stream(self, flags: int, priority: int) -> int:
        return int(_hip.call("hipStreamCreateWithPriority", flags, priority))

    def create_event(self, flags: int) -> int:
        return int(_hip.call("hipEventCreateWithFlags", flags))

    def destroy(self, kind: str, handle: int) -> None:
        _hip.call(f"hip{kind}Destroy", handle)

    def record(self, event: int, stream: int) -> None:
        _hip.call("hipEventRecord", event, _runtime.hip_stream(stream))

    def wait(self, stream: int, event: int) -> None:
        _hip.call("hipStreamWaitEvent", _runtime.hip_stream(stream), event, 0)

    def event_done(self, event: int) -> bool:
        (status,) = _hip.hip_python().hipEventQuery(event)
        return not _hip.runtime().check("hipEventQuery", int(status), (_runtime.NOT_READY,))

    def copy(self, dst: int, src: int, size: int) -> None:
        _hip.runtime().memcpy(dst, src, size)


class Host:
    """The CPU, under any device number. Work is done when its call returns, so nothing waits."""

    on_gpu = False

    def __init__(self) -> None:
        self._this_thread = threading.local()
        self._handles = itertools.count(16)  # above the handles of the default streams

    def device_count(self) -> int:
        """One for each rank of the job, since programs check that each rank has its own."""
        from nccl._launch import launchers

        placement = launchers.detect()
        return placement.nranks if placement else 1

    def device_limit(self) -> int:
        # Ranks that no launcher started, and so are not counted, take a device each too.
        return _backend.HostBackend.max_ranks or 0

    def get_device(self) -> int:
        return getattr(self._this_thread, "device", 0)

    def set_device(self, device: int) -> None:
        self._this_thread.device = device

    def facts(self, device: int) -> DeviceFacts:
        return DeviceFacts("CPU (nccl4py's host backend)", bytes(16), 0, 0, "")

    def memory(self) -> tuple[int, int]:
        page = os.sysconf("SC_PAGE_SIZE")
        return page * os.sysconf("SC_AVPHYS_PAGES"), page * os.sysconf("SC_PHYS_PAGES")

    def synchronize(self) -> None:
        pass

    def stream_done(self, stream: int) -> bool:
        return True

    def malloc(self, size: int) -> int:
        return bindings.mem_alloc(size)

    def free(self, ptr: int) -> None:
        bindings.mem_free(ptr)

    def create_stream(self, flags: int, priority: int) -> int:
        return next(self._handles)

    def create_event(self, flags: int) -> int:
        return next(self._handles)

    def destroy(self, kind: str, handle: int) -> None:
        pass

    def record(self, event: int, stream: int) -> None:
        pass

    def wait(self, stream: int, event: int) -> None:
        pass

    def event_done(self, event: int) -> bool:
        return True

    def copy(self, dst: int, src: int, size: int) -> None:
        ctypes.memmove(dst, src, size)


_host, _on_hip = Host(), functools.cache(Hip)


def on_host() -> bool:
    """Whether devices are the CPU. Only when asked for: programs look for a GPU with `Device()`."""
    asked = _settings.chosen_backend() == "host"
    return asked and not _backend.get().on_gpu  # the variable may have been set too late


def driver() -> Hip | Host:
    return _host if on_host() else _on_hip()


@contextmanager
def on_device(device_id: int | None) -> Generator[Hip | Host]:
    """Make a device, if one is given, current for the length of a block."""
    chosen = driver()
    previous = chosen.get_device()
    chosen.set_device(previous if device_id is None else device_id)
    try:
        yield chosen
    finally:
        chosen.set_device(previous)
