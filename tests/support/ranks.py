"""Run a function on several ranks and collect what each returns.

On a GPU library, or with `processes=True`, ranks are the workers of `nccl.testing`, kept from test
to test since a process takes seconds to start there. Otherwise they are threads. Write bodies for
both: share nothing between ranks but the communicator, and return what can be pickled. The first
rank to raise fails the test with its own traceback.
"""

import atexit
import contextlib
import functools
import os
import queue
import subprocess
import textwrap
import threading
from collections.abc import Callable, Iterator
from typing import Any

from support.machine import on_gpu, own_node, skip
from support.scripts import Variables, environment, finish, start_script

PATIENCE = 90.0


def run_ranks(
    nranks: int,
    body: Callable[..., Any],
    *args: Any,
    fresh: bool = False,
    config: dict[str, Any] | None = None,
    processes: bool = False,
) -> list[Any]:
    """Call `body(comm, *args)` on each rank, and return the results by rank.

    Workers reuse communicators, so pass `fresh=True` if the body closes or changes its own.
    `config` holds the arguments of `NCCLConfig`, and implies `fresh`.
    """
    if (processes or on_gpu()) and not fresh and config is None:
        return _in_workers(nranks, lambda: body(_kept_communicator(nranks), *args))

    def with_communicator(rank: int, nranks: int, unique_id: Any) -> Any:
        import nccl.core

        settings = None if config is None else nccl.core.NCCLConfig(**config)
        comm = nccl.core.Communicator.init(nranks, rank, unique_id, settings)
        try:
            result = body(comm, *args)
        except BaseException:
            comm.abort()
            raise
        comm.destroy()
        return result

    return start_ranks(nranks, with_communicator, processes=processes)


def start_ranks(
    nranks: int, body: Callable[..., Any], *args: Any, processes: bool = False
) -> list[Any]:
    """Call `body(rank, nranks, unique_id, *args)` on each rank, which has no communicator yet."""
    if processes or on_gpu():
        (unique_id,) = _in_workers(1, _new_unique_id)
        return _in_workers(nranks, lambda: body(_take_gpu(), nranks, unique_id, *args))

    unique_id = _new_unique_id()
    return run_threads(nranks, lambda rank: body(rank, nranks, unique_id, *args))


def _new_unique_id() -> Any:
    import nccl.core

    return nccl.core.get_unique_id()


_one_job_at_a_time = threading.Lock()


@functools.cache
def _workers() -> Any:
    from nccl.testing._workers import Workers

    return Workers(lambda rank: environment(own_node(rank)))


@atexit.register
def _stop_workers() -> None:
    if _workers.cache_info().currsize:
        _workers().close()
        _workers.cache_clear()


class _Skipped(str):
    """A worker's reason for skipping the test."""


def _in_workers(nranks: int, task: Callable[[], Any]) -> list[Any]:
    import pytest

    pytest.importorskip("cloudpickle", reason="process ranks need cloudpickle")

    def skippable() -> Any:
        try:
            return task()
        except BaseException as error:
            if type(error).__name__ == "Skipped":
                return _Skipped(error)
            raise

    with _one_job_at_a_time:
        try:
            results = _workers().run(nranks, skippable, PATIENCE)
        except BaseException:
            _stop_workers()
            raise
        reasons = [result for result in results if isinstance(result, _Skipped)]
        if 0 < len(reasons) < nranks:  # The others went on, so a kept communicator is out of step.
            _stop_workers()
    if reasons:
        skip(reasons[0])
    return results


_kept: dict[int, Any] = {}


def _kept_communicator(nranks: int) -> Any:
    import nccl.core

    os.environ["NCCL4PY_NRANKS"] = str(nranks)  # also for a body that calls from_env itself
    if nranks not in _kept:
        _kept[nranks] = nccl.core.Communicator.from_env()
    return _kept[nranks]


def _take_gpu() -> int:
    """In a worker: make its GPU current, and give its rank."""
    from nccl import _runtime

    rank = int(os.environ["NCCL4PY_RANK"])
    if count := _runtime.device_count():
        _runtime.set_device(rank % count)
    return rank


def run_threads(count: int, body: Callable[[int], Any]) -> list[Any]:
    """Call `body(index)` on `count` threads of this process."""
    outcomes: queue.SimpleQueue[tuple[int, Any, BaseException | None]] = queue.SimpleQueue()

    def main(index: int) -> None:
        try:
            outcomes.put((index, body(index), None))
        except BaseException as error:
            outcomes.put((index, None, error))

    threads = [threading.Thread(target=main, args=(i,), daemon=True) for i in range(count)]
    for thread in threads:
        thread.start()

    results: dict[int, Any] = {}
    errors: list[BaseException] = []
    while len(results) < count:
        try:
            index, results[index], error = outcomes.get(timeout=2 if errors else PATIENCE)
        except queue.Empty:
            stuck = sorted(set(range(count)) - set(results))
            errors.append(AssertionError(f"ranks {stuck} did not finish in {PATIENCE:g} s"))
            break
        if error is not None:
            errors.append(error)
    if errors:
        # A failing rank aborts, so its peers may report their loss before it reports the cause.
        raise min(errors, key=lambda error: type(error).__name__ == "NCCLError")
    for thread in threads:
        thread.join()
    return [results[index] for index in range(count)]


_RANK_PRELUDE = """
import signal, sys, time
import nccl.core as nc
from support.arrays import default_arrays
from support.checks import assert_works

signal.signal(signal.SIGINT, signal.default_int_handler)  # Background jobs start with it ignored.
rank, nranks = int(sys.argv[1]), int(sys.argv[2])
unique_id = nc.UniqueId.from_bytes(bytes.fromhex(sys.argv[3]))
mem = default_arrays()
mem.zeros(1)  # Starts the array library, so that no timed step has to.
"""


@contextlib.contextmanager
def rank_scripts(
    *sources: str, nranks: int = 0, env: Variables | None = None
) -> Iterator[list[subprocess.Popen[str]]]:
    """Start a fresh process for each source, as ranks 0, 1, ... of `nranks` (by default, all).

    Each finds `rank`, `nranks`, `unique_id`, `nc` (nccl.core), `mem` (an array library) and
    `assert_works` defined, and `signal`, `sys` and `time` imported.
    """
    import nccl.core

    unique_id = nccl.core.get_unique_id().as_bytes.hex()
    with contextlib.ExitStack() as stack:
        yield [
            stack.enter_context(
                start_script(
                    _RANK_PRELUDE + textwrap.dedent(source),
                    *(rank, nranks or len(sources), unique_id),
                    env={**own_node(rank), **(env or {})},
                )
            )
            for rank, source in enumerate(sources)
        ]


def run_rank_scripts(*sources: str, nranks: int = 0, env: Variables | None = None) -> list[str]:
    """Run `rank_scripts` to a clean exit, and return what each printed."""
    with rank_scripts(*sources, nranks=nranks, env=env) as processes:
        return [finish(process) for process in processes]
