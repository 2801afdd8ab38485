"""Time a float32 all-reduce on the host backend and on mpi4py, side by side in the same ranks.

Needs mpi4py and mpirun (`pip install mpi4py mpich`). It starts its own ranks.
"""

import argparse
import json
import os
import platform
import re
import shutil
import statistics
import subprocess
import sys
import time
from collections.abc import Callable
from pathlib import Path
from typing import Any

import numpy as np

KIB, MIB = 2**10, 2**20
COMPARED_SIZES = {"8 B": 8, "64 KiB": 64 * KIB, "64 MiB": 64 * MIB}
SCALING_SIZES = {"64 MiB": 64 * MIB, "640 MiB": 640 * MIB}
SECONDS_PER_SAMPLE = 0.05

Loop = Callable[[int], None]


def peak_memory() -> int:
    """The most bytes that this process has had resident, shared memory included."""
    status = Path("/proc/self/status").read_text()
    return int(re.findall(r"VmHWM:\s*(\d+) kB", status)[0]) * KIB


def processor() -> str:
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return f"{names[0] if names else platform.machine()}, {len(os.sched_getaffinity(0))} cores"


class Job:
    """One rank's part in the measurements."""

    def __init__(self, samples: int) -> None:
        from mpi4py import MPI

        import nccl.core

        self.mpi, self.nccl, self.samples = MPI, nccl.core, samples
        self.world = MPI.COMM_WORLD
        self.comm = nccl.core.Communicator.from_mpi(self.world)

    def buffers(self, size: int) -> tuple[np.ndarray, np.ndarray]:
        count = size // 4
        return np.full(count, self.world.rank + 1, np.float32), np.full(count, -1, np.float32)

    def host_loop(self, send: np.ndarray, recv: np.ndarray) -> Loop:
        def loop(calls: int, allreduce: Any = self.comm.allreduce, op: Any = self.nccl.SUM) -> None:
            for _ in range(calls):
                allreduce(send, recv, op)

        return loop

    def mpi_loop(self, send: np.ndarray, recv: np.ndarray) -> Loop:
        def loop(calls: int, allreduce: Any = self.world.Allreduce, op: Any = self.mpi.SUM) -> None:
            for _ in range(calls):
                allreduce(send, recv, op)

        return loop

    def seconds_per_call(self, loop: Loop, calls: int) -> float:
        """On the slowest rank."""
        self.world.Barrier()
        start = time.perf_counter()
        loop(calls)
        return self.world.allreduce(time.perf_counter() - start, self.mpi.MAX) / calls

    def warm_up(self, loop: Loop, recv: np.ndarray) -> int:
        """Check the loop's result, and return how many calls make a sample."""
        recv.fill(-1)
        loop(1)
        if not recv.min() == recv.max() == sum(range(self.world.size + 1)):
            raise AssertionError("the all-reduce gave a wrong result")
        calls = 1
        while self.seconds_per_call(loop, calls) * calls < SECONDS_PER_SAMPLE:
            calls *= 2
        return calls

    def median_microseconds(self, loops: list[Loop], recv: np.ndarray) -> list[float]:
        """The loops take turns, so that a change in the machine's load affects all of them."""
        plans = [(loop, self.warm_up(loop, recv)) for loop in loops]
        rounds = [[self.seconds_per_call(*plan) for plan in plans] for _ in range(self.samples)]
        return [statistics.median(times) * 1e6 for times in zip(*rounds, strict=True)]

    def compare(self, size: int) -> dict[str, float]:
        send, recv = self.buffers(size)
        loops = [self.host_loop(send, recv), self.mpi_loop(send, recv)]
        host, mpi = self.median_microseconds(loops, recv)
        return {"bytes": size, "host_us": host, "mpi_us": mpi, "speedup": mpi / host}

    def scale(self, size: int) -> dict[str, float]:
        send, recv = self.buffers(size)
        (host,) = self.median_microseconds([self.host_loop(send, recv)], recv)
        return {
            "bytes": size,
            "host_us": host,
            "us_per_mib": host * MIB / size,
            "peak_beyond_buffers_mib": (peak_memory() - 2 * size) / MIB,
        }

    def measure(self) -> dict[str, Any]:
        # First, and in rising order, so that each size sets the peak of memory itself.
        scaling = {name: self.scale(size) for name, size in SCALING_SIZES.items()}
        compared = {name: self.compare(size) for name, size in COMPARED_SIZES.items()}
        self.comm.destroy()
        vendor, version = self.mpi.get_vendor()
        return {
            "processor": processor(),
            "ranks": self.world.size,
            "mpi": f"{vendor} {'.'.join(map(str, version))}",
            "compared": compared,
            "scaling": scaling,
        }


def show(report: dict[str, Any]) -> None:
    print(f"float32 all-reduce, {report['ranks']} ranks, {report['processor']}; medians\n")
    print(f"{'size':>8} {'host backend':>16} {'mpi4py, ' + report['mpi']:>22} {'speed-up':>9}")
    for name, row in report["compared"].items():
        print(
            f"{name:>8} {row['host_us']:>13,.2f} µs {row['mpi_us']:>19,.2f} µs "
            f"{row['speedup']:>8.2f}x"
        )
    print(f"\n{'size':>8} {'host backend':>16} {'per MiB':>11} {'peak memory less buffers':>26}")
    for name, row in report["scaling"].items():
        print(
            f"{name:>8} {row['host_us'] / 1000:>13,.2f} ms {row['us_per_mib']:>8.0f} µs "
            f"{row['peak_beyond_buffers_mib']:>22.1f} MiB"
        )


def start_ranks(ranks: int) -> int:
    beside_python = os.path.dirname(sys.executable)
    mpirun = shutil.which("mpirun", path=beside_python) or shutil.which("mpirun")
    if not mpirun:
        sys.exit("mpirun was not found: run `pip install mpi4py mpich`.")
    command = [mpirun, "-np", str(ranks), sys.executable, __file__, *sys.argv[1:], "--as-rank"]
    return subprocess.call(command, env={**os.environ, "NCCL4PY_BACKEND": "host"})


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--ranks", type=positive, default=2, help="each needs 1.3 GiB (default 2)")
    parser.add_argument("--samples", type=positive, default=11, help="per figure (default 11)")
    parser.add_argument("--json", action="store_true", help="print JSON in place of tables")
    parser.add_argument("--as-rank", action="store_true", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if not options.as_rank:
        sys.exit(start_ranks(options.ranks))

    job = Job(options.samples)
    try:
        report = job.measure()
    except Exception:
        sys.excepthook(*sys.exc_info())
        job.world.Abort(1)  # Or the other ranks would wait in MPI for ever.
        raise
    if job.world.rank == 0 and options.json:
        print(json.dumps(report, indent=2))
    elif job.world.rank == 0:
        show(report)


if __name__ == "__main__":
    main()
