"""What a format plans (tasks), and what a running task works with (a step)."""

from __future__ import annotations

import os
import shlex
import subprocess
import threading
import time
from collections.abc import Callable, Iterable, Mapping
from dataclasses import dataclass, field
from pathlib import Path
from typing import NamedTuple

from . import Failure

SDIST = "sdist"  # the name of the task that makes the sdist

# The caller's own Python, conda, compiler and library settings must not reach a build or a test.
_DROPPED_PREFIXES = ("PYTHON", "NCCL", "CONDA_PREFIX", "CONDA_DEFAULT_ENV", "VIRTUAL_ENV")
_DROPPED = {"CC", "CFLAGS", "CPPFLAGS", "LDFLAGS", "LDSHARED", "LD_LIBRARY_PATH"}


class Cell(NamedTuple):
    """One place in the matrix."""

    format: str
    python: str
    architecture: str
    rocm: str

    def __str__(self) -> str:
        return f"{self.format} {self.python} {self.architecture} rocm {self.rocm}"


@dataclass(frozen=True)
class Task:
    """A unit of work, of resumption and of the final table.

    ``action`` returns the artifacts that it left under ``dist``, if any. It starts once the tasks
    named in ``needs``, which come earlier in the plan, have passed, and may run beside any other.
    When a task with a ``cell`` passes, the manifest credits that cell to the artifacts of all
    that it needed. A cell that cannot exist has no action, and ``impossible`` says why.
    The tasks named in ``after`` only have to end first, in whatever way.
    """

    name: str
    action: Callable[[Step], Iterable[Path] | None] | None = None
    needs: tuple[str, ...] = ()
    cell: Cell | None = None
    impossible: str = ""
    after: tuple[str, ...] = ()


@dataclass
class Step:
    """A task while it runs.

    ``scratch`` is an empty folder outside the checkout, removed if the task passes. ``inputs``
    has the artifacts of each task that this one needs, directly or not.
    """

    log: Path
    scratch: Path
    inputs: Mapping[str, list[Path]] = field(default_factory=dict)
    notes: list[str] = field(default_factory=list)
    interrupted: threading.Event = field(default_factory=threading.Event)

    @property
    def sdist(self) -> Path:
        """The sdist that every package is built from."""
        return self.inputs[SDIST][0]

    def note(self, text: str) -> None:
        """Add a few words to this task's line in the output, the table and the manifest."""
        self.notes.append(text)

    def write(self, text: str) -> None:
        """Add a line to the log."""
        with self.log.open("a") as log:
            print(text, file=log)

    def run(
        self,
        *command: str | Path,
        cwd: Path | None = None,
        env: Mapping[str, str | Path] | None = None,
        check: bool = True,
        timeout: float = 3600,
    ) -> str:
        """Run a command, by default in ``scratch``, with ``env`` added to a clean environment.

        Returns its output and errors together, which also go to the log as they come.
        """
        require(not self.interrupted.is_set(), "interrupted")
        words = [str(word) for word in command]
        added = {name: str(value) for name, value in (env or {}).items()}
        inherited = {
            name: value
            for name, value in os.environ.items()
            if name not in _DROPPED and not name.startswith(_DROPPED_PREFIXES)
        }
        self.write("$ " + shlex.join([*(f"{k}={v}" for k, v in added.items()), *words]))
        started = time.monotonic()
        with self.log.open("ab") as log:
            start = log.tell()
            try:
                status = subprocess.run(
                    words,
                    cwd=cwd or self.scratch,
                    env=inherited | added,
                    stdin=subprocess.DEVNULL,
                    stdout=log,
                    stderr=log,
                    timeout=timeout,
                    umask=0o022,
                ).returncode
            except subprocess.TimeoutExpired:
                raise Failure(f"{Path(words[0]).name} ran for over {timeout:g} s") from None
        output = self.log.read_bytes()[start:].decode(errors="replace")
        self.write(f"(status {status} after {time.monotonic() - started:.1f} s)\n")
        if check and status:
            raise Failure(f"{Path(words[0]).name} exited with status {status}")
        return output


def require(condition: object, message: str) -> None:
    """Fail the task with this message unless the condition holds."""
    if not condition:
        raise Failure(message)
