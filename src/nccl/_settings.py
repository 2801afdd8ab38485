"""The environment variables that change what the package does, and the one parser for them.

Each is read when it matters, so a program may change it. `check_all` runs before a communicator is
made, so that a bad value cannot surface halfway through a job.
"""

from __future__ import annotations

import os

from nccl._errors import WrongValue

TYPE_CHECKING = False  # `import nccl` reads a setting, and should not pay for typing
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import TypeVar

    T = TypeVar("T")

_SWITCH: dict[str, bool] = dict.fromkeys(("1", "true", "yes", "on"), True)
_SWITCH |= dict.fromkeys(("0", "false", "no", "off"), False)
_BACKENDS = {"host": "host", "rccl": "rccl"}
_SECONDS_IN = {"ms": 0.001, "sec": 1, "s": 1, "min": 60, "m": 60, "h": 3600, "": 1}

#: By variable, the function that reads it.
READERS: dict[str, Callable[[], object]] = {}


def setting(name: str, parse: Callable[[str], T], default: T, forms: str) -> Callable[[], T]:
    """A function that reads a variable. `parse` raises ValueError or KeyError for a bad value."""

    def read() -> T:
        text = os.environ.get(name, "")
        if not text.strip():
            return default
        try:
            return parse(text.strip())
        except (ValueError, KeyError):
            raise WrongValue(f"{name} is {text!r}: set it to {forms}, or unset it.") from None

    READERS[name] = read
    return read


def switch(name: str, default: bool = False) -> Callable[[], bool]:
    forms = "1 or 0 (true, yes and on, or false, no and off)"
    return setting(name, lambda text: _SWITCH[text.lower()], default, forms)


def check_all() -> None:
    """Refuse any setting that has a bad value."""
    for read in READERS.values():
        read()


def _seconds(text: str) -> float | None:
    unit = next(unit for unit in _SECONDS_IN if text.lower().endswith(unit))
    seconds = float(text.lower().removesuffix(unit)) * _SECONDS_IN[unit]
    if not seconds > 0:
        raise ValueError
    return None if seconds == float("inf") else seconds


def _as_rccl_reads(text: str) -> bool | None:
    # RCCL's strtoll would take "true" for 0, so only a number will do. It ignores any but 0 and 1.
    return {0: False, 1: True}.get(int(text, 16 if "x" in text.lower() else 10))


def _signal_number(text: str) -> int:
    import signal

    name = signal.Signals(int(text)).name if text.isdigit() else text.upper()
    if name.removeprefix("SIG") not in ("USR1", "USR2", "TERM", "HUP", "QUIT"):
        raise ValueError
    return signal.Signals["SIG" + name.removeprefix("SIG")]


default_timeout = setting(
    "NCCL4PY_TIMEOUT", _seconds, None, "a positive number of seconds (300, 30s, 5min) or to inf"
)


def has_default_timeout() -> bool:
    """Whether NCCL4PY_TIMEOUT is set, if only to inf."""
    return bool(os.environ.get("NCCL4PY_TIMEOUT", "").strip())


chosen_backend = setting(
    "NCCL4PY_BACKEND", lambda text: _BACKENDS[text.lower()], None, "'host' or 'rccl'"
)
cuda_shim = switch("NCCL4PY_CUDA_SHIM", True)
host_memory_allowed = switch("NCCL4PY_ALLOW_HOST_MEMORY")
forced_blocking = setting("NCCL_COMM_BLOCKING", _as_rccl_reads, None, "1 or 0")
checking = switch("NCCL4PY_CHECK")
profiler_ranges = switch("NCCL4PY_ROCTX")
dump_folder = setting("NCCL4PY_DUMP_DIR", os.path.expanduser, None, "a folder")
dump_signal = setting(
    "NCCL4PY_DUMP_SIGNAL", _signal_number, None, "SIGUSR1, SIGUSR2, SIGTERM, SIGHUP or SIGQUIT"
)
share_gpu = switch("NCCL4PY_SHARE_GPU")
standalone = switch("NCCL4PY_STANDALONE")
