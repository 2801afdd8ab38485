"""The driver behind ci/ship: it chooses steps from the matrix, runs them and reports.

The steps are the shell functions in steps/, which call each ecosystem's own tools.
"""

import sys
from pathlib import Path
from typing import Any

if sys.version_info >= (3, 11):
    import tomllib
else:
    import tomli as tomllib

CHECKOUT = Path(__file__).resolve().parents[2]


def read_toml(name: str) -> dict[str, Any]:
    return tomllib.loads((CHECKOUT / name).read_text())
