"""How the time of a group grows with its calls: sends and receives, from one rank to itself.

With no GPU the host backend serves, on NumPy arrays and CPU tensors.
"""

import itertools
import statistics
from typing import Any

from contenders import GROUP, Frameworks, repeated

import nccl.core as nccl

SIZES, COUNT, ROUNDS = (100, 1000, 10000), 16, 15


def microseconds(comm: nccl.Communicator, frameworks: Frameworks, x: Any, rows: list[Any]) -> float:
    run = repeated(GROUP, group=nccl.group, comm=comm, x=x, rows=rows)
    run(1)
    frameworks.drain()
    return run(1) * 1e6


def main() -> None:
    frameworks = Frameworks(nccl.backend() != "host")
    with nccl.Communicator.init(1, 0, nccl.get_unique_id()) as comm:
        for kind, (data, other) in frameworks.buffers.items():
            rows = list(other.reshape(-1, COUNT))
            rounds = [
                [microseconds(comm, frameworks, data[:COUNT], rows[:pairs]) for pairs in SIZES]
                for _ in range(ROUNDS)
            ]
            times = dict(zip(SIZES, map(statistics.median, zip(*rounds, strict=True)), strict=True))
            for fewer, more in itertools.pairwise(SIZES):
                print(
                    f"{kind}: {fewer} pairs take {times[fewer]:.0f} µs, and {more} take "
                    f"{times[more]:.0f} µs, which is {times[more] / times[fewer]:.1f} times as long"
                )


if __name__ == "__main__":
    main()
