"""Library calls that wait for other ranks: creating, finalizing, suspending, registering.

Such a call cannot be interrupted, and some releases block even when they are asked not to. So a
worker thread makes the call and sees it through, while the caller only watches the clock and
Ctrl-C. In a group, these calls wait for its end, and then run as one group of the library's.
"""

from __future__ import annotations

import copy
import math
import threading
import time
from collections.abc import Callable, Sequence
from contextlib import suppress

from nccl import _backend, bindings
from nccl._errors import Closed, NcclInvalid
from nccl._waiting import Background, Once, wait_until
from nccl.bindings import Result
from nccl.bindings._internal import native, symbols
from nccl.core._engine.engine import (
    AfterGroup,
    claiming,
    defer_blocking_call,
    perform_blocking_calls,
)
from nccl.core._engine.states import State
from nccl.core._handle import teardown
from nccl.core._handle.handle import CallFuture, CommHandle
from nccl.core._handle.timeouts import Deadline

# How long a call on a non-blocking communicator is given to return, or to refuse its arguments.
_PATIENCE = 0.25


class BlockingCall(AfterGroup):
    """One call on `handle`, or one that makes `child`, or both.

    `function` is given the handle's `ncclComm_t`. The handle is put in `state` at once; that is
    taken back, and `undo` runs, if the call is dropped or fails. A timeout or Ctrl-C aborts both
    handles.
    """

    def __init__(
        self,
        kind: str,
        awaited: str,
        function: Callable[[int], object],
        seconds: float | None,
        *,
        handle: CommHandle | None = None,
        child: CommHandle | None = None,
        state: State | None = None,
        undo: Callable[[], object] | None = None,
    ) -> None:
        self.kind, self.awaited, self.function, self.seconds = kind, awaited, function, seconds
        self.handle, self.child, self.state, self.undo = handle, child, state, undo
        #: Runs first, on the worker thread, outside the library's group.
        self.prepare: Callable[[], object] | None = None
        self.handles = [each for each in (handle, child) if each is not None]
        #: Whoever claims this either makes the call or takes it back.
        self.turn = Once()

    def submit(self) -> None:
        try:
            if self.state is not None:
                self.handles[0].move(self.state)
            if not defer_blocking_call(self):
                _run_together([self])
        except BaseException:
            self.cancel()
            raise

    def run_together(self, calls: Sequence[AfterGroup]) -> None:
        _run_together(calls)

    def cancel(self) -> None:
        if self.turn.claim():
            self.take_back()
        if self.child:
            self.child.close("was never made: the call failed, or its group was left", abort=True)

    def take_back(self) -> None:
        if self.state is not None:
            self.handles[0].move(State.IN_PROGRESS, [self.state])
        if self.undo:
            self.undo()

    def begin(self, future: CallFuture, returns_early: bool) -> None:
        if self.child:
            teardown.unfreed.add(self.child)
        deadline = Deadline(self.seconds, self.awaited, self.handles) if returns_early else None
        for handle in self.handles:
            handle.future = future
            handle.timekeeper.set_deadline(deadline)
        if self.child:
            self.child.move(State.CREATING)
        if self.handle and returns_early:
            self.handle.move(State.IN_PROGRESS, [State.READY])

    def perform(self, ptr: int, stream: int) -> None:
        _backend.get().select(self.handles[0].device)
        self.function(ptr)

    def conclude(self) -> None:
        """Wait for what the library has left in progress, and learn who the child is."""
        status = _outcome(self.handle) if self.handle else Result.Success
        if child := self.child:
            if child.ptr:
                with suppress(Closed):
                    outcome = _outcome(child)
                    child.seating.end_creation(made=outcome == Result.Success)
                    child.identify(outcome)
            else:
                action = f"the {self.kind} that was to make it"
                error = symbols.error(status or Result.InternalError, action)
                child.timekeeper.defer_error(child.locate(error))


class Destroy(AfterGroup):
    """The destruction of a handle, which goes ahead even if its group is dropped."""

    def __init__(self, handle: CommHandle) -> None:
        self.handle, self.seconds = handle, handle.timeout

    def submit(self) -> None:
        if defer_blocking_call(self):
            self.handle.move(State.DESTROY_PENDING)
        else:
            _run_together([self])

    def run_together(self, calls: Sequence[AfterGroup]) -> None:
        _run_together(calls)

    def cancel(self) -> None:
        self.start()

    def start(self) -> bool:
        was_open = not self.handle.closed
        self.handle.close("has been destroyed", abort=False)
        return was_open


