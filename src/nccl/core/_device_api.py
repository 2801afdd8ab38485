"""The names of NCCL's device-side API, which is not supported.

They exist so that a program which only mentions them still imports, and raise when used.
"""

from __future__ import annotations

from collections.abc import Callable
from typing import Any, NoReturn


def unsupported_method(name: str) -> Callable[..., NoReturn]:
    def refuse(*args: Any, **kwargs: Any) -> NoReturn:
        """Part of the device-side API, which is not supported: raises NotImplementedError."""
        raise NotImplementedError(
            f"{name} belongs to NCCL's device-side API, which nccl4py for ROCm does not support: "
            "use the communicator's collectives."
        )

    refuse.__name__ = refuse.__qualname__ = name
    return refuse


def __getattr__(name: str) -> type:
    if name.startswith("_"):  # nccl.core lists the others
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    refuse = unsupported_method(name)
    return type(name, (), {"__init__": refuse, "__doc__": refuse.__doc__})
