"""The worker processes behind `support.ranks`. Worker N is always rank N."""

import atexit
import functools
import multiprocessing
import pickle
import subprocess
import sys
import threading
import traceback
from collections.abc import Callable
from multiprocessing.connection import Connection, wait
from typing import Any

import pytest

from support.machine import on_gpu, own_node
from support.scripts import environment

_lock = threading.RLock()
_workers: list[tuple[subprocess.Popen[bytes], Connection]] = []
_connected_sizes: set[int] = set()

# Filled in the workers only: their reused communicators, by size.
_communicators: dict[int, Any] = {}


def run_with_unique_id(
    nranks: int, body: Callable[..., Any], args: tuple[Any, ...], timeout: float
) -> list[Any]:
    with _lock:
        _start_workers(nranks)
        (unique_id,) = _run(1, _make_unique_id, (), timeout)
        return _run(nranks, body, (nranks, unique_id, *args), timeout)


def run_on_communicator(
    nranks: int, body: Callable[..., Any], args: tuple[Any, ...], timeout: float
) -> list[Any]:
    with _lock:
        if nranks not in _connected_sizes:
            run_with_unique_id(nranks, _connect, (), timeout)
            _connected_sizes.add(nranks)
        return _run(nranks, _call_with_communicator, (nranks, body, args), timeout)


@atexit.register
def stop() -> None:
    """End the workers. The next call starts new ones."""
    for process, _ in _workers:
        process.kill()
    for process, connection in _workers:
        process.wait()
        connection.close()
    _workers.clear()
    _connected_sizes.clear()


def _start_workers(count: int) -> None:
    for rank in range(len(_workers), count):
        ours, theirs = multiprocessing.Pipe()
        with theirs:
            source = f"import support.pool; support.pool.serve({rank}, {theirs.fileno()})"
            process = subprocess.Popen(
                [sys.executable, "-c", source],
                env=environment(own_node(rank)),
                stdin=subprocess.DEVNULL,
                pass_fds=[theirs.fileno()],
            )
        ours.send(sys.path)
        _workers.append((process, ours))


def _run(nranks: int, task: Callable[..., Any], args: tuple[Any, ...], timeout: float) -> list[Any]:
    cloudpickle = pytest.importorskip("cloudpickle", reason="process ranks need cloudpickle")
    message = cloudpickle.dumps((task, args))
    pending = {connection: rank for rank, (_, connection) in enumerate(_workers[:nranks])}
    results: dict[int, Any] = {}
    failures: list[str] = []
    skips: list[str] = []
    try:
        for connection in pending:
            connection.send_bytes(message)
        while pending and (ready := wait(list(pending), 2 if failures else timeout)):
            for connection in ready:
                rank = pending.pop(connection)
                try:
                    outcome, results[rank] = connection.recv()
                except (EOFError, ConnectionError):
                    outcome, results[rank] = "failed", f"exit status {_workers[rank][0].wait()}"
                if outcome == "failed":
                    failures.append(f"rank {rank} failed: {results[rank]}")
                elif outcome == "skipped":
                    skips.append(results[rank])
        if pending:
            failures.append(f"ranks {sorted(pending.values())} did not finish")
        if failures:
            pytest.fail("\n".join(failures), pytrace=False)
    except BaseException:
        stop()  # The workers may be out of step with each other.
        raise
    if skips:
        pytest.skip(skips[0])
    return [results[rank] for rank in range(nranks)]


def _make_unique_id(rank: int) -> Any:
    import nccl.core

    return nccl.core.get_unique_id()


def _connect(rank: int, nranks: int, unique_id: Any) -> None:
    import nccl.core

    _communicators[nranks] = nccl.core.Communicator.init(nranks, rank, unique_id)


def _call_with_communicator(
    rank: int, nranks: int, body: Callable[..., Any], args: tuple[Any, ...]
) -> Any:
    return body(_communicators[nranks], *args)


def serve(rank: int, descriptor: int) -> None:
    """A worker's main loop."""
    connection = Connection(descriptor)
    sys.path[:] = connection.recv()
    if on_gpu():
        from nccl import _runtime

        _runtime.set_device(rank % _runtime.device_count())
    for message in iter(functools.partial(_next_message, connection), b""):
        try:
            task, args = pickle.loads(message)
            connection.send(("passed", task(rank, *args)))
        except pytest.skip.Exception as skip:
            connection.send(("skipped", str(skip)))
        except BaseException:
            connection.send(("failed", traceback.format_exc()))


def _next_message(connection: Connection) -> bytes:
    try:
        return connection.recv_bytes()
    except EOFError:
        return b""
