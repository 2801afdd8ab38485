"""Seeded jobs of four ranks, in which one is stalled, killed or made to differ at a random call.

    python tests/cli/hang_trials.py --trials 200 --raw 100

No variable and no timeout is set. No job may give a wrong result, and each must name that rank and
call: a stalled one in its notice, after which it is ended, and the others as they fail. As many
healthy jobs must end in silence, and so must those in which one rank makes calls through
nccl.bindings. On a GPU the ranks share it, and need torch.

The jobs run under the real `run`, except that its ranks are forked, to save their imports.
"""

import argparse
import collections
import importlib
import multiprocessing
import multiprocessing.connection
import os
import random
import re
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from pathlib import Path
from types import SimpleNamespace
from typing import NamedTuple

import numpy as np

import nccl._cli.explain
import nccl._cli.run
import nccl._launch.rendezvous
import nccl.core
from nccl import _waiting, bindings
from nccl._launch.job import Job
from nccl.core.buffer import NcclBuffer

RANKS, CALLS = 4, 24
MEETINGS = ("allreduce", "allgather", "reduce_scatter", "alltoall")
ROOTED = ("broadcast", "reduce")
FAULTS = ("stalled", "killed", "differs")
WRONG = "WRONG RESULT"
NOTICE = r"nccl4py: still waiting after \d+ s: "


class Call(NamedTuple):
    kind: str
    count: int
    dtype: str
    op: str
    root: int


class Raw:
    """A communicator's calls, through nccl.bindings."""

    def __init__(self, ptr, rank, on_gpu):
        self.ptr, self.rank, self.on_gpu = ptr, rank, on_gpu

    def __getattr__(self, kind):
        names = {"allreduce": "all_reduce", "allgather": "all_gather", "alltoall": "allto_all"}

        def call(send, recv, *more):
            send, recv = NcclBuffer(send), NcclBuffer(recv)
            count = send.count // (RANKS if kind in ("reduce_scatter", "alltoall") else 1)
            function = getattr(bindings, names.get(kind, kind))
            function(send.ptr, recv.ptr, count, int(send.dtype), *map(int, more), self.ptr, 0)

        return call

    def synchronize(self):
        if self.on_gpu:
            sys.modules["torch"].cuda.synchronize()

    def destroy(self):
        bindings.comm_destroy(self.ptr)


