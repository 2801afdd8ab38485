"""Run tests where the library is a stand-in for RCCL on a GPU, over a stand-in HIP runtime.

A process loads one library for good, so these tests run in workers, one for each setting.
"""

import atexit
import contextlib
import functools
import importlib
import importlib.util
import json
import os
import sys
import tempfile
import threading
import traceback
from pathlib import Path

import pytest

from support import hip_libraries, profiles
from support.compiler import c_compiler
from support.mock_hip import (  # noqa: F401  For the tests themselves, inside the worker.
    BUSY,
    ask,
    bytes_at,
    controls,
    current_device,
    gpu_array,
    new_stream,
    stuck,
)
from support.scripts import finish, read_line, start_script

_cleanup = contextlib.ExitStack()
atexit.register(_cleanup.close)
_one_at_a_time = threading.RLock()


def needs_hip_python(test):
    """Mark a test that uses hip-python, which does not exist for every platform."""
    missing = importlib.util.find_spec("hip") is None
    skip = pytest.mark.skipif(missing, reason="hip-python is not installed")
    return pytest.mark.hip_python(skip(test))


@functools.cache
def libraries() -> tuple[Path, Path]:
    """The paths of the stand-in HIP and the stand-in RCCL, which links it."""
    c_compiler()
    hip = hip_libraries.build_hip(Path(_cleanup.enter_context(tempfile.TemporaryDirectory())))
    newest = list(profiles.releases())[-1]
    return hip, hip_libraries.build_rccl(hip, profiles.host_backend(), profiles.symbols(newest))


@functools.cache
def _worker(**variables):
    unset = dict.fromkeys(["NCCL4PY_BACKEND", "NCCL4PY_ALLOW_HOST_MEMORY", "NCCL4PY_CUDA_SHIM"])
    unset["STAND_IN_HIP_DEVICES"] = None
    env = {**unset, "NCCL_LIBRARY": libraries()[1], **variables}
    return _cleanup.enter_context(start_script(f"import {__name__}; {__name__}._serve()", env=env))


def on_stand_in(**variables):
    """Run the test in a worker with these variables. Its parameters must be JSON values."""

    def decorate(test):
        @functools.wraps(test)
        def run(**parameters):
            with _one_at_a_time:
                worker = _worker(**variables)
                try:
                    request = [test.__module__, test.__name__, parameters]
                    print(json.dumps(request), file=worker.stdin, flush=True)
                    failure, skipped = json.loads(read_line(worker))
                except BaseException as error:  # the worker has died or is stuck
                    _worker.cache_clear()
                    if isinstance(error, pytest.fail.Exception):  # from pytest-timeout
                        finish(worker, timeout=0)  # This shows where it is stuck.
                    raise
            if failure:
                (pytest.skip if skipped else pytest.fail)(failure)

        run.in_worker = test
        return run

    return decorate


def _serve():
    replies = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    for line in sys.stdin:
        module, name, parameters = json.loads(line)
        reply = None, False
        try:
            controls().hipSetDevice(0)
            getattr(importlib.import_module(module), name).in_worker(**parameters)
        except pytest.skip.Exception as skip:
            reply = skip.msg, True
        except BaseException:
            reply = traceback.format_exc(), False
        print(json.dumps(reply), file=replies, flush=True)
