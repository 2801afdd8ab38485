"""Run Python source in a fresh process, where `support` can be imported too."""

import contextlib
import os
import signal
import subprocess
import sys
import textwrap
from collections.abc import Iterator, Mapping
from pathlib import Path

TESTS = Path(__file__).resolve().parent.parent
ROOT = TESTS.parent

Variables = Mapping[str, object]


def environment(changes: Variables | None = None) -> dict[str, str]:
    """This process's environment with `changes` applied. None removes a variable."""
    inherited = [os.path.abspath(p) for p in os.getenv("PYTHONPATH", "").split(os.pathsep) if p]
    path = os.pathsep.join([*inherited, str(TESTS)])
    changes = changes or {}
    if changes.get("NCCL_LIBRARY"):  # An inherited choice of the host backend would override it.
        changes = {"NCCL4PY_BACKEND": None, **changes}
    library, preloaded = os.getenv("NCCL_LIBRARY"), os.getenv("LD_PRELOAD", "").split(":")
    if library in preloaded and changes.get("NCCL_LIBRARY", library) != library:
        # `ci/gpu-test --library` preloads it, and a stand-in must not meet it.
        changes = {"LD_PRELOAD": ":".join(p for p in preloaded if p != library) or None, **changes}
    merged = {**os.environ, "PYTHONPATH": path, "PYTHONFAULTHANDLER": "1", **changes}
    return {name: str(value) for name, value in merged.items() if value is not None}


def _command(source: str, args: tuple[object, ...]) -> list[str]:
    return [sys.executable, "-u", "-c", textwrap.dedent(source), *map(str, args)]


def run_script(
    source: str,
    *args: object,
    env: Variables | None = None,
    cwd: Path | None = None,
    timeout: float = 90,
    check: bool = True,
) -> subprocess.CompletedProcess[str]:
    """Run `source` to its end. With `check`, a non-zero exit fails the test with the output."""
    done = subprocess.run(
        _command(source, args),
        env=environment(env),
        cwd=cwd,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=timeout,
    )
    if check and done.returncode != 0:
        raise AssertionError(f"the script exited {done.returncode}\n{done.stdout}{done.stderr}")
    return done


@contextlib.contextmanager
def start_script(
    source: str, *args: object, env: Variables | None = None, cwd: Path | None = None
) -> Iterator[subprocess.Popen[str]]:
    """Start `source` with piped text streams, and kill it if it outlives the block."""
    pipe = subprocess.PIPE
    with subprocess.Popen(
        _command(source, args),
        env=environment(env),
        cwd=cwd,
        stdin=pipe,
        stdout=pipe,
        stderr=pipe,
        text=True,
    ) as process:
        try:
            yield process
        finally:
            process.kill()


def read_line(process: subprocess.Popen[str]) -> str:
    """The script's next line of output. If it has ended, fail with its error output."""
    assert process.stdout and process.stderr
    line = process.stdout.readline()
    if not line:
        raise AssertionError(f"the script exited {process.wait()}\n{process.stderr.read()}")
    return line.rstrip("\n")


def finish(process: subprocess.Popen[str], timeout: float = 60) -> str:
    """Wait for the script to exit cleanly, and return the rest of its output."""
    try:
        output, errors = process.communicate(timeout=timeout)
    except subprocess.TimeoutExpired:
        process.send_signal(signal.SIGABRT)  # Its fault handler then shows where it is stuck.
        output, errors = process.communicate()
        errors = f"It was still running after {timeout:g} s.\n{errors}"
    if process.returncode != 0:
        raise AssertionError(f"the script exited {process.returncode}\n{output}{errors}")
    return output