class Trial:
    """A job's calls and its fault, all of which follow from the seed."""

    notice = None

    def __init__(self, seed, kind, on_gpu):
        draw = random.Random(seed)
        self.seed, self.on_gpu = seed, on_gpu
        kinds = ["allreduce", *draw.choices(MEETINGS + ROOTED, k=CALLS - 2), "allreduce"]
        self.calls = [
            Call(
                kind,
                draw.choice((1, 37, 4096, 50_000)),
                draw.choice(("float32", "int64")),
                "SUM",
                root,
            )
            for kind, root in zip(kinds, draw.choices(range(RANKS), k=CALLS), strict=True)
        ]
        self.fault = FAULTS[seed % len(FAULTS)] if kind == "faulty" else None
        self.kind = kind
        self.rank, self.number = draw.randrange(RANKS), draw.randint(2, CALLS)
        # Otherwise the program goes straight on to read its result.
        self.synchronizes = draw.random() < 0.5
        call = self.calls[self.number - 1]
        changes = [{"count": call.count + 1}, {"dtype": "int32"}]
        changes += [{"kind": "allgather" if call.kind == "allreduce" else "allreduce"}]
        changes += [{"op": "MAX"}] * ("reduce" in call.kind)
        changes += [{"root": (call.root + 1) % RANKS}] * (call.kind in ROOTED)
        self.odd_call = call._replace(**draw.choice(changes))

    def __str__(self):
        what = f"rank {self.rank} {self.fault} at call {self.number}" if self.fault else self.kind
        return f"seed {self.seed} ({what})"

    def be_rank(self):
        config = nccl.core.NCCLConfig(comm_name="trial")
        with nccl.core.Communicator.from_env(config=config) as comm:
            if self.fault == "stalled" and self.notice:
                _waiting.SECONDS_BEFORE_NOTICE = self.notice
            if self.kind == "raw" and self.seed % 2:
                return self.beside_a_stranger(comm)
            for number, call in enumerate(self.calls, 1):
                fault = self.fault if (comm.rank, number) == (self.rank, self.number) else None
                if fault == "stalled":
                    threading.Event().wait()
                elif fault == "killed":
                    os.kill(os.getpid(), signal.SIGKILL)
                raw = self.kind == "raw" and comm.rank == self.rank and number % 3 == 2
                caller = Raw(comm.ptr, comm.rank, self.on_gpu) if raw else comm
                self.make(caller, number, self.odd_call if fault else call)

    def beside_a_stranger(self, world):
        """One rank of a second communicator knows nothing of nccl.core."""
        unique_id, rank = world.broadcast_object(nccl.core.get_unique_id()), world.rank
        if rank == self.rank:
            comm = Raw(bindings.comm_init_rank(RANKS, bytes(unique_id), rank), rank, self.on_gpu)
        else:
            comm = nccl.core.Communicator.init(RANKS, rank, unique_id)
        for number, call in enumerate(self.calls, 1):
            self.make(comm, number, call)
        comm.destroy()

    def make(self, comm, number, call):
        kind, count, dtype, op, root = call
        rank, size = comm.rank, count * (RANKS if kind in ("reduce_scatter", "alltoall") else 1)
        inputs = np.array([np.arange(size) % 101 + number * (r + 1) for r in range(RANKS)], dtype)
        mine = slice(rank * count, (rank + 1) * count)
        right = {
            "allgather": inputs.ravel(),
            "reduce_scatter": inputs.sum(0)[mine],
            "alltoall": inputs[:, mine].ravel(),
            "broadcast": inputs[root],
        }.get(kind, inputs.sum(0))
        buffers = [inputs[rank], np.zeros(right.size, dtype)]
        if self.on_gpu:
            buffers = [sys.modules["torch"].from_numpy(each).cuda() for each in buffers]
        more = [getattr(nccl.core, op)] * ("reduce" in kind) + [root] * (kind in ROOTED)
        getattr(comm, kind)(*buffers, *more)
        if self.synchronizes:
            comm.synchronize()
        result = buffers[1].cpu().numpy() if self.on_gpu else buffers[1]
        if (kind != "reduce" or rank == root) and not np.array_equal(result, right):
            print(f"{WRONG} on rank {rank} in call {number}", file=sys.stderr, flush=True)

    def run(self, log):
        """In a process of its own: be the launcher."""

        def start(job, command, env, **_):
            def main():
                for number in (signal.SIGTERM, signal.SIGCHLD):
                    signal.signal(number, signal.SIG_DFL)
                os.environ.update(env)
                try:
                    self.be_rank()
                except Exception:
                    sys.stderr.write(traceback.format_exc())
                    sys.stderr.flush()
                else:
                    os._exit(0)

            job.fork(main)
            return SimpleNamespace(stdout=None, stderr=None)

        Job.start = start
        os.dup2(os.open(log, os.O_WRONLY | os.O_CREAT | os.O_APPEND), 2)
        sys.exit(nccl._cli.main(["run", "-n", str(RANKS), "--share-gpu", __file__]))

    def verdict(self, status, output):
        """What became of it, starting with "ok" if that is right."""
        if WRONG in output:
            return "a wrong result"
        if not self.fault:
            alarm = status or "nccl4py: " in output or "Traceback" in output
            return "a false alarm" if alarm else f"ok: {self.kind}, and silent"
        if self.fault == "differs":
            found = re.search(r'ranks differ on call (\d+) on "trial":((?:\n  .*)+)', output)
            alone = found and re.search(rf"rank {self.rank}: {self.odd_call.kind}", found[2])
            right = status and alone and int(found[1]) == self.number
            return "ok: differs, rank and call named" if right else "the difference was not named"
        lead = NOTICE if self.fault == "stalled" else "nccl4py: "
        found = re.search(rf'^{lead}call (\d+) on "trial": (.*)', output, re.MULTILINE)
        # Only if the others wait in an earlier call is it unknown whether its last one ended.
        unsure = self.fault == "killed" and found and int(found[1]) < self.number
        verb = "stopped" if self.fault == "stalled" else "(died|stopped)"
        blame = rf"; rank {self.rank} {verb} {'in or after' if unsure else 'after'} call "
        if not (status and found and re.search(rf"{blame}{self.number - 1}\b", found[2])):
            return "the rank or its last call was not named"
        if len(re.findall(NOTICE, output)) > (self.fault == "stalled"):
            return "there was a notice too many"
        if int(found[1]) == self.number:
            return f"ok: {self.fault}, rank and call named"
        # On a GPU, a rank can die with the end of its last call unsent. Then no peer gets further.
        if self.fault == "killed" and self.on_gpu and int(found[1]) < self.number:
            return "ok: killed, rank and its last call named; the others wait for its unsent data"
        return "the call was not named"


