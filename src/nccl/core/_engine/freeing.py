"""Freeing our own GPU memory once its owner has been collected.

Freeing waits for every kernel on the GPU, and the collector may run anywhere: in an unrelated call,
in a graph capture, or on the watchdog's thread. So another thread frees, and is waited for briefly.
"""

from __future__ import annotations

import os
import weakref
from collections.abc import Callable

from nccl import _backend, _runtime
from nccl._waiting import Background, watching

# On a healthy GPU the memory is then back before the next allocation, and before the exit.
_PATIENCE = 1.0

_overdue: Background | None = None


def free_with(owner: object, device: int, free: Callable[[], object]) -> None:
    """Call `free` when `owner` has gone, but not at exit or in a forked child."""
    weakref.finalize(owner, _collected, device, free, os.getpid()).atexit = False


def _collected(device: int, free: Callable[[], object], creator: int) -> None:
    global _overdue

    def run() -> None:
        _backend.get().select(device)
        with _runtime.require().relaxed_capture():
            free()

    freeing = Background(run)
    if os.getpid() != creator or not freeing.start(or_here=False):
        return
    if _overdue is None or _overdue.done:  # one wait for a stuck GPU is enough
        with watching(lambda: None):  # an error that a finalizer raises is lost
            if not freeing.wait(_PATIENCE):
                _overdue = freeing
