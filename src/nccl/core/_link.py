"""The life of one library communicator: pending, open, closed."""

from __future__ import annotations

import operator
import os
import time
import weakref
from contextlib import suppress
from typing import Any, NamedTuple, SupportsIndex

import numpy as np

from nccl import _library, _runtime, bindings
from nccl._errors import Closed, NCCLError, NcclInvalid, WrongType
from nccl._waiting import Background, expiry, resolve_timeout, wait_until, warn
from nccl.bindings import RedOp, Result
from nccl.bindings._internal import native, symbols
from nccl.core import _teardown
from nccl.core._compiled import elements
from nccl.core._compiled.base import Element, LinkBase
from nccl.core._compiled.refusals import integer

# ROCm 7.2.0 and 7.11 hang in an all-to-all of one rank.
_LONE_ALLTOALL_HANGS = range(22707, 22804)
_OCP_GPUS = ("gfx950", "gfx12")
# RCCL 2.20 has only FNUZ. In these later versions the encoding is not established: on GPUs with OCP
# hardware, and on GPUs with no fp8 hardware.
_OCP_FP8_UNKNOWN = range(22100, 22600)
_SOFTWARE_FP8_UNKNOWN = range(22600, 22800)
_ABORT_WAIT = 5.0
_ABORT_WAIT_IF_HELD = 0.5
_ABORT_WAIT_AFTER_EXPIRY = 0.1
_SLOW_DESTROY = 30.0

_all: weakref.WeakSet[Link] = weakref.WeakSet()
# Until it is freed, the library may write to a link of ours and read what that keeps.
_unfreed: set[Link] = set()


class Deadline(NamedTuple):
    """The timeout of a call that returned early, and the links that its expiry aborts."""

    when: float
    seconds: float
    awaited: str
    links: list[Link]


