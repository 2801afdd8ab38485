"""Seeded reductions on four ranks, whose bits must be the same on a GPU as on the host backend.

    python tests/core/calls/reproducible_trials.py --trials 20

It needs torch and a GPU, which the ranks share. Each trial reduces every float dtype at one size,
and the sizes go from 1 element to 16 Mi. It also counts how many results of the library's own
reductions are other than the host backend's.
"""

import argparse
import os
import subprocess
import sys
import zlib

import torch

import nccl.core as nccl

DTYPES = (torch.float16, torch.bfloat16, torch.float32, torch.float64)


def be_rank(trials, reproducible):
    device = "cpu" if nccl.backend() == "host" else "cuda"
    with nccl.Communicator.from_env() as comm:
        comm.reproducible = reproducible
        for seed in range(trials):
            count = round(2 ** (24 * seed / max(1, trials - 1)))
            draw = torch.Generator().manual_seed(seed * comm.nranks + comm.rank)
            values = torch.randn(count, generator=draw)
            values *= 2.0 ** torch.randint(-20, 6, (count,), generator=draw)
            for number, dtype in enumerate(DTYPES):
                op = (nccl.SUM, nccl.AVG, nccl.SUM, nccl.PROD, nccl.MAX)[(seed + number) % 5]
                result = values.to(device, dtype, copy=True)
                comm.allreduce(result, result, op)
                checksums = comm.gather_object(zlib.crc32(result.cpu().view(torch.uint8).numpy()))
                if checksums:
                    print("result", count, dtype, op.name, checksums, flush=True)


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=20)
    parser.add_argument("--rank-of", help=argparse.SUPPRESS)
    args = parser.parse_args()
    if args.rank_of:
        return be_rank(args.trials, args.rank_of == "reproducible")
    command = [sys.executable, "-m", "nccl", "run", "-n", "4", "--share-gpu", __file__]
    jobs = [
        subprocess.Popen(
            [*command, "--trials", str(args.trials), "--rank-of", way],
            env=os.environ | {"NCCL4PY_BACKEND": "host" if way == "host" else "rccl"},
            stdout=subprocess.PIPE,
            text=True,
        )
        for way in ("host", "reproducible", "plain")
    ]
    host, ours, plain = (
        {line for line in job.communicate()[0].splitlines() if line.startswith("result")}
        for job in jobs
    )
    print(*sorted(ours - host), sep="\n")
    print(f"Of {len(host)} results, {len(ours & host)} are the same with reproducible,", end=" ")
    print(f"and {len(plain & host)} without.")
    return ours != host or len(host) != args.trials * len(DTYPES)


if __name__ == "__main__":
    sys.exit(main())
