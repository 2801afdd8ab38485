"""The sdist, from which every package is built."""

from __future__ import annotations

import gzip
import hashlib
import shutil
import subprocess
import tarfile
from pathlib import Path

from . import CHECKOUT, DIST, cache, feedstock, matrix, tools
from .matrix import Selection
from .steps import SDIST, Step, Task, require

STEM = f"nccl4py-{matrix.VERSION}"
FILENAME = f"{STEM}.tar.gz"

# What a packager works from, so the sdist must hold every file that git has there.
_COMPLETE = ("src/", "tests/", "recipe/", "rpm/", "ci/")


def _git(*arguments: str) -> str:
    return subprocess.check_output(["git", "-C", CHECKOUT, *arguments], text=True)


def _sources() -> list[str]:
    """The checkout's files, edits included, without what git ignores."""
    listed = _git("ls-files", "-z", "--cached", "--others", "--exclude-standard").split("\0")
    return sorted({name for name in listed if (CHECKOUT / name).is_file()})


def _commit_time() -> int:
    return int(_git("log", "-1", "--format=%ct"))


def source_digest() -> str:
    """Changes whenever the sdist or the driver would."""
    files = [(name, cache.sha256(CHECKOUT / name)) for name in _sources()]
    return hashlib.sha256(repr((files, _commit_time())).encode()).hexdigest()


def epoch(sdist: Path) -> int:
    """The SOURCE_DATE_EPOCH of everything built from this sdist: its last commit's time."""
    with tarfile.open(sdist) as archive:
        return int(archive.getmember(STEM).mtime)


def unpack(step: Step, sdist: Path) -> Path:
    """Unpack the sdist in the step's scratch folder, and return its top folder."""
    step.run("tar", "--extract", "--no-same-owner", "--file", sdist)
    return step.scratch / STEM


def normalize(source: Path, target: Path, mtime: int) -> None:
    """Copy a .tar.gz without its times, owners, umask and order, which setuptools leaves in."""
    with (
        tarfile.open(source) as old,
        target.open("wb") as file,
        gzip.GzipFile("", "wb", fileobj=file, mtime=mtime) as compressed,
        tarfile.open(fileobj=compressed, mode="w") as new,
    ):
        for member in sorted(old, key=lambda member: member.name):
            entry = tarfile.TarInfo(member.name)
            entry.type, entry.size, entry.mtime = member.type, member.size, mtime
            entry.mode = 0o755 if member.mode & 0o100 else 0o644
            new.addfile(entry, old.extractfile(member))


def _inspect(sdist: Path) -> None:
    with tarfile.open(sdist) as archive:
        held = {member.name.removeprefix(f"{STEM}/") for member in archive if member.isfile()}
        metadata = archive.extractfile(f"{STEM}/PKG-INFO")
        assert metadata is not None
        fields = metadata.read().decode().lower().splitlines()
    sources = set(_sources())
    absent = sorted(name for name in sources - held if name.startswith(_COMPLETE))
    require(not absent, f"MANIFEST.in leaves out {', '.join(absent)}")
    generated = sorted(
        name for name in held - sources - {"PKG-INFO", "setup.cfg"} if ".egg-info/" not in name
    )
    require(not generated, f"the sdist holds generated files: {', '.join(generated)}")
    # Otherwise an installer may trust this list, and seek hip-python for a free-threaded Python.
    require("dynamic: requires-dist" in fields, "PKG-INFO must mark its dependencies as dynamic")


def build(step: Step, folder: Path) -> Path:
    """Build and inspect the sdist, and put it in this folder."""
    tree = step.scratch / "tree"
    for name in _sources():
        (tree / name).parent.mkdir(parents=True, exist_ok=True)
        shutil.copy(CHECKOUT / name, tree / name)
    backend = "import setuptools.build_meta as backend; backend.build_sdist('dist')"
    step.run(tools.python(), "-c", backend, cwd=tree)
    folder.mkdir(parents=True, exist_ok=True)
    normalize(tree / "dist" / FILENAME, folder / FILENAME, _commit_time())
    _inspect(folder / FILENAME)
    return folder / FILENAME


def plan(selection: Selection) -> list[Task]:
    """The task that all the others need, and the recipes that name its hash."""
    folder = DIST / "source"
    return [
        Task(SDIST, lambda step: [build(step, folder)]),
        Task("recipes", lambda step: feedstock.publish(folder / "recipe", step.sdist), (SDIST,)),
    ]


def digests(step: Step, selection: Selection, sdist: Path) -> dict[str, str]:
    """Build the sdist anew."""
    return {FILENAME: cache.sha256(build(step, step.scratch))}
