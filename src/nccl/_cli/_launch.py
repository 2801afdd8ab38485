"""Running a job on this machine: its signals, its output and its exit status."""

from __future__ import annotations

import contextlib
import os
import queue
import signal
import subprocess
import sys
import time
from collections.abc import Iterator, Mapping, Sequence

from nccl import _interpreter, _settings
from nccl._cli._output import BROKEN_PIPE, Relay, reader_has_gone
from nccl._launch.job import Job, check_size, describe_status

GRACE_SECONDS = 5.0
# After one rank fails, the others get this long to print an error of their own.
_LAST_WORDS_SECONDS = 1.0
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHERS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)


def launch(
    python_arguments: Sequence[str],
    nranks: int,
    *,
    grace: float = GRACE_SECONDS,
    variables: Mapping[str, str] | None = None,
    label: bool = False,
    log_folder: str | None = None,
    explain: bool = False,
) -> int:
    """Run ``python ARGUMENTS`` once for each rank, and give the job's exit status.

    With `explain`, ranks leave dumps as the job fails, and we say what those show.
    """
    check_size(nranks)
    relay = Relay(nranks, label, log_folder)
    environment = {**relay.variables, **os.environ, **(variables or {})}
    dump_signal, started = _settings.dump_signal(), time.time()
    with (
        contextlib.closing(relay),
        _catching_signals() as signals,
        contextlib.closing(Job()) as job,
    ):
        dumps = os.path.abspath(_settings.dump_folder() or os.path.join(job.folder, "dumps"))
        if explain:
            environment["NCCL4PY_DUMP_DIR"] = dumps
            environment["NCCL4PY_DUMP_SIGNAL"] = signal.Signals(dump_signal or signal.SIGTERM).name
        for rank in range(nranks):
            process = job.start(
                [_interpreter.executable(), *python_arguments],
                env=job.environment(environment, nranks),
                stdin=subprocess.DEVNULL if rank else None,
                stdout=relay.pipe,
                stderr=relay.pipe,
                preexec_fn=job.tie,
            )
            relay.add(rank, process)
        relay.start()
        failures, received, forced = _supervise(job, relay, signals, grace, dump_signal)
        report, bystanders = [], set()
        if explain and (failures or forced) and os.path.isdir(dumps):
            from nccl._cli.explain import explain_since  # Only now, as it loads NumPy.

            report, bystanders = explain_since(dumps, started)
    status = 128 + received if forced else 0
    if failures:
        # Ranks that lose a peer raise and exit with 1, and can be gone before the peer itself is.
        rank, code = min(failures, key=lambda each: (each[1] == 1, job.pid(each[0]) in bystanders))
        status = code if code > 0 else 128 - code
        if not received:
            report.insert(0, f"rank {rank} {describe_status(code)}")
    if relay.broken:
        raise relay.broken
    if status in (1, 120, BROKEN_PIPE) and reader_has_gone():
        return BROKEN_PIPE  # 1 and 120 are how Python ends when it cannot print.
    with contextlib.suppress(OSError):
        sys.stderr.writelines(f"nccl4py: {line}\n" for line in report)
    return status


@contextlib.contextmanager
def _catching_signals() -> Iterator[queue.SimpleQueue[int]]:
    caught: queue.SimpleQueue[int] = queue.SimpleQueue()
    # What was ignored stays ignored, as nohup expects.
    wanted = [n for n in (*_ENDING, *_OTHERS) if signal.getsignal(n) != signal.SIG_IGN]
    previous = {
        number: signal.signal(number, lambda number, _: caught.put(number))
        for number in (*wanted, signal.SIGCHLD)
    }
    try:
        yield caught
    finally:
        for number, handler in previous.items():
            signal.signal(number, handler)


def _supervise(
    job: Job, relay: Relay, signals: queue.SimpleQueue[int], grace: float, dump_signal: int | None
) -> tuple[list[tuple[int, int]], int, bool]:
    """Wait for the ranks.

    Gives each rank that failed by itself with its status, the signal that asked the launcher to end
    or 0, and whether the launcher had to end any rank.
    """
    failures: list[tuple[int, int]] = []
    received = 0  # The signal that asked the launcher to end.
    plan: list[tuple[float, int]] = []  # When to send the ranks which signal.
    forced = False  # Once the launcher ends the ranks, their statuses say nothing new.
    while True:
        for rank, status in job.newly_ended():
            if status and not forced:
                failures.append((rank, status))
        if not job.running:
            break
        now = time.monotonic()
        if (failures or relay.broken) and not (plan or forced):
            soon = now + min(grace, _LAST_WORDS_SECONDS)
            if dump_signal and dump_signal != signal.SIGTERM:
                plan.append((soon, dump_signal))
                soon += min(grace, _LAST_WORDS_SECONDS)
            plan += [(soon, signal.SIGTERM), (soon + grace, signal.SIGKILL)]
        if plan and now >= plan[0][0]:
            forced = True
            job.send(plan.pop(0)[1])
        try:
            number = signals.get(timeout=0.1)
        except queue.Empty:
            continue
        if number == signal.SIGTSTP:
            job.send(signal.SIGSTOP)  # A session without a terminal ignores SIGTSTP.
            os.kill(os.getpid(), signal.SIGSTOP)
        elif number != signal.SIGCHLD:
            job.send(number)
        if number in _ENDING:
            impatient = received == number == signal.SIGINT
            plan = [(time.monotonic() + (0 if impatient else grace), signal.SIGKILL)]
            received = number
    return failures, received, forced
