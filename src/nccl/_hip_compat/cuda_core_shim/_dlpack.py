"""DLPack's numbers, and its capsules."""

from __future__ import annotations

import importlib
from typing import Any

CPU, CUDA, CUDA_HOST, ROCM, ROCM_HOST, CUDA_MANAGED = 1, 2, 3, 10, 11, 13


def native() -> Any:
    """The compiled module that makes and reads capsules, whose destructors cannot be Python."""
    return importlib.import_module("nccl.bindings._internal.native")