def outcomes(trials, at_once, folder):
    """Each trial with its verdict and its output, as they end."""
    waiting, running = list(trials), {}
    while waiting or running:
        while waiting and len(running) < at_once:
            trial, log = waiting.pop(0), Path(folder, f"{len(waiting)}.log")
            job = multiprocessing.get_context("fork").Process(target=trial.run, args=(log,))
            job.start()
            running[job] = trial, log, time.monotonic() + 90 + _waiting.SECONDS_BEFORE_NOTICE
        multiprocessing.connection.wait([job.sentinel for job in running], 0.1)
        for job, (trial, log, deadline) in list(running.items()):
            # A stalled job waits for ever. Its other ranks get a moment to speak out of turn.
            spoke = log.exists() and re.search(NOTICE, log.read_text(errors="replace"))
            if spoke and job.is_alive() and time.time() > log.stat().st_mtime + 1.5:
                job.terminate()
                job.join(30)
            if (hung := job.is_alive()) and time.monotonic() < deadline:
                continue
            job.kill()
            job.join()
            del running[job]
            output = log.read_text(errors="replace")
            yield trial, "it hung" if hung else trial.verdict(job.exitcode, output), output


def main():
    parser = argparse.ArgumentParser(description=__doc__.partition("\n")[0])
    parser.add_argument("--trials", type=int, default=20, help="faulty ones, and as many healthy")
    parser.add_argument("--seed", type=int, default=0, help="of the first")
    parser.add_argument("--at-once", type=int, default=max(3, os.cpu_count() // 3))
    parser.add_argument("--raw", type=int, default=10, help="how many have raw calls")
    parser.add_argument(
        "--notice", type=float, help="seconds until a stalled job's, in place of 30"
    )
    args = parser.parse_args()
    Trial.notice = args.notice
    # Asked elsewhere, since a process that has touched a GPU cannot fork.
    ask = "from nccl import _backend; print(int(_backend.get().on_gpu))"
    on_gpu = bool(int(subprocess.check_output([sys.executable, "-c", ask]).split()[-1]))
    if on_gpu:
        importlib.import_module("torch")
    counts = {"faulty": args.trials, "healthy": args.trials, "raw": args.raw}
    trials = [Trial(args.seed + n, kind, on_gpu) for kind in counts for n in range(counts[kind])]
    counter = collections.Counter()
    with tempfile.TemporaryDirectory() as folder:
        for trial, verdict, output in outcomes(trials, args.at_once, folder):
            counter[verdict] += 1
            if not verdict.startswith("ok"):
                print(f"{trial}: {verdict}\n{output}", flush=True)
    print("\n".join(f"{count:4} {verdict}" for verdict, count in sorted(counter.items())))
    return any(not verdict.startswith("ok") for verdict in counter)


if __name__ == "__main__":
    sys.exit(main())
