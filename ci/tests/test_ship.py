"""The logic of ci/ship: choosing cells, running and resuming tasks, and what it reports."""

import hashlib
import io
import json
import os
import sys
import tarfile
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import pytest

from shipping import Failure, cache, cli, conda, conda_archive, matrix, report, sdist, wheel
from shipping.runner import BLOCKED, FAILED, IMPOSSIBLE, PASSED, Runner
from shipping.steps import SDIST, Cell, Step, Task

pytestmark = pytest.mark.thread_unsafe(reason="sets XDG_CACHE_HOME")


@pytest.fixture(autouse=True)
def private_cache(tmp_path, monkeypatch):
    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))


@pytest.fixture
def step(tmp_path):
    return Step(tmp_path / "log", tmp_path)


def selection(*arguments):
    return cli.select(cli.parse(arguments))


@pytest.mark.parametrize(
    ("arguments", "known"),
    [
        (["--rocm", "5.7"], list(matrix.RELEASES)),
        (["--python", "3.9"], matrix.PYTHONS),
        (["--arch", "s390x"], matrix.ARCHITECTURES),
        (["deb"], cli.FORMATS),
    ],
)
def test_an_unknown_value_lists_the_known_ones(arguments, known, capsys):
    with pytest.raises(SystemExit):
        cli.parse(arguments)
    error = capsys.readouterr().err.splitlines()[-1]
    assert all(value in error for value in known)


def test_options_choose_one_cell_or_narrow_all():
    one = selection("--rocm", "7.1", "wheel", "--python", "3.13")
    assert (one.pythons, one.releases) == (("3.13",), (matrix.RELEASES["7.1"],))
    assert not one.thorough
    column = selection("--all", "--rocm", "7.1")
    assert (column.pythons, column.releases) == (matrix.PYTHONS, one.releases)
    assert column.thorough


@pytest.mark.parametrize("module", [wheel, conda])
def test_the_whole_plan_has_every_cell_once_and_needs_only_earlier_tasks(module):
    tasks = module.plan(selection("--all"))
    seen = {SDIST}
    for task in tasks:
        assert task.name not in seen
        assert {*task.needs, *task.after} <= seen
        assert bool(task.action) != bool(task.impossible)
        seen.add(task.name)
    assert sorted(task.cell[1:] for task in tasks if task.cell) == sorted(
        (python, architecture, rocm)
        for python in matrix.PYTHONS
        for architecture in matrix.ARCHITECTURES
        for rocm in matrix.RELEASES
    )


def test_each_wheel_is_built_once():
    builds = [task for task in wheel.plan(selection("--all")) if not task.cell]
    assert len(builds) == len(matrix.PYTHONS) * len(matrix.ARCHITECTURES)


class Project:
    """A small plan that builds one file and tests it in two cells."""

    def __init__(self, folder):
        self.dist, self.logs = folder / "dist", folder / "logs"
        self.dist.mkdir()
        self.ran, self.broken, self.content = [], set(), "first"

    def task(self, name, needs=(), rocm=None, **fields):
        def action(step):
            self.ran.append(name)
            if name in self.broken:
                step.run(sys.executable, "-c", "print('the cause'); raise SystemExit(3)")
            if name == "build":
                (self.dist / "package").write_text(self.content)
                return [self.dist / "package"]
            assert not needs or step.inputs["build"] == [self.dist / "package"]

        return Task(name, action, needs, rocm and Cell("wheel", "3.12", "x86_64", rocm), **fields)

    def run(self, source="same", cells=("6.4", "7.2"), resume=True):
        tasks = [
            self.task("build"),
            *(self.task(rocm, ("build",), rocm) for rocm in cells),
            Task("6.2", cell=Cell("wheel", "3.12", "x86_64", "6.2"), impossible="no such wheel"),
            self.task("index", after=("build",)),
        ]
        self.ran = []
        self.runner = Runner(tasks, self.dist, self.logs, source)
        if resume:
            self.runner.resume()
        passed = self.runner.run(jobs=2)
        report.write_manifest(self.dist, self.runner.plan, self.runner.results)
        return passed

    def cells(self):
        manifest = json.loads((self.dist / "manifest.json").read_text())
        return sorted(cell.split()[-1] for cell in manifest["artifacts"]["package"]["cells"])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_failure_is_shown_and_stops_only_what_needs_it(project, capsys):
    project.broken = {"build"}
    assert not project.run()
    assert {name: result.status for name, result in project.runner.results.items()} == {
        "build": FAILED,
        "6.4": BLOCKED,
        "7.2": BLOCKED,
        "6.2": IMPOSSIBLE,
        "index": PASSED,
    }
    assert "| the cause" in capsys.readouterr().out


