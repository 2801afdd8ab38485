"""Keeping time for a communicator, and carrying out what follows when it runs out.

There are five kinds of wait, and `Timekeeper` has a method for each:

- a call in the host backend, which waits inside the library: `library_timed_out`;
- a call that waits for other ranks, such as init: `give_up`, or `check_deadline` if the
  communicator is non-blocking and the call has returned already;
- the program's own wait, as in `synchronize`: `wait`;
- `destroy`: `await_destruction`;
- work on a GPU that nobody is waiting for: `tick` and `tick_replay`, which the watchdog calls.

A rank that differs or has died needs no timeout, but what follows is the same: see `fail`.

An abort lets a stuck kernel end as if it had done its work. So a timeout is first only noted, as
the handle's pending error, and the abort comes when that error is raised in the program.
"""

from __future__ import annotations

import copy
import faulthandler
import math
import os
import sys
import time
import weakref
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING, cast

from nccl._errors import (
    NCCLError,
    NcclInvalid,
    NCCLTimeoutError,
    RanksDifferError,
    WrongValue,
)
from nccl._waiting import Background, resolve_timeout, wait_until, warn
from nccl.bindings._internal import native
from nccl.core._diagnostics import dumping
from nccl.core._engine.engine import LONGEST_RUN
from nccl.core._engine.records import in_words
from nccl.core._engine.states import DIFFERED, INTERRUPTED, TIMED_OUT, State
from nccl.core._handle import teardown

if TYPE_CHECKING:
    from nccl.core._handle.handle import CommHandle

EXIT_STATUS = 124  # as of timeout(1)
GRACE_AFTER_ABORT = 10.0
GRACE = 1.0  # for the program to make a call in which the error can be raised
_FIRST_GRACE = 0.25  # before even a call that is blocked in the library is aborted
_SLOW_DESTROY = 30.0

_ABORTED = "has been aborted"
_LEFT_OPEN = "is kept, to be shrunk or aborted"


def checked_timeout(name: str, seconds: float | None) -> float | None:
    """A timeout for each call, in which None stays None and inf means for ever."""
    if seconds is not None and resolve_timeout(seconds) == 0:
        raise WrongValue(f"{name} is 0, which no call could meet: pass more seconds.")
    return None if seconds is None else float(seconds)


@dataclass
class Deadline:
    """The timeout of one blocking call, and the handles that its expiry aborts."""

    seconds: float | None
    awaited: str
    handles: list[CommHandle]
    start: float = field(default_factory=time.monotonic)


