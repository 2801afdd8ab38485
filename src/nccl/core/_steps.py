"""Library calls that wait for other ranks: creating, finalizing, suspending, registering.

A blocking call cannot be interrupted, so it runs on a thread of its own while the caller watches
the deadline and Ctrl-C. The communicator thereby keeps the mode that was asked for. In a group,
steps wait for its end and then run together, as one group of the library's.
"""

from __future__ import annotations

import time
from collections.abc import Callable
from contextlib import ExitStack, suppress

from nccl import _runtime, bindings
from nccl._errors import NCCLError
from nccl._waiting import Background, expiry, resolve_timeout, wait_until
from nccl.bindings import Result
from nccl.bindings._internal import symbols
from nccl.core._compiled.base import defer_step
from nccl.core._link import Deadline, Link
from nccl.core.cuda import CudaDeviceContext


class Step:
    """One call on `link`, or one that makes `child`, or both.

    `undo` runs if the call is dropped or fails. Expiry and Ctrl-C abort both links.
    """

    def __init__(
        self,
        awaited: str,
        call: Callable[[], object] | None,
        *,
        link: Link | None = None,
        child: Link | None = None,
        timeout: float | None = None,
        undo: Callable[[], object] | None = None,
    ) -> None:
        self.awaited = awaited
        self.call = call
        self.link = link
        self.child = child
        self.links = [each for each in (link, child) if each is not None]
        self.seconds = timeout
        self.undo = undo

    def submit(self) -> None:
        if not defer_step(self):
            self.run_together([self])

    def cancel(self) -> None:
        if self.child:
            self.child.close("was never made: the call failed, or its group was left", abort=True)
        if self.undo:
            self.undo()

    def perform(self) -> None:
        assert self.call is not None
        device = self.links[0].device
        if device < 0 or not _runtime.available():
            self.call()
            return
        with CudaDeviceContext(device):
            self.call()

    def conclude(self) -> None:
        """Record that the library has taken the call."""
        for link in self.links:
            link.ready = False
        if not self.links[0].blocking:
            if self.child:
                self.child.parent = self.link
            if self.seconds is not None:
                when = time.monotonic() + self.seconds
                for link in self.links:
                    link.deadline = Deadline(when, self.seconds, self.awaited, self.links)
        elif self.child and self.child.handle:
            status = self.child.status()
            # A quick peer may have failed it already; its rank is still needed, as for shrink.
            if status != Result.InProgress:
                with suppress(NCCLError):
                    self.child.ask_identity()
            self.child.ready = status == Result.Success and self.child.identified

    @staticmethod
    def run_together(steps: list[Step]) -> None:
        destroys = [step for step in steps if isinstance(step, Destroy)]
        calls = [step for step in steps if not isinstance(step, Destroy)]
        try:
            if calls:
                _run(calls)
        finally:
            # All start before any is awaited, since one may wait for another.
            started = [step for step in destroys if step.start()]
        for step in started:
            step.links[0].await_destruction()


class Destroy(Step):
    """The destruction of a link, which goes ahead even if its group is dropped."""

    def __init__(self, link: Link) -> None:
        super().__init__("", None, link=link)

    def start(self) -> bool:
        link = self.links[0]
        was_open = not link.closed
        link.close("has been destroyed", abort=False)
        return was_open

    def cancel(self) -> None:
        self.start()


def submit(
    link: Link, awaited: str, call: Callable[[], object], undo: Callable[[], object]
) -> None:
    """Run a waiting call on an open link, under the default timeout."""
    Step(awaited, call, link=link, timeout=resolve_timeout(None), undo=undo).submit()


def _perform(steps: list[Step]) -> None:
    with ExitStack() as stack:
        for step in steps:
            for link in step.links:
                stack.enter_context(link)
        if len(steps) > 1:
            bindings.group_start()
            stack.callback(bindings.group_end)
        for step in steps:
            step.perform()
    for step in steps:
        if step.link:  # the library may yet fill in a slot that the call refers to
            step.link.keep_until_idle(step.call)
    symbols.forget_last_message()


def _perform_supervised(steps: list[Step]) -> None:
    _perform(steps)
    # A borrowed handle may turn out non-blocking, and RCCL then keeps state in this thread.
    for link in [step.link for step in steps if step.link]:
        wait_until(lambda link=link: link.status() != Result.InProgress, None)


def _run(steps: list[Step]) -> None:
    try:
        for step in steps:
            if step.link and not step.link.blocking:
                step.link.settle()  # the group's other calls may be in progress
        if any(step.links[0].blocking for step in steps):
            _supervise(steps)
        else:
            _perform(steps)
        for step in steps:
            step.conclude()
    except BaseException:
        for step in steps:
            step.cancel()
        raise


def _supervise(steps: list[Step]) -> None:
    timed = [step for step in steps if step.seconds is not None]
    first = min(timed, key=lambda step: step.seconds or 0, default=steps[0])
    worker = Background(lambda: _perform_supervised(steps))
    why = "was aborted when its wait was interrupted"
    try:
        worker.start()
        if not worker.wait(first.seconds):
            why = "was aborted when a wait timed out"
            raise expiry(first.seconds, first.awaited)
    except BaseException:
        for step in steps:
            for link in step.links:
                link.close(why, abort=True)
        first.links[0].expire()
        raise
    aborted = [link for step in steps for link in step.links if link.aborting]
    if aborted and isinstance(worker.error, NCCLError):
        raise aborted[0].aborted_error(worker.error.status)
    if worker.error:
        raise worker.error
