"""Say which library serves and why, and what is wrong with this machine's set-up."""

from __future__ import annotations

import argparse

_SEVERITIES = ("fault", "warning", "note")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("--json", action="store_true", help="print the report as JSON")


def main(args: argparse.Namespace) -> int:
    """Print the report. The status is 1 if it holds a fault."""
    # Imported here, so that the other commands do not pay for them.
    import json

    from nccl._cli.doctor import facts, report, software, system

    known = facts.gather()
    findings = [*software.check(known), *system.check(known)]
    findings.sort(key=lambda finding: _SEVERITIES.index(finding.severity))
    data = report.as_data(known, findings)
    text = json.dumps(data, indent=2) if args.json else report.as_text(data)
    print(text.encode(errors="backslashreplace").decode())  # Paths can be any bytes.
    return 0 if data["ok"] else 1
