"""Environment variables that change how calls behave, read each time they matter."""

from __future__ import annotations

import math
import os

from nccl._errors import NcclInvalid


def default_timeout() -> float | None:
    """NCCL4PY_TIMEOUT in seconds, or None for no limit."""
    text = os.environ.get("NCCL4PY_TIMEOUT", "").strip()
    if not text:
        return None
    try:
        seconds = float(text)
    except ValueError:
        seconds = math.nan
    if not seconds > 0:
        raise NcclInvalid(
            f"NCCL4PY_TIMEOUT is {text!r}: set it to a positive number of seconds, such as 300, "
            "or unset it to wait without limit."
        )
    return None if seconds == math.inf else seconds


def host_memory_allowed() -> bool:
    """Whether the user says that the GPU can reach pageable host memory, as an APU can."""
    value = os.environ.get("NCCL4PY_ALLOW_HOST_MEMORY", "")
    return value.strip().lower() in ("1", "true", "yes", "on")
