"""What a check gives."""

from __future__ import annotations

from dataclasses import dataclass
from typing import Literal


@dataclass(frozen=True)
class Finding:
    #: A fault stops programs from working. A warning can cause hangs, errors or lost speed.
    severity: Literal["fault", "warning", "note"]
    #: A name that scripts can rely on.
    check: str
    message: str
    remedy: str
