"""``explain``: say from the ranks' dumps who waits for whom, and where."""

from __future__ import annotations

import argparse
import datetime
import os
import sys

from nccl import _dumps
from nccl._errors import NcclInvalid
from nccl._wording import printable
from nccl.core._diagnostics.explain import findings, reading

_MOST_COMPLAINTS = 5
_MOST_JOBS = 3
_SECONDS_APART = 60  # a finding that is this much older than the last dump is given with its time


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.add_argument("folder", metavar="DIR", help="the job's NCCL4PY_DUMP_DIR")


def main(args: argparse.Namespace) -> int:
    job, complaints = _read_folder(args.folder)
    for complaint in complaints[:_MOST_COMPLAINTS]:
        print(f"nccl4py explain: {printable(complaint)}", file=sys.stderr)
    if more := len(complaints[_MOST_COMPLAINTS:]):
        print(f"nccl4py explain: {more:,} more files could not be read.", file=sys.stderr)
    if not job.times:
        raise NcclInvalid(
            f"there is no dump to read in {args.folder}. Ranks write theirs on a timeout, a "
            "failure or NCCL4PY_DUMP_SIGNAL, if NCCL4PY_DUMP_DIR is set"
        )
    print("\n".join(map(printable, _report(job))))
    return 0


def _report(job: reading.Job) -> list[str]:
    parts = [(part, lines) for part in reading.separate(job) if (lines := findings.explain(part))]
    if not parts:
        count = f"{len(job.times):,} dump{'s' * (len(job.times) > 1)}"
        return [f"In {count}, no rank is seen to wait, and no call differs."]
    if len(parts) == 1 and max(parts[0][0].times, default=0) >= max(job.times) - _SECONDS_APART:
        return parts[0][1]
    lines = ["These dumps are of ranks that share no communicator, perhaps of several jobs."]
    for part, found in parts[:_MOST_JOBS]:
        when = datetime.datetime.fromtimestamp(max(part.times, default=0))
        lines += [f"At {when:%F %T}:", *(f"  {line}" for line in found)]
    if more := len(parts[_MOST_JOBS:]):
        lines.append(f"There are {more:,} earlier such sets of ranks.")
    return lines


def explain_since(folder: str, start: float) -> tuple[list[str], set[int]]:
    """What the dumps that were written after a time show, and the pids that lost a peer."""
    job, _ = _read_folder(folder, start)
    return list(map(printable, findings.explain(job))), reading.lost_a_peer(job)


def _read_folder(folder: str, since: float = 0) -> tuple[reading.Job, list[str]]:
    """The dumps, and what is wrong with each of the folder's other files."""
    try:
        names = sorted(os.listdir(folder))
    except OSError as error:
        raise NcclInvalid(f"{folder} must be a folder of dumps: {error.strerror}") from None
    job, complaints = reading.Job(), []
    for name in names:
        path = os.path.join(folder, name)
        try:
            if name.endswith(".partial"):
                raise _dumps.UnreadableDump(f"{path} is cut off: its rank ended as it wrote.")
            if not (name.endswith(_dumps.SUFFIX) and os.path.isfile(path)):
                raise _dumps.UnreadableDump(f"{path} is not a dump, and is passed over.")
            if (dump := _dumps.read(path))["time"] >= since:
                reading.add(job, dump["communicators"], dump["fields"])
                job.times.append(float(dump["time"]))
        except (_dumps.UnreadableDump, OSError) as error:
            complaints.append(str(error))
        except (LookupError, TypeError, ValueError, OverflowError, RecursionError):
            complaints.append(f"{path} is damaged: copy it again.")
    reading.settle_ids(job)
    return job, complaints
