"""What a run leaves behind: the table, the manifest and the checksums."""

from __future__ import annotations

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any

from . import cache, matrix
from .runner import IMPOSSIBLE, PASSED, Result, ancestors
from .steps import Task


def _markdown(rows: Sequence[Sequence[str]]) -> list[str]:
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    ruled = [rows[0], ["-" * width for width in widths], *rows[1:]]
    return ["| " + " | ".join(map(str.ljust, row, widths)) + " |" for row in ruled]


def table(plan: dict[str, Task], results: dict[str, Result]) -> str:
    """Markdown: the cells as a grid with numbered notes, then the checks that are no cell."""
    notes: dict[str, int] = {}
    grid: dict[tuple[str, str, str], dict[str, str]] = {}
    for name, task in plan.items():
        if task.cell:
            result = results[name]
            marks = [str(notes.setdefault(note, len(notes) + 1)) for note in result.notes]
            text = "none" if result.status == IMPOSSIBLE else result.status
            row = grid.setdefault(task.cell[:3], {})
            row[task.cell.rocm] = f"{text} ({', '.join(marks)})" if marks else text

    lines = []
    if grid:
        columns = list(dict.fromkeys(rocm for row in grid.values() for rocm in row))
        heading = ["Format", "Python", "Architecture", *(f"ROCm {rocm}" for rocm in columns)]
        rows = [[*key, *(row.get(rocm, "") for rocm in columns)] for key, row in grid.items()]
        rows.sort(key=lambda row: row[0], reverse=True)
        lines += [*_markdown([heading, *rows]), ""]
    if notes:
        lines += [*(f"{number}. {note}" for note, number in notes.items()), ""]
    steps = [
        [name, results[name].status, f"{results[name].seconds:.0f}", "; ".join(results[name].notes)]
        for name, task in plan.items()
        if not task.cell
    ]
    lines += _markdown([["Step", "Result", "Seconds", "Notes"], *steps])
    return "\n".join(lines) + "\n"


def write_manifest(dist: Path, plan: dict[str, Task], results: dict[str, Result]) -> None:
    """Write manifest.json and SHA256SUMS.

    Artifacts of earlier runs stay listed while they are there, and keep their cells only while
    their bytes are the ones that passed.
    """
    path = dist / "manifest.json"
    earlier = json.loads(path.read_text())["artifacts"] if path.exists() else {}
    artifacts: dict[str, Any] = {
        name: entry
        for name, entry in earlier.items()
        if (dist / name).is_file() and cache.sha256(dist / name) == entry["sha256"]
    }
    for result in results.values():
        for name in result.artifacts:
            if name not in artifacts:
                artifacts[name] = {"sha256": cache.sha256(dist / name), "cells": {}}
    for name, task in plan.items():
        if task.cell is None:
            continue
        for needed in ancestors(task, plan):
            for artifact in results[needed].artifacts:
                cells = artifacts[artifact]["cells"]
                cells.pop(str(task.cell), None)
                if results[name].status == PASSED:
                    cells[str(task.cell)] = results[name].notes

    artifacts = dict(sorted(artifacts.items()))
    dist.mkdir(exist_ok=True)
    manifest = {"version": matrix.VERSION, "artifacts": artifacts}
    path.write_text(json.dumps(manifest, indent=2) + "\n")
    sums = (f"{entry['sha256']}  {name}\n" for name, entry in artifacts.items())
    (dist / "SHA256SUMS").write_text("".join(sums))
