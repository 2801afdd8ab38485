"""Our names and signatures against those of NVIDIA's nccl4py 0.2.0 and 0.7.0."""

import fnmatch
import functools
import importlib
import inspect
import pkgutil
import subprocess
import sys
from pathlib import Path

import pytest

from support import surface
from support.scripts import environment, run_script

RECORDS = Path(__file__).parent
RELEASES = ("0.2.0", "0.7.0")

# pyright checks the source, and mypy is here only to compare the stubs with the runtime.
MYPY_SETTINGS = """
[mypy]
ignore_errors = True
ignore_missing_imports = True
[mypy-torch.*,cupy.*,mpi4py.*,matplotlib.*,hip.*]
follow_imports = skip
follow_imports_for_stubs = True
"""
NOT_BEHIND_CORE = ("-", "__main__", "._cli", ".testing")
NOT_IN_BOTH = r"""
.*\.__(pyx_\w+|test)__  # Cython adds these.
.*\.__buffer__  # The buffer protocol has had a method only since Python 3.12.
"""


def recorded(release):
    return surface.read_record(RECORDS / f"nccl4py-{release}.txt")


def exceptions():
    lines = (RECORDS / "exceptions.txt").read_text().splitlines()
    return [pattern for line in lines for pattern in line.partition("#")[0].split()]


@functools.cache
def differences(release):
    return surface.differences(recorded(release))


def covers(pattern, name):
    """Whether the pattern matches a run of the name's dotted parts; with `()`, the last ones."""
    if pattern.endswith("()"):
        return fnmatch.fnmatchcase(name, f"*.{pattern.removesuffix('()')}")
    return fnmatch.fnmatchcase(f".{name}.", f"*.{pattern}.*")


@pytest.mark.parametrize("layer", ["nccl.core", "nccl.bindings", "cynccl"])
@pytest.mark.parametrize("release", RELEASES)
def test_every_upstream_name_and_call_works(release, layer):
    assert sum(name.startswith(layer) for name in recorded(release)) > 200
    excused = exceptions()
    unexplained = [
        f"{name}: {difference}"
        for name, difference in differences(release).items()
        if name.startswith(layer) and not any(covers(pattern, name) for pattern in excused)
    ]
    assert not unexplained, "\n".join(unexplained)


def test_only_the_kernel_languages_are_missing_from_the_newest_release():
    assert differences(RELEASES[-1]) == {"nccl.core.device": "missing"}


def test_every_exception_is_needed():
    names = [name for release in RELEASES for name in differences(release)]
    assert [p for p in exceptions() if not any(covers(p, name) for name in names)] == []


@pytest.mark.parametrize(
    ("ours", "verdict"),
    [
        ("(a, b=1, *, c=None)", True),
        ("(a=0, b=1, c=None, *, timeout=None)", True),
        ("(a, b=1, *, c=None, timeout)", False),
        ("(a, b=2, *, c=None)", False),
        ("(a, b, *, c=None)", False),
        ("(a, *, b=1, c=None)", False),
        ("(a, /, b=1, *, c=None)", False),
        ("(a, c=None, b=1)", False),
        ("(x, b=1, *, c=None)", False),
    ],
)
def test_the_comparison_tells_signatures_apart(ours, verdict):
    assert surface.accepts_every_call(ours, "(a, b=1, *, c=None)") is verdict


def test_bindings_package_offers_everything_in_its_nccl_module():
    import nccl.bindings

    module = importlib.import_module("nccl.bindings.nccl")
    for name in surface.public_names(module):
        assert getattr(nccl.bindings, name) is getattr(module, name)


def test_star_import_gives_upstream_names():
    import nccl.core

    excused = exceptions()
    wanted = {
        name.removeprefix("nccl.core.")
        for release in RELEASES
        for name in recorded(release)
        if name.count(".") == 2 and name.startswith("nccl.core.")
        if not any(covers(pattern, name) for pattern in excused)
    }
    submodules = {found.name for found in pkgutil.iter_modules(nccl.core.__path__)}
    assert wanted - submodules - set(nccl.core.__all__) == set()


