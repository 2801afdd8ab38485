"""Options, markers and fixtures of the whole suite. The helpers are in support/."""

import collections
import os
import subprocess
import sys
import tempfile

import pytest

from support import arrays, machine, real_rccl
from support.scripts import TESTS

GROUP_MARKERS = ("mpi", "gpu", "host", "network", "hip_python", "slow", "real_rccl")


def pytest_addoption(parser):
    group = parser.getgroup("nccl4py")
    group.addoption(
        "--rocm-profile",
        metavar="ROCM",
        help="run on the host backend, limited to what that ROCm release's RCCL has",
    )
    group.addoption(
        "--real-rccl",
        action="store_true",
        help="run on Debian's RCCL over the mock HIP, after `ci/debian-rccl --fetch`",
    )
    group.addoption(
        "--no-skipped-groups",
        action="store_true",
        help="fail if every selected test of a file or a marker is skipped",
    )


@pytest.hookimpl(tryfirst=True)
def pytest_configure(config):
    if config.getoption("--real-rccl") and not real_rccl.selected():
        try:
            real_rccl.execute(["-m", "pytest", *config.invocation_params.args])
        except (OSError, subprocess.CalledProcessError) as error:
            raise pytest.UsageError(f"cannot run on the real RCCL: {error}") from None
    if real_rccl.selected():  # They cannot use a mock GPU, so their tests skip.
        sys.modules.update(dict.fromkeys(["torch", "cupy", "jax"]))
    if machine.under_mpirun():
        config.option.with_mpi = True  # Otherwise pytest-mpi skips the tests that `-m mpi` chose.
    if hasattr(config, "workerinput"):
        return  # An xdist worker inherits the profile, and its controller counts the skips.
    if release := config.getoption("--rocm-profile"):
        use_profile(config, release)
    if config.getoption("--no-skipped-groups"):
        config.pluginmanager.register(SkippedGroups())


def use_profile(config, release):
    folder = tempfile.TemporaryDirectory(prefix="rccl-profile-")
    config.add_cleanup(folder.cleanup)
    command = [sys.executable, TESTS / "support" / "profiles.py", release, folder.name]
    done = subprocess.run(command, capture_output=True, text=True)
    if done.returncode != 0:
        raise pytest.UsageError(f"no profile for ROCm {release}:\n{done.stderr}")
    os.environ["NCCL_LIBRARY"] = done.stdout.strip()
    os.environ.pop("NCCL4PY_BACKEND", None)


class SkippedGroups:
    """Fails the run if a whole file or marker was skipped, as when a package is missing in CI."""

    def __init__(self):
        self.ran = collections.defaultdict(bool)

    def pytest_collectreport(self, report):
        if report.skipped:
            self.ran[report.nodeid] |= False

    def pytest_runtest_logreport(self, report):
        if report.when == "call" or not report.passed:
            markers = [f"marker {name}" for key, name in report.user_properties if key == "marker"]
            for group in [report.nodeid.partition("::")[0], *markers]:
                self.ran[group] |= not report.skipped

    def skipped(self):
        return sorted(group for group, ran in self.ran.items() if not ran)

    def pytest_sessionfinish(self, session):
        if self.skipped() and session.exitstatus == pytest.ExitCode.OK:
            session.exitstatus = pytest.ExitCode.TESTS_FAILED

    def pytest_terminal_summary(self, terminalreporter):
        for group in self.skipped():
            terminalreporter.write_line(f"ERROR: every test was skipped in {group}", red=True)


def pytest_collection_modifyitems(items):
    for item in items:
        for name in GROUP_MARKERS:
            if item.get_closest_marker(name):
                item.user_properties.append(("marker", name))


def pytest_runtest_setup(item):
    if item.get_closest_marker("mpi"):
        if not machine.under_mpirun():
            pytest.skip("not under mpirun")
        pytest.importorskip("mpi4py")
    if item.get_closest_marker("gpu") and not machine.on_gpu():
        pytest.skip("needs a GPU library")
    if item.get_closest_marker("host") and machine.on_gpu():
        pytest.skip("needs the host backend")
    if item.get_closest_marker("real_rccl") and not real_rccl.selected():
        pytest.skip("needs --real-rccl")
    if item.get_closest_marker("kernels") and real_rccl.selected():
        pytest.skip("needs kernels, and the mock HIP runs none")
    for marker in item.iter_markers("needs"):
        machine.require(*marker.args)


def pytest_generate_tests(metafunc):
    if "xp" in metafunc.fixturenames:
        libraries = arrays.libraries()
        metafunc.parametrize("xp", libraries, ids=[xp.name for xp in libraries], indirect=True)


@pytest.fixture
def xp(request):
    """Each array library that suits the backend, in turn."""
    if not request.param.installed():
        pytest.skip(f"{request.param.name} is not installed")
    return request.param


@pytest.fixture
def mem():
    """One array library that suits the backend."""
    return arrays.default_arrays()


@pytest.fixture
def comm():
    """A new one-rank communicator in the test's own process."""
    import nccl.core

    communicator = nccl.core.Communicator.init(1, 0, nccl.core.get_unique_id())
    yield communicator
    communicator.abort()
