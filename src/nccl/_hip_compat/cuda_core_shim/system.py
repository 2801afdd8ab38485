"""Facts about the machine."""

from . import _hip

__all__ = ["get_num_devices"]


def get_num_devices() -> int:
    """The number of visible GPUs. Without one it raises ``HIPError`` with ``status`` 100."""
    return _hip.call("hipGetDeviceCount")
