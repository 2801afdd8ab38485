"""``run``: start the ranks of a script on this machine."""

from __future__ import annotations

import argparse
import math
import os

from nccl._cli import _ranks
from nccl._cli._launch import GRACE_SECONDS, launch


def _seconds(text: str) -> float:
    try:
        if 0 <= float(text) < math.inf:
            return float(text)
    except ValueError:
        pass
    raise argparse.ArgumentTypeError(f"{text!r} is not a number of seconds")


def add_arguments(parser: argparse.ArgumentParser) -> None:
    parser.usage = "%(prog)s -n RANKS [OPTION ...] [-m] SCRIPT [ARGUMENT ...]"
    parser.add_argument(
        "-n", "--ranks", type=_ranks.at_least(1), required=True, help="how many ranks to start"
    )
    _ranks.add_share_gpu(parser)
    parser.add_argument(
        "--grace",
        type=_seconds,
        default=GRACE_SECONDS,
        metavar="SECONDS",
        help="how long ranks that were told to end have before they are killed (%(default)g)",
    )
    parser.add_argument("--label", action="store_true", help="start each line with its rank")
    parser.add_argument(
        "--log-dir", metavar="DIR", help="also append each rank's output to DIR/rank-N.log"
    )
    parser.add_argument("-m", dest="module", action="store_true", help="SCRIPT names a module")
    parser.add_argument(
        "program",
        nargs=argparse.REMAINDER,
        metavar="SCRIPT",
        help="a Python script, in which Communicator.from_env() gives the communicator",
    )
    parser.set_defaults(usage_error=parser.error)


def main(args: argparse.Namespace) -> int:
    program = args.program[1:] if args.program[:1] == ["--"] else args.program
    if not program:
        args.usage_error("name the script to run")
    if not args.module and not os.path.exists(program[0]):
        args.usage_error(f"no such script: {program[0]}")
    _ranks.apply_share_gpu(args)
    command = ["-m" if args.module else "--", *program]
    return launch(
        command,
        args.ranks,
        grace=args.grace,
        label=args.label,
        log_folder=args.log_dir,
        explain=True,
    )
