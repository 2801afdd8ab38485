"""Ctrl-C, for a call that is blocked inside a GPU library, as when it first connects.

Python raises KeyboardInterrupt only when the main thread's call has returned, and only an abort
makes it return. A program that has a handler of its own may mean to go on, and is left alone.
"""

from __future__ import annotations

import signal
import threading
import weakref

from nccl.core._engine import engine
from nccl.core._engine.states import INTERRUPTED
from nccl.core._handle.handle import CommHandle

#: The call in which each handle was last seen after Ctrl-C.
_seen_in: weakref.WeakKeyDictionary[CommHandle, int] = weakref.WeakKeyDictionary()


def count() -> bool:
    """Have the engine see Ctrl-C. False if the program has a use of its own for it."""
    if is_pythons := signal.getsignal(signal.SIGINT) is signal.default_int_handler:
        engine.count_interrupts()
    return is_pythons


def answer(handle: CommHandle) -> None:
    """For the watchdog: abort a call that has outlasted Ctrl-C by two of its looks."""
    # The program may have put Python's handler back since we last put ours in front of it.
    if handle.device < 0 or not handle.in_library or not count():
        return
    blocked = handle.caller == threading.main_thread().ident and not handle.held_by_open_group
    if blocked and handle.was_interrupted:
        if _seen_in.get(handle) == handle.begun:
            handle.flag_failed(handle.begun, handle.begun)
            handle.close(INTERRUPTED, abort=True)
        _seen_in[handle] = handle.begun
