"""Reads ci/matrix.toml."""

import platform
from dataclasses import dataclass, field

from packaging import tags
from packaging.utils import parse_wheel_filename
from packaging.version import Version

from . import read_toml


@dataclass(frozen=True)
class Release:
    """One ROCm release. ci/matrix.toml explains the fields."""

    name: str
    rccl: str
    hip_python: str = ""
    rocm_core: str = ""
    fedora: str = ""
    wheels: dict[str, str] = field(default_factory=dict)
    declarations: dict[str, str] = field(default_factory=dict)

    def has_hip_python(self, python: str) -> bool:
        """Whether AMD has built this release's hip-python for a Python of the matrix."""
        version = Version(python.removesuffix("t")).release
        suited = set(tags.cpython_tags(version, [abi(python)], ["any"]))
        built = {tag for name in self.wheels for tag in parse_wheel_filename(name)[3]}
        return any(tags.Tag(tag.interpreter, tag.abi, "any") in suited for tag in built)


_matrix = read_toml("ci/matrix.toml")
_releases = [Release(name, **table) for name, table in _matrix["rocm"].items()]
_releases += [Release(*pair) for pair in _matrix["rocm_without_hip_python"].items()]

RELEASES = {each.name: each for each in sorted(_releases, key=lambda each: Version(each.name))}
PORTABLE = RELEASES[_matrix["portable_hip_python"]]
PYTHONS: list[str] = _matrix["pythons"]
NEW_PYTHONS: list[str] = _matrix["new_pythons"]
ARCHITECTURES: list[str] = _matrix["architectures"]
FEDORAS = [release.fedora for release in RELEASES.values() if release.fedora]
GLIBC: str = _matrix["glibc"]
DEFAULT_PYTHON: str = _matrix["default_python"]
DEFAULT_ROCM: str = _matrix["default_rocm"]
NATIVE = platform.machine()


def abi(python: str) -> str:
    """The ABI tag of a Python of the matrix: cp312 for 3.12, cp314t for 3.14t."""
    return "cp" + python.replace(".", "")


def hip_python(rocm: str, python: str, architecture: str) -> str:
    """The version of hip-python that serves a cell, or "none"."""
    if architecture != "x86_64" or python.endswith("t"):
        return "none"
    return (RELEASES[rocm] if RELEASES[rocm].has_hip_python(python) else PORTABLE).hip_python


def rccl(rocm: str) -> str:
    return RELEASES[rocm].rccl
