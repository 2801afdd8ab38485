"""manylinux wheels: built with conda-forge's compilers, checked by auditwheel, installed by pip."""

from __future__ import annotations

import atexit
import os
import re
import shlex
import shutil
import zipfile
from functools import partial
from pathlib import Path

from . import DIST, cache, hip_python, installed, matrix, sdist, tools
from .matrix import Selection
from .steps import SDIST, Cell, Step, Task, require

MAX_BYTES = 1_500_000
_CFLAGS = "-O2 -DNDEBUG -fno-strict-overflow -fstack-protector-strong"
_LDFLAGS = "-s -Wl,--as-needed,-z,relro,-z,now"

_shared_installs: dict[Path, Path] = {}


def _toolchain(architecture: str) -> Path:
    subdir = tools.SUBDIRS[architecture]
    specs = f"gcc_impl_{subdir}={tools.GCC}", f"sysroot_{subdir}={matrix.GLIBC}"
    return tools.environment(f"gcc-{subdir}", *specs)


def _tool(architecture: str, name: str) -> Path:
    return _toolchain(architecture) / f"bin/{architecture}-conda-linux-gnu-{name}"


def _foreign_python(python: str, architecture: str) -> Path:
    specs = tools.python_specs(python)
    return tools.environment(f"python{python}-{architecture}", *specs, architecture=architecture)


def _cross_variables(step: Step, python: str, architecture: str) -> dict[str, str | Path]:
    """Make the native Python describe itself to setuptools as the foreign one."""
    prefix = _foreign_python(python, architecture)
    [data] = (prefix / f"lib/python{python}").glob("_sysconfigdata_*_linux_*-linux-gnu.py")
    folder = step.scratch / "sysconfig"
    folder.mkdir()
    shutil.copy(data, folder)
    return {
        "PYTHONPATH": folder,
        "_PYTHON_SYSCONFIGDATA_NAME": data.stem,
        "_PYTHON_HOST_PLATFORM": f"linux-{architecture}",
        "CPPFLAGS": shlex.quote(f"-I{prefix}/include/python{python}"),
    }


def _audit(step: Step, raw: Path, architecture: str, epoch: int) -> Path:
    """Have auditwheel find the oldest policy that the wheel meets, and tag it with ours."""
    programs = tools.environment("auditwheel", "auditwheel=6", "patchelf", "wheel") / "bin"
    env = {"PATH": f"{programs}:{os.environ['PATH']}", "SOURCE_DATE_EPOCH": str(epoch)}
    folder = step.scratch / "audited"
    # auditwheel can be told a policy only for its own architecture.
    step.run(programs / "auditwheel", "repair", "--plat=auto", "-w", folder, raw, env=env)
    [wheel] = folder.iterdir()
    minors = re.findall(rf"manylinux_2_(\d+)_{architecture}", wheel.name)
    ours = int(matrix.GLIBC.removeprefix("2."))
    require(minors and min(map(int, minors)) <= ours, f"{wheel.name} needs a newer glibc")
    tag = f"--platform-tag=manylinux_2_{ours}_{architecture}"
    step.run(programs / "wheel", "tags", "--remove", tag, wheel, env=env)
    [wheel] = folder.iterdir()
    return wheel


def _inspect(step: Step, wheel: Path, architecture: str) -> None:
    size = wheel.stat().st_size
    require(size < MAX_BYTES, f"the wheel has {size} bytes; the limit is {MAX_BYTES}")
    folder = step.scratch / "unpacked"
    with zipfile.ZipFile(wheel) as archive:
        archive.extractall(folder)
        for name in archive.namelist():
            # Both the build folder and the tools are under the cache's root.
            require(os.fsencode(cache.root()) not in archive.read(name), f"{name} has a build path")
    require(not any(folder.glob("*.libs")), "auditwheel had to bundle a library")
    binaries = sorted(folder.rglob("*.so"))
    require(binaries, "the wheel has no binaries")
    for binary in binaries:
        elf = step.run(_tool(architecture, "readelf"), "--wide", "--dynamic", "--sections", binary)
        for unwanted in "(RPATH)", "(RUNPATH)", ".symtab", ".debug_":
            require(unwanted not in elf, f"{binary.name} has {unwanted}")
    step.note(f"{size / 1e6:.2f} MB")


def build(
    step: Step, source: Path, python: str, architecture: str, folder: Path, *, ccache: bool
) -> Path:
    """Build one wheel from the sdist, with no package index, and put it in this folder."""
    tree = sdist.unpack(step, source)
    gcc = str(_tool(architecture, "gcc"))
    # conda-forge's gcc adds an RPATH to its own prefix, unless it is given its built-in specs.
    [specs] = _toolchain(architecture).glob(f"lib/gcc/{architecture}-*/*/builtin.specs")
    env: dict[str, str | Path] = {
        "SOURCE_DATE_EPOCH": str(sdist.epoch(source)),
        "CC": shlex.join([str(tools.program("ccache")), gcc] if ccache else [gcc]),
        "CCACHE_DIR": cache.root() / "compiled",
        "CCACHE_BASEDIR": tree,
        "CFLAGS": f"{_CFLAGS} {shlex.quote(f'-ffile-prefix-map={cache.root()}=')}",
        "LDSHARED": shlex.join([gcc, "-shared"]),
        "LDFLAGS": f"{_LDFLAGS} {shlex.quote(f'-specs={specs}')}",
    }
    if architecture != matrix.NATIVE:
        env |= _cross_variables(step, python, architecture)
    offline = ["--no-index", "--no-deps", "--no-build-isolation", "--check-build-dependencies"]
    step.run(tools.python(python), "-m", "pip", "wheel", "-v", *offline, "-w", "raw", tree, env=env)

    [raw] = (step.scratch / "raw").iterdir()
    wheel = _audit(step, raw, architecture, sdist.epoch(source))
    require(f"-{matrix.abi(python)}-" in wheel.name, f"{wheel.name} is for another Python")
    _inspect(step, wheel, architecture)
    folder.mkdir(parents=True, exist_ok=True)
    return Path(shutil.copy(wheel, folder))


