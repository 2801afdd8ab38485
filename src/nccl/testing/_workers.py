"""Processes that call the functions they are sent. Worker N is always rank N."""

from __future__ import annotations

import contextlib
import faulthandler
import importlib
import importlib.util
import io
import multiprocessing
import os
import pickle
import signal
import subprocess
import sys
import time
import traceback
from collections.abc import Callable, Mapping
from multiprocessing.connection import Connection, wait
from pathlib import Path
from typing import Any

from nccl._errors import NCCLError, PeerFailure
from nccl._launch import launchers
from nccl._launch.job import Job, describe_status
from nccl._waiting import wait_until
from nccl._wording import name_ranks
from nccl.testing._failures import RankError, rank_error

Task = Callable[[], Any]

# After a rank has reported the loss of a peer, the peer has this long to report the cause.
_LAST_WORDS_SECONDS = 2.0
_LOOK_SECONDS = 0.05


class _Portable(pickle.Pickler):
    """Refuses what a new interpreter could not look up."""

    def reducer_override(self, obj: Any) -> Any:
        if getattr(obj, "__module__", None) == "__main__":
            raise pickle.PicklingError(f"{obj!r} is defined in __main__")
        return NotImplemented


def _dumps(value: object, pickler: type[pickle.Pickler] = pickle.Pickler) -> bytes:
    if importlib.util.find_spec("cloudpickle"):
        pickler = importlib.import_module("cloudpickle").Pickler
    file = io.BytesIO()
    pickler(file).dump(value)
    return file.getvalue()


class Workers:
    """After a `run` that has raised, the workers may be out of step, and must be closed."""

    def __init__(
        self, environment: Callable[[int], Mapping[str, str]] = lambda _: os.environ
    ) -> None:
        """`environment` gives a rank's variables."""
        self._job, self._environment = Job(), environment
        self._connections: list[Connection] = []

    def run(self, nranks: int, task: Task, seconds: float | None) -> list[Any]:
        """Call `task` in the first `nranks` workers, which are started if need be."""
        try:
            message = _dumps(task, _Portable)
        except Exception:
            if self._connections:
                raise
            for _ in range(nranks):
                self._add(nranks, inherited=task)
        else:
            while len(self._connections) < nranks:
                self._add(nranks)
            for connection in self._connections[:nranks]:
                with contextlib.suppress(OSError):  # Its end is noticed below.
                    connection.send_bytes(message)
        return self._collect(nranks, seconds)

    def _add(self, nranks: int, inherited: Task | None = None) -> None:
        environment = self._job.environment(self._environment(len(self._connections)), nranks)
        ours, theirs = multiprocessing.Pipe()
        self._connections.append(ours)

        def in_fork() -> None:
            os.environ.clear()
            os.environ.update(environment)
            serve(theirs, inherited)

        with theirs:
            if inherited:
                self._job.fork(in_fork)
                return
            source = (
                f"import sys; sys.path[:] = {[p for p in sys.path if isinstance(p, str)]!a}\n"
                f"from {__name__} import Connection, serve; serve(Connection({theirs.fileno()}))"
            )
            options = {
                "env": environment,
                "stdin": subprocess.DEVNULL,
                "pass_fds": [theirs.fileno()],
            }
            self._job.start([sys.executable, "-c", source], **options)

    def _collect(self, nranks: int, seconds: float | None) -> list[Any]:
        pending = dict(enumerate(self._connections[:nranks]))
        results: dict[int, Any] = {}
        failures: list[RankError] = []

        def take_news() -> None:
            ended = dict(self._job.newly_ended())
            for rank, connection in list(pending.items()):
                with contextlib.suppress(EOFError, ConnectionError):
                    if connection.poll():
                        outcome = _unpack(rank, connection.recv_bytes())
                        del pending[rank]
                        if isinstance(outcome, RankError):
                            failures.append(outcome)
                        else:
                            (results[rank],) = outcome
                if rank in pending and rank in ended:
                    del pending[rank]
                    text = f"rank {rank} {describe_status(ended[rank])}{self._stack(rank)}"
                    failures.insert(0, rank_error(rank, text))

        def causes() -> list[RankError]:
            return [each for each in failures if not isinstance(each, (NCCLError, PeerFailure))]

        def settled_by(reasons: Callable[[], object], seconds: float | None) -> bool:
            def settled() -> bool:
                take_news()
                return not pending or bool(reasons())

            return wait_until(settled, seconds, lambda _: wait(pending.values(), _LOOK_SECONDS))

        if not settled_by(lambda: failures, seconds):
            self._job.send(signal.SIGTERM)
            wait_until(lambda: all(map(self._stack, pending)), _LAST_WORDS_SECONDS)
            time.sleep(_LOOK_SECONDS)  # A stack is written a line at a time.
            stacks = "".join(f"\n\nRank {rank}:{self._stack(rank)}" for rank in pending)
            raise TimeoutError(f"{name_ranks(pending)} did not finish in {seconds:g} s{stacks}")
        if failures:
            settled_by(causes, _LAST_WORDS_SECONDS)
            raise (causes() or failures)[0]
        return [results[rank] for rank in range(nranks)]

    def _stack(self, rank: int) -> str:
        with contextlib.suppress(OSError):
            if text := _stack_file(self._job.folder, rank).read_text(errors="replace").strip():
                return f"\n{text}"
        return ""

    def close(self) -> None:
        self._job.close()
        for connection in self._connections:
            connection.close()


def _stack_file(folder: str, rank: object) -> Path:
    return Path(folder, f"stack-{rank}")


def _unpack(rank: int, message: bytes) -> tuple[Any] | RankError:
    text, content = pickle.loads(message)
    try:
        value = pickle.loads(content)
    except Exception as error:
        if not text:
            return rank_error(
                rank, f"the result of rank {rank} cannot be unpickled: {error}", error
            )
        value = None
    return rank_error(rank, f"rank {rank} failed: {text}", value) if text else (value,)


def serve(connection: Connection, inherited: Task | None = None) -> None:
    """A worker's main loop."""
    stacks = _stack_file(os.environ[launchers.FOLDER_VARIABLE], os.environ[launchers.RUN.rank])
    with stacks.open("w") as file, contextlib.suppress(EOFError):
        faulthandler.enable(file)
        faulthandler.register(signal.SIGTERM, file)
        if inherited:
            connection.send(_attempt(inherited))
        while True:
            message = connection.recv_bytes()
            connection.send(_attempt(lambda: pickle.loads(message)()))  # noqa: B023


def _attempt(task: Task) -> tuple[str, bytes]:
    """The traceback if there is one, and the pickled result or exception."""
    try:
        return "", _dumps(task())
    except BaseException as error:
        headline = "".join(traceback.format_exception_only(error)).strip()
        text = f"{headline}\n\n{traceback.format_exc()}".rstrip()
        with contextlib.suppress(Exception):
            return text, _dumps(error)
        return text, b""
    finally:
        for stream in (sys.stdout, sys.stderr):
            with contextlib.suppress(Exception):
                stream.flush()
