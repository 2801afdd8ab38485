"""The conda recipes with their version and hash filled in, and the variants to build them with."""

from __future__ import annotations

import shutil
from pathlib import Path

from . import CHECKOUT, cache, matrix, tools
from .steps import require

RECIPES = CHECKOUT / "recipe"
RECIPE_FILES = ("recipe.yaml", "meta.yaml")

# PLACEHOLDERS: the project has no public address or named maintainer yet. The tests hold the
# recipes and the spec to these two.
ADDRESS = "https://example.invalid/nccl4py-rocm"
MAINTAINER = "PLACEHOLDER-MAINTAINER"

_BLANK_VERSIONS = {"recipe.yaml": 'version: "0"', "meta.yaml": 'version = "0"'}
_BLANK_SHA256 = "0" * 64


def write(folder: Path, recipe: str, sdist: Path, *, local: bool) -> Path:
    """Make a recipe folder for one builder; ``local`` makes it read the sdist where it lies."""
    text = (RECIPES / recipe).read_text()
    blank = _BLANK_VERSIONS[recipe]
    fills = {blank: blank.replace("0", matrix.VERSION), _BLANK_SHA256: cache.sha256(sdist)}
    if local:
        fills[f"url: {ADDRESS}"] = f"url: {sdist.parent.as_uri()}"
    for old, new in fills.items():
        require(text.count(old) == 1, f"recipe/{recipe} must have {old} exactly once")
        text = text.replace(old, new)
    folder.mkdir(parents=True, exist_ok=True)
    (folder / recipe).write_text(text)
    for name in "build.sh", "conda_build_config.yaml":
        shutil.copy(RECIPES / name, folder)
    return folder


def publish(folder: Path, sdist: Path) -> list[Path]:
    """Write what a packager takes with the sdist: both recipes, and the pins for each Python."""
    shutil.rmtree(folder, ignore_errors=True)
    for recipe in RECIPE_FILES:
        write(folder, recipe, sdist, local=False)
    for python in matrix.PYTHONS:
        write_variant(folder / f"python{python}.yaml", python)
    return sorted(folder.iterdir())


def write_variant(path: Path, python: str, **extra: str) -> Path:
    """Write, for one Python, the pins that conda-forge's global pinning gives a feedstock."""
    version = python.removesuffix("t")
    # conda-forge's builds have been named after their ABI since 3.13.
    build = matrix.abi(python) if int(version.split(".")[1]) >= 13 else "cpython"
    pins = {
        "c_compiler": "gcc",
        "c_compiler_version": tools.GCC,
        "c_stdlib": "sysroot",
        "c_stdlib_version": matrix.GLIBC,
        "python": f"{version}.* *_{build}",
        **extra,
    }
    lines = [f'{key}:\n  - "{value}"\n' for key, value in pins.items()]
    lines.append(f"is_freethreading:\n  - {str(matrix.free_threaded(python)).lower()}\n")
    path.write_text("".join(lines))
    return path