class Link(LinkBase):
    """What the `Communicator` objects and resources over one handle share."""

    def __init__(self, blocking: bool = True) -> None:
        self.blocking = blocking
        self.identified = False  # rank, nranks and device have come from the library
        self.aborting = False
        self.why_closed = "is closed"
        self.refusal = ""  # why an open link cannot communicate now
        self.finalized = False
        self.parent: Link | None = None  # set while a non-blocking parent is making this link
        self.deadline: Deadline | None = None
        self.kept: list[object] = []
        self.resources: list[Any] = []
        self.reaper: Background | None = None
        self._fp8: tuple[int | None, str] | None = None

    @classmethod
    def null(cls, why: str = "is null") -> Link:
        link = cls()
        link.discard(why)
        return link

    @classmethod
    def owned(cls, blocking: bool) -> Link:
        """A link for the library to fill in."""
        link = cls(blocking)
        _unfreed.add(link)
        _all.add(link)
        return link

    @classmethod
    def of(cls, comm: Link | SupportsIndex | None) -> Link:
        """The link for a handle. One that is already known is shared, so closing it is seen."""
        if isinstance(comm, Link):
            return comm
        handle = 0 if comm is None else integer("ptr", comm, 0, 2**63 - 1)
        if not handle:
            return cls.null()
        for link in _snapshot():
            if link.handle == handle and not link.closed:
                # The address may have been freed and reused through nccl.bindings.
                link.identified = link.ready = False
                return link
        link = cls()
        link.handle = handle
        _all.add(link)
        return link

    def closed_error(self) -> NcclInvalid:
        return Closed(f"this communicator {self.why_closed}: create one with Communicator.init().")

    def aborted_error(self, status: int) -> NCCLError:
        """For a call that an abort has ended: the library itself may blame anything."""
        return NCCLError(status, "The communicator was aborted while this call waited.")

    def may_get_handle(self) -> bool:
        """Whether the library may yet store a handle here."""
        parent = self.parent
        with suppress(NcclInvalid):
            return self.held or (parent is not None and parent.status() == Result.InProgress)
        return False

    def status(self) -> int:
        """The library's view of this link now."""
        with self as handle:
            if not handle and (parent := self.parent):
                status = parent.status()
                if status != Result.Success:
                    return status
                handle = self.handle
            if not handle:
                raise NcclInvalid(
                    "this communicator is made when its group ends: use it after that."
                )
            self.parent = None
            pending = list(self.unissued)
            status = bindings.comm_get_async_error(handle)
        if status != Result.InProgress:
            for key in pending:  # another thread may have made a call since
                self.unissued.pop(key, None)
            self.deadline = None
        return status

    def poll(self) -> int:
        """`status`, which also enforces the timeout of a call that returned early."""
        status = self.status()
        if (deadline := self.deadline) and time.monotonic() >= deadline.when:
            for link in deadline.links:
                link.expire()
            raise expiry(deadline.seconds, deadline.awaited)
        return status

    def settle(self) -> int:
        """Wait until no call is in progress, and return the status."""
        status = self.poll()
        if status == Result.InProgress:
            seconds = None if self.deadline else resolve_timeout(None)
            if not wait_until(lambda: self.poll() != Result.InProgress, seconds):
                self.expire()
                raise expiry(seconds, "an earlier call on this non-blocking communicator")
            status = self.status()
        return status

    def raise_for(self, status: int) -> None:
        if status not in (Result.Success, Result.InProgress):
            raise symbols.error(status, "the communicator has failed")

    def identify(self) -> Link:
        """Learn the rank, size and device, waiting for a non-blocking init if need be."""
        if self.closed:
            raise self.closed_error()
        if not self.identified:
            self.raise_for(self.settle())
            self.ask_identity()
        return self

    def ask_identity(self) -> None:
        with self as handle:
            self.rank = bindings.comm_user_rank(handle)
            self.nranks = bindings.comm_count(handle)
            self.device = bindings.comm_cu_device(handle)
        library = _library.load()
        self.lone_alltoall_hangs = (
            self.nranks == 1
            and library.backend == "rccl"
            and library.version_code in _LONE_ALLTOALL_HANGS
        )
        self.identified = True

    def prepare(self) -> Link:
        """Return once the link can take a call, or raise why it cannot."""
        if self.refusal and not self.closed:
            raise NcclInvalid(f"this communicator {self.refusal}.")
        if not self.ready or self.closed:
            self.identify()
            # RCCL would fail the communicator for good if it were called too early.
            self.raise_for(self.settle())
            self.ready = not self.refusal
        return self

    def refuse(self, why: str) -> None:
        self.refusal = why
        self.ready = False

    def fp8_kind(self) -> tuple[int | None, str]:
        """Which fp8 encoding reductions here assume, if that is known, and where here is."""
        if self._fp8 is None:
            library = _library.load()
            gpu = "" if library.backend == "host" else _runtime.architecture(self.device)
            kind = _fp8_encoding(gpu, library.version_code) if gpu else elements.FP8_OCP
            self._fp8 = kind, f"this GPU ({gpu})" if gpu else "this library"
        return self._fp8

    def custom_op(self, op: Any, element: Element) -> int:
        """The library's code for any `op` other than an `NcclRedOp`."""
        if hasattr(op, "_code_for"):
            return op._code_for(self, element)
        if type(op) not in (int, RedOp) and not isinstance(op, np.integer):
            raise WrongType(
                f"op is {op!r}: pass nccl.core.SUM, PROD, MAX, MIN, AVG, or the result of "
                "create_pre_mul_sum()."
            )
        code = integer("op", operator.index(op), 0)
        for resource in list(self.resources):
            if getattr(resource, "_code", None) == code:
                return resource._code_for(self, element)
        return code

    def discard(self, why: str) -> bool:
        """Close the link to further calls, and free nothing. False if it was closed already."""
        if not self.closed:
            self.why_closed = why
        return self.shut()

    def close(self, why: str, abort: bool) -> None:
        """Close the link and start to free it. An abort overtakes a destroy that is waiting."""
        self.aborting |= abort
        if self.discard(why):
            self.reaper = _teardown.start(self)

    def expire(self, why: str = "was aborted when a wait timed out") -> None:
        """Abort, without keeping the caller from its exception for long."""
        self.close(why, abort=True)
        if self.reaper:
            self.reaper.wait(_ABORT_WAIT_AFTER_EXPIRY)

    def abort(self) -> None:
        again = self.aborting
        self.close("has been aborted", abort=True)
        if self.reaper and not again and wait_until(lambda: not self.held, _ABORT_WAIT_IF_HELD):
            self.reaper.wait(_ABORT_WAIT)

    def await_destruction(self) -> None:
        reaper, seconds = self.reaper, resolve_timeout(None)
        # The teardown waits for the call that a signal handler has interrupted.
        if reaper is None or (self.held and native.is_interrupting()):
            return
        try:
            ended = reaper.wait(min(seconds or _SLOW_DESTROY, _SLOW_DESTROY))
            if not ended and (seconds is None or seconds > _SLOW_DESTROY):
                warn(
                    "destroy() is still waiting. It waits for this communicator's operations, for "
                    "GPU graphs that captured it to be deleted, and for ranks on this machine."
                )
                ended = reaper.wait(seconds and seconds - _SLOW_DESTROY)
        except BaseException:
            self.aborting = True
            raise
        if not ended:
            self.aborting = True
            # A destroy that is inside the library cannot be aborted: it may free at any moment.
            fate = "is closed, and its teardown goes on in the background"
            raise expiry(seconds, "the communicator to be destroyed", fate)
        if reaper.error:
            raise reaper.error

    def release_resources(self) -> None:
        for resource in list(self.resources):
            with suppress(NCCLError):
                resource._release(self.handle)

    def forget(self) -> None:
        """Drop what was kept for the library, which has freed the communicator."""
        self.kept, self.resources, self.deadline = [], [], None
        self.unissued.clear()
        _unfreed.discard(self)


def _fp8_encoding(gpu: str, version: int) -> int | None:
    if gpu.startswith("gfx94") or version < _OCP_FP8_UNKNOWN.start:
        return elements.FP8_FNUZ
    if gpu.startswith(_OCP_GPUS):
        return None if version in _OCP_FP8_UNKNOWN else elements.FP8_OCP
    return None if version in _SOFTWARE_FP8_UNKNOWN else elements.FP8_FNUZ


def _snapshot() -> list[Link]:
    while True:
        with suppress(RuntimeError):  # another thread added a link meanwhile
            return list(_all)


def _disown_in_child() -> None:
    for link in _snapshot():
        link.discard("belongs to the process that forked this one")
        link.reaper = None


os.register_at_fork(after_in_child=_disown_in_child)
