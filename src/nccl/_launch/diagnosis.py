"""What `from_env` would make of the launcher's variables, for the doctor."""

from __future__ import annotations

from typing import Literal

from nccl._errors import NcclInvalid
from nccl._launch import launchers, routes

Severity = Literal["fault", "warning", "note"]

_SEE_MANUAL = "The manual's page on launching lists each launcher's variables."


def check() -> list[tuple[Severity, str, str]]:
    """Findings as (severity, message, remedy). It loads no library and starts nothing."""
    try:
        if (placement := launchers.detect()) is None:
            return []
        launchers.read_integer(launchers.local_rank_variable(placement) or "")
        way = (
            f", and meets the others by {routes.foresee(placement)}" if placement.nranks > 1 else ""
        )
    except NcclInvalid as error:
        return [("fault", f"Communicator.from_env() will fail: {error}.", _SEE_MANUAL)]
    findings: list[tuple[Severity, str, str]] = [("note", f"This process is {placement}{way}.", "")]
    if doubt := launchers.doubt(placement):
        findings.append(("warning", f"{doubt}.", _SEE_MANUAL))
    return findings
