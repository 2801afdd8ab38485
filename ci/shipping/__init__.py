"""The driver behind ci/ship.

A package format is a module with three functions:

``missing(selection) -> list[str]``
    The prerequisites that this machine lacks, each with how to get it.
``plan(selection) -> list[Task]``
    The tasks that build the selected packages under ``dist/FORMAT``, install them and test them.
``digests(step, selection, sdist) -> dict[str, str]``
    Build once inside ``step.scratch`` with no compiler cache, and return a digest of each thing
    that must come out the same every time.
"""

from pathlib import Path

CHECKOUT = Path(__file__).resolve().parents[2]
DIST = CHECKOUT / "dist"
LOGS = CHECKOUT / "build" / "ship"


class Failure(Exception):
    """Something that the user can act on, so it is shown without a traceback."""
