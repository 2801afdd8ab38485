"""Freeing a communicator without stranding, or pulling it from under, a call that is using it.

The library is called on a thread of its own, so that a teardown which hangs can be left behind,
and so that it is outside any group that the caller has open.
"""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress
from typing import TYPE_CHECKING

from nccl import _library, _runtime, bindings
from nccl._waiting import Background, wait_until
from nccl.bindings import Result

if TYPE_CHECKING:
    from nccl.core._link import Link

# From this version an abort inside a group stops the communicator at once and frees it at the end.
_ABORT_IN_TWO_STEPS = 22200
_GRACE_FOR_CALLERS = 0.5
_GRACE_AT_EXIT = 1.0

_running: set[Background] = set()


def start(link: Link) -> Background | None:
    """Begin to free a link that has just been shut."""
    if sys.is_finalizing():
        return None

    def free() -> None:
        try:
            _free(link)
        finally:
            _running.discard(reaper)

    reaper = Background(free)
    _running.add(reaper)
    reaper.start()
    return reaper


def _free(link: Link) -> None:
    wait_until(lambda: bool(link.handle) or not link.may_get_handle(), None)
    if link.handle:
        if link.device >= 0 and _runtime.available():
            with suppress(_runtime.HIPError):
                _runtime.set_device(link.device)
        if _fit_to_destroy(link):
            link.release_resources()
            bindings.comm_destroy(link.handle)
        else:
            _abort(link)
    link.forget()


def _fit_to_destroy(link: Link) -> bool:
    """Wait for the link's calls to end. The library will destroy only an idle, healthy one."""

    def status() -> int:
        return bindings.comm_get_async_error(link.handle)

    if not link.identified and (link.aborting or link.held or status() != Result.Success):
        return False
    wait_until(lambda: link.aborting or (not link.held and status() != Result.InProgress), None)
    return not link.aborting and status() == Result.Success


def _abort(link: Link) -> None:
    library = _library.load()
    if link.held and (library.backend == "host" or library.version_code >= _ABORT_IN_TWO_STEPS):
        bindings.group_start()
        try:
            bindings.comm_abort(link.handle)
            wait_until(lambda: not link.held, None)
        finally:
            bindings.group_end()
        return
    # An older library frees at once, yet only this call can end one that is stuck.
    wait_until(lambda: not link.held_by_open_group, None)
    wait_until(lambda: not link.held, _GRACE_FOR_CALLERS)
    bindings.comm_abort(link.handle)


@atexit.register
def _let_teardowns_end() -> None:
    """The library's static objects are destroyed at exit, under any thread that is still in it."""
    wait_until(lambda: not _running, _GRACE_AT_EXIT)


os.register_at_fork(after_in_child=_running.clear)
