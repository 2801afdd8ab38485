"""Freeing a communicator, on a thread of its own, once no call is using it.

Anyone may ask for that, a signal handler too, since asking takes no lock. A thread does it so that
no interrupt can leave it half done, so that a teardown which hangs can be left behind, and so that
it is outside any group that the caller has open.
"""

from __future__ import annotations

import atexit
import os
import sys
from contextlib import suppress
from dataclasses import dataclass, field
from typing import TYPE_CHECKING

from nccl import _backend, _faults, bindings
from nccl._errors import NCCLError
from nccl._waiting import Background, Once, wait_until
from nccl.bindings import Result
from nccl.bindings._internal import symbols
from nccl.core._diagnostics.seating import Fate
from nccl.core._engine.states import State

if TYPE_CHECKING:
    from nccl.core._handle.handle import CommHandle

ABORT_WAIT = 5.0
_BRIEF_ABORT_WAIT = 0.1
_GRACE_FOR_CALLERS = 0.5
_GRACE_AT_EXIT = 1.0
# A program often drops its communicator just before it ends, when a teardown would only be cut off.
_DELAY_AFTER_DROP = 1.0
# Each holds files and GPU memory. A teardown can take longer than an init, so a few may overlap.
_MOST_DROPPED = 4

_exiting = False
_made = 0
_dropped: set[CommHandle] = set()
_being_freed: set[CommHandle] = set()
#: Keeps handles alive until they are freed, since the library may write to them till then.
unfreed: set[CommHandle] = set()


@dataclass
class Teardown:
    """How far one handle's teardown has got."""

    #: What follows "this communicator" in the error for using it.
    why: str = "is closed"
    thread: Once = field(default_factory=Once)
    #: `ncclCommDestroy` is running, so it is too late to abort.
    destroying: bool = False
    #: For `destroy()` to raise.
    error: BaseException | None = None


def start(handle: CommHandle, why: str, abort: bool) -> None:
    """Close the handle and start to free it. An abort overtakes a destroy that is waiting."""
    state = State.ABORTING if abort else State.DESTROYING
    if not handle.closed:
        handle.teardown.why = why
        if sys.is_finalizing():
            state = State.CLOSED
        else:
            Background(lambda: _run(handle, state)).start()
    handle.move(state)


def await_freed(handle: CommHandle, seconds: float | None) -> bool:
    return wait_until(lambda: handle.state is State.CLOSED, seconds)


def abort(handle: CommHandle) -> None:
    """Abort, and give the teardown a few seconds."""
    again = handle.state is State.ABORTING
    start(handle, "has been aborted", abort=True)
    if not again and wait_until(lambda: not handle.held, _GRACE_FOR_CALLERS):
        await_freed(handle, ABORT_WAIT)


def abort_briefly(handle: CommHandle, why: str) -> None:
    """Abort, without keeping the caller from its exception for long."""
    start(handle, why, abort=True)
    await_freed(handle, _BRIEF_ABORT_WAIT)


def free_when_idle(handle: CommHandle) -> None:
    """Close a handle that the program has dropped, once its calls have finished."""
    made = _made

    def settled() -> bool:
        if _exiting or handle.closed or handle.pending_error is not None:
            return True
        if handle.held or (handle.future and not handle.future.done and handle.identified):
            return False
        status = handle.holding(bindings.comm_get_async_error) if handle.identified else None
        return status != Result.InProgress and (status != Result.Success or handle.is_idle())

    def free() -> None:
        try:
            if handle.device >= 0:
                wait_until(lambda: _exiting or _made != made, _DELAY_AFTER_DROP)
                _backend.get().select(handle.device)
            wait_until(settled, None)
            # A timeout that has not been reported is left to the watchdog, which ends the process.
            if not _exiting and (handle.pending_error is None or handle.timekeeper.reported):
                start(handle, "was dropped", abort=False)
                await_freed(handle, None)
        finally:
            _dropped.discard(handle)

    _dropped.add(handle)
    Background(free).start(or_here=False)


