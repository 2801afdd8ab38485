"""The Python samples of the README and the manual."""

import re
import textwrap
from typing import NamedTuple

from support.scripts import ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
FENCE = re.compile(r"^( *)```(?:python3?|py)\n(.*?)^\1```$", re.MULTILINE | re.DOTALL)


class Sample(NamedTuple):
    place: str
    source: str

    @property
    def needs(self):
        first = self.source.partition("\n")[0]
        return first if first.startswith("# Needs") else None

    def uses(self, module):
        return bool(re.search(rf"^ *(import|from) {module}\b", self.source, re.MULTILINE))


def samples_of(page):
    text = page.read_text(encoding="utf-8")
    for found in FENCE.finditer(text):
        line = text.count("\n", 0, found.start()) + 1
        yield Sample(f"{page.relative_to(ROOT)}:{line}", textwrap.dedent(found[2]))


SAMPLES = [sample for page in PAGES for sample in samples_of(page)]
