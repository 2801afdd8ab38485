"""Where RPMs are built and installed.

On Fedora they are built on the machine itself, with its macros, and installed in a root that its
dnf makes. Elsewhere both happen in a Debian root, with a stand-in for Fedora's macros.
"""

from __future__ import annotations

import os
import platform
import shutil
import subprocess
import sys
from collections.abc import Iterator, Mapping
from contextlib import contextmanager
from functools import partial
from pathlib import Path

from . import CHECKOUT, Failure, cache, matrix
from .steps import Step

SUPPORT = CHECKOUT / "ci/rpm"
DEBIAN_PYTHON = "3.13"

_NOBODY = 65534
_DEFAULT_EPOCH = 1735689600  # 2025 begins: a fixed date for packages that have no commit of ours
_FEDORA_BUILD = (
    *("rpm-build", "rpmautospec-rpm-macros", "pyproject-rpm-macros", "python3-devel", "gcc"),
    *("python3-pip", "python3-setuptools", "python3-cython", "python3-numpy", "python3-packaging"),
    *("createrepo_c", "util-linux"),
)
_FEDORA_THOROUGH = (
    *("rpmlint", "python3-pytest", "python3-pytest-timeout", "python3-hypothesis"),
    *("python3-cloudpickle", "python3-ml-dtypes"),
)
# The compiler is for the ROCm profiles, and readelf comes with it.
_FEDORA_ROOT = ("system-release", "dnf", "coreutils", "findutils", "gcc", "python3")


def on_fedora() -> bool:
    """Whether this machine is Fedora or derives from it, and so has Fedora's macros."""
    try:
        release = platform.freedesktop_os_release()
    except OSError:
        return False
    return "fedora" in [release["ID"], *release.get("ID_LIKE", "").split()]


def macros() -> str:
    """Whose macros a build uses, in a few words for the output."""
    return "the system's macros" if on_fedora() else "Debian root, stand-in for Fedora's macros"


def python() -> str:
    """The version of the Python that the RPM is for."""
    if not on_fedora():
        return DEBIAN_PYTHON
    code = "import sysconfig; print(sysconfig.get_python_version())"
    return subprocess.check_output(["/usr/bin/python3", "-c", code], text=True).strip()


def _unshare() -> list[str]:
    """A command prefix under which every mount and process ends with the command."""
    as_root = ["--map-root-user", "--map-auto"] if os.geteuid() else []
    return ["unshare", *as_root, "--mount", "--pid", "--fork", "--kill-child", "--mount-proc"]


def _succeeds(*command: str) -> bool:
    try:
        return subprocess.run(command, capture_output=True).returncode == 0
    except FileNotFoundError:
        return False


def missing(thorough: bool) -> list[str]:
    """The prerequisites that this machine lacks, each with how to get it."""
    lacking = []
    if on_fedora():
        wanted = _FEDORA_BUILD + _FEDORA_THOROUGH * thorough
        if absent := [
            name for name in wanted if not _succeeds("rpm", "-q", "--whatprovides", name)
        ]:
            lacking.append(f"packages for the RPM build: dnf install {' '.join(absent)}")
    else:
        if os.geteuid():
            return ["root, for the RPM off Fedora: use sudo, or run `ci/ship wheel conda`"]
        if not (shutil.which("apt-get") or shutil.which("debootstrap")):
            lacking.append(
                "debootstrap and Debian's archive keyring: install the system's packages"
            )
    if not _succeeds(*_unshare(), "true"):
        lacking.append(
            "mount and PID namespaces, for the RPM's throwaway root: install util-linux (unshare), "
            "start a container with --privileged, or run `ci/ship wheel conda`"
        )
    return lacking


class Machine:
    """Runs commands on this machine, in a folder that it shares with the caller."""

    def __init__(self, step: Step, shared: Path) -> None:
        self.step = step
        self.shared = shared
        self.home = shared  # the same folder, as commands see it
        shared.mkdir(exist_ok=True)

    def put(self, *files: Path, into: str = ".") -> list[Path]:
        """Copy files into the shared folder, and return the paths that commands see."""
        (self.shared / into).mkdir(parents=True, exist_ok=True)
        for file in files:
            shutil.copyfile(file, self.shared / into / file.name).chmod(0o644)
        return [self.home / into / file.name for file in files]

    def run(
        self, *command: str | Path, env: Mapping[str, str] | None = None, check: bool = True
    ) -> str:
        """Run a command in the shared folder, and return its output."""
        return self.step.run(*command, cwd=self.shared, env=env, check=check)

    def rpmbuild(
        self,
        *arguments: str | Path,
        top: str = "rpmbuild",
        macros: Mapping[str, object] | None = None,
        epoch: int = _DEFAULT_EPOCH,
    ) -> str:
        """Run rpmbuild with its folders under ``top``, in the shared folder."""
        defined = {"_topdir": self.home / top, **(macros or {})}
        options = [f"--define={name} {value}" for name, value in defined.items()]
        return self._build(("rpmbuild", *options, *arguments), {"SOURCE_DATE_EPOCH": str(epoch)})

    def _build(self, command: tuple[str | Path, ...], env: Mapping[str, str]) -> str:
        return self.run(*command, env=env)