def test_resuming_repeats_only_what_did_not_pass(project):
    project.broken = {"7.2"}
    assert not project.run()
    project.broken = set()
    assert project.run()
    assert project.ran == ["7.2"]


@pytest.mark.parametrize("change", ["source", "artifact"])
def test_nothing_is_resumed_after_a_change(project, change):
    project.run()
    if change == "artifact":
        (project.dist / "package").write_text("damaged")
    project.run(source="other" if change == "source" else "same")
    assert sorted(project.ran) == ["6.4", "7.2", "build", "index"]


def test_the_manifest_credits_only_the_bytes_that_passed(project):
    project.broken = {"7.2"}
    project.run()
    assert project.cells() == ["6.4"]
    project.run(cells=["7.1"], resume=False)
    assert project.cells() == ["6.4", "7.1"]
    project.content = "second"
    project.run(cells=["7.1"], resume=False)
    assert project.cells() == ["7.1"]
    digest = hashlib.sha256(b"second").hexdigest()
    assert (project.dist / "SHA256SUMS").read_text() == f"{digest}  package\n"


def test_the_table_says_why_a_cell_is_absent(project):
    project.run()
    lines = report.table(project.runner.plan, project.runner.results).splitlines()
    heading, _, row = ([cell.strip() for cell in line.split("|")] for line in lines[:3])
    assert dict(zip(heading, row, strict=True))["ROCm 6.2"] == "none (1)"
    assert "1. no such wheel" in lines


def test_the_callers_settings_do_not_reach_a_command(step, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "checkout")
    monkeypatch.setenv("NCCL4PY_BACKEND", "rccl")
    variables = step.run("env", env={"NCCL_LIBRARY": "a b; c"}).splitlines()
    assert [v for v in variables if v.startswith(("PYTHON", "NCCL"))] == ["NCCL_LIBRARY=a b; c"]


def test_the_cache_fills_once_under_concurrent_use():
    fills = []
    start = threading.Barrier(4)

    def fill(folder):
        fills.append(folder)
        time.sleep(0.05)
        (folder / "tool").touch()

    def use(_):
        start.wait()
        return (cache.folder("tool", 1, fill) / "tool").exists()

    with ThreadPoolExecutor(4) as pool:
        assert all(pool.map(use, range(4)))
    assert len(fills) == 1


def test_the_cache_discards_an_interrupted_fill():
    def interrupted(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.folder("tool", 1, interrupted)
    assert os.listdir(cache.folder("tool", 1, lambda f: (f / "whole").touch())) == ["whole"]


def test_a_build_that_records_its_folder_is_not_reproducible(step):
    leaky = SimpleNamespace(digests=lambda step, *_: {"same": "1", "leak": str(step.scratch)})
    step.inputs = {SDIST: [step.scratch / "sdist"]}
    with pytest.raises(Failure, match=r"differ in leak$"):
        cli.build_twice(leaky, selection(), step)


def test_an_sdist_forgets_time_owner_umask_and_order(tmp_path):
    def archive(name, members, mtime, uid, mask):
        with tarfile.open(tmp_path / name, "w:gz") as tar:
            for path, mode in members:
                member = tarfile.TarInfo(path)
                member.size, member.mode, member.mtime, member.uid = 1, mode & ~mask, mtime, uid
                tar.addfile(member, io.BytesIO(b"x"))
        sdist.normalize(tmp_path / name, tmp_path / f"{name}.out", 1000)
        return tmp_path / f"{name}.out"

    members = [("script", 0o777), ("text", 0o666)]
    first = archive("first", members, 1.5, 0, 0o022)
    assert first.read_bytes() == archive("second", members[::-1], 2, 1000, 0o077).read_bytes()
    with tarfile.open(first) as tar:
        assert [(m.name, m.mode) for m in tar] == [("script", 0o755), ("text", 0o644)]


def test_the_comparison_of_builders_names_what_differs():
    first = {"files": {"a", "b"}, "dependencies": {"numpy"}}
    assert conda_archive.differences(first, first) == []
    assert conda_archive.differences(first, first | {"files": {"a", "c"}}) == ["files: b, c"]
