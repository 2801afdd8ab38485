"""torch tensors and CuPy arrays in the collectives library's own memory."""

from nccl._deferred import defer

defer(__name__, {f"{__name__}.{name}": name for name in ("cupy", "torch")})