def test_the_names_that_only_0_3_has():
    import nccl.core

    library = nccl.core.get_version().libnccl
    assert isinstance(library, nccl.LibraryInfo) and nccl.VersionInfo is nccl.core.VersionInfo
    assert (nccl.core.get_lib_version(), nccl.core.get_lib_path()) == (
        library.version,
        library.path,
    )


def test_every_exception_of_ours_has_the_common_base():
    import nccl.core

    found = set()
    for module in pkgutil.walk_packages(nccl.__path__, "nccl."):
        if not any(part in module.name for part in NOT_BEHIND_CORE):
            found.update(filter(is_exception, vars(importlib.import_module(module.name)).values()))
    assert nccl.core.PeerFailure in found
    strays = {each.__name__ for each in found if not issubclass(each, nccl.core.NCCLBaseError)}
    assert strays <= {"UnreadableDump"}  # only the commands read dumps


def is_exception(value):
    ours = getattr(value, "__module__", None) or ""
    return inspect.isclass(value) and issubclass(value, Exception) and ours.startswith("nccl.")


def test_every_name_and_submodule_resolves_in_a_new_process():
    source = """
        import nccl.core as nc
        assert nc.interop.torch is nc.torch and nc.buffer.mem_alloc is nc.memory.mem_alloc
        assert nc.config.NCCLConfig is nc.communicator.NCCLConfig and nc.encryption.set_encryption
        assert callable(nc.group) and nc.params.__getitem__ and nc.NCCLTeam is nc.NCCLTeam
        assert nc.cuda.get_stream_ptr and nc.HIPError
        from nccl import bindings as b
        assert b.all_to_all_v is b.rocm_extensions.all_to_all_v and b.Comm is b.nccl.Comm
        assert set(b.rocm_extensions.__all__) <= set(b.__all__) <= set(dir(b))
        assert set(nc.__all__) <= set(dir(nc)) and not hasattr(nc, "Comunicator")
        from nccl.core import *
        """
    run_script(source)


def test_core_is_loaded_whole_and_without_the_launchers_or_any_framework():
    source = """
        import pkgutil, sys
        import nccl.core
        loaded = set(sys.modules)
        modules = {each.name for each in pkgutil.walk_packages(nccl.core.__path__, "nccl.core.")}
        assert len(modules) > 30 and modules <= loaded, modules - loaded
        assert not loaded & {"nccl._launch.rendezvous", "torch", "cupy", "mpi4py"}
        """
    run_script(source)


def test_a_function_that_names_core_can_be_sent_to_a_worker():
    pytest.importorskip("cloudpickle")
    source = """
        import cloudpickle, pickle
        import nccl.core as nccl
        assert pickle.loads(cloudpickle.dumps(lambda: nccl.SUM))() is nccl.SUM
        """
    run_script(source)


@pytest.mark.slow
def test_stubs_match_the_compiled_modules(tmp_path):
    pytest.importorskip("mypy")
    import nccl

    package = Path(nccl.__file__).parent
    assert (package / "py.typed").exists()
    compiled = {
        path.with_name(path.name.partition(".")[0]) for path in package.rglob("*.cpython-*.so")
    }
    compiled.remove(package / "bindings" / "cynccl")  # It has only C names.
    assert [path for path in compiled if not path.with_suffix(".pyi").exists()] == []

    (tmp_path / "mypy.ini").write_text(MYPY_SETTINGS)
    (tmp_path / "allowed").write_text(NOT_IN_BOTH)
    command = [sys.executable, "-m", "mypy.stubtest", "--mypy-config-file", "mypy.ini"]
    command += ["--allowlist", "allowed", "--ignore-unused-allowlist"]
    command += [".".join(path.relative_to(package.parent).parts) for path in compiled]
    done = subprocess.run(command, cwd=tmp_path, env=environment(), capture_output=True, text=True)
    assert done.returncode == 0, done.stdout + done.stderr
