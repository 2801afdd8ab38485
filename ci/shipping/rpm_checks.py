"""Installs the RPMs with dnf in throwaway roots, and checks what a reviewer would."""

from __future__ import annotations

import re
from collections.abc import Sequence
from pathlib import Path

from . import CHECKOUT, matrix, rpm_roots, sdist
from .matrix import Release
from .rpm_roots import SUPPORT, Machine, Root
from .steps import Step, require

NAME = "python3-nccl4py"
HOST_LIBRARY = "libnccl4py-host.so"
NO_WEAK_DEPENDENCIES = "--setopt=install_weak_deps=False"

# The compiler records these as they were given, and a distribution's flags have some of them.
_RECORDED_FLAGS = {
    *("-fstack-protector-strong", "-fstack-clash-protection", "-fexceptions"),
    *("-fasynchronous-unwind-tables", "-fno-omit-frame-pointer"),
}


def packages(step: Step) -> list[Path]:
    """The RPMs of every task that this one needs."""
    return sorted(path for paths in step.inputs.values() for path in paths if path.suffix == ".rpm")


def _main_package(step: Step) -> Path:
    (package,) = (path for path in packages(step) if re.match(rf"{NAME}-\d", path.name))
    return package


def _index(builder: Machine, files: Sequence[Path], name: str) -> None:
    builder.put(*files, into=name)
    builder.run("createrepo_c", name)


def _stand_in_rocm(builder: Machine, release: Release) -> str:
    """Make a repository of empty packages named as Fedora's ROCm, and return its name."""
    name = f"rocm-{release.name}"
    spec = builder.put(SUPPORT / "rocm-stand-ins.spec")
    builder.rpmbuild("-bb", *spec, top=f"build-{name}", macros={"rocm": release.name})
    _index(builder, list(builder.shared.glob(f"build-{name}/RPMS/*/*.rpm")), name)
    return name


def _dnf(root: Root, repositories: Sequence[str], *command: str, check: bool = True) -> str:
    """Run dnf with these unsigned folders as repositories, ahead of the system's."""
    options = []
    for name in repositories:
        options += [f"--repofrompath={name},{root.home / name}"]
        options += [f"--setopt={name}.gpgcheck=0", f"--setopt={name}.priority=1"]
    answer = [] if "--assumeno" in command else ["--assumeyes"]
    return root.run("dnf", *answer, *options, *command, check=check)


def _selftest(root: Root, *command: str, library: str | None = None) -> None:
    env = {"NCCL_LIBRARY": library} if library else {}
    output = root.run(*command, "selftest", "-n", "2", env=env)
    if library is None:
        (library,) = (path for path in _files(root, NAME) if path.endswith(f"/{HOST_LIBRARY}"))
    require(library in output, f"the selftest did not use {library}")


def _files(root: Root, name: str) -> list[str]:
    return root.run("rpm", "--query", "--list", name).splitlines()


def _version(root: Root, name: str) -> str:
    """The installed version of a package, or "" if there is none."""
    return root.run("rpm", "--query", "--all", "--queryformat=%{version}", name)


def cell(release: Release, python: str, step: Step) -> None:
    """Install beside a release's hip-python, and run the selftest on that release's profile."""
    step.note(rpm_roots.macros())
    with rpm_roots.builder(step) as builder:
        _index(builder, packages(step), "repository")
        rocm = _stand_in_rocm(builder, release)
    sdist.unpack(step, step.sdist).rename(builder.shared / "source")

    with rpm_roots.throwaway(step) as root:
        _dnf(root, ["repository", rocm], "install", NAME)
        if matrix.NATIVE == "x86_64":
            require(_version(root, "rccl"), "dnf did not bring the recommended RCCL")
        if any(path.name.startswith("python3-hip-python") for path in packages(step)):
            brought = _version(root, "python3-hip-python")
            require(brought == release.hip_python, f"dnf brought hip-python {brought or 'none'}")
            root.run("python3", "-c", "from hip import hip; import nccl.core, cuda.core")
        else:
            step.note(f"without hip-python: {release.name} has none for this Python")
        _selftest(root, "nccl4py")
        make_profile = ("python3", "source/tests/support/profiles.py", release.name, "profile")
        profile = root.run(*make_profile).splitlines()[-1]
        _selftest(root, "python3", "-m", "nccl", library=profile)
        root.run("rpm", "--verify", NAME)


def repository(step: Step, releases: Sequence[Release]) -> None:
    """Check the indexed copy of dist/rpm that is in the shared folder, as "repository"."""
    with rpm_roots.builder(step) as builder:
        stand_ins = [_stand_in_rocm(builder, release) for release in releases]
    with rpm_roots.throwaway(step) as root:
        for release, rocm in zip(releases, stand_ins, strict=True):
            wanted = ("--assumeno", "install", NAME, "rocm-hip")
            offer = _dnf(root, ["repository", rocm], *wanted, check=False)
            chosen = re.search(r"python3-hip-python\s+\S+\s+(?:0:)?([\d.]+)-", offer)
            require(
                chosen and chosen[1] == release.hip_python,
                f"beside ROCm {release.name}, dnf did not choose hip-python {release.hip_python}",
            )
        # As on a machine with no ROCm at all.
        _dnf(root, ["repository"], NO_WEAK_DEPENDENCIES, "install", NAME)
        _selftest(root, "nccl4py")


