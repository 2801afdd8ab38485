"""The conda channel: nccl4py-rocm and its hip-python companions, installed by conda."""

from __future__ import annotations

import asyncio
import json
import os
import shutil
from functools import partial
from pathlib import Path

from . import DIST, cache, conda_archive, feedstock, hip_python, installed, matrix, sdist, tools
from .matrix import Release, Selection
from .steps import SDIST, Cell, Step, Task, require

NAME = "nccl4py-rocm"
CHANNEL = DIST / "conda"

_BUILD_PATH_LENGTH = 150
_INDEX = "index the conda channel"
_CHANNELS = ("-c", CHANNEL.as_uri(), "-c", tools.CHANNEL)


def _subdir() -> str:
    return tools.SUBDIRS[matrix.NATIVE]


def _rattler_build(step: Step, *arguments: str | Path, **env: str | Path) -> None:
    program = tools.program("rattler-build", "rattler-build=0.63", "patchelf")
    env |= {
        "PATH": f"{program.parent}:{os.environ['PATH']}",
        "RATTLER_CACHE_DIR": cache.root() / "rattler",
    }
    step.run(program, *arguments, "--log-style=plain", "--color=never", env=env)


def _conda(step: Step, python: str, program: str, *arguments: str | Path) -> None:
    programs = tools.environment("conda", "conda", "conda-build=26.3") / "bin"
    # Two condas must not unpack into one package cache at once, so there are several.
    packages = f"{program}-packages{python}"
    env = {
        "PATH": f"{programs}:{os.environ['PATH']}",
        "CONDA_PKGS_DIRS": cache.root() / packages,
        "CONDA_ADD_PIP_AS_PYTHON_DEPENDENCY": "false",
        "CONDA_LOCAL_REPODATA_TTL": "3600",
        "CONDA_NOTIFY_OUTDATED_CONDA": "false",
        "CONDA_NUMBER_CHANNEL_NOTICES": "0",
        "CONDA_REGISTER_ENVS": "false",
    }
    with cache.locked(packages):
        step.run(programs / program, *arguments, "--override-channels", *_CHANNELS, env=env)


def _build(step: Step, recipe: Path, variant: Path, *options: str, **env: str | Path) -> Path:
    # The linker leaves room in each binary for this path, so it always has the same length.
    output = Path(str(step.scratch / "output").ljust(_BUILD_PATH_LENGTH, "_"))
    _rattler_build(
        step,
        *("build", "--recipe", recipe, "-m", variant, "-c", tools.CHANNEL, "--output-dir", output),
        *("--no-build-id", "--no-include-recipe", *options),
        **env,
    )
    [package] = (output / _subdir()).glob("*.conda")
    return package


def _build_nccl4py(step: Step, source: Path, python: str) -> Path:
    recipe = feedstock.write(step.scratch / "recipe", "recipe.yaml", source, local=True)
    variant = feedstock.write_variant(step.scratch / "variant.yaml", python)
    # Its tests need the channel, so they come later.
    package = _build(step, recipe, variant, "--test=skip", "--package-format=conda:1")
    conda_archive.normalize(package, sdist.epoch(source))
    return package


def _publish(package: Path) -> list[Path]:
    (CHANNEL / _subdir()).mkdir(parents=True, exist_ok=True)
    return [Path(shutil.copy(package, CHANNEL / _subdir()))]


def _package(python: str, step: Step) -> list[Path]:
    return _publish(_build_nccl4py(step, step.sdist, python))


def _companion(release: Release, python: str, step: Step) -> list[Path]:
    recipe = feedstock.RECIPES / "hip-python/recipe.yaml"
    variant = feedstock.write_variant(
        step.scratch / "variant.yaml",
        python,
        rocm=release.name,
        hip_python_version=release.hip_python,
    )

    def fill(folder: Path) -> None:
        wheels = step.scratch / "wheels"
        wheels.mkdir()
        for wheel in hip_python.wheels(step, release, python):
            shutil.copy(wheel, wheels)
        # They unpack to 300 MB: compress lightly, and leave most of the testing to the cells.
        tests = "native" if python == matrix.DEFAULT_PYTHON else "skip"
        options = "--package-format=conda:3", f"--test={tests}"
        shutil.copy(_build(step, recipe, variant, *options, HIP_PYTHON_WHEELS=wheels), folder)

    inputs = recipe.read_text(), variant.read_text(), hip_python.pinned(release, python)
    [package] = cache.folder("hip-python-conda", inputs, fill).iterdir()
    return _publish(package)


def _index(step: Step) -> list[Path]:
    from rattler.index import index_fs

    (CHANNEL / "noarch").mkdir(parents=True, exist_ok=True)
    asyncio.run(index_fs(CHANNEL, force=True, write_zst=False, write_shards=False))
    return sorted(CHANNEL.glob("*/repodata.json"))


