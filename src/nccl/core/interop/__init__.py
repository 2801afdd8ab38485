"""Collectives that return a torch tensor; torch and CuPy arrays in the library's own memory."""

from nccl.core.interop import cupy as cupy
from nccl.core.interop import torch as torch
