"""Looking at other processes."""

from pathlib import Path

from nccl._waiting import wait_until


def state(pid: object) -> str:
    """A process's state letter. One that is gone counts as a zombie."""
    try:
        return Path(f"/proc/{pid}/stat").read_text().rpartition(")")[2].split()[0]
    except OSError:
        return "Z"


def has_blocked(pid: object) -> bool:
    """Whether the process's main thread is in a wait, or soon is."""
    return wait_until(lambda: state(pid) == "S", 30)


def has_ended(pid: object) -> bool:
    """Whether the process has ended, or soon does."""
    return wait_until(lambda: state(pid) == "Z", 30)
