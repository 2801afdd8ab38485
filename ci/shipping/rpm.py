"""The RPM: a source RPM, the packages rebuilt from it alone, and their dnf repository."""

from __future__ import annotations

import re
import shutil
from functools import partial
from pathlib import Path

from . import CHECKOUT, DIST, cache, hip_python, matrix, rpm_checks, rpm_roots, sdist
from .matrix import Release, Selection
from .rpm_roots import SUPPORT, Machine
from .steps import SDIST, Cell, Step, Task, require

REPOSITORY = DIST / "rpm"
SPEC = "python-nccl4py.spec"
COMPANION_SPEC = CHECKOUT / "rpm/python-hip-python.spec"

ROOT, SOURCE, BUILD = "rpm root", "rpm source", "rpm rebuild"


def missing(selection: Selection) -> list[str]:
    """The prerequisites that this machine lacks, each with how to get it."""
    return rpm_roots.missing(selection.thorough) if _native(selection) else []


def plan(selection: Selection) -> list[Task]:
    """One build on the system's Python, then a fresh install of it for each ROCm release."""
    python = rpm_roots.python()
    if not _native(selection):
        why = f"the RPM is built for this machine's architecture, {matrix.NATIVE}"
        cells = [
            Cell("rpm", python, architecture, release.name)
            for architecture in selection.architectures
            for release in selection.releases
        ]
        return [Task(str(cell), cell=cell, impossible=why) for cell in cells]

    companions = {
        release.name: Task(
            f"rpm hip-python {release.name}", partial(_companion, release, python), (ROOT,)
        )
        for release in selection.releases
        if hip_python.pinned(release, python, matrix.NATIVE)
    }
    tasks = [
        Task(ROOT, _root),
        Task(SOURCE, _source, (SDIST, ROOT)),
        Task(BUILD, partial(_rebuild, selection.thorough), (SOURCE,)),
        *companions.values(),
    ]
    every_package = (BUILD, *(task.name for task in companions.values()))
    tasks.append(Task("rpm repository", partial(_repository, list(companions)), every_package))
    for release in selection.releases:
        cell = Cell("rpm", python, matrix.NATIVE, release.name)
        needs = (BUILD, companions[release.name].name) if release.name in companions else (BUILD,)
        tasks.append(Task(str(cell), partial(rpm_checks.cell, release, python), needs, cell))
    if selection.thorough:
        # The companions come from one spec, so the newest and smallest stands for all.
        linted = (BUILD, *every_package[1:][-1:])
        tasks += [
            Task("rpm contents", rpm_checks.contents, (BUILD,)),
            Task("rpm upgrade and removal", rpm_checks.upgrade_and_removal, (BUILD,)),
            Task("rpm lint", rpm_checks.lint, linted),
        ]
    return tasks


def digests(step: Step, selection: Selection, archive: Path) -> dict[str, str]:
    """Build once, in a folder named after the scratch folder, and hash each payload."""
    del selection
    with rpm_roots.builder(step) as builder:
        top = step.scratch.name
        _, source = _build_source(builder, archive, top)
        packages = _build_binaries(builder, source, sdist.epoch(archive), top, tests=False)
        payloads = {}
        for package in [source, *packages]:
            (inside,) = builder.put(package, into="payloads")
            builder.run("sh", "-c", 'rpm2cpio "$0" > payload', inside)
            payloads[f"payload of {package.name}"] = cache.sha256(builder.shared / "payload")
    return payloads


def with_version(spec: str, version: str) -> str:
    """The spec for this version, so that a release needs no edit of the spec."""
    # RPM sorts 1.0~rc1 before 1.0, as Python sorts 1.0rc1.
    rpm_version = re.sub(r"\.?(dev|a|b|rc)", r"~\1", version).replace("~dev", "~~dev")
    spec = re.sub(r"(?m)^(Version: +).*$", rf"\g<1>{rpm_version}", spec)
    if rpm_version != version:
        spec = spec.replace("nccl4py-%{version}", f"nccl4py-{version}")
    return spec


def _native(selection: Selection) -> bool:
    return matrix.NATIVE in selection.architectures


