"""Waits that have a deadline, let go of the GIL, and end at Ctrl-C."""

from __future__ import annotations

import _thread
import math
import sys
import threading
import time
import warnings
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from numbers import Real

from nccl._errors import WrongValue
from nccl._settings import default_timeout

#: How long a wait lasts before the program says what it waits for.
SECONDS_BEFORE_NOTICE = 30.0

_SPIN_SECONDS = 0.001
_LONGEST_PAUSE = 0.02

_this_thread = threading.local()


def resolve_timeout(timeout: float | None) -> float | None:
    """The seconds to wait, or None for ever. None takes NCCL4PY_TIMEOUT, and inf ignores it."""
    if timeout is None:
        return default_timeout()
    if isinstance(timeout, bool) or not isinstance(timeout, Real) or not timeout >= 0:
        raise WrongValue(f"timeout must be a number of seconds, 0 or more, not {timeout!r}.")
    return None if timeout == math.inf else float(timeout)


@contextmanager
def watching(check: Callable[[], None]) -> Iterator[None]:
    """Have this thread's waits call `check`, and give up as at Ctrl-C if it raises."""
    previous = getattr(_this_thread, "check", None)
    _this_thread.check = check
    try:
        yield
    finally:
        _this_thread.check = previous


def wait_until(
    finished: Callable[[], bool],
    seconds: float | None,
    pause: Callable[[float], object] = time.sleep,
) -> bool:
    """Poll until `finished` is true. False if `seconds` pass first."""
    start = time.monotonic()
    check = getattr(_this_thread, "check", None)
    while not finished():
        waited = time.monotonic() - start
        if seconds is not None and waited >= seconds:
            return False
        if check:
            check()
        # Pauses grow with the wait, so that they add only a few per cent to it.
        pause(0 if waited < _SPIN_SECONDS else min(waited / 32, _LONGEST_PAUSE))
    return True


class Background:
    """A function running on a thread that never delays the interpreter's exit.

    It is no `threading.Thread`, whose start and join take locks. `abort()` starts one of these, and
    may be called by a signal handler that has interrupted the holder of such a lock.
    """

    def __init__(self, function: Callable[[], object]) -> None:
        self.error: BaseException | None = None
        self.done = False
        self._function = function
        self._running = _thread.allocate_lock()
        self._running.acquire()

    def start(self, or_here: bool = True) -> bool:
        """Whether a thread could start. None can while the interpreter shuts down."""
        try:
            _thread.start_new_thread(self._run, ())
        except RuntimeError:
            if or_here:
                self._run()
            return False
        return True

    def _run(self) -> None:
        try:
            self._function()
        except BaseException as error:
            self.error = error
        finally:
            self._function = bool  # let go of what it refers to
            self.done = True
            self._running.release()

    def wait(self, seconds: float | None) -> bool:
        """Whether the function ended within `seconds`."""
        return wait_until(
            lambda: self.done, seconds, lambda _: self._running.acquire(timeout=_LONGEST_PAUSE)
        )


class Once:
    """A flag that only one caller wins. It has no lock that a signal handler could find held."""

    def __init__(self) -> None:
        self._unclaimed = [True]  # popping from a list is atomic

    def claim(self) -> bool:
        """True for the first caller alone."""
        try:
            return self._unclaimed.pop()
        except IndexError:
            return False

    @property
    def claimed(self) -> bool:
        return not self._unclaimed


def warn(message: str) -> None:
    """A RuntimeWarning that points at the program's own line."""
    frame, level = sys._getframe(), 1
    while frame.f_back and frame.f_globals.get("__name__", "").startswith("nccl."):
        frame, level = frame.f_back, level + 1
    warnings.warn(message, RuntimeWarning, stacklevel=level)


def say(notice: str) -> None:
    with suppress(AttributeError, OSError, ValueError):  # stderr may be closed
        sys.stderr.write(f"nccl4py: {notice}\n")
