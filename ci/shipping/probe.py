"""Run by an installed package's own Python: prints what is installed there, as JSON."""

import importlib.metadata
import json
import sys

import nccl.bindings.nccl
import nccl.core

try:
    hip_python = importlib.metadata.version("hip-python")
except importlib.metadata.PackageNotFoundError:
    hip_python = None

facts = {
    "version": nccl.__version__,
    "inside the environment": nccl.__file__.startswith(sys.prefix),
    "hip-python": hip_python,
    "GIL": getattr(sys, "_is_gil_enabled", lambda: True)(),
}

print(json.dumps(facts))
