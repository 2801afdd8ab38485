"""Reads ci/matrix.toml, and says which part of it a run covers."""

from __future__ import annotations

import platform
import runpy
import sys
from dataclasses import dataclass
from typing import Any

from . import CHECKOUT

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib


@dataclass(frozen=True)
class Release:
    """One ROCm release. ci/matrix.toml explains the fields."""

    name: str
    rccl: str
    hip_python: str
    rocm_core: str | None
    fedora: list[str]
    epel: list[str]
    wheels: dict[str, str]


@dataclass(frozen=True)
class Selection:
    """What one run covers. ``thorough`` adds the lints and the longer checks."""

    pythons: tuple[str, ...]
    architectures: tuple[str, ...]
    releases: tuple[Release, ...]
    thorough: bool = False


def _release(name: str, table: dict[str, Any]) -> Release:
    return Release(
        name,
        table["rccl"],
        table["hip_python"],
        table.get("rocm_core"),
        table["fedora"],
        table["epel"],
        table["wheels"],
    )


_matrix = tomllib.loads((CHECKOUT / "ci/matrix.toml").read_text())

PYTHONS: tuple[str, ...] = tuple(_matrix["pythons"])
ARCHITECTURES: tuple[str, ...] = tuple(_matrix["architectures"])
GLIBC: str = _matrix["glibc"]
RELEASES = {name: _release(name, table) for name, table in _matrix["rocm"].items()}
DEFAULT_PYTHON: str = _matrix["default_python"]
DEFAULT_RELEASE = RELEASES[_matrix["default_rocm"]]

NATIVE = platform.machine()
VERSION: str = runpy.run_path(str(CHECKOUT / "src/nccl/_version.py"))["__version__"]


def axes() -> dict[str, object]:
    """The lists that the hosted workflows make their jobs from."""
    fedora = [{"release": n, "rocm": r.name} for r in RELEASES.values() for n in r.fedora]
    return {"python": PYTHONS, "architecture": ARCHITECTURES, "fedora": fedora}


def abi(python: str) -> str:
    """The ABI tag of a Python of the matrix: cp312 for 3.12, cp314t for 3.14t."""
    return "cp" + python.replace(".", "")


def free_threaded(python: str) -> bool:
    """Whether this Python of the matrix has no GIL."""
    return python.endswith("t")