def _root(step: Step) -> None:
    rpm_roots.base(step)
    step.note(rpm_roots.macros())


def _publish(files: list[Path], folder: str, replacing: str) -> list[Path]:
    target = REPOSITORY / folder
    target.mkdir(parents=True, exist_ok=True)
    for stale in target.glob(replacing):
        stale.unlink()
    return [shutil.copyfile(file, target / file.name) for file in files]


def _build_source(builder: Machine, archive: Path, top: str) -> tuple[Path, Path]:
    """The spec and the source RPM, both from the sdist alone."""
    spec = builder.shared / SPEC
    text = (sdist.unpack(builder.step, archive) / "rpm" / SPEC).read_text()
    spec.write_text(with_version(text, matrix.VERSION))
    spec.chmod(0o644)
    builder.put(archive, into=f"{top}/SOURCES")
    builder.rpmbuild("-bs", SPEC, top=top, epoch=sdist.epoch(archive))
    (source,) = builder.shared.glob(f"{top}/SRPMS/*.src.rpm")
    return spec, source


def _build_binaries(
    builder: Machine, source: Path, epoch: int, top: str, *, tests: bool
) -> list[Path]:
    suite = ("--with" if tests else "--without", "tests")
    output = builder.rpmbuild("--rebuild", *suite, *builder.put(source), top=top, epoch=epoch)
    require("selftest passed" in output, "%check did not run the selftest")
    if tests:
        summary = re.search(r"(?m)^=+ (\d+ passed.*?) in [\d.]+s", output)
        require(summary, "%check did not run the test suite")
        builder.step.note(f"%check: {summary and summary[1]}")
    return sorted(builder.shared.glob(f"{top}/RPMS/*/*.rpm"))


def _source(step: Step) -> list[Path]:
    with rpm_roots.builder(step) as builder:
        files = _build_source(builder, step.sdist, "rpmbuild")
    return _publish(list(files), "source", "python-nccl4py*")


def _rebuild(tests: bool, step: Step) -> list[Path]:
    step.note(rpm_roots.macros())
    (source,) = rpm_checks.packages(step)
    with rpm_roots.builder(step) as builder:
        built = _build_binaries(builder, source, sdist.epoch(step.sdist), "rpmbuild", tests=tests)
    return _publish(built, matrix.NATIVE, "python*-nccl4py-*")


def _companion(release: Release, python: str, step: Step) -> list[Path]:
    def build(folder: Path) -> None:
        wheels = hip_python.wheels(step, release, python)
        with rpm_roots.builder(step) as builder:
            builder.put(*wheels, into="rpmbuild/SOURCES")
            macros = {
                "rocm": release.name,
                "hip_python_version": release.hip_python,
                "wheels": " ".join(wheel.name for wheel in wheels),
                # Fedora's level would spend minutes on these 300 MB.
                "_binary_payload": "w3.zstdio",
            }
            builder.rpmbuild("-bb", *builder.put(COMPANION_SPEC), macros=macros)
        (package,) = builder.shared.glob("rpmbuild/RPMS/*/*.rpm")
        shutil.copyfile(package, folder / package.name)

    inputs = (
        hip_python.pinned(release, python),
        cache.sha256(COMPANION_SPEC),
        rpm_roots.digest(SUPPORT / "stand-in"),
        rpm_roots.base(step),
    )
    built = list(cache.folder("hip-python-rpm", inputs, build).iterdir())
    return _publish(built, matrix.NATIVE, f"python3-hip-python-{release.name}.*")


def _repository(companions: list[str], step: Step) -> list[Path]:
    """Index dist/rpm, companions of earlier runs included, and install from that index."""
    with rpm_roots.builder(step) as builder:
        copy = builder.shared / "repository"
        shutil.copytree(REPOSITORY, copy, ignore=shutil.ignore_patterns("repodata"))
        builder.run("createrepo_c", "repository")
    rpm_checks.repository(step, [matrix.RELEASES[name] for name in companions])
    return _publish(sorted((copy / "repodata").iterdir()), "repodata", "*")
