"""AMD's hip-python wheels, as the matrix pins them."""

from __future__ import annotations

import sys
from functools import partial
from pathlib import Path

from packaging import tags
from packaging.utils import parse_wheel_filename

from . import cache, matrix
from .matrix import Release
from .steps import Step, require


def exists_for(python: str, architecture: str) -> bool:
    """Whether any release has hip-python here; nccl4py depends on it exactly where one does."""
    return any(pinned(release, python, architecture) for release in matrix.RELEASES.values())


def pinned(release: Release, python: str, architecture: str = "x86_64") -> dict[str, str]:
    """File names and hashes of the wheels that make up hip-python here; empty if there is none."""
    version = tuple(int(part) for part in python.removesuffix("t").split("."))
    accepted = {
        (tag.interpreter, tag.abi)
        for tag in tags.cpython_tags(version, [matrix.abi(python)], ["any"])
    } | {("py3", "none")}
    projects, chosen = set(), {}
    for filename in release.wheels:
        project, _, _, wheel_tags = parse_wheel_filename(filename)
        projects.add(project)
        for tag in wheel_tags:
            if (tag.interpreter, tag.abi) in accepted and tag.platform.endswith(
                (architecture, "any")
            ):
                chosen[project] = filename
    if set(chosen) != projects:
        return {}
    return {filename: release.wheels[filename] for filename in chosen.values()}


def _download(step: Step, filename: str, sha256: str, folder: Path) -> None:
    project, version, _, wheel_tags = parse_wheel_filename(filename)
    tag = min(wheel_tags, key=str)
    requirement = folder / "requirement.txt"
    requirement.write_text(f"{project}=={version} --hash=sha256:{sha256}\n")
    target = [f"--platform={tag.platform}", f"--abi={tag.abi}"]
    if tag.interpreter.startswith("cp"):
        target.append(f"--python-version={tag.interpreter.removeprefix('cp')}")
    pip = [sys.executable, "-m", "pip", "download", "--no-deps", "--only-binary=:all:"]
    step.run(*pip, "--no-cache-dir", "--require-hashes", "-r", requirement, "-d", folder, *target)
    require((folder / filename).exists(), f"pip did not deliver {filename}")


def wheels(step: Step, release: Release, python: str) -> list[Path]:
    """The pinned x86_64 wheels for this Python, downloaded and checked by pip on first use."""
    return [
        cache.folder("hip-python", sha256, partial(_download, step, filename, sha256)) / filename
        for filename, sha256 in pinned(release, python).items()
    ]
