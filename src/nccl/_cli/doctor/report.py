"""The doctor's report, as data and as one screen of text."""

from __future__ import annotations

import collections
import dataclasses
import platform
import textwrap
from collections.abc import Iterator
from typing import Any

from nccl._cli.doctor import software
from nccl._cli.doctor.facts import Facts, dotted_hip, dotted_rccl
from nccl._cli.doctor.findings import Finding
from nccl._library import ABSENT
from nccl._version import __version__

_LABEL_WIDTH = 10
_WIDTH = 100


def as_data(facts: Facts, findings: list[Finding]) -> dict[str, Any]:
    probe = facts.probe
    tried = [{"path": path, "outcome": outcome} for path, outcome in probe.tried]
    if tried and probe.failure and not probe.path:
        tried[-1]["outcome"] = probe.failure
    return {
        "ok": not any(finding.severity == "fault" for finding in findings),
        "backend": probe.backend,
        "library": probe.path,
        "reason": probe.reason,
        "tried": tried,
        "versions": {
            "nccl4py": __version__,
            "python": platform.python_version(),
            "rccl": probe.version_code and dotted_rccl(probe.version_code),
            "hip": probe.hip_version and dotted_hip(probe.hip_version),
            "rocm": facts.rocm or (facts.release and facts.release.rocm),
            "hip_python": facts.hip_python,
        },
        "versions_agree": facts.release and not software.mismatches(facts),
        "installed": [{"path": path, "place": place} for path, place in probe.installed_copies],
        "communicator_started": probe.started,
        "known_faults": [
            {name: getattr(fault, name) for name in ("name", "symptom", "handling", "report")}
            for fault in facts.known_faults
        ],
        "hip_runtimes": probe.hip_copies,
        "gpus": [dataclasses.asdict(gpu) for gpu in facts.gpus],
        "architectures": sorted(filter(None, set(probe.architectures))),
        "visible_gpus": probe.device_count,
        "features": probe.features,
        "settings": {name: dataclasses.asdict(each) for name, each in facts.settings.items()},
        "findings": [dataclasses.asdict(finding) for finding in findings],
    }


def as_text(report: dict[str, Any]) -> str:
    features = report["features"]
    installed = ["{path}, {place}".format(**copy) for copy in report["installed"]]
    rows = [
        ("Backend", [report["backend"] or "none"]),
        ("Library", [report["library"]]),
        ("Why", [report["reason"]]),
        ("Tried", list(_tried(report["tried"]))),
        ("Installed", installed if len(installed) > 1 else []),
        ("Versions", _versions(report)),
        ("HIP from", report["hip_runtimes"]),
        ("GPUs", _gpus(report)),
        ("Has", [", ".join(name for name in features if features[name])]),
        ("Lacks", [", ".join(name for name in features if not features[name])]),
        ("Settings", [", ".join(_setting(*item) for item in report["settings"].items())]),
        ("Started", ["a communicator of one rank" * report["communicator_started"]]),
        ("Known", ["{name}: {symptom} {handling}".format(**row) for row in report["known_faults"]]),
    ]
    lines = [line for label, values in rows for line in _row(label, values)] + [""]
    for finding in report["findings"]:
        lines += _row(finding["severity"].upper(), [finding["message"]])
        if finding["remedy"]:  # Never wrapped, so that it can be pasted.
            lines.append(f"{'  fix:':{_LABEL_WIDTH}}{finding['remedy']}")
    faults = sum(finding["severity"] == "fault" for finding in report["findings"])
    if faults:
        lines.append(f"{faults} fault{'s' * (faults > 1)} found.")
    else:
        lines.append("No fault found. To try real collectives: python -m nccl selftest")
    return "\n".join(lines)


def _row(label: str, values: list[str]) -> Iterator[str]:
    for value in filter(None, values):
        wrapped = textwrap.wrap(
            value, _WIDTH - _LABEL_WIDTH, break_long_words=False, break_on_hyphens=False
        )
        for line in [value] if value.startswith("/") else wrapped:  # Paths stay whole.
            yield f"{label:{_LABEL_WIDTH}}{line}"
            label = ""


def _tried(attempts: list[dict[str, str]]) -> Iterator[str]:
    """One line a path, but one for both names of the library where a folder has neither."""
    absent = {each["path"] for each in attempts if each["outcome"] == ABSENT}
    for attempt in attempts:
        path = attempt["path"]
        if {path, f"{path}.1"} <= absent:
            yield f"{path}[.1]: {ABSENT}"
        elif not (path.endswith(".1") and {path, path[:-2]} <= absent):
            yield f"{path}: {attempt['outcome']}"


def _versions(report: dict[str, Any]) -> list[str]:
    names = {
        "nccl4py": "nccl4py",
        "python": "Python",
        "rccl": "RCCL API" if report["backend"] == "host" else "RCCL",
        "hip": "HIP",
        "rocm": "ROCm",
        "hip_python": "hip-python",
    }
    versions = report["versions"]
    listed = [
        f"{names[key]} {value}" if value else f"no {names[key]}" for key, value in versions.items()
    ]
    verdict = {
        True: "They belong together.",
        False: "They do not belong together.",
        None: "This HIP's release is unknown, so they were not compared." * bool(versions["hip"]),
    }
    return [", ".join(listed), verdict[report["versions_agree"]]]


def _gpus(report: dict[str, Any]) -> list[str]:
    kinds = collections.Counter(
        f"{gpu['name'] or 'AMD GPU'} ({gpu['architecture']}, firmware {gpu['firmware']})"
        for gpu in report["gpus"]
    )
    lines = [f"{count} x {kind}" for kind, count in kinds.items()]
    # Under WSL there is no driver to list them.
    lines = lines or [", ".join(report["architectures"]) or "no AMD GPU"]
    if report["visible_gpus"] is not None:
        lines[-1] += f"; the runtime sees {report['visible_gpus']}"
    return lines


def _setting(name: str, setting: dict[str, str]) -> str:
    source = "" if setting["source"] == "environment" else f" ({setting['source']})"
    return f"{name}={setting['value']}{source}"
