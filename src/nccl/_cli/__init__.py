"""The commands of ``python -m nccl`` and ``nccl4py``.

Each is a module here with ``add_arguments(parser)`` and ``main(args) -> int``.
"""

from __future__ import annotations

import argparse
import importlib
import os
import signal
import sys
from collections.abc import Sequence

from nccl._cli import _output
from nccl._errors import NCCLBaseError, NCCLError
from nccl._version import __version__

_COMMANDS = {
    "selftest": "check every collective against NumPy's answer",
    "run": "start the ranks of a script on this machine",
    "bench": "measure a collective's time and bandwidth",
    "status": "show this user's running communicators, and who is behind",
    "explain": "say from a job's dumps which rank hung or differed, and where",
    "doctor": "say which library is used and why, and what is wrong with this machine",
}


def main(argv: Sequence[str] | None = None) -> int:
    """Run one command and give its exit status."""
    argv = list(sys.argv[1:] if argv is None else argv)
    _output.fill_closed_streams()
    try:
        try:
            args = _parse(argv)
            return importlib.import_module(f"{__name__}.{args.command}").main(args)
        finally:
            _output.flush()
    except KeyboardInterrupt:
        return 128 + signal.SIGINT
    except (NCCLBaseError, RuntimeError, OSError) as error:
        # When the reader (`head`, say) has gone, one rank cannot print and the rest lose that rank.
        if isinstance(error, BrokenPipeError) or (
            isinstance(error, NCCLError) and _output.reader_has_gone()
        ):
            return _output.BROKEN_PIPE
        sys.stderr.write(f"nccl4py {argv[0]}: {error}\n")
        return 1


def _parse(argv: list[str]) -> argparse.Namespace:
    as_module = os.path.basename(sys.argv[0]) == "__main__.py"
    parser = argparse.ArgumentParser(
        prog="python -m nccl" if as_module else "nccl4py",
        description="Start, check and measure collectives on RCCL or the host backend.",
    )
    parser.add_argument("--version", action="version", version=f"nccl4py {__version__}")
    commands = parser.add_subparsers(dest="command", metavar="COMMAND", required=True)
    for name, summary in _COMMANDS.items():
        command = commands.add_parser(name, help=summary, description=summary)
        # Only the chosen one is imported: doctor must work where the others cannot load.
        if argv[:1] == [name]:
            importlib.import_module(f"{__name__}.{name}").add_arguments(command)
    args = parser.parse_args(argv)
    args.argv = argv
    return args