def _make_venv(step: Step, prefix: Path, python: str, architecture: str) -> None:
    if architecture == matrix.NATIVE:
        step.run(tools.python(python), "-m", "venv", "--without-pip", prefix)
        return
    qemu = tools.program(f"qemu-execve-{architecture}")
    sysroot = _toolchain(architecture) / f"{architecture}-conda-linux-gnu/sysroot"
    emulator = shlex.join([str(qemu), "-L", str(sysroot)])
    real = _foreign_python(python, architecture) / "bin/python"
    step.run(qemu, "-L", sysroot, real, "-m", "venv", "--without-pip", prefix)
    # Python takes this script for its executable, so ranks start under qemu with no binfmt_misc.
    script = prefix / "bin/python"
    script.unlink()
    script.write_text(
        f'#!/bin/sh\nexec {emulator} -0 {shlex.quote(str(script))} {shlex.quote(str(real))} "$@"\n'
    )
    script.chmod(0o755)


def _dependencies(step: Step, python: str, architecture: str) -> Path:
    """NumPy and packaging, unpacked and byte-compiled once, by the native Python."""
    requirements = "numpy", "packaging"
    newest = int(matrix.GLIBC.removeprefix("2."))
    platforms = [f"--platform=manylinux_2_{n}_{architecture}" for n in range(newest, 16, -1)]
    pip = [tools.python(python), "-m", "pip", "install", "--only-binary=:all:", *platforms]
    return cache.folder(
        f"dependencies{python}-{architecture}",
        (requirements, platforms),
        lambda folder: step.run(*pip, "--target", folder, *requirements),
    )


def _install(step: Step, prefix: Path, wheel: Path, cell: Cell) -> None:
    """Install into a new environment. pip decides whether it needs the hip-python on offer."""
    _make_venv(step, prefix, cell.python, cell.architecture)
    site = prefix / f"lib/python{cell.python}/site-packages"
    dependencies = _dependencies(step, cell.python, cell.architecture)
    step.run("cp", "--archive", "--link", f"{dependencies}/.", site)
    version = installed.expected_hip_python(cell)
    pinned = hip_python.wheels(step, matrix.RELEASES[cell.rocm], cell.python) if version else []
    native = tools.python(cell.python)
    step.run(
        *(native, "-m", "pip", "--python", prefix / "bin/python", "install", "--no-index"),
        *("--no-compile", *(f"--find-links={file.parent}" for file in pinned), wheel),
    )
    if cell.architecture != matrix.NATIVE:
        # Bytecode is portable, and compiling it under qemu is slow.
        step.run(native, "-m", "compileall", "-q", site / "nccl")
    installed.probe(step, prefix, cell.python, version)


def _shared_install(step: Step, wheel: Path, cell: Cell) -> Path:
    """One install for this run's cells of a wheel that needs no hip-python: they are all alike."""
    with cache.locked(wheel.name):
        if wheel not in _shared_installs:
            prefix = cache.scratch()
            atexit.register(shutil.rmtree, prefix, ignore_errors=True)
            _install(step, prefix, wheel, cell)
            _shared_installs[wheel] = prefix
        return _shared_installs[wheel]


def _test(cell: Cell, built: str, step: Step) -> None:
    [wheel] = step.inputs[built]
    if installed.expected_hip_python(cell):
        prefix = step.scratch / "venv"
        _install(step, prefix, wheel, cell)
    else:
        prefix = _shared_install(step, wheel, cell)
        step.note(installed.WITHOUT_HIP_PYTHON)
    if cell.architecture != matrix.NATIVE:
        step.note("cross-compiled, and run under qemu")
    compiler = shlex.quote(str(_tool(cell.architecture, "gcc")))
    installed.selftest(step, prefix, matrix.RELEASES[cell.rocm], compiler)


def _build_into_dist(python: str, architecture: str, step: Step) -> list[Path]:
    return [build(step, step.sdist, python, architecture, DIST / "wheel", ccache=True)]


def missing(selection: Selection) -> list[str]:
    """Every tool is fetched, but the cross compilers run only on x86_64."""
    if matrix.NATIVE != "x86_64" and selection.architectures != (matrix.NATIVE,):
        return [f"an x86_64 machine to cross-compile on; or pass --arch {matrix.NATIVE}"]
    return []


def plan(selection: Selection) -> list[Task]:
    """One build for each Python and architecture, then one test of it for each release."""
    builds, tests = [], []
    for architecture in selection.architectures:
        for python in selection.pythons:
            built = f"build wheel {python} {architecture}"
            builds.append(Task(built, partial(_build_into_dist, python, architecture), (SDIST,)))
            for release in selection.releases:
                cell = Cell("wheel", python, architecture, release.name)
                tests.append(installed.task(cell, partial(_test, cell, built), (built,)))
    return builds + tests


def digests(step: Step, selection: Selection, source: Path) -> dict[str, str]:
    """Build the selected wheel anew."""
    python, architecture = selection.pythons[0], selection.architectures[0]
    wheel = build(step, source, python, architecture, step.scratch, ccache=False)
    return {wheel.name: cache.sha256(wheel)}
