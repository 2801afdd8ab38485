"""Passing a few bytes between ranks that have no communicator yet."""

from __future__ import annotations

import contextlib
import json
import os
import tempfile
import threading
import time
from collections.abc import Callable, Iterable
from typing import Any, Protocol, TypeVar

from nccl._errors import PeerFailure

T = TypeVar("T")
Message = dict[str, Any]

_LONGEST_PAUSE = 0.05
_COURTESY_SECONDS = 0.5


class Deadline:
    """One time limit over several waits, all of which Ctrl-C can end."""

    def __init__(self, seconds: float | None) -> None:
        self.awaited = "the other ranks"
        self._seconds = seconds
        self._start = time.monotonic()

    def remaining(self) -> float | None:
        """Seconds left, or None for no limit. Raises once there are none."""
        if self._seconds is None:
            return None
        left = self._start + self._seconds - time.monotonic()
        if left <= 0:
            raise TimeoutError(
                f"timed out after {self._seconds:g} s waiting for {self.awaited}. Check that "
                "every rank was started and makes this call, or allow a longer timeout"
            )
        return left

    def pause(self) -> None:
        """Sleep between two polls, for longer as the wait grows."""
        self.remaining()
        time.sleep(min(_LONGEST_PAUSE, 0.0005 + (time.monotonic() - self._start) / 20))

    def call(self, function: Callable[[], T]) -> T:
        """Call foreign code that may block for good, on a thread that can be left behind."""
        results: list[T] = []
        errors: list[BaseException] = []

        def work() -> None:
            try:
                results.append(function())
            except BaseException as error:
                errors.append(error)

        thread = threading.Thread(target=work, name="nccl4py-bootstrap", daemon=True)
        thread.start()
        thread.join(_LONGEST_PAUSE)
        while thread.is_alive():
            self.remaining()
            thread.join(_LONGEST_PAUSE)
        if errors:
            raise errors[0]
        return results[0]


class PeerTimeout(PeerFailure, TimeoutError):
    """Another rank's time ran out."""


