"""The manual's samples run, its lists match the source, and `help()` has something to say."""

import importlib
import importlib.util
import inspect
import json
import pkgutil
import pydoc
import re
import shutil
import subprocess
import sys

import pytest

import nccl.core
from manual.variables import VARIABLE, variables_in
from support import launchers
from support.machine import on_gpu, own_node
from support.samples import SAMPLES, Sample
from support.scripts import ROOT

NEEDS_GPU, NEEDS_MPIRUN = "# Needs a GPU.", "# Needs mpirun."
NEEDS_JAX, NEEDS_RAY = "# Needs JAX.", "# Needs Ray."

# Many samples share one launch, since starting the ranks costs more than running them.
RUNNER = """
import json, os, sys

for place, source in json.loads(sys.argv[1]):
    page, line = place.split(":")
    exec(compile("\\n" * int(line) + source, page, "exec"), {"__name__": "__main__"})
    sys.stdout.flush()
    os.write(1, f"<ran {place}>\\n".encode())
"""


RUN = launchers.run(2)
ON_HOST = {"NCCL4PY_BACKEND": "host"}


def run_samples(samples, launcher, variables, folder):
    assert samples
    (folder / "runner.py").write_text(RUNNER)
    done = subprocess.run(
        [*map(str, launcher), "runner.py", json.dumps(samples)],
        env=launchers.launch_environment({"NCCL4PY_TIMEOUT": 60, **variables}),
        cwd=folder,
        stdin=subprocess.DEVNULL,
        capture_output=True,
        text=True,
        timeout=110,
    )
    unfinished = [place for place, _ in samples if done.stdout.count(f"<ran {place}>") != 2]
    assert not unfinished, f"the sample at {unfinished[0]} failed\n{done.stderr}"
    assert done.returncode == 0, done.stderr


def test_every_sample_has_a_test_that_runs_it():
    known = {None, NEEDS_GPU, NEEDS_MPIRUN, NEEDS_JAX, NEEDS_RAY}
    assert {sample.needs for sample in SAMPLES} <= known


def test_a_sample_that_fails_on_one_rank_is_named(tmp_path):
    failing = "import os\nassert os.environ['NCCL4PY_RANK'] == '0'"
    with pytest.raises(AssertionError, match=r"sample at bad\.md:7 failed"):
        run_samples([Sample("bad.md:7", failing)], RUN, ON_HOST, tmp_path)


@pytest.mark.host
@pytest.mark.parametrize("with_torch", [False, True], ids=["plain", "torch"])
def test_samples_run_on_the_host_backend(with_torch, tmp_path):
    if with_torch:
        launchers.require_modules("torch")
    samples = [each for each in SAMPLES if not each.needs and each.uses("torch") == with_torch]
    run_samples(samples, RUN, ON_HOST, tmp_path)


def test_samples_run_under_mpirun(tmp_path):
    launcher = launchers.mpirun(2, "-m", "mpi4py")
    samples = [each for each in SAMPLES if each.needs == NEEDS_MPIRUN]
    if on_gpu():  # So that one GPU is enough, each rank passes for a machine.
        launcher[3:3] = ["sh", "-c", 'NCCL_HOSTID=$$ exec "$@"', "sh"]
    run_samples(samples, launcher, own_node(0) if on_gpu() else ON_HOST, tmp_path)


@pytest.mark.gpu
def test_samples_run_on_a_gpu(tmp_path):
    launchers.require_modules("torch")
    samples = [
        each
        for each in SAMPLES
        if each.needs in (None, NEEDS_GPU)
        if importlib.util.find_spec("hip") or not each.uses("cuda")
    ]
    run_samples(samples, [*RUN, "--share-gpu"], {}, tmp_path)


def test_the_jax_recipe(tmp_path):
    launchers.require_modules("jax")
    samples = [each for each in SAMPLES if each.needs == NEEDS_JAX]
    on_cpu = {**ON_HOST, "JAX_PLATFORMS": "cpu"}
    variables = {"XLA_PYTHON_CLIENT_PREALLOCATE": "false"} if on_gpu() else on_cpu
    run_samples(samples, RUN, variables, tmp_path)


