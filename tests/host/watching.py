"""Waits for a rank's process to reach a point, by what /proc shows of it."""

import re
from pathlib import Path

from nccl._waiting import wait_until

PATIENCE = 60


def await_segment(process):
    """Until it has mapped a communicator's shared memory, so that the others know of it."""
    maps = Path(f"/proc/{process.pid}/maps")
    assert wait_until(lambda: "memfd:nccl4py " in maps.read_text(), PATIENCE)


def await_naps(process, count=1):
    """Until it has gone to sleep `count` more times. A waiting call inspects its peers between."""

    def naps():
        status = Path(f"/proc/{process.pid}/status").read_text()
        return int(re.findall(r"^voluntary_ctxt_switches:\s*(\d+)", status, re.MULTILINE)[0])

    wanted = naps() + count
    assert wait_until(lambda: naps() >= wanted, PATIENCE)


def release(process):
    """Lets it past a `sys.stdin.readline()`."""
    print(file=process.stdin, flush=True)
