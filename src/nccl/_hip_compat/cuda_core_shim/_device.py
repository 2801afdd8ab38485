"""GPUs."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any, NamedTuple, SupportsIndex

from nccl import _runtime

from . import _hip
from ._buffer import Buffer
from ._drivers import driver, on_device
from ._stream import Event, Stream, stream_handle
from .typing import IsStreamType

_STREAM_NON_BLOCKING = 1

_this_thread = threading.local()


def _read_options(options: Any, **defaults: Any) -> dict[str, Any]:
    """Lay a dict of options, or an object with them as attributes, over the defaults."""
    if options is None:
        return defaults
    if not isinstance(options, Mapping):
        options = {name: getattr(options, name) for name in defaults if hasattr(options, name)}
        if not options:
            raise TypeError(f"options must be a dict with any of {', '.join(defaults)}")
    for name, value in options.items():
        if name not in defaults:
            raise TypeError(f"the HIP shim has no option {name!r}, only {', '.join(defaults)}")
        if value is not None:
            defaults[name] = value
    return defaults


class ComputeCapability(NamedTuple):
    """A GPU's generation: (9, 4) for gfx942."""

    major: int
    minor: int


class MemoryInfo(NamedTuple):
    """A GPU's memory, in bytes."""

    free: int
    total: int
    used: int


class SystemDevice:
    """What `Device.to_system_device` gives. It asks HIP, where NVIDIA's asks NVML."""

    def __init__(self, device: Device) -> None:
        self.index, self.name, self.uuid = device.device_id, device.name, device.uuid

    @property
    def memory_info(self) -> MemoryInfo:
        """The GPU's memory now."""
        with on_device(self.index) as chosen:
            free, total = chosen.memory()
        return MemoryInfo(free, total, total - free)


class Device:
    """A GPU: the one numbered ``device_id``, or the current one.

    There is one instance for each thread and number. Making it does not make the GPU current.
    """

    _device_id: int

    def __new__(cls, device_id: SupportsIndex | Device | None = None) -> Device:
        if device_id is None:
            number = driver().get_device()
        elif isinstance(device_id, Device):
            number = device_id.device_id
        else:
            number = _hip.unsigned(device_id, "device_id")
        instances: dict[int, Device] = vars(_this_thread).setdefault("devices", {})
        if number not in instances:
            count = driver().device_limit()
            if number >= count:
                raise ValueError(f"device_id must be from 0 to {count - 1}, not {number}")
            instances[number] = super().__new__(cls)
            instances[number]._device_id = number
        return instances[number]

    @property
    def device_id(self) -> int:
        """The GPU's number among the visible ones."""
        return self._device_id

    @property
    def name(self) -> str:
        """The product's name."""
        return driver().facts(self._device_id).name

    @property
    def uuid(self) -> str:
        """The GPU's identifier, as ROCR_VISIBLE_DEVICES takes it."""
        raw = driver().facts(self._device_id).uuid
        return f"GPU-{raw.decode() if raw.isalnum() else raw.hex()}"  # ROCm's is text already

    @property
    def compute_capability(self) -> ComputeCapability:
        """The GPU's generation. AMD's numbers say nothing of NVIDIA's features."""
        facts = driver().facts(self._device_id)
        return ComputeCapability(facts.major, facts.minor)

    def to_system_device(self) -> SystemDevice:
        """An object with the GPU's ``memory_info``, ``name``, ``uuid`` and ``index``."""
        return SystemDevice(self)

    @property
    def default_stream(self) -> Stream:
        """This GPU's null stream, whose handle is 0."""
        return Stream._wrap(0, device_id=self._device_id)

    def set_current(self) -> None:
        """Make this the calling thread's current GPU."""
        driver().set_device(self._device_id)

    def sync(self) -> None:
        """Wait for all work on this GPU. Other threads run meanwhile."""
        with on_device(self._device_id) as chosen:
            chosen.synchronize()

    def allocate(self, size: SupportsIndex, stream: Stream | None = None) -> Buffer:
        """Allocate ``size`` bytes on this GPU. They are ready for any stream at once."""
        with on_device(self._device_id):
            return Buffer.allocate(size)

    def create_stream(self, obj: IsStreamType | None = None, options: Any = None) -> Stream:
        """Create a stream on this GPU, or borrow the stream object ``obj``.

        ``options`` may have ``nonblocking`` (by default the stream does not wait for the null
        stream) and ``priority`` (lower is more urgent).
        """
        if obj is not None:
            if options is not None:
                raise ValueError("pass obj to borrow a stream or options to create one, not both")
            return Stream._wrap(stream_handle(obj), device_id=self._device_id, source=obj)
        wanted = _read_options(options, nonblocking=True, priority=0)
        flags = _STREAM_NON_BLOCKING if wanted["nonblocking"] else 0
        with on_device(self._device_id) as chosen:
            handle = chosen.create_stream(flags, wanted["priority"])
        return Stream._wrap(handle, owned=True, device_id=self._device_id)

    def create_event(self, options: Any = None) -> Event:
        """Create an event on this GPU. ``options`` may have ``timing_enabled`` (off by default)."""
        timed = _read_options(options, timing_enabled=False)["timing_enabled"]
        with on_device(self._device_id):
            return Event._create(0 if timed else _runtime.EVENT_DISABLE_TIMING)

    def __int__(self) -> int:
        return self._device_id

    def __eq__(self, other: object) -> bool:
        return self._device_id == other._device_id if isinstance(other, Device) else NotImplemented

    def __hash__(self) -> int:
        return hash((Device, self._device_id))

    def __reduce__(self) -> tuple[Any, ...]:
        return Device, (self._device_id,)

    def __repr__(self) -> str:
        return f"<Device {self._device_id}>"