def _run_together(deferred: Sequence[AfterGroup]) -> None:
    if calls := [each for each in deferred if isinstance(each, BlockingCall)]:
        # A shrink is how one thread may rescue another that is stuck in a call.
        in_order = [call.handle for call in calls if call.handle and call.kind != "shrink"]
        claiming(in_order, lambda: _supervise(calls))
    # All start before any is awaited, since one may wait for another.
    destroys = [each for each in deferred if isinstance(each, Destroy)]
    try:
        for destroy in [each for each in destroys if each.start()]:
            destroy.handle.timekeeper.await_destruction(destroy.seconds)
    except (KeyboardInterrupt, SystemExit):  # it may come between starting and waiting
        for destroy in destroys:
            destroy.handle.move(State.ABORTING, [State.DESTROYING])
        raise


def _supervise(calls: list[BlockingCall]) -> None:
    """Have a worker thread make the calls, and wait for it."""
    parents = [call.handle for call in calls if call.kind == "split"]
    if len(set(parents)) < len(parents):  # RCCL would hang
        raise NcclInvalid("this group splits one communicator twice: give each split its own.")
    for call in calls:
        if call.handle and not call.handle.blocking:
            call.handle.settle()  # the group's other calls may be in progress
    returns_early = not any(call.handles[0].blocking for call in calls)
    shortest = min(calls, key=lambda call: math.inf if call.seconds is None else call.seconds)
    handles = [handle for call in calls for handle in call.handles]
    deadline = Deadline(shortest.seconds, shortest.awaited, handles)
    future, caller = CallFuture(), threading.get_ident()
    worker = Background(lambda: _work(calls, future, returns_early, caller))

    def may_return_early() -> bool:
        if worker.done or future.returned:
            return not future.done or worker.done
        has_begun = all(c.handles[0].ptr and c.handles[-1].timekeeper.deadline for c in calls)
        return has_begun and time.monotonic() - deadline.start > _PATIENCE

    def wait() -> bool:
        worker.start()
        if returns_early:
            return wait_until(may_return_early, deadline.seconds)
        return worker.wait(deadline.seconds)

    def take_back_unmade() -> int:
        unmade = [call for call in calls if call.turn.claim()]
        for call in unmade:
            call.take_back()
        return len(unmade)

    timekeeper = shortest.handles[0].timekeeper
    try:
        in_time = shortest.handle.awaiting(wait) if shortest.handle else wait()
    except BaseException as interruption:
        if take_back_unmade() < len(calls) and not future.done:
            timekeeper.give_up(deadline, interruption)
        raise
    if not in_time:
        take_back_unmade()
        raise timekeeper.give_up(deadline, None)
    if worker.done and worker.error:
        raise copy.copy(worker.error)


def _work(calls: list[BlockingCall], future: CallFuture, returns_early: bool, caller: int) -> None:
    if threading.get_ident() != caller:  # else no thread could be started
        native.mark_supervised()
    calls = [call for call in calls if call.turn.claim()]
    try:
        for call in calls:
            call.begin(future, returns_early)
        for call in calls:
            if call.prepare:
                call.prepare()
        for call in calls:
            if call.child:
                call.child.seating.take(call.child)
        perform_blocking_calls(
            [(call.handle, call.child, call.kind, call.perform) for call in calls]
        )
        symbols.forget_last_message()
        future.returned = True
        for call in calls:
            call.conclude()
    except BaseException as error:
        for call in calls:
            if call.child:
                call.child.timekeeper.defer_error(copy.copy(error))
            call.take_back()
        raise
    finally:
        for child in filter(None, [call.child for call in calls]):
            child.seating.end_creation(made=False)
            if child.closed:  # its teardown may have come before its seat
                child.let_go()
        future.returned = future.done = True
        for handle in [handle for call in calls for handle in call.handles]:
            if handle.future is future:
                handle.timekeeper.set_deadline(None)


def _outcome(handle: CommHandle) -> int:
    """The status in which a handle's call ends. RCCL keeps state in this thread until then."""
    status: int = Result.InProgress

    def ended() -> bool:
        nonlocal status
        with suppress(Closed):
            status = handle.holding(bindings.comm_get_async_error)
        return status != Result.InProgress or handle.state is State.CLOSED

    wait_until(ended, None)
    return Result.InvalidUsage if status == Result.InProgress else status
