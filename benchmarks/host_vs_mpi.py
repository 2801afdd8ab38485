"""Time the host backend against mpi4py on MPICH and on Open MPI, with all ranks on two cores.

Needs `pip install mpi4py mpich`, Open MPI from elsewhere, and unshare(1): the ranks run in a
network namespace of their own, since MPI launchers listen on every interface. In each launch the
host backend and one MPI take turns in the same ranks. A figure is the median, over the samples, of
that MPI's time divided by the host backend's, for whichever MPI did better.

Above 8 bytes, each call's time includes writing its input, as a program would. With --same-input
the input stays in the caches of the ranks that read it, which no computed result does.
"""

import argparse
import fcntl
import itertools
import json
import os
import platform
import re
import shutil
import socket
import statistics
import struct
import subprocess
import sys
import time
import traceback
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

KIB, MIB = 2**10, 2**20
SIZES = [8, 64 * KIB, 4 * MIB]
TWO_RANK_ALLREDUCE_SIZES = [8, KIB, 64 * KIB, 512 * KIB, 4 * MIB, 64 * MIB]
SCALING_SIZES = [64 * MIB, 640 * MIB]
SECONDS_PER_SAMPLE = 0.008
# An MPI that never gives up its core takes this long for one call, and has lost by far.
SECONDS_PER_FIGURE = 0.25

Row = dict[str, Any]


