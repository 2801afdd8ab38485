"""Collectives that return a torch tensor; torch and CuPy arrays in the library's own memory."""

import sys

from nccl.core.interop import cupy as cupy
from nccl.core.interop import torch as torch

# `nccl.core` has it under this name, which import statements should then find, as with os.path.
sys.modules["nccl.core.torch"] = torch
