"""What the comparison between ranks adds to a call, with the ranks in step on the host backend.

    NCCL4PY_BACKEND=host python -m nccl run -n 8 benchmarks/comparison_cost.py

The call is an all-reduce of one float, in which each rank waits for all others. It is timed on
communicators that compare, and on as many that do not since their ptr has been taken. Give each
rank a core.
"""

import statistics
import timeit

import numpy as np

import nccl.core as nccl

CALLS, ROUNDS, COMMUNICATORS = 2000, 25, 4


def microseconds(comm: nccl.Communicator) -> float:
    names = {"comm": comm, "x": np.zeros(1, "f4"), "SUM": nccl.SUM}
    comm.barrier()
    return timeit.timeit("comm.allreduce(x, x, SUM)", globals=names, number=CALLS) / CALLS * 1e6


def main() -> None:
    with nccl.Communicator.from_env() as world:
        pairs = [(world.split(0), world.split(0)) for _ in range(COMMUNICATORS)]
        assert all(lent.ptr for _, lent in pairs)
        times = [tuple(map(microseconds, pair)) for _ in range(ROUNDS) for pair in pairs]
        compared, plain = map(statistics.median, zip(*times, strict=True))
        added = statistics.median(one - other for one, other in times)
        if world.rank == 0:
            print(f"{world.nranks} ranks: {compared:.2f} µs compared, {plain:.2f} µs not;", end=" ")
            print(f"the median difference is {added:.2f} µs")
        for comm in sum(pairs, ()):
            comm.destroy()


if __name__ == "__main__":
    main()
