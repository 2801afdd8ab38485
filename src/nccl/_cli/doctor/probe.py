"""Loads the library in a child process, so that a crash or a hang is a result like any other."""

from __future__ import annotations

import contextlib
import ctypes
import multiprocessing
import os
import signal
import time
import warnings
from collections.abc import Callable
from dataclasses import dataclass, field
from multiprocessing.connection import Connection
from typing import Any

from nccl import _library
from nccl._errors import NotSupportedError

# Seconds. RCCL is a file of hundreds of megabytes, and may be on a slow network file system.
PATIENCE = 90.0


@dataclass
class Probe:
    """What the child learned before it ended."""

    step: str = "starting"
    #: What went wrong during `step`, to follow the word "It".
    failure: str | None = None
    #: The loader's own error.
    refusal: str | None = None
    tried: list[tuple[str, str]] = field(default_factory=list)
    backend: str | None = None
    path: str | None = None
    reason: str | None = None
    version_code: int | None = None
    features: dict[str, bool] = field(default_factory=dict)
    rccl_copies: list[str] = field(default_factory=list)
    hip_copies: list[str] = field(default_factory=list)
    hip_path: str | None = None
    hip_version: int | None = None
    device_count: int | None = None


def probe() -> Probe:
    context = multiprocessing.get_context("fork")
    reader, writer = context.Pipe(duplex=False)
    child = context.Process(target=_child, args=(writer,))
    child.start()
    writer.close()
    result = Probe()
    deadline = time.monotonic() + PATIENCE
    try:
        with contextlib.suppress(EOFError):
            while reader.poll(max(0, deadline - time.monotonic())):
                vars(result).update(reader.recv())
        child.join(max(0, deadline - time.monotonic()))
        status = child.exitcode
    finally:
        child.kill()
        reader.close()
    if result.step != "done" and not result.refusal and not result.failure:
        if status is None:
            result.failure = f"gave no answer in {PATIENCE:g} s"
        elif status < 0:
            result.failure = f"crashed ({signal.strsignal(-status)})"
        else:
            result.failure = f"ended the process with status {status}"
    return result


class _Trace(list[tuple[str, str]]):
    """Reports each change at once, so that the parent knows which file was being loaded."""

    def __init__(self, tell: Callable[..., None]) -> None:
        self._tell = tell

    def append(self, attempt: tuple[str, str]) -> None:
        super().append(attempt)
        self._tell(tried=list(self))

    def __setitem__(self, index: Any, attempt: Any) -> None:
        super().__setitem__(index, attempt)
        self._tell(tried=list(self))


def _child(writer: Connection) -> None:
    def tell(**learned: object) -> None:
        writer.send(learned)

    os.dup2(2, 1)  # RCCL's banner must not end up in the JSON.
    warnings.simplefilter("ignore")  # The checks report second copies, with a remedy.
    try:
        _examine(tell)
    except NotSupportedError as error:
        tell(refusal=str(error))
    except Exception as error:
        tell(failure=f"raised {type(error).__name__}: {error}")


def _examine(tell: Callable[..., None]) -> None:
    tell(step="loading the library")
    library = _library.load(_Trace(tell))
    tell(
        backend=library.backend,
        path=library.path,
        reason=library.reason,
        version_code=library.version_code,
        rccl_copies=_library.mapped("librccl"),
        hip_copies=_library.mapped("libamdhip64"),
        step="listing the library's features",
    )
    from nccl import _runtime
    from nccl.core import features

    tell(features=features(), step="starting the GPU runtime")
    if library.backend != "host":
        if address := library.address("hipRuntimeGetVersion"):
            tell(hip_path=_library.path_of(address))
            version = ctypes.c_int()
            if ctypes.CFUNCTYPE(ctypes.c_int, ctypes.c_void_p)(address)(ctypes.byref(version)) == 0:
                tell(hip_version=version.value)
        if _runtime.available():
            tell(device_count=_runtime.device_count())
    tell(step="done")
