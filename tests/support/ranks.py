"""Run a function on several ranks and collect what each returns.

Ranks are threads on the host backend, and processes from a reused pool on a GPU library or with
`processes=True`. Write bodies for both: share nothing between ranks but the communicator, and
return what can be pickled. The first rank to raise fails the test with its own traceback.
"""

import contextlib
import queue
import subprocess
import textwrap
import threading
from collections.abc import Callable, Iterator
from typing import Any

from support import pool
from support.machine import on_gpu, own_node
from support.scripts import Variables, finish, start_script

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

    The pool reuses communicators, so pass `fresh=True` if the body closes or changes its own.
    `config` holds the arguments of `NCCLConfig`, and implies `fresh`.
    """
    if (processes or on_gpu()) and not fresh and config is None:
        return pool.run_on_communicator(nranks, body, args, PATIENCE)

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
        return pool.run_with_unique_id(nranks, body, args, PATIENCE)

    import nccl.core

    unique_id = nccl.core.get_unique_id()
    return run_threads(nranks, lambda rank: body(rank, nranks, unique_id, *args))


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