@pytest.mark.host
def test_the_ray_recipe(tmp_path):
    launchers.require_modules("ray")
    # Ray asks the clouds' metadata addresses where it is, so it gets a network of loopback alone.
    # Its daemons end with the namespace of processes.
    unshare = ["unshare", "--map-root-user", "--net", "--pid", "--fork", "--kill-child"]
    isolated = [*unshare, "--mount-proc", "sh", "-c", 'ip link set lo up && "$@"', "sh"]
    if not shutil.which("unshare") or subprocess.run([*isolated, "true"]).returncode:
        pytest.skip("cannot make a private network")
    (tmp_path / "ray_bootstrap_config.yaml").write_text("{}")
    (sample,) = (each for each in SAMPLES if each.needs == NEEDS_RAY)
    script = launchers.write_script(tmp_path, sample.source + "print('finished')")
    variables = {"RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0", "RAY_USAGE_STATS_ENABLED": "0"}
    done = launchers.launch(
        *isolated, sys.executable, script, env={**ON_HOST, **variables, "HOME": tmp_path}
    )
    assert "finished" in done.stdout


def test_environment_page_lists_the_variables_of_the_source():
    page = (ROOT / "docs" / "environment.md").read_text(encoding="utf-8")
    listed = set(re.findall(rf"`({VARIABLE.pattern})`", page)) - {"RTLD_DEEPBIND"}
    assert listed == variables_in(ROOT / "src")


def public_modules():
    names = ["nccl"]
    for package in (nccl.core, nccl.bindings):
        found = pkgutil.walk_packages(package.__path__, f"{package.__name__}.")
        names += [package.__name__, *(each.name for each in found if "._" not in each.name)]
    # cynccl is for cimport, and has no Python names.
    return [importlib.import_module(name) for name in names if not name.endswith(".cynccl")]


def public_objects():
    """Each public module, function, class, method and property, by a name that it goes by."""
    for module in public_modules():
        yield module.__name__, module
        for name in getattr(module, "__all__", ()):
            value = getattr(module, name)
            if inspect.isclass(value) or inspect.isroutine(value):
                yield f"{module.__name__}.{name}", value
            if inspect.isclass(value):
                for member in filter(is_code, inspect.classify_class_attrs(value)):
                    yield f"{module.__name__}.{name}.{member.name}", getattr(value, member.name)


def is_code(member):
    """Whether a class's member is a public method or property of ours, and not a field."""
    return (
        not member.name.startswith("_")
        and member.defining_class.__module__.startswith("nccl.")
        and (member.kind != "data" or inspect.isgetsetdescriptor(member.object))
    )


def test_the_reference_lists_every_name_of_core():
    page = (ROOT / "docs" / "api.md").read_text(encoding="utf-8")
    listed = set(re.findall(r"(?::: |`)(?:[\w.]+\.)?(\w+)", page))
    constants = {*nccl.core.NcclDataType.__members__, *nccl.core.NcclRedOp.__members__}
    assert set(nccl.core.__all__) - listed - constants == {"__version__"}


def test_every_public_name_has_a_docstring():
    objects = dict(public_objects())
    assert {"nccl.core.Communicator.allreduce", "nccl.bindings.Config.ptr"} <= set(objects)
    # A dataclass or an enum with no docstring is given a stock one.
    stock = re.compile(r"\w+\(.*\)|An enumeration\.|", re.DOTALL)
    assert [name for name, each in objects.items() if stock.fullmatch(each.__doc__ or "")] == []


def test_every_public_function_has_a_signature():
    for name, each in public_objects():
        if inspect.isroutine(each):
            assert isinstance(inspect.signature(each), inspect.Signature), name


@pytest.mark.parametrize(
    ("function", "signature", "words"),
    [
        (
            nccl.core.Communicator.reduce,
            "reduce(self, /, sendbuf, recvbuf, op, root=None, *, stream=None, config=None)",
            "into the root's `recvbuf`",
        ),
        (
            nccl.bindings.all_reduce,
            "all_reduce(sendbuff, recvbuff, count, datatype, op, comm, stream)",
            "Calls `ncclAllReduce`",
        ),
    ],
    ids=["core", "bindings"],
)
def test_help_shows_a_compiled_function(function, signature, words):
    text = pydoc.render_doc(function, renderer=pydoc.plaintext)
    assert signature in " ".join(text.split())
    assert words in text
