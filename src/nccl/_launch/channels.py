"""What every way of passing a few bytes between ranks that have no communicator has in common."""

from __future__ import annotations

import contextlib
import json
import math
import os
import queue
import sys
import tempfile
import threading
import time
from collections.abc import Callable
from typing import Any, TypeVar

from nccl._errors import NcclInvalid, PeerFailure
from nccl._waiting import wait_until

T = TypeVar("T")
Message = dict[str, Any]
#: From every rank's report, every rank's verdict.
Decide = Callable[[list[Message]], list[Message]]

SECONDS_BEFORE_NOTICE = 5.0
_CALL_SECONDS = 0.05


class Deadline:
    """One time limit over several waits, all of which Ctrl-C can end. A long one is reported."""

    def __init__(self, seconds: float | None, rank: int | None = None) -> None:
        self.awaited = "the other ranks"
        #: Set while another rank is better placed to say who is missing.
        self.quiet = False
        self._seconds, self._rank = seconds, rank
        self._start = time.monotonic()
        self._notice_after = SECONDS_BEFORE_NOTICE

    def remaining(self) -> float:
        """Seconds left, which may be infinite. Raises once there are none."""
        if self._seconds is None:
            return math.inf
        left = self._start + self._seconds - time.monotonic()
        if left <= 0:
            raise TimeoutError(
                f"timed out after {self._seconds:g} s waiting for {self.awaited}. Check that "
                "every rank was started and makes this call, or allow a longer timeout"
            )
        return left

    def keep_waiting(self) -> float:
        """`remaining`, which now and then also says what for."""
        left, waited = self.remaining(), time.monotonic() - self._start
        if waited >= self._notice_after and self._rank is not None and not self.quiet:
            self._notice_after = waited * 10
            notice = f"nccl4py: rank {self._rank} has waited {waited:.0f} s for {self.awaited}\n"
            with contextlib.suppress(AttributeError, OSError, ValueError):  # It may be closed.
                sys.stderr.write(notice)
        return left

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


class PeerTimeout(PeerFailure, TimeoutError):
    """Another rank's time ran out."""


def describe_failure(rank: int, error: BaseException) -> Message:
    """An error in the form that travels, short enough for one MPI record."""
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    while len(json.dumps(cause)) > 1000:
        cause = cause[: min(len(cause), 1000) * 3 // 4] + "..."
    text = f"rank {rank} failed during bootstrap: {cause}"
    return {"failure": text, "timeout": isinstance(error, TimeoutError)}


def raise_if_failure(message: Message) -> None:
    """Raise what `describe_failure` described, or a refusal, if this message holds that."""
    if "failure" in message:
        raise (PeerTimeout if message.get("timeout") else PeerFailure)(message["failure"])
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

    def close(self) -> None:
        """Release what the exchange used."""


class FolderStore:
    """A store whose keys are files, readable by this user only."""

    def __init__(self, folder: str, job: str = "") -> None:
        self._folder = folder
        self._prefix = os.path.join(folder, f"{os.getuid()}-{job}-")

    def _path(self, key: str) -> str:
        return self._prefix + key.replace("/", "-")

    def set(self, key: str, value: bytes) -> None:
        descriptor, draft = tempfile.mkstemp(dir=self._folder)
        with open(descriptor, "wb") as file:
            file.write(value)
        os.replace(draft, self._path(key))

    def get(self, key: str) -> bytes | None:
        # Opening the folder makes an NFS client look again at names that it found missing.
        os.close(os.open(self._folder, os.O_RDONLY))
        try:
            with open(self._path(key), "rb") as file:
                return file.read()
        except FileNotFoundError:
            return None

    def discard(self, key: str) -> None:
        with contextlib.suppress(OSError):
            os.unlink(self._path(key))

    def mark_exited(self, rank: int) -> None:
        """For a launcher: record that a rank has ended, so that nobody waits for it."""
        self.set(f"exited/{rank}", b"")

    def has_exited(self, rank: int) -> bool:
        return os.path.exists(self._path(f"exited/{rank}"))
