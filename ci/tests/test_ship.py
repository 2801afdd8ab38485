"""The logic of ci/ship: choosing steps, running and resuming them, and what it reports."""

import hashlib
import json
import re

import pytest

from shipping import CHECKOUT, cli, matrix, plan, report
from shipping.runner import FAILED, NOT_RUN, PASSED, Runner, Task


def tasks_of(*arguments):
    options = cli.parse(arguments)
    return plan.plan(options.targets, cli.select(options))


def cells_of(*arguments):
    return [cell for task in tasks_of(*arguments) for cell in task.cells]


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["--rocm", "5.7"], list(matrix.RELEASES)),
        (["--python", "3.9"], matrix.PYTHONS),
        (["--arch", "s390x"], matrix.ARCHITECTURES),
        (["msi"], plan.TARGETS),
        (["--jobs", "0"], ["positive"]),
        (["site", "--key", "/no/such/key"], ["takes a file"]),
    ],
)
def test_a_wrong_value_is_told_the_right_ones(arguments, words, capsys):
    with pytest.raises(SystemExit):
        cli.parse(arguments)
    error = capsys.readouterr().err.splitlines()[-1]
    assert all(word in error for word in words)


def test_options_choose_one_cell_or_narrow_all():
    wheels = ["wheel", "--arch", "x86_64"]
    assert cells_of(*wheels, "--rocm", "7.1", "--python", "3.13") == [
        ("wheel", "3.13", "x86_64", "7.1")
    ]
    assert [cell[1] for cell in cells_of(*wheels, "--all", "--rocm", "7.1")] == matrix.PYTHONS
    row = cells_of(*wheels, "--all", "--python", "3.13")
    assert sorted(cell[3] for cell in row) == sorted(matrix.RELEASES)


def test_all_tries_every_build_every_release_and_every_hip_python():
    tasks = [task for task in tasks_of("--all", "wheel") if task.cells]
    cells = [cell for task in tasks for cell in task.cells]
    assert len({cell[1:3] for cell in cells}) == len(matrix.PYTHONS) * len(matrix.ARCHITECTURES)
    assert {cell[3] for cell in cells} == set(matrix.RELEASES)
    pinned = {release.hip_python or "none" for release in matrix.RELEASES.values()}
    assert {task.name.split()[4] for task in tasks} == pinned


@pytest.mark.parametrize("mode", ["--all", "--check-reproducible", "--thorough"])
def test_a_task_is_a_real_step_and_needs_only_earlier_ones(mode):
    seen = set()
    for task in tasks_of(mode, *plan.TARGETS):
        assert task.name not in seen
        assert {*task.needs, *task.after} <= seen
        seen.add(task.name)
        file, function, *_ = task.name.split()
        text = (CHECKOUT / f"ci/shipping/steps/{file}.sh").read_text()
        assert re.search(rf"(?m)^{function}\(\)", text), task.name


STEP = """#!/bin/bash
echo "$1" >> "$FOLDER/ran"
env
if [[ $1 == build ]]; then
    echo "$CONTENT" > "$FOLDER/dist/package"
    echo "::made package"
fi
if [[ $1 == alone* ]]; then
    mkdir "$FOLDER/busy" && sleep 0.1 && rmdir "$FOLDER/busy" || exit 1
fi
if [[ $1 == "$BROKEN" ]]; then
    echo "::note the cause"
    exit "$STATUS"
fi
"""


class Project:
    """A small plan that builds one file and tests it in some cells."""

    def __init__(self, folder):
        self.folder = folder
        (folder / "dist").mkdir()
        (folder / "step").write_text(STEP)
        (folder / "step").chmod(0o755)

    def run(self, source="same", cells=("6.4", "7.2"), resume=True, more=(), **variables):
        self.tasks = [
            Task("build"),
            *(Task(rocm, ["build"], cells=[("wheel", "3.12", "x86_64", rocm)]) for rocm in cells),
            Task("index", after=["build"]),
            *more,
        ]
        folder = self.folder
        (folder / "ran").write_text("")
        variables = {"FOLDER": str(folder), "CONTENT": "first", "STATUS": "3", **variables}
        runner = Runner(
            folder / "step", variables, folder / "dist", folder / "logs", folder, source
        )
        if resume:
            runner.resume(self.tasks)
        passed = runner.run(self.tasks, jobs=4)
        report.write_manifest(folder / "dist", "1.0", self.tasks, runner.results)
        self.results, self.ran = runner.results, sorted((folder / "ran").read_text().split())
        return passed

    def statuses(self):
        return [self.results[task.name].status for task in self.tasks]

    def cells(self):
        manifest = json.loads((self.folder / "dist/manifest.json").read_text())
        return sorted(cell.split()[-1] for cell in manifest["artifacts"]["package"]["cells"])


@pytest.fixture
def project(tmp_path):
    return Project(tmp_path)


def test_a_failure_is_shown_and_stops_only_what_needs_it(project, capsys):
    assert not project.run(BROKEN="build", more=[Task("other")])
    assert project.statuses() == [FAILED, NOT_RUN, NOT_RUN, NOT_RUN, PASSED]
    assert "| ::note the cause" in capsys.readouterr().out


def test_a_missing_python_is_shown_as_not_run_with_its_reason(project):
    assert project.run(BROKEN="build", STATUS="77")
    assert project.statuses() == [NOT_RUN, NOT_RUN, NOT_RUN, PASSED]
    table = report.table(project.tasks, project.results, ["6.4", "7.1", "7.2"])
    assert re.search(r"x86_64 +\| not run +\| +\| not run", table)
    assert re.search(r"build +\| not run .* the cause", table)


def test_tasks_that_share_a_lock_never_overlap(project):
    assert project.run(more=[Task(f"alone{number}", lock="cache") for number in range(3)])


def test_resuming_repeats_only_what_did_not_pass(project):
    assert not project.run(BROKEN="7.2", cells=["7.1", "7.2"])
    assert project.run(cells=["7.1", "7.2"])
    assert project.ran == ["7.2"]


@pytest.mark.parametrize("change", ["source", "artifact"])
def test_nothing_is_resumed_after_a_change(project, change):
    project.run()
    if change == "artifact":
        (project.folder / "dist/package").write_text("damaged")
    project.run(source="other" if change == "source" else "same")
    assert project.ran == ["6.4", "7.2", "build", "index"]


def test_the_manifest_credits_only_the_bytes_that_passed(project):
    project.run(BROKEN="7.2")
    assert project.cells() == ["6.4"]
    project.run(cells=["7.1"], resume=False)
    assert project.cells() == ["6.4", "7.1"]
    project.run(cells=["7.1"], resume=False, CONTENT="second")
    assert project.cells() == ["7.1"]
    digest = hashlib.sha256(b"second\n").hexdigest()
    assert (project.folder / "dist/SHA256SUMS").read_text() == f"{digest}  package\n"


def test_the_callers_settings_do_not_reach_a_step(project, monkeypatch):
    monkeypatch.setenv("PYTHONPATH", "checkout")
    monkeypatch.setenv("NCCL4PY_BACKEND", "rccl")
    project.run()
    seen = (project.folder / "logs/build.log").read_text()
    assert "CONTENT=first" in seen
    assert not re.search("(?m)^(PYTHON|NCCL)", seen)
