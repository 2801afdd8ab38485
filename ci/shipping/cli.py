"""The command line of ci/ship."""

from __future__ import annotations

import argparse
import dataclasses
import importlib
import json
import os
import shutil
import sys
import time
from collections.abc import Sequence
from functools import partial
from types import ModuleType

from . import CHECKOUT, DIST, LOGS, Failure, cache, matrix, report, sdist, tools
from .matrix import Selection
from .runner import Runner
from .steps import SDIST, Step, Task, require

FORMATS = ("wheel", "conda", "rpm")


def _positive(text: str) -> int:
    if not text.isdecimal() or int(text) < 1:
        raise argparse.ArgumentTypeError(f"{text!r} is not a positive whole number")
    return int(text)


def parse(arguments: Sequence[str] | None = None) -> argparse.Namespace:
    """Read the command line. An unknown value ends the run with a list of the known ones."""
    parser = argparse.ArgumentParser(
        prog="ci/ship",
        description="Build the packages into dist/, install each somewhere clean with its real "
        "installer, and run the two-rank selftest from there.",
        epilog=f"Logs go to build/ship/. Tools and downloads are kept in {cache.root()}.",
    )
    add = parser.add_argument
    add("formats", nargs="*", metavar="FORMAT", help=f"{', '.join(FORMATS)} (default: all three)")
    add("--rocm", choices=matrix.RELEASES, help=f"default: {matrix.DEFAULT_RELEASE.name}")
    add("--python", choices=matrix.PYTHONS, help=f"default: {matrix.DEFAULT_PYTHON}")
    add("--arch", choices=matrix.ARCHITECTURES, help="default: this machine's")
    add("--jobs", type=_positive, default=len(os.sched_getaffinity(0)), help="steps at a time")
    mode = parser.add_mutually_exclusive_group().add_argument
    mode(
        "--thorough",
        action="store_true",
        help="add the lints, conda-build and its comparison, and the RPM's longer checks",
    )
    mode(
        "--all",
        action="store_true",
        help="--thorough on every cell that the options above leave; resumes an unfinished run",
    )
    mode(
        "--check-reproducible",
        action="store_true",
        help="build everything twice, in different folders, and compare",
    )
    mode(
        "--print-python",
        action="store_true",
        help="only fetch the Python that --python names, and print its path",
    )
    mode("--print-matrix", action="store_true", help="only print the matrix for hosted CI")
    options = parser.parse_intermixed_args(arguments)
    for name in options.formats:
        if name not in FORMATS:
            parser.error(f"unknown format {name!r} (choose from {', '.join(FORMATS)})")
    options.formats = [name for name in FORMATS if name in (options.formats or FORMATS)]
    return options


def select(options: argparse.Namespace) -> Selection:
    """The part of the matrix that these options ask for."""

    def axis(chosen: str | None, every: Sequence[str], default: str) -> tuple[str, ...]:
        return tuple(every) if options.all and not chosen else (chosen or default,)

    releases = axis(options.rocm, list(matrix.RELEASES), matrix.DEFAULT_RELEASE.name)
    return Selection(
        pythons=axis(options.python, matrix.PYTHONS, matrix.DEFAULT_PYTHON),
        architectures=axis(options.arch, matrix.ARCHITECTURES, matrix.NATIVE),
        releases=tuple(matrix.RELEASES[name] for name in releases),
        thorough=options.all or options.thorough,
    )


def build_twice(module: ModuleType, selection: Selection, step: Step) -> None:
    """Fail unless a format's digests are the same from two different folders."""
    builds = []
    for name in "first", "the/second":
        (step.scratch / name).mkdir(parents=True)
        inner = dataclasses.replace(step, scratch=step.scratch / name, notes=[])
        builds.append(module.digests(inner, selection, step.sdist))
        step.write(f"{name}: {builds[-1]}")
    first, second = builds
    require(first, "nothing was built")
    differing = sorted(name for name in first | second if first.get(name) != second.get(name))
    require(not differing, f"two builds differ in {', '.join(differing)}")
    for name, digest in first.items():
        step.note(f"{name}: {digest[:16]} twice")


def _lint_workflows(step: Step) -> None:
    actionlint = tools.program("actionlint", "actionlint", "shellcheck")
    step.run(actionlint, "-shellcheck", actionlint.with_name("shellcheck"), cwd=CHECKOUT)


def _missing(formats: list[ModuleType], selection: Selection) -> list[str]:
    missing = [
        f"{program}: install it with the system's package manager ({package})"
        for program, package in [("git", "git"), ("tar", "tar"), ("cc", "gcc")]
        if not shutil.which(program)
    ]
    if not (CHECKOUT / ".git").exists():
        missing.append("a git checkout, whose last commit dates the packages: git clone one")
    if matrix.NATIVE not in matrix.ARCHITECTURES:
        missing.append(f"a machine of one of these kinds: {', '.join(matrix.ARCHITECTURES)}")
    return missing + [line for module in formats for line in module.missing(selection)]


def _ship(options: argparse.Namespace) -> bool:
    started = time.monotonic()
    selection = select(options)
    formats = {name: importlib.import_module(f".{name}", __package__) for name in options.formats}
    if missing := _missing(list(formats.values()), selection):
        raise Failure("\n  ".join(["missing prerequisites:", *missing]))

    tasks = sdist.plan(selection)
    if options.check_reproducible:
        tasks += [
            Task(f"{name} is reproducible", partial(build_twice, module, selection), (SDIST,))
            for name, module in {SDIST: sdist, **formats}.items()
        ]
    else:
        # The RPM's long chain of steps goes first, and the wheels' short ones fill in around it.
        tasks += [task for module in reversed(formats.values()) for task in module.plan(selection)]
    if selection.thorough:
        tasks.append(Task("actionlint", _lint_workflows))

    cells = [task for task in tasks if task.cell]
    if cells and not any(task.action for task in cells):
        raise Failure(f"{cells[0].name}: {cells[0].impossible}")

    runner = Runner(tasks, DIST, LOGS, sdist.source_digest())
    if options.all:
        runner.resume()
    passed = runner.run(options.jobs)
    report.write_manifest(DIST, runner.plan, runner.results)
    table = report.table(runner.plan, runner.results)
    (LOGS / "table.md").write_text(table)
    minutes, seconds = divmod(round(time.monotonic() - started), 60)
    print(f"\n{table}\n{'Passed' if passed else 'FAILED'} in {minutes} min {seconds} s.")
    print(f"Packages: {DIST}\nLogs and this table: {LOGS}")
    return passed


def main() -> int:
    """Run ci/ship and return its exit status."""
    options = parse()
    try:
        if options.print_python:
            print(tools.python(options.python or matrix.DEFAULT_PYTHON))
            return 0
        if options.print_matrix:
            print(*(f"{key}={json.dumps(axis)}" for key, axis in matrix.axes().items()), sep="\n")
            return 0
        return 0 if _ship(options) else 1
    except Failure as failure:
        print(f"ci/ship: {failure}", file=sys.stderr)
        return 1
    except KeyboardInterrupt:
        print("\nInterrupted." + " The same command resumes." * options.all, file=sys.stderr)
        return 130
