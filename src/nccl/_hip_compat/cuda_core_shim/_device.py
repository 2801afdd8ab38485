"""GPUs."""

from __future__ import annotations

import threading
from collections.abc import Mapping
from typing import Any

from nccl import _runtime

from . import _hip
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


class Device:
    """A GPU: the one numbered ``device_id``, or the current one.

    There is one instance for each thread and number. Making it does not make the GPU current.
    """

    _device_id: int

    def __new__(cls, device_id: int | Device | None = None) -> Device:
        if device_id is None:
            number = _hip.call("hipGetDevice")
        elif isinstance(device_id, Device):
            number = device_id.device_id
        else:
            number = _hip.unsigned(device_id, "device_id")
        instances: dict[int, Device] = vars(_this_thread).setdefault("devices", {})
        if number not in instances:
            count = _hip.call("hipGetDeviceCount")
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
    def default_stream(self) -> Stream:
        """This GPU's null stream, whose handle is 0."""
        return Stream._wrap(0, device_id=self._device_id)

    def set_current(self) -> None:
        """Make this the calling thread's current GPU."""
        _hip.call("hipSetDevice", self._device_id)

    def sync(self) -> None:
        """Wait for all work on this GPU. Other threads run meanwhile."""
        with _hip.on_device(self._device_id):
            _hip.runtime().synchronize_device()  # hip-python would hold the GIL

    def create_stream(self, obj: IsStreamType | None = None, options: Any = None) -> Stream:
        """Create a stream on this GPU, or borrow the stream object ``obj``.

        ``options`` may have ``nonblocking`` (by default the stream does not wait for the null
        stream) and ``priority`` (lower is more urgent).
        """
        if obj is not None:
            if options is not None:
                raise ValueError("pass obj to borrow a stream or options to create one, not both")
            return Stream._wrap(stream_handle(obj), device_id=self._device_id, source=obj)
        chosen = _read_options(options, nonblocking=True, priority=0)
        flags = _STREAM_NON_BLOCKING if chosen["nonblocking"] else 0
        with _hip.on_device(self._device_id):
            handle = _hip.call("hipStreamCreateWithPriority", flags, chosen["priority"])
        return Stream._wrap(int(handle), owned=True, device_id=self._device_id)

    def create_event(self, options: Any = None) -> Event:
        """Create an event on this GPU. ``options`` may have ``timing_enabled`` (off by default)."""
        timed = _read_options(options, timing_enabled=False)["timing_enabled"]
        with _hip.on_device(self._device_id):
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
