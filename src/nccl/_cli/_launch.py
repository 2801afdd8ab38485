"""Starting ranks on this machine, and making sure that they end."""

from __future__ import annotations

import contextlib
import ctypes
import os
import queue
import signal
import subprocess
import sys
import tempfile
import time
from collections.abc import Iterator, Mapping, Sequence

from nccl._launch import launchers
from nccl._launch.channels import FolderStore

GRACE_SECONDS = 5.0
# After one rank fails, the others get this long to print an error of their own.
_LAST_WORDS_SECONDS = 1.0
_ENDING = (signal.SIGINT, signal.SIGTERM, signal.SIGHUP, signal.SIGQUIT)
_OTHERS = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGTSTP, signal.SIGCONT)
_PR_SET_PDEATHSIG = 1


def launch(
    python_arguments: Sequence[str],
    nranks: int,
    *,
    grace: float = GRACE_SECONDS,
    variables: Mapping[str, str] | None = None,
) -> int:
    """Run ``python ARGUMENTS`` once for each rank, and give the job's exit status."""
    environment = {**os.environ, **(variables or {})}
    for launcher in launchers.OUTRANK_RUN:
        for name in (launcher.rank, *launcher.nranks):
            environment.pop(name, None)
    with (
        _catching_signals() as signals,
        tempfile.TemporaryDirectory(prefix="nccl4py-") as folder,
        contextlib.closing(_Job(folder)) as job,
    ):
        environment[launchers.FOLDER_VARIABLE] = folder
        environment[launchers.RUN.nranks[0]] = str(nranks)
        for rank in range(nranks):
            environment[launchers.RUN.rank] = str(rank)
            job.start([sys.executable, *python_arguments], environment)
        return _supervise(job, signals, grace)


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


class _Job:
    """The ranks, each leading a session so that a signal reaches its children too."""

    def __init__(self, folder: str) -> None:
        self._store = FolderStore(folder)
        self._ranks: list[subprocess.Popen[bytes]] = []
        self.running: set[int] = set()
        listen, self._tell_watchdog = os.pipe()
        script = os.path.join(os.path.dirname(__file__), "_watchdog.py")
        self._watchdog = subprocess.Popen(
            [sys.executable, "-I", "-S", script, folder],
            stdin=listen,
            stdout=subprocess.DEVNULL,
            start_new_session=True,
        )
        os.close(listen)

    def start(self, command: Sequence[str], environment: Mapping[str, str]) -> None:
        prctl = ctypes.CDLL(None).prctl

        def tie_to_launcher() -> None:
            # In the child, so that no moment is uncovered. prctl covers losing the watchdog too.
            prctl(_PR_SET_PDEATHSIG, ctypes.c_ulong(signal.SIGKILL))
            os.write(self._tell_watchdog, b"%d\n" % os.getpid())

        rank = len(self._ranks)
        process = subprocess.Popen(
            command,
            env=environment,
            stdin=subprocess.DEVNULL if rank else None,
            start_new_session=True,
            preexec_fn=tie_to_launcher,
        )
        self._ranks.append(process)
        self.running.add(rank)

    def newly_ended(self) -> Iterator[tuple[int, int]]:
        """Each rank that has ended since the last look, with its status (negative: a signal)."""
        for rank in sorted(self.running):
            # Not reaped until close(), so that its group id cannot pass to a stranger.
            ended = os.waitid(os.P_PID, self._ranks[rank].pid, os.WEXITED | os.WNOHANG | os.WNOWAIT)
            if ended is not None:
                self.running.remove(rank)
                with contextlib.suppress(OSError):
                    self._store.mark_exited(rank)
                yield rank, ended.si_status if ended.si_code == os.CLD_EXITED else -ended.si_status

    def send(self, number: int) -> None:
        for process in self._ranks:
            with contextlib.suppress(OSError):
                os.killpg(process.pid, number)

    def close(self) -> None:
        self.send(signal.SIGKILL)
        self._watchdog.kill()
        for process in (self._watchdog, *self._ranks):
            process.wait()
        os.close(self._tell_watchdog)


def _supervise(job: _Job, signals: queue.SimpleQueue[int], grace: float) -> int:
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
        if failures and not (plan or forced):
            soon = now + min(grace, _LAST_WORDS_SECONDS)
            plan = [(soon, signal.SIGTERM), (soon + grace, signal.SIGKILL)]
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

    if not failures:
        return 128 + received if forced else 0
    # Ranks that lose a peer raise and exit with 1, and can be gone before the peer itself is.
    rank, status = next((failure for failure in failures if failure[1] != 1), failures[0])
    if not received:
        how = f"exited with status {status}" if status > 0 else f"was killed by signal {-status}"
        with contextlib.suppress(OSError):
            sys.stderr.write(f"nccl4py: rank {rank} {how}\n")
    return status if status > 0 else 128 - status
