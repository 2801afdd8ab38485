"""What every way of passing a few bytes between ranks that have no communicator has in common."""

from __future__ import annotations

import contextlib
import json
import math
import queue
import threading
import time
from collections.abc import Callable, Iterator
from typing import Any, TypeVar

from nccl._errors import NcclInvalid, NCCLTimeoutError, PeerFailure
from nccl._waiting import say, wait_until

T = TypeVar("T")
Message = dict[str, Any]
#: From every rank's report, every rank's verdict.
Decide = Callable[[list[Message]], list[Message]]

SECONDS_BEFORE_NOTICE = 5.0
_CALL_SECONDS = 0.05


class Deadline:
    """One timeout over several waits, all of which Ctrl-C can end. A long one is reported."""

    def __init__(self, seconds: float | None, rank: int | None = None) -> None:
        self.awaited = "the other ranks"
        #: A sentence on where the ranks meet, and on what may keep them apart there.
        self.hint = ""
        #: Set while another rank is better placed to say who is missing.
        self.quiet = False
        self._seconds, self._rank = seconds, rank
        self._start = time.monotonic()
        self._notice_after = SECONDS_BEFORE_NOTICE

    def __str__(self) -> str:
        return f"{self._seconds or 0:g} s"

    def remaining(self) -> float:
        """Seconds left, which may be infinite. Raises once there are none."""
        if self._seconds is None:
            return math.inf
        left = self._start + self._seconds - time.monotonic()
        if left <= 0:
            error = NCCLTimeoutError(
                f"timed out after {self} waiting for {self.awaited}. Check that "
                "every rank was started and makes this call, or allow a longer timeout"
                + self._hint()
            )
            error.rank = self._rank
            raise error
        return left

    def keep_waiting(self) -> float:
        """`remaining`, which now and then also says what for."""
        left, waited = self.remaining(), time.monotonic() - self._start
        if waited >= self._notice_after and self._rank is not None and not self.quiet:
            self._notice_after = waited * 10
            say(f"rank {self._rank} has waited {waited:.0f} s for {self.awaited}{self._hint()}")
        return left

    def _hint(self) -> str:
        return f". {self.hint}" if self.hint else ""

    @contextlib.contextmanager
    def paused(self) -> Iterator[None]:
        """Leave out of the count some slow work that is no wait for others."""
        before = time.monotonic()
        yield
        self._start += time.monotonic() - before

    def poll(self, finished: Callable[[], bool], gap: float = 0) -> None:
        """Wait until `finished` is true, asking at most once in `gap` seconds."""
        wait_until(finished, None, lambda s: time.sleep(min(max(s, gap), self.keep_waiting())))


class Errands:
    """One thread for foreign code that may block for good. It can be left behind."""

    def __init__(self) -> None:
        self._asked: queue.SimpleQueue[Callable[[], None] | None] = queue.SimpleQueue()
        threading.Thread(target=self._serve, name="nccl4py-bootstrap", daemon=True).start()

    def _serve(self) -> None:
        for errand in iter(self._asked.get, None):
            errand()

    def call(self, function: Callable[[], T], deadline: Deadline) -> T:
        outcome: queue.SimpleQueue[tuple[Any, BaseException | None]] = queue.SimpleQueue()

        def errand() -> None:
            try:
                outcome.put((function(), None))
            except BaseException as error:
                outcome.put((None, error))

        self._asked.put(errand)
        while True:
            try:
                result, error = outcome.get(timeout=_CALL_SECONDS)
            except queue.Empty:
                pass
            else:
                if error is not None:
                    raise error
                return result
            deadline.keep_waiting()

    def close(self) -> None:
        self._asked.put(None)


class PeerTimeout(PeerFailure, NCCLTimeoutError):
    """Another rank's time ran out."""


def describe_failure(rank: int, error: BaseException) -> Message:
    """An error in the form that travels, short enough for one MPI record."""
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    while len(json.dumps(cause)) > 1000:
        cause = cause[: min(len(cause), 1000) * 3 // 4] + "..."
    text = f"rank {rank} failed during bootstrap: {cause}"
    return {"failure": text, "peer": rank, "timeout": isinstance(error, TimeoutError)}


def raise_if_failure(message: Message) -> None:
    """Raise what `describe_failure` described, or a refusal, if this message holds that."""
    if "failure" in message:
        error = (PeerTimeout if message.get("timeout") else PeerFailure)(message["failure"])
        error.peer = message.get("peer")
        raise error
    if "refusal" in message:
        raise NcclInvalid(message["refusal"])


class Channel:
    """One rank's end of one bootstrap. This class itself serves a rank that has no peers."""

    #: The least time between two calls of `check`.
    check_seconds = 0.25

    def agree(self, report: Message, decide: Decide) -> Message:
        """Collect every rank's report, and give each the verdict that `decide` has for it."""
        return decide([report])[0]

    def announce(self, failure: Message) -> None:
        """Tell the ranks that are still waiting that this one has given up."""

    def check(self) -> None:
        """After the verdict: raise if it has become pointless to wait for the others."""

    def silent_ranks(self) -> list[int]:
        """After the verdict, on rank 0: the ranks that should have been heard from by now."""
        return []

    def close(self) -> None:
        """Release what the exchange used."""


class Through(Channel):
    """A channel that does its work through another."""

    inner = Channel()

    def agree(self, report: Message, decide: Decide) -> Message:
        verdict = self.inner.agree(report, decide)
        self.check_seconds = self.inner.check_seconds
        return verdict

    def announce(self, failure: Message) -> None:
        self.inner.announce(failure)

    def check(self) -> None:
        self.inner.check()

    def silent_ranks(self) -> list[int]:
        return self.inner.silent_ranks()

    def close(self) -> None:
        self.inner.close()
