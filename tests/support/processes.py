"""Looking at other processes."""

import os
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

from nccl._waiting import wait_until

_ACCEPTS_CONNECTIONS = "00010000"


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


def open_files(pid: object) -> set[str]:
    """What a process's descriptors lead to, such as "socket:[123]"."""
    files = set()
    for descriptor in Path(f"/proc/{pid}/fd").iterdir():
        with suppress(FileNotFoundError):  # It was closed after the listing.
            files.add(os.readlink(descriptor))
    return files


def unix_sockets(pid: object, listening: bool = False) -> list[str]:
    """The names of a process's Unix sockets, which every user can read. Some may be empty."""
    held = open_files(pid)
    rows = map(str.split, Path("/proc/net/unix").read_text().splitlines())
    own = (row for row in rows if f"socket:[{row[6]}]" in held)
    return ["".join(row[7:]) for row in own if row[3] == _ACCEPTS_CONNECTIONS or not listening]


def has_blocked(pid: object) -> bool:
    """Whether the process's main thread is in a wait, or soon is."""
    return wait_until(lambda: state(pid) == "S", 30)


def has_ended(pid: object) -> bool:
    """Whether the process has ended, or soon does."""
    return wait_until(lambda: state(pid) == "Z", 30)