class Job:
    """One rank's part in a launch."""

    def __init__(self, options: argparse.Namespace) -> None:
        from mpi4py import MPI

        import nccl.core

        vendor, version = MPI.get_vendor()
        self.mpi = f"{vendor} {'.'.join(map(str, version))}"
        self.nccl, self.options = nccl.core, options
        self.comm = nccl.core.Communicator.from_mpi(MPI.COMM_WORLD)

    def slowest(self, seconds: float) -> float:
        """Also the barrier: MPI's would keep a core from the ranks that are still being timed."""
        self.comm.allreduce(value := np.array([seconds]), value, self.nccl.MAX)
        return value.item()

    def seconds_per_call(self, step: Any, calls: int) -> float:
        roots = [call % self.comm.nranks for call in range(calls)]
        self.slowest(0)
        start = time.perf_counter()
        for root in roots:
            step(root)
        return self.slowest(time.perf_counter() - start) / calls

    def warm_up(self, step: Any, received: np.ndarray, expected: Any) -> int:
        """Check the result, and return how many calls make a sample."""
        received.fill(-1)
        seconds, calls = self.seconds_per_call(step, 1), 1
        if expected is not None and not (received == expected).all():
            raise AssertionError("an exchange gave a wrong result")
        while seconds * calls < SECONDS_PER_SAMPLE / 4:
            seconds = self.seconds_per_call(step, calls := 4 * calls)
        if calls == 1:  # The first call may have been slow for being the first.
            seconds = self.seconds_per_call(step, 1)
        rounds = int(SECONDS_PER_SAMPLE / seconds / self.comm.nranks)
        return rounds * self.comm.nranks or max(1, int(SECONDS_PER_SAMPLE / seconds))

    def compare(self, exchange: Any, size: int) -> Row:
        steps = [exchange.host, exchange.mpi]
        if size > SIZES[0] and not self.options.same_input:
            steps = [exchange.on_new_input(step, self.comm.rank) for step in steps]
        plans = [(step, self.warm_up(step, exchange.received, exchange.expected)) for step in steps]
        samples, start = [], time.perf_counter()
        while len(samples) < self.options.samples:
            samples.append([self.seconds_per_call(*plan) for plan in plans])
            far_behind = min(mpi / host for host, mpi in samples) > 5
            if self.slowest(time.perf_counter() - start) > SECONDS_PER_FIGURE and far_behind:
                break
        host, mpi = np.median(samples, axis=0) * 1e6
        ratio = statistics.median(mpi / host for host, mpi in samples)
        return {"mpi": self.mpi, "host_us": host, "mpi_us": mpi, "ratio": ratio}

    def comparisons(self) -> Iterator[Row]:
        from mpi_exchanges import exchanges

        nranks = self.comm.nranks
        for size in TWO_RANK_ALLREDUCE_SIZES if nranks == 2 else SIZES:
            for name, exchange in exchanges(self.comm, size).items():
                if (size in SIZES or name == "allreduce") and name in (self.options.only or [name]):
                    figures = self.compare(exchange, size)
                    yield {"call": name, "ranks": nranks, "bytes": size, **figures}

    def scale(self, size: int) -> Row:
        send, recv = np.ones((2, size // 4), np.float32)
        step = lambda _: self.comm.allreduce(send, recv, self.nccl.SUM)  # noqa: E731
        seconds = statistics.median(self.seconds_per_call(step, 1) for _ in range(5))
        peak = int(re.findall(r"VmHWM:\s*(\d+) kB", Path("/proc/self/status").read_text())[0]) * KIB
        return {"bytes": size, "host_us": seconds * 1e6, "peak_beyond_buffers": peak - 2 * size}


def be_a_rank(options: argparse.Namespace) -> None:
    from mpi4py import MPI

    try:
        job = Job(options)
        # In rising order, so that each size sets the peak of memory itself.
        scaling = options.as_rank == "scaling"
        rows = list(map(job.scale, SCALING_SIZES) if scaling else job.comparisons())
        job.comm.destroy()
    except Exception:
        traceback.print_exc()
        MPI.COMM_WORLD.Abort(1)  # Or the other ranks would wait in MPI for ever.
        raise
    if MPI.COMM_WORLD.rank == 0:
        print(json.dumps(rows))


def launch(launcher: list[str], nranks: int, task: str = "comparisons") -> list[Row]:
    command = [*launcher, "-n", str(nranks), sys.executable, __file__, *sys.argv[1:]]
    output = subprocess.check_output([*command, "--as-rank", task], text=True)
    return json.loads(output.splitlines()[-1])


def open_mpi_launcher(mpirun: str, nranks: int) -> list[str]:
    library = Path(mpirun).parent.parent / "lib" / "libmpi.so.40"
    return [
        *("env", f"MPI4PY_LIBMPI={library if library.exists() else library.name}"),
        *(mpirun, "--allow-run-as-root", "--oversubscribe", "--bind-to", "none"),
        *("--mca", "mpi_yield_when_idle", str(int(nranks > 2))),  # as it would on two cores
    ]


def measure(options: argparse.Namespace) -> dict[str, Any]:
    set_interface_flags, up_and_loopback = 0x8914, 0x9
    with socket.socket() as handle:
        fcntl.ioctl(handle, set_interface_flags, struct.pack("16sH22x", b"lo", up_and_loopback))
    os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[:2])
    os.environ.update(NCCL4PY_BACKEND="host", OPENBLAS_NUM_THREADS="1")
    rows = []
    for nranks in options.ranks:
        rows += launch([options.mpich], nranks)
        if options.open_mpi:
            rows += launch(open_mpi_launcher(options.open_mpi, nranks), nranks)
    names = re.findall(r"model name\s*: (.*)", Path("/proc/cpuinfo").read_text())
    return {
        "processor": names[0] if names else platform.machine(),
        "compared": rows,
        "scaling": [] if options.only else launch([options.mpich], 2, "scaling"),
    }


def name_size(size: int) -> str:
    unit, name = max(each for each in [(1, "B"), (KIB, "KiB"), (MIB, "MiB")] if each[0] <= size)
    return f"{size // unit} {name}"


def show(report: dict[str, Any]) -> None:
    rows = report["compared"]
    libraries = " and ".join(sorted({row["mpi"] for row in rows}))
    print(f"float32 on two cores of {report['processor']}, against {libraries}\n")
    print(f"{'all-reduce, 2 ranks':<20}{'size':>8}{'host, µs':>12}{'MPI, µs':>12}{'ratio':>8}")
    for row in rows:
        if (row["call"], row["ranks"]) == ("allreduce", 2):
            times = f"{row['host_us']:>12,.2f}{row['mpi_us']:>12,.2f}{row['ratio']:>8.2f}"
            print(f"{row['mpi']:<20}{name_size(row['bytes']):>8}{times}")

    columns = list(itertools.product(sorted({row["ranks"] for row in rows}), SIZES))
    print(f"\n{'ranks':<16}" + "".join(f"{nranks:>8}" for nranks, _ in columns))
    print(f"{'size':<16}" + "".join(f"{name_size(size):>8}" for _, size in columns))
    for call in dict.fromkeys(row["call"] for row in rows):
        ratios = [
            min(r["ratio"] for r in rows if (r["call"], r["ranks"], r["bytes"]) == (call, *column))
            for column in columns
        ]
        print(f"{call:<16}" + "".join(f"{ratio:>8.2f}" for ratio in ratios))

    for row in report["scaling"]:
        print(
            f"\nAn all-reduce of {name_size(row['bytes'])}: {row['host_us'] / 1000:.0f} ms, "
            f"{row['host_us'] * MIB / row['bytes']:.0f} µs for each MiB; a rank's peak memory less "
            f"its buffers is {row['peak_beyond_buffers'] / MIB:.1f} MiB."
        )


def positive(text: str) -> int:
    if int(text) < 1:
        raise argparse.ArgumentTypeError("must be 1 or more")
    return int(text)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    add = parser.add_argument
    add("--ranks", type=int, nargs="+", default=[2, 4, 8], choices=range(2, 65, 2), metavar="EVEN")
    add("--only", nargs="+", metavar="CALL", help="rows of the table, such as allreduce or ring")
    add("--samples", type=positive, default=9, help="per figure (default 9)")
    gforker = shutil.which("mpiexec.gforker", path=os.path.dirname(sys.executable))
    add("--mpich", default=gforker, metavar="MPIEXEC", help="default: the one beside this Python")
    add("--open-mpi", default=shutil.which("mpirun.openmpi"), metavar="MPIRUN")
    add("--same-input", action="store_true", help="send one unchanged buffer again and again")
    add("--json", action="store_true", help="print every time, as JSON")
    add("--isolated", action="store_true", help=argparse.SUPPRESS)
    add("--as-rank", help=argparse.SUPPRESS)
    options = parser.parse_args()
    if options.as_rank:
        be_a_rank(options)
    elif not options.mpich:
        parser.error("MPICH was not found: run `pip install mpi4py mpich`, or pass --mpich")
    elif not options.isolated:
        isolate = ["unshare", "--map-root-user", "--net"]
        os.execvp("unshare", [*isolate, sys.executable, __file__, *sys.argv[1:], "--isolated"])
    elif not (report := measure(options))["compared"]:
        parser.error(f"--only names no row of the table: {' '.join(options.only)}")
    elif options.json:
        print(json.dumps(report, indent=2))
    else:
        show(report)


if __name__ == "__main__":
    main()
