"""Reads .conda files, and takes out of one the time and the folder of its build."""

from __future__ import annotations

import hashlib
import io
import json
import re
import subprocess
import tarfile
import zipfile
from pathlib import Path

from . import tools
from .steps import require

# What conda-build puts in place of the prefix in text files.
_NEUTRAL_PREFIX = "/opt/anaconda1anaconda2anaconda3"

# conda-build spells out the Python version, which rattler-build leaves to the python_abi pin.
_IMPLIED_PYTHON_RANGE = re.compile(r"^python >=3\.\d+(\.0)?,<3\.\d+\.0a0$")

Files = dict[str, tuple[int, bytes]]  # the mode and the content of each path


def _zstd(option: str, data: bytes) -> bytes:
    return subprocess.check_output([tools.program("zstd"), "--stdout", option], input=data)


def _read(package: Path) -> Files:
    files = {}
    with zipfile.ZipFile(package) as outer:
        for part in "info", "pkg":
            data = _zstd("--decompress", outer.read(f"{part}-{package.stem}.tar.zst"))
            with tarfile.open(fileobj=io.BytesIO(data)) as inner:
                for member in inner:
                    require(not member.issym(), f"{member.name} is a link, which we do not expect")
                    if file := inner.extractfile(member):
                        files[member.name] = member.mode, file.read()
    return files


def _write(package: Path, files: Files, epoch: int) -> None:
    with zipfile.ZipFile(package, "w") as outer:
        outer.writestr(zipfile.ZipInfo("metadata.json"), '{"conda_pkg_format_version": 2}')
        for part in "pkg", "info":
            data = io.BytesIO()
            with tarfile.open(fileobj=data, mode="w", format=tarfile.GNU_FORMAT) as inner:
                for name, (mode, content) in sorted(files.items()):
                    if name.startswith("info/") == (part == "info"):
                        member = tarfile.TarInfo(name)
                        member.mode, member.size, member.mtime = mode, len(content), epoch
                        inner.addfile(member, io.BytesIO(content))
            entry = zipfile.ZipInfo(f"{part}-{package.stem}.tar.zst")
            outer.writestr(entry, _zstd("-19", data.getvalue()))


def normalize(package: Path, epoch: int) -> None:
    """Date a package at ``epoch``, and make the prefix in its scripts a neutral one.

    rattler-build stamps the wall clock whatever SOURCE_DATE_EPOCH says, and takes the folder that
    it built in for the placeholder that the installer replaces. It lists the dependencies that
    come from run exports in any order, so they are sorted too.
    """
    files = _read(package)
    index, paths = (json.loads(files[f"info/{name}.json"][1]) for name in ("index", "paths"))
    index["timestamp"] = epoch * 1000
    for specs in "depends", "constrains":
        index[specs].sort()
    for entry in paths["paths"]:
        if prefix := entry.get("prefix_placeholder"):
            name = entry["_path"]
            require(entry["file_mode"] == "text", f"{name} has the build prefix inside")
            mode, content = files[name]
            content = content.replace(prefix.encode(), _NEUTRAL_PREFIX.encode())
            files[name] = mode, content
            entry["prefix_placeholder"] = _NEUTRAL_PREFIX
            entry["sha256"] = hashlib.sha256(content).hexdigest()
            entry["size_in_bytes"] = len(content)
    for name, value in ("index", index), ("paths", paths):
        files[f"info/{name}.json"] = 0o644, json.dumps(value, indent=2).encode()
    _write(package, files, epoch)


def contents(package: Path) -> dict[str, set[str]]:
    """What two builders must agree on."""
    files = _read(package)
    index, exports = (json.loads(files[f"info/{n}.json"][1]) for n in ("index", "run_exports"))
    return {
        "files": {name for name in files if not name.startswith("info/")},
        "dependencies": {_IMPLIED_PYTHON_RANGE.sub("python", spec) for spec in index["depends"]},
        "constraints": set(index["constrains"]),
        "run exports": set(exports["weak"]),
    }


def differences(first: dict[str, set[str]], second: dict[str, set[str]]) -> list[str]:
    """What only one of two packages' contents has."""
    return [
        f"{kind}: {', '.join(sorted(first[kind] ^ second[kind]))}"
        for kind in first
        if first[kind] != second[kind]
    ]