def contents(step: Step) -> None:
    """Check the dependencies, the debug packages and the flags that built each binary."""
    with rpm_roots.builder(step) as builder:
        _index(builder, packages(step), "repository")
        flags = _RECORDED_FLAGS & set(builder.run("rpm", "--eval", "%{build_cflags}").split())
    require(flags, "the distribution's flags hold none that can be looked for")

    with rpm_roots.throwaway(step) as root:
        debug = (f"{NAME}-debuginfo", "python-nccl4py-debugsource")
        _dnf(root, ["repository"], NO_WEAK_DEPENDENCIES, "install", NAME, *debug)
        kinds = ("--provides", "--requires", "--recommends")
        check_dependencies(*(root.run("rpm", "--query", kind, NAME) for kind in kinds))
        binaries = [path for path in _files(root, NAME) if path.endswith(".so")]
        require(
            any(path.endswith(HOST_LIBRARY) for path in binaries), "no host backend is packaged"
        )
        debug_files, sources = (_files(root, name) for name in debug)
        for binary in binaries:
            check_linking(binary, root.run("readelf", "--wide", "-dS", "-wN", binary))
            found = [path for path in debug_files if path.startswith(f"/usr/lib/debug{binary}")]
            require(found, f"{binary} has no debuginfo")
            units = root.run("readelf", "--wide", "--debug-dump=info", "--dwarf-depth=1", found[0])
            check_units(binary, units, flags, sources)
    step.note(f"{len(binaries)} binaries have the distribution's flags, debuginfo and sources")


def check_dependencies(provides: str, requires: str, recommends: str) -> None:
    """Fail if the package provides a library, or needs ROCm more than weakly."""
    require(".so" not in provides, "the package provides a private library")
    require("python3dist(nccl4py)" in provides, "the package lacks its python3dist name")
    require("dist(numpy)" in requires, "the package does not require NumPy")
    for name in "librccl", "hip-python":
        require(name not in requires, f"{name} is a hard dependency")
        require(name in recommends or matrix.NATIVE != "x86_64", f"{name} is not recommended")


def check_linking(binary: str, readelf: str) -> None:
    """Fail unless the binary is stripped, and linked with the distribution's flags."""
    require(".debug_info" not in readelf, f"{binary} is not stripped")
    require("BIND_NOW" in readelf, f"the distribution's linker flags did not reach {binary}")
    require(not re.search(r"\((RPATH|RUNPATH)\)", readelf), f"{binary} has a search path")


def check_units(binary: str, readelf: str, flags: set[str], sources: Sequence[str]) -> None:
    """Fail unless each C file of ours in the binary had the flags, and is in the debugsource."""
    checked = 0
    for unit in readelf.split("DW_TAG_compile_unit")[1:]:
        unit = unit.partition("Compilation Unit @")[0]
        fields = dict(re.findall(r"DW_AT_(\w+) *: (?:\([^)\n]*\):? )*(.*)", unit))
        name = fields.get("name", "")
        # Link-time optimisation and the compiler's own library add units too.
        if name.endswith(".c") and "python-nccl4py" in fields.get("comp_dir", ""):
            lacking = flags - set(fields["producer"].split())
            require(not lacking, f"{name} was compiled without {' '.join(sorted(lacking))}")
            require(f"{fields['comp_dir']}/{name}" in sources, f"the debugsource lacks {name}")
            checked += 1
    require(checked, f"the debuginfo of {binary} describes none of our C files")


def upgrade_and_removal(step: Step) -> None:
    """Upgrade from a made-up older version, use the package, remove it, and look for remains."""
    with rpm_roots.builder(step) as builder:
        _index(builder, packages(step), "repository")
        (current,) = builder.put(_main_package(step))
        spec = builder.put(SUPPORT / "previous-version.spec")
        builder.rpmbuild("-bb", *spec, macros={"current": current})
        _index(builder, list(builder.shared.glob("rpmbuild/RPMS/*/*.rpm")), "previous")

    with rpm_roots.throwaway(step) as root:

        def present() -> set[str]:
            root.run("find", "/usr", "/etc", "-fprint", "listing")
            return set((root.shared / "listing").read_text().splitlines())

        before = present()
        _dnf(root, ["previous"], "install", NAME)
        old = set(_files(root, NAME))
        _dnf(root, ["repository"], NO_WEAK_DEPENDENCIES, "upgrade", NAME)
        new = set(_files(root, NAME))
        require(old - new, "dnf did not upgrade the package")
        stale = sorted((old - new) & present())
        require(not stale, f"the upgrade left {', '.join(stale)}")

        # As root, Python writes any byte code that the package lacks or that is out of date.
        _selftest(root, "nccl4py")
        _selftest(root, "python3", "-O", "-m", "nccl")
        root.run("rpm", "--verify", NAME)

        _dnf(root, [], "remove", NAME)
        left = sorted(path for path in present() - before if path in new or "nccl" in path)
        require(not left, f"removal left {', '.join(left)}")


def lint(step: Step) -> None:
    """Run rpmlint with Fedora's configuration. A warning with no filter fails too."""
    # rpmlint calls every debugsource package an error, for holding no binary.
    linted = [path for path in packages(step) if "-debugsource-" not in path.name]
    with rpm_roots.builder(step) as builder:
        for project in "nccl4py", "hip-python":
            if files := [path for path in linted if f"-{project}-" in path.name]:
                filters = builder.put(CHECKOUT / f"rpm/python-{project}.rpmlintrc")
                # Which filters apply depends on the versions of rpmlint and of hip-python.
                options = ("--ignore-unused-rpmlintrc", "--rpmlintrc", *filters)
                output = builder.run("rpmlint", *options, *builder.put(*files))
                require("fedora.toml" in output, "rpmlint did not read Fedora's configuration")
                require(" 0 errors, 0 warnings" in output, f"rpmlint finds fault with {project}")
