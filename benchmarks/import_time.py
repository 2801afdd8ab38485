"""Start-up, from after NumPy until `Communicator` can be used, beside NVIDIA's nccl4py.

Names that few programs need are imported on first use, so a second figure includes every name.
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
STAGES = "until Communicator can be used", "with every name, and cuda.core.Device"


def milliseconds(python: str) -> list[float]:
    # -I also ignores PYTHONDONTWRITEBYTECODE, so only the first round can have to compile.
    output = subprocess.check_output([python, "-I", "-c", PROGRAM])
    return [float(seconds) * 1000 for seconds in output.split()]


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("upstream", metavar="PYTHON", help="one that has NVIDIA's nccl4py")
    parser.add_argument("--rounds", type=int, default=15, help="the median is taken over these")
    options = parser.parse_args()
    pythons = sys.executable, options.upstream
    rounds = [[milliseconds(python) for python in pythons] for _ in range(options.rounds)]
    for index, stage in enumerate(STAGES):
        ours, theirs = (statistics.median(each[side][index] for each in rounds) for side in (0, 1))
        print(f"{stage}: {ours:.1f} ms, NVIDIA's {theirs:.1f} ms, ratio {theirs / ours:.1f}")


if __name__ == "__main__":
    main()