def _test(cell: Cell, step: Step) -> None:
    [package] = step.inputs[_built(cell.python)]
    release = matrix.RELEASES[cell.rocm]
    version = installed.expected_hip_python(cell)
    specs = [f"{NAME}={matrix.VERSION}", *tools.python_specs(cell.python)]
    if release.rocm_core and cell.architecture == "x86_64":
        # The solver has to find the right hip-python from this alone.
        specs.append(f"rocm-core={release.name}")
        step.note("beside conda-forge's rocm-core")
    elif version:
        specs.append(f"hip-python={version}")
    if not version:
        step.note(installed.WITHOUT_HIP_PYTHON)

    prefix = step.scratch / "env"
    _conda(step, cell.python, "conda", "create", "--yes", "--quiet", "--prefix", prefix, *specs)
    record = json.loads((prefix / "conda-meta" / f"{package.stem}.json").read_text())
    require(record["sha256"] == cache.sha256(package), "conda installed another build")
    installed.probe(step, prefix, cell.python, version)
    installed.selftest(step, prefix, release)


def _own_tests(python: str, step: Step) -> None:
    _rattler_build(step, "test", "--package-file", *step.inputs[_built(python)], *_CHANNELS)


def _compare_builders(python: str, step: Step) -> None:
    recipe = feedstock.write(step.scratch / "recipe", "meta.yaml", step.sdist, local=True)
    variant = feedstock.write_variant(step.scratch / "variant.yaml", python)
    root = step.scratch / "conda-build"
    options = "--croot", root, "--no-anaconda-upload"
    _conda(step, python, "conda-build", recipe, "-m", variant, *options)
    [package] = (root / _subdir()).glob("*.conda")
    contents = conda_archive.contents(package)
    found = conda_archive.differences(
        contents, conda_archive.contents(*step.inputs[_built(python)])
    )
    require(not found, f"the two builders' packages differ in {'; '.join(found)}")
    step.note(f"the same {len(contents['files'])} files and dependencies as rattler-build's")


def _lint(step: Step) -> None:
    smithy = tools.program("conda-smithy", "conda-smithy=3.57")
    for recipe in feedstock.RECIPE_FILES:
        folder = feedstock.write(step.scratch / recipe / "recipe", recipe, step.sdist, local=False)
        step.run(smithy, "recipe-lint", folder)


def missing(selection: Selection) -> list[str]:
    """Every tool is fetched."""
    return []


def _built(python: str) -> str:
    return f"build conda {python} {matrix.NATIVE}"


def _companion_built(release: Release, python: str) -> str:
    return f"build conda hip-python {release.name} for {python}"


def _cell_task(release: Release, python: str, architecture: str) -> Task:
    cell = Cell("conda", python, architecture, release.name)
    if architecture != matrix.NATIVE:
        why = "not built here: conda packages are built natively, so these are left to hosted CI"
        return Task(str(cell), cell=cell, impossible=why)
    needs = (_built(python), _INDEX)
    if hip_python.pinned(release, python, architecture):
        needs += (_companion_built(release, python),)
    return installed.task(cell, partial(_test, cell), needs)


def _recipe_checks(pythons: list[str]) -> list[Task]:
    # The recipes tell Pythons apart only by the GIL, so the slower builder does one of each kind.
    compared = {matrix.free_threaded(python): python for python in pythons}
    if matrix.DEFAULT_PYTHON in pythons:
        compared[False] = matrix.DEFAULT_PYTHON
    return [
        Task(f"{name} {python}", partial(action, python), (_built(python), _INDEX))
        for name, action in [
            ("conda-build", _compare_builders),
            ("recipe.yaml's tests", _own_tests),
        ]
        for python in compared.values()
    ]


def plan(selection: Selection) -> list[Task]:
    """Builds and companions, the channel's index, then installs from that channel."""
    # Neighbours differ in their Python, so they do not wait for the same package cache.
    cells = [
        _cell_task(release, python, architecture)
        for release in selection.releases
        for architecture in selection.architectures
        for python in selection.pythons
    ]
    needed = {name for task in cells for name in task.needs}
    pythons = [python for python in selection.pythons if _built(python) in needed]
    builds = [Task(_built(python), partial(_package, python), (SDIST,)) for python in pythons]
    builds += [
        Task(name, partial(_companion, release, python))
        for release in selection.releases
        for python in pythons
        if (name := _companion_built(release, python)) in needed
    ]
    tasks = list(builds)
    if builds:
        tasks.append(Task(_INDEX, _index, after=tuple(task.name for task in builds)))
    if selection.thorough:
        tasks += [*_recipe_checks(pythons), Task("conda-smithy recipe-lint", _lint, (SDIST,))]
    return tasks + cells


def digests(step: Step, selection: Selection, source: Path) -> dict[str, str]:
    """Build the selected package anew with rattler-build."""
    package = _build_nccl4py(step, source, selection.pythons[0])
    return {package.name: cache.sha256(package)}
