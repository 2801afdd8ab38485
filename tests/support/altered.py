"""Stand-ins for libraries that have more, or less, than the host backend."""

import ctypes
import re
from collections.abc import Collection
from pathlib import Path

from support import profiles
from support.compiler import compile_library


def altered_host_backend(
    folder: Path, *, without: Collection[str] = (), source: str = "", version: int = 0
) -> dict[str, object]:
    """Variables that select the newest profile, less some functions and plus those in `source`.

    With `version`, the library reports that code in place of the profile's.
    """
    newest = list(profiles.releases())[-1]
    host = profiles.host_backend()
    library = ctypes.CDLL(str(host))
    replaced = {"ncclGetVersion", *without, *re.findall(r"\b(nccl\w+)\(", source)}
    names = (profiles.symbols(newest) | profiles.HOST_FUNCTIONS) - replaced
    forwarded = [name for name in names if hasattr(library, name)]
    forwarding = profiles._source(newest, host, forwarded, version)
    path = compile_library(forwarding + source, folder / "libaltered.so", "-ldl")
    return {"NCCL_LIBRARY": path}
