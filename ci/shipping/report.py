"""What a run leaves behind: the table, the manifest and the checksums."""

import json
from collections.abc import Mapping, Sequence
from pathlib import Path

from .runner import PASSED, Result, Task, sha256


def _markdown(rows: Sequence[Sequence[str]]) -> str:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return "".join("| " + " | ".join(map(str.ljust, row, widths)) + " |\n" for row in ruled)


def table(tasks: Sequence[Task], results: Mapping[str, Result], releases: Sequence[str]) -> str:
    """Markdown: the cells as a grid, blank where none was planned, and then every step."""
    grid: dict[tuple[str, ...], dict[str, str]] = {}
    steps = [["Step", "Result", "Seconds", "Notes"]]
    for task in tasks:
        result = results[task.name]
        steps.append([task.name, result.status, f"{result.seconds:.0f}", "; ".join(result.notes)])
        for *row, rocm in task.cells:
            grid.setdefault(tuple(row), {})[rocm] = result.status
    cells = [["Format", "Python", "Architecture", *(f"ROCm {rocm}" for rocm in releases)]]
    cells += [[*key, *(grid[key].get(rocm, "") for rocm in releases)] for key in sorted(grid)]
    return "\n".join(_markdown(rows) for rows in (cells, steps) if rows[1:])


def write_manifest(
    dist: Path, version: str, tasks: Sequence[Task], results: Mapping[str, Result]
) -> None:
    """Write manifest.json and SHA256SUMS. What earlier runs made stays while its bytes do."""
    path = dist / "manifest.json"
    earlier = json.loads(path.read_text())["artifacts"] if path.exists() else {}
    artifacts = {n: entry for n, entry in earlier.items() if sha256(dist / n) == entry["sha256"]}
    for result in results.values():
        for name in result.artifacts:
            artifacts.setdefault(name, {"sha256": sha256(dist / name), "cells": {}})
    for task in tasks:
        result = results[task.name]
        for name in (name for needed in task.needs for name in results[needed].artifacts):
            for cell in ("{} {} {} rocm {}".format(*cell) for cell in task.cells):
                artifacts[name]["cells"].pop(cell, None)
                if result.status == PASSED:
                    artifacts[name]["cells"][cell] = result.notes

    artifacts = dict(sorted(artifacts.items()))
    dist.mkdir(exist_ok=True)
    path.write_text(json.dumps({"version": version, "artifacts": artifacts}, indent=2) + "\n")
    sums = (f"{entry['sha256']}  {name}\n" for name, entry in artifacts.items())
    (dist / "SHA256SUMS").write_text("".join(sums))