class Root(Machine):
    """Runs commands in a root, which sees nothing of this machine but the shared folder."""

    def __init__(self, step: Step, shared: Path, folder: Path, lower: Path | None = None) -> None:
        super().__init__(step, shared)
        self.home = Path("/builddir")
        self._place = [folder, lower or "", shared]

    def _enter(
        self,
        command: tuple[str | Path, ...],
        env: Mapping[str, str] | None,
        *,
        confined: bool = False,
        check: bool = True,
    ) -> str:
        try:
            return self.step.run(
                *_unshare(),
                *["--net"] * confined,
                *(SUPPORT / "enter", *self._place, str(_NOBODY) if confined else ""),
                *(f"{name}={value}" for name, value in (env or {}).items()),
                *command,
                env={"OFFLINE": "1" if confined else ""},
                check=check,
            )
        except Failure as failure:
            raise Failure(str(failure).replace("unshare", Path(command[0]).name, 1)) from None

    def run(
        self, *command: str | Path, env: Mapping[str, str] | None = None, check: bool = True
    ) -> str:
        """Run a command as root in the shared folder, and return its output."""
        return self._enter(command, env, check=check)

    def _build(self, command: tuple[str | Path, ...], env: Mapping[str, str]) -> str:
        # As in mock: not as root, and with no network.
        self.step.run("chown", "-R", f"{_NOBODY}:{_NOBODY}", self.shared)
        return self._enter(command, env, confined=True)


def _make_debian(step: Step, folder: Path) -> None:
    shared = step.scratch / "provision"
    shutil.copytree(SUPPORT / "debian", shared)
    step.run(
        *(sys.executable, "-m", "pip", "download", "--no-deps", "--require-hashes"),
        *(f"--python-version={DEBIAN_PYTHON}", f"--platform=manylinux_2_28_{matrix.NATIVE}"),
        *("--requirement", shared / "requirements.txt", "--dest", shared / "downloads"),
    )
    step.run(*_unshare(), shared / "bootstrap", folder / "files")
    Root(step, shared, folder).run("./provision")


def _make_fedora(step: Step, folder: Path) -> None:
    files = folder / "files"
    release = platform.freedesktop_os_release()["VERSION_ID"]
    # dnf 4 reads the machine's repositories for an empty root; dnf 5 must be told to.
    configuration = ["--use-host-config"] if shutil.which("dnf5") else []
    step.run(
        *(*_unshare(), "dnf", "install", "--assumeyes", f"--installroot={files}", *configuration),
        *(f"--releasever={release}", "--setopt=install_weak_deps=False", *_FEDORA_ROOT),
    )
    settings = [Path("/etc", name) for name in ("hosts", "resolv.conf", "yum.repos.d", "dnf")]
    copy = ["cp", "--recursive", "--dereference", "--remove-destination"]
    step.run(*_unshare(), *copy, *filter(Path.exists, settings), files / "etc")
    # Fedora's /usr/bin is read-only, which would keep a plain user from removing the cache.
    step.run(*_unshare(), "find", files, "-type", "d", "-exec", "chmod", "u+w", "{}", "+")


def digest(folder: Path) -> list[tuple[str, str]]:
    """Names and hashes of a folder's files, as a cache key."""
    return [(path.name, cache.sha256(path)) for path in sorted(folder.iterdir()) if path.is_file()]


def base(step: Step) -> Path:
    """The cached root that every throwaway root starts from, made on first use."""
    if on_fedora():
        inputs = (platform.freedesktop_os_release(), _FEDORA_ROOT)
        return cache.folder("fedora-root", inputs, partial(_make_fedora, step)) / "files"
    inputs = digest(SUPPORT / "debian")
    return cache.folder("debian-root", inputs, partial(_make_debian, step)) / "files"


@contextmanager
def throwaway(step: Step) -> Iterator[Root]:
    """A root in which none of our packages is installed. The cached one is never changed."""
    lower, folder, shared = base(step), step.scratch / "root", step.scratch / "shared"
    (folder / "files").mkdir(parents=True)
    root = Root(step, shared, folder, lower)
    # An overlay costs nothing, but cannot be had on every file system, such as a container's.
    if os.geteuid() or "works" not in root.run("echo", "works", check=False).split():
        step.write("No overlay here: copying the root.")
        step.run(*_unshare(), "cp", "-a", "--reflink=auto", "-T", lower, folder / "files")
        root = Root(step, shared, folder)
    yield root
    step.run(*_unshare(), "rm", "--recursive", "--one-file-system", folder)


@contextmanager
def builder(step: Step) -> Iterator[Machine]:
    """A place that has rpmbuild and Fedora's macros, or the stand-in for them."""
    if on_fedora():
        yield Machine(step, step.scratch / "shared")
        return
    with throwaway(step) as root:
        add_stand_in(root)
        yield root


def add_stand_in(root: Root) -> None:
    """Install the stand-in for Fedora's macros in a Debian root."""
    for name, target in [
        ("macros", "/etc/rpm/macros.stand-in"),
        ("pythonname.attr", "/usr/lib/rpm/fileattrs/pythonname.attr"),
        ("pyproject.py", "/usr/lib/rpm/stand-in/pyproject.py"),
    ]:
        root.run("install", "-D", *root.put(SUPPORT / "stand-in" / name, into="stand-in"), target)
