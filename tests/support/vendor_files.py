"""The vendors' own declarations, taken from wheels that pip downloads and checks by hash.

What is needed of a wheel is kept under ~/.cache/nccl4py/declarations, and the wheel is not.
"""

import contextlib
import functools
import hashlib
import json
import os
import platform
import shutil
import subprocess
import sys
import tempfile
import zipfile
from collections.abc import Callable, Iterator
from pathlib import Path

from packaging import tags
from packaging.utils import parse_wheel_filename

from support.profiles import MATRIX

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

#: File names of wheels, with their SHA-256.
Pins = dict[str, str]

#: One NCCL version for each layout of the device API, with its wheel's glibc and SHA-256.
NCCL_WHEELS = {
    "2.28.3": ("2_18", "9f093dd7b97ddc90ef654676173a0c301d2434c431f17aa324e9c00039afb4c7"),
    "2.28.9": ("2_18", "e4553a30f34195f3fa1da02a6da3d6337d28f2003943aa0a3d247bbc25fefc42"),
    "2.29.2": ("2_18", "86b997b315df0fb2874fd6062f2930d317bfa6434823351f287936d5ed616fc9"),
    "2.29.7": ("2_18", "edd81538446786ec3b73972543e53bb43bcaf0bfc8ef76cb679fcc390ffe136d"),
    "2.30.4": ("2_18", "534dbf3058cadb625f08ab0d17f1dffad3b961a2bfa360d66633fcf21be53f57"),
    "2.30.7": ("2_18", "cefa7fdb9710efd0f39c5f1be1d61ff6fc9a996c451265bd7fbdcf9455ed4b50"),
    "2.32.3": ("2_27", "1459723080ac889d73a26edfa3e04383a7928ab31ac8f0ec43b3ea9548b04ff3"),
    "2.32.7": ("2_27", "aeb74cd018c1825f5bd5a7c3420a288c648001368b85ac3c5569aa4e7658d4ca"),
}

# A .pxd file names enum members without their values. These, and the true sizes of the structs,
# are in the module that AMD compiled against rccl.h.
_READ_COMPILED = """
import enum, json, sys
sys.path.insert(0, sys.argv[1])
import hip
from hip import rccl
found = {"values": {}, "sizes": {}, "rccl": rccl.NCCL_VERSION_CODE, "hip": hip.hip.HIP_VERSION}
for name, item in vars(rccl).items():
    if isinstance(item, enum.EnumMeta):
        found["values"].update({key: member.value for key, member in item.__members__.items()})
    elif isinstance(item, type) and hasattr(item, "c_sizeof"):
        found["sizes"][name] = item().c_sizeof()
print(json.dumps(found))
"""


def nccl_headers(version: str = "2.32.7") -> Path:
    """The include folder of NVIDIA's NCCL."""
    glibc, sha256 = NCCL_WHEELS[version]
    pins = {f"nvidia_nccl_cu13-{version}-py3-none-manylinux_{glibc}_x86_64.whl": sha256}

    def fill(folder: Path) -> None:
        with _unpacked(pins, lambda name: "/include/" in name) as files:
            shutil.move(files / "nvidia/nccl/include", folder)

    return _cached(pins, fill) / "include"


@functools.cache
def rccl_declarations(rocm: str) -> tuple[str, dict | None]:
    """The release's .pxd file for RCCL, and what its compiled module says.

    The second is None if this machine has no Python that the release's wheels suit.
    """
    release = tomllib.loads(MATRIX.read_text())["rocm"][rocm]
    python, pins = _choose_python(release["wheels"] | release.get("declarations", {}))

    def wanted(name: str) -> bool:
        # The modules of the other ROCm libraries are most of the wheel.
        return not any(other in name for other in ("blas", "sparse", "solver", "fft", "rand"))

    def fill(folder: Path) -> None:
        with _unpacked(pins, wanted) as files:
            (pxd,) = files.rglob("c*rccl.pxd")
            shutil.move(pxd, folder / "rccl.pxd")
            if python:
                command = [python, "-I", "-S", "-c", _READ_COMPILED, files]
                (folder / "compiled.json").write_bytes(subprocess.check_output(command))

    folder = _cached([pins, bool(python), _READ_COMPILED], fill)
    compiled = json.loads((folder / "compiled.json").read_text()) if python else None
    return (folder / "rccl.pxd").read_text(), compiled


def _choose_python(pins: Pins) -> tuple[str | None, Pins]:
    """A Python that can import the wheels, if there is one, and the wheels to download."""
    distributions = {parse_wheel_filename(name)[0] for name in pins}
    usable = {}
    for minor in range(10, 20):
        platforms = {tag.platform for name in pins for tag in parse_wheel_filename(name)[3]}
        accepted = {*tags.cpython_tags((3, minor), [f"cp3{minor}"], platforms)}
        accepted.add(tags.Tag("py3", "none", "any"))
        suited = {name: pins[name] for name in pins if parse_wheel_filename(name)[3] & accepted}
        if len(suited) == len(distributions):
            usable[f"3.{minor}"] = suited
    ask = "import sys; print('%d.%d%s' % (*sys.version_info[:2], sys.abiflags), end='')"
    others = [shutil.which(f"python{version}") for version in usable]
    for python in filter(None, [sys.executable, *others]) if platform.machine() == "x86_64" else ():
        version = subprocess.run([python, "-c", ask], capture_output=True, text=True).stdout
        if version in usable:
            return python, usable[version]
    return None, next(iter(usable.values()))


def _cached(key: object, fill: Callable[[Path], None]) -> Path:
    home = Path(os.getenv("XDG_CACHE_HOME") or Path.home() / ".cache", "nccl4py", "declarations")
    folder = home / hashlib.sha256(repr(key).encode()).hexdigest()[:16]
    if not folder.exists():
        home.mkdir(parents=True, exist_ok=True)
        with tempfile.TemporaryDirectory(dir=home) as scratch:
            (new := Path(scratch, "new")).mkdir()
            fill(new)
            with contextlib.suppress(OSError):  # Another process got there first.
                new.rename(folder)
    return folder


@contextlib.contextmanager
def _unpacked(pins: Pins, wanted: Callable[[str], bool]) -> Iterator[Path]:
    with tempfile.TemporaryDirectory() as scratch:
        folder = Path(scratch)
        for filename, sha256 in pins.items():
            _download(filename, sha256, folder)
            with zipfile.ZipFile(folder / filename) as wheel:
                wheel.extractall(folder / "files", filter(wanted, wheel.namelist()))
        yield folder / "files"


def _download(filename: str, sha256: str, folder: Path) -> None:
    name, version, _, (tag, *_) = parse_wheel_filename(filename)
    requirement = folder / "requirement.txt"
    requirement.write_text(f"{name}=={version} --hash=sha256:{sha256}\n")
    python = "3.12" if tag.interpreter == "py3" else f"3.{tag.interpreter.removeprefix('cp3')}"
    command = [sys.executable, "-m", "pip", "download", "--quiet", "--no-deps", "--no-cache-dir"]
    command += ["--python-version", python, "--abi", tag.abi, "--platform", tag.platform]
    subprocess.run([*command, "--dest", folder, "--requirement", requirement], check=True)