def make_room() -> None:
    """Before a communicator is made, so that a loop which drops them does not pile them up."""
    global _made
    _made += 1
    if not wait_until(lambda: len(_dropped) < _MOST_DROPPED, ABORT_WAIT):
        _dropped.clear()  # they are busy or stuck, and one wait for them is enough


def _run(handle: CommHandle, state: State) -> None:
    def may_get_ptr() -> bool:
        return handle.held or (handle.future is not None and not handle.future.done)

    handle.move(state)
    if not handle.teardown.thread.claim():
        return
    _being_freed.add(handle)
    try:
        wait_until(lambda: bool(handle.ptr) or not may_get_ptr(), None)
        if handle.ptr:
            _backend.get().select(handle.device)
            if _fit_to_destroy(handle):
                _destroy(handle)
            else:
                _abort(handle)
        handle.forget_work()
        handle.kept, handle.resources, handle.custom_ops = [], {}, {}
        unfreed.discard(handle)
    except Exception as error:
        handle.teardown.error = error
    finally:
        handle.let_go()
        handle.move(State.CLOSED)
        _being_freed.discard(handle)


def _fit_to_destroy(handle: CommHandle) -> bool:
    """Wait for the handle's calls to end. The library will destroy only an idle, healthy one."""
    timekeeper = handle.timekeeper

    def status() -> int:
        return bindings.comm_get_async_error(handle.ptr)

    def aborting() -> bool:
        return handle.state is State.ABORTING

    def idle() -> bool:
        timekeeper.note_difference()
        if handle.pending_error is not None:
            return not handle.held
        if handle.held or (now := status()) == Result.InProgress:
            return False
        handle.launch_deferred(list(handle.in_flight))
        return handle.is_idle() or now != Result.Success

    if aborting():
        return False
    if not handle.identified:
        still_creating = handle.future is not None and not handle.future.returned
        if still_creating or status() != Result.Success:
            return False
    if handle.pending_error is None:
        wait_until(lambda: aborting() or idle(), None)
    if handle.pending_error is None and not aborting():
        handle.lookout.compare_last_calls()
    if aborting():
        return False
    if handle.pending_error is None and (failure := status()) != Result.Success:
        if not handle.pending_work:
            return False
        timekeeper.defer_error(
            handle.locate(symbols.error(failure, "a call that destroy() waited for"))
        )
    # The abort will end the work on the GPU as if it had been done, so the program must be told.
    if handle.pending_error is not None and not timekeeper.reported:
        handle.teardown.error = handle.pending_error
        timekeeper.record_failure(handle.pending_error)
    return handle.pending_error is None


def _destroy(handle: CommHandle) -> None:
    handle.teardown.destroying = True
    handle.seating.leave(Fate.DESTROYED)
    for release in list(handle.resources.values()):
        with suppress(NCCLError):
            release(handle.ptr)
    bindings.comm_destroy(handle.ptr)


def _abort(handle: CommHandle) -> None:
    handle.move(State.ABORTING)
    handle.seating.leave(Fate.ABORTED)
    on_gpu = _backend.get().on_gpu
    if handle.held and not (on_gpu and _faults.ABORT_FREES_AT_ONCE.applies(handle.device)):
        # An abort inside a group stops the communicator at once, and frees it at the group's end.
        bindings.group_start()
        try:
            bindings.comm_abort(handle.ptr)
            wait_until(lambda: not handle.held, None)
        finally:
            bindings.group_end()
        return
    # Only this call can end one that is stuck, though it frees what that one is using.
    wait_until(lambda: not handle.held_by_open_group, None)
    wait_until(lambda: not handle.held, _GRACE_FOR_CALLERS)
    bindings.comm_abort(handle.ptr)


@atexit.register
def _let_teardowns_end() -> None:
    """The library's static objects are destroyed at exit, under any thread that is still in it."""
    global _exiting
    _exiting = True
    wait_until(lambda: not _being_freed, _GRACE_AT_EXIT)


os.register_at_fork(after_in_child=_being_freed.clear)
os.register_at_fork(after_in_child=_dropped.clear)