def describe_failure(rank: int, error: BaseException) -> Message:
    """An error in the form that travels, short enough for one MPI record."""
    cause = f"{type(error).__name__}: {error}".removesuffix(": ")
    while len(json.dumps(cause)) > 1000:
        cause = cause[: min(len(cause), 1000) * 3 // 4] + "..."
    text = f"rank {rank} failed during bootstrap: {cause}"
    return {"failure": text, "timeout": isinstance(error, TimeoutError)}


def raise_if_failure(message: Message | None) -> None:
    """Raise what `describe_failure` described, if this message holds that."""
    if message and "failure" in message:
        raise (PeerTimeout if message.get("timeout") else PeerFailure)(message["failure"])


def name_ranks(ranks: Iterable[int]) -> str:
    """'rank 1' or 'ranks 1, 2', cut short in a large job."""
    names = [str(rank) for rank in ranks]
    more = f" and {len(names) - 8} more" if len(names) > 8 else ""
    return f"rank{'s' * (len(names) > 1)} {', '.join(names[:8])}{more}"


class Channel(Protocol):
    """One rank's end of one bootstrap."""

    def agree(self, report: Message, decide: Callable[[list[Message]], Message]) -> Message:
        """Collect every rank's report, and give each what `decide` makes of them."""
        ...

    def announce(self, failure: Message) -> None:
        """Tell the ranks that are still waiting that this one has given up."""

    def check(self) -> None:
        """Raise if another rank has announced a failure."""

    def close(self) -> None:
        """Release what the exchange used."""


class Alone:
    """The channel of a rank that has no peers."""

    def agree(self, report: Message, decide: Callable[[list[Message]], Message]) -> Message:
        return decide([report])

    def announce(self, failure: Message) -> None:
        pass

    def check(self) -> None:
        pass

    def close(self) -> None:
        pass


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


class StoreChannel:
    """An exchange through a store that may hold anything from earlier calls, jobs or restarts.

    Every call draws a random token, and a rank believes only messages that quote its own:

    1. rank r writes its token to ``up/r``;
    2. rank 0 writes both tokens to ``down/r``;
    3. rank r writes both, with its report, to ``up/r``;
    4. once it has every report, rank 0 writes both, with the verdict, to ``down/r``.
    """

    def __init__(self, store: Any, rank: int, nranks: int, deadline: Deadline) -> None:
        self._store, self._rank, self._nranks, self._deadline = store, rank, nranks, deadline
        self._folder = store if isinstance(store, FolderStore) else None
        # A waiting get() on one of torch's stores would lock out the store's other users.
        self._has_check = type(store).__module__.startswith("torch.")
        self._token = os.urandom(12).hex()
        self._root_token = self._token if rank == 0 else None

    def _write(self, key: str, message: Message, deadline: Deadline | None = None) -> None:
        value = json.dumps(message).encode()
        (deadline or self._deadline).call(lambda: self._store.set(f"nccl4py/{key}", value))

    def _read(self, key: str, deadline: Deadline | None = None) -> Message:
        """The message under a key: empty if there is none, or none that we could have written."""

        def fetch() -> Any:
            name = f"nccl4py/{key}"
            with contextlib.suppress(KeyError, FileNotFoundError):
                if not self._has_check or self._store.check([name]):
                    return self._store.get(name)

        value = (deadline or self._deadline).call(fetch)
        try:
            message = json.loads(value or "{}")
        except ValueError:
            return {}
        return message if isinstance(message, dict) else {}

    def agree(self, report: Message, decide: Callable[[list[Message]], Message]) -> Message:
        return self._lead(report, decide) if self._rank == 0 else self._follow(report)

    def _lead(self, report: Message, decide: Callable[[list[Message]], Message]) -> Message:
        if not (self._folder or self._has_check):
            self._write(f"failed/{self._token}", {})  # So that polling it cannot block.
        tokens: dict[int, str] = {}
        reports = {0: report}
        while missing := [rank for rank in range(self._nranks) if rank not in reports]:
            self._deadline.awaited = f"{name_ranks(missing)} of {self._nranks} to join"
            for rank in missing:
                message = self._read(f"up/{rank}")
                if message.get("root") == self._token:
                    reports[rank] = message["report"]
                elif "root" not in message and message.get("token") not in (None, tokens.get(rank)):
                    tokens[rank] = message["token"]
                    self._write(f"down/{rank}", {"token": tokens[rank], "root": self._token})
                else:
                    self._check_alive(rank)
            if len(reports) < self._nranks:
                failure = self._read(f"failed/{self._token}")
                if failure.get("timeout"):  # Only this rank knows who is missing.
                    absent = name_ranks(rank for rank in missing if rank not in reports)
                    failure["failure"] += f". Rank 0 was still waiting for {absent}"
                raise_if_failure(failure)
                self._deadline.pause()
        verdict = decide([reports[rank] for rank in range(self._nranks)])
        for rank, token in tokens.items():
            self._write(f"down/{rank}", {"token": token, "root": self._token, "verdict": verdict})
        return verdict

    def _follow(self, report: Message) -> Message:
        up, down = f"up/{self._rank}", f"down/{self._rank}"
        self._deadline.awaited = "rank 0 to join"
        self._write(up, {"token": self._token})
        while True:
            message = self._read(down)
            if message.get("token") != self._token:
                self._check_alive(0)
            elif "verdict" in message:
                return message["verdict"]
            elif message["root"] != self._root_token:
                self._root_token = message["root"]
                self._deadline.awaited = f"all {self._nranks} ranks to join (rank 0 has)"
                self._write(up, {**message, "report": report})
            else:
                raise_if_failure(self._read(f"failed/{self._root_token}"))
            self._deadline.pause()

    def _check_alive(self, rank: int) -> None:
        if self._folder and self._folder.has_exited(rank):
            # This one may have left only because another had.
            gone = name_ranks(filter(self._folder.has_exited, range(self._nranks)))
            raise RuntimeError(
                f"{gone} exited before all had joined: every rank must make the call"
            )

    def announce(self, failure: Message) -> None:
        if self._root_token:
            self._write(f"failed/{self._root_token}", failure, Deadline(_COURTESY_SECONDS))

    def check(self) -> None:
        try:
            message = self._read(f"failed/{self._root_token}", Deadline(_COURTESY_SECONDS))
        except Exception:
            return  # A rank that is already through may have closed the store.
        raise_if_failure(message)

    def close(self) -> None:
        if self._folder:
            self._folder.discard(f"nccl4py/up/{self._rank}")
            self._folder.discard(f"nccl4py/down/{self._rank}")
