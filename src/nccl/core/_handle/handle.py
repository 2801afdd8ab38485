"""One `ncclComm_t`: what each operation does in its state, and what its failures mean."""

from __future__ import annotations

import atexit
import collections
import copy
import os
import threading
import weakref
from collections.abc import Callable, Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Protocol, SupportsIndex, TypeVar

import numpy as np

from nccl import _backend, _faults, _settings, bindings
from nccl._errors import (
    Closed,
    NCCLBaseError,
    NCCLError,
    NcclInvalid,
    RanksDiffer,
    WrongType,
)
from nccl._integers import SIZE_MAX, integer
from nccl._waiting import wait_until, warn
from nccl.bindings import Result
from nccl.bindings._internal import symbols
from nccl.core._diagnostics import crosscheck, dumping, ranges, snapshots
from nccl.core._diagnostics.explain.reading import WRAPPED
from nccl.core._diagnostics.seating import Fate, Seating
from nccl.core._diagnostics.snapshots import SeatedHandle
from nccl.core._engine import elements
from nccl.core._engine.engine import (
    Element,
    Request,
    Seat,
    TwoPartCall,
    claiming,
    release_after_group,
    stream_handle,
)
from nccl.core._engine.records import CallRecord, in_words
from nccl.core._engine.states import ACTIONS, INTERRUPTED, REFUSALS, State
from nccl.core._handle import teardown
from nccl.core._handle.futures import SubmittedCalls
from nccl.core._handle.lookout import Lookout
from nccl.core._handle.timeouts import Timekeeper
from nccl.core._workarounds import rank_order
from nccl.core._workarounds.routing import Workarounds

_Error = TypeVar("_Error", bound=NCCLBaseError)

_EVENT_DELAY = 0.2  # even on an idle GPU, an event does not pass at once

_by_ptr: weakref.WeakValueDictionary[int, CommHandle] = weakref.WeakValueDictionary()
_wrapped: collections.Counter[int] = collections.Counter()  # by their size


@dataclass
class CallFuture:
    """How far a blocking call has got on its worker thread. See blocking.py."""

    #: The library's function has returned.
    returned: bool = False
    #: What it left in progress has ended too.
    done: bool = False


class CustomOp(Protocol):
    def _code_for(self, handle: CommHandle, element: Element) -> tuple[int, object]: ...


