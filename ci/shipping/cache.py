"""The cache of tools and downloads, shared by every checkout and safe under concurrent runs."""

from __future__ import annotations

import fcntl
import hashlib
import os
import shutil
import tempfile
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from pathlib import Path


def root() -> Path:
    """The cache folder. Removing it between runs is always safe."""
    base = os.environ.get("XDG_CACHE_HOME") or Path.home() / ".cache"
    return Path(base).absolute() / "nccl4py-ship"


def scratch() -> Path:
    """A new, empty folder on the cache's file system, so that installers can hard-link into it."""
    parent = root() / "scratch"
    parent.mkdir(parents=True, exist_ok=True)
    return Path(tempfile.mkdtemp(dir=parent))


def sha256(path: Path) -> str:
    """The SHA-256 of a file."""
    digest = hashlib.sha256()
    with path.open("rb") as file:
        while block := file.read(1 << 20):
            digest.update(block)
    return digest.hexdigest()


@contextmanager
def locked(name: str) -> Iterator[None]:
    """Exclude every other thread and process that asks for the same name."""
    path = root() / "locks" / name
    path.parent.mkdir(parents=True, exist_ok=True)
    with path.open("w") as file:
        fcntl.flock(file, fcntl.LOCK_EX)
        yield


def folder(name: str, inputs: object, fill: Callable[[Path], object]) -> Path:
    """The folder that ``fill`` made for these inputs, calling it on an empty one if need be.

    ``repr(inputs)`` is the key. The folder is filled where it stays, since environments cannot
    be moved, so a marker beside it tells a finished one from an interrupted one.
    """
    key = f"{name}-{hashlib.sha256(repr(inputs).encode()).hexdigest()[:10]}"
    path = root() / key
    marker = root() / f"{key}.complete"
    with locked(key):
        if not (marker.exists() and path.is_dir()):
            marker.unlink(missing_ok=True)
            shutil.rmtree(path, ignore_errors=True)
            path.mkdir()
            fill(path)
            marker.touch()
    return path
