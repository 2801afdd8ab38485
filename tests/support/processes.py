"""Looking at other processes."""

from pathlib import Path
from typing import NamedTuple

from nccl._waiting import wait_until


class _Status(NamedTuple):
    state: str = "Z"  # One that is gone counts as a zombie.
    parent: int = 0
    page_faults: int = 0


def _status(pid: object) -> _Status:
    try:
        fields = Path(f"/proc/{pid}/stat").read_text(errors="replace").rpartition(")")[2].split()
    except OSError:
        return _Status()
    return _Status(fields[0], int(fields[1]), int(fields[7]) + int(fields[9]))


def state(pid: object) -> str:
    return _status(pid).state


def page_faults(pid: int) -> int:
    """Those of a process and of its living children, so far."""
    others = (_status(folder.name) for folder in Path("/proc").glob("[0-9]*"))
    children = (each for each in others if each.parent == pid)
    return sum(each.page_faults for each in (_status(pid), *children))


def has_blocked(pid: object) -> bool:
    """Whether the process's main thread is in a wait, or soon is."""
    return wait_until(lambda: state(pid) == "S", 30)


def has_ended(pid: object) -> bool:
    """Whether the process has ended, or soon does."""
    return wait_until(lambda: state(pid) == "Z", 30)
