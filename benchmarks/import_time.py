"""Start-up, from after NumPy until `Communicator` can be used, beside NVIDIA's nccl4py.

What many programs never need is imported on first use, so a second figure includes every name. A
third goes on to the end of an all-reduce on the host backend, which NVIDIA's does not have.
"""

import argparse
import statistics
import subprocess
import sys

PROGRAM = """
import time, numpy
start = time.perf_counter()
from nccl.core import SUM, Communicator, get_unique_id, group
print(time.perf_counter() - start)
from nccl.core import *
from cuda.core import Device
print(time.perf_counter() - start)
"""
FIRST_CALL = """
import os, time, numpy
os.environ["NCCL4PY_BACKEND"] = "host"
start = time.perf_counter()
from nccl.core import SUM, Communicator, get_unique_id
with Communicator.init(1, 0, get_unique_id()) as comm:
    comm.allreduce(numpy.ones(1), numpy.ones(1), SUM)
    print(time.perf_counter() - start)
"""
STAGES = "until Communicator can be used", "with every name, and cuda.core.Device"


def milliseconds(python: str, program: str = PROGRAM) -> list[float]:
    # -I also ignores PYTHONDONTWRITEBYTECODE, so only the first round can have to compile.
    output = subprocess.check_output([python, "-I", "-c", program])
    return [float(seconds) * 1000 for seconds in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", metavar="PYTHON", help="one that has NVIDIA's nccl4py")
    parser.add_argument("--rounds", type=int, default=101, help="the median is taken over these")
    options = parser.parse_args()
    pythons = sys.executable, options.upstream
    rounds, first_calls = [], []
    for _ in range(options.rounds):
        rounds.append([milliseconds(python) for python in pythons])
        first_calls += milliseconds(sys.executable, FIRST_CALL)
    for index, stage in enumerate(STAGES):
        ours, theirs = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
        print(f"{stage}: {ours:.1f} ms, NVIDIA's {theirs:.1f} ms, ratio {theirs / ours:.1f}")
    print(f"until a first all-reduce: {statistics.median(first_calls):.1f} ms")


if __name__ == "__main__":
    main()
