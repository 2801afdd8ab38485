"""The two loading errors, at the path where programs written for nccl4py look for them."""

from nccl._errors import FunctionNotFoundError, NotSupportedError

__all__ = ["FunctionNotFoundError", "NotSupportedError"]
