"""Tools and Pythons from conda-forge, each in a cached environment."""

from __future__ import annotations

import asyncio
from collections.abc import Sequence
from pathlib import Path

from . import Failure, cache, matrix

CHANNEL = "conda-forge"
SUBDIRS = {"x86_64": "linux-64", "aarch64": "linux-aarch64"}

# Pinned, because they decide the bytes of the sdist and the wheels.
BUILD_TOOLS = ("cython=3.2", "setuptools=80")
GCC = "14"


async def _install(prefix: Path, specs: Sequence[str], architecture: str) -> None:
    # Imported here so that planning, and the tests of it, need no py-rattler.
    import rattler

    subdir = rattler.Subdir(SUBDIRS[architecture])
    virtual = [
        rattler.GenericVirtualPackage(
            rattler.PackageName(name), rattler.Version(version), rattler.BuildString("0")
        )
        for name, version in [("__glibc", matrix.GLIBC), ("__linux", "4.18"), ("__unix", "0")]
    ]
    records = await rattler.solve(
        [CHANNEL],
        specs,
        gateway=rattler.Gateway(cache_dir=cache.root() / "rattler/repodata"),
        platforms=[subdir, "noarch"],
        virtual_packages=virtual,
    )
    await rattler.install(
        records,
        prefix,
        cache_dir=cache.root() / "rattler/pkgs",
        platform=subdir,
        execute_link_scripts=False,
        show_progress=False,
    )


def environment(name: str, *specs: str, architecture: str = matrix.NATIVE) -> Path:
    """The prefix of an environment with these conda-forge packages. Treat it as read-only."""

    def fill(prefix: Path) -> None:
        try:
            asyncio.run(_install(prefix, specs, architecture))
        except Exception as error:  # rattler's errors share no base class
            raise Failure(f"could not get {', '.join(specs)} from {CHANNEL}: {error}") from error

    return cache.folder(name, (specs, architecture), fill)


def program(name: str, *specs: str) -> Path:
    """A program from conda-forge; by default, from the package of the same name."""
    return environment(name, *(specs or [name])) / "bin" / name


def python_specs(python: str) -> list[str]:
    """What selects a Python of the matrix in conda."""
    version = python.removesuffix("t")
    return [f"python={version}", f"python_abi {version}.* *_{matrix.abi(python)}"]


def python(version: str = matrix.DEFAULT_PYTHON) -> Path:
    """A Python of the matrix, with pip and what building nccl4py needs."""
    specs = [*python_specs(version), "pip", *BUILD_TOOLS]
    return environment(f"python{version}", *specs) / "bin/python"
