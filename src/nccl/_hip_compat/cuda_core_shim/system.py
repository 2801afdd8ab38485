"""Facts about the machine."""

from ._drivers import driver

__all__ = ["get_num_devices"]


def get_num_devices() -> int:
    """The number of visible GPUs. Without one it raises ``HIPError`` with ``status`` 100.

    With NCCL4PY_BACKEND=host it is the number of ranks that a launcher started, or else 1.
    """
    return driver().device_count()