class Timekeeper:
    """One handle's timeout, and the only writer of its `pending_error`."""

    #: When the program was last told that any communicator had failed or been interrupted.
    _last_reported = -math.inf

    def __init__(self, handle: CommHandle, parent: Timekeeper | None) -> None:
        self._weak_handle = weakref.ref(handle)  # a cycle would put off freeing a dropped handle
        #: The communicator's own timeout. None follows NCCL4PY_TIMEOUT.
        self.own_timeout: float | None = parent.own_timeout if parent else None
        #: `on_timeout` is "keep".
        self.keeps: bool = parent.keeps if parent else False
        #: The program has been told of the handle's present failure.
        self.reported = False
        #: Of a call that has returned while it is still in progress.
        self.deadline: Deadline | None = None
        self._oldest, self._waited = 0, 0.0  # the oldest unfinished call, and for how long
        self._stalled_at = 0  # the call that the pending error is about
        self._is_over: Callable[[], bool] = bool  # whether that has finished after all
        self._untimed = 0  # the last call that was made with no timeout
        self._was_timed = False
        self._begun = 0  # at the last tick
        self._cause = ""  # the pending error, without what becomes of the communicator
        self._withdrawn: BaseException | None = None

    @property
    def _handle(self) -> CommHandle:
        return cast("CommHandle", self._weak_handle())

    @property
    def timeout(self) -> float | None:
        """The seconds that a call may take, or None for ever."""
        return resolve_timeout(self.own_timeout)

    def set_timeout(self, seconds: float | None) -> None:
        """Set `own_timeout`, and tell the engine whether calls are to be watched."""
        handle, self.own_timeout = self._handle, seconds
        # The host backend reads NCCL4PY_TIMEOUT by itself.
        timed = self.timeout is not None if handle.device >= 0 else seconds is not None
        if timed and not self._was_timed:
            self._untimed = handle.begun
        self._was_timed = timed
        handle.watch_calls(seconds or 0, timed)

    # The pending error.

    def defer_error(self, error: BaseException) -> None:
        """Keep a failure that was met on another thread, for the program's next call to raise."""
        self._handle.pending_error = error

    def record_failure(self, error: BaseException) -> None:
        """Note that `error` is about to be raised in the program, and leave a dump."""
        self.reported = True
        if isinstance(error, (NCCLError, KeyboardInterrupt)):
            Timekeeper._last_reported = time.monotonic()
        dumping.after(self._handle, error)

    def set_reported(self, reported: bool) -> None:
        """Note that the program has learnt of a failure by asking, or that the failure is over."""
        self.reported = reported

    def raise_pending(self) -> None:
        """Raise the pending error, unless it is a timeout whose call has finished after all."""
        self._handle.poll_events()
        if not self._withdraw() and (error := self.deliver()):
            raise error

    def deliver(self) -> BaseException | None:
        """Abort if the pending error calls for that, and return a copy of it to raise."""
        handle = self._handle
        if (error := handle.pending_error) is None:  # the watchdog has just withdrawn it
            return None
        if not self.reported:
            handle.flag_failed(self._stalled_at, self._stalled_at)
            self.record_failure(error)
        if isinstance(error, TimeoutError) and not (self.keeps and handle.state is State.STALLED):
            teardown.abort_briefly(handle, TIMED_OUT)
        elif isinstance(error, RanksDifferError):  # some rank's kernel waits for ever
            teardown.abort_briefly(handle, DIFFERED)
        return copy.copy(error)  # a traceback on the one that is kept would keep arrays alive

    def note_difference(self) -> None:
        """If a rank has found that the calls differ, make that the pending error."""
        handle = self._handle
        if handle.pending_error is None and (difference := handle.seat.page.difference):
            self._cause = difference
            self._stall(handle.locate(RanksDifferError(difference)))
            handle.lookout.tell_other_machines()

    def fail(self, error: BaseException, patience: float, is_over: Callable[[], bool]) -> None:
        """For the watchdog: the handle's work will not finish, unless `is_over` comes true.

        The program gets `patience` seconds in which to make a call that raises `error`.
        """
        handle = self._handle
        if handle.pending_error is None:
            self._cause, self._stalled_at = str(error), handle.lookout.stuck_call()
            self._stall(error, is_over)
        Background(lambda: self._enforce(handle, patience, patience)).start()

    def _stall(self, error: BaseException, is_over: Callable[[], bool] = bool) -> None:
        self._handle.pending_error, self.reported, self._is_over = error, False, is_over
        self._handle.move(State.STALLED)

    def _withdraw(self) -> bool:
        handle = self._handle
        if self.reported or handle.pending_error is None or not self._is_over():
            return False
        # Another thread may be reading it, so a reference stays.
        self._withdrawn, handle.pending_error = handle.pending_error, None
        return handle.move(State.IN_PROGRESS, [State.STALLED])

    def _note_timeout(self, seconds: float | None, awaited: str, replay: bool = False) -> None:
        """Make a timeout the pending error or, if the library has a failure, that."""
        handle, weak = self._handle, self._weak_handle
        self._stalled_at = stalled_at = 0 if replay else handle.lookout.stuck_call()
        calls = [] if replay else handle.history(stalled_at)[:1]
        if error := handle.library_failure(calls):
            self._cause = str(error)
            return self._stall(error)
        kept = self.keeps and handle.identified and not handle.in_library
        awaited = f"{awaited} ({handle.title}{in_words(calls)})"
        error = self._error(seconds, awaited, _LEFT_OPEN if kept else _ABORTED)
        if calls and calls[0].peer is not None:
            error.peer = calls[0].peer
        elif absent := handle.lookout.absent_ranks():
            error.peer = absent[0]
        for line in handle.lookout.explanation():
            error.args, self._cause = (f"{error}\n{line}",), f"{self._cause}\n{line}"

        def is_over() -> bool:
            handle = cast("CommHandle", weak())
            return not handle.seat.replaying if replay else handle.oldest_unfinished > stalled_at

        self._stall(error, is_over)

    def _error(self, seconds: float | None, awaited: str, fate: str = _ABORTED) -> NCCLTimeoutError:
        handle = self._handle
        self._cause = f"timed out after {seconds:g} s waiting for {awaited}"
        error = NCCLTimeoutError(
            f"{self._cause}; the communicator {fate}. Check that every rank is running and makes "
            "this call, or raise timeout= or NCCL4PY_TIMEOUT."
        )
        error.comm_name, error.rank = handle.name, handle.rank if handle.rank >= 0 else None
        if handle.nranks == 2:
            error.peer = 1 - handle.rank
        return error

    # The five kinds of wait.

    def library_timed_out(self, error: NCCLError) -> BaseException | None:
        """Act on the host backend's own timeout, and return the error to raise."""
        self._stall(error)
        return self.deliver()

    def give_up(self, deadline: Deadline, interruption: BaseException | None) -> BaseException:
        """Abort the handles of a blocking call that is late or interrupted. Returns the error."""
        error = interruption or self._error(deadline.seconds, deadline.awaited)
        why = INTERRUPTED if interruption else TIMED_OUT
        for handle in deadline.handles:
            handle.flag_failed(handle.begun, handle.begun)
            handle.close(why, abort=True)
            handle.timekeeper.record_failure(error)
        teardown.abort_briefly(deadline.handles[0], why)
        return error

    def set_deadline(self, deadline: Deadline | None) -> None:
        self.deadline = deadline

    def check_deadline(self) -> None:
        """Raise if the call that has returned while in progress is late."""
        deadline = self.deadline
        if deadline is None or deadline.seconds is None:
            return
        if time.monotonic() - deadline.start >= deadline.seconds:
            raise self.give_up(deadline, None)

    def wait(self, finished: Callable[[], bool], seconds: float | None, awaited: str) -> None:
        """Wait until `finished` is true, or raise a timeout that says what was `awaited`."""
        handle = self._handle
        if handle.awaiting(lambda: wait_until(finished, seconds)):
            return
        self._note_timeout(seconds, awaited if handle.identified else "an unfinished init")
        if handle.in_library:  # a call that is still in the library cannot be kept
            handle.close(TIMED_OUT, abort=True)
        if error := self.deliver():
            raise error

    def await_destruction(self, seconds: float | None) -> None:
        """Wait until the teardown thread has freed the handle, and raise what that met."""
        handle = self._handle
        # The teardown waits for the call that a signal handler has interrupted.
        if handle.held and native.is_interrupting():
            return

        def destroyed_or_aborting() -> bool:
            return handle.state >= State.ABORTING

        try:
            ended = wait_until(destroyed_or_aborting, min(seconds or _SLOW_DESTROY, _SLOW_DESTROY))
            if not ended and (seconds is None or seconds > _SLOW_DESTROY):
                warn(
                    "destroy() is still waiting. It waits for this communicator's operations, for "
                    "GPU graphs that captured it to be deleted, and for ranks on this machine."
                )
                ended = wait_until(destroyed_or_aborting, seconds and seconds - _SLOW_DESTROY)
            if ended:  # a failed communicator is aborted instead, which cannot time out
                teardown.await_freed(handle, teardown.ABORT_WAIT)
        except BaseException:
            handle.move(State.ABORTING)
            raise
        if not ended:
            # A destroy that is inside the library cannot be aborted: it may free at any moment.
            left = "is closed, and its teardown goes on in the background"
            awaited = f"the communicator to be destroyed ({handle.title})"
            error = self._error(seconds, awaited, left if handle.teardown.destroying else _ABORTED)
            self.record_failure(error)
            teardown.abort_briefly(handle, TIMED_OUT)
            raise error
        if handle.teardown.error:
            raise copy.copy(handle.teardown.error)

    def tick(self, passed: float) -> bool:
        """Count `passed` seconds against the oldest unfinished call. False if there is none."""
        handle = self._handle
        if not handle.keep_watching():
            self._oldest = 0
            return False
        if handle.first_without_event and handle.begun == self._begun:
            handle.wants_end = True  # the burst is over, and its last calls have no event
        self._begun = handle.begun
        unknown = handle.hidden_by_capture and (handle.pending_work or not handle.in_library)
        untimed = handle.begun == self._untimed
        paused = handle.held_by_open_group or self.reported or unknown or untimed
        same_call = handle.oldest_unfinished == self._oldest
        self._waited = self._waited + passed if same_call and not paused else 0.0
        self._oldest = handle.oldest_unfinished
        if (seconds := self._watchdogs_timeout()) and self._is_late(seconds):
            self._time_out(seconds, "a call to finish")
        return True

    def tick_replay(self, waited: float) -> None:
        """A graph has been in one replay for so long."""
        if (seconds := self._watchdogs_timeout()) and waited >= seconds:
            self._time_out(seconds, "the replay of a graph to finish", replay=True)

    def _watchdogs_timeout(self) -> float | None:
        """The timeout, unless another clock is running or has run out."""
        handle = self._handle
        timed_elsewhere = handle.has_waiter or (handle.future and not handle.future.done)
        with suppress(NcclInvalid):  # a bad NCCL4PY_TIMEOUT
            return None if timed_elsewhere or handle.pending_error is not None else self.timeout
        return None

    def _is_late(self, seconds: float) -> bool:
        handle = self._handle
        if self._waited < seconds:
            return False
        try:
            is_run = bool(handle.pending_work[0].skipped_from)
        except IndexError:
            if handle.in_library or not handle.first_without_event:
                return handle.in_library
            is_run = True  # whose event the runtime does not let us record just now
        if is_run and self._waited < LONGEST_RUN * seconds:
            # Each of its calls may have been in time, unless a rank has yet to make one.
            return any(seat.quiet >= seconds for seat in handle.seating.laggards())
        return True

    def _time_out(self, seconds: float, awaited: str, replay: bool = False) -> None:
        handle, patience = self._handle, max(seconds, GRACE) if self.keeps else GRACE
        with suppress(NcclInvalid, NCCLError):  # the handle has just been closed
            self._note_timeout(seconds, awaited, replay)
            Background(lambda: self._enforce(handle, seconds, patience)).start()

    def _enforce(self, handle: CommHandle, waited: float, patience: float) -> None:
        """See that the program learns of the pending error, or else end the process."""
        since, start = time.monotonic() - waited, time.monotonic()

        def settled() -> bool:
            self._withdraw()
            return self.reported or handle.closed or handle.pending_error is None

        def is_blocked() -> bool:
            return handle.in_library and time.monotonic() - start > _FIRST_GRACE

        wait_until(lambda: settled() or is_blocked(), _FIRST_GRACE + patience)
        if settled():
            return
        if handle.in_library:  # the program is blocked in a call, which only an abort can end
            timed_out = isinstance(handle.pending_error, TimeoutError)
            handle.close(TIMED_OUT if timed_out else "was aborted when it failed", abort=True)
            if wait_until(lambda: self.reported, GRACE_AFTER_ABORT):
                return
        elif Timekeeper._last_reported > since:
            # One lost rank stalls all its communicators. A program that has been told of it through
            # another may be recovering, and gets this error when it next uses this one.
            return
        if (error := handle.pending_error) is not None:
            self._end_process(error)

    def _end_process(self, error: BaseException) -> None:
        def report() -> None:
            self.record_failure(error)
            more = ", or raise comm.timeout or NCCL4PY_TIMEOUT" * isinstance(error, TimeoutError)
            message = (
                f"nccl4py: {type(error).__name__}: {self._cause.rstrip('.')}.\nThe program is in "
                "no call that could raise this, and would go on with results that are not there, "
                f"so the process ends. Wait with comm.synchronize() to get an exception{more}.\n"
            )
            os.write(2, message.encode(errors="replace"))
            faulthandler.dump_traceback(2)
            sys.stdout.flush()
            sys.stderr.flush()

        reporter = Background(report)  # a full pipe or a dead file server must not keep us
        reporter.start()
        reporter.wait(GRACE_AFTER_ABORT)
        os._exit(EXIT_STATUS)
