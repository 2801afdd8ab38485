"""The thread that follows work on a GPU and the other ranks, and answers the signal for a dump.

For each handle that has work out, it polls the events that mark the ends of calls, and tells the
handle's `Timekeeper` how much time has passed. Less often, it has every handle's `Lookout` look.
"""

from __future__ import annotations

import atexit
import functools
import os
import queue
import time
from contextlib import suppress

from nccl import _backend, _settings
from nccl._errors import NCCLBaseError
from nccl._waiting import Background, Once, say, wait_until
from nccl.core._diagnostics import dumping
from nccl.core._engine import engine
from nccl.core._handle import interrupts
from nccl.core._handle.handle import CommHandle, open_handles
from nccl.core._handle.timeouts import GRACE_AFTER_ABORT

_TICK = 0.02
_SLOW_TICK = 0.1
_BETWEEN_LOOKS = 0.2
_LONGEST_TICK = 1.0  # a process that was stopped has not been waiting

_thread = Once()
_signal: int | None = None
_answering = False
_recording: set[CommHandle] = set()


def start_if_needed() -> None:
    """See that the watchdog runs, and knows that there is a new handle."""
    global _signal
    if _signal is None and (number := _settings.dump_signal()):
        _signal = number
        engine.catch_signal(number)
    if _backend.get().on_gpu:
        interrupts.count()
    engine.newly_watched.put(None)  # wakes it
    if not _thread.claimed:
        Background(_watch).start(or_here=False)


def _watch() -> None:
    if not _thread.claim():
        return
    watched: set[CommHandle] = set()
    poller, looked, any_open = None, time.monotonic(), True
    while True:
        any_open |= _take_new_handles(watched, idle=not (any_open or _signal))
        _answer_signal()
        if (passed := time.monotonic() - looked) >= _BETWEEN_LOOKS:
            looked, any_open = time.monotonic(), _look(min(passed, _LONGEST_TICK))
        if watched:
            before = time.monotonic()
            if poller is None or poller.done:
                # Polling can block behind the very kernel that is stuck, so this thread does not.
                poller = Background(functools.partial(_poll_events, list(watched)))
                poller.start()
            _record_ends(watched)
            time.sleep(_TICK)
            passed = min(time.monotonic() - before, _LONGEST_TICK)
            watched = {handle for handle in watched if handle.timekeeper.tick(passed)}


def _take_new_handles(watched: set[CommHandle], idle: bool) -> bool:
    """Pause until the next tick is due, or there is news. True if there was."""
    patience, news = 0 if watched else None if idle else _SLOW_TICK, False
    with suppress(queue.Empty):
        while True:
            if (handle := engine.newly_watched.get(timeout=patience)) is not None:
                watched.add(handle)
            patience, news = 0, True
    return news


def _look(passed: float) -> bool:
    """False if no handle is open."""
    handles = open_handles()
    for handle in handles:
        try:
            interrupts.answer(handle)
            handle.lookout.look(passed)
        except NCCLBaseError:  # it has just been closed
            pass
        except Exception as error:  # every timeout depends on this thread
            if not handle.lookout.broken:
                say(f"the watchdog can no longer follow {handle.title}: {error!r}")
            handle.lookout.broken = True
    return bool(handles)


def _poll_events(handles: list[CommHandle]) -> None:
    for handle in handles:
        _backend.get().select(handle.device)
        if released := handle.poll_events():
            # An array's finalizer may free GPU memory, which waits for every kernel.
            Background(functools.partial(_let_go, handle.device, released)).start()


def _record_ends(handles: set[CommHandle]) -> None:
    for handle in handles:
        if handle.wants_end and handle not in _recording:
            _recording.add(handle)
            Background(functools.partial(_record_end, handle)).start(or_here=False)


def _record_end(handle: CommHandle) -> None:
    """On a thread of its own: this can block for as long as the program waits for a copy."""
    try:
        handle.holding(lambda _: handle.record_end())
    finally:
        handle.wants_end = False
        _recording.discard(handle)


def _let_go(device: int, objects: list[object]) -> None:
    _backend.get().select(device)
    engine.let_go(objects)


def _answer_signal() -> None:
    """If the signal has come, dump, and then let it have its usual effect."""
    global _answering
    if _signal and engine.signal_was_caught():
        _answering = True
        writer = Background(lambda: dumping.dump("signal"))
        writer.start()
        writer.wait(GRACE_AFTER_ABORT)
        engine.release_signal(_signal, deliver=True)
        time.sleep(_TICK)  # for the program's own handler to get it
        engine.catch_signal(_signal)
        _answering = False


@atexit.register
def _answer_signal_at_exit() -> None:
    """A process that was told to end must not slip out with status 0 before the watchdog looks."""
    _answer_signal()
    wait_until(lambda: not _answering, GRACE_AFTER_ABORT)


def _reset_in_child() -> None:
    global _thread, _signal, _answering
    if _signal:
        engine.release_signal(_signal, deliver=False)
        engine.signal_was_caught()  # that was the parent's
    _thread, _signal, _answering = Once(), None, False
    _recording.clear()


os.register_at_fork(after_in_child=_reset_in_child)
