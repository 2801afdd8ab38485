"""Encryption of the library's socket traffic. See `supports("encryption")`."""

from __future__ import annotations

from dataclasses import dataclass, field
from typing import ClassVar

from nccl import bindings
from nccl._errors import WrongType
from nccl.bindings._internal.structs import Struct
from nccl.core.config import _Options
from nccl.core.typing import NcclEncryptionMode

__all__ = ["NCCLEncryptionConfig", "set_encryption"]


@dataclass(kw_only=True)
class NCCLEncryptionConfig(_Options):
    """The mode and, for `NcclEncryptionMode.PSK`, the key that all ranks share."""

    _struct_type: ClassVar[type[Struct]] = bindings.EncryptionConfig

    mode: NcclEncryptionMode = NcclEncryptionMode.NONE
    psk: str | None = field(default=None, repr=False)


def set_encryption(config: NCCLEncryptionConfig | None = None) -> None:
    """Set this process's encryption, before it makes ids or communicators. None resets it."""
    if config is not None and not isinstance(config, NCCLEncryptionConfig):
        raise WrongType(f"config must be an NCCLEncryptionConfig, not {type(config).__name__}.")
    bindings.set_encryption(config and config._to_struct())
