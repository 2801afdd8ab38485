"""Runs a plan on every core, shows each task with its time, and remembers what passed."""

from __future__ import annotations

import json
import os
import re
import shutil
import threading
import time
import traceback
from concurrent.futures import FIRST_COMPLETED, Future, ThreadPoolExecutor, wait
from contextlib import ExitStack
from dataclasses import asdict, dataclass, field
from pathlib import Path

from . import Failure, cache
from .steps import Step, Task

PASSED, FAILED, BLOCKED, IMPOSSIBLE = "passed", "FAILED", "not run", "cannot exist"
_LOG_TAIL_LINES = 30


@dataclass
class Result:
    """How a task ended. ``artifacts`` maps paths under ``dist`` to their SHA-256."""

    status: str
    seconds: float = 0.0
    notes: list[str] = field(default_factory=list)
    artifacts: dict[str, str] = field(default_factory=dict)


def ancestors(task: Task, plan: dict[str, Task]) -> set[str]:
    """The names of all the tasks that this one needs, directly or not."""
    return set(task.needs).union(*(ancestors(plan[name], plan) for name in task.needs))


class Runner:
    """One run of a plan. ``source`` is a digest of all that the results depend on."""

    def __init__(self, tasks: list[Task], dist: Path, logs: Path, source: str) -> None:
        self.plan = {task.name: task for task in tasks}
        self.results: dict[str, Result] = {}
        self._dist = dist
        self._logs = logs
        self._source = source
        self._state = logs / "state.json"
        self._ended = threading.Event()

    def resume(self) -> None:
        """Keep what passed earlier on the same source, if its artifacts are still intact."""
        if not self._state.exists():
            return
        state = json.loads(self._state.read_text())
        if state["source"] != self._source:
            return
        for name, task in self.plan.items():
            result = Result(**state["results"].get(name, {"status": BLOCKED}))
            intact = all(
                (self._dist / path).is_file() and cache.sha256(self._dist / path) == digest
                for path, digest in result.artifacts.items()
            )
            if result.status == PASSED and intact and self._ready(task):
                self.results[name] = result
        if self.results:
            print(f"Resuming: {len(self.results)} of {len(self.plan)} steps have passed already")

    def run(self, jobs: int) -> bool:
        """Run what is left, going on past failures. Returns whether nothing failed."""
        self._logs.mkdir(parents=True, exist_ok=True)
        waiting = [task for task in self.plan.values() if task.name not in self.results]
        running: dict[Future[Result], Task] = {}
        with ThreadPoolExecutor(jobs) as pool, ExitStack() as on_exit:
            # Ctrl-C reaches the running commands, and this keeps their tasks from starting more.
            on_exit.callback(self._ended.set)
            while waiting or running:
                ready = [task for task in waiting if self._ready(task)]
                if ready and len(running) < jobs:
                    task = ready[0]
                    waiting.remove(task)
                    if task.action is None:
                        self.results[task.name] = Result(IMPOSSIBLE, notes=[task.impossible])
                    elif any(self.results[name].status != PASSED for name in task.needs):
                        self.results[task.name] = Result(BLOCKED)
                    else:
                        print(f"{'started':<8}{'':7}  {task.name}", flush=True)
                        running[pool.submit(self._perform, task)] = task
                    continue
                for future in wait(running, return_when=FIRST_COMPLETED).done:
                    self._record(running.pop(future), future.result())
        return all(result.status in (PASSED, IMPOSSIBLE) for result in self.results.values())

    def _ready(self, task: Task) -> bool:
        return all(name in self.results for name in task.needs + task.after)

    def _log(self, task: Task) -> Path:
        return self._logs / (re.sub(r"[^\w.]+", "-", task.name) + ".log")

    def _perform(self, task: Task) -> Result:
        assert task.action is not None
        started = time.monotonic()
        inputs = {
            name: [self._dist / path for path in self.results[name].artifacts]
            for name in ancestors(task, self.plan)
        }
        step = Step(self._log(task), cache.scratch(), inputs, interrupted=self._ended)
        step.log.write_text("")
        try:
            artifacts = {
                str(path.relative_to(self._dist)): cache.sha256(path)
                for path in task.action(step) or ()
            }
        except Exception as error:
            if self._ended.is_set():
                shutil.rmtree(step.scratch, ignore_errors=True)
                return Result(BLOCKED)
            step.write(str(error) if isinstance(error, Failure) else traceback.format_exc())
            step.write(f"This step's files are kept in {step.scratch}")
            return Result(FAILED, time.monotonic() - started, [str(error).partition("\n")[0]])
        shutil.rmtree(step.scratch, ignore_errors=True)
        return Result(PASSED, time.monotonic() - started, step.notes, artifacts)

    def _record(self, task: Task, result: Result) -> None:
        self.results[task.name] = result
        notes = f" ({'; '.join(result.notes)})" if result.notes else ""
        print(f"{result.status:<8}{result.seconds:5.0f} s  {task.name}{notes}", flush=True)
        if result.status == FAILED:
            tail = self._log(task).read_text(errors="replace").splitlines()[-_LOG_TAIL_LINES:]
            print(*(f"    | {line[:300]}" for line in tail), sep="\n")
            print(f"    The whole log: {self._log(task)}", flush=True)
        results = {name: asdict(result) for name, result in self.results.items()}
        partial = self._state.with_suffix(".partial")
        partial.write_text(json.dumps({"source": self._source, "results": results}, indent=1))
        os.replace(partial, self._state)
