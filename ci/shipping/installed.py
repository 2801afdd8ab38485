"""The checks that an installed wheel or conda package must pass."""

from __future__ import annotations

import json
from collections.abc import Callable
from pathlib import Path

from . import CHECKOUT, hip_python, matrix
from .matrix import Release
from .steps import Cell, Step, Task, require

WITHOUT_HIP_PYTHON = "without hip-python, which has no wheel for this Python and architecture"

_SUPPORT = CHECKOUT / "tests/support"
_TIMEOUT = 600


def task(cell: Cell, action: Callable[[Step], None], needs: tuple[str, ...]) -> Task:
    """The task that tests a cell, or that says why the cell cannot exist."""
    if expected_hip_python(cell) and not hip_python.pinned(matrix.RELEASES[cell.rocm], cell.python):
        why = "cannot exist: this release's hip-python has no wheel for this Python"
        return Task(str(cell), cell=cell, impossible=why)
    return Task(str(cell), action, needs, cell)


def probe(step: Step, prefix: Path, python: str, hip_python_version: str | None) -> None:
    """Check the version, the GIL, hip-python, and ``Device`` over a stand-in HIP library."""
    expected = {
        "version": matrix.VERSION,
        "inside the environment": True,
        "hip-python": hip_python_version,
        "GIL": not matrix.free_threaded(python),
    }
    script = Path(__file__).with_name("probe.py")
    output = step.run(prefix / "bin/python", "-I", script, timeout=_TIMEOUT)
    found = json.loads(output.splitlines()[-1])
    require(found == expected, f"the install has {found}, not {expected}")
    if hip_python_version:
        step.run(prefix / "bin/python", "-I", _SUPPORT / "hip_libraries.py", "check")


def expected_hip_python(cell: Cell) -> str | None:
    """The version of hip-python that an install in this cell must bring, if any."""
    wanted = hip_python.exists_for(cell.python, cell.architecture)
    return matrix.RELEASES[cell.rocm].hip_python if wanted else None


def selftest(step: Step, prefix: Path, release: Release, compiler: str | Path = "cc") -> None:
    """Run the installed command's two-rank selftest against this release's profile."""
    build = [prefix / "bin/python", "-I", _SUPPORT / "profiles.py", release.name, step.scratch]
    profile = step.run(*build, env={"CC": compiler}).splitlines()[-1]
    command = [prefix / "bin/nccl4py", "selftest", "-n", "2"]
    env = {"NCCL_LIBRARY": profile, "OPENBLAS_NUM_THREADS": "1"}
    output = step.run(*command, env=env, timeout=_TIMEOUT)
    require(profile in output, f"the selftest did not use {profile}")
    require("selftest passed" in output, "the selftest did not say that it passed")