class CommHandle(SeatedHandle):
    """What all `Communicator` objects and resources over one `ncclComm_t` share."""

    def __init__(self, name: str, blocking: bool = True, parent: CommHandle | None = None) -> None:
        self.id = self.name = name
        self.all_ours = parent.all_ours if parent else False
        self.reproducible = parent.reproducible if parent else False
        self.blocking = blocking
        #: Other code made it, and will free it.
        self.borrowed = False
        #: It never stood for a communicator in this process.
        self.is_null = False
        #: `rank`, `nranks` and `device` have come from the library.
        self.identified = False
        self.local_rank: int | None = None
        #: How many `Communicator` objects wrap it.
        self.users = 0
        #: How many children it has made in each way, by which all ranks tell them apart.
        self.children: collections.Counter[str] = collections.Counter()
        self.seating = Seating()
        self.lookout = Lookout(self)
        #: Each open registration and reduction, with the function that releases it.
        self.resources: dict[Any, Callable[[int], None]] = {}
        self.custom_ops: dict[int, CustomOp] = {}
        #: Of its latest blocking call.
        self.future: CallFuture | None = None
        self.timekeeper = Timekeeper(self, parent.timekeeper if parent else None)
        self.teardown = teardown.Teardown()
        self._cut_short: NCCLError | None = None
        self.submitted = SubmittedCalls()
        self._checker: object = None
        self._ranges: ranges.Ranges | None = None
        self._fp8: tuple[int | None, str] | None = None

    # Making one.

    @classmethod
    def null(cls) -> CommHandle:
        handle = cls("null")
        handle.disown("is null")
        return handle

    @classmethod
    def pending(cls, name: str, blocking: bool, parent: CommHandle | None = None) -> CommHandle:
        """A handle for the library to fill in, with the settings as they are now."""
        _settings.check_all()
        handle = cls(name, blocking, parent)
        handle._checker = crosscheck.compare if _settings.checking() else None
        handle._ranges = ranges.load() if _settings.profiler_ranges() else None
        snapshots.handles.add(handle)
        return handle

    @classmethod
    def of(cls, comm: CommHandle | SupportsIndex | None) -> CommHandle:
        """The handle for an `ncclComm_t`. One that is known is shared, so closing it is seen."""
        if isinstance(comm, CommHandle):
            return comm
        ptr = 0 if comm is None else integer("ptr", comm, 0, SIZE_MAX)
        if not ptr:
            return cls.null()
        handle = _by_ptr.get(ptr)
        if handle is not None and not handle.closed:
            # The address may have been freed and reused through nccl.bindings.
            if handle.state is State.READY and not handle.held:
                with suppress(NCCLError, NcclInvalid):
                    if handle.status() == Result.Success:
                        handle.holding(handle._ask_identity)
            return handle
        handle = _by_ptr[ptr] = cls.pending(WRAPPED, blocking=True)
        handle.ptr, handle.borrowed, handle.lent = ptr, True, True
        handle.seating.publish(job_rank=job_rank())
        handle.seating.take(handle)
        handle.move(State.CREATING)
        return handle

    def identify(self, status: int) -> None:
        """Learn the rank, size and device of a handle whose creation has ended in `status`."""
        if self.pending_error is not None:
            return
        try:
            self.holding(self._ask_identity)
        except NCCLError:
            if status == Result.Success:
                raise
        else:  # a quick peer may have failed it already, and shrink will need its rank
            self.move(State.READY if status == Result.Success else State.FAILED, [State.CREATING])

    def _ask_identity(self, ptr: int) -> None:
        asked = bindings.comm_user_rank, bindings.comm_count, bindings.comm_cu_device
        identity = tuple(ask(ptr) for ask in asked)
        if self.identified and identity == (self.rank, self.nranks, self.device):
            return
        self.rank, self.nranks, self.device = identity
        workarounds = None
        if _backend.get().on_gpu:
            # Whoever made a communicator that we only wrap may have made it non-blocking.
            may_return_early = not self.blocking or self.future is None
            workarounds = Workarounds(self.device, self.nranks, may_return_early)
        self.observe(workarounds, self._checker, self._ranges)
        self.timekeeper.set_timeout(self.timekeeper.own_timeout)
        if self.borrowed:
            # Only its size, and the order of wrapping, can match it with its other ranks.
            _wrapped[self.nranks] += 1
            self.id = f"{WRAPPED}-{_wrapped[self.nranks]}-of-size-{self.nranks}"
        self.sit(self.seat)  # which tells the seat of the device
        self.seating.publish(id=self.id, name=self.name, rank=self.rank, nranks=self.nranks)
        self.identified = True

    def lend(self) -> int:
        """The `ncclComm_t`, for code that knows nothing of our worker threads; or 0."""

        def has_returned() -> bool:
            if self.closed or self.blocking or not self.future or self.future.returned:
                return True
            self.timekeeper.check_deadline()
            return False

        with suppress(Closed):
            # Some libraries block in a non-blocking init, and meanwhile say that all is well.
            wait_until(has_returned, None)
        if self.closed or not self.ptr:
            return 0
        _by_ptr[self.ptr], self.lent = self, True
        self.stop_counting()
        return self.ptr

    def seats_by_rank(self) -> dict[int, Seat]:
        return self.seating.seats_by_rank()

    # Closing it.

    def close(self, why: str, abort: bool) -> None:
        teardown.start(self, why, abort)

    def disown(self, why: str) -> None:
        """Close a handle whose `ncclComm_t`, if it has one, is not this process's to free."""
        self.teardown.why, self.is_null = why, True
        self.move(State.CLOSED)

    def let_go(self) -> None:
        """Give up what a handle that has been freed has no more use for."""
        if not self.seat.fate:
            self.seating.leave(Fate.ABORTED)
        self.seating.release()
        self.lookout.close()
        self.submitted.close(self.device)

    def lose_user(self) -> None:
        self.users -= 1
        if self.users or self.closed or self.borrowed:
            return
        if holder := self._other_holder():
            warn(
                f"a communicator ({self.title}) was dropped while open, and is not freed since "
                f"{holder} may still use it: destroy() it, or use a with block."
            )
        else:
            release_after_group(lambda: teardown.free_when_idle(self))

    def _other_holder(self) -> str | None:
        if self.lent:
            return "code that was given its ptr"
        if self.was_captured:
            return "a GPU graph"
        if any(each._open_to_kernels for each in list(self.resources)):
            return "a kernel with its window or device communicator"
        return None

    # Its state.

    def require(self, operation: str) -> bool:
        while True:
            state = self.state
            action = ACTIONS[state][operation]
            if action in ("go", "skip"):
                return action == "go"
            if action == "refuse":
                raise self.closed_error() if self.closed else self._refusal(state)
            if action == "report":
                self.timekeeper.raise_pending()
                continue
            # RCCL would fail the communicator for good if it were called too early.
            status = self.settle()
            if action == "wait":
                return True
            if state is State.CREATING:
                self.identify(status)
            elif status == Result.Success and self.move(State.READY, [state]):
                self.timekeeper.set_reported(False)
            if self.state is state:
                self._raise_for(status)

    def status(self) -> int:
        """The library's view of this handle now. Asking changes nothing."""
        state, future = self.state, self.future
        if self.closed:
            raise self.closed_error()
        if state is State.CREATE_PENDING:
            raise self._refusal(state)
        if future and not future.done and (state is State.CREATING or self.timekeeper.deadline):
            return Result.InProgress  # its worker is asking the library, and two threads must not
        self.timekeeper.note_difference()
        if self.pending_error is not None:
            return getattr(self.pending_error, "status", Result.Timeout)
        launched = list(self.in_flight)  # another thread may make a call meanwhile
        status = self.holding(bindings.comm_get_async_error)
        if status != Result.InProgress and launched:
            self.launch_deferred(launched)
        return status

    def library_failure(self, calls: Sequence[CallRecord] = ()) -> NCCLError | None:
        """What the library has to report of a handle that seems healthy, from any thread."""
        status = Result.Success
        if self.state is State.READY:
            with suppress(Closed):
                status = self.holding(bindings.comm_get_async_error)
        if status in (Result.Success, Result.InProgress):
            return None
        return self.locate(symbols.error(status, "this communicator's work"), calls)

    def poll(self) -> int:
        """`status`, which also enforces the timeout of a call that returned early."""
        status = self.status()
        if status == Result.InProgress:
            self.timekeeper.check_deadline()
        return status

    # Waiting for it.

    @property
    def timeout(self) -> float | None:
        return self.timekeeper.timeout

    def wait(self, finished: Callable[[], bool], awaited: str) -> None:
        self.timekeeper.wait(finished, self.timeout, awaited)

    def await_submitted(self, seconds: float | None) -> None:
        """Wait for the calls that have been submitted. Each also has its own timeout."""
        if not self.reserved or self.worker == threading.get_ident():
            return
        try:
            if seconds is None:  # the timekeeper's wait would stop the clock of each call
                wait_until(lambda: not self.reserved, None)
            else:
                self.timekeeper.wait(lambda: not self.reserved, seconds, "the submitted calls")
        except KeyboardInterrupt:
            teardown.abort_briefly(self, INTERRUPTED)
            raise

    def settle(self) -> int:
        """Wait until no call is in progress, and return the status."""
        while (status := self.poll()) == Result.InProgress:
            deadline = self.timekeeper.deadline  # which `poll` enforces
            self.timekeeper.wait(
                lambda: self.poll() != Result.InProgress,
                None if deadline and deadline.seconds is not None else self.timeout,
                "an earlier call on this non-blocking communicator",
            )
        return status

    def synchronize(self, stream: object, seconds: float | None) -> None:
        """`wait_for`, on a stream as the program gave it."""

        def wait() -> None:
            awaited = "the work on the stream to finish in synchronize"
            self.wait_for(lambda: stream_handle(self, stream), seconds, awaited)

        # On a GPU, a call and the wait for it belong together: no other thread may come between.
        if self.last_caller == threading.get_ident() and self.device >= 0:
            claiming([self], wait)
        else:
            wait()

    def wait_for(self, stream: Callable[[], int], seconds: float | None, awaited: str) -> None:
        backend = _backend.get()
        known_stream, last_call = None, self.returned

        def finished() -> bool:
            nonlocal known_stream
            self.require("wait")
            # On the host, calls that succeeded are complete, whatever became of a peer since.
            if backend.on_gpu or self.timekeeper.reported or self.state is not State.READY:
                self._raise_for(status := self.poll())
                if status == Result.InProgress:
                    return False
            if known_stream is None:
                self.require("identify")
                known_stream = stream()
            if not backend.stream_done(self.device, known_stream):
                return False
            if backend.on_gpu:  # a kernel that gave up also finishes, so look for its error
                self._raise_for(self.poll())
            if self._cut_short:
                raise copy.copy(self._cut_short)
            self.saw_finish(last_call, known_stream)
            return True

        try:
            self.timekeeper.wait(finished, seconds, awaited)
        except KeyboardInterrupt:
            teardown.abort_briefly(self, INTERRUPTED)
            raise

    def is_idle(self) -> bool:
        """Whether the GPU has finished every call so far."""
        self.record_end()
        self.poll_events()
        return not self.pending_work and not self.in_flight

    @property
    def oldest_unfinished(self) -> int:
        """The number of the call that has been waited for longest, or else of the next call."""
        with suppress(IndexError):
            work = self.pending_work[0]
            return work.skipped_from or work.first
        return (not self.in_library and self.first_without_event) or self.returned + 1

    # Its errors.

    def locate(
        self,
        error: _Error,
        calls: Sequence[CallRecord] = (),
        place: tuple[int, int] | None = None,
    ) -> _Error:
        if error.comm_name is None and not self.is_null:
            error.comm_name, error.rank = self.name, self.rank if self.rank >= 0 else None
            error._extend(f"This is {self.title}{in_words(calls, place)}.")
        return error

    def _refusal(self, state: State) -> NcclInvalid:
        return self.locate(NcclInvalid(f"this communicator {REFUSALS[state]}."))

    def closed_error(self) -> NcclInvalid:
        why = self.teardown.why
        return self.locate(Closed(f"this communicator {why}: create one with Communicator.init()."))

    def _raise_for(self, status: int) -> None:
        if status in (Result.Success, Result.InProgress):
            return
        if self.state is State.STALLED:
            return self.timekeeper.raise_pending()
        error = self.pending_error or self.locate(symbols.error(status, "this communicator's work"))
        self.timekeeper.record_failure(error)
        raise copy.copy(error)

    @property
    def was_cut_short(self) -> bool:
        return self._cut_short is not None

    def cut_short(self, cause: str) -> None:
        """Call this before `cause` stops the handle's kernels, which end as if they were done."""
        if self.device < 0 or wait_until(self.is_idle, _EVENT_DELAY):
            return
        self.flag_failed(self.finished + 1, self.launched)
        error = NCCLError(
            Result.InvalidUsage,
            f"{cause} has stopped calls that had not been seen to finish, so their results are not "
            "there.",
            "Make them again on another communicator.",
        )
        self._cut_short = self.locate(error, self.history(self.launched)[:1])

    def failed(
        self,
        error: BaseException,
        first: int,
        culprit: CallRecord | None,
        place: tuple[int, int] | None,
        shared: bool,
    ) -> BaseException | None:
        # A blocking call decides by itself what becomes of the handle.
        in_blocking_call = self.future is not None and not self.future.returned
        recovering = in_blocking_call and self.timekeeper.reported  # as a shrink after a timeout is
        self.timekeeper.note_difference()
        if self.pending_error is not None and isinstance(error, Exception) and not recovering:
            if isinstance(self.pending_error, RanksDiffer):
                self.flag_failed(first, self.begun)
            return self.timekeeper.deliver()
        status = None
        with suppress(NcclInvalid, NCCLError):
            status = None if in_blocking_call else self.status()
        if status == Result.Success and not isinstance(error, RanksDiffer):
            self.retract()
        if shared and self.device < 0 and not culprit and status == Result.Success:
            return None  # its own calls were done
        first = culprit.sequence if culprit else first
        self.flag_failed(first, first if culprit else self.begun)
        if isinstance(error, RanksDiffer):
            dumping.after(self, error)
        if not isinstance(error, NCCLError):
            return None
        if self.state >= State.ABORTING:  # the library itself may blame anything
            detail = "The communicator was aborted while this call waited."
            return self.locate(NCCLError(error.status, detail))
        calls = [culprit] if culprit else self.history(first)
        error = self.locate(copy.copy(error), calls, culprit and place)
        if in_blocking_call:
            dumping.after(self, error)
            return error
        if error.status == Result.Timeout and (status == error.status or not shared):
            return self.timekeeper.library_timed_out(error)
        self.move(State.FAILED)
        if status == Result.Success:  # the library has only refused the call
            dumping.after(self, error)
        else:
            self.timekeeper.record_failure(error)
        return error

    # Its reductions.

    def in_rank_order(self, call: Request, at_once: bool) -> TwoPartCall | None:
        return rank_order.reroute(call, at_once)

    def fp8_kind(self) -> tuple[int | None, str]:
        if self._fp8 is None:
            gpu = _backend.get().architecture(self.device)
            kinds = {"ocp": elements.FP8_OCP, "fnuz": elements.FP8_FNUZ, None: None}
            where = f"this GPU ({gpu})" if gpu else "this library"
            self._fp8 = kinds[_faults.fp8_encoding(self.device)], where
        return self._fp8

    def custom_op(self, op: Any, element: Element) -> tuple[int, object]:
        if hasattr(op, "_code_for"):
            return op._code_for(self, element)
        if not (type(op) is int or isinstance(op, (np.integer, bindings.RedOp))):
            raise WrongType(
                f"op is {op!r}: pass nccl.core.SUM, PROD, MAX, MIN, AVG, or the result of "
                "create_pre_mul_sum()."
            )
        code = integer("op", op, 0)
        known = self.custom_ops.get(code)
        return (code, None) if known is None else known._code_for(self, element)


def open_handles() -> list[CommHandle]:
    return [handle for handle in snapshots.open_handles() if isinstance(handle, CommHandle)]


def job_rank() -> int | None:
    """The number by which a launcher knows this process, if one does."""
    from nccl._launch import launchers  # `import nccl.core` does without the launchers

    return next((placement.rank for placement in launchers.all_placements()), None)


@atexit.register
def _note_exit() -> None:
    for handle in open_handles():
        if not handle.closed:
            handle.seating.leave(Fate.EXITED)


def _disown_in_child() -> None:
    for handle in list(snapshots.handles):
        handle.seating.forget_in_child()
    for handle in open_handles():
        handle.disown("belongs to the process that forked this one")


os.register_at_fork(after_in_child=_disown_in_child)
